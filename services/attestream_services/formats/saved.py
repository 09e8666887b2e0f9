"""Files as people save them. Every command that reads a user's text gets it from here, as does a POST."""

import gzip
import io
import json
import re
import sys
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import cast

from attestream_contracts import jsontext
from attestream_contracts.errors import Code, Refused
from attestream_contracts.limits import MIB

STANDARD_INPUT = Path("-")
MAX_INFLATED_BYTES = 512 * MIB
"""A small gzip file can stand for more than any machine holds."""
MAX_RESPLIT_VALUES = 5_000_000
"""Finding where a value ends builds it. A posted body with more goes to the ledger as it is."""

_PAGE_BYTES = MIB // 4
_GZIP_MAGIC = b"\x1f\x8b"
# It is lax, since a value with NaN or a control character must still be found, to fail alone.
# It only finds where a value ends, so it keeps no object.
_DECODER = json.JSONDecoder(parse_int=len, object_pairs_hook=len, strict=False)
_SPACE = re.compile(r"(?:[ \t\r\n]++|\xef\xbb\xbf)*+")
_END_OF_ARRAY = re.compile(r"\][ \t\r\n]*+\Z")


class _BrokenDocument(Refused):
    def __init__(self, error: json.JSONDecodeError | RecursionError, is_row: bool) -> None:
        self.is_row = is_row
        cause = "it nests too deeply"
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}"
        super().__init__(Code.MALFORMED_JSON, f"not valid JSON: {cause}; correct it, for none of it was read")


def read_saved(path: Path) -> bytes:
    """A file's text, or standard input's for `-`: inflated, as UTF-8, with no byte order mark.

    Raises `OSError`, or `Refused` with a message that does not name the file.
    """
    content = sys.stdin.buffer.read() if path == STANDARD_INPUT else path.read_bytes()
    return jsontext.as_utf8(_inflated(content) if content.startswith(_GZIP_MAGIC) else content)


def stored_lines(path: Path) -> Iterator[list[bytes]]:
    """Lines of any number, some at a time. They are inflated but not converted, since hashes cover them."""
    with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as opened:
        file = io.BufferedReader(cast(io.RawIOBase, opened), MIB)
        lines = gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP_MAGIC) else file
        while page := lines.readlines(_PAGE_BYTES):
            yield [line.removesuffix(b"\n") for line in page]


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def _inflated(content: bytes) -> bytes:
    inflated = io.BytesIO()
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(content)) as packed:
            while inflated.write(packed.read(MIB)):
                if inflated.tell() > MAX_INFLATED_BYTES:
                    limit = f"{MAX_INFLATED_BYTES // MIB} MiB"
                    raise Refused(Code.TOO_LARGE, f"it inflates to more than {limit}; unpack it first")
    except (OSError, EOFError, zlib.error) as error:
        raise Refused(Code.INVALID_REQUEST, f"its gzip data is damaged ({error}); copy it again") from None
    return inflated.getvalue()


def as_request(body: bytes) -> bytes:
    """A posted file as a body that the ledger takes, with the same events in the same order.

    A body that the ledger takes already is given back as it is. Raises `Refused`.
    """
    text = _normalised(body)
    if _is_json_lines(text) or jsontext.is_json(text) or jsontext.has_more_values(text, MAX_RESPLIT_VALUES):
        return text
    try:
        events = _split(text, jsontext.within_event_limit)
    except _BrokenDocument as broken:
        if broken.is_row:
            raise
        return text  # it is one event to the ledger, which gives it a result
    if events and events[0].startswith(b"["):  # at the head of the lines, it would pass for all of them
        return text
    # Like a line feed, a carriage return is space between tokens and a fault inside a string.
    return b"\n".join(event.replace(b"\n", b"\r") for event in events)


def numbered_values(content: bytes) -> list[tuple[int, bytes]]:
    """The values of JSON Lines, an array or a row of indented objects, each with its first line, from 1.

    A broken line is a value like any other. A broken array or row raises `Refused`, which names the line.
    """
    text = _normalised(content)
    numbered, line, end = [], 1, 0
    for value in jsontext.lines_of(text) if _is_json_lines(text) else _split(text, list):
        start = text.index(value, end)
        numbered.append((line := line + text.count(b"\n", end, start), value))
        line, end = line + value.count(b"\n"), start + len(value)
    return numbered


def _normalised(content: bytes) -> bytes:
    """UTF-8 with line feeds. Files that were joined end to end each bring their own byte order mark."""
    text = jsontext.as_utf8(content)
    return (text if b"\n" in text else text.replace(b"\r", b"\n")).replace(b"\n" + BOM_UTF8, b"\n")


def _is_json_lines(text: bytes) -> bool:
    return not jsontext.opens_a_document(text) and (
        b"\n" not in text or jsontext.is_json(next(jsontext.lines_of(text), b""))
    )


def _split(text: bytes, collect: Callable[[Iterable[bytes]], list[bytes]]) -> list[bytes]:
    is_row = False
    values = _decoded_values(text)
    try:
        first = list(islice(values, 1))
        is_row = not text.lstrip().startswith(b"[")
        return collect(chain(first, values))
    except (json.JSONDecodeError, RecursionError) as error:
        if jsontext.opens_a_document(text):
            raise _BrokenDocument(error, is_row) from None
    return collect(jsontext.lines_of(text))  # JSON Lines, of which the first is broken


def _decoded_values(content: bytes) -> Iterator[bytes]:
    """The items of an array, or values that follow each other, as they were written."""
    text = content.decode("latin-1")  # a character for each byte, so that bad UTF-8 costs only its own value
    at = _after_space(text, 0)
    if is_array := text.startswith("[", at):
        at = _after_space(text, at + 1)
    while not _END_OF_ARRAY.match(text, at) if is_array else at < len(text):
        end = _DECODER.raw_decode(text, at)[1]
        yield content[at:end]
        at = _after_space(text, end)
        if is_array and text.startswith(",", at):
            at = _after_space(text, at + 1)
        elif is_array and not _END_OF_ARRAY.match(text, at):
            raise json.JSONDecodeError("Expecting ',' or the array's last ']'", text, at)


def _after_space(text: str, at: int) -> int:
    return cast(re.Match[str], _SPACE.match(text, at)).end()


def printable(name: str) -> str:
    """A file system's names need not be Unicode, nor printable."""
    return "".join(char if char.isprintable() else "\ufffd" for char in name)
