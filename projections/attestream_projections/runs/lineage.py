"""The lineage projection: runs, their steps, and the trees that they form."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import starmap
from operator import attrgetter
from sqlite3 import Connection
from typing import Annotated, Any, get_args

import msgspec
from msgspec.structs import replace

from attestream_contracts.api.producer_reads import may_read, shown_run, shown_step
from attestream_contracts.api.queries import (
    GetCovers,
    GetLineage,
    GetRun,
    GetStats,
    ListAnnotations,
    ListApprovals,
    ListFaults,
    ListHolds,
    ListRunDigests,
    ListRuns,
    ListSteps,
    SelectRuns,
)
from attestream_contracts.jsontext import decode_fields, encode
from attestream_contracts.log.data import Erased
from attestream_contracts.log.entry import Commit, Record
from attestream_contracts.log.erasure import erasure_of
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.namespaces.events import AttachmentErased
from attestream_contracts.runs.events import RunAnnotated
from attestream_contracts.runs.failures import FACETS, facets_of, failed_at
from attestream_contracts.runs.views import Annotations, Lineage, Node, RunPage, RunState, RunView, StepPage
from attestream_contracts.spans.decide import trace_of_run
from attestream_contracts.times import parse_time
from attestream_projections.paging import Serial, is_full, read_cursor, take_page, write_cursor
from attestream_projections.places import LogReader
from attestream_projections.projection import Projection
from attestream_projections.runs import (
    ancestry,
    annotations,
    approvals,
    calls,
    changes,
    faults,
    filters,
    holds,
    span_labels,
    spans,
    spending,
    stats,
    tables,
    tallies,
)
from attestream_projections.runs.selection import select_runs
from attestream_projections.runs.tallies import list_run_digests
from attestream_projections.search import index as words
from attestream_projections.search import large, openings
from attestream_projections.search import runs as search

MAX_NOTICED_SPAN_RUNS = 2000
"""So that a notice fits a message. Beyond this, it names a trace's chain without the trace's runs."""

_RunKey = Annotated[int, msgspec.Meta(ge=-(2**53), le=2**53)]
_NODE_FIELDS = [name for name in Node.__struct_fields__ if name in RunView.__struct_fields__]
_NODE, _RUN = msgspec.json.Decoder(Node), msgspec.json.Decoder(RunView)
_listed = attrgetter("state", "unattended", "flags", "model", "labels", "went_live", "has_failed_step")
"""All else that a list filters by, or a tree shows, changes only together with one of these."""
_found_by = attrgetter("model", "labels", "contract", "summary", "error_type")
_used = attrgetter("usage", "usage_by_model")
_alerting = attrgetter("state", "flags", "usage", "pending", "went_live")


def get_run(db: Connection, namespace: str, query: GetRun) -> RunView:
    stored = tables.require_run(db, namespace, spans.current_id(db, namespace, query.run))
    calls.name_verdict_steps(db, stored.key, run := stored.run)
    spending.add_tree_usage(db, namespace, [run])
    shown = shown_run(query.producer, run)
    shown = ancestry.with_inherited(ancestry.labels_in(db, namespace, query.producer), shown)
    if not may_read(query.producer, run.started_by):
        return shown
    annotations.add_newest(db, namespace, shown)
    return annotations.with_added_labels(db, namespace, shown)


def list_annotations(db: Connection, namespace: str, query: ListAnnotations) -> Annotations:
    stored = tables.require_run(db, namespace, spans.current_id(db, namespace, query.run))
    return annotations.page(db, namespace, stored.run.id, query)


async def list_steps(log: LogReader, db: Connection, namespace: str, query: ListSteps) -> StepPage:
    query = replace(query, run=spans.current_id(db, namespace, query.run))
    stored = tables.require_run(db, namespace, query.run)
    if trace_id := trace_of_run(query.run):
        page = await spans.list_steps(log, db, namespace, trace_id, query)
    else:
        page = await _recorded_steps(log, db, stored, query)
    return replace(page, steps=[shown_step(query.producer, stored.run, step) for step in page.steps])


async def _recorded_steps(
    log: LogReader, db: Connection, stored: tables.StoredRun, query: ListSteps
) -> StepPage:
    (after,) = read_cursor(query.cursor, tuple[Serial]) if query.cursor else (0,)
    steps, size = [], 0
    async for step, number in tables.read_steps(db, log, stored.key, after, after + query.limit):
        steps.append(decode_fields(step))
        if is_full(len(steps), size := size + len(step), query.limit):
            cursor = write_cursor([number]) if number < stored.run.step_count else None
            return StepPage(steps, stored.run.step_count, cursor)
    return StepPage(steps, stored.run.step_count, None)


def list_runs(db: Connection, namespace: str, query: ListRuns) -> RunPage:
    given = filters.conditions(db, namespace, query)
    conditions = [each[0] for each in given]
    values: tuple[object, ...] = tuple(value for each in given for value in each[1:])
    matching = f"FROM facets WHERE {' AND '.join(conditions)}"
    if len(conditions) == 1:
        total = tallies.count_runs(db, namespace)
    else:
        (total,) = db.execute(f"SELECT count(*) {matching}", values).fetchone()
    place = _place(db, matching, values, query) if query.with_place else ()
    if query.cursor:
        matching += " AND (started, run) < (?, ?)"
        values += read_cursor(query.cursor, tuple[str, _RunKey])
    rows = db.execute(
        f"SELECT view, page.started, run FROM (SELECT started, run {matching}"
        " ORDER BY started DESC, run DESC LIMIT ?) AS page CROSS JOIN runs ON key = run",
        (*values, query.limit + 1),
    )
    labels = ancestry.labels_in(db, namespace)

    def shown(view: bytes, started: str, key: int) -> tuple[bytes, str, int]:
        calls.name_verdict_steps(db, key, run := _RUN.decode(view))
        run = annotations.with_added_labels(db, namespace, ancestry.with_inherited(labels, run))
        return encode(run), started, key

    runs, cursor = take_page(starmap(shown, rows), query.limit, RunView)  # all of it counts towards its size
    spending.add_tree_usage(db, namespace, runs)
    return RunPage(runs, total, cursor, *place)


def _place(
    db: Connection, matching: str, values: tuple[object, ...], query: ListRuns
) -> tuple[int, str | None]:
    """How many runs come before a page, and the cursor of the page before it."""
    if not query.cursor:
        return 0, None
    matching += " AND (started, run) >= (?, ?)"
    values += read_cursor(query.cursor, tuple[str, _RunKey])
    (newer,) = db.execute(f"SELECT count(*) {matching}", values).fetchone()
    select = f"SELECT started, run {matching} ORDER BY started, run LIMIT 1 OFFSET ?"
    key = db.execute(select, (*values, query.limit)).fetchone()
    return newer, key and write_cursor(key)


def count_by_state(db: Connection) -> dict[str, int]:
    """Over every namespace."""
    counts = dict.fromkeys(get_args(RunState), 0)
    for state, count in db.execute("SELECT state, count(*) FROM facets GROUP BY namespace, state"):
        counts[state] += count
    return counts


def get_lineage(db: Connection, namespace: str, query: GetLineage) -> Lineage:
    root = tables.ancestors(db, namespace, spans.current_id(db, namespace, query.run))[-1]
    rows = db.execute(
        "WITH RECURSIVE tree(id) AS (SELECT :root UNION ALL SELECT runs.id FROM tree"
        " CROSS JOIN runs ON runs.namespace = :namespace AND runs.parent = tree.id)"
        " SELECT node FROM tree CROSS JOIN runs ON runs.namespace = :namespace AND runs.id = tree.id"
        " CROSS JOIN facets ON run = key ORDER BY runs.started, key",
        {"namespace": namespace, "root": root},
    )
    children: defaultdict[str | None, list[Node]] = defaultdict(list)
    for (document,) in rows:
        node = _NODE.decode(document)
        children[node.parent].append(node)
    if not children:
        raise tables.no_such_run(namespace, query.run)
    nodes = list(_depth_first(children[None] or [Node(id=root, depth=1, placeholder=True)], children))
    flags = {run.id: run.flags for run in filters.with_flags_of_trees(db, namespace, filter(None, children))}
    nodes = [replace(node, flags=flags[node.id]) if node.id in flags else node for node in nodes]
    return Lineage(root, max(node.depth for node in nodes), nodes)


def _depth_first(roots: list[Node], children: dict[str | None, list[Node]]) -> Iterator[Node]:
    waiting = [(root, 1) for root in roots]
    while waiting:
        node, depth = waiting.pop()
        yield replace(node, depth=depth)
        waiting += ((child, depth + 1) for child in reversed(children.get(node.id, ())))


def _node(run: RunView) -> Node:
    return Node(depth=0, **{name: getattr(run, name) for name in _NODE_FIELDS})


def _index(db: Connection, namespace: str, key: int, before: RunView | None, run: RunView | None) -> None:
    """Bring tallies, ancestry, facets and texts from one view of a run to the next. None is no run."""
    tallies.outdate(db, key)
    filters.index_flags(db, namespace, key, before, run)
    spending.respend(db, namespace, before, run)
    ancestry.index(db, namespace, key, before, run)
    if run is None:
        db.execute("DELETE FROM facets WHERE run = ?", (key,))
        openings.forget(db, key)
        return
    node, failed = _node(run), failed_at(run)
    if before is None or (node, failed, _found_by(run)) != (
        _node(before),
        failed_at(before),
        _found_by(before),
    ):
        times = tables.start_key(run), failed and parse_time(failed).key
        row = (key, namespace, *times, encode(node), *facets_of(run))
        db.execute(f"REPLACE INTO facets VALUES ({', '.join('?' * len(row))})", row)
        openings.describe(db, key, run)


class LineageProjection(Projection):
    name = "lineage"
    layout = 24
    kinds = frozenset({"run", "otel", "hold", "erasure"})
    schema = f"""
        {tables.SCHEMA}
        {spans.SCHEMA}
        {tallies.SCHEMA}
        {spending.SCHEMA}
        {search.SCHEMA}
        {ancestry.SCHEMA}
        {span_labels.SCHEMA}
        {holds.SCHEMA}
        {changes.SCHEMA}
        {calls.SCHEMA}
        {faults.SCHEMA}
        {filters.SCHEMA}
        {approvals.SCHEMA}
        {annotations.SCHEMA}
        CREATE TABLE facets (
            run INTEGER PRIMARY KEY, namespace TEXT NOT NULL, started TEXT NOT NULL, failed TEXT,
            node BLOB NOT NULL, {", ".join(f"{facet} TEXT" for facet in FACETS)}
        );
        CREATE INDEX newest ON facets (namespace, started);
        CREATE INDEX by_state ON facets (namespace, state, started);
        CREATE INDEX by_reason ON facets (namespace, stop_reason, started) WHERE stop_reason IS NOT NULL;
        CREATE INDEX by_claim ON facets (namespace, claim, started) WHERE claim IS NOT NULL;
        CREATE INDEX by_status ON facets (namespace, trace_status, started) WHERE trace_status IS NOT NULL;
        CREATE INDEX by_error ON facets (namespace, error, failed, started) WHERE error IS NOT NULL;
        CREATE INDEX by_failure ON facets (namespace, failed, started) WHERE failed IS NOT NULL;
        CREATE INDEX by_parent ON facets (namespace, parent, started) WHERE parent IS NOT NULL;
    """

    def __init__(self, log: LogReader, attachments: large.Attachments | None = None) -> None:
        self._unindexed: list[tuple[ChainName, Sequence[Record[Any]]]] = []
        self._log, self._attachments = log, attachments
        self.answerers = {
            ListRuns: list_runs,
            GetRun: get_run,
            ListSteps: partial(list_steps, log),
            ListFaults: faults.list_faults,
            GetLineage: get_lineage,
            GetStats: stats.get_stats,
            ListRunDigests: list_run_digests,
            SelectRuns: select_runs,
            ListApprovals: approvals.list_approvals,
            ListAnnotations: list_annotations,
            ListHolds: holds.list_holds,
            GetCovers: holds.get_covers,
        }

    def witness(self, db: Connection, commits: Sequence[Commit]) -> None:
        self._unindexed = []  # whatever is left is of a transaction that failed

    def apply(self, db: Connection, chain: ChainName, position: int, records: Sequence[Record[Any]]) -> None:
        if chain.kind == "hold":
            holds.fold_hold(db, chain, records)
        elif chain.kind == "erasure":
            self._index_words(db)
            for record in records:
                if isinstance(record.event, AttachmentErased):
                    large.erase(db, chain.namespace, record.event.digests)
        else:
            self._fold(db, chain, position, records)
            annotations.fold(db, chain, records)
            large.note(db, chain, position, records)
            self._unindexed.append((chain, records))

    def _index_words(self, db: Connection) -> None:
        entries, self._unindexed = self._unindexed, []
        words.add(db, entries)

    def _fold(self, db: Connection, chain: ChainName, position: int, records: Sequence[Record[Any]]) -> None:
        if chain.kind == "otel":
            spans.add_spans(db, chain, position, records)
            span_labels.index(db, chain, records)
            if not all(erasure_of(each) or isinstance(each.event, RunAnnotated) for each in records):
                changes.note(db, chain.namespace, chain.subject, position)
            for change in spans.flag_joined_runs(db, chain.namespace, records):
                _index(db, chain.namespace, change.key, change.before, change.after)
                changes.note(db, chain.namespace, f"run/{change.id}", position)
            return
        before = tables.find_run(db, chain.namespace, chain.id)
        if (after := tables.fold_run(db, chain, before, position, records)) is None:
            return
        approvals.fold(db, chain, records)
        faults.fold_breaches(db, after.key, records)
        calls.fold_steps(db, chain.namespace, after, before.run.step_count if before else 0, records)
        if before is None or _listed(before.run) != _listed(after.run):
            _index(db, chain.namespace, after.key, before.run if before else None, after.run)
        elif _used(before.run) != _used(after.run):
            tallies.outdate(db, after.key)
            spending.respend(db, chain.namespace, before.run, after.run)
        if before is None or _alerting(before.run) != _alerting(after.run):
            changes.note(db, chain.namespace, chain.subject, position)

    def erase(self, db: Connection, chain: ChainName, erased: Erased) -> None:
        self._log.forget()
        if chain.kind not in ("run", "otel"):
            return
        self._index_words(db)
        words.erase(db, chain, erased.through or 0)
        annotations.erase(db, chain, erased)
        if chain.kind == "run" and (stored := tables.erase_stored_run(db, chain, erased)):
            openings.describe(db, stored.key, stored.run)
            approvals.erase(db, chain, erased)
        for change in spans.forget_content(db, chain, erased.through or 0) if chain.kind == "otel" else ():
            _index(db, chain.namespace, change.key, change.before, change.after)
            if change.after:
                openings.describe(db, change.key, change.after)

    async def settle(self, db: Connection) -> None:
        if self._attachments:
            await large.fetch(db, self._log, self._attachments)

    def purge(self, db: Connection) -> None:
        words.purge(db)
        openings.purge(db)

    def conclude(self, db: Connection) -> list[ChainName]:
        self._index_words(db)
        noticed: list[ChainName] = []
        for namespace, placed in spans.place_new_spans(db):
            for change in placed:
                _index(db, namespace, change.key, change.before, change.after)
            if len(noticed) + len(placed) <= MAX_NOTICED_SPAN_RUNS:
                noticed += (ChainName(namespace, "run", change.id) for change in placed)
        tallies.retally(db)
        openings.index_if_enough(db)
        return noticed
