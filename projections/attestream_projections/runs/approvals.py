"""Requests for approval. They are in the lineage store, which knows who started each run."""

from collections.abc import Sequence
from functools import partial
from sqlite3 import Connection
from typing import Any

import msgspec

from attestream_contracts.api.producer_reads import may_read
from attestream_contracts.api.queries import ListApprovals
from attestream_contracts.errors import Code, Refused
from attestream_contracts.jsontext import encode
from attestream_contracts.log.data import Erased
from attestream_contracts.log.entry import Record
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.runs.approvals import Approval, Approvals, erased_approval, evolve_approvals
from attestream_projections.paging import Rows, Serial
from attestream_projections.runs import spans, tables

SCHEMA = """
CREATE TABLE approvals (
    key INTEGER PRIMARY KEY,  -- in the stream order of the requests
    namespace TEXT NOT NULL, run TEXT NOT NULL, id TEXT NOT NULL, requested_by TEXT NOT NULL,
    state TEXT NOT NULL, view BLOB NOT NULL,
    UNIQUE (namespace, run, id)
);
CREATE INDEX approvals_by_state ON approvals (namespace, state);
"""

_decode = msgspec.json.Decoder(Approval).decode


def fold(db: Connection, chain: ChainName, records: Sequence[Record[Any]]) -> None:
    find = partial(_find, db, chain)
    for record in records:
        for approval in evolve_approvals(find, record):
            key = chain.namespace, chain.id, approval.approval_id
            db.execute(
                "INSERT INTO approvals VALUES (NULL, ?, ?, ?, ?, ?, ?)"
                " ON CONFLICT DO UPDATE SET (state, view) = (excluded.state, excluded.view)",
                (*key, approval.requested_by, approval.state, encode(approval)),
            )


def _find(db: Connection, chain: ChainName, approval_id: str) -> Approval | None:
    view = Rows(db, "approvals", namespace=chain.namespace, run=chain.id, id=approval_id).first("view")
    return _decode(view) if view else None


def pending_of(db: Connection, namespace: str, run_id: str) -> list[Approval]:
    rows = Rows(db, "approvals", namespace=namespace, run=run_id).select("view", "AND +state = 'pending'")
    return [_decode(view) for (view,) in rows]


def erase(db: Connection, chain: ChainName, erased: Erased) -> None:
    rows = Rows(db, "approvals", namespace=chain.namespace, run=chain.id)
    rows.rewrite(Approval, partial(erased_approval, erased))


def list_approvals(db: Connection, namespace: str, query: ListApprovals) -> Approvals:
    """A producer names a run, and of one that another started it is shown only its own requests."""
    if query.run is None and query.producer:
        raise Refused(Code.FORBIDDEN, "listing every run's approvals needs the role reader; name a run")
    rows = Rows(db, "approvals", namespace=namespace, run=query.run, id=query.approval_id)
    if query.run is not None:
        run = tables.require_run(db, namespace, spans.current_id(db, namespace, query.run)).run
        rows = rows if may_read(query.producer, run.started_by) else rows.where(requested_by=query.producer)
    rows = rows if query.decided else rows.where(state="pending")
    return Approvals(*rows.page(query, Approval, key=Serial), for_producer=query.producer is not None)
