"""Reading a line for an audit: as strictly as `read_record`, in one pass, and keeping only what links it."""

from functools import cache, reduce
from operator import or_
from typing import Any, Literal, Protocol, get_type_hints

import msgspec

from attestream_contracts.entry import FORMAT, Damage, Entry, Linked, read_entry, read_record
from attestream_contracts.events import EVENT_TYPES, Data
from attestream_contracts.notes import NO_NOTES, NOTES_KEY, Notes


class _Noted(Protocol):
    ledger_notes: Notes


class _Whole(Linked, Protocol):
    data: _Noted


def _whole(type_name: str, data: type[Data]) -> type:
    """An `Entry` of this format and one type, whose `data` is that type's fields and the notes."""
    notes = ("ledger_notes", Notes, msgspec.field(name=NOTES_KEY, default=NO_NOTES))
    fields = get_type_hints(Entry, include_extras=True) | {
        "format": Literal[FORMAT],
        "data": msgspec.defstruct(data.__name__, [notes], bases=(data,), kw_only=True),
    }
    del fields["type"]  # it is the tag
    return msgspec.defstruct("Whole", fields.items(), tag_field="type", tag=type_name, gc=False)


@cache
def _decoder() -> msgspec.json.Decoder[_Whole]:
    union: Any = reduce(or_, (_whole(name, known.data) for name, known in EVENT_TYPES.items()))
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
