"""Digests of the log as it was first read, by which an edit in place is found."""

from collections.abc import Iterable, Sequence
from hashlib import sha256
from sqlite3 import Connection
from typing import NamedTuple

from attestream_contracts.limits import MIB
from attestream_contracts.log.entry import (
    Commit,
)

SCHEMA = """
CREATE TABLE stretches (
    after INTEGER PRIMARY KEY, until INTEGER NOT NULL, digest BLOB NOT NULL, size INTEGER NOT NULL,
    read_at REAL
);
CREATE INDEX read_longest_ago ON stretches (read_at);
"""
STRETCH_BYTES = 4 * MIB
"""The log has a digest for each stretch of this size, so that it can be compared a little at a time."""


class Stretch(NamedTuple):
    """The commits after one position and up to another, as they were first read."""

    after: int
    until: int
    digest: bytes


def digest_commits(digest: bytes, commits: Iterable[Commit]) -> bytes:
    for commit in commits:
        digest = sha256(digest + f"{commit.position} {commit.subject}\n".encode() + commit.payload).digest()
    return digest


def add(db: Connection, commits: Sequence[Commit]) -> None:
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
