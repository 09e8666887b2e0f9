"""Holds, and the chains that they cover. They are in the lineage store, which knows what is below a run."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from sqlite3 import Connection
from typing import Any

import msgspec

from attestream_contracts.api.queries import GetCovers, ListHolds
from attestream_contracts.holds.cover import Cover, Covers
from attestream_contracts.holds.fold import Hold, Holds, evolve_hold
from attestream_contracts.jsontext import encode
from attestream_contracts.log.entry import Record
from attestream_contracts.log.subjects import ChainName, chain_name
from attestream_contracts.spans.decide import trace_of_run
from attestream_projections.paging import Rows
from attestream_projections.runs import ancestry, span_labels

SCHEMA = """
CREATE TABLE holds (
    namespace TEXT, id TEXT, state TEXT NOT NULL, view BLOB NOT NULL, PRIMARY KEY (namespace, id)
) WITHOUT ROWID;
"""

_decode_hold = msgspec.json.Decoder(Hold).decode


def fold_hold(db: Connection, chain: ChainName, records: Sequence[Record[Any]]) -> None:
    if hold := reduce(evolve_hold, records, _find(db, chain)):
        _save(db, chain, hold)


def _find(db: Connection, chain: ChainName) -> Hold | None:
    view = Rows(db, "holds", namespace=chain.namespace, id=chain.id).first("view")
    return _decode_hold(view) if view else None


def _save(db: Connection, chain: ChainName, hold: Hold) -> None:
    db.execute("REPLACE INTO holds VALUES (?, ?, ?, ?)", (chain.namespace, hold.id, hold.state, encode(hold)))


def list_holds(db: Connection, namespace: str, query: ListHolds) -> Holds:
    holds = Rows(db, "holds", namespace=namespace, state=None if query.released else "active")
    return Holds(*holds.page(query, Hold, id=str))


def get_covers(db: Connection, namespace: str, query: GetCovers) -> Covers:
    rows = Rows(db, "holds", namespace=namespace, state="active").select("view")
    holds = {hold.id: hold for (view,) in rows if (hold := _decode_hold(view))}
    cover, covered = Cover(holds.values(), partial(ancestry.link_of, db, namespace)), {}
    named = [hold.run for hold in holds.values() if hold.run]
    labels = ancestry.labels_in(db, namespace)
    for subject in query.subjects if holds else ():
        chain = chain_name(namespace, subject)
        found = set[str]().union(*map(cover.of, _runs_with_content_on(db, chain, named)))
        if chain.kind == "otel":
            has = partial(span_labels.trace_has, db, namespace, chain.id, labels=labels)
            found.update(hold.id for hold in holds.values() if hold.labels and has(hold.labels))
        if chain.kind == "hold" and chain.id in holds:  # its reason is kept for as long as it is in force
            found.add(chain.id)
        if found:
            covered[subject] = sorted(found)
    return Covers(covered)


def _runs_with_content_on(db: Connection, chain: ChainName, named: list[str]) -> Iterator[str]:
    """A run that a hold has `named` counts whether or not the trace's spans still give it."""
    if chain.kind == "run":
        yield chain.id
        yield from ancestry.borrowers(db, chain.namespace, chain.id)
    elif chain.kind == "otel":
        yield from ancestry.runs_of_trace(db, chain.namespace, chain.id)
        yield from (run for run in named if trace_of_run(run) == chain.id)
