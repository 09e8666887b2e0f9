"""Erasure as a command sees it: what chains hold, the events that erase it, and how far the removal is."""

from collections import Counter
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import islice
from typing import Annotated, Any

import msgspec

from attestream_contracts.errors import Code, Refused
from attestream_contracts.jsontext import decode_fields, raw, without_nulls
from attestream_contracts.log.data import NOTES_KEY, Erased, Extension
from attestream_contracts.log.entry import Record
from attestream_contracts.log.erasure import CONTENT_ERASED, ContentErased, check_reason, erasure_of
from attestream_contracts.log.kind import Event, Submission
from attestream_contracts.log.sealing import split
from attestream_contracts.namespaces.events import AttachmentErased

MAX_DIGESTS = 2000
"""In one event or query, which then fits an entry and a message."""
MAX_SUBJECTS = 500

DigestBatch = Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_DIGESTS)]
SubjectBatch = Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_SUBJECTS)]


class Erasures(msgspec.Struct, frozen=True):
    """Which of the attachments are erased, by digest."""

    erased: dict[str, Erased] = {}


class Removal(Erasures, frozen=True):
    """`unfinished` counts the erased attachments whose bytes the broker may still hold."""

    unfinished: int = 0
    positions: dict[str, int] = {}
    """Of the commit that names each of the others, and may carry it."""


class Purge(msgspec.Struct, frozen=True):
    """What is left to do of some chains' erasures."""

    unfinished: int
    """Keys and attachments that the broker may still hold."""
    waiting_for: list[str]
    """Projectors whose files may still hold content."""
    replicated: bool = False
    """Then the servers' replication logs hold the keys for a while longer."""


class Expiring(msgspec.Struct, frozen=True):
    """What is older than an age."""

    chains: dict[str, int]
    """How many of each kind have such content."""
    attachments: int


class Holders(msgspec.Struct, frozen=True):
    """The chains that hold each attachment, by digest. Those that one chain holds alone are left out."""

    shared: dict[str, list[str]]


class Held(msgspec.Struct, frozen=True):
    """An attachment, and the first entry in which it was found."""

    digest: str
    subject: str
    seq: int
    field: str
    size: int
    inherited: bool


class Holdings:
    """What one chain's stored lines hold."""

    def __init__(self) -> None:
        self.attachments: dict[str, Held] = {}
        self.inline: dict[str, Counter[str]] = {}
        """Content of format 1, which stays in the log. By type of event: how many have each field."""
        self.unerased: list[int] = []
        """The `seq` of each entry with content or attachments that no erasure on the chain covers."""

    def add(self, record: Record[Any]) -> None:
        entry, notes = record.entry, record.notes
        if erased := erasure_of(record):
            self.unerased = [seq for seq in self.unerased if seq > (erased.through or 0)]
            return
        for field, item in notes.attachments.items():
            held = Held(item.digest, entry.subject, entry.seq, field, item.size, item.inherited)
            self.attachments.setdefault(item.digest, held)
        if inline := _inline_content(record) if entry.format == 1 else []:
            self.inline.setdefault(entry.type, Counter()).update(inline)
        if inline or notes.sealed or notes.attachments:
            self.unerased.append(entry.seq)


def _inline_content(record: Record[Any]) -> list[str]:
    _, _, content = split(without_nulls(record.fields()), record.event or Extension(), record.notes)
    fields = decode_fields(content or b"{}")
    copies = decode_fields(fields.pop(NOTES_KEY, b"{}"))
    return [*fields, *(f"{NOTES_KEY}.{name}" for name in copies)]


def check_attachment_erasure(sent: Submission) -> None:
    if isinstance(sent.event, AttachmentErased):
        check_reason(sent.event.reason)


def in_batches(items: Iterable[str], size: int = MAX_DIGESTS) -> Iterator[tuple[str, ...]]:
    remaining = iter(items)
    while batch := tuple(islice(remaining, size)):
        yield batch


def erasure_event(subject: str, erasure: ContentErased, event_id: str, source: str) -> Event:
    return Event(CONTENT_ERASED, subject, raw(erasure), event_id, source)


def attachment_erasures(
    subject: str, digests: Iterable[str], *, by: str | None, reason: str, source: str
) -> Iterator[Event]:
    """Each id follows from its event's data, so that sending one again records nothing."""
    for batch in in_batches(digests):
        data = raw(AttachmentErased(digests=list(batch), reason=reason, by=by))
        yield Event("attachment.erased", subject, data, sha256(data).hexdigest()[:32], source)


def erased_refusal(digest: str, erased: Erased) -> Refused:
    return Refused(Code.ERASED, f"attachment {digest} was erased at {erased.at}: {erased.reason}")
