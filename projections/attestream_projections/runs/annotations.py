"""Annotations, and the labels that they add. Those lie apart from the ones that holds and erasures go by."""

from collections.abc import Callable, Sequence
from functools import partial
from sqlite3 import Connection
from typing import Any

import msgspec
from msgspec import UNSET

from attestream_contracts.annotations import (
    MAX_SHOWN_ADDED_LABELS,
    MAX_SHOWN_ANNOTATIONS,
    annotations_in,
    erased_annotation,
)
from attestream_contracts.api.queries import ListAnnotations
from attestream_contracts.jsontext import encode
from attestream_contracts.log.data import Erased
from attestream_contracts.log.entry import Record
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.runs.labels import readings
from attestream_contracts.runs.views import Annotation, Annotations, RunView
from attestream_projections.paging import Rows, Serial
from attestream_projections.runs import ancestry

SCHEMA = """
CREATE TABLE annotated (
    key INTEGER PRIMARY KEY, namespace TEXT NOT NULL, chain TEXT NOT NULL, named TEXT NOT NULL,
    run TEXT NOT NULL,  -- the run that the named id leads to, which later spans can change
    UNIQUE (namespace, chain, named)
);
CREATE INDEX annotated_runs ON annotated (namespace, run);
CREATE TABLE annotations (
    target INTEGER NOT NULL, seq INTEGER NOT NULL, view BLOB NOT NULL, UNIQUE (target, seq)
);
CREATE TABLE added_labels (
    target INTEGER, name TEXT, value TEXT NOT NULL, seq INTEGER NOT NULL, PRIMARY KEY (target, name)
) WITHOUT ROWID;
CREATE INDEX added_labels_by_name ON added_labels (name);
"""

_ADDED = """
SELECT links.run, value, max(seq) FROM added_labels
CROSS JOIN annotated ON annotated.key = target
CROSS JOIN links ON (links.namespace, links.id) = (annotated.namespace, annotated.run)
WHERE name = ? AND annotated.namespace = ? AND links.run NOT IN ({}) GROUP BY links.run
"""
"""Each run's newest value, unless it has or inherits the label."""

_decode = msgspec.json.Decoder(Annotation).decode


def fold(db: Connection, chain: ChainName, records: Sequence[Record[Any]]) -> None:
    for named, annotation in annotations_in(records):
        (target,) = db.execute(
            "INSERT INTO annotated VALUES (NULL, ?, ?, ?, ?)"
            " ON CONFLICT DO UPDATE SET run = run RETURNING key",
            (chain.namespace, chain.subject, named, named),
        ).fetchone()
        db.execute("INSERT INTO annotations VALUES (?, ?, ?)", (target, annotation.seq, encode(annotation)))
        labels = ((target, *label, annotation.seq) for label in annotation.labels.items())
        db.executemany("REPLACE INTO added_labels VALUES (?, ?, ?, ?)", labels)


def follow_trace(
    db: Connection, namespace: str, trace_id: str, leads_to: Callable[[str], str | None]
) -> None:
    rows = Rows(db, "annotated", namespace=namespace, chain=f"otel/{trace_id}")
    for key, named, run in rows.select("key, named, run").fetchall():
        if (current := leads_to(named) or named) != run:
            rows.where(key=key).update(run=current)


def erase(db: Connection, chain: ChainName, erased: Erased) -> None:
    targets = Rows(db, "annotated", namespace=chain.namespace, chain=chain.subject)
    for (target,) in targets.select("key").fetchall():
        Rows(db, "annotations", target=target).rewrite(Annotation, partial(erased_annotation, erased))


def _of_run(db: Connection, table: str, namespace: str, run_id: str) -> Rows:
    joined = "annotated.key = target"
    return Rows(db, f"annotated CROSS JOIN {table}", joined, namespace=namespace, run=run_id)


def page(db: Connection, namespace: str, run_id: str, query: ListAnnotations) -> Annotations:
    return Annotations(*_of_run(db, "annotations", namespace, run_id).page(query, Annotation, seq=Serial))


def add_newest(db: Connection, namespace: str, run: RunView) -> None:
    newest = "ORDER BY seq DESC LIMIT ?", MAX_SHOWN_ANNOTATIONS
    rows = _of_run(db, "annotations", namespace, run.id).select("view", *newest).fetchall()
    run.annotations = tuple(_decode(view) for (view,) in reversed(rows)) or UNSET


def with_added_labels(db: Connection, namespace: str, run: RunView) -> RunView:
    """`run` has its inherited labels."""
    newest = "GROUP BY name ORDER BY name LIMIT ?", MAX_SHOWN_ADDED_LABELS
    rows = _of_run(db, "added_labels", namespace, run.id).select("name, value, max(seq)", *newest)
    run.added_labels = {name: value for name, value, _ in rows if name not in run.labels} or UNSET
    return run


def _added(db: Connection, namespace: str, key: str) -> tuple[str, ...]:
    """A SELECT of the runs that were given a label, and then its values. Empty if none was."""
    if not Rows(db, "added_labels", name=key).first("1"):
        return ()
    stated, *values = ancestry.having(namespace, key)
    return _ADDED.format(stated), key, namespace, *values


def having(db: Connection, namespace: str, *labels: str) -> tuple[str, ...]:
    """Like `ancestry.having`, with the added labels."""
    selects, values = [], list[str]()
    for label in labels:
        select, *more = ancestry.having(namespace, label)
        values += more
        for key, value in ((label, None), *readings(label)):
            if added := _added(db, namespace, key):
                select += f" UNION SELECT run FROM ({added[0]}){'' if value is None else ' WHERE value = ?'}"
                values += added[1:] if value is None else (*added[1:], value)
        selects.append(f"SELECT run FROM ({select})")
    return " INTERSECT ".join(selects), *values


def values_of(db: Connection, namespace: str, key: str) -> tuple[str, ...]:
    """Like `ancestry.values_of`, with the added labels."""
    stated = ancestry.values_of(namespace, key)
    if not (added := _added(db, namespace, key)):
        return stated
    return f"{stated[0]} UNION ALL SELECT run, value FROM ({added[0]})", *stated[1:], *added[1:]
