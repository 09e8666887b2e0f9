"""What the notary must never lose, in plain files. Memory changes only after the disk has."""

import logging
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from attestream_contracts.jsontext import encode
from attestream_contracts.proof.checkpoint import (
    FIRST_EPOCH,
    SEED_BYTES,
    Checkpoint,
    Invalid,
    Signer,
    key_name,
    open_checkpoint,
    read_key,
)
from attestream_contracts.proof.merkle import EMPTY_ROOT
from attestream_services.runtime.startup import CannotStart

log = logging.getLogger(__name__)

_OWNER_ONLY = 0o600
_LEDGER_ID_BYTES = 8
_ENDING_FILE = "ending.json"

FileT = TypeVar("FileT")


class _Identity(msgspec.Struct, frozen=True, kw_only=True):
    ledger: str
    signing_key: bytes | None = None
    """None in a file restored from a backup that left the key out."""
    verifier_keys: list[str]
    """Newest first. A retired key's private half is kept nowhere."""


class _Promise(msgspec.Struct, frozen=True):
    checkpoint: str
    """The last one signed. Its origin holds the epoch."""
    closed_epochs: tuple[str, ...] = ()
    """The last checkpoint of each earlier epoch."""


class Ending(msgspec.Struct, frozen=True):
    """Left by a restore: more than the vault knows of may have been signed in these epochs."""

    reason: str
    namespaces: frozenset[str] | None
    """None is every one."""


def end_epochs(folder: Path, ending: Ending) -> None:
    """The notary that starts on this folder begins new ones before it signs anything."""
    if (path := folder / _ENDING_FILE).exists():  # the archive was made before the last restore's had begun
        earlier, later = _read(path, Ending).namespaces, ending.namespaces
        ending = Ending(ending.reason, earlier and later and earlier | later)
    _write(path, ending)


class Vault:
    def __init__(self, folder: Path) -> None:
        self._keys_file, self._promises_folder = folder / "keys.json", folder / "checkpoints"
        self._promises: dict[str, tuple[Checkpoint, _Promise]] = {}
        self.folder, self.ledger = folder, ""
        """An empty vault has no ledger id, and stays empty until `create`."""
        self.ending: Ending | None = None
        with self._starting():
            self._open()

    @contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CannotStart(
                f"the notary cannot use {self.folder} ({error}); check its disk and rights"
            ) from None

    def create(self) -> None:
        with self._starting():
            for made in (self.folder, self._promises_folder):
                made.mkdir(mode=0o700, parents=True, exist_ok=True)
                _sync_folder(made.parent)
            self._install_key(secrets.token_hex(_LEDGER_ID_BYTES), [])

    def _open(self) -> None:
        promised = sorted(self._promises_folder.glob("*.json"))
        if not promised and not self._keys_file.exists():
            return
        self._promises_folder.mkdir(mode=0o700, exist_ok=True)
        path = self._keys_file
        try:
            self._adopt(identity := _read(path, _Identity))
            for path in promised:
                self._recall(path)
            if (path := self.folder / _ENDING_FILE).exists():
                self.ending = _read(path, Ending)
        except (FileNotFoundError, ValueError, msgspec.DecodeError) as error:
            # Starting afresh would let the notary sign a second history under an origin that it has used.
            fault = "missing" if isinstance(error, FileNotFoundError) else f"damaged ({error})"
            raise CannotStart(
                f"{path} is {fault}, so the notary cannot know what it has signed. Put {self.folder} back "
                "from a backup, or move it away; the next start then says how to begin again with another key"
            ) from None
        if identity.signing_key is None:
            self.rotate()
            log.warning("%s had no signing key; give auditors the new one, %s", self._keys_file, self.keys[0])
        if stat.S_IMODE(self._keys_file.stat().st_mode) & ~_OWNER_ONLY:
            self._keys_file.chmod(_OWNER_ONLY)
            log.warning("others could read %s; consider `attestream keys --rotate`", self._keys_file)

    def _adopt(self, identity: _Identity) -> None:
        self.ledger = identity.ledger
        self.keys = [read_key(text) for text in identity.verifier_keys]
        if identity.signing_key is None:
            return
        self.signer = Signer(key_name(identity.ledger), identity.signing_key)
        if self.keys[:1] != [self.signer.key]:
            raise Invalid("the signing key is not the newest verifier key")

    def _recall(self, path: Path) -> None:
        promise = _read(path, _Promise)
        checkpoint, _ = open_checkpoint(promise.checkpoint, self.keys)
        if checkpoint.namespace != path.stem:
            raise Invalid(f"it is about the namespace {checkpoint.namespace!r}")
        self._promises[checkpoint.namespace] = checkpoint, promise

    def _install_key(self, ledger: str, older: list[str]) -> None:
        seed = secrets.token_bytes(SEED_BYTES)
        keys = [str(Signer(key_name(ledger), seed).key), *older]
        identity = _Identity(ledger=ledger, signing_key=seed, verifier_keys=keys)
        _write(self._keys_file, identity)
        self._adopt(identity)

    def rotate(self) -> None:
        self._install_key(self.ledger, [str(key) for key in self.keys])

    def forget_ending(self) -> None:
        (self.folder / _ENDING_FILE).unlink(missing_ok=True)
        self.ending = None

    @property
    def namespaces(self) -> set[str]:
        return set(self._promises)

    def signed(self, namespace: str) -> Checkpoint:
        """The last checkpoint. Every log extends the empty one, so that one needs no file."""
        if namespace in self._promises:
            return self._promises[namespace][0]
        return Checkpoint(self.ledger, namespace, FIRST_EPOCH, 0, EMPTY_ROOT)

    def promise(self, checkpoint: Checkpoint) -> None:
        """Make a checkpoint the last of its namespace. The caller has made sure that it may follow."""
        note = self.signer.sign(checkpoint.text)
        last, before = self._promises.get(checkpoint.namespace, (checkpoint, _Promise(note)))
        closed = () if last.epoch == checkpoint.epoch else (before.checkpoint,)
        promise = _Promise(note, before.closed_epochs + closed)
        _write(self._promises_folder / f"{checkpoint.namespace}.json", promise)
        self._promises[checkpoint.namespace] = checkpoint, promise


def _read(path: Path, shape: type[FileT]) -> FileT:
    return msgspec.json.decode(path.read_bytes(), type=shape)


def _write(path: Path, value: object) -> None:
    write_durably(path, msgspec.json.format(encode(value)) + b"\n")


def write_durably(path: Path, content: bytes) -> None:
    """After a crash or a power cut the file is the old one or the new one; on return, the new one."""
    draft = path.with_suffix(".tmp")
    draft.unlink(missing_ok=True)
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _OWNER_ONLY), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
