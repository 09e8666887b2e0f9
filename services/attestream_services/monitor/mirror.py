"""The monitor's copy of one namespace. It holds only lines that the ledger has signed and that have passed.

The lines are kept, and not only their hashes: proof that a claim is false needs all of them, and a ledger
that has lied will not serve them again.
"""

import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from attestream_contracts.proof.misconduct import Prefix
from attestream_projections.notary import NotaryProjection, Tree
from attestream_services.monitor.checks import SCHEMA, CannotCheck, Fault, LogChecker
from attestream_services.runtime.startup import CannotStart

_OWN_TABLES = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS place (json BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS pages (first INTEGER PRIMARY KEY, lines BLOB NOT NULL);
"""


class Place(msgspec.Struct, frozen=True):
    origin: str | None = None
    signed: Prefix | None = None
    """Binds the ledger to the lines that are held."""
    cursor: str | None = None
    skip: int = 0
    """The next line is this many after the cursor."""
    claims: int = 0
    cosigned: str | None = None
    """The last note, with the cosignature."""
    closed: tuple[str, ...] = ()
    """Origins that are never cosigned again."""
    layout: int = 0
    """Of the index."""


class Mirror:
    def __init__(self, path: Path, namespace: str) -> None:
        self._namespace = namespace
        try:
            self._db = sqlite3.connect(path)
            self._db.executescript(_OWN_TABLES)
            stored = self._db.execute("SELECT json FROM place").fetchone()
            self.place = msgspec.json.decode(stored[0], type=Place) if stored else Place()
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            raise CannotStart(
                f"cannot use {path} ({error}), so the monitor does not know what it has cosigned; put the "
                "file back, or begin again in another --folder, with a new key"
            ) from None
        if self.place.layout != NotaryProjection.layout:
            try:
                with self.changing():
                    self.index_again(self.place.origin)
            except (Fault, CannotCheck) as fault:
                raise CannotStart(f"this version does not pass what {path} holds: {fault}") from None

    def close(self) -> None:
        self._db.close()

    @property
    def tree(self) -> Tree:
        return Tree(self._db, self._namespace)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Lines, index and place reach the disk together, or not at all."""
        before = self.place
        try:
            with self._db:
                self._db.execute("BEGIN")
                yield
                self._db.execute(
                    "REPLACE INTO place (rowid, json) VALUES (1, ?)", [msgspec.json.encode(self.place)]
                )
        except BaseException:
            self.place = before
            raise

    def add(self, lines: Sequence[bytes], origin: str) -> LogChecker:
        """Within `changing`. The caller checks them, once it knows that they are signed."""
        checker = LogChecker(self._db, origin)
        self._db.execute(
            "INSERT INTO pages VALUES (?, ?)", (checker.tree.size, zlib.compress(b"\n".join(lines), 1))
        )
        checker.add(lines)
        return checker

    def pages(self) -> Iterator[list[bytes]]:
        for (page,) in self._db.execute("SELECT lines FROM pages ORDER BY first"):
            yield zlib.decompress(page).split(b"\n")

    def forget_lines(self) -> None:
        """Within `changing`, and before `index_again`."""
        self._db.execute("DELETE FROM pages")
        self.place = replace(self.place, cursor=None, skip=0)

    def index_again(self, origin: str | None) -> None:
        """Within `changing`. Under another origin other claims count, so all are checked again."""
        index = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT IN ('place', 'pages')"
        for (table,) in self._db.execute(index).fetchall():
            self._db.execute(f"DROP TABLE {table}")
        for statement in SCHEMA.split(";"):  # `executescript` would commit
            self._db.execute(statement)
        claims = 0
        for lines in self.pages() if origin else ():
            checker = LogChecker(self._db, origin or "")
            checker.add(lines)
            claims += checker.check()
        self.place = replace(self.place, origin=origin, claims=claims, layout=NotaryProjection.layout)
