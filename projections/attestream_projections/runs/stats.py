"""Statistics. They come from tallies, or by label from the runs' shares and calls, and never from a view."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from math import ceil
from sqlite3 import Connection
from typing import Any, NamedTuple

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from attestream_contracts.api.queries import GetStats
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.runs.cost import Spent
from attestream_contracts.runs.standing import by_outcome
from attestream_contracts.runs.views import Stats, Tally
from attestream_projections.paging import first
from attestream_projections.runs import annotations
from attestream_projections.runs.calls import UNENDED, UNTIMED
from attestream_projections.runs.periods import Period, to_text
from attestream_projections.runs.tallies import Sums, total

MAX_LABEL_GROUPINGS = 4

_OF_RUNS = ("role", "model", "error")
_LABEL = "label:"
_NTH = (
    "SELECT us FROM calls WHERE (namespace, name, bin) = (?, ?, ?) AND at >= ? AND at < ?"
    " ORDER BY us LIMIT 1 OFFSET ?"
)

Group = tuple[Any, ...]
"""The start of its bucket, its role, model and error, and then its labels. None is what was not asked for."""


class _Question(NamedTuple):
    namespace: str
    period: Period
    by: tuple[str, ...]
    keys: list[str]
    """Of the labels to group by."""
    having: tuple[str, ...]

    def columns(self, time: str) -> str:
        """Those of a `Group`."""
        of_runs = (name if name in self.by else "NULL" for name in _OF_RUNS)
        labels = (f"ifnull(label{number}.value, x'')" for number in range(len(self.keys)))
        return ", ".join((self.period.start_of(time), *of_runs, *labels))

    def over_shares(self, db: Connection, joined: str, time: str) -> tuple[str, list[object]]:
        """SQL from FROM on, and its values, for the shares of the runs that it is about."""
        sql, values = "shares", list[object]()
        for number, key in enumerate(self.keys):
            select, *more = annotations.values_of(db, self.namespace, key)
            sql, values = f"{sql} LEFT JOIN ({select}) AS label{number} USING (run)", [*values, *more]
        # Told nothing, SQLite expects so few shares that it scans all the labels again for each of them.
        namespace = "+shares.namespace = ?" if self.having else "likelihood(shares.namespace = ?, 0.9)"
        sql += f" {joined} WHERE {namespace} AND {time} >= ? AND {time} < ?{self.either_set}"
        values += self.namespace, self.period.since, self.period.until
        if self.having:
            select, *more = annotations.having(db, self.namespace, *self.having)
            return f"{sql} AND shares.run IN ({select})", [*values, *more]
        return sql, values

    @property
    def either_set(self) -> str:
        """Of shares or tallies: those of failures, or those of all runs."""
        return " AND error != ''" if "error" in self.by else " AND error = ''"

    def tally(self, group: Group | None, **figures: Any) -> Tally:
        """Of all groups together, for None."""
        start, role, model, error, *labels = group or (None,) * 4
        named = {key: None if value == b"" else value for key, value in zip(self.keys, labels, strict=False)}
        start = None if start is None else to_text(start)
        return Tally(
            start=start,
            role=role or None,
            model=model or None,
            error=error or UNSET,
            labels=named or UNSET,
            **figures,
        )


def get_stats(db: Connection, namespace: str, query: GetStats) -> Stats:
    keys = [name.removeprefix(_LABEL) for name in dict.fromkeys(query.by) if name.startswith(_LABEL)]
    for name in query.by:
        if name not in (*_OF_RUNS, "tool") and not (name.startswith(_LABEL) and name != _LABEL):
            message = f"cannot group by {quoted(name)}; choose from role, model, error, tool and label:KEY"
            raise Refused(Code.INVALID_REQUEST, message)
    if len(keys) > MAX_LABEL_GROUPINGS:
        raise Refused(Code.INVALID_REQUEST, f"group by at most {MAX_LABEL_GROUPINGS} labels at once")
    asked = _Question(namespace, Period.of(query), query.by, keys, query.label)
    return _of_tools(db, asked) if "tool" in query.by else _of_runs(db, asked)


def _grouped(db: Connection, columns: str, figures: str, rest: str, values: Any, width: int) -> list[Any]:
    """Grouped and ordered by the `width` columns."""
    numbers = ", ".join(map(str, range(1, width + 1)))
    return db.execute(
        f"SELECT {columns}, {figures} FROM {rest} GROUP BY {numbers} ORDER BY {numbers}", values
    ).fetchall()


def _of_runs(db: Connection, asked: _Question) -> Stats:
    values: object
    if asked.keys or asked.having:
        rest, values = asked.over_shares(db, "", "start")
    else:
        rest, values = asked.period.rows_of("tallies") + asked.either_set, {"namespace": asked.namespace}
    columns, width = f"{asked.columns('start')}, outcome", len(asked.keys) + 5
    groups = defaultdict[Group, list[tuple[str, Sums]]](list)
    for *group, outcome, sums in _grouped(
        db, columns, "'[' || group_concat(sums) || ']'", rest, values, width
    ):
        groups[tuple(group)].append((outcome, total(msgspec.json.decode(sums))))
    tallies = [_run_tally(asked, group, rows) for group, rows in groups.items()]
    return Stats(tallies, _run_tally(asked, None, [row for rows in groups.values() for row in rows]))


def _run_tally(asked: _Question, group: Group | None, rows: list[tuple[str, Sums]]) -> Tally:
    _, runs, timed, duration_ms, *spent = total(sums for _, sums in rows)
    usage, standings = Spent(*spent).totals(), Counter[str]()
    for standing, sums in rows:
        standings[standing] += sums.runs
    return asked.tally(
        group,
        runs=runs,
        outcomes=dict(sorted(by_outcome(+standings).items())),
        standings=dict(sorted((+standings).items())),
        usage=replace(usage, cost_usd=max(0.0, round(usage.cost_usd, 9))),
        duration_ms=duration_ms,
        mean_duration_ms=round(duration_ms / timed) if timed else None,
    )


class _Calls(NamedTuple):
    calls: int
    failed: int
    unended: int
    timed: int
    us: float


def _of_tools(db: Connection, asked: _Question) -> Stats:
    """Calls count at the time at which they began."""
    is_tallied = set(asked.by) == {"tool"} and not asked.having
    found = _tallied_tools(db, asked) if is_tallied else _counted_tools(db, asked)
    tallies = [
        replace(
            _tool_tally(asked, group, sums),
            tool=tool,
            p50_ms=_percentile(50, sums, nth),
            p95_ms=_percentile(95, sums, nth),
        )
        for group, tool, sums, nth in found
    ]
    everything = _Calls(*map(sum, zip((0, 0, 0, 0, 0), *(sums for _, _, sums, _ in found), strict=True)))
    return Stats(tallies, _tool_tally(asked, None, everything))


_Tool = tuple[Group, str, _Calls, Callable[[int], int]]
"""The last gives the duration that has this many before it."""


def _tallied_tools(db: Connection, asked: _Question) -> list[_Tool]:
    period, bins = asked.period, defaultdict[tuple[Group, str], list[tuple[int, _Calls]]](list)
    # Most calls are unended only for a moment, so those are counted here and never tallied.
    rest = (
        f"(SELECT start, name, bin, calls, failed, us FROM {period.rows_of('tool_tallies')}"
        " UNION ALL SELECT at, name, bin, 1, 0, 0 FROM calls INDEXED BY calls_unended"
        f" WHERE namespace = :namespace AND bin = {UNENDED} AND at >= {period.since} AND at < {period.until})"
    )
    columns = f"{asked.columns('start')}, name, bin"
    figures = f"sum(calls), sum(failed), sum(bin = {UNENDED}), sum(calls * (bin > {UNTIMED})), total(us)"
    for row in _grouped(db, columns, figures, rest, {"namespace": asked.namespace}, 6):
        bins[row[:4], row[4]].append((row[5], _Calls(*row[6:])))

    def nth(start: int | None, tool: str, counted: Sequence[tuple[int, _Calls]], before: int) -> int:
        span = (period.since, period.until) if start is None else (start, start + (period.bucket or 0))
        for number, each in counted:
            if before < each.timed:
                return int(first(db, _NTH, asked.namespace, tool, number, *span, before))
            before -= each.timed
        raise IndexError(before)

    return [
        (
            group,
            tool,
            _Calls(*map(sum, zip(*(each for _, each in counted), strict=True))),
            partial(nth, group[0], tool, counted),
        )
        for (group, tool), counted in bins.items()
    ]


def _counted_tools(db: Connection, asked: _Question) -> list[_Tool]:
    joined = f"CROSS JOIN calls ON calls.run = shares.run AND outcome != '' AND +bin >= {UNENDED}"
    timed = f"'[' || ifnull(group_concat(us) FILTER (WHERE bin > {UNTIMED}), '') || ']'"
    figures = f"count(*), sum(status = 'failed'), sum(bin = {UNENDED}), {timed}"
    rows = _grouped(
        db, f"{asked.columns('at')}, name", figures, *asked.over_shares(db, joined, "at"), len(asked.keys) + 5
    )
    found: list[_Tool] = []
    for *group, tool, calls, failed, unended, listed in rows:
        durations = sorted(msgspec.json.decode(listed))
        sums = _Calls(calls, failed, unended, len(durations), sum(durations))
        found.append((tuple(group), tool, sums, durations.__getitem__))
    return found


def _percentile(percent: int, sums: _Calls, nth: Callable[[int], int]) -> float | None:
    """By the nearest rank, so it is a duration that a call really had."""
    return nth(ceil(sums.timed * percent / 100) - 1) / 1000 if sums.timed else None


def _tool_tally(asked: _Question, group: Group | None, sums: _Calls) -> Tally:
    completed = sums.calls - sums.failed - sums.unended
    return asked.tally(
        group,
        runs=None,
        usage=None,
        calls=sums.calls,
        failed=sums.failed,
        unended=sums.unended,
        outcomes=dict(+Counter(attempted=sums.unended, completed=completed, failed=sums.failed)),
        duration_ms=round(sums.us / 1000),
        mean_duration_ms=round(sums.us / sums.timed) / 1000 if sums.timed else None,
    )
