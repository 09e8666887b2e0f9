"""How two JSON values differ, in words that a person can act on."""

import re
from collections.abc import Collection, Iterator
from fnmatch import translate
from functools import lru_cache
from itertools import takewhile
from typing import Any

import msgspec
from msgspec import UNSET, Raw

from attestream_contracts.jsontext import encode, value_of
from attestream_contracts.text import plain

MAX_SHOWN_CHARS = 160
_CONTEXT_CHARS = 40
_PLAIN_KEY = re.compile(r"[\w-]{1,80}")


class Difference(msgspec.Struct, frozen=True):
    """One place, such as `messages[2].text`, and the JSON that each side has there, or None.

    A long value is cut to the part around its first differing character.
    """

    path: str
    before: str | None
    after: str | None

    def __str__(self) -> str:
        sides = (plain(side) if side is not None else "(absent)" for side in (self.before, self.after))
        return (f"{plain(self.path)}: " if self.path else "") + " -> ".join(sides)


def differences(
    before: Any, after: Any, ignore: Collection[str] = (), path: str = ""
) -> Iterator[Difference]:
    """Lazily, in the values' own order. `UNSET` is an absent value, and `path` names the values themselves.

    The order of keys does not count, nor the spelling of a number; `true` is not 1. Each of `ignore` is the
    name of a key at any depth, or a whole path, in which `*` stands for any text.
    """
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            if not _is_ignored(key, inner := _member(path, key), ignore):
                yield from differences(before.get(key, UNSET), after.get(key, UNSET), ignore, inner)
    elif isinstance(before, list) and isinstance(after, list):
        for index, one, other in _paired(before, after):
            if not _is_ignored(None, inner := f"{path}[{index}]", ignore):
                yield from differences(one, other, ignore, inner)
    elif not _is_same(before, after):
        yield Difference(path, *_shown(before, after))


def without(value: Any, ignore: Collection[str], path: str = "") -> Any:
    """The value less what `differences` would pass over. An ignored item of a list becomes None."""
    if ignore and isinstance(value, dict):
        members = ((key, _member(path, key)) for key in value)
        return {
            key: without(value[key], ignore, at) for key, at in members if not _is_ignored(key, at, ignore)
        }
    if ignore and isinstance(value, list):
        items = ((item, f"{path}[{index}]") for index, item in enumerate(value))
        return [None if _is_ignored(None, at, ignore) else without(item, ignore, at) for item, at in items]
    return value


def _member(path: str, key: str) -> str:
    if not _PLAIN_KEY.fullmatch(key):
        return f"{path}[{_cut(encode(key).decode(), 0)}]"
    return f"{path}.{key}" if path else key


def _is_ignored(key: str | None, path: str, ignore: Collection[str]) -> bool:
    return bool(ignore) and (key in ignore or _any_of(*ignore).match(path) is not None)


@lru_cache(maxsize=64)
def _any_of(*paths: str) -> re.Pattern[str]:
    # A bracket is part of a path here, and no set of characters.
    return re.compile("|".join(translate(each.replace("[", "[[]")) for each in paths))


def _paired(before: list[Any], after: list[Any]) -> Iterator[tuple[int, Any, Any]]:
    """By position, but for a common end, so that one inserted item is one difference."""
    ends = zip(reversed(before), reversed(after), strict=False) if len(before) != len(after) else ()
    end = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], ends))
    ours, theirs = len(before) - end, len(after) - end
    for index in range(max(ours, theirs)):
        yield index, before[index] if index < ours else UNSET, after[index] if index < theirs else UNSET
    for index in range(end):
        yield ours + index, before[ours + index], after[theirs + index]


def _is_same(before: Any, after: Any) -> bool:
    if before is UNSET or after is UNSET:
        return before is after
    if isinstance(before, Raw) or isinstance(after, Raw):
        return value_of(encode(before)) == value_of(encode(after))
    return isinstance(before, bool) == isinstance(after, bool) and bool(before == after)


def _shown(before: Any, after: Any) -> tuple[str | None, str | None]:
    one, other = (None if value is UNSET else encode(value).decode() for value in (before, after))
    start = max(0, _common_length(one or "", other or "") - _CONTEXT_CHARS)
    if max(len(one or ""), len(other or "")) <= MAX_SHOWN_CHARS:
        start = 0
    return one and _cut(one, start), other and _cut(other, start)


def _common_length(one: str, other: str) -> int:
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


def _cut(text: str, start: int) -> str:
    end = start + MAX_SHOWN_CHARS
    return "…" * bool(start) + text[start:end] + "…" * (end < len(text))
