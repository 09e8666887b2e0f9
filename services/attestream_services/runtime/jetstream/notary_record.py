"""What the broker keeps about the ledger's notary, for the times when that is away."""

from pathlib import Path
from typing import NamedTuple

import msgspec

from attestream.transport.link import Link
from attestream_contracts.jsontext import encode
from attestream_services.runtime.jetstream.api import get_message, store
from attestream_services.runtime.jetstream.log import Log
from attestream_services.runtime.jetstream.streams import TOKEN_BUCKET, TOKENS

RECORD_SUBJECT = f"$KV.{TOKEN_BUCKET}.notary.record"
"""Beside the tokens, where every ledger's services may write and no client may. No token has such a key."""

NOBODY = ""
"""The log began empty on this broker, and no notary has served it since."""
UNKNOWN = "unknown"
"""The log is older than the record, or was restored without the notary's files. It may have been signed."""


class NotaryRecord(msgspec.Struct, frozen=True):
    ledger: str = UNKNOWN
    """The ledger id of the one notary that may serve."""
    replaces: str | None = None
    """That of a lost notary, until every namespace's log tells of the change."""
    stopped: frozenset[str] = frozenset()
    """The namespaces whose log does not extend their last checkpoint."""
    earlier: tuple[str, ...] = ()
    """The ledger ids of all lost notaries, for which producers may still have spooled events."""


class Revision(NamedTuple):
    record: NotaryRecord
    number: int


async def read_record(link: Link) -> Revision:
    message = await get_message(link, TOKENS, last_by_subj=RECORD_SUBJECT)
    if message is None or not message.payload:  # a NATS tool deletes a key by storing nothing under it
        return Revision(NotaryRecord(), message.position if message else 0)
    return Revision(msgspec.json.decode(message.payload, type=NotaryRecord), message.position)


async def write_record(link: Link, record: NotaryRecord, over: Revision) -> None:
    """Raises `Refused`, to be tried again, if another has written since `over` was read."""
    if record != over.record:
        guard = {"Nats-Expected-Last-Subject-Sequence": str(over.number)}
        await store(link, RECORD_SUBJECT, encode(record), guard)


async def mark_if_new(link: Link) -> None:
    """Before the first append. Once the log has entries, nothing else shows that none was ever signed."""
    found = await read_record(link)
    if found.record.ledger == UNKNOWN and not await Log(link).end():
        await write_record(link, NotaryRecord(NOBODY), found)


async def name_restored_notary(link: Link, keys_file: Path) -> None:
    """In place of what services left that ran on the empty broker. The file may be missing or damaged."""
    try:
        ledger = msgspec.json.decode(keys_file.read_bytes(), type=NotaryRecord).ledger
    except (FileNotFoundError, msgspec.DecodeError, UnicodeError):
        ledger = UNKNOWN
    await write_record(link, NotaryRecord(ledger), await read_record(link))
