"""The filters of a list of runs, as conditions on the table of facets."""

from collections.abc import Iterable, Iterator
from sqlite3 import Connection

from attestream_contracts.api.queries import GetStats, ListRuns
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import encode
from attestream_contracts.log.data import Flag
from attestream_contracts.runs.bounds import TREE_BREACHES
from attestream_contracts.runs.failures import FACETS
from attestream_contracts.runs.views import RunView
from attestream_contracts.times import parse_time
from attestream_projections.runs import annotations, spending, tables
from attestream_projections.runs.periods import Period
from attestream_projections.search import runs as search

SCHEMA = """
CREATE TABLE flags (namespace TEXT, flag TEXT, run INTEGER, PRIMARY KEY (namespace, flag, run)) WITHOUT ROWID;
"""

_HAS_BUDGET = "budget"
"""Kept like a flag. Such a run can overspend together with those below it, which is found as it is read."""
_BUDGETED_PARENTS = """
SELECT key, view FROM flags CROSS JOIN runs ON key = run WHERE flags.namespace = ? AND flag = ?
AND EXISTS (SELECT 1 FROM spending WHERE (spending.namespace, spending.parent) = (runs.namespace, runs.id))
"""


def with_flags_of_trees(db: Connection, namespace: str, parents: Iterable[str]) -> list[RunView]:
    """Those of these runs that have a budget, flagged if they overspend it together with the runs below."""
    select = (
        "SELECT view FROM json_each(?) CROSS JOIN runs ON (runs.namespace, runs.id) = (?, value)"
        " CROSS JOIN flags ON (flags.namespace, flag, run) = (runs.namespace, ?, runs.key)"
    )
    rows = db.execute(select, (encode(list(parents)).decode(), namespace, _HAS_BUDGET))
    runs: list[RunView] = [tables.decode_run(view) for (view,) in rows]
    spending.add_tree_usage(db, namespace, runs)
    return runs


def index_flags(
    db: Connection, namespace: str, key: int, before: RunView | None, run: RunView | None
) -> None:
    """Go from one view of a run to the next. None is no run."""
    old, new = ({*it.flags, *({_HAS_BUDGET} & it.contract.keys())} if it else set() for it in (before, run))
    for flag in old - new:
        db.execute("DELETE FROM flags WHERE (namespace, flag, run) = (?, ?, ?)", (namespace, flag, key))
    for flag in new - old:
        db.execute("INSERT OR IGNORE INTO flags VALUES (?, ?, ?)", (namespace, flag, key))


def conditions(db: Connection, namespace: str, query: ListRuns) -> list[tuple[str, ...]]:
    """Each is a condition, and then its values."""
    given = list(_filters(db, namespace, query))
    # Given a list of runs, SQLite would still walk the whole namespace's index. The plus forbids that.
    is_listed = any(condition.startswith("run IN") for condition, *_ in given)
    return [("+namespace = ?" if is_listed else "namespace = ?", namespace), *given]


def _filters(db: Connection, namespace: str, query: ListRuns) -> Iterator[tuple[str, ...]]:
    for facet in FACETS:
        if values := query.wanted(facet):
            yield f"{facet} IN {_slots(values)}", *values
    if flags := query.wanted("flag"):
        yield _flagged(db, namespace, flags)
    if tools := query.wanted("tool"):
        yield _calling(namespace, tools, in_a_period=query.since is not None)
    if query.label:
        select, *labels = annotations.having(db, namespace, *query.label)
        yield f"run IN ({select})", *labels
    yield from search.conditions(db, namespace, query.q or "")
    if query.failed:
        yield ("failed IS NOT NULL",)
    by_failure = query.failed or query.wanted("error")
    if tools := query.wanted("failed_tool"):
        yield _failing(namespace, tools, Period.of(GetStats(since=query.since, until=query.until)))
        if not by_failure:
            return
    time = "failed" if by_failure else "started"
    if query.since is not None:
        yield f"{time} >= ?", parse_time(query.since).key
    if query.until is not None:
        yield f"{time} < ?", parse_time(query.until).key


def _slots(values: tuple[str, ...]) -> str:
    return f"({', '.join('?' * len(values))})"


def _calling(namespace: str, tools: tuple[str, ...], *, in_a_period: bool) -> tuple[str, ...]:
    """In a period each of its runs is asked, so that the tool's earlier calls cost nothing."""
    called = f"name IN {_slots(tools)} AND bin IS NOT NULL"
    if in_a_period:
        return f"EXISTS (SELECT 1 FROM calls WHERE calls.run = facets.run AND {called})", *tools
    return f"run IN (SELECT run FROM calls WHERE namespace = ? AND {called})", namespace, *tools


def _failing(namespace: str, tools: tuple[str, ...], period: Period) -> tuple[str, ...]:
    """The calls that the statistics of the same period count as failed."""
    select = (
        f"SELECT run FROM calls WHERE namespace = ? AND name IN {_slots(tools)} AND bin IS NOT NULL"
        f" AND at >= {period.since} AND at < {period.until} AND status = 'failed'"
    )
    return f"run IN ({select})", namespace, *tools


def _flagged(db: Connection, namespace: str, flags: tuple[str, ...]) -> tuple[str, ...]:
    for unknown in set(flags).difference(Flag):
        raise Refused(
            Code.INVALID_REQUEST, f"there is no flag {quoted(unknown)}; choose from {', '.join(Flag)}"
        )
    asks_of_trees = any(flag in TREE_BREACHES for flag in flags)
    rows = db.execute(_BUDGETED_PARENTS, (namespace, _HAS_BUDGET)) if asks_of_trees else ()
    parents = {key: tables.decode_run(view) for key, view in rows}
    spending.add_tree_usage(db, namespace, list(parents.values()))
    together = encode([key for key, run in parents.items() if set(flags).intersection(run.flags)]).decode()
    select = f"SELECT run FROM flags WHERE namespace = ? AND flag IN {_slots(flags)}"
    return f"run IN ({select} UNION ALL SELECT value FROM json_each(?))", namespace, *flags, together
