"""The shape of JSON text, valid or not, read without building its values.

It goes a block at a time and stops as soon as it knows, so memory does not grow with the text, and no
Python code runs for each token of a large value.
"""

import re
from array import array
from collections.abc import Iterator
from itertools import accumulate, compress
from operator import countOf
from typing import NamedTuple

_STRING_PATTERN = rb'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"?'  # one that is never closed ends with its line
_STRING = re.compile(_STRING_PATTERN, re.DOTALL)
_TOKEN = re.compile(_STRING_PATTERN + rb"|[\[\]{},]", re.DOTALL)
_BLOCK = re.compile(rb'(?:[^"]{0,64}+%b|[^"]{1,64}+){1,512}+' % _STRING_PATTERN, re.DOTALL)

_NOT_MARKS = bytes(set(range(256)) - set(b"[]{},"))
_NEITHER_MARKS_NOR_QUOTES = _NOT_MARKS.replace(b'"', b"")
_AS_STEPS = bytes.maketrans(b"[{]},", b"\x01\x01\xff\xff\x00")
_AS_IS_COMMA = bytes.maketrans(b"[{]},", b"\x00\x00\x00\x00\x01")


class _Block(NamedTuple):
    start: int
    end: int
    marks: bytes
    """Its brackets and commas outside strings."""
    levels: list[int]
    """The nesting level before it, and then after each mark."""


def _marks(block: bytes) -> bytes:
    if b"\\" in block or b"\n" in block:
        return _STRING.sub(b"", block).translate(None, _NOT_MARKS)
    # Each quote opens or closes a string. Two side by side change nothing, and most strings end up so.
    pieces = block.translate(None, _NEITHER_MARKS_NOR_QUOTES).replace(b'""', b"").split(b'"')
    return b"".join(pieces[::2])


def _blocks(text: bytes) -> Iterator[_Block]:
    level = 0
    for found in _BLOCK.finditer(text):
        marks = _marks(found[0])
        levels = list(accumulate(array("b", marks.translate(_AS_STEPS)), initial=level))
        yield _Block(*found.span(), marks, levels)
        level = levels[-1]


def nests_deeper(text: bytes, levels: int) -> bool:
    if text.count(b"[") + text.count(b"{") <= levels:
        return False
    return any(max(block.levels) > levels for block in _blocks(text))


def has_more_members(text: bytes, members: int) -> bool:
    """Of the array or object that `text` is. Those of its members do not count."""
    commas = 0
    for block in _blocks(text) if text.count(b",") >= members else ():
        commas += countOf(compress(block.levels, block.marks.translate(_AS_IS_COMMA)), 1)
        if commas >= members:
            return True
    return False


def outer_marks(text: bytes, deepest: int) -> Iterator[tuple[int, bytes, int]]:
    """Each bracket and comma that leaves the level at `deepest` or less: its offset, itself, that level."""
    for block in _blocks(text):
        if min(block.levels) > deepest:
            continue
        offsets = (token.start() for token in _TOKEN.finditer(text, block.start, block.end))
        marks = (offset for offset in offsets if text[offset] != ord('"'))
        for offset, level in zip(marks, block.levels[1:], strict=True):
            if level <= deepest:
                yield offset, text[offset : offset + 1], level


def has_more_values(text: bytes, values: int) -> bool:
    """At any level. Each but the outermost follows a comma or an opening bracket."""
    blocks = _blocks(text) if sum(map(text.count, b"[{,")) > values else ()
    counts = (sum(map(block.marks.count, b"[{,")) for block in blocks)
    return any(count > values for count in accumulate(counts))
