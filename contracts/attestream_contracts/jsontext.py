"""JSON as text. A producer's values travel as bytes, so that numbers keep their digits."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec
from msgspec import Raw

from attestream_contracts.errors import Code, Refused
from attestream_contracts.limits import MAX_NESTING_LEVELS

Fields = Mapping[str, Raw]

encode = msgspec.json.Encoder().encode
decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode

_NULL = Raw(b"null")
_ARRAY = msgspec.json.Decoder(list[Raw])
_STRUCTURE = re.compile(rb'"(?:[^"\\\n]++|\\.)*+"?|[\[\]{},]', re.DOTALL)
_OPENS_MANY_LINES = re.compile(rb"\{[ \t\r]*\n")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ESCAPE = re.compile(r"\\(?:ud[89ab]\w\w\\ud[c-f]\w\w|(?P<half>ud[89a-f]\w\w)|.)", re.IGNORECASE)
_MAX_INT_DIGITS = 640
"""The least at which Python can be told to refuse a conversion."""


class Number(msgspec.Struct, frozen=True):
    """A JSON number of any size. Unlike Python's own numbers, it never equals `true` or `false`."""

    value: Decimal | str


def _number(digits: str) -> Number:
    try:
        return Number(Decimal(digits))
    except InvalidOperation:  # an exponent beyond what Decimal holds
        return Number(digits)


def value_of(text: bytes | Raw) -> object:
    """Decode valid JSON exactly: two texts give equal results only if they are the same JSON value."""
    return json.loads(bytes(text), parse_int=_number, parse_float=_number)


def editable(text: bytes | str) -> Any:
    """Decode into plain values that `encode` writes back with the same digits, for a fraction stays `Raw`.

    NaN and Infinity, which Python writes although JSON lacks them, become strings.
    """
    return json.loads(text, parse_int=_whole_number, parse_float=Raw, parse_constant=str)


def _whole_number(digits: str) -> int | Raw:
    return int(digits) if len(digits) <= _MAX_INT_DIGITS and digits != "-0" else Raw(digits)


def whole_characters(text: str) -> str:
    """JSON in which U+FFFD stands for each half of a surrogate pair that a cut has left as an escape."""
    if not _SURROGATE.search(text):
        return text
    return _ESCAPE.sub(lambda found: r"\ufffd" if found["half"] else found[0], text)


def text_of(value: Raw) -> str:
    """A string as itself, and any other value as its JSON."""
    text = bytes(value)
    return msgspec.json.decode(text, type=str) if text.startswith(b'"') else text.decode()


def raw(value: object) -> Raw:
    return Raw(encode(value))


def is_null(value: Raw) -> bool:
    return len(value) == 4 and bytes(value) == b"null"


def without_nulls(fields: Fields) -> dict[str, Raw]:
    return {name: value for name, value in fields.items() if value != _NULL}


def compact(text: bytes) -> bytes:
    """Check that `text` is one JSON value, and put it on one line without touching a token."""
    if text.count(b"[") + text.count(b"{") > MAX_NESTING_LEVELS and _nests_too_deeply(text):
        raise Refused(
            Code.TOO_DEEP,
            f"the event nests more than {MAX_NESTING_LEVELS} levels; send the deep part as a string",
        )
    try:
        text.decode()
        return msgspec.json.format(text, indent=-1)
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not UTF-8; save or send the text as UTF-8"
    except msgspec.DecodeError as error:
        cause = _syntax_error(text, error)
    raise Refused(Code.MALFORMED_JSON, f"not valid JSON: {cause}")


def _syntax_error(text: bytes, error: msgspec.DecodeError) -> str:
    try:
        json.loads(text.decode(), parse_int=str, parse_constant=int)
    except json.JSONDecodeError as plainer:
        place = f"line {plainer.lineno} of the event, " if plainer.lineno > 1 else ""
        cause = plainer.msg.removesuffix(" at")
        return f"{cause} at {place}column {plainer.colno}; correct it and send the event again"
    except ValueError:
        return "NaN and Infinity are not JSON; send them as strings"
    if re.search(rb"\\u[dD][89a-fA-F]", text):
        return "a string holds half of a surrogate pair; remove it, or cut the text between characters"
    return str(error)


def _tokens(text: bytes) -> Iterator[tuple[int, bytes, int]]:
    """Each bracket and comma outside strings: its offset, itself, and the nesting level after it."""
    level = 0
    for token in _STRUCTURE.finditer(text):
        mark = text[token.start() : token.start() + 1]
        if mark != b'"':
            level += (mark in b"[{") - (mark in b"]}")
            yield token.start(), mark, level


def _nests_too_deeply(text: bytes) -> bool:
    return any(level > MAX_NESTING_LEVELS for _, _, level in _tokens(text))


def as_utf8(body: bytes) -> bytes:
    """Drop a byte order mark, and recode UTF-16 and UTF-32."""
    encoding = json.detect_encoding(body)
    if encoding.startswith("utf-8"):
        return body.removeprefix(BOM_UTF8)
    try:
        return body.decode(encoding).encode()
    except UnicodeError as error:
        raise Refused(Code.MALFORMED_JSON, f"not valid text: {error}; save it as UTF-8") from None


def split_values(body: bytes) -> list[bytes]:
    """Split one value, an array, JSON Lines or a row of indented objects into its values.

    The values are not checked here, so that a bad one costs only itself.
    """
    text = _with_line_feeds(as_utf8(body)).strip()
    if text.startswith(b"["):
        try:
            return [bytes(item) for item in _ARRAY.decode(text)]
        except (msgspec.DecodeError, RecursionError):
            return _split_array(text)
    if _OPENS_MANY_LINES.match(text):
        return _split_objects(text)
    first, newline, _ = text.partition(b"\n")
    if newline and not _is_one_value(first):  # a broken line, or the first of an object's lines
        objects = _split_objects(text)
        if all(map(_is_one_value, objects)):
            return objects
    return _trimmed(text.split(b"\n"))


def numbered_values(body: bytes) -> list[tuple[int, bytes]]:
    """The values of `split_values`, each with the number of the line on which it begins, from 1."""
    text = _with_line_feeds(as_utf8(body))
    numbered, line, end = [], 1, 0
    for value in split_values(text):
        start = text.index(value, end)
        numbered.append((line := line + text.count(b"\n", end, start), value))
        line, end = line + value.count(b"\n"), start + len(value)
    return numbered


def _with_line_feeds(text: bytes) -> bytes:
    """A carriage return alone ends a line only in a text that has no other line ends."""
    return text if b"\n" in text else text.replace(b"\r", b"\n")


def _trimmed(pieces: Iterable[bytes]) -> list[bytes]:
    """Files that were joined end to end each bring their own byte order mark."""
    return [text for piece in pieces if (text := piece.strip().removeprefix(BOM_UTF8).strip())]


def _is_one_value(text: bytes) -> bool:
    try:
        msgspec.json.decode(text, type=Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _split_array(text: bytes) -> list[bytes]:
    items, start = [], 1
    for offset, mark, level in _tokens(text):
        if (level, mark) in ((1, b","), (0, b"]")):
            items.append(text[start:offset].strip())
            start = offset + 1
        if level == 0:
            # Where the brackets do not enclose the whole text, no piece can be trusted to be an item.
            return [item for item in items if item] if start == len(text) else [text]
    return [text]


def _split_objects(text: bytes) -> list[bytes]:
    ends = [offset + 1 for offset, mark, level in _tokens(text) if (level, mark) == (0, b"}")]
    return _trimmed(text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True))
