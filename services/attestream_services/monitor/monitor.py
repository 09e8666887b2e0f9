"""The monitor's wiring: its key, a follower for each namespace, and the two ways that checkpoints come."""

import asyncio
import fcntl
import logging
import os
import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import msgspec

from attestream.transport.client import Client
from attestream.transport.home import make_private_folder
from attestream_contracts.api.queries import LATEST, AddCosignature, GetCheckpoint, GetOffer
from attestream_contracts.errors import DENIALS, Code, Refused
from attestream_contracts.proof.checkpoint import SEED_BYTES, Checkpoint, Invalid
from attestream_contracts.proof.cosignature import Cosigner
from attestream_services.monitor.follower import Alarm, Follower, Outdated, Trust
from attestream_services.runtime.service import together
from attestream_services.runtime.startup import CannotStart

log = logging.getLogger(__name__)

POLL_S = 0.25
DRAIN_S = 2


class _KeyFile(msgspec.Struct, frozen=True):
    name: str
    seed: bytes


def load_key(folder: Path, name: str | None) -> Cosigner:
    """Made on first use."""
    path = folder / "key.json"
    try:
        if not path.exists():
            _create_key(path, name or f"monitor-{secrets.token_hex(4)}")
        stored = msgspec.json.decode(path.read_bytes(), type=_KeyFile)
        cosigner = Cosigner(stored.name, stored.seed)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is damaged"
        raise CannotStart(f"cannot use {path} ({cause}); put it back, or name another --folder") from None
    if name not in (None, stored.name):
        raise CannotStart(
            f"the key in {folder} is named {stored.name}; drop --name, or name another --folder"
        )
    return cosigner


def _create_key(path: Path, name: str) -> None:
    make_private_folder(path.parent)
    draft = path.with_suffix(f".{secrets.token_hex(4)}")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(msgspec.json.encode(_KeyFile(name, secrets.token_bytes(SEED_BYTES))))
        file.flush()
        os.fsync(file.fileno())
    try:
        path.hardlink_to(draft)  # which never replaces the key of a monitor that started at the same time
    finally:
        draft.unlink()


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Two monitors with one key could each cosign another history."""
    with (folder / "key.json").open() as key:
        try:
            fcntl.flock(key, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CannotStart(f"another monitor uses {folder}; give this one its own --folder") from None
        yield


class Monitor:
    """Its methods raise `Alarm`."""

    def __init__(self, client: Client, cosigner: Cosigner, followers: Sequence[Follower]) -> None:
        self._client, self._key, self.followers = client, str(cosigner.key), followers
        self._said: dict[str, str] = {}

    async def once(self, follower: Follower) -> Checkpoint:
        """Check all that has been written so far. The notary is handed nothing, or it would wait for more."""
        note = (await self._client.ask(follower.namespace, GetCheckpoint(after=LATEST))).checkpoint
        signed = await _opened(follower, note)
        await follower.cosign(note, signed)
        return signed

    async def run(self, listener: socket.socket | None) -> None:
        jobs = [partial(self._follow, follower) for follower in self.followers]
        await together(*jobs, *([partial(self._serve, listener)] if listener else []))

    async def _serve(self, listener: socket.socket) -> None:
        from attestream_services.monitor.witness import witness_app
        from attestream_services.runtime.health import http_server

        alarms = asyncio.Queue[Alarm]()
        app = witness_app({each.namespace: each for each in self.followers}, alarms.put_nowait)
        async with http_server(app, listener, DRAIN_S, "h11"):
            raise await alarms.get()

    async def _follow(self, follower: Follower) -> None:
        """An outage is waited out."""
        offer = None
        while True:
            try:
                offer = await self._cosign_offer(follower, offer)
            except Outdated as outdated:
                self._say(follower, f"passing over an old checkpoint: {outdated}")
            except Refused as refusal:
                if refusal.code in DENIALS:
                    raise
                self._say(follower, f"waiting for the ledger: {refusal}")
            await asyncio.sleep(POLL_S)

    async def _cosign_offer(self, follower: Follower, last: int | None) -> int:
        offer = await self._client.ask(follower.namespace, GetOffer())
        if offer.id == last:
            return last
        signed = await _opened(follower, offer.checkpoint)
        async with follower.turn:
            line = await follower.cosign(offer.checkpoint, signed)
        try:
            handed = AddCosignature(offer=offer.id, key=self._key, cosignature=line)
            await self._client.ask(follower.namespace, handed)
        except Refused as refusal:
            if refusal.code not in (Code.FORBIDDEN, Code.NOT_FOUND):
                raise
            self._say(follower, f"the log holds so far, and the notary takes no cosignature: {refusal}")
        else:
            self._say(follower, f"the log holds so far, and {signed.origin} is being cosigned", logging.INFO)
        return offer.id

    def _say(self, follower: Follower, news: str, level: int = logging.WARNING) -> None:
        if self._said.get(follower.namespace) != news:
            self._said[follower.namespace] = news
            log.log(level, "%s: %s", follower.namespace, news)


async def _opened(follower: Follower, note: str) -> Checkpoint:
    try:
        return await follower.open(note)
    except Invalid as fault:
        remedy = "If the ledger's key was rotated, get the new one from its owner, and add it with --key."
        raise Alarm(f"the checkpoint of {follower.namespace} is not taken: {fault}", remedy=remedy) from None


@contextmanager
def open_monitor(
    client: Client, folder: Path, cosigner: Cosigner, namespaces: Sequence[str], trust: Trust
) -> Iterator[Monitor]:
    with _alone_in(folder), ExitStack() as mirrors:
        followers = []
        for namespace in dict.fromkeys(namespaces):
            followers.append(follower := Follower(client, namespace, folder, cosigner, trust))
            mirrors.enter_context(closing(follower.mirror))
        yield Monitor(client, cosigner, followers)
