"""The stored entry, its hash, and the rule that links entries into a chain."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Annotated, Generic, Literal, NamedTuple

import msgspec
from msgspec import Meta, Raw
from typing_extensions import TypeVar

from attestream_contracts.errors import cause_of, quoted
from attestream_contracts.jsontext import decode_fields
from attestream_contracts.log.data import NOTES_KEY, Data, Erased, Notes
from attestream_contracts.log.subjects import ChainName

FORMAT = 2
_HIGHEST_FORMAT = 2**31 - 1
GENESIS = "0" * 64
TRAILER_MARK = b"\0sealed\0"
"""Follows the last line of a commit that has content. No line of JSON can begin so."""


class Linked(msgspec.Struct, frozen=True, gc=False):
    """The fields that give an entry its format and its place."""

    specversion: Literal["1.0"]
    format: int
    namespace: str
    subject: str
    seq: Annotated[int, Meta(ge=1, le=2**53)]
    prev: str


class Entry(Linked, frozen=True, gc=False):
    """One accepted event as it is stored: a line of UTF-8 JSON that is also a CloudEvent."""

    id: str
    source: str
    authid: str
    type: str
    time: str
    recordedtime: str
    data: Raw


def entry_hash(line: bytes) -> str:
    # `line` is the stored bytes without the newline, never a re-encoding: an encoder that wrote
    # one byte differently would make every older entry look tampered with. The zero byte makes
    # this the entry's RFC 6962 leaf hash as well.
    return sha256(b"\0" + line).hexdigest()


class Head(NamedTuple):
    """The end of a chain."""

    seq: int = 0
    hash: str = GENESIS


NotesT = TypeVar("NotesT", bound=Notes, default=Notes, covariant=True)


class Record(msgspec.Struct, Generic[NotesT], frozen=True, gc=False):
    """An entry, read. Its content is back in `entry.data`, `event` and `notes`, if the reader had it."""

    entry: Entry
    hash: str
    """Of the stored line."""
    event: Data | None
    """None for a type that this version does not know."""
    notes: NotesT
    """Of the class that goes with the event's type."""
    attached: Mapping[str, Raw] | None = None
    """By field: the attachments that came in its commit, as large ones do that are not private."""
    erased: Erased | None = None
    """Set by a reader that knows of the erasure, and has taken the content out."""

    @property
    def head(self) -> Head:
        return Head(self.entry.seq, self.hash)

    def fields(self) -> dict[str, Raw]:
        """The inline fields of `data`, as they were sent."""
        fields = decode_fields(self.entry.data)
        fields.pop(NOTES_KEY, None)
        return fields


class Damage(Exception):
    """A stored line cannot be part of its chain."""


class NotAnEntry(Damage):
    pass


class NewerFormat(Damage):
    """The line may be sound: a later version wrote it."""


class _Versioned(msgspec.Struct):
    format: int


_ENTRY = msgspec.json.Decoder(Entry)
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def split_lines(stored: bytes) -> list[bytes]:
    """Only a line feed ends a line: text inside an entry may hold any other separator."""
    return stored.removesuffix(b"\n").split(b"\n")


def read_entry(line: bytes) -> Entry:
    try:
        entry = _ENTRY.decode(line)
    except UNREADABLE as error:
        _refuse_other_format(_format_of(line))
        raise NotAnEntry(f"the line is not an entry ({cause_of(error)})") from None
    _refuse_other_format(entry.format)
    return entry


def _format_of(line: bytes) -> int:
    try:
        return msgspec.json.decode(line, type=_Versioned).format
    except UNREADABLE:
        return FORMAT


def _refuse_other_format(number: int) -> None:
    if not 0 < number <= _HIGHEST_FORMAT:
        raise Damage("the entry has a format that no version writes")
    if number > FORMAT:
        raise NewerFormat(
            f"the entry has the newer format {number}, and this version knows {FORMAT}; upgrade attestream"
        )


def is_newer(line: bytes) -> bool:
    return FORMAT < _format_of(line) <= _HIGHEST_FORMAT


def check_link(name: ChainName, head: tuple[int, str], entry: Linked) -> None:
    """Raise unless `entry` is the next one of the chain `name`, which ends at `head`."""
    if entry.namespace != name.namespace or entry.subject != name.subject:
        raise Damage(f"entry {entry.seq} belongs to {quoted(entry.subject)} in {quoted(entry.namespace)}")
    seq, last_hash = head
    if entry.seq != seq + 1:
        raise Damage(f"entry {entry.seq} stands where entry {seq + 1} should")
    if entry.prev != last_hash:
        raise Damage(f"the prev of entry {entry.seq} is not the hash of the entry before it")


class Trailer(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A commit's content, compressed and encrypted. It is stored as MessagePack."""

    key: bytes
    """The id of its key."""
    nonce: bytes
    base: bytes
    """The nonce of an earlier commit under that key, whose content helped to compress this. Or empty."""
    base_position: int
    apart: int
    """If not 0, `ciphertext` lies at this sequence of the content stream, from where it can be removed."""
    ciphertext: bytes


_TRAILER = msgspec.msgpack.Decoder(Trailer)


class Commit(msgspec.Struct, frozen=True, gc=False):
    """One message of the log: one or more entries of one chain, a line each."""

    position: int
    subject: str
    payload: bytes
    """The lines."""
    trailer: bytes = b""
    """Their content, encrypted. No hash covers it."""
    content: Mapping[str, bytes] | None = None
    """Once the trailer is opened: by digest, a salt and JSON. Empty if erased, and None if it cannot be."""

    @classmethod
    def stored(cls, position: int, subject: str, message: bytes) -> "Commit":
        lines, mark, trailer = message.partition(b"\n" + TRAILER_MARK)
        return cls(position, subject, lines + mark[:1], trailer)

    @property
    def message(self) -> bytes:
        return self.payload + TRAILER_MARK + self.trailer if self.trailer else self.payload

    @property
    def size(self) -> int:
        return len(self.payload) + sum(map(len, (self.content or {}).values()))

    def read_trailer(self) -> Trailer | None:
        """None too if it is damaged."""
        try:
            return _TRAILER.decode(self.trailer)
        except msgspec.DecodeError:
            return None
