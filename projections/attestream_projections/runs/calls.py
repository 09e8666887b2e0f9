"""Tool calls and steps that did not complete: what tools are tallied by, and what a verdict rests on.

A row has no content. Durations are tallied in bins, so an exact percentile reads the calls of one bin.
"""

from collections.abc import Callable, Iterable, Sequence
from math import log2
from sqlite3 import Connection
from typing import Any, NamedTuple

from attestream_contracts.log.data import Flag
from attestream_contracts.log.entry import Record
from attestream_contracts.runs.events import RunStep, RunStopped, StepKind, StepStatus
from attestream_contracts.runs.failures import MAX_VERDICT_STEPS, kinds_in_verdict
from attestream_contracts.runs.fold import kind_and_status
from attestream_contracts.runs.views import RunView, VerdictStep
from attestream_contracts.spans.decide import trace_of_run
from attestream_contracts.spans.placed import Placed
from attestream_contracts.times import to_datetime
from attestream_projections.runs import tables
from attestream_projections.runs.periods import SIZES, to_ms

UNENDED, UNTIMED = -2, -1
"""The bins of a tool call that has begun, and of one that has ended with no known duration."""
BINS_PER_DOUBLING = 4
MAX_DURATION_US = 365 * SIZES["day"] * 1000
"""A longer one is taken for unknown. So a sum stays within SQLite's integers, and exact."""

_ENDED = ("completed", "failed")
_NO_TURN = ""
_NOT_CALLED = -1
"""As the duration of a call that a rerun answered from the record."""


def _tallying(row: str, sign: int) -> str:
    cells = [
        f"{row}.namespace, {size}, {row}.at / {size} * {size}, {row}.name, {row}.bin"
        for size in SIZES.values()
    ]
    change = f"{sign}, {sign} * ({row}.status = 'failed'), {sign} * ifnull({row}.us, 0)"
    add = (
        f"INSERT INTO tool_tallies VALUES {', '.join(f'({cell}, {change})' for cell in cells)}"
        " ON CONFLICT DO UPDATE"
        " SET calls = calls + excluded.calls, failed = failed + excluded.failed, us = us + excluded.us;"
    )
    clear = "DELETE FROM tool_tallies WHERE (namespace, bucket, start, name, bin) = ({}) AND NOT calls;"
    cleared = " ".join(map(clear.format, cells)) if sign < 0 else ""
    return f"WHEN {row}.bin >= {UNTIMED} BEGIN {add} {cleared} END"


SCHEMA = f"""
CREATE TABLE calls (
    run INTEGER, step,  -- its number, or the id of its span
    namespace TEXT NOT NULL, name TEXT NOT NULL, kind TEXT NOT NULL, status TEXT NOT NULL,
    at INTEGER NOT NULL, us INTEGER,
    needs_turn TEXT,  -- of a tool's span without a result: its end
    bin INTEGER,  -- null unless it is a tool call that ran
    PRIMARY KEY (run, step)
) WITHOUT ROWID;
CREATE INDEX calls_by_tool ON calls (namespace, name, bin, at, us) WHERE bin IS NOT NULL;
CREATE INDEX calls_unended ON calls (namespace, at) WHERE bin = {UNENDED};
CREATE INDEX calls_without_result ON calls (run, status, needs_turn) WHERE needs_turn IS NOT NULL;
CREATE TABLE tool_tallies (
    namespace TEXT, bucket INTEGER, start INTEGER, name TEXT, bin INTEGER,
    calls INTEGER NOT NULL, failed INTEGER NOT NULL, us INTEGER NOT NULL,
    PRIMARY KEY (namespace, bucket, start, name, bin)
) WITHOUT ROWID;
CREATE TRIGGER call_added AFTER INSERT ON calls {_tallying("new", 1)};
CREATE TRIGGER call_removed AFTER DELETE ON calls {_tallying("old", -1)};
CREATE TABLE verdict_steps (  -- as they stood at the stop, since a late update changes no verdict
    run INTEGER, step INTEGER, name TEXT NOT NULL, kind TEXT NOT NULL, why TEXT NOT NULL,
    PRIMARY KEY (run, step)
) WITHOUT ROWID;
"""


class Call(NamedTuple):
    name: str
    kind: StepKind
    status: StepStatus
    at: int
    us: int | None
    needs_turn: str | None = None

    @property
    def bin(self) -> int | None:
        if self.kind != "tool" or self.status in ("planned", "skipped") or self.us == _NOT_CALLED:
            return None
        if self.status not in _ENDED:
            return UNENDED
        return UNTIMED if self.us is None else int(BINS_PER_DOUBLING * log2(self.us + 1))


_FIELDS = ", ".join(Call._fields)


def _is_kept(kind: StepKind, status: StepStatus) -> bool:
    return kind == "tool" or status != "completed"


def _microseconds(ms: float | None) -> int | None:
    return round(ms * 1000) if ms is not None and 0 <= ms * 1000 <= MAX_DURATION_US else None


def _take(db: Connection, key: int, step: int | str) -> Call | None:
    delete = f"DELETE FROM calls WHERE (run, step) = (?, ?) RETURNING {_FIELDS}"
    return next((Call(*row) for row in db.execute(delete, (key, step)).fetchall()), None)


def _put(db: Connection, namespace: str, calls: Iterable[tuple[int, int | str, Call]]) -> None:
    if rows := [(key, step, namespace, *call, call.bin) for key, step, call in calls]:
        db.executemany("INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)


def fold_steps(
    db: Connection, namespace: str, stored: tables.StoredRun, known: int, records: Sequence[Record[Any]]
) -> None:
    """`stored` is the run after these entries, and `known` how many steps it had before them."""
    key, calls = stored.key, dict[int, Call | None]()
    for record in records:
        if isinstance(event := record.event, RunStep):
            number = record.notes.step
            before = calls[number] if number in calls else _take(db, key, number) if number <= known else None
            calls[number] = _merged(before, event, record)
            if Flag.UNAPPROVED_TOOL in record.notes.flags:
                row = key, number, event.name, "tool", Flag.UNAPPROVED_TOOL.value
                db.execute("REPLACE INTO verdict_steps VALUES (?, ?, ?, ?, ?)", row)
        elif isinstance(event, RunStopped):
            _put(db, namespace, ((key, number, call) for number, call in calls.items() if call))
            calls, known = {}, stored.run.step_count
            if kinds := kinds_in_verdict(record.notes.outcome):
                db.execute(f"INSERT OR IGNORE INTO verdict_steps {_not_completed(kinds)}", (key,))
    _put(db, namespace, ((key, number, call) for number, call in calls.items() if call))


def _merged(before: Call | None, event: RunStep, record: Record[Any]) -> Call | None:
    """A call that states no duration took from the entry that began it to the one that ended it."""
    kind, status = kind_and_status(event, record.notes)
    if record.notes.replayed:  # no tool was called, and only a verdict may rest on it
        return (
            None
            if status == "completed"
            else Call(event.name, kind, status, to_ms(record.entry.time), _NOT_CALLED)
        )
    if not _is_kept(kind, status):
        return None
    now, us = to_ms(record.entry.time), _microseconds(event.elapsed_ms)
    if before is None or before.status == "planned":
        return Call(event.name, kind, status, now, us)
    if event.elapsed_ms is None:
        us = _microseconds(now - before.at) if before.status == "attempted" else before.us
    return Call(event.name, kind, status, before.at, us)


def move_span(
    db: Connection, namespace: str, key_of: Callable[[str], int], old: Placed | None, new: Placed
) -> None:
    """Later spans can give one another kind, status or run. `key_of` gives the key of an owner's run."""
    if old and _is_kept(old.kind, old.status(_NO_TURN)):
        _take(db, key_of(old.owner), old.span.id)
    if _is_kept(kind := new.kind, status := new.status(_NO_TURN)):
        span = new.span
        us = _microseconds((to_datetime(span.end) - to_datetime(span.start)).total_seconds() * 1000)
        needs_turn = None if status == new.status(span.end) else span.end
        call = Call(span.name, kind, status, to_ms(span.start), us, needs_turn)
        _put(db, namespace, [(key_of(new.owner), span.id, call)])


def follow_turn(db: Connection, namespace: str, key: int, last_turn: Callable[[], str]) -> None:
    """A tool's span without a result has completed if, and only if, its run had a turn after it."""
    waiting = "FROM calls INDEXED BY calls_without_result WHERE run = ? AND needs_turn IS NOT NULL"
    if not db.execute(f"SELECT 1 {waiting}", (key,)).fetchone():
        return
    changes: dict[StepStatus, str] = {
        "completed": "'attempted' AND needs_turn <=",
        "attempted": "'completed' AND needs_turn >",
    }
    for status, was in changes.items():
        delete = f"DELETE {waiting} AND status = {was} ? RETURNING step, {_FIELDS}"
        rows = db.execute(delete, (key, last_turn())).fetchall()
        _put(db, namespace, ((key, step, Call(*row)._replace(status=status)) for step, *row in rows))


def _not_completed(kinds: Sequence[StepKind]) -> str:
    """Tools first, since they weigh most."""
    return (
        "SELECT run, step, name, kind, status FROM calls WHERE run = ? AND status != 'completed'"
        f" AND kind IN ({', '.join(map(repr, kinds))})"
        f" ORDER BY kind != 'tool', at, step LIMIT {MAX_VERDICT_STEPS}"
    )


def name_verdict_steps(db: Connection, key: int, run: RunView) -> None:
    if not (kinds := kinds_in_verdict(run)):
        return
    if trace_of_run(run.id):  # whose own span is none of its steps
        rows = db.execute(_not_completed(kinds), (key,))
        steps = [
            VerdictStep(name, kind, why, step_id=span)
            for _, span, name, kind, why in rows
            if not run.id.endswith(span)
        ]
    else:
        select = "SELECT name, kind, why, step FROM verdict_steps WHERE run = ? ORDER BY step LIMIT ?"
        steps = [VerdictStep(*row) for row in db.execute(select, (key, MAX_VERDICT_STEPS))]
    run.verdict_steps = tuple(steps)
