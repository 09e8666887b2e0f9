"""The notary's store: each namespace's RFC 6962 tree over every stored line, entry or not.

Hashes are kept in tiles. A tile of tier 0 holds 16 leaves, and one of each higher tier holds the roots of
16 full tiles of the tier below, so any node is at most seven hashings away from one row. Segments say
which leaves are which entries: each is a range of consecutive entries of one chain in one commit.
Nodes and tags are what the rules of claims read, so a `Tree` is their `Index`.
"""

import logging
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache, lru_cache
from hashlib import sha256
from heapq import nsmallest
from itertools import groupby, islice, product
from pathlib import Path
from sqlite3 import Connection
from typing import Annotated, NamedTuple

import msgspec

from attestream_contracts.claims.events import CLAIMED, Query
from attestream_contracts.claims.rules import Answer, Extent, Node, answer, node_of, tags_of
from attestream_contracts.errors import quoted
from attestream_contracts.limits import MIB
from attestream_contracts.log.entry import (
    Commit,
    Damage,
    Entry,
    NewerFormat,
    entry_hash,
    read_entry,
    split_lines,
)
from attestream_contracts.log.subjects import namespace_of_log_subject
from attestream_contracts.proof import merkle
from attestream_contracts.proof.checkpoint import Checkpoint
from attestream_projections import paging
from attestream_projections.projection import Projection

log = logging.getLogger(__name__)

MAX_NAMED_CHAINS = 10
MAX_CACHED_TILES = 1024
STRETCH_BYTES = 4 * MIB
"""The log has a digest for each stretch of this size, so that it can be compared a little at a time."""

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


class Stretch(NamedTuple):
    """The commits after one position and up to another, as they were first read."""

    after: int
    until: int
    digest: bytes


def digest_commits(digest: bytes, commits: Iterable[Commit]) -> bytes:
    for commit in commits:
        digest = sha256(digest + f"{commit.position} {commit.subject}\n".encode() + commit.payload).digest()
    return digest


def _add_to_stretches(db: Connection, commits: Sequence[Commit]) -> None:
    last = db.execute(
        "SELECT after, until, digest, size FROM stretches ORDER BY after DESC LIMIT 1"
    ).fetchone()
    after, until, digest, size = last or (0, 0, b"", 0)
    rows = {}
    for commit in commits:
        if size >= STRETCH_BYTES:
            after, digest, size = until, b"", 0
        until, digest, size = commit.position, digest_commits(digest, [commit]), size + len(commit.payload)
        rows[after] = (after, until, digest, size)
    db.executemany(
        "INSERT INTO stretches VALUES (?, ?, ?, ?, NULL) ON CONFLICT DO UPDATE"
        " SET until = excluded.until, digest = excluded.digest, size = excluded.size",
        rows.values(),
    )


def newest_stretches(db: Connection) -> list[Stretch]:
    """Two, since the last may have just begun."""
    rows = db.execute("SELECT after, until, digest FROM stretches ORDER BY after DESC LIMIT 2")
    return [Stretch(*row) for row in rows]


def due_stretch(db: Connection, now: float, age_s: float) -> Stretch | None:
    """The one that was read longest ago, if it is old enough. A clock that is set back delays none long."""
    with db:
        db.execute(
            "UPDATE stretches SET read_at = :now WHERE read_at IS NULL OR read_at > :now", {"now": now}
        )
    select = "SELECT after, until, digest FROM stretches WHERE read_at <= ? ORDER BY read_at, after LIMIT 1"
    row = db.execute(select, (now - age_s,)).fetchone()
    return Stretch(*row) if row else None


def note_read(db: Connection, stretch: Stretch, now: float) -> None:
    with db:
        db.execute("UPDATE stretches SET read_at = ? WHERE after = ?", (now, stretch.after))


def stream_name(db: Connection) -> str:
    """The stream's identity when reading began."""
    stream: str = db.execute("SELECT stream FROM source").fetchone()[0]
    return stream


def name_stream(db: Connection, stream: str) -> None:
    with db:
        db.execute("UPDATE source SET stream = ?", (stream,))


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


class NotaryProjection(Projection):
    name = "notary"
    layout = 5
    kinds = frozenset[str]()
    schema = """
        CREATE TABLE source (stream TEXT NOT NULL);
        INSERT INTO source VALUES ('');
        CREATE TABLE stretches (
            after INTEGER PRIMARY KEY, until INTEGER NOT NULL, digest BLOB NOT NULL, size INTEGER NOT NULL,
            read_at REAL
        );
        CREATE INDEX read_longest_ago ON stretches (read_at);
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

    def __init__(self, folder: Path) -> None:
        self.answerers = {}
        self._store = folder / f"{self.name}.sqlite3"
        self._former = folder / f"{self.name}.former.sqlite3"

    def witness(self, db: Connection, commits: Sequence[Commit]) -> None:
        by_namespace: defaultdict[str, list[Commit]] = defaultdict(list)
        for commit in commits:
            if namespace := namespace_of_log_subject(commit.subject):
                by_namespace[namespace].append(commit)
        for namespace, own in by_namespace.items():
            Tree(db, namespace).grow(own)
        _add_to_stretches(db, commits)

    def discard(self, db: Connection) -> None:
        """The store is set aside until the new one has proved as good: only it can name what is missing."""
        if grown_since(db, 0) and self._store.exists() and not self._former.exists():
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            self._store.replace(self._former)

    def forget_former(self) -> None:
        self._former.unlink(missing_ok=True)

    def answer(self, query: Query, signed: Checkpoint) -> Answer | None:
        """None if the store does not extend the checkpoint. Any thread may ask."""
        with _reading(self._store, "mode=ro") as db:
            tree = Tree(db, signed.namespace)
            return answer(query, signed.size, tree) if tree.extends(signed) else None

    def missing(self, signed: Checkpoint) -> list[str]:
        """The signed entries that the log has lost, as far as the former store knows. Any thread may ask."""
        try:
            with _reading(self._former, "immutable=1") as former, _reading(self._store, "mode=ro") as present:
                old, new = Tree(former, signed.namespace), Tree(present, signed.namespace)
                if not old.extends(signed):
                    return []
                losses = (_loss(subject, signed.size, old, new) for subject in old.subjects())
                named = [text for _, text in nsmallest(MAX_NAMED_CHAINS + 1, filter(None, losses))]
        except sqlite3.DatabaseError:  # there is none, or it is damaged, or it has another layout
            return []
        return [*named[:-1], "entries of more chains"] if len(named) > MAX_NAMED_CHAINS else named


@contextmanager
def _reading(path: Path, option: str) -> Iterator[Connection]:
    with closing(sqlite3.connect(f"{path.as_uri()}?{option}", uri=True)) as db:
        db.execute("BEGIN")  # every read sees the same state
        yield db


def _loss(subject: str, size: int, old: Tree, new: Tree) -> tuple[int, str] | None:
    """The index of the chain's first line that `new` lacks, and words for all that it lacks."""
    kept = {leaf.hash for leaf in new.leaves(subject, new.size)}
    lost = [leaf for leaf in old.leaves(subject, size) if leaf.hash not in kept]
    if not lost:
        return None
    first, last = lost[0].seq, lost[-1].seq
    some = "entries" if len(lost) == last - first + 1 else f"{len(lost)} of the entries"
    entries = f"entry {first}" if len(lost) == 1 else f"{some} {first} to {last}"
    return min(leaf.number for leaf in lost), f"{entries} of {quoted(subject)}"
