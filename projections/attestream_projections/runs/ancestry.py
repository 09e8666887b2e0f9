"""Which run is below which, and the labels that pass down.

Only what a run said of itself is stored, and inheritance is worked out when it is read. So a run costs the
same few rows whenever it arrives, and a parent that comes after 10,000 descendants rewrites none of them.
"""

from collections.abc import Iterator
from functools import partial
from sqlite3 import Connection

import msgspec
from msgspec.structs import replace

from attestream_contracts.api.producer_reads import may_read
from attestream_contracts.jsontext import encode
from attestream_contracts.log.data import Flag
from attestream_contracts.runs.fold import Run
from attestream_contracts.runs.labels import Labels, Link, filters_for
from attestream_contracts.runs.views import RunView
from attestream_contracts.spans.decide import span_run_id, trace_of_run
from attestream_projections.paging import Rows
from attestream_projections.runs import tables

SCHEMA = """
CREATE TABLE links (
    run INTEGER PRIMARY KEY, namespace TEXT NOT NULL, id TEXT NOT NULL, started_by TEXT,
    parent TEXT,  -- as the run named it, even where that closes a cycle
    above TEXT,  -- the parent, or an ancestor if those between can add no label to this run's
    relation TEXT, labels BLOB NOT NULL, rerun_of TEXT,
    UNIQUE (namespace, id)
);
CREATE INDEX links_by_parent ON links (namespace, parent) WHERE parent IS NOT NULL;
CREATE INDEX links_by_original ON links (namespace, rerun_of) WHERE rerun_of IS NOT NULL;
CREATE TABLE tags (
    tag TEXT, run INTEGER,  -- a filter that finds the run
    key TEXT,  -- of the label that it asks for. An empty blob for a lineage label, which does not pass down
    PRIMARY KEY (tag, run, key)
) WITHOUT ROWID;
CREATE TABLE borrowed (
    namespace TEXT, digest TEXT, run TEXT,  -- a continuation that has inherited the attachment
    PRIMARY KEY (namespace, digest, run)
) WITHOUT ROWID;
"""

_HAVING = """
WITH RECURSIVE tagged(run, namespace, id, key) AS (
    SELECT run, namespace, id, key FROM tags CROSS JOIN links USING (run) WHERE namespace = ? AND tag = ?
    UNION ALL
    SELECT child.run, child.namespace, child.id, tagged.key FROM tagged
    CROSS JOIN links AS child ON child.namespace = tagged.namespace AND child.parent = tagged.id
    WHERE tagged.key != x''
    AND NOT EXISTS (SELECT 1 FROM tags WHERE (tag, tags.run, tags.key) = (tagged.key, child.run, tagged.key))
) SELECT run FROM tagged
"""
"""It ends in a cycle too, where it comes back to a run that has the key of its own."""

_VALUES = """
WITH RECURSIVE valued(run, namespace, id, key, value) AS (
    SELECT run, namespace, id, key, substr(tag, length(key) + 2) FROM tags CROSS JOIN links USING (run)
    WHERE namespace = ? AND key = ? AND tag >= ? AND tag < ?
    UNION ALL
    SELECT child.run, child.namespace, child.id, valued.key, value FROM valued
    CROSS JOIN links AS child ON child.namespace = valued.namespace AND child.parent = valued.id
    WHERE NOT EXISTS
    (SELECT 1 FROM tags WHERE (tag, tags.run, tags.key) = (valued.key, child.run, valued.key))
) SELECT run, value FROM valued
"""

_decode_labels = msgspec.json.Decoder(dict[str, str]).decode


def having(namespace: str, *labels: str) -> tuple[str, ...]:
    """A SELECT of the keys of the runs that have or inherit all the labels, and then its values."""
    select = " INTERSECT ".join([f"SELECT DISTINCT run FROM ({_HAVING})"] * len(labels))
    return select, *(value for label in labels for value in (namespace, label))


def values_of(namespace: str, key: str) -> tuple[str, ...]:
    """A SELECT of each run that has or inherits a label, with the label's value, and then its values."""
    return _VALUES, namespace, key, f"{key}=", f"{key}>"


def index(db: Connection, namespace: str, key: int, before: RunView | None, run: RunView | None) -> None:
    """Go from one view of a run to the next. None is no run."""
    if before and run and (before.parent, before.labels) == (run.parent, run.labels):
        return
    if before:
        db.executemany("DELETE FROM tags WHERE (tag, run, key) = (?, ?, ?)", _tags(key, before))
        db.execute("DELETE FROM links WHERE run = ?", (key,))
    if run:
        db.executemany("INSERT INTO tags VALUES (?, ?, ?)", _tags(key, run))
        _add_link(db, namespace, key, run)
        for digest in {item.digest for item in run.attachments.values() if item.inherited}:
            db.execute("INSERT OR IGNORE INTO borrowed VALUES (?, ?, ?)", (namespace, digest, run.id))


def _add_link(db: Connection, namespace: str, key: int, run: RunView) -> None:
    parent, started_by = run.parent, None
    if isinstance(run, Run):
        parent, started_by = run.terms.parent.run if run.terms.parent else None, run.started_by
    above = _above(db, namespace, parent, started_by, run.labels)
    row = (key, namespace, run.id, started_by, parent, above, run.relation, encode(run.labels), run.rerun_of)
    db.execute("INSERT INTO links VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)


def _tags(key: int, run: RunView) -> list[tuple[str, int, str | bytes]]:
    tags: list[tuple[str, int, str | bytes]] = [(run.label, key, b"")] if run.label else []
    return tags + [(tag, key, name) for name, value in run.labels.items() for tag in filters_for(name, value)]


def _above(
    db: Connection, namespace: str, parent: str | None, started_by: str | None, labels: dict[str, str]
) -> str | None:
    """With this leap, the last run of a line of 10,000 continuations is read as fast as the first.

    Later spans can change a run that is made from spans, so none of those is leapt over.
    """
    if parent is None or trace_of_run(parent) or not (found := _find(db, namespace, parent)):
        return parent
    link, parents_starter = found
    return link.parent if parents_starter == started_by and link.labels.keys() <= labels.keys() else parent


def _find(db: Connection, namespace: str, run_id: str) -> tuple[Link, str | None] | None:
    select = "SELECT above, labels, started_by FROM links WHERE namespace = ? AND id = ?"
    row = db.execute(select, (namespace, run_id)).fetchone()
    return (Link(row[0], _decode_labels(row[1])), row[2]) if row else None


def labels_in(db: Connection, namespace: str, producer: str | None = None) -> Labels:
    """For one answer. A producer is shown the labels only of runs that it started, even below others."""
    return Labels(partial(_link, db, namespace, producer))


def _link(db: Connection, namespace: str, producer: str | None, run_id: str) -> Link | None:
    found = _find(db, namespace, run_id)
    return found[0] if found and may_read(producer, found[1]) else None


def with_inherited(labels: Labels, run: RunView) -> RunView:
    """Its own labels come first."""
    if run.parent is None and Flag.PARENT_CYCLE not in run.flags:
        return run
    every = labels.of(run.id)
    return (
        run
        if len(every) == len(run.labels)
        else replace(run, labels=run.labels | dict(sorted(every.items())))
    )


def link_of(db: Connection, namespace: str, run_id: str) -> Link | None:
    """A hold on a run covers its reruns, as it does its children."""
    row = (
        Rows(db, "links", namespace=namespace, id=run_id)
        .select("ifnull(parent, rerun_of), labels")
        .fetchone()
    )
    return Link(row[0], _decode_labels(row[1])) if row else None


def reruns(db: Connection, namespace: str, run_id: str) -> list[str]:
    return sorted(rerun for (rerun,) in Rows(db, "links", namespace=namespace, rerun_of=run_id).select("id"))


def children(db: Connection, namespace: str, run_id: str, *, only_continuations: bool = False) -> list[str]:
    relation = "continues" if only_continuations else None
    rows = Rows(db, "links", namespace=namespace, parent=run_id, relation=relation)
    return sorted(child for (child,) in rows.select("id"))


def runs_of_trace(db: Connection, namespace: str, trace_id: str) -> list[str]:
    first = span_run_id(trace_id, None)
    rows = Rows(db, "links", namespace=namespace).select("id", "AND id BETWEEN ? AND ?", first, f"{first}.")
    return [run for (run,) in rows if trace_of_run(run) == trace_id]


def borrowers(db: Connection, namespace: str, run_id: str) -> Iterator[str]:
    """The continuations that have no copy of an attachment of this run's, and show it as their own."""
    stored = tables.find_run(db, namespace, run_id)
    for item in stored.run.attachments.values() if stored else ():
        if not item.inherited:
            rows = Rows(db, "borrowed", namespace=namespace, digest=item.digest)
            yield from (run for (run,) in rows.select("run"))
