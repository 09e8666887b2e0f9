"""What the broker keeps of webhooks: each one, its cursor, and a mark for each message that it was sent.

They lie beside the tokens, where services may write and no client may. So they outlast any projection.
"""

from collections.abc import AsyncIterator
from typing import Generic, NamedTuple, TypeVar

import msgspec

from attestream.transport.link import Link
from attestream_contracts.jsontext import encode
from attestream_services.runtime.jetstream import api
from attestream_services.runtime.jetstream.streams import TOKEN_BUCKET, TOKENS

PREFIX = f"$KV.{TOKEN_BUCKET}.webhook."

ValueT = TypeVar("ValueT")


class SealedHook(msgspec.Struct, frozen=True):
    key: bytes
    """The id of the content key that seals it, and nothing else."""
    ciphertext: bytes


class Progress(msgspec.Struct, frozen=True):
    position: int = 0
    """Every alert of the log up to here has been delivered."""
    delivered_at: str | None = None
    problem: str | None = None


class Mark(msgspec.Struct, frozen=True, omit_defaults=True):
    sender: str | None = None
    """The instance that is sending the message. None once it is delivered."""


class Slot(NamedTuple, Generic[ValueT]):
    """One key of the bucket."""

    link: Link
    key: str
    shape: type[ValueT]

    async def read(self) -> tuple[ValueT | None, int]:
        """The value, and its revision."""
        found = await api.get_message(self.link, TOKENS, last_by_subj=PREFIX + self.key)
        value = msgspec.json.decode(found.payload, type=self.shape) if found and found.payload else None
        return value, found.position if found else 0

    async def write(self, value: ValueT | None, over: int | None = None) -> None:
        """Raises `Refused` if it no longer has the revision `over`."""
        guard = None if over is None else api.guard(over)
        await api.store(self.link, PREFIX + self.key, b"" if value is None else encode(value), guard)


def hook_slot(link: Link, namespace: str, hook_id: str) -> Slot[SealedHook]:
    return Slot(link, f"hook.{namespace}.{hook_id}", SealedHook)


def progress_slot(link: Link, hook_id: str) -> Slot[Progress]:
    return Slot(link, f"progress.{hook_id}", Progress)


def mark_slot(link: Link, message_id: str) -> Slot[Mark]:
    return Slot(link, f"sent.{message_id}", Mark)


async def records(link: Link, keys: str = ">", after: int = 0) -> AsyncIterator[tuple[str, bytes, int]]:
    """The key, value and revision of each that matches and was written since. A removed one is empty."""
    while found := await api.get_message(link, TOKENS, seq=after + 1, next_by_subj=PREFIX + keys):
        yield found.subject.removeprefix(PREFIX), found.payload, (after := found.position)
