"""The master key. It encrypts the pages of content keys, and lies in a file, outside the broker."""

import logging
import os
import secrets
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from tempfile import NamedTemporaryFile

from attestream.transport.home import make_private_folder
from attestream.transport.link import Link
from attestream.transport.settings import Settings
from attestream_contracts.errors import Code, Refused
from attestream_services.runtime.jetstream import api
from attestream_services.runtime.jetstream.log import Log
from attestream_services.runtime.jetstream.streams import KEYS
from attestream_services.runtime.sealed.cipher import KEY_BYTES, Cipher

log = logging.getLogger(__name__)

MASTER_KEY_FILE = "content.key"
MASTER_ID_BYTES = 8
MASTER_SUBJECT = "attest.keys.master"
"""Holds the id of the master key that is in force."""
UNKNOWN_MASTER = "unknown"
_LAST_COMMITS = 64


class NoMasterKey(Refused):
    """It is missing or wrong. That is an outage, and never an erasure."""

    def __init__(self, cause: str) -> None:
        super().__init__(Code.UNAVAILABLE, f"cannot open content: {cause}")


class Master(Cipher):
    def __init__(self, text: bytes) -> None:
        """Raises `ValueError`."""
        if len(secret := bytes.fromhex(text.decode("utf-8-sig"))) != KEY_BYTES:
            raise ValueError
        super().__init__(secret)
        self.text, self.id = text, blake2b(secret, digest_size=MASTER_ID_BYTES, person=b"id").digest()


def new_master_key() -> str:
    return secrets.token_hex(KEY_BYTES)


def master_path(settings: Settings) -> Path:
    """The named file, else one beside the services' key, else the home's."""
    beside = settings.nats_credentials and settings.nats_credentials.with_name(MASTER_KEY_FILE)
    return settings.content_key or (beside if beside and beside.exists() else settings.home / MASTER_KEY_FILE)


def read_master(path: Path) -> Master:
    remedy = f"name the ledger's {MASTER_KEY_FILE} in ATTESTREAM_CONTENT_KEY"
    try:
        return Master(path.read_bytes())
    except OSError as error:
        raise NoMasterKey(f"the master key {path} cannot be read ({error.strerror}); {remedy}") from None
    except ValueError:
        raise NoMasterKey(f"{path} holds no master key, which is 64 hex digits; {remedy}") from None


def keep_master(path: Path, text: bytes) -> None:
    """It is on disk, whole, before anything is sealed under it, and it never replaces another."""
    make_private_folder(path.parent)
    with NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.") as draft, suppress(FileExistsError):
        draft.write(text)
        draft.flush()
        os.fsync(draft.fileno())
        os.link(draft.name, path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


async def master_in_force(link: Link) -> tuple[str | None, int]:
    """Its id in hex, and the sequence that says so. None if nothing has been sealed on this broker."""
    if named := await api.get_message(link, KEYS, last_by_subj=MASTER_SUBJECT):
        return named.payload.hex(), named.position
    end = await Log(link).end()
    for position in range(end, max(end - _LAST_COMMITS, 0), -1):
        if (commit := await Log(link).at(position)) and commit.trailer:
            return UNKNOWN_MASTER, 0
    return None, 0


async def check_master(link: Link, path: Path) -> Master:
    in_force, _ = await master_in_force(link)
    if in_force == UNKNOWN_MASTER:
        raise NoMasterKey(f"the log has sealed content, and the stream {KEYS} is empty; restore a backup")
    master = read_master(path)
    if in_force not in (None, master.id.hex()):
        found = f"{path} holds the master key {master.id.hex()}, and this log needs {in_force}"
        raise NoMasterKey(f"{found}; put that one there, or name it in ATTESTREAM_CONTENT_KEY")
    return master


async def take_up_master(link: Link, settings: Settings) -> None:
    """At a ledger's start. It makes a key only for a log that has none, or whose key is said to be lost."""
    path, (in_force, sequence) = master_path(settings), await master_in_force(link)
    if in_force in (None, settings.lost_content_key):
        if not path.exists():
            try:
                keep_master(path, f"{new_master_key()}\n".encode())
            except OSError as error:
                remedy = "name one in ATTESTREAM_CONTENT_KEY, such as that of `attestream broker config`"
                raise NoMasterKey(f"{path} cannot be made ({error.strerror}); {remedy}") from None
            log.info("made the master key %s. Without it or a backup, no content can be read", path)
        with suppress(api.BrokerError):  # another ledger was first, and the check says with which key
            await api.store(link, MASTER_SUBJECT, read_master(path).id, api.guard(sequence))
    try:
        await check_master(link, path)
    except NoMasterKey as fault:
        if in_force:
            fault.message += (
                f". If it is lost for good, start once with ATTESTREAM_LOST_CONTENT_KEY={in_force}"
            )
        raise
