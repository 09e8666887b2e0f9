"""The supervisor's projection: which runs hold a lease, and which owe a stop to an ancestor's cancel.

Its runs are outlines. Their `cancel` is also set by an ancestor's request that has yet to reach their chain.
A trace is watched as one run, which holds a lease while a span that others name as their parent has not come.
"""

from collections.abc import Sequence
from hashlib import blake2b
from sqlite3 import Connection
from typing import Any, NamedTuple

from msgspec.structs import replace

from attestream_contracts.api.producer_reads import shown_cancel
from attestream_contracts.api.queries import GetCancellation
from attestream_contracts.jsontext import encode
from attestream_contracts.log.data import Erased
from attestream_contracts.log.entry import Record
from attestream_contracts.log.erasure import covers
from attestream_contracts.log.sealing import without_content
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.runs.approvals import approvals_in
from attestream_contracts.runs.decide import passed_down
from attestream_contracts.runs.events import DEFAULT_LEASE_S, CancelRequest, RunStarted
from attestream_contracts.runs.fold import Run, evolve_outline
from attestream_contracts.runs.views import Cancellation
from attestream_contracts.spans.conventions.reading import as_read_now
from attestream_contracts.spans.decide import check_writable, span_run_id
from attestream_contracts.spans.events import OtelLost, OtelSpan
from attestream_projections.paging import first
from attestream_projections.projection import Projection
from attestream_projections.runs.tables import decode_run, no_such_run


class Watched(NamedTuple):
    chain: ChainName
    run: Run
    turn: int
    """Rises with every change to any run, so that a reader can ask for what changed since it last looked."""


def lease_of(run: Run) -> float | None:
    """In seconds. None while it is waiting, lost or stopped, and for an import, which nobody keeps alive."""
    return run.terms.lease_s or DEFAULT_LEASE_S if run.state in ("running", "cancelling") else None


def _is_owed_cancel(run: Run) -> bool:
    return run.cancel is not None and not (run.imported or run.stopped_at or run.asked)


def _select(db: Connection, condition: str, *values: object) -> list[Watched]:
    rows = db.execute(f"SELECT namespace, id, run, turn FROM watches WHERE {condition}", values)
    return [Watched(ChainName(space, "run", name), decode_run(run), turn) for space, name, run, turn in rows]


def find(db: Connection, chain: ChainName) -> Run | None:
    found = _select(db, "namespace = ? AND id = ?", chain.namespace, chain.id)
    return found[0].run if found else None


def changed_since(db: Connection, turn: int | None) -> list[Watched]:
    """With no turn: the runs that hold a lease, and the one that changed last."""
    if turn is None:
        return _select(db, "leased") + _select(db, "turn = (SELECT max(turn) FROM watches)")
    return _select(db, "turn > ?", turn)


def owed_cancels(db: Connection, limit: int) -> list[Watched]:
    return _select(db, "owed_cancel LIMIT ?", limit)


def expired_approvals(db: Connection, now: str, limit: int) -> list[tuple[ChainName, str]]:
    """Each pending request whose time is up, as its run's chain and its id."""
    rows = db.execute("SELECT namespace, run, id FROM expiries WHERE at <= ? LIMIT ?", (now, limit))
    return [(ChainName(namespace, "run", run), approval_id) for namespace, run, approval_id in rows]


def _watch_expiries(
    db: Connection,
    chain: ChainName,
    records: Sequence[Record[Any]],
    before: Sequence[str],
    after: Sequence[str],
) -> None:
    """From the ids that were pending before these entries, to those that are pending after them."""
    key, asked = (chain.namespace, chain.id), approvals_in(records)
    new = ((*key, each.approval_id, each.expires_at) for each in asked if each.state == "pending")
    db.executemany("REPLACE INTO expiries VALUES (?, ?, ?, ?)", new)
    ended = ((*key, each) for each in {*before} - {*after})
    db.executemany("DELETE FROM expiries WHERE (namespace, run, id) = (?, ?, ?)", ended)


def get_cancellation(db: Connection, namespace: str, query: GetCancellation) -> Cancellation:
    check_writable(query.run)
    run = find(db, ChainName(namespace, "run", query.run))
    if run is None:
        raise no_such_run(namespace, query.run)
    request = shown_cancel(query.producer, run, run.asked or run.cancel)
    return Cancellation(run.cancel is not None, request, run.stopped_at is not None)


def _save(db: Connection, namespace: str, run: Run) -> None:
    db.execute(
        "INSERT INTO watches VALUES (?, ?, ?, ?, ?, (SELECT ifnull(max(turn), 0) + 1 FROM watches), ?)"
        " ON CONFLICT DO UPDATE SET (leased, owed_cancel, turn, run)"
        " = (excluded.leased, excluded.owed_cancel, excluded.turn, excluded.run)",
        (namespace, run.id, run.spawned_by, lease_of(run) is not None, _is_owed_cancel(run), encode(run)),
    )


def _watch_trace(db: Connection, chain: ChainName, records: Sequence[Record[Any]]) -> None:
    run_id, time = span_run_id(chain.id, None), records[0].entry.time
    run = find(db, ChainName(chain.namespace, "run", run_id))
    run = run or Run(id=run_id, chain=chain.subject, state="open", started_at=time, updated_at=time)
    trace = blake2b(f"{chain.namespace}/{chain.id}".encode(), digest_size=12).digest()
    came, named = [], []
    for record in records:
        run.last_seq = record.entry.seq
        if isinstance(record.event, OtelLost):
            run.state = "lost"
        elif isinstance(record.event, OtelSpan):
            span, run.alive_seq, run.state = as_read_now(record, record.event), run.last_seq, "running"
            run.terms = RunStarted(lease_s=span.lease_s or run.terms.lease_s)
            came.append((trace, bytes.fromhex(span.span_id)))
            if span.parent_span_id and not span.remote_parent:
                named.append((trace, bytes.fromhex(span.parent_span_id)))
    db.executemany("REPLACE INTO span_ids VALUES (?, ?, 0)", came)
    db.executemany("INSERT OR IGNORE INTO span_ids VALUES (?, ?, 1)", set(named))
    if not first(db, "SELECT 1 FROM span_ids INDEXED BY awaited_spans WHERE trace = ? AND awaited", trace):
        run.state = "stopped"
    _save(db, chain.namespace, run)


def _cancel_below(run: Run | None) -> CancelRequest | None:
    return passed_down(run.asked or run.cancel, run.id) if run and run.cancel else None


def _erase_below(db: Connection, chain: ChainName) -> None:
    """Take the reason of a run's request out of the runs that it was passed down to."""
    parents = [chain.id]
    while parents:
        for _, child, _ in _select(db, "namespace = ? AND spawned_by = ?", chain.namespace, parents.pop()):
            if child.cancel and child.cancel.origin == chain.id != child.id:
                _save(db, chain.namespace, replace(child, cancel=without_content(child.cancel)))
                parents.append(child.id)


def _reach_descendants(db: Connection, chain: ChainName, request: CancelRequest) -> None:
    """Through runs that have stopped as well: a child may end while its own children go on."""
    parents = [chain.id]
    while parents:
        for _, child, _ in _select(db, "namespace = ? AND spawned_by = ?", chain.namespace, parents.pop()):
            if child.cancel is None:
                _save(db, chain.namespace, replace(child, cancel=request))
                parents.append(child.id)


class SupervisionProjection(Projection):
    name = "supervisor"
    layout = 5
    kinds = frozenset({"run", "otel"})
    schema = """
        CREATE TABLE watches (
            namespace TEXT NOT NULL, id TEXT NOT NULL, spawned_by TEXT,
            leased INTEGER NOT NULL, owed_cancel INTEGER NOT NULL, turn INTEGER NOT NULL, run BLOB NOT NULL,
            UNIQUE (namespace, id)
        );
        CREATE INDEX spawned ON watches (namespace, spawned_by) WHERE spawned_by IS NOT NULL;
        CREATE INDEX leases ON watches (leased) WHERE leased;
        CREATE INDEX owed ON watches (owed_cancel) WHERE owed_cancel;
        CREATE INDEX turns ON watches (turn);
        CREATE TABLE expiries (
            namespace TEXT, run TEXT, id TEXT, at TEXT NOT NULL, PRIMARY KEY (namespace, run, id)
        ) WITHOUT ROWID;
        CREATE INDEX soonest ON expiries (at);
        CREATE TABLE span_ids (
            trace BLOB, id BLOB, awaited INTEGER NOT NULL, PRIMARY KEY (trace, id)
        ) WITHOUT ROWID;
        CREATE INDEX awaited_spans ON span_ids (trace) WHERE awaited;
    """
    answerers = {GetCancellation: get_cancellation}

    def apply(self, db: Connection, chain: ChainName, position: int, records: Sequence[Record[Any]]) -> None:
        if chain.kind == "otel":
            _watch_trace(db, chain, records)
            return
        before = find(db, chain)
        was_cancelled = before is not None and before.cancel is not None
        was_pending = before.pending if before else ()
        if (run := evolve_outline(before, records)) is None:
            return
        if run.pending != was_pending:
            _watch_expiries(db, chain, records, was_pending, run.pending)
        if before is None and run.cancel is None and run.spawned_by is not None:
            run.cancel = _cancel_below(find(db, chain._replace(id=run.spawned_by)))
        _save(db, chain.namespace, run)
        if not was_cancelled and (request := _cancel_below(run)):
            _reach_descendants(db, chain, request)

    def erase(self, db: Connection, chain: ChainName, erased: Erased) -> None:
        run = find(db, chain) if chain.kind == "run" else None
        if run and run.asked and covers(erased, run.asked.seq):
            _erase_below(db, chain)
