"""Digests of what a projector has made of the log, by which it is compared with its rebuild."""

import re
import shutil
import sqlite3
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

# These say when, or in which batch, a row last changed.
_NOT_FROM_THE_LOG = {("stretches", "read_at"), ("notices", "position"), ("watches", "turn")}
# How far the look for orphaned objects has got, which goes by the clock.
_SWEPT = "swept"
# Each batch makes its own documents of the search index, so that is compared by what it holds.
_OF_SEARCH = re.compile(r"shards|documents|mentions|words_.*|texts_waiting|trigrams.*")
_BETWEEN_PASSAGES = "\ue000"
_PASSAGES = (
    "SELECT chain, digest, documents.seq, mentions.seq, span"
    " FROM documents LEFT JOIN mentions ON document = key WHERE digest IS NOT NULL"
)


def digests_of(home):
    """Of a stopped projector. Its stores are copied, since SQLite cannot open a path through /proc."""
    digests = {}
    with TemporaryDirectory() as copy:
        shutil.copytree(home / "projections", copy, dirs_exist_ok=True)
        for store in Path(copy).glob("*.sqlite3"):
            digests |= _tables(store)
    for path in (home / "traces").rglob("*.md"):
        digests[str(path.relative_to(home))] = sha256(path.read_bytes()).hexdigest()
    return digests


def _tables(path):
    with closing(sqlite3.connect(path)) as db:
        select = "SELECT name FROM sqlite_master WHERE type = 'table' AND name != ?"
        tables = [name for (name,) in db.execute(select, [_SWEPT])]
        found = {table: _digest(_rows(db, table)) for table in tables if not _OF_SEARCH.fullmatch(table)}
        if "shards" in tables:
            found["openings"] = _digest(_trigrams(db))
            found |= {"words": _digest(_words(db)), "passages": _digest(db.execute(_PASSAGES))}
        return {f"{path.stem}.{name}": digest for name, digest in found.items()}


def _rows(db, table):
    columns = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
    chosen = ", ".join(f'"{name}"' for name in columns if (table, name) not in _NOT_FROM_THE_LOG)
    return db.execute(f"SELECT {chosen} FROM {table}")


def _words(db):
    """Each word by which a chain is found."""
    db.execute("CREATE TABLE temp.found (chain, term)")
    for (shard,) in db.execute("SELECT key FROM shards").fetchall():
        db.execute(f"CREATE VIRTUAL TABLE temp.terms_{shard} USING fts5vocab(main, words_{shard}, instance)")
        select = f"SELECT DISTINCT chain, term FROM terms_{shard} JOIN documents ON key = doc WHERE term != ?"
        db.execute(f"INSERT INTO found {select}", [_BETWEEN_PASSAGES])
    return db.execute("SELECT DISTINCT * FROM found")


def _trigrams(db):
    """With those of the texts that still wait."""
    db.execute("INSERT INTO trigrams (rowid, names, opening) SELECT * FROM texts WHERE run IN texts_waiting")
    db.commit()
    db.execute("CREATE VIRTUAL TABLE temp.parts USING fts5vocab(main, trigrams, instance)")
    return db.execute("SELECT doc, term FROM parts")


def _digest(rows):
    """The order of the rows does not change it."""
    return f"{sum(int.from_bytes(sha256(repr(row).encode()).digest()) for row in rows):x}"
