"""Events that wait for the ledger: one bounded SQLite file for all the processes of a home.

Anyone who reaches an event's ledger may send it, even several at once. Each sends in order, and the
ledger stores an id once.
"""

import logging
import os
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from enum import IntEnum
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple
from uuid import uuid4

from attestream.delivery.critical import holding
from attestream.delivery.recorder import Encoder, Item
from attestream.transport.home import make_private_folder
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import MAX_MESSAGE_BYTES
from attestream_contracts.runs.reuse import RUN, mark_in

log = logging.getLogger("attestream")

BUSY_TIMEOUT_S = 3.0
MAX_TAKEN_EVENTS = 1000
MAX_AGE_S = 7 * 24 * 3600
"""How long an event may wait for a start or a parent that never comes."""
MAX_REMEMBERED_RUNS = 10_000
"""How many runs that lost their start are known as such."""

_BOUND_FOR = "namespace = ? AND (ledger IS NULL OR ledger IN (SELECT value FROM json_each(?)))"
_OPEN_GAP = "gap AND NOT taken AND namespace = ? AND subject = ? AND ledger IS ? AND mark = ?"
_GAP_ENCODER = Encoder("attestream-spool", mask=False, redact=None)
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS events (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    namespace TEXT NOT NULL, owner TEXT NOT NULL, type TEXT NOT NULL, subject TEXT NOT NULL, at REAL NOT NULL,
    worth INTEGER NOT NULL,
    taken INTEGER NOT NULL DEFAULT 0,  -- it may be on its way, so it is neither dropped nor changed
    gap INTEGER NOT NULL DEFAULT 0,    -- how many dropped events this row stands for
    line BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS droppable ON events (worth, number) WHERE NOT taken;
CREATE INDEX IF NOT EXISTS gaps ON events (namespace, subject) WHERE gap AND NOT taken;
CREATE INDEX IF NOT EXISTS owners ON events (owner);
CREATE TABLE IF NOT EXISTS losses (owner TEXT, dropped INTEGER, refused INTEGER, at REAL);
CREATE TABLE IF NOT EXISTS unstarted (namespace TEXT, subject TEXT, UNIQUE (namespace, subject));
CREATE TABLE IF NOT EXISTS size AS SELECT 0 AS bytes;
CREATE TRIGGER IF NOT EXISTS grow AFTER INSERT ON events
    BEGIN UPDATE size SET bytes = bytes + length(new.line); END;
CREATE TRIGGER IF NOT EXISTS shrink AFTER DELETE ON events
    BEGIN UPDATE size SET bytes = bytes - length(old.line); END;
COMMIT;
"""
_SECOND_VERSION = (
    "ALTER TABLE events ADD ledger TEXT",  # a destination's label. Without one, any ledger may have the event
    "ALTER TABLE events ADD mark TEXT NOT NULL DEFAULT ''",  # of its run, which a gap must have too
    "PRAGMA user_version = 2",
)
_COLUMNS = "namespace, subject, ledger, mark, owner, type, at, worth, taken, gap, line"
_INSERT = f"INSERT INTO events ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)

# A process that forks in the middle of a transaction hands its child a lock that nobody will release.
_in_use = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_in_use.acquire,
        after_in_parent=_in_use.release,
        after_in_child=_in_use._at_fork_reinit,  # type: ignore[attr-defined]
    )


class Spooled(NamedTuple):
    number: int
    owner: str
    type: str
    subject: str
    at: float
    line: bytes


class Account(NamedTuple):
    waiting: int
    dropped: int
    """This and `refused` count from when the owner last asked."""
    refused: int


class Spool:
    """Raises `sqlite3.Error` or `OSError` where the file cannot be used. With no path, it lives in memory."""

    def __init__(self, path: Path | None, max_bytes: int) -> None:
        self.path = path
        self.written = False
        self._max_bytes = max_bytes
        self._memory = None if path else _prepared(sqlite3.connect(":memory:", check_same_thread=False))

    @property
    def exists(self) -> bool:
        return self.path is None or os.path.exists(self.path)  # noqa: PTH110 - it never raises

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        with holding(_in_use), self._connection() as db, db:
            db.execute("BEGIN IMMEDIATE")
            yield db

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        if self.path is None:
            assert self._memory
            yield self._memory
            return
        make_private_folder(self.path.parent)
        try:
            with closing(sqlite3.connect(self.path, timeout=BUSY_TIMEOUT_S)) as db:
                yield _prepared(db)
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", None) in _DAMAGE:  # later processes need a spool too
                aside = self.path.replace(self.path.with_suffix(".damaged"))
                log.error("the spool is damaged (%s); it is kept as %s, and a new one begins", error, aside)
            raise

    def add(self, ledger: str, namespace: str, owner: str, items: Sequence[Item], encoder: Encoder) -> None:
        lines = list(map(encoder.line, items))  # before the lock: this runs the user's redact hook
        with self._transaction() as db:
            rows = [
                (
                    namespace,
                    item.subject,
                    ledger,
                    mark_in(item.id, RUN),
                    owner,
                    item.type,
                    item.at,
                    worth_of(item),
                    False,
                    0,
                    line,
                )
                for item, line in zip(items, lines, strict=True)
                if can_be_stored(db, namespace, item)
            ]
            db.executemany(_INSERT, rows)
            note_losses(db, Counter({owner: len(items) - len(rows)}), Counter())
            shrink(db, self._max_bytes)
        self.written = True

    def absorb(self, other: "Spool") -> None:
        """Take over what another spool holds, which is emptied only once this one has it."""
        with other._transaction() as source, self._transaction() as db:
            db.executemany(_INSERT, source.execute(f"SELECT {_COLUMNS} FROM events ORDER BY number"))
            db.executemany("REPLACE INTO unstarted VALUES (?, ?)", source.execute("SELECT * FROM unstarted"))
            db.executemany("INSERT INTO losses VALUES (?, ?, ?, ?)", source.execute("SELECT * FROM losses"))
            source.execute("DELETE FROM events")
            shrink(db, self._max_bytes)
        self.written = True

    def unsent(self) -> dict[str, int]:
        """How many events wait, by namespace."""
        if not self.exists:
            return {}
        with self._transaction() as db:
            return dict(db.execute("SELECT namespace, count(*) FROM events GROUP BY namespace"))

    def take(
        self, ledgers: Sequence[str], namespace: str, after: int, held: Collection[str]
    ) -> list[Spooled]:
        """The next request's worth of events. They stay until they are removed."""
        if not self.exists:
            return []
        with self._transaction() as db:
            rows = db.execute(
                f"SELECT number, owner, type, subject, at, line FROM events WHERE number > ? AND {_BOUND_FOR}"
                " AND subject NOT IN (SELECT value FROM json_each(?)) ORDER BY number LIMIT ?",
                (after, namespace, encode(ledgers).decode(), encode(list(held)).decode(), MAX_TAKEN_EVENTS),
            )
            taken: list[Spooled] = []
            size = 0
            for event in map(Spooled._make, rows):
                if (size := size + len(event.line) + 1) >= MAX_MESSAGE_BYTES and taken:
                    break
                taken.append(event)
            db.executemany("UPDATE events SET taken = 1 WHERE number = ?", [(each.number,) for each in taken])
            return taken

    def remove(self, stored: Sequence[Spooled], refused: Sequence[Spooled]) -> None:
        delete = "DELETE FROM events WHERE number = ?"
        with self._transaction() as db:
            db.executemany(delete, [(each.number,) for each in stored])
            # Of two senders that got the same refusal, only the one that removes the event counts it.
            owners = Counter(each.owner for each in refused if db.execute(delete, (each.number,)).rowcount)
            note_losses(db, Counter(), owners)

    def starts(self, ledgers: Sequence[str], namespace: str) -> list[bytes]:
        with self._transaction() as db:
            select = f"SELECT line FROM events WHERE {_BOUND_FOR} AND type = 'run.started'"
            return [line for (line,) in db.execute(select, (namespace, encode(ledgers).decode()))]

    def discard(self, ledgers: Sequence[str], namespace: str, subjects: Sequence[str]) -> int:
        """Gives how many events went. The file is written anew, without a trace of any that has left it."""
        delete = f"DELETE FROM events WHERE {_BOUND_FOR} AND subject IN (SELECT value FROM json_each(?))"
        with self._transaction() as db:
            dropped = db.execute(
                delete, (namespace, encode(ledgers).decode(), encode(subjects).decode())
            ).rowcount
        with holding(_in_use), self._connection() as db:
            db.execute("VACUUM")
        return dropped

    def account(self, owner: str) -> Account:
        """What became of an owner's events, whichever process dropped or sent them."""
        if not self.exists:
            return Account(0, 0, 0)
        with self._transaction() as db:
            (waiting,) = db.execute("SELECT count(*) FROM events WHERE owner = ?", (owner,)).fetchone()
            sums = db.execute("SELECT total(dropped), total(refused) FROM losses WHERE owner = ?", (owner,))
            account = Account(waiting, *map(int, sums.fetchone()))
            db.execute("DELETE FROM losses WHERE owner = ? OR at < ?", (owner, time.time() - MAX_AGE_S))
            return account


def _prepared(db: Connection) -> Connection:
    db.execute("PRAGMA secure_delete = ON")  # a private value leaves no copy once it has been sent
    if _version(db) == 0:
        db.executescript(_SCHEMA)
    if _version(db) < 2:
        with db:
            db.execute("BEGIN IMMEDIATE")
            for statement in (
                _SECOND_VERSION if _version(db) < 2 else ()
            ):  # another process may have been first
                db.execute(statement)
    return db


def _version(db: Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


# What a full spool gives up, and the gaps that say so. Each function below runs inside a transaction.


class Worth(IntEnum):
    """What a full spool drops first."""

    STEP = 0
    MILESTONE = 1
    """A start, a stop, or a change of a profile."""
    GAP = 2
    """Last, because without it a run would look whole."""


class _Run(NamedTuple):
    namespace: str
    subject: str
    ledger: str | None
    mark: str


def worth_of(item: Item) -> Worth:
    is_step = item.subject.startswith("run/") and (item.type == "run.step" or item.type.startswith("x."))
    return Worth.STEP if is_step else Worth.MILESTONE


def can_be_stored(db: Connection, namespace: str, item: Item) -> bool:
    """Not if its run's start was dropped. Kept, it would only push out the starts and stops of others."""
    where, chain = "FROM unstarted WHERE namespace = ? AND subject = ?", (namespace, item.subject)
    if item.type == "run.started":
        db.execute(f"DELETE {where}", chain)
    return db.execute(f"SELECT 1 {where}", chain).fetchone() is None


def shrink(db: Connection, max_bytes: int) -> None:
    for worth in Worth:
        while (excess := db.execute("SELECT bytes FROM size").fetchone()[0] - max_bytes) > 0:
            if not _drop(db, excess, worth):
                break


def note_losses(db: Connection, dropped: Counter[str], refused: Counter[str]) -> None:
    rows = [(owner, dropped[owner], refused[owner], time.time()) for owner in dropped + refused]
    db.executemany("INSERT INTO losses VALUES (?, ?, ?, ?)", rows)


def _drop(db: Connection, excess: int, worth: Worth) -> bool:
    """Drop the newest events of one worth, up to `excess` bytes of them. Give whether there were any."""
    candidates = db.execute(
        "SELECT number, owner, at, type, length(line), namespace, subject, ledger, mark FROM events"
        " WHERE NOT taken AND worth = ? ORDER BY number DESC",
        (worth,),
    )
    numbers, starts, owners = [], [], Counter[str]()
    gaps: dict[_Run, tuple[int, str, float, int]] = {}
    for number, owner, at, event_type, size, *names in candidates:
        run = _Run(*names)
        numbers.append((number,))
        owners[owner] += worth != Worth.GAP
        if worth == Worth.STEP:
            gaps[run] = number, owner, at, gaps.get(run, (0,))[-1] + 1
        elif event_type == "run.started":
            starts.append(run)
        if (excess := excess - size) <= 0 or starts:  # a start takes its gap along, which may be enough
            break
    db.executemany("DELETE FROM events WHERE number = ?", numbers)
    db.executemany(f"DELETE FROM events WHERE {_OPEN_GAP}", starts)
    db.executemany("REPLACE INTO unstarted VALUES (?, ?)", [run[:2] for run in starts])
    db.execute(
        "DELETE FROM unstarted WHERE rowid <= (SELECT max(rowid) FROM unstarted) - ?", (MAX_REMEMBERED_RUNS,)
    )
    note_losses(db, owners, Counter())
    for run, gap in gaps.items():
        _leave_gap(db, run, *gap)
    return bool(numbers)


def _leave_gap(db: Connection, run: _Run, number: int, owner: str, at: float, count: int) -> None:
    """In the place of the earliest event that it stands for, so that it comes before the run's stop."""
    earlier = db.execute(f"SELECT number, at, gap FROM events WHERE {_OPEN_GAP}", run)
    for other_number, other_at, other_count in earlier.fetchall():
        number, at, count = min(number, other_number), min(at, other_at), count + other_count
    db.execute(f"DELETE FROM events WHERE {_OPEN_GAP}", run)
    event_id = uuid4().hex + (run.mark and RUN + run.mark)
    line = _GAP_ENCODER.line(Item("run.gap", run.subject, {"count": count}, event_id, at))
    db.execute(
        f"INSERT INTO events (number, {_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, 'run.gap', ?, ?, 0, ?, ?)",
        (number, *run, owner, at, Worth.GAP, count, line),
    )
