"""Every value that a trace's spans give a label.

A run has one value for a key, yet its spans may serve several customers, as in a batch job. An erasure, a
hold and an access request must find the others too.
"""

from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any

from attestream_contracts.jsontext import encode
from attestream_contracts.log.entry import Record
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.runs.labels import Labels, has_labels, readings
from attestream_contracts.spans.conventions.reading import as_read_now
from attestream_contracts.spans.events import OtelSpan
from attestream_projections.paging import Rows
from attestream_projections.runs import ancestry

SCHEMA = """
CREATE TABLE span_labels (
    namespace TEXT, key TEXT, value TEXT, trace TEXT, PRIMARY KEY (namespace, key, value, trace)
) WITHOUT ROWID;
"""


def index(db: Connection, chain: ChainName, records: Sequence[Record[Any]]) -> None:
    spans = [as_read_now(record, record.event) for record in records if isinstance(record.event, OtelSpan)]
    labels = {label for span in spans if span.labels for label in span.labels.items()}
    labels.update(("conversation", span.conversation) for span in spans if span.conversation)
    rows = ((chain.namespace, *label, chain.id) for label in labels)
    db.executemany("INSERT OR IGNORE INTO span_labels VALUES (?, ?, ?, ?)", rows)


def traces_having(db: Connection, namespace: str, filters: Sequence[str]) -> list[str]:
    labels, given = ancestry.labels_in(db, namespace), (_giving(db, namespace, text) for text in filters)
    traces = {trace for found in given for rows in found for (trace,) in rows.select("trace")}
    return sorted(trace for trace in traces if trace_has(db, namespace, trace, filters, labels))


def trace_has(db: Connection, namespace: str, trace: str, filters: Sequence[str], labels: Labels) -> bool:
    """Whether spans of the trace match some of the filters, and one of its runs matches the rest."""
    rest = [
        text
        for text in filters
        if not any(it.where(trace=trace).count() for it in _giving(db, namespace, text))
    ]
    if not rest or len(rest) == len(filters):
        return not rest
    return any(has_labels(labels.of(run), rest) for run in ancestry.runs_of_trace(db, namespace, trace))


def traces_contradicting(db: Connection, namespace: str, filters: Sequence[str], among: set[str]) -> set[str]:
    """Those in which a span has another value than one of the filters asks for."""
    select = (
        "SELECT trace FROM span_labels WHERE namespace = ? AND key = ? AND value != ?"
        " AND +trace IN (SELECT value FROM json_each(?))"
    )
    asked, traces = [label for text in filters for label in readings(text) if among], encode(among).decode()
    return {trace for label in asked for (trace,) in db.execute(select, (namespace, *label, traces))}


def _giving(db: Connection, namespace: str, text: str) -> list[Rows]:
    return [
        Rows(db, "span_labels", namespace=namespace, key=key, value=value) for key, value in readings(text)
    ]
