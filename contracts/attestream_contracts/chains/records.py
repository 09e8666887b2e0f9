"""Reading stored lines, each with the data and the notes of its type."""

from functools import cache, reduce
from operator import or_
from typing import Any, Literal, get_type_hints

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from attestream_contracts.chains.kinds import EVENT_TYPES, EXTENSION, event_type
from attestream_contracts.errors import cause_of, quoted
from attestream_contracts.jsontext import decode_fields, decode_typed, encode, raw, value_of
from attestream_contracts.log.attachments import SALT_BYTES
from attestream_contracts.log.data import NO_NOTES, NOTES_KEY, Erased, Extension, Flag, Notes
from attestream_contracts.log.entry import (
    FORMAT,
    UNREADABLE,
    Commit,
    Damage,
    Entry,
    Linked,
    Record,
    entry_hash,
    read_entry,
)
from attestream_contracts.log.kind import EventType, Submission
from attestream_contracts.log.sealing import (
    Contents,
    data_of,
    has_notes,
    joined,
    split,
    split_disclosed,
    without_content,
)
from attestream_contracts.runs.failures import with_error_type
from attestream_contracts.spans.conventions.reading import as_read_now
from attestream_contracts.spans.events import OtelSpan


def _notes_field(notes: type[Notes]) -> tuple[str, Any, Any]:
    return "ledger_notes", notes, msgspec.field(name=NOTES_KEY, default=notes())


@cache
def _notes_decoder(notes: type[Notes]) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(msgspec.defstruct("Noted", [_notes_field(notes)], gc=False))


def read_record(line: bytes, content: Contents | None = None) -> Record:
    """`content` is that of the line's commit. Without it, the record has only what is clear."""
    entry = read_entry(line)
    known, attached = event_type(entry.type), None
    notes_in = _notes_decoder((known or EXTENSION).notes).decode
    try:
        line.decode()
        notes = notes_in(entry.data).ledger_notes
        if content and (stored := content.get(notes.sealed)):
            entry = replace(entry, data=joined(entry.data, stored[SALT_BYTES:]))
            notes = notes_in(entry.data).ledger_notes if has_notes(stored) else notes
        event = decode_typed(entry.data, known.data) if known else None
    except UNREADABLE as error:
        cause = cause_of(error)
        raise Damage(f"entry {entry.seq} does not hold the data of {quoted(entry.type)} ({cause})") from None
    if content and notes.attachments:
        carried = ((name, content.get(item.digest)) for name, item in notes.attachments.items())
        attached = {name: Raw(stored[SALT_BYTES:]) for name, stored in carried if stored}
    record = Record(entry, entry_hash(line), event, notes, attached)
    return with_error_type(record) if entry.format == 1 else record


def read_in_commit(line: bytes, commit: Commit) -> Record:
    """Content that is neither there nor erased is flagged, so that its absence is never taken for either."""
    record = read_record(line, commit.content)
    if (digest := record.notes.sealed) and commit.content != {} and digest not in (commit.content or ()):
        return replace(record, notes=replace(record.notes, flags=(*record.notes.flags, Flag.CONTENT_LOST)))
    return record


def read_disclosed(text: bytes) -> Record:
    return read_record(*split_disclosed(text))


def opened_line(record: Record) -> bytes:
    """The entry with its content, for reading. Only the stored line has the entry's hash."""
    fields = decode_fields(record.entry.data)
    fields[NOTES_KEY] = fields.pop(NOTES_KEY)
    return encode(replace(record.entry, data=raw(fields)))


def as_erased(record: Record, erased: Erased) -> Record:
    """Of format 1 too, whose line keeps its content."""
    event, fields = record.event or Extension(), record.fields()
    clear, notes, _ = split(fields, event, record.notes)
    entry = replace(record.entry, data=data_of(encode(clear), notes))
    if isinstance(event, OtelSpan):  # what the content of format 1 says of its outcome must outlast it
        event = as_read_now(record, event)
    return Record(entry, record.hash, record.event and without_content(event), notes, None, erased)


def _whole(type_name: str, known: EventType) -> type:
    """An `Entry` of one type, whose `data` is that type's fields and the notes."""
    data = msgspec.defstruct("Data", [_notes_field(known.notes)], bases=(known.data,), kw_only=True)
    fields = get_type_hints(Entry, include_extras=True) | {"format": Literal[1, FORMAT], "data": data}
    del fields["type"]  # it is the tag
    return msgspec.defstruct("Whole", fields.items(), bases=(Linked,), tag_field="type", tag=type_name)


@cache
def _decoder() -> msgspec.json.Decoder[Any]:
    union: Any = reduce(or_, (_whole(name, known) for name, known in EVENT_TYPES.items()))
    return msgspec.json.Decoder(union)


def skim(line: bytes) -> tuple[Linked, Notes, str | None]:
    """The entry, its notes, and why its data cannot be read. Raises `Damage` if it is no entry at all."""
    try:
        line.decode()
        whole = _decoder().decode(line)
    except (ValueError, msgspec.DecodeError, RecursionError):  # damage, or a type that is not in the table
        return read_in_full(line)
    return whole, whole.data.ledger_notes, None


def read_in_full(line: bytes) -> tuple[Linked, Notes, str | None]:
    """An entry whose data cannot be read still has its place in a chain."""
    try:
        record = read_record(line)
    except Damage as damage:
        return read_entry(line), NO_NOTES, str(damage)
    return record.entry, record.notes, None


def repeats_clear_part(sent: Submission, record: Record) -> bool:
    """All that can be compared of an entry whose content is gone."""
    offered = split(sent.inline, sent.event, NO_NOTES)[0]
    kept = split(record.fields(), record.event or Extension(), NO_NOTES)[0]
    return sent.type == record.entry.type and value_of(encode(offered)) == value_of(encode(kept))
