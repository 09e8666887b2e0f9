"""Attachments in the JetStream object store. Each object is a salt followed by a field's JSON."""

import re
from base64 import urlsafe_b64encode
from collections.abc import AsyncIterator

import msgspec
import nats.errors
from nats.js.api import ObjectMeta, ObjectMetaOptions
from nats.js.errors import APIError
from nats.js.object_store import ObjectStore

from attestream._link import Link, Unreachable
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.limits import MAX_MESSAGE_BYTES
from attestream_contracts.wire import Commit
from attestream_services.broker.api import BrokerError, call, get_message
from attestream_services.broker.streams import BLOBS, BUCKET


class _Info(msgspec.Struct):
    nuid: str
    deleted: bool = False


class Blobs:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def put(self, namespace: str, digest: str, stored: bytes) -> None:
        name = f"{namespace}/{digest}"
        meta = ObjectMeta(name=name, options=ObjectMetaOptions(max_chunk_size=MAX_MESSAGE_BYTES))
        try:
            await ObjectStore(BUCKET, BLOBS, self._link.connection.jetstream()).put(name, stored, meta)
        except APIError as error:
            raise BrokerError(error.err_code or 0, error.description or "no reason given") from error
        except (nats.errors.Error, OSError) as error:
            raise Unreachable(f"cannot store an attachment ({error}); try again") from error

    async def chunks(self, namespace: str, digest: str, after: int = 0) -> AsyncIterator[Commit]:
        """The object's chunks after a sequence of the store. Raises `not_found` if there is no object."""
        found = await self._find(namespace, digest)
        if found is None:
            message = f"namespace {namespace!r} has no attachment {quoted(digest)}; it may have been erased"
            raise Refused(Code.NOT_FOUND, message)
        async for chunk in self._chunks_of(found[1], after):
            yield chunk

    async def get(self, namespace: str, digest: str) -> bytes | None:
        found = await self._find(namespace, digest)
        return b"".join([chunk.payload async for chunk in self._chunks_of(found[1], 0)]) if found else None

    async def remove(self, namespace: str, digest: str) -> None:
        # By sequence, which makes the broker overwrite the bytes. The store's own delete only purges.
        if found := await self._find(namespace, digest):
            async for chunk in self._chunks_of(found[1], 0):
                await call(self._link, f"STREAM.MSG.DELETE.{BLOBS}", {"seq": chunk.position})
            await call(self._link, f"STREAM.MSG.DELETE.{BLOBS}", {"seq": found[0]})

    async def _find(self, namespace: str, digest: str) -> tuple[int, _Info] | None:
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            return None
        name = urlsafe_b64encode(f"{namespace}/{digest}".encode()).decode()
        meta = await get_message(self._link, BLOBS, last_by_subj=f"$O.{BUCKET}.M.{name}")
        if meta is None:
            return None
        info = msgspec.json.decode(meta.payload, type=_Info)
        return None if info.deleted else (meta.position, info)

    async def _chunks_of(self, info: _Info, after: int) -> AsyncIterator[Commit]:
        subject = f"$O.{BUCKET}.C.{info.nuid}"
        while chunk := await get_message(self._link, BLOBS, seq=after + 1, next_by_subj=subject):
            yield chunk
            after = chunk.position
