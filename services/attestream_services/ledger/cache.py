"""The chains that a ledger remembers. Only a cache: the broker's guard is what keeps a chain whole.

What memory has no room for goes to a temporary database without a name, which ends with the process. So a
long chain is not read from the broker again, unless that database is full or fails, and is dropped.
"""

import logging
import pickle
import sqlite3
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from time import monotonic
from typing import Any

import msgspec
from rpds import HashTrieMap

from attestream_contracts.chains.chain import Chain
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import MIB
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.runs.fold import Run

log = logging.getLogger(__name__)

MAX_CACHED_WEIGHT = 150_000
"""In entries, each of which costs about 300 bytes."""
MIN_CACHED_CHAINS = 32
"""Kept whatever they weigh, so that a few heavy chains do not evict each other at every step."""
MAX_ENTRIES_IN_MEMORY = 4096
"""Of one chain."""
LONG_CHAIN_ENTRIES = 256
"""A shorter chain that leaves memory is read from the broker again."""
MAX_DISK_BYTES = 256 * MIB
"""About two million entries. Then the database is dropped, as it is when its disk fails."""
DISK_REST_S = 60.0
"""For this long afterwards, memory alone is used."""

_PAGE_BYTES = 4096
_numbers = count()


class Forgotten(Exception):
    """The database that held a part of this chain has been dropped. The cache no longer offers the chain."""


class _Disk:
    def __init__(self) -> None:
        self._db: sqlite3.Connection | None = None
        self.rests_until = 0.0
        self.oldest_map = 0

    @contextmanager
    def holding(self, number: int) -> Iterator[sqlite3.Connection]:
        if number < self.oldest_map:
            raise Forgotten
        try:
            with self._db or self._open() as db:
                yield db
        except sqlite3.Error as error:
            log.info("the cache starts afresh, since its temporary file failed (%s)", error)
            if self._db:
                self._db.close()
            self._db, self.oldest_map, self.rests_until = None, next(_numbers), monotonic() + DISK_REST_S
            raise Forgotten from None

    def _open(self) -> sqlite3.Connection:
        self._db = sqlite3.connect("")
        self._db.executescript(
            f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA max_page_count = {MAX_DISK_BYTES // _PAGE_BYTES};"
            "PRAGMA journal_mode = MEMORY;"
            "CREATE TABLE items (map, key, position, value, PRIMARY KEY (map, key, position)) WITHOUT ROWID"
        )
        return self._db


_disk = _Disk()


class SpilledMap(msgspec.Struct, frozen=True):
    """Stands in for a `HashTrieMap`: its items as of a stream position are on disk, and later ones in memory.

    A row says at which position it was written, so a copy that is behind never sees a newer value.
    """

    number: int = msgspec.field(default_factory=_numbers.__next__)
    position: int = 0
    recent: Any = HashTrieMap()

    def get(self, key: object) -> Any:
        if key in self.recent:
            return self.recent[key]
        select = "SELECT value FROM items WHERE map = ? AND key = ? AND position <= ? ORDER BY position DESC"
        with _disk.holding(self.number) as db:
            row = db.execute(f"{select} LIMIT 1", (self.number, encode(key), self.position)).fetchone()
        return pickle.loads(row[0]) if row else None

    def insert(self, key: object, value: object) -> "SpilledMap":
        return SpilledMap(self.number, self.position, self.recent.insert(key, value))


def _spill(items: Any, position: int) -> Any:
    held = items if isinstance(items, SpilledMap) else SpilledMap(recent=items)
    with _disk.holding(held.number) as db:
        rows = (
            (held.number, encode(key), position, pickle.dumps(value)) for key, value in held.recent.items()
        )
        db.executemany("REPLACE INTO items VALUES (?, ?, ?, ?)", rows)
    return SpilledMap(held.number, position)


def _is_forgotten(items: object) -> bool:
    return isinstance(items, SpilledMap) and items.number < _disk.oldest_map


def _entries_in_memory(chain: Chain) -> int:
    entries: Any = chain.entries
    return len(entries.recent if isinstance(entries, SpilledMap) else entries)


def lighten(chain: Chain, limit: int | None = None) -> None:
    """Move a stored chain's entries and steps to disk, if memory holds too many. Its meaning stays."""
    is_heavy = _entries_in_memory(chain) > (MAX_ENTRIES_IN_MEMORY if limit is None else limit)
    if is_heavy and monotonic() >= _disk.rests_until:
        with suppress(Forgotten):
            chain.entries = _spill(chain.entries, chain.position)
            if isinstance(run := chain.state, Run):
                run.steps = _spill(run.steps, chain.position)
                if (gate := run.gate) and (gate.requests or gate.steps):
                    requests, steps = (_spill(each, chain.position) for each in (gate.requests, gate.steps))
                    run.gate = msgspec.structs.replace(gate, requests=requests, steps=steps)


def _weight(chain: Chain) -> int:
    if not isinstance(run := chain.state, Run):
        return 10 + (_entries_in_memory(chain) if run is None else chain.head.seq)
    content_bytes = sum(map(len, (*run.contract.values(), run.result, run.summary or "")))
    return 10 + _entries_in_memory(chain) + content_bytes // 150


class ChainCache:
    def __init__(self) -> None:
        self._held: OrderedDict[ChainName, tuple[Chain, int]] = OrderedDict()
        self._weight = 0
        self._evicted: SpilledMap | None = None

    def get(self, name: ChainName) -> Chain:
        """The chain as it was last seen, which may be behind, or an empty one."""
        if name in self._held:
            self._held.move_to_end(name)
            if not _is_forgotten((chain := self._held[name][0]).entries):
                return chain
        chain = Chain(name)
        with suppress(Forgotten):
            if self._evicted and (kept := self._evicted.get(name)):
                chain.head, chain.position, chain.entries, chain.state, chain.erased, chain.erased_at = kept
                self._hold(chain)
        return chain

    def remember(self, chain: Chain) -> None:
        if chain.position > self.get(chain.name).position:
            lighten(chain)
            self._hold(chain)

    def _hold(self, chain: Chain) -> None:
        weight = _weight(chain)
        self._weight += weight - self._held.get(chain.name, (chain, 0))[1]
        self._held[chain.name] = chain, weight
        while self._weight > MAX_CACHED_WEIGHT and len(self._held) > MIN_CACHED_CHAINS:
            _, (oldest, weight) = self._held.popitem(last=False)
            self._weight -= weight
            if oldest.head.seq >= LONG_CHAIN_ENTRIES:
                self._evict(oldest)

    def _evict(self, chain: Chain) -> None:
        lighten(chain, 0)
        if not (_entries_in_memory(chain) or _is_forgotten(chain.entries)):
            evicted = self._evicted if self._evicted and not _is_forgotten(self._evicted) else SpilledMap()
            kept = chain.head, chain.position, chain.entries, chain.state, chain.erased, chain.erased_at
            with suppress(Forgotten):
                self._evicted = _spill(evicted.insert(chain.name, kept), 0)
