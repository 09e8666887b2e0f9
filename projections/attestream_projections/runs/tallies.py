"""Outcomes, tokens and durations: each run's shares, and their sums by the day, hour and minute of its start.

A run that failed has a second set of shares, under its cause and at the time of its failure. So a question
reads either the rows without an error or those with one.

A run that has changed is tallied once, as its transaction ends, and each sum is then written once. So is a
completed run above it that has a budget, since their tree may now have overspent that.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from operator import neg
from sqlite3 import Connection
from typing import NamedTuple

import msgspec

from attestream_contracts.api.queries import ListRunDigests
from attestream_contracts.api.wire import Digests
from attestream_contracts.jsontext import encode
from attestream_contracts.runs.cost import spent_in
from attestream_contracts.runs.failures import cause_of, duration_ms, failed_at
from attestream_contracts.runs.standing import by_outcome, standing_of
from attestream_contracts.runs.views import RunView
from attestream_projections.paging import MAX_DETAILS, first, page_of_digests
from attestream_projections.runs import spending
from attestream_projections.runs.periods import SIZES, to_ms, to_text
from attestream_projections.runs.tables import decode_run

SCHEMA = """
CREATE TABLE untallied (run INTEGER PRIMARY KEY);  -- empty between transactions
CREATE TABLE dry_reruns (run INTEGER PRIMARY KEY, namespace TEXT NOT NULL);  -- they have no shares
CREATE TABLE budgeted (run INTEGER PRIMARY KEY);  -- completed runs whose standing rests on those below them
CREATE TABLE shares (
    run INTEGER, namespace TEXT, start INTEGER, role TEXT, error TEXT, model TEXT, outcome TEXT,
    sums TEXT NOT NULL,  -- as JSON, because a producer's counts can pass the range of SQLite's integers
    PRIMARY KEY (run, error, model, outcome)
) WITHOUT ROWID;
CREATE INDEX shares_by_start ON shares (namespace, start);
CREATE TABLE tallies (
    bucket INTEGER, namespace TEXT, start INTEGER, role TEXT, error TEXT, model TEXT, outcome TEXT,
    runs INTEGER NOT NULL, sums TEXT NOT NULL,
    PRIMARY KEY (namespace, bucket, start, role, error, model, outcome)
) WITHOUT ROWID;
"""
_CELL = "tallies WHERE (bucket, namespace, start, role, error, model, outcome) = (?, ?, ?, ?, ?, ?, ?)"
_DAYS = f"tallies WHERE namespace = ? AND bucket = {SIZES['day']} AND error = ''"


class Sums(NamedTuple):
    shares: int = 0
    """How many runs add to a row, which goes with the last of them."""
    runs: int = 0
    timed: int = 0
    duration_ms: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    cost_units: int = 0
    unpriced_calls: int = 0


def total(parts: Iterable[Sequence[int]]) -> Sums:
    return Sums(*map(sum, zip(*parts, strict=True)))


class _Cell(NamedTuple):
    namespace: str
    start: int
    role: str
    error: str
    model: str
    outcome: str
    """The run's standing. Empty where a model holds only the tokens of steps that named it."""


def _shares(namespace: str, run: RunView) -> dict[_Cell, Sums]:
    shares = _shares_at_start(namespace, run)
    if (cause := cause_of(run)) and (time := failed_at(run)):
        shares |= {cell._replace(start=to_ms(time), error=cause): sums for cell, sums in shares.items()}
    return shares


def _shares_at_start(namespace: str, run: RunView) -> dict[_Cell, Sums]:
    """A run counts under its own model. A step's tokens count under the model that the step names."""
    cell = partial(_Cell, namespace, to_ms(run.started_at), run.role or "", "")
    rest, shares = spent_in(run.usage), {}
    for model, usage in run.usage_by_model.items():
        shares[cell(model, "")] = Sums(1, 0, 0, 0, *(used := spent_in(usage)))
        rest = rest.plus(used, -1)
    timing = (0, 0) if (took := duration_ms(run)) is None else (1, took)
    return shares | {cell(run.model or "", standing_of(run)): Sums(1, 1, *timing, *rest)}


def outdate(db: Connection, key: int) -> None:
    """A run has changed, come or gone."""
    db.execute("INSERT OR IGNORE INTO untallied VALUES (?)", (key,))


def _outdate_budgets_above(db: Connection) -> None:
    if first(db, "SELECT EXISTS (SELECT 1 FROM budgeted)"):
        above = spending.spawners_above(db, [key for (key,) in db.execute("SELECT run FROM untallied")])
        db.execute(
            "INSERT OR IGNORE INTO untallied SELECT run FROM json_each(?) CROSS JOIN budgeted ON run = value",
            (encode(above).decode(),),
        )


def _judge_budget(db: Connection, namespace: str, key: int, run: RunView) -> None:
    """Flag a completed run that has overspent together with the runs that it spawned."""
    if run.stop_reason == "completed" and spending.limits_its_tree(run):
        db.execute("INSERT OR IGNORE INTO budgeted VALUES (?)", (key,))
        if spending.has_spawned(db, namespace, run.id):
            spending.add_tree_usage(db, namespace, [run])


def retally(db: Connection) -> None:
    """Take each outdated run's old shares out, and put its new ones in."""
    changes = defaultdict[tuple[object, ...], list[Sequence[int]]](list)

    def add(cell: _Cell, sums: Sequence[int]) -> None:
        for size in SIZES.values():
            changes[size, cell.namespace, cell.start - cell.start % size, *cell[2:]].append(sums)

    _outdate_budgets_above(db)
    for (key,) in db.execute("DELETE FROM untallied RETURNING run").fetchall():
        for _, *cell, sums in db.execute("DELETE FROM shares WHERE run = ? RETURNING *", (key,)).fetchall():
            add(_Cell(*cell), list(map(neg, msgspec.json.decode(sums))))
        found = db.execute("SELECT namespace, view FROM runs WHERE key = ?", (key,)).fetchone()
        if found is None:
            continue
        namespace, run = found[0], decode_run(found[1])
        if run.is_dry:
            db.execute("INSERT OR IGNORE INTO dry_reruns VALUES (?, ?)", (key, namespace))
            continue
        if run.went_live:
            db.execute("DELETE FROM dry_reruns WHERE run = ?", (key,))
        _judge_budget(db, namespace, key, run)
        for place, share in _shares(namespace, run).items():
            db.execute(
                "INSERT INTO shares VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (key, *place, encode(share).decode())
            )
            add(place, share)
    for row, parts in changes.items():
        if any(change := total(parts)):
            _add_to_tally(db, row, change)


def _add_to_tally(db: Connection, key: tuple[object, ...], change: Sums) -> None:
    stored = first(db, f"SELECT sums FROM {_CELL}", *key)
    sums = total((change, msgspec.json.decode(stored))) if stored else change
    if sums.shares:
        db.execute(
            "REPLACE INTO tallies VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (*key, sums.runs, encode(sums).decode()),
        )
    else:
        db.execute(f"DELETE FROM {_CELL}", key)


def count_runs(db: Connection, namespace: str) -> int:
    dry = first(db, "SELECT count(*) FROM dry_reruns WHERE namespace = ?", namespace)
    return int(first(db, f"SELECT total(runs) FROM {_DAYS}", namespace) + dry)


def list_run_digests(db: Connection, namespace: str, query: ListRunDigests) -> Digests:
    """Over the lineage projection's tables. A run counts on the day of its start."""
    days = defaultdict[str, Counter[str]](Counter)
    select = f"SELECT start, outcome, total(runs) FROM {_DAYS} AND runs > 0 GROUP BY 1, 2"
    for day, standing, runs in db.execute(select, (namespace,)):
        days[to_text(day)[:10]] += by_outcome({standing: round(runs)})
    counts = {
        day: dict(sorted(of_day.items(), key=lambda it: (-it[1], it[0]))) for day, of_day in days.items()
    }
    return page_of_digests(query, counts, partial(_summaries, db, namespace))


def _summaries(db: Connection, namespace: str, day: str) -> list[str]:
    """Of the day's last stopped runs. Each stands behind the ledger's verdict, which it cannot outweigh."""
    rows = db.execute(
        "SELECT view FROM facets CROSS JOIN runs ON key = run WHERE facets.namespace = :namespace"
        " AND run NOT IN (SELECT run FROM dry_reruns)"
        " AND state = 'stopped' AND facets.started BETWEEN :day AND :day || '~'"
        " ORDER BY facets.started DESC, run DESC LIMIT :limit",
        {"namespace": namespace, "day": day, "limit": MAX_DETAILS},
    )
    runs = (decode_run(view) for (view,) in rows)
    return [
        f"{run.role or run.id} ({run.stop_reason}, {run.completion_claim}): {run.summary}"
        for run in runs
        if run.summary
    ]
