"""A full-text index that keeps no text, and from which a chain's words can be removed for good.

A document is a passage that its chain may repeat, or the rest of what a run said in one transaction. FTS5
only marks a deleted document until its whole table is merged, so the index is many tables of bounded size:
an erasure rewrites only those that it touches.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, partial
from hashlib import sha256
from sqlite3 import Connection
from typing import Any

from msgspec.structs import replace

from attestream_contracts.jsontext import encode, raw
from attestream_contracts.limits import MIB
from attestream_contracts.log.entry import Record
from attestream_contracts.log.subjects import ChainName
from attestream_projections.paging import first
from attestream_projections.search.passages import passages_of
from attestream_projections.search.words import document

MAX_SHARD_CHARS = 4 * MIB
MIN_REMEMBERED_CHARS = 200
"""A shorter result is cheaper to index again, when a history first repeats it, than to remember."""

SCHEMA = """
CREATE TABLE shards (key INTEGER PRIMARY KEY, chars INTEGER NOT NULL);
CREATE TABLE documents (
    key INTEGER PRIMARY KEY, shard INTEGER NOT NULL,
    chain INTEGER,  -- a run's key, or minus a trace's. Null from its erasure until its words are gone
    seq INTEGER,  -- it is erased with this entry: the last that holds it
    digest INTEGER
);
CREATE INDEX documents_by_chain ON documents (chain, digest);
-- The entries that hold a document, where its chain is not enough to know. Which run a span belongs to can
-- change with each later span, and an entry's attachments can be erased alone.
CREATE TABLE mentions (document INTEGER, seq INTEGER, span TEXT, PRIMARY KEY (document, seq)) WITHOUT ROWID;
"""
_UNLINK = "UPDATE documents SET (chain, seq, digest) = (NULL, NULL, NULL) WHERE"
_IN = "IN (SELECT value FROM json_each(?))"


def _listed(numbers: Iterable[int]) -> str:
    return encode(list(numbers)).decode()


def _digest(text: str) -> int:
    return int.from_bytes(sha256(text.encode(errors="replace")).digest()[:6], signed=True)


def _key_of(db: Connection, chain: ChainName) -> int | None:
    keys = "-key FROM traces" if chain.kind == "otel" else "key FROM runs"
    key: int | None = first(db, f"SELECT {keys} WHERE namespace = ? AND id = ?", chain.namespace, chain.id)
    return key


def add(db: Connection, entries: Iterable[tuple[ChainName, Sequence[Record[Any]]]]) -> None:
    """Index the entries of these chains all at once, since FTS5 writes a segment for each batch."""
    batch, key_of = _Batch(db), cache(partial(_key_of, db))
    for name, records in entries:
        if chain := key_of(name):
            for record in records:
                batch.take(chain, record)
    batch.write()


def _whole(record: Record[Any]) -> Record[Any]:
    """With its large fields back in place."""
    if not (record.attached and record.event):
        return record
    known = {name: value for name, value in record.attached.items() if name in record.event.__struct_fields__}
    own = {name: value for name, value in record.attached.items() if name not in known}
    entry = replace(record.entry, data=raw(record.fields() | own))
    return replace(record, entry=entry, event=replace(record.event, **known))


class _Batch:
    def __init__(self, db: Connection) -> None:
        self._db = db
        self._first = 1 + (first(db, "SELECT max(key) FROM documents") or 0)
        self._new: list[tuple[int, int, int | None, list[str]]] = []
        """Each new document's chain, first `seq`, digest and passages."""
        self._pools: dict[tuple[int, str], list[str]] = {}
        self._known = defaultdict[int, dict[int, int]](dict)
        """For each chain, its documents by their digests."""
        self._repeats: dict[int, int] = {}
        self._mentions: list[tuple[int, int, str | None]] = []

    def take(self, chain: int, record: Record[Any]) -> None:
        (repeatable, other), seq = passages_of(_whole(record)), record.entry.seq
        for text in other:
            if len(text) >= MIN_REMEMBERED_CHARS or record.attached:
                repeatable.append(text)
            else:
                self._pool(chain, record).append(text)
        if not repeatable:
            return
        texts, known = {_digest(text): text for text in repeatable if text}, self._known[chain]
        span = getattr(record.event, "span_id", None)
        select = f"SELECT digest, key FROM documents WHERE chain = ? AND digest {_IN}"
        known.update(self._db.execute(select, (chain, _listed(texts.keys() - known.keys()))))
        for digest, text in texts.items():
            if key := known.get(digest):
                self._repeats[key] = seq
            else:
                key = known[digest] = self._first + len(self._new)
                self._new.append((chain, seq, digest, [text]))
            if span or record.attached:
                self._mentions.append((key, seq, span))

    def _pool(self, chain: int, record: Record[Any]) -> list[str]:
        hour = chain, record.entry.recordedtime[:13]  # age erases a chain's content an hour at a time
        if hour not in self._pools:
            self._new.append((chain, record.entry.seq, None, self._pools.setdefault(hour, [])))
        return self._pools[hour]

    def write(self) -> None:
        db = self._db
        if self._new:
            texts = [document(passages) for *_, passages in self._new]
            shard = _shard_for(db, sum(map(len, texts)))
            rows = ((key, shard, *row) for key, (*row, _) in enumerate(self._new, self._first))
            db.executemany("INSERT INTO documents VALUES (?, ?, ?, ?, ?)", rows)
            db.executemany(
                f"INSERT INTO words_{shard} (rowid, text) VALUES (?, ?)", enumerate(texts, self._first)
            )
        db.executemany("UPDATE documents SET seq = max(seq, ?2) WHERE key = ?1", self._repeats.items())
        db.executemany("REPLACE INTO mentions VALUES (?, ?, ?)", self._mentions)


def _shard_for(db: Connection, chars: int) -> int:
    shard, held = db.execute("SELECT max(key), chars FROM shards").fetchone()
    if shard is None or held + chars > MAX_SHARD_CHARS:
        shard, held = (shard or 0) + 1, 0
        db.execute(f"CREATE VIRTUAL TABLE words_{shard} USING fts5(text, content='', tokenize=ascii)")
    db.execute("REPLACE INTO shards VALUES (?, ?)", (shard, held + chars))
    return int(shard)


def matching(db: Connection, match: str) -> tuple[set[int], list[tuple[int, str]]]:
    """The runs that hold a phrase, and the spans that do, each with its trace."""
    runs, spans = set[int](), set[tuple[int, str]]()
    for (shard,) in db.execute("SELECT key FROM shards").fetchall():
        found = db.execute(
            f"SELECT DISTINCT chain, span FROM words_{shard}(?) AS w CROSS JOIN documents ON key = w.rowid"
            " LEFT JOIN mentions ON chain < 0 AND document = key WHERE chain IS NOT NULL",
            (match,),
        )
        for chain, span in found:
            if chain > 0:
                runs.add(chain)
            else:
                spans.add((-chain, span))
    return runs, list(spans)


def erase(db: Connection, name: ChainName, through: int) -> None:
    """No search finds what only the chain's entries up to `through` held. `purge` then removes its words."""
    chain, its = _key_of(db, name), "SELECT key FROM documents WHERE chain = ?"
    db.execute(f"DELETE FROM mentions WHERE document IN ({its}) AND seq <= ?", (chain, through))
    db.execute(f"{_UNLINK} chain = ? AND seq <= ?", (chain, through))


def erase_entry(db: Connection, name: ChainName, seq: int) -> None:
    """Likewise for one entry that has large fields."""
    its = "SELECT key FROM documents WHERE chain = ?"
    unmention = f"DELETE FROM mentions WHERE document IN ({its}) AND seq = ? RETURNING document"
    held = db.execute(unmention, (_key_of(db, name), seq)).fetchall()
    db.executemany(f"{_UNLINK} key = ? AND NOT EXISTS (SELECT 1 FROM mentions WHERE document = key)", held)


def purge(db: Connection) -> None:
    """Remove the words of erased documents from the index. Its free pages may still hold them."""
    erased = defaultdict[int, list[int]](list)
    for shard, key in db.execute("SELECT shard, key FROM documents WHERE chain IS NULL"):
        erased[shard].append(key)
    for shard, keys in erased.items():
        _purge_shard(db, shard, keys)


def _purge_shard(db: Connection, shard: int, keys: list[int]) -> None:
    table = f"words_{shard}"
    with db:
        db.execute("BEGIN")
        db.execute(f"DELETE FROM documents WHERE key {_IN}", (_listed(keys),))
        if not first(db, "SELECT key FROM documents WHERE shard = ?", shard):
            db.execute(f"DROP TABLE {table}")
            db.execute("DELETE FROM shards WHERE key = ?", (shard,))
            return
        # FTS5 must be told a document's words to delete it, and only the index still knows them.
        db.execute(f"CREATE VIRTUAL TABLE instances USING fts5vocab({table}, instance)")
        held = defaultdict[int, set[str]](set)
        for key, word in db.execute(f"SELECT doc, term FROM instances WHERE doc {_IN}", (_listed(keys),)):
            held[key].add(word)
        db.execute("DROP TABLE instances")
        delete = f"INSERT INTO {table} ({table}, rowid, text) VALUES ('delete', ?, ?)"
        db.executemany(delete, ((key, " ".join(held[key])) for key in sorted(keys)))
        db.execute(f"INSERT INTO {table} ({table}) VALUES ('optimize')")
