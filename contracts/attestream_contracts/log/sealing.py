"""What stays in an entry's line, and what is content, which lies apart from it so that it can be erased.

The types decide. A field is content if it can hold any JSON or is marked `Content`, and so is every key that
a type does not name. The line keeps the rest, and in `$ledger.sealed` one salted digest of all its content.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple, TypeVar, get_args, get_type_hints

import msgspec
from msgspec import NODEFAULT, Raw, Struct
from msgspec.structs import replace

from attestream_contracts.jsontext import Fields, decode_fields, decode_typed, encode, is_null, raw
from attestream_contracts.log.attachments import SALT_BYTES, digest_of
from attestream_contracts.log.data import NOTES_KEY, Content, Data, Erased, Notes

ValueT = TypeVar("ValueT")
StructT = TypeVar("StructT", bound=Struct)

Contents = Mapping[str, bytes]
"""By digest: a salt, and then the JSON that the digest stands for."""

NO_CONTENTS: Contents = {}
BLANK = "…"
"""Stands for content in a string that cannot be left out."""

_BLANKS: dict[type, object] = {str: BLANK, Raw: Raw(b"null"), tuple: (), list: [], dict: {}}
_NOTES_KEY = encode(NOTES_KEY)
_IMPORTED, _TRUE = "imported", Raw(b"true")


class _Layout(NamedTuple):
    plain: frozenset[str]
    """The keys whose values can hold no content at all."""
    mixed: dict[str, str]
    """The attribute for each key whose value may be clear in part."""
    content: dict[str, tuple[Content, object]]
    """The mark and the default of each attribute that is content."""
    holding: tuple[str, ...]
    """The attributes that are content, or whose types have some."""
    get_holding: Callable[[Any], tuple[object, ...]]


def _parts(hint: object) -> Iterator[object]:
    yield hint
    for argument in get_args(hint):
        yield from _parts(argument)


def _structs(parts: list[object]) -> list[type[Struct]]:
    return [part for part in parts if isinstance(part, type) and issubclass(part, Struct)]


def _mark(parts: list[object]) -> Content | None:
    marks = (part for part in parts if isinstance(part, Content))
    return next(marks, Content() if Raw in parts or Any in parts else None)


def _has_content(parts: list[object], seen: tuple[type, ...] = ()) -> bool:
    return bool(_mark(parts)) or any(
        _has_content(list(_parts(hint)), (*seen, shape))
        for shape in _structs(parts)
        if shape not in seen
        for hint in get_type_hints(shape, include_extras=True).values()
    )


@cache
def layout_of(shape: type[Struct]) -> _Layout:
    hints = get_type_hints(shape, include_extras=True)
    plain, mixed, content, holding = set(), {}, {}, []
    for field in msgspec.structs.fields(shape):
        parts = list(_parts(hint := hints[field.name]))
        if mark := _mark(parts):
            may_be_none = field.required and (hint is Any or NoneType in get_args(hint))
            content[field.name] = mark, None if may_be_none else field.default
        if _has_content(parts):
            holding.append(field.name)
        if not (mark or _structs(parts)):
            plain.add(field.encode_name)
        elif mark != Content() or field.required:
            mixed[field.encode_name] = field.name
    get_holding = attrgetter(*holding, *holding[:1]) if holding else lambda _: ()  # two give a tuple
    return _Layout(frozenset(plain), mixed, content, tuple(holding), get_holding)


def without_content(value: ValueT) -> ValueT:
    """Any event, note or view, as it is without its content."""
    given: Any = value
    if isinstance(value, Struct):
        holding = layout_of(type(value)).holding
        given = replace(value, **{name: _clear_part(value, name) for name in holding}) if holding else value
    elif isinstance(value, list | tuple) and any(isinstance(item, Struct) for item in value):
        given = type(value)(map(without_content, value))
    elif isinstance(value, dict):
        given = {key: without_content(item) for key, item in value.items()}
    return given  # type: ignore[no-any-return]


def erased_view(erased: Erased, view: StructT) -> StructT:
    return replace(without_content(view), erased=erased)


def _clear_part(struct: Struct, name: str) -> object:
    value, content = getattr(struct, name), layout_of(type(struct)).content
    if name not in content:
        return without_content(value)
    mark, default = content[name]
    if mark.like:
        return dict.fromkeys(value, _BLANKS[Raw]) | _sort(value, decode_typed(encode(value), mark.like))[0]
    if isinstance(value, bool) or (isinstance(value, str) and value in mark.but):
        return value
    return _BLANKS.get(type(value)) if default is NODEFAULT else default


def _sort(fields: Fields, event: Data) -> tuple[dict[str, Raw], dict[str, Raw]]:
    """The clear fields, and the content. A field that is clear only in part is in both."""
    plain, mixed, _, holding, _ = layout_of(type(event))
    clear, content = {}, {}
    for key, value in fields.items():
        if key in plain:
            clear[key] = value
        elif name := mixed.get(key):
            part = clear[key] = raw(_clear_part(event, name) if name in holding else getattr(event, name))
            if part != value:
                content[key] = value
        else:
            content[key] = value
    if _IMPORTED in content and not is_null(content[_IMPORTED]):  # rules ask whether it is there
        clear[_IMPORTED] = _TRUE
    return clear, content


def split(fields: Fields, event: Data, notes: Notes) -> tuple[dict[str, Raw], Notes, bytes | None]:
    """The fields and the notes that stay in the line, and the JSON of the content, if there is any."""
    clear, content = _sort(fields, event)
    if any(layout_of(type(notes)).get_holding(notes)):
        whole, notes = decode_fields(encode(notes)), without_content(notes)
        kept = decode_fields(encode(notes))
        if sealed := {key: value for key, value in whole.items() if kept.get(key) != value}:
            content[NOTES_KEY] = raw(sealed)
    return clear, notes, encode(content) if content else None


def data_of(fields: bytes, notes: Notes) -> Raw:
    """An entry's `data`, from the JSON object of its fields."""
    return Raw(b'%b%b"$ledger":%b}' % (fields[:-1], b"," if len(fields) > 2 else b"", encode(notes)))


def joined(data: Raw, content: bytes) -> Raw:
    """A line's `data`, with its content laid over it."""
    if not has_notes(content):  # a key may now stand twice, and every reader takes the last
        return Raw(b"%b,%b" % (bytes(data)[:-1], content[1:]))
    fields, sealed = decode_fields(data), decode_fields(content)
    if NOTES_KEY in sealed:
        sealed[NOTES_KEY] = raw(decode_fields(fields[NOTES_KEY]) | decode_fields(sealed[NOTES_KEY]))
    return raw(fields | sealed)


def has_notes(content: bytes) -> bool:
    """False only if it has none."""
    return content.find(_NOTES_KEY) >= 0


def salted(stored: bytes) -> bytes:
    """As one line of text: the salt in hex, and then the JSON."""
    return stored[:SALT_BYTES].hex().encode() + stored[SALT_BYTES:]


def read_salted(text: bytes) -> bytes:
    """Raises `ValueError`."""
    return bytes.fromhex(text[: 2 * SALT_BYTES].decode()) + text[2 * SALT_BYTES :]


def disclosed(line: bytes, stored: bytes | None) -> bytes:
    """A line, and after a tab its salt in hex and its content. JSON on one line has no tab of its own."""
    return b"%b\t%b" % (line, salted(stored)) if stored else line


def split_disclosed(text: bytes) -> tuple[bytes, Contents]:
    """The stored line and its content. Content that was altered has another digest, and so opens nothing."""
    line, end, rest = text.rpartition(b"}\t")
    try:
        stored = read_salted(rest)
    except ValueError:
        return text, NO_CONTENTS
    return (line + b"}", {digest_of(stored): stored}) if end and len(stored) > SALT_BYTES else (text, {})
