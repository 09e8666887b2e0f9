"""An index of each trace's spans, and its runs in the table of runs, where lists find them like any other.

A span's row has its outline, its placement in the tree and its place in the log. New spans are placed once
for a transaction, so a run's row is written once however many commits have changed it.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from sqlite3 import Connection
from typing import Any, NamedTuple

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from attestream_contracts.api.queries import ListSteps
from attestream_contracts.jsontext import encode
from attestream_contracts.log.data import Flag
from attestream_contracts.log.entry import Record
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.runs.views import RunView, StepPage, StepView
from attestream_contracts.spans.conventions.reading import as_read_now
from attestream_contracts.spans.decide import (
    BREACHES_OF_SPANS,
    check_span,
    check_trace,
    owner_of_run,
    span_run_id,
    trace_of_run,
)
from attestream_contracts.spans.events import Ending, OtelLog, OtelLost, OtelSpan
from attestream_contracts.spans.fold import Counts, Earlier, Mark, Trace
from attestream_contracts.spans.outline import outline_of
from attestream_contracts.spans.placed import NO_AGENT, Placed
from attestream_contracts.spans.tree import Shape
from attestream_contracts.spans.views import content_of, run_view, step_view
from attestream_projections.paging import Serial, first, is_full, read_cursor, write_cursor
from attestream_projections.places import LogReader, Place, place_of
from attestream_projections.projection import erasure_in
from attestream_projections.runs import annotations, calls, span_contents, span_logs, tables

SCHEMA = f"""
CREATE TABLE traces (
    key INTEGER PRIMARY KEY,  -- in stream order
    namespace TEXT NOT NULL, id TEXT NOT NULL, shape BLOB NOT NULL,
    lost INTEGER NOT NULL DEFAULT 0, outdated INTEGER NOT NULL DEFAULT 0,
    UNIQUE (namespace, id)
);
CREATE INDEX outdated_traces ON traces (key) WHERE outdated;
CREATE TABLE spans (
    key INTEGER PRIMARY KEY,  -- in stream order
    trace INTEGER NOT NULL, id TEXT NOT NULL, placed BLOB NOT NULL,
    position INTEGER NOT NULL, seq INTEGER NOT NULL, hash BLOB NOT NULL,
    -- The rest repeats parts of `placed` for the indexes, and is null until the span has been placed.
    owner TEXT, parent TEXT, orphan INTEGER, place TEXT, series TEXT,
    UNIQUE (trace, id)
);
CREATE INDEX spans_by_parent ON spans (trace, parent);
CREATE INDEX spans_in_order ON spans (trace, owner, place);
CREATE INDEX spans_in_series ON spans (trace, series, place) WHERE series IS NOT NULL;
CREATE TABLE span_marks (
    trace INTEGER, owner TEXT, sort TEXT, place TEXT, PRIMARY KEY (trace, owner, sort, place)
) WITHOUT ROWID;
CREATE TABLE span_counts (
    trace INTEGER, owner TEXT, counts BLOB NOT NULL, PRIMARY KEY (trace, owner)
) WITHOUT ROWID;
{span_contents.SCHEMA}
{span_logs.SCHEMA}
"""

_TRACE_KEY = "SELECT key FROM traces WHERE namespace = ? AND id = ?"
_ADD_TRACE = (
    "INSERT INTO traces (key, namespace, id, shape)"
    " SELECT ifnull(max(key), 0) + 1, ?, ?, ? FROM traces RETURNING key"
)
_SPAN_ID_CHARS = 16

_decode_placed = msgspec.json.Decoder(Placed).decode
_decode_counts = msgspec.json.Decoder(Counts).decode


class Change(NamedTuple):
    id: str
    key: int
    before: RunView | None
    after: RunView | None
    """None for a provisional run that later spans have replaced."""


def add_spans(db: Connection, chain: ChainName, position: int, records: Sequence[Record[Any]]) -> None:
    trace, lost = first(db, _TRACE_KEY, chain.namespace, chain.id), None
    for record in records:
        if isinstance(span := record.event, OtelSpan):
            check_span(chain, span, record.entry.id, record.entry.source)
            trace = trace or first(db, _ADD_TRACE, chain.namespace, chain.id, encode(Shape()))
            _add_span(db, trace, position, record, as_read_now(record, span))
        elif isinstance(record.event, OtelLog):
            check_trace(chain, record.event)
            trace = trace or first(db, _ADD_TRACE, chain.namespace, chain.id, encode(Shape()))
            span_logs.add(db, trace, position, record, record.event)
        if isinstance(record.event, OtelSpan | OtelLost):
            lost = isinstance(record.event, OtelLost)
    if trace:
        db.execute("UPDATE traces SET (lost, outdated) = (ifnull(?, lost), 1) WHERE key = ?", (lost, trace))


def _add_span(db: Connection, trace: int, position: int, record: Record[Any], span: OtelSpan) -> None:
    place, outline = place_of(position, [record]), outline_of(record, span)
    added = db.execute(
        "INSERT OR IGNORE INTO spans (trace, id, placed, position, seq, hash) VALUES (?, ?, ?, ?, ?, ?)",
        (trace, span.span_id, encode(Placed(outline)), position, place.seq, place.hash),
    )
    if not added.rowcount:
        raise ValueError("the trace already has this span")
    span_contents.keep(db, trace, span.span_id, place.seq, content_of(record, span, outline))


def flag_joined_runs(db: Connection, namespace: str, records: Sequence[Record[Any]]) -> Iterator[Change]:
    """A call that a run forbids flags that run, though only a span shows it."""
    for record in records:
        if record.notes.flags and isinstance(span := record.event, OtelSpan) and span.run:
            breaches = [flag for flag in record.notes.flags if flag in BREACHES_OF_SPANS]
            stored = None if trace_of_run(span.run) else tables.find_run(db, namespace, span.run)
            if stored and (new := [flag for flag in breaches if flag not in stored.run.flags]):
                flagged = replace(stored.run, flags=(*stored.run.flags, *new))
                db.execute("UPDATE runs SET view = ? WHERE key = ?", (encode(flagged), stored.key))
                yield Change(span.run, stored.key, stored.run, flagged)


def place_new_spans(db: Connection) -> Iterator[tuple[str, list[Change]]]:
    """For each trace that has new entries: its namespace, and the runs that they add, change or replace."""
    for (key,) in sorted(db.execute("UPDATE traces SET outdated = 0 WHERE outdated RETURNING key")):
        stored = _StoredTrace(db, key)
        batch = [_decode_placed(row).span for row in stored.select("placed", "owner IS NULL")]
        trace = stored.trace(batch, span_logs.take_joinable(db, key))
        stored.save(trace)
        annotations.follow_trace(db, stored.namespace, stored.id, trace.leads_to)
        owners = trace.affected().union(stored.owners() if trace.touches_all else ())
        yield stored.namespace, stored.write_runs(trace, owners)


def forget_content(db: Connection, chain: ChainName, through: int) -> list[Change]:
    """Take the content of a trace's entries up to this `seq` out of its runs, and out of the store."""
    if (key := first(db, _TRACE_KEY, chain.namespace, chain.id)) is None:
        return []
    span_contents.forget(db, key, through)
    stored = _StoredTrace(db, key)
    return stored.write_runs(stored.trace(), set(stored.owners()))


def current_id(db: Connection, namespace: str, run_id: str) -> str:
    """The id of the run that this one leads to. Any span's leads somewhere, and so does its trace's."""
    if (trace_id := trace_of_run(run_id)) and (key := first(db, _TRACE_KEY, namespace, trace_id)):
        return _StoredTrace(db, key).trace().leads_to(run_id) or run_id
    return run_id


class _StoredTrace(Earlier):
    def __init__(self, db: Connection, key: int) -> None:
        self._db, self._key = db, key
        row = db.execute("SELECT namespace, id, shape, lost FROM traces WHERE key = ?", (key,)).fetchone()
        self.namespace, self.id, self._shape, self._lost = row

    def trace(self, batch: Sequence[Any] = (), endings: Mapping[str, Ending | None] | None = None) -> Trace:
        return Trace(self.id, self, batch, endings, lost=bool(self._lost))

    def select(self, column: str, condition: str, *values: object) -> list[Any]:
        select = f"SELECT {column} FROM spans WHERE trace = ? AND {condition}"
        return [value for (value,) in self._db.execute(select, (self._key, *values))]

    def shape(self) -> Shape:
        return msgspec.json.decode(self._shape, type=Shape)

    def span(self, span_id: str) -> Placed | None:
        found = self.select("placed", "id = ? AND +owner IS NOT NULL", span_id)
        return _decode_placed(found[0]) if found else None

    def children(self, span_id: str) -> list[str]:
        return self.select("id", "parent = ?", span_id)

    def orphans(self) -> list[str]:
        return self.select("id", "orphan")

    def neighbours(self, series: str, order: str) -> list[str]:
        before = self.select("id", "series = ? AND place < ? ORDER BY place DESC LIMIT 1", series, order)
        return before + self.select("id", "series = ? AND place > ? ORDER BY place LIMIT 1", series, order)

    def marks(self, owner: str, sort: str, last: bool) -> Iterator[Mark]:
        select = "SELECT place FROM span_marks WHERE (trace, owner, sort) = (?, ?, ?) ORDER BY place"
        rows = self._db.execute(f"{select} DESC" if last else select, (self._key, owner, sort))
        return (Mark(owner, sort, place, place[-_SPAN_ID_CHARS:]) for (place,) in rows)

    def counts(self, owner: str) -> Counts:
        select = "SELECT counts FROM span_counts WHERE (trace, owner) = (?, ?)"
        return _decode_counts(found) if (found := first(self._db, select, self._key, owner)) else Counts()

    def owners(self) -> list[str]:
        rows = self._db.execute("SELECT owner FROM span_counts WHERE trace = ?", (self._key,))
        return [owner for (owner,) in rows]

    def save(self, trace: Trace) -> None:
        db, key = self._db, self._key
        db.execute("UPDATE traces SET shape = ? WHERE key = ?", (encode(trace.tree.shape), key))
        db.executemany(
            "UPDATE spans SET (placed, owner, parent, orphan, place, series) = (?, ?, ?, ?, ?, ?)"
            " WHERE (trace, id) = (?, ?)",
            ((*_columns(placed), key, span_id) for span_id, placed in trace.tree.changed.items()),
        )
        key_of = cache(self._key_of)
        for span_id, placed in trace.tree.changed.items():
            calls.move_span(db, self.namespace, key_of, trace.tree.before(span_id), placed)
        unmark = "DELETE FROM span_marks WHERE (trace, owner, sort, place) = (?, ?, ?, ?)"
        db.executemany(unmark, ((key, *mark[:3]) for mark in trace.unmarked))
        db.executemany(
            "INSERT INTO span_marks VALUES (?, ?, ?, ?)", ((key, *mark[:3]) for mark in trace.marked)
        )
        counts = ((key, owner, encode(counts)) for owner, counts in trace.touched.items())
        db.executemany("REPLACE INTO span_counts VALUES (?, ?, ?)", counts)
        if (outside := trace.touched.get(NO_AGENT)) and not outside.spans:
            db.execute("DELETE FROM span_counts WHERE (trace, owner) = (?, '')", (key,))

    def write_runs(self, trace: Trace, owners: set[str]) -> list[Change]:
        changes = [change for owner in sorted(owners) if (change := self._write_run(trace, owner))]
        return [self._cut_cycle(change) for change in changes] if trace.tree.shape.joins_a_run else changes

    def _key_of(self, owner: str) -> int:
        """Keys are below every ordinary run's, and the same however commits were batched."""
        return -2 * int(self.select("key", "id = ?", owner)[0]) if owner else -2 * self._key - 1

    def _write_run(self, trace: Trace, owner: str) -> Change | None:
        run_id, run = span_run_id(self.id, owner), trace.run(owner)
        stored = tables.find_run(self._db, self.namespace, run_id)
        before = stored.run.view() if stored else None
        key = self._key_of(owner)
        calls.follow_turn(self._db, self.namespace, key, partial(trace.last_turn, owner))
        if run is None:
            if before is None:
                return None
            self._db.execute("DELETE FROM runs WHERE key = ?", (key,))
            return Change(run_id, key, before, None)
        view = run_view(trace, run, lambda placed: span_contents.find(self._db, self._key, placed.span.id))
        view.erased = erasure_in(self._db, self.namespace, view.chain) or UNSET
        if view == before and owner not in trace.touched:
            return None
        return self._put(Change(run_id, key, before, view), view)

    def _put(self, change: Change, view: RunView) -> Change:
        row = (change.key, self.namespace, view.id, view.parent, tables.start_key(view), encode(view))
        self._db.execute("REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?)", row)
        return change._replace(after=view)

    def _cut_cycle(self, change: Change) -> Change:
        """Spans can name a run that is itself below their trace, and no ledger sees that."""
        view = change.after
        if view and view.parent and view.id in tables.ancestors(self._db, self.namespace, view.parent):
            flags = (*view.flags, Flag.PARENT_CYCLE)
            return self._put(change, replace(view, parent=None, relation=None, flags=flags))
        return change


def _columns(placed: Placed) -> tuple[object, ...]:
    span = placed.span
    return encode(placed), placed.owner, span.parent, placed.orphan, span.order, span.series


def step_ids(db: Connection, namespace: str, trace_id: str, run_id: str) -> list[str]:
    """The ids of the spans that are a run's steps, in their order."""
    key, owner = first(db, _TRACE_KEY, namespace, trace_id), owner_of_run(run_id)
    run = _StoredTrace(db, key).trace().run(owner)
    select = "SELECT id FROM spans WHERE (trace, owner) = (?, ?) AND id IS NOT ? ORDER BY place"
    return [
        span_id
        for (span_id,) in db.execute(select, (key, owner, run and run.not_a_step and run.not_a_step.id))
    ]


async def list_steps(
    log: LogReader, db: Connection, namespace: str, trace_id: str, query: ListSteps
) -> StepPage:
    """The cursor carries the last step's number, since counting earlier steps costs more with each page."""
    number, after = read_cursor(query.cursor, tuple[Serial, str]) if query.cursor else (0, "")
    key, owner = first(db, _TRACE_KEY, namespace, trace_id), owner_of_run(query.run)
    trace = _StoredTrace(db, key).trace()
    run, last_turn = trace.run(owner), trace.last_turn(owner)
    if run is None:
        raise tables.no_such_run(namespace, query.run)
    rows = db.execute(
        "SELECT placed, position, seq, 1, hash FROM spans"
        " WHERE (trace, owner) = (?, ?) AND place > ? AND id IS NOT ? ORDER BY place LIMIT ?",
        (key, owner, after, run.not_a_step and run.not_a_step.id, query.limit + 1),
    ).fetchall()
    steps, size = list[StepView](), 0
    page = [_decode_placed(placed) for placed, *_ in rows[: query.limit]]
    places = [
        [Place(*row[1:]), *span_logs.places(db, key, step.span.id)]
        for step, row in zip(page, rows, strict=False)
    ]
    entries = log.read(db, (place for of_step in places for place in of_step))
    for step, of_step in zip(page, places, strict=True):
        (record, *logs), number = [(await anext(entries))[0] for _ in of_step], number + 1
        steps.append(step_view(number, step, last_turn, record, logs))
        if is_full(len(steps), size := size + len(encode(steps[-1])), query.limit) and len(steps) < len(rows):
            return StepPage(steps, run.step_count, write_cursor([number, step.span.order]))
    return StepPage(steps, run.step_count, None)
