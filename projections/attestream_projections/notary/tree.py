"""Each namespace's RFC 6962 tree over every stored line, entry or not.

Hashes are kept in tiles. A tile of tier 0 holds 16 leaves, and one of each higher tier holds the roots of
16 full tiles of the tier below, so any node is at most seven hashings away from one row. Segments say
which leaves are which entries: each is a range of consecutive entries of one chain in one commit.
Nodes and tags are what the rules of claims read, so a `Tree` is their `Index`.
"""

import logging
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import groupby, islice, product
from sqlite3 import Connection
from typing import Annotated, NamedTuple

import msgspec

from attestream_contracts.claims.events import CLAIMED
from attestream_contracts.claims.rules import Extent, Node, node_of, tags_of
from attestream_contracts.log.entry import (
    Commit,
    Damage,
    Entry,
    NewerFormat,
    entry_hash,
    read_entry,
    split_lines,
)
from attestream_contracts.proof import merkle
from attestream_contracts.proof.checkpoint import Checkpoint
from attestream_projections import paging

log = logging.getLogger(__name__)

SCHEMA = """
CREATE TABLE trees (namespace TEXT PRIMARY KEY, size INTEGER NOT NULL, position INTEGER NOT NULL)
    WITHOUT ROWID;
CREATE TABLE tiles (
    namespace TEXT, tier INTEGER, number INTEGER, hashes BLOB NOT NULL,
    UNIQUE (namespace, tier, number)
);
CREATE TABLE chains (
    key INTEGER PRIMARY KEY, namespace TEXT, subject TEXT, UNIQUE (namespace, subject)
);
CREATE TABLE segments (
    chain INTEGER, seq INTEGER, number INTEGER, length INTEGER NOT NULL, position INTEGER NOT NULL,
    PRIMARY KEY (chain, seq, number)
) WITHOUT ROWID;
CREATE TABLE nodes (chain INTEGER, number INTEGER, node BLOB NOT NULL, PRIMARY KEY (chain, number))
    WITHOUT ROWID;
CREATE TABLE tags (tag TEXT, chain INTEGER, PRIMARY KEY (tag, chain)) WITHOUT ROWID
"""
MAX_CACHED_TILES = 1024

_TILE_LEVELS = 4
_TILE_HASHES = 1 << _TILE_LEVELS
_TILE_BYTES = _TILE_HASHES * merkle.HASH_BYTES
_BLOCK_SEQS = 256
"""No segment reaches across a multiple of this `seq`. Segments overlap where entries were forged, and this
bounds how many must be read to give a chain's entries in order."""
_LAST_SEQ = 2**53
_NEWER = "newer"
"""The tag of a chain with an entry that this version cannot read."""
_decode_node = msgspec.msgpack.Decoder(Node).decode


def grown_since(db: Connection, position: int) -> list[str]:
    return [name for (name,) in db.execute("SELECT namespace FROM trees WHERE position > ?", (position,))]


class Leaf(NamedTuple):
    seq: int
    number: int
    """Its index in the tree."""
    hash: bytes
    position: int


class _Segment(msgspec.Struct, gc=False):
    subject: str
    seq: int
    number: int
    """Both are those of its first entry."""
    length: int
    position: int

    def goes_on_with(self, subject: str, seq: int) -> bool:
        return subject == self.subject and seq == self.seq + self.length and seq % _BLOCK_SEQS != 0


class Tree:
    """One namespace's tree as it stands. It remembers the nodes that it reads, so it is for one request."""

    def __init__(self, db: Connection, namespace: str) -> None:
        self._db, self._namespace = db, namespace
        self.size: int = paging.first(db, "SELECT size FROM trees WHERE namespace = ?", namespace) or 0
        self._tiles = lru_cache(MAX_CACHED_TILES)(self._tile)
        self.nodes: merkle.Nodes = cache(self._node)

    def _tile(self, tier: int, number: int) -> bytes:
        select = "SELECT hashes FROM tiles WHERE (namespace, tier, number) = (?, ?, ?)"
        return paging.first(self._db, select, self._namespace, tier, number) or b""

    def _node(self, level: int, index: int) -> bytes:
        tier, height = divmod(level, _TILE_LEVELS)
        number, first = divmod(index << height, _TILE_HASHES)
        start, length = first * merkle.HASH_BYTES, merkle.HASH_BYTES << height
        hashes = self._tiles(tier, number)[start : start + length]
        if len(hashes) != length:
            raise sqlite3.DatabaseError("a tree lacks some of its hashes")
        return _root_of(hashes)

    def root(self) -> bytes:
        return self.root_at(self.size)

    def root_at(self, size: int) -> bytes:
        return merkle.root_at(self.nodes, size)

    def extends(self, signed: Checkpoint) -> bool:
        """By the proof that an auditor would check, so that not even a damaged store leads to a fork."""
        if not 0 < signed.size <= self.size:
            return signed.size == 0
        proof = merkle.consistency_proof(self.nodes, signed.size, self.size)
        return merkle.proves_consistency(proof, signed.size, signed.root, self.size, self.root())

    def leaves(
        self, subject: str, size: int, after: tuple[int, int] = (0, 0), seq: int | None = None
    ) -> Iterator[Leaf]:
        """A chain's entries among the first `size` lines, after a `seq` and an index; or those at `seq`."""
        after, last = max(after, (seq or 0, -1)), seq or _LAST_SEQ
        segments = self._db.execute(
            "SELECT seq, number, length, position FROM chains JOIN segments ON chain = key"
            " WHERE (namespace, subject) = (?, ?) AND seq BETWEEN ? AND ? AND seq + length > ? ORDER BY seq",
            (self._namespace, subject, after[0] - after[0] % _BLOCK_SEQS, last, after[0]),
        )
        for _, block in groupby(segments, lambda segment: segment[0] // _BLOCK_SEQS):
            entries = (
                (first + offset, start + offset, position)
                for first, start, length, position in block
                for offset in range(min(length, size - start, last - first + 1))
            )
            for entry_seq, number, position in sorted(entries):
                if (entry_seq, number) > after:
                    yield Leaf(entry_seq, number, self._node(0, number), position)

    def page(
        self, subject: str, size: int, after: tuple[int, int], limit: int, seq: int | None
    ) -> list[Leaf]:
        return list(islice(self.leaves(subject, size, after, seq), limit))

    def extent(self, subject: str, size: int) -> Extent | None:
        length, end = self._db.execute(
            "SELECT sum(min(length, :size - number)), max(min(number + length, :size))"
            " FROM chains JOIN segments ON chain = key"
            " WHERE (namespace, subject) = (:namespace, :subject) AND number < :size",
            {"namespace": self._namespace, "subject": subject, "size": size},
        ).fetchone()
        return Extent(length, self._node(0, end - 1).hex()) if length else None

    def hashes(self, subject: str, size: int) -> Iterator[tuple[int, bytes]]:
        return ((leaf.number, leaf.hash) for leaf in self.leaves(subject, size))

    def nodes_of(self, subject: str, size: int) -> list[Node]:
        rows = self._db.execute(
            "SELECT node FROM chains JOIN nodes ON chain = key"
            " WHERE (namespace, subject) = (?, ?) AND number < ? ORDER BY number",
            (self._namespace, subject, size),
        )
        return [_decode_node(node) for (node,) in rows]

    def tagged(self, tag: str) -> list[str]:
        select = "SELECT subject FROM tags CROSS JOIN chains ON chain = key WHERE tag = ? AND namespace = ?"
        return [subject for (subject,) in self._db.execute(select, (tag, self._namespace))]

    def is_readable(self) -> bool:
        """If not, a label or a parent may be missing from the index."""
        return not self.tagged(_NEWER)

    def subjects(self) -> list[str]:
        rows = self._db.execute("SELECT subject FROM chains WHERE namespace = ?", (self._namespace,))
        return [subject for (subject,) in rows]

    def grow(self, commits: Sequence[Commit]) -> list[tuple[int, bytes]]:
        """Gives the index and the line of each claim among the new lines."""
        hashes, segments, newer = list[str](), list[_Segment](), list[str]()
        nodes, claims = list[tuple[str, Node]](), list[tuple[int, bytes]]()
        for commit in commits:
            segment = None
            for number, line in enumerate(split_lines(commit.payload), self.size + len(hashes)):
                hashes.append(entry_hash(line))
                if (entry := _place_in_chain(line)) is None:
                    segment = None
                    continue
                if segment and segment.goes_on_with(entry.subject, entry.seq):
                    segment.length += 1
                else:
                    segments.append(segment := _Segment(entry.subject, entry.seq, number, 1, commit.position))
                if isinstance(entry, _Placed):
                    newer.append(entry.subject)
                elif node := node_of(entry, number):
                    nodes.append((entry.subject, node))
                elif entry.type == CLAIMED:
                    claims.append((number, line))
        self._add_segments(segments)
        self._add_nodes(nodes, newer)
        self._add_hashes(bytes.fromhex("".join(hashes)))
        self.size += len(hashes)
        row = (self._namespace, self.size, commits[-1].position)
        self._db.execute("REPLACE INTO trees VALUES (?, ?, ?)", row)
        return claims

    def _add_segments(self, segments: list[_Segment]) -> None:
        name, subjects = self._namespace, dict.fromkeys(segment.subject for segment in segments)
        self._db.executemany("INSERT OR IGNORE INTO chains VALUES (NULL, ?, ?)", product([name], subjects))
        self._db.executemany(
            "INSERT INTO segments SELECT key, ?, ?, ?, ? FROM chains WHERE (namespace, subject) = (?, ?)",
            ((each.seq, each.number, each.length, each.position, name, each.subject) for each in segments),
        )

    def _add_nodes(self, nodes: list[tuple[str, Node]], newer: list[str]) -> None:
        name, of_chain = self._namespace, "FROM chains WHERE (namespace, subject) = (?, ?)"
        rows = ((node.number, msgspec.msgpack.encode(node), name, subject) for subject, node in nodes)
        self._db.executemany(f"INSERT INTO nodes SELECT key, ?, ? {of_chain}", rows)
        tags = {(tag, name, subject) for subject, node in nodes for tag in tags_of(node)}
        tags.update(product([_NEWER], [name], newer))
        self._db.executemany(f"INSERT OR IGNORE INTO tags SELECT ?, key {of_chain}", sorted(tags))

    def _add_hashes(self, hashes: bytes) -> None:
        """Each tile that becomes full adds its root to the tier above."""
        tier, first = 0, self.size // _TILE_HASHES
        while hashes:
            tiles = _pieces(self._tile(tier, first) + hashes, _TILE_BYTES)
            self._db.executemany(
                "INSERT INTO tiles VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET hashes = excluded.hashes",
                ((self._namespace, tier, number, tile) for number, tile in enumerate(tiles, first)),
            )
            hashes = b"".join(_root_of(tile) for tile in tiles if len(tile) == _TILE_BYTES)
            tier, first = tier + 1, first // _TILE_HASHES
        self._tiles.cache_clear()


def _pieces(data: bytes, length: int) -> list[bytes]:
    return [data[start : start + length] for start in range(0, len(data), length)]


def _root_of(hashes: bytes) -> bytes:
    """Of the complete subtree over these nodes, whose number is a power of two."""
    nodes = _pieces(hashes, merkle.HASH_BYTES)
    while len(nodes) > 1:
        nodes = list(map(merkle.node_hash, nodes[::2], nodes[1::2]))
    return nodes[0]


class _Placed(msgspec.Struct):
    subject: str
    seq: Annotated[int, msgspec.Meta(ge=1, le=_LAST_SEQ)]


def _place_in_chain(line: bytes) -> Entry | _Placed | None:
    # From the line, and not from its commit's subject, which no checkpoint covers: a stop that was
    # moved to another subject would otherwise drop out of its run's manifest under the same root.
    try:
        return read_entry(line)
    except NewerFormat as newer:
        log.warning("the notary covers a line that it cannot read: %s", newer)
        # It counts in its chain's manifest, or evidence that lacks it would pass for whole.
        with suppress(msgspec.DecodeError, UnicodeError):
            return msgspec.json.decode(line, type=_Placed)
        return None
    except Damage:
        return None
