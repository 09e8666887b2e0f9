"""Outcomes, tokens and durations, summed as runs change, so that only a read by label goes through runs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from operator import add, sub
from sqlite3 import Connection
from typing import NamedTuple, get_args

import msgspec
from msgspec.structs import replace

from attestream_contracts.api.queries import Bucket, GetStats, ListRunDigests
from attestream_contracts.api.wire import Digests
from attestream_contracts.jsontext import encode
from attestream_contracts.runs.cost import Spent, spent_in
from attestream_contracts.runs.views import RunView, Stats, Tally
from attestream_contracts.times import elapsed_ms, parse_time
from attestream_projections.paging import MAX_DETAILS, page_of_digests
from attestream_projections.runs import ancestry
from attestream_projections.runs.tables import decode_run

SCHEMA = """
CREATE TABLE tallies (
    namespace TEXT, bucket TEXT, start TEXT, role TEXT, model TEXT, outcome TEXT,
    runs INTEGER NOT NULL,
    sums TEXT NOT NULL,  -- as JSON, because a producer's counts can pass the range of SQLite's integers
    PRIMARY KEY (namespace, bucket, start, role, model, outcome)
) WITHOUT ROWID;
"""
_CELL = "tallies WHERE (namespace, bucket, start, role, model, outcome) = (?, ?, ?, ?, ?, ?)"
_PREFIX_CHARS: dict[Bucket, int] = dict(zip(get_args(Bucket), (16, 13, 10), strict=True))
_MIDNIGHT = "0000-00-00T00:00:00Z"


class _Sums(NamedTuple):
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


def _total(parts: Iterable[Sequence[int]]) -> _Sums:
    return _Sums(*map(sum, zip(*parts, strict=True)))


class _Cell(NamedTuple):
    started_at: str
    role: str
    model: str
    outcome: str
    """Empty where a model holds only the tokens of steps that named it."""


class _Period(NamedTuple):
    bucket: Bucket
    since: str
    until: str


def _shares(run: RunView | None) -> dict[_Cell, _Sums]:
    """A run counts under its own model. A step's tokens count under the model that the step names."""
    if run is None:
        return {}
    cell, rest, shares = partial(_Cell, run.started_at, run.role or ""), spent_in(run.usage), {}
    for model, usage in run.usage_by_model.items():
        shares[cell(model, "")] = _Sums(1, 0, 0, 0, *(used := spent_in(usage)))
        rest = rest.plus(used, -1)
    timing = (1, elapsed_ms(run.started_at, run.stopped_at)) if run.stopped_at else (0, 0)
    return shares | {cell(run.model or "", run.stop_reason or run.state): _Sums(1, 1, *timing, *rest)}


def _bucket_start(time_key: str, bucket: Bucket) -> str:
    return time_key[: _PREFIX_CHARS[bucket]] + _MIDNIGHT[_PREFIX_CHARS[bucket] :]


def retally(db: Connection, namespace: str, before: RunView | None, run: RunView | None) -> None:
    """Take a run's old shares out and put its new ones in. None stands for a run that is not there."""
    old, new = _shares(before), _shares(run)
    for cell in sorted(old.keys() | new.keys()):
        change = list(map(sub, new.get(cell, _Sums()), old.get(cell, _Sums())))
        for bucket in _PREFIX_CHARS if any(change) else ():
            key = (namespace, bucket, _bucket_start(parse_time(cell.started_at).key, bucket), *cell[1:])
            stored = db.execute(f"SELECT sums FROM {_CELL}", key).fetchone()
            sums = _Sums(*(map(add, change, msgspec.json.decode(stored[0])) if stored else change))
            if sums.shares:
                row = (*key, sums.runs, encode(sums).decode())
                db.execute("REPLACE INTO tallies VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
            else:
                db.execute(f"DELETE FROM {_CELL}", key)


def count_runs(db: Connection, namespace: str) -> int:
    found = db.execute("SELECT total(runs) FROM tallies WHERE namespace = ? AND bucket = 'day'", (namespace,))
    return int(found.fetchone()[0])


def get_stats(db: Connection, namespace: str, query: GetStats) -> Stats:
    # With no buckets asked for, any size gives the same sums; a time range needs the finest.
    bucket = query.bucket or ("minute" if query.since or query.until else "day")
    since = _bucket_start(parse_time(query.since).key, bucket) if query.since else ""
    until = f"{parse_time(query.until).key[:19]}Z" if query.until else "~"
    sum_up = _sums_of_labelled if query.label else _stored_sums
    groups: dict[tuple[str, ...], list[tuple[str, _Sums]]] = {}
    for (start, role, model, outcome), sums in sum_up(db, namespace, query, _Period(bucket, since, until)):
        groups.setdefault((start, role, model), []).append((outcome, sums))
    everything = [row for group in groups.values() for row in group]
    return Stats([_tally(group, *key) for key, group in groups.items()], _tally(everything))


def _stored_sums(
    db: Connection, namespace: str, query: GetStats, period: _Period
) -> list[tuple[_Cell, _Sums]]:
    columns = [
        "start" if query.bucket else "''",
        *(name if name in query.by else "''" for name in ("role", "model")),
    ]
    rows = db.execute(
        f"SELECT {', '.join(columns)}, outcome, '[' || group_concat(sums) || ']' FROM tallies"
        " WHERE namespace = ? AND bucket = ? AND start >= ? AND start < ?"
        " GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3, 4",
        (namespace, *period),
    )
    return [(_Cell(*group), _total(msgspec.json.decode(sums))) for *group, sums in rows]


def _sums_of_labelled(
    db: Connection, namespace: str, query: GetStats, period: _Period
) -> list[tuple[_Cell, _Sums]]:
    """From the runs themselves. Sums for each label would cost every run a row for each label that it has."""
    select, *values = ancestry.having(namespace, *query.label)
    groups = defaultdict[_Cell, _Sums](_Sums)
    for started, view in db.execute(f"SELECT started, view FROM runs WHERE key IN ({select})", values):
        if period.since <= (start := _bucket_start(started, period.bucket)) < period.until:
            for cell, sums in _shares(decode_run(view)).items():
                role, model = cell.role * ("role" in query.by), cell.model * ("model" in query.by)
                group = _Cell(start if query.bucket else "", role, model, cell.outcome)
                groups[group] = _total((groups[group], sums))
    return sorted(groups.items())


def _tally(rows: list[tuple[str, _Sums]], start: str = "", role: str = "", model: str = "") -> Tally:
    _, runs, timed, duration_ms, *spent = _total(sums for _, sums in rows)
    usage = Spent(*spent).totals()
    outcomes = Counter[str]()
    for outcome, sums in rows:
        outcomes[outcome] += sums.runs
    return Tally(
        start=start or None,
        role=role or None,
        model=model or None,
        runs=runs,
        outcomes=dict(sorted((+outcomes).items())),
        usage=replace(usage, cost_usd=max(0.0, round(usage.cost_usd, 9))),
        duration_ms=duration_ms,
        mean_duration_ms=round(duration_ms / timed) if timed else None,
    )


def list_run_digests(db: Connection, namespace: str, query: ListRunDigests) -> Digests:
    """Over the lineage projection's tables. A run counts on the day of its start."""
    counts = defaultdict[str, Counter[str]](Counter)
    for day, outcome, runs in db.execute(
        "SELECT substr(start, 1, 10), outcome, total(runs) FROM tallies"
        " WHERE namespace = ? AND bucket = 'day' AND runs > 0 GROUP BY 1, 2 ORDER BY 1, 3 DESC, 2",
        (namespace,),
    ):
        counts[day][outcome] = round(runs)
    return page_of_digests(query, counts, partial(_summaries, db, namespace))


def _summaries(db: Connection, namespace: str, day: str) -> list[str]:
    """Of the day's last stopped runs. Each stands behind the ledger's verdict, which it cannot outweigh."""
    rows = db.execute(
        "SELECT view FROM facets CROSS JOIN runs ON key = run WHERE facets.namespace = :namespace"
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
