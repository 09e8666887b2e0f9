"""Lining up two sequences, in time that grows no faster than n log n, whatever they hold."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

ItemT = TypeVar("ItemT")


def align(
    ours: Sequence[ItemT], theirs: Sequence[ItemT], keys: Sequence[Callable[[ItemT], Hashable]]
) -> Iterator[tuple[ItemT | None, ItemT | None]]:
    """Every item once, in order, beside its counterpart or None.

    Items are paired by the first of `keys`, those between two pairs by the second, and so on.
    """
    if not (keys and ours and theirs):
        yield from ((item, None) for item in ours)
        yield from ((None, item) for item in theirs)
        return
    left = right = 0
    for one, other in _matches(list(map(keys[0], ours)), list(map(keys[0], theirs))):
        yield from align(ours[left:one], theirs[right:other], keys[1:])
        yield ours[one], theirs[other]
        left, right = one + 1, other + 1
    yield from align(ours[left:], theirs[right:], keys[1:])


def _matches(ours: list[Hashable], theirs: list[Hashable]) -> Iterator[tuple[int, int]]:
    """Goes on at whichever match skips the fewest items, so the search costs no more than it skips."""
    places = defaultdict[Hashable, list[int]](list)
    for place, key in enumerate(theirs):
        places[key].append(place)
    left = right = 0
    while True:
        nearest: tuple[int, int] | None = None
        for one in range(left, len(ours)):
            if nearest and one + right >= sum(nearest):
                break
            found = places.get(ours[one], ())
            at = bisect_left(found, right)
            if at < len(found) and (nearest is None or one + found[at] < sum(nearest)):
                nearest = one, found[at]
        if nearest is None:
            return
        yield nearest
        left, right = nearest[0] + 1, nearest[1] + 1
