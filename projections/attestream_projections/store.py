"""A projection's SQLite file. Rows and cursor move in one transaction, so no crash can part them."""

import errno
import logging
import sqlite3
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from hashlib import sha256
from inspect import isawaitable
from pathlib import Path
from typing import Any, NamedTuple

from attestream_contracts.api.queries import Query
from attestream_contracts.api.wire import Notice
from attestream_contracts.errors import quoted
from attestream_contracts.limits import MIB
from attestream_contracts.log.entry import FORMAT, Commit
from attestream_projections.projection import SCHEMA, UNFOLDABLE, Folding, Offload, ParsedCommit, Projection

log = logging.getLogger(__name__)

MAX_CHECKED_BYTES = 4 * MIB
"""A larger store is not read whole at each start. Its damage shows, and is mended, when a page is used."""
MAX_LOCKED_S = 0.05
"""Waiting for another program's lock would hold up every projector of the host."""

_SCHEMA = f"""
CREATE TABLE cursor (
    position INTEGER NOT NULL, fingerprint TEXT NOT NULL, left_out INTEGER NOT NULL, unpurged INTEGER NOT NULL
);
INSERT INTO cursor VALUES (0, '', 0, 0);
{SCHEMA}
CREATE TABLE notices (namespace TEXT PRIMARY KEY, position TEXT NOT NULL) WITHOUT ROWID;
"""


class Cursor(NamedTuple):
    position: int
    fingerprint: str
    """Of the commit at `position`. A damaged or replaced stream reuses positions, and this shows it."""
    left_out: int
    unpurged: int = 0
    """The position of the first erasure whose content may still lie in free parts of the file."""


def fingerprint(commit: Commit) -> str:
    return sha256(commit.payload).hexdigest()


class Store:
    def __init__(self, projection: Projection, path: Path, *, opened: bool = True) -> None:
        self.projection, self._path = projection, path
        self.is_open, self.cursor = False, Cursor(0, "", 0)
        if opened:
            self.open()

    def open(self) -> None:
        """Unless it is open. Raises for a fault of the disk; a damaged or outdated store is emptied."""
        if self.is_open:
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self.db = sqlite3.connect(self._path, timeout=MAX_LOCKED_S)
        try:
            usable = self._is_usable()
        except sqlite3.DatabaseError as error:
            if is_disk_fault(error):
                self.db.close()
                raise
            log.error("%s cannot be read (%s); it is rebuilt from the stream", self._path, error)
            usable = False
        if not usable:
            self.reset()

    def _is_usable(self) -> bool:
        made_for = self.db.execute("SELECT * FROM pragma_user_version, pragma_application_id").fetchone()
        if made_for != (self.projection.layout, FORMAT):  # an older version left newer entries out
            if any(made_for):
                log.info("%s was made by another version; it is rebuilt from the stream", self._path)
            return False
        if self._path.stat().st_size <= MAX_CHECKED_BYTES:
            (verdict,) = self.db.execute("PRAGMA quick_check(1)").fetchone()
            if verdict != "ok":
                raise sqlite3.DatabaseError(" ".join(verdict.split()))
        self._resume()
        return True

    def _resume(self) -> None:
        self.db.execute("PRAGMA journal_mode = WAL")
        # A power cut may lose the last transactions, whole. The stream still has their commits.
        self.db.execute("PRAGMA synchronous = NORMAL")
        if (row := self.db.execute("SELECT * FROM cursor").fetchone()) is None:
            raise sqlite3.DatabaseError("it has no cursor")
        self.is_open, self.cursor = True, Cursor(*row)

    def reset(self) -> None:
        """Go back to before the first commit."""
        with suppress(sqlite3.DatabaseError):  # a new or damaged store knows of nothing to discard
            self.projection.discard(self.db)
        self.db.close()
        for suffix in ("-wal", "-shm", ""):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)
        self.db = sqlite3.connect(self._path, timeout=MAX_LOCKED_S)
        version = f"PRAGMA user_version = {self.projection.layout}; PRAGMA application_id = {FORMAT}"
        self.db.executescript(f"BEGIN; {_SCHEMA} {self.projection.schema}; {version}; COMMIT;")
        self._resume()

    def close(self) -> None:
        if self.is_open:
            self.db.close()

    def lost_before(self, commits: Sequence[Commit]) -> int:
        """Nothing is ever deleted from the log, so a position that the broker skips is a commit it lost."""
        lost = commits[-1].position - self.cursor.position - len(commits) if commits else 0
        if lost > 0:
            log.error(
                "%s found that the broker has lost %d commit(s) between positions %d and %d. "
                "Run `attestream chain verify`.",
                *(self.projection.name, lost, self.cursor.position, commits[-1].position),
            )
        return max(lost, 0)

    def fold(self, commits: Sequence[Commit], lost: int = 0) -> dict[str, Notice]:
        """Fold in the stream's next commits, and return a notice for each namespace that changed."""
        commits = [commit for commit in commits if commit.position > self.cursor.position]  # redeliveries
        if not commits:
            return {}
        try:
            return self._transact(commits, lost, careful=False)
        except UNFOLDABLE:  # care costs a savepoint for each commit, and a sound log needs none
            return self._transact(commits, lost, careful=True)

    def _transact(self, commits: Sequence[Commit], lost: int, *, careful: bool) -> dict[str, Notice]:
        folding = Folding(self.projection, self.db, careful=careful)
        with self.db:
            self.db.execute("BEGIN")
            self.projection.witness(self.db, commits)
            for commit in commits:
                folding.take(ParsedCommit.of(commit))
            folding.conclude()
            left_out = self.cursor.left_out + lost + len(folding.left_out)
            unpurged = self.cursor.unpurged or (folding.first_erasure if self.projection.keeps_content else 0)
            cursor = Cursor(commits[-1].position, fingerprint(commits[-1]), left_out, unpurged)
            self.db.execute(
                "UPDATE cursor SET (position, fingerprint, left_out, unpurged) = (?, ?, ?, ?)", cursor
            )
            subjects: dict[str, list[str]] = {}
            for chain in folding.changed:
                subjects.setdefault(chain.namespace, []).append(chain.subject)
            notices = {name: self._notice(name, changed, cursor) for name, changed in subjects.items()}
        self.cursor = cursor
        for commit, cause in folding.left_out:
            self._report(commit, cause)
        return notices

    async def settle(self) -> None:
        await self.projection.settle(self.db)

    async def purge(self, offload: Offload) -> None:
        """Leave no copy of erased content in the file or its journal. Nothing may be folded meanwhile."""
        if await offload(partial(_rewrite, self._path, self.projection)):
            with self.db:
                self.db.execute("UPDATE cursor SET unpurged = 0")
            self.cursor = self.cursor._replace(unpurged=0)

    def namespaces(self) -> list[str]:
        """Those in which the projection has folded anything."""
        return [name for (name,) in self.db.execute("SELECT namespace FROM notices")]

    def reminders(self) -> dict[str, Notice]:
        """Each namespace's last position as its own `previous`: news only to whoever missed that notice."""
        rows = self.db.execute("SELECT namespace, position FROM notices")
        return {namespace: Notice([], position, position) for namespace, position in rows}

    async def answer(self, namespace: str, query: Query[Any]) -> object:
        answer = self.projection.answerers[type(query)](self.db, namespace, query)
        return await answer if isawaitable(answer) else answer

    def _report(self, commit: Commit, cause: str) -> None:
        log.error(
            "%s left out a line of the commit at position %d on %s: %s. Run `attestream chain verify`.",
            self.projection.name,
            commit.position,
            quoted(commit.subject, 200),
            cause,
        )

    def _notice(self, namespace: str, subjects: list[str], cursor: Cursor) -> Notice:
        row = self.db.execute("SELECT position FROM notices WHERE namespace = ?", (namespace,)).fetchone()
        self.db.execute("REPLACE INTO notices VALUES (?, ?)", (namespace, str(cursor.position)))
        return Notice(subjects, str(cursor.position), row[0] if row else None)


def _rewrite(path: Path, projection: Projection) -> bool:
    """False if another program's read keeps the journal from being emptied.

    `secure_delete` would not do: a row that has moved between pages leaves copies that it never clears.
    """
    with closing(sqlite3.connect(path)) as db:
        with db:
            projection.purge(db)
        db.execute("VACUUM")
        is_busy, *_ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    return not is_busy


_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_DISK = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)


def _primary_code(error: Exception) -> int:
    code: int = getattr(error, "sqlite_errorcode", 0)
    return code & 0xFF


def is_damage(error: Exception) -> bool:
    return _primary_code(error) in _DAMAGE


def is_disk_fault(error: Exception) -> bool:
    """What is stored may be sound, so throwing it away would only make things worse."""
    return isinstance(error, OSError) or _primary_code(error) in _DISK


def is_disk_full(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return _primary_code(error) == sqlite3.SQLITE_FULL or (
        getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_IOERR_SHMSIZE
    )
