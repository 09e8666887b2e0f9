"""What a run and all below it have used. It is summed as it is read, and stored for no run above."""

from collections import defaultdict
from collections.abc import Sequence
from sqlite3 import Connection

import msgspec

from attestream_contracts.jsontext import decode_typed, encode
from attestream_contracts.runs.bounds import with_overspending
from attestream_contracts.runs.cost import Spent, spent_below, spent_in
from attestream_contracts.runs.events import Budget
from attestream_contracts.runs.views import RunView

SCHEMA = """
CREATE TABLE spending (  -- of each run that has a parent, so that a sum reads no run's view
    namespace TEXT, parent TEXT, id TEXT, spent BLOB NOT NULL, spawned INTEGER NOT NULL,
    PRIMARY KEY (namespace, parent, id)
) WITHOUT ROWID;
"""
_BELOW = """
WITH RECURSIVE below(id) AS (
    SELECT value FROM json_each(:runs)
    UNION SELECT spending.id FROM below CROSS JOIN spending ON namespace = :namespace AND parent = below.id
)
SELECT parent, spending.id, spent, spawned FROM below
CROSS JOIN spending ON namespace = :namespace AND parent = below.id
"""
_SPAWNERS = """
WITH RECURSIVE above(key, spawned) AS (
    SELECT value, 0 FROM json_each(?)
    UNION SELECT parents.key, spending.spawned FROM above CROSS JOIN runs ON runs.key = above.key
    CROSS JOIN spending
    ON (spending.namespace, spending.parent, spending.id) = (runs.namespace, runs.parent, runs.id)
    CROSS JOIN runs AS parents ON (parents.namespace, parents.id) = (runs.namespace, runs.parent)
)
SELECT key FROM above WHERE spawned
"""
_decode_spent = msgspec.json.Decoder(Spent).decode


def respend(db: Connection, namespace: str, before: RunView | None, run: RunView | None) -> None:
    """Go from one view of a run to the next. None is no run."""
    if before and before.parent is not None and (run is None or run.parent != before.parent):
        key = namespace, before.parent, before.id
        db.execute("DELETE FROM spending WHERE (namespace, parent, id) = (?, ?, ?)", key)
    if run and run.parent is not None:
        row = namespace, run.parent, run.id, encode(spent_in(run.usage)), run.relation == "spawned"
        db.execute("REPLACE INTO spending VALUES (?, ?, ?, ?, ?)", row)


def limits_its_tree(run: RunView) -> bool:
    budget = decode_typed(bytes(run.contract.get("budget", b"{}")), Budget)
    return budget.max_tokens is not None or budget.max_cost_usd is not None


def has_spawned(db: Connection, namespace: str, run_id: str) -> bool:
    select = "SELECT 1 FROM spending WHERE (namespace, parent) = (?, ?) AND spawned"
    return db.execute(select, (namespace, run_id)).fetchone() is not None


def spawners_above(db: Connection, keys: Sequence[int]) -> list[int]:
    """The keys of the runs whose budgets count what these runs use."""
    return [key for (key,) in db.execute(_SPAWNERS, (encode(keys).decode(),))]


def add_tree_usage(db: Connection, namespace: str, runs: Sequence[RunView]) -> None:
    """Each run below is read once, however many of these it lies under."""
    children = defaultdict[str, list[tuple[str, Spent]]](list)
    asked = {"namespace": namespace, "runs": encode([run.id for run in runs]).decode()}
    continuations = set()  # they count in `tree_usage`, and have budgets of their own
    for parent, child, spent, spawned in db.execute(_BELOW, asked):
        if not spawned:
            continuations.add(child)
        children[parent].append((child, _decode_spent(spent)))
    below = spent_below([run.id for run in runs], children)
    for run in runs:
        run.tree_usage = spent_in(run.usage).plus(below[run.id]).totals() if run.id in below else run.usage
        if run.id in below:
            trees = (
                own.plus(below.get(child, Spent()))
                for child, own in children[run.id]
                if child not in continuations
            )
            run.flags = with_overspending(run, trees)
