"""The chains whose runs have changed, in the log's order, for a reader that follows them with a cursor."""

from functools import partial
from sqlite3 import Connection

from attestream_contracts.runs.fold import Run
from attestream_contracts.webhooks.alerts import Alert, alerts_of
from attestream_contracts.webhooks.hooks import Webhook
from attestream_projections.paging import first
from attestream_projections.runs import ancestry, approvals, spending, tables

SCHEMA = """
CREATE TABLE changes (
    namespace TEXT, chain TEXT, position INTEGER NOT NULL, PRIMARY KEY (namespace, chain)
) WITHOUT ROWID;
CREATE INDEX changes_in_order ON changes (namespace, position);
"""
MAX_CHAINS = 100
"""In one page, but for those of its last commit."""

_AFTER = "FROM changes WHERE namespace = ? AND position > ?"


def note(db: Connection, namespace: str, chain: str, position: int) -> None:
    db.execute("REPLACE INTO changes VALUES (?, ?, ?)", (namespace, chain, position))


def alerts_after(db: Connection, namespace: str, after: int, hook: Webhook) -> tuple[list[Alert], int]:
    """Those of the next runs that changed, and the position that this reaches."""
    changed, above, until = changed_after(db, namespace, after)
    return list(alerts_of(changed, above, partial(approvals.pending_of, db, namespace), hook)), until


def changed_after(db: Connection, namespace: str, after: int) -> tuple[list[Run], list[Run], int]:
    """The next runs that changed, the others that spawned them, and the position that this reaches."""
    page = f"SELECT position {_AFTER} ORDER BY position LIMIT {MAX_CHAINS}"
    if (until := first(db, f"SELECT max(position) FROM ({page})", namespace, after)) is None:
        return [], [], after
    rows = db.execute(f"SELECT chain {_AFTER} AND position <= ? ORDER BY position", (namespace, after, until))
    ids = [run_id for (chain,) in rows.fetchall() for run_id in _runs_of(db, namespace, chain)]
    found: dict[str, Run] = {}
    for run_id in ids:
        _add_with_spawners(db, namespace, run_id, found)
    runs, labels = list(found.values()), ancestry.labels_in(db, namespace)
    spending.add_tree_usage(db, namespace, runs)
    for run in runs:
        run.labels = ancestry.with_inherited(labels, run).labels
    changed = [found.pop(run_id) for run_id in ids if run_id in found]
    return changed, list(found.values()), until


def _runs_of(db: Connection, namespace: str, chain: str) -> list[str]:
    kind, _, name = chain.partition("/")
    return ancestry.runs_of_trace(db, namespace, name) if kind == "otel" else [name]


def _add_with_spawners(db: Connection, namespace: str, run_id: str | None, found: dict[str, Run]) -> None:
    """What a run spends counts for those above it."""
    while run_id and run_id not in found and (stored := tables.find_run(db, namespace, run_id)):
        found[run_id] = run = stored.run
        run_id = run.parent if run.relation == "spawned" else None
