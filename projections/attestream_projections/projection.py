"""What a projection is, and how commits reach it: only entries that extend their chain do."""

from collections.abc import Awaitable, Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from sqlite3 import Connection
from typing import Any, ClassVar

import msgspec
from msgspec.structs import astuple

from attestream_contracts.api.queries import Query
from attestream_contracts.chains.records import read_in_commit
from attestream_contracts.errors import Refused
from attestream_contracts.jsontext import encode
from attestream_contracts.log.data import Erased
from attestream_contracts.log.entry import Commit, Damage, Head, Record, check_link, split_lines
from attestream_contracts.log.erasure import erasure_of, furthest
from attestream_contracts.log.subjects import ChainName, chain_of_log_subject
from attestream_contracts.times import parse_time

SCHEMA = """
CREATE TABLE heads (chain TEXT PRIMARY KEY, seq INTEGER NOT NULL, hash TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE erased_chains (
    namespace TEXT, subject TEXT, view BLOB NOT NULL, PRIMARY KEY (namespace, subject)
) WITHOUT ROWID;
"""

UNFOLDABLE = (Refused, ValueError, OverflowError, RecursionError)
"""Raised by entries that link up, and hold what the ledger would never have written."""


Answerer = Callable[[Connection, str, Any], object]
"""Takes the database, the namespace and the query. Raises `Refused` where there is no answer.

One that reads the log is async, and takes all that it needs from the database before it first waits.
"""

Offload = Callable[[Callable[[], Any]], Awaitable[Any]]
"""Calls a function away from the event loop, so that a long file or a slow disk holds up no other work."""


class Projection:
    """A function of the log alone, however its commits are batched: so a rebuild gives the same result."""

    name: ClassVar[str]
    layout: ClassVar[int]
    """Raise it when the tables or the fold change. A store with another layout is rebuilt."""
    kinds: ClassVar[Container[str]]
    """Commits of other kinds of chain are passed over unread."""
    schema: ClassVar[str]
    keeps_content: ClassVar[bool] = True
    """Then its file is written anew after an erasure."""
    answerers: Mapping[type[Query[Any]], Answerer]

    def apply(self, db: Connection, chain: ChainName, position: int, records: Sequence[Record[Any]]) -> None:
        """Fold in a chain's next entries, of the commit at `position`, inside the cursor's transaction."""
        raise NotImplementedError

    def erase(self, db: Connection, chain: ChainName, erased: Erased) -> None:
        """Take a chain's erased content out of every row. It follows the `apply` of the erasure's entry.

        A rebuild finds that content gone from the start, and must end with the same rows.
        """

    def purge(self, db: Connection) -> None:
        """Remove what `erase` and `settle` have left of erased content. It runs in another thread."""

    def witness(self, db: Connection, commits: Sequence[Commit]) -> None:
        """See every commit as it is stored, whatever it holds, inside the same transaction."""

    def conclude(self, db: Connection) -> Sequence[ChainName]:
        """Do what `apply` has put off, before the transaction ends. Gives more subjects to announce."""
        return ()

    async def settle(self, db: Connection) -> None:
        """Bring what lies outside the database up to it. Runs after each transaction, and at start.

        It commits its own writes, and leaves no transaction open while it waits.
        """

    def discard(self, db: Connection) -> None:
        """Remove what lies outside the database, before a rebuild."""


def erasure_in(db: Connection, namespace: str, subject: str) -> Erased | None:
    select = "SELECT view FROM erased_chains WHERE namespace = ? AND subject = ?"
    row = db.execute(select, (namespace, subject)).fetchone()
    return msgspec.json.decode(row[0], type=Erased) if row else None


def apply_erasure(projection: Projection, db: Connection, chain: ChainName, erased: Erased) -> None:
    erased = furthest(erasure_in(db, chain.namespace, chain.subject), erased)
    db.execute(
        "REPLACE INTO erased_chains VALUES (?, ?, ?)", (chain.namespace, chain.subject, encode(erased))
    )
    projection.erase(db, chain, erased)


class ParsedCommit(Commit, frozen=True, gc=True, dict=True):
    """A commit whose lines are parsed once, for whichever projections ask."""

    @classmethod
    def of(cls, commit: Commit) -> "ParsedCommit":
        return commit if isinstance(commit, cls) else cls(*astuple(commit))

    @cached_property
    def lines(self) -> list[Record | Damage]:
        return [_read(line, self) for line in split_lines(self.payload)]

    @cached_property
    def sound(self) -> list[Record]:
        """Its records, if all link up and have a time that can be read, as in any commit of a ledger's."""
        records = [line for line in self.lines if isinstance(line, Record)]
        chain = chain_of_log_subject(self.subject)
        if chain is None or len(records) < len(self.lines):
            return []
        try:
            for before, record in pairwise(records):
                check_link(chain, before.head, record.entry)
            _check_times(records)
        except (Damage, Refused):
            return []
        return records


def _read(line: bytes, commit: Commit) -> Record | Damage:
    try:
        return read_in_commit(line, commit)
    except Damage as damage:
        return damage


def _check_times(records: Iterable[Record]) -> None:
    """So that no later query or rendering can trip over one."""
    for time in {record.entry.time for record in records}:
        parse_time(time)


class Folding:
    """If `careful`, an entry that cannot be folded costs only itself. If not, it raises."""

    def __init__(self, projection: Projection, db: Connection, *, careful: bool) -> None:
        self.changed: dict[ChainName, None] = {}
        self.left_out: list[tuple[Commit, str]] = []
        """For each such line, its commit and the cause."""
        self.first_erasure = 0
        """Its position, if there was one."""
        self._projection, self._db, self._careful = projection, db, careful
        self._heads: dict[str, Head] = {}

    def take(self, commit: ParsedCommit) -> None:
        chain = chain_of_log_subject(commit.subject)
        if chain is None:
            self.left_out += [(commit, "its subject names no chain")] * len(split_lines(commit.payload))
        elif chain.kind in self._projection.kinds and (records := self._linked(chain, commit)):
            if self._careful:
                self._apply_what_can_be(chain, commit, records)
            else:
                self._apply(chain, commit, records)

    def conclude(self) -> None:
        heads = ((subject, *head) for subject, head in self._heads.items())
        self._db.executemany("REPLACE INTO heads VALUES (?, ?, ?)", heads)
        self.changed |= dict.fromkeys(self._projection.conclude(self._db))

    def _linked(self, chain: ChainName, commit: ParsedCommit) -> list[Record]:
        head, records = self._heads.get(commit.subject) or self._stored_head(commit.subject), []
        if sound := commit.sound:
            with suppress(Damage):
                check_link(chain, head, sound[0].entry)
                self._heads[commit.subject] = sound[-1].head
                return sound
        for line in commit.lines:
            try:
                if isinstance(line, Damage):
                    raise line
                check_link(chain, head, line.entry)
            except Damage as damage:
                self.left_out.append((commit, str(damage)))
            else:
                records.append(line)
                head = self._heads[commit.subject] = line.head
        return records

    def _stored_head(self, subject: str) -> Head:
        row = self._db.execute("SELECT seq, hash FROM heads WHERE chain = ?", (subject,)).fetchone()
        return Head(*row) if row else Head()

    def _apply(self, chain: ChainName, commit: ParsedCommit, records: list[Record]) -> None:
        if not commit.sound:
            _check_times(records)
        self._projection.apply(self._db, chain, commit.position, records)
        if erased := erasure_of(records[-1]):  # an erasure has its commit to itself
            apply_erasure(self._projection, self._db, chain, erased)
        if erased or chain.kind == "erasure":
            self.first_erasure = self.first_erasure or commit.position
        self.changed[chain] = None

    def _apply_what_can_be(self, chain: ChainName, commit: ParsedCommit, records: list[Record]) -> None:
        fault = self._try(chain, commit, records)
        if fault and len(records) == 1:
            self.left_out.append((commit, f"entry {records[0].entry.seq} cannot be folded ({fault})"))
        elif fault:
            for record in records:
                self._apply_what_can_be(chain, commit, [record])

    def _try(self, chain: ChainName, commit: ParsedCommit, records: list[Record]) -> Exception | None:
        self._db.execute("SAVEPOINT entries")
        try:
            self._apply(chain, commit, records)
            self.changed |= dict.fromkeys(self._projection.conclude(self._db))  # which can fail too
        except UNFOLDABLE as error:
            self._db.execute("ROLLBACK TO entries")
            return error
        finally:
            if self._db.in_transaction:  # a full disk ends the whole transaction
                self._db.execute("RELEASE entries")
        return None
