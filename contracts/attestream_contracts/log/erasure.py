"""The event that erases a chain's content. Any chain takes it, and every fold must heed it."""

from typing import Annotated

from msgspec import Meta

from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.log.data import Data, Erased
from attestream_contracts.log.entry import Head, Record
from attestream_contracts.log.subjects import ChainName

CONTENT_ERASED = "content.erased"
MAX_ERASURE_REASON_CHARS = 1000

ErasureReason = Annotated[str, Meta(max_length=MAX_ERASURE_REASON_CHARS)]
Eraser = Annotated[str, Meta(max_length=256)]


class ContentErased(Data, frozen=True):
    """The content and the attachments of this chain's earlier entries are erased, and their keys go."""

    reason: ErasureReason
    by: Eraser | None = None
    through: Annotated[int, Meta(ge=1, le=2**53)] | None = None
    """For erasure by age: the last entry that goes. Leave it out for all."""


def check_reason(reason: str) -> None:
    if not reason.strip():
        raise Refused(Code.BLANK_VALUE, "an erasure needs a reason; say why the content must go")


def check_erasure(name: ChainName, head: Head, event: ContentErased) -> None:
    check_reason(event.reason)
    if (event.through or 1) > head.seq:
        lacks = f"entry {event.through}" if head.seq else "entries"
        raise Refused(Code.NOT_FOUND, f"chain {quoted(name.subject)} has no {lacks}; check what you named")


def erasure_of(record: Record) -> Erased | None:
    entry, event = record.entry, record.event
    if not isinstance(event, ContentErased):
        return None
    return Erased(entry.recordedtime, event.reason, entry.subject, event.by, event.through or entry.seq - 1)


def covers(erased: Erased | None, seq: int) -> bool:
    return erased is not None and seq <= (erased.through or 0)


def furthest(before: Erased | None, erased: Erased) -> Erased:
    """The erasure that a chain's reads show."""
    return before if before and covers(before, erased.through or 0) else erased
