"""Where entries lie in the log, and reading them from there. A store keeps places instead of copies."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from sqlite3 import Connection
from typing import Any

import msgspec
from cachetools import LRUCache

from attestream_contracts.chains.records import as_erased, read_in_commit
from attestream_contracts.errors import Code, Refused
from attestream_contracts.limits import MIB
from attestream_contracts.log.entry import Commit, Record, entry_hash, split_lines
from attestream_contracts.log.erasure import covers
from attestream_projections.projection import erasure_in

MAX_FETCHED_COMMITS = 16
"""At once, which bounds the memory of a read."""
MAX_CACHED_BYTES = 8 * MIB
_RECORD_BYTES = 1500
"""About what a record takes in memory, beside its data."""

Fetch = Callable[[Sequence[int]], Awaitable[Sequence[Commit | None]]]
"""Gives the commit at each stream position, or None for one that is lost."""


class Place(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """`count` entries in a row of the commit at `position`. The last of them has this `seq` and `hash`."""

    position: int
    seq: int
    count: int
    hash: bytes


def place_of(position: int, records: Sequence[Record]) -> Place:
    """From the first of the records to the last, with whatever lies between."""
    first, last = records[0].entry.seq, records[-1].entry.seq
    return Place(position, last, last - first + 1, bytes.fromhex(records[-1].hash))


def _size(records: Sequence[Record]) -> int:
    attached = (value for record in records for value in (record.attached or {}).values())
    return sum(len(record.entry.data) + _RECORD_BYTES for record in records) + sum(map(len, attached))


class LogReader:
    """Gives only what the projection folded: each line is found by its hash, and names the one before."""

    def __init__(self, fetch: Fetch) -> None:
        self._fetch, self.bytes_given = fetch, 0
        self._cache = LRUCache[Place, list[Record[Any]]](MAX_CACHED_BYTES, _size)

    def forget(self) -> None:
        self._cache.clear()

    async def read(self, db: Connection, places: Iterable[Place]) -> AsyncIterator[list[Record[Any]]]:
        """The records of each place in turn, without the content that `db` knows to be erased."""
        for group in _in_groups(places):
            cached = [self._cache.get(place) for place in group]
            wanted = sorted({place.position for place, held in zip(group, cached, strict=True) if not held})
            commits = await self._fetch(wanted) if wanted else ()
            lines = {
                entry_hash(line): (line, commit)
                for commit in filter(None, commits)
                for line in split_lines(commit.payload)
            }
            for place, held in zip(group, cached, strict=True):
                records = held or _records_at(place, lines)
                if erased := erasure_in(db, records[0].entry.namespace, records[0].entry.subject):
                    records = [
                        as_erased(it, erased) if covers(erased, it.entry.seq) else it for it in records
                    ]
                elif not held and _size(records) <= MAX_CACHED_BYTES:
                    self._cache[place] = records
                self.bytes_given += sum(len(record.entry.data) for record in records)
                yield records


def _in_groups(places: Iterable[Place]) -> Iterator[list[Place]]:
    group, positions = list[Place](), set[int]()
    for place in places:
        if place.position not in positions and len(positions) == MAX_FETCHED_COMMITS:
            yield group
            group, positions = [], set()
        group.append(place)
        positions.add(place.position)
    yield group


def _records_at(place: Place, lines: Mapping[str, tuple[bytes, Commit]]) -> list[Record[Any]]:
    records, wanted = list[Record[Any]](), place.hash.hex()
    while len(records) < place.count:
        if wanted not in lines:
            raise Refused(
                Code.CHAIN_DAMAGED,
                f"the commit at position {place.position} no longer holds entry {place.seq - len(records)} "
                "of this chain as it was stored; run `attestream chain verify`",
            )
        records.append(read_in_commit(*lines[wanted]))
        wanted = records[-1].entry.prev
    return records[::-1]
