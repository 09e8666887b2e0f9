"""Attachments in the JetStream object store. Each is a salt and a field's JSON, encrypted since format 2.

Objects have the store's own layout, so any NATS client lists them. They are not written or removed with
its library, which purges what it discards, and a purge leaves the bytes in the broker's files.
"""

import re
from base64 import urlsafe_b64encode
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from typing import NamedTuple
from uuid import uuid4

import msgspec

from attestream.transport.link import Link
from attestream_contracts.errors import Refused
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import MAX_MESSAGE_BYTES
from attestream_contracts.log.entry import Commit
from attestream_services.runtime.jetstream.api import (
    WRONG_LAST_SEQUENCE,
    BrokerError,
    call,
    get_message,
    guard,
    leader_info,
    store,
)
from attestream_services.runtime.jetstream.streams import BLOBS, BUCKET

ORPHAN_AGE_S = 600.0
"""An object this old that no entry names will never have one."""

_DESCRIPTIONS = f"$O.{BUCKET}.M"
_CHUNKS = f"$O.{BUCKET}.C"


class _Description(msgspec.Struct):
    name: str
    nuid: str
    mtime: datetime
    deleted: bool = False


class Stored(NamedTuple):
    namespace: str
    digest: str
    position: int
    """Of its description, in the store's stream."""
    chunk_subject: str
    begun: datetime


class Blobs:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def put(self, namespace: str, digest: str, stored: bytes) -> None:
        """The description goes first, so that whatever is left of an interrupted write can be found."""
        try:
            chunk_subject = await self._describe(namespace, digest, stored)
            for start in range(0, len(stored), MAX_MESSAGE_BYTES):
                await store(self._link, chunk_subject, stored[start : start + MAX_MESSAGE_BYTES])
        except BrokerError:
            with suppress(Refused):  # then it goes as an orphan
                await self.remove(namespace, digest)
            raise

    async def find(self, namespace: str, digest: str) -> Stored | None:
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            return None
        message = await get_message(self._link, BLOBS, last_by_subj=_described_at(namespace, digest))
        return _read(message) if message else None

    async def chunks(self, found: Stored, after: int = 0) -> AsyncIterator[Commit]:
        """The object's chunks after a sequence of the store."""
        while chunk := await get_message(self._link, BLOBS, seq=after + 1, next_by_subj=found.chunk_subject):
            yield chunk
            after = chunk.position

    async def get(self, namespace: str, digest: str) -> bytes | None:
        found = await self.find(namespace, digest)
        return b"".join([chunk.payload async for chunk in self.chunks(found)]) if found else None

    async def remove(self, namespace: str, digest: str) -> None:
        """By sequence, which makes the broker overwrite the bytes. The description goes last."""
        if found := await self.find(namespace, digest):
            async for chunk in self.chunks(found):
                await call(self._link, f"STREAM.MSG.DELETE.{BLOBS}", {"seq": chunk.position})
            await call(self._link, f"STREAM.MSG.DELETE.{BLOBS}", {"seq": found.position})

    async def extent(self) -> tuple[str, int]:
        """When the store's stream was made, which tells it from another, and its last sequence."""
        info = await leader_info(self._link, BLOBS)
        return info["created"], info["state"]["last_seq"]

    async def older_than(self, moment: datetime, after: int, limit: int) -> list[Stored]:
        """The next objects after a sequence of the store, up to the first that was begun too late."""
        objects: list[Stored] = []
        while len(objects) < limit and (
            message := await get_message(self._link, BLOBS, seq=after + 1, next_by_subj=f"{_DESCRIPTIONS}.>")
        ):
            after = message.position
            if found := _read(message):
                if found.begun > moment:
                    break
                objects.append(found)
        return objects

    async def _describe(self, namespace: str, digest: str, stored: bytes) -> str:
        """Give the subject of the object's chunks."""
        nuid = uuid4().hex
        description = {
            "name": f"{namespace}/{digest}",
            "bucket": BUCKET,
            "nuid": nuid,
            "size": len(stored),
            "chunks": -(-len(stored) // MAX_MESSAGE_BYTES),
            "digest": f"SHA-256={urlsafe_b64encode(sha256(stored).digest()).decode()}",
            "mtime": datetime.now(UTC),
            "options": {"max_chunk_size": MAX_MESSAGE_BYTES},
        }
        message = (_described_at(namespace, digest), encode(description), guard(0))
        try:
            await store(self._link, *message)
        except BrokerError as error:
            if error.number not in WRONG_LAST_SEQUENCE:
                raise
            await self.remove(namespace, digest)  # an earlier try, whose answer was lost
            await store(self._link, *message)
        return f"{_CHUNKS}.{nuid}"


def _described_at(namespace: str, digest: str) -> str:
    return f"{_DESCRIPTIONS}.{urlsafe_b64encode(f'{namespace}/{digest}'.encode()).decode()}"


def _read(message: Commit) -> Stored | None:
    """None for what another program has deleted from the store, or put there."""
    try:
        described = msgspec.json.decode(message.payload, type=_Description)
    except (msgspec.DecodeError, UnicodeError):
        return None
    name = re.fullmatch(r"(.+)/([0-9a-f]{64})", described.name)
    if described.deleted or not name:
        return None
    begun = described.mtime if described.mtime.tzinfo else described.mtime.replace(tzinfo=UTC)
    return Stored(name[1], name[2], message.position, f"{_CHUNKS}.{described.nuid}", begun)
