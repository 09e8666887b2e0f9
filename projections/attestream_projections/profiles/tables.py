"""The changes of profiles, and the runs that name one, by the entry of the profile that their start pinned.

A change sets one part of one name: an axis's field, or a policy's section. Its row holds only what its own
entry says. What rests on its neighbours is worked out when it is read, because a backfilled change can come
between any two.
"""

from collections.abc import Sequence
from copy import copy
from functools import partial
from sqlite3 import Connection
from typing import Any

from msgspec.structs import replace

from attestream_contracts.jsontext import encode
from attestream_contracts.log.data import Erased
from attestream_contracts.log.entry import Record
from attestream_contracts.log.sealing import BLANK, erased_view
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.namespaces.events import NamespaceConfigured
from attestream_contracts.profiles.events import AxisChanged, PolicyChanged, field_of, read_field
from attestream_contracts.profiles.views import AxisChange, PolicyChange
from attestream_contracts.runs.events import RunStarted
from attestream_contracts.runs.fold import Run, check_decided, evolve_outline, evolve_run
from attestream_contracts.runs.standing import standing_of
from attestream_contracts.runs.views import RunView
from attestream_contracts.times import parse_time
from attestream_projections.paging import Rows, first
from attestream_projections.runs.spending import limits_its_tree
from attestream_projections.runs.tables import decode_run

SCHEMA = """
CREATE TABLE changes (
    namespace TEXT NOT NULL, profile TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL,
    part TEXT NOT NULL, happened TEXT NOT NULL, seq INTEGER NOT NULL, time TEXT NOT NULL,
    held TEXT,  -- by the part, after the change
    view BLOB NOT NULL
);
CREATE INDEX histories ON changes (namespace, profile, kind, name, part, happened, seq);
CREATE TABLE runs (
    key INTEGER PRIMARY KEY, namespace TEXT NOT NULL, id TEXT NOT NULL, profile TEXT NOT NULL,
    pin INTEGER NOT NULL, started TEXT NOT NULL, limits_tree INTEGER NOT NULL, view BLOB NOT NULL,
    UNIQUE (namespace, id)
);
CREATE INDEX newest ON runs (namespace, profile, started, key, pin);
CREATE INDEX limiting ON runs (namespace, profile) WHERE limits_tree;
CREATE TABLE outcomes (
    namespace TEXT, profile TEXT, pin INTEGER, standing TEXT, claim TEXT, runs INTEGER NOT NULL,
    PRIMARY KEY (namespace, profile, pin, standing, claim)
) WITHOUT ROWID;
CREATE TABLE own_axes (namespace TEXT NOT NULL, name TEXT NOT NULL);
"""


def fold_changes(db: Connection, chain: ChainName, records: Sequence[Record]) -> None:
    for record in records:
        entry, event = record.entry, record.event
        if not isinstance(event, AxisChanged | PolicyChanged):
            continue
        account: dict[str, Any] = {
            "reason": event.reason.strip(),
            "recorder": event.recorder,
            "evidence_refs": event.evidence_refs or [],
            "time": entry.time,
            "recordedtime": entry.recordedtime,
            "seq": entry.seq,
            "hash": record.hash,
        }
        change: AxisChange | PolicyChange
        if isinstance(event, AxisChanged):
            old, new = event.old_value and event.old_value.strip(), event.new_value.strip()
            kind, name, field = "axis", event.axis_name, field_of(new)
            part, held = str(field), read_field(field, new)
            change = AxisChange(
                axis_name=name, old_value=old, new_value=new, field=field, value=held, **account
            )
        else:
            old, new = event.old_content, event.new_content or ""
            kind, name, part, held = "policy", event.file_name, event.section.strip(), new or None
            change = PolicyChange(file_name=name, section=part, old_content=old, new_content=new, **account)
        row = (chain.namespace, chain.id, kind, name, part, parse_time(entry.time).key, entry.seq, entry.time)
        db.execute("INSERT INTO changes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", (*row, held, encode(change)))


def erase_changes(db: Connection, chain: ChainName, erased: Erased) -> None:
    """Which field of an axis a change set was said in its value, so each now counts as a change of value."""
    changes = Rows(db, "changes", f"seq <= {erased.through:d}", namespace=chain.namespace, profile=chain.id)
    axes, policies = changes.where(kind="axis"), changes.where(kind="policy")
    blank = partial(erased_view, erased)
    axes.rewrite(AxisChange, lambda it: replace(blank(it), old_value=None, field="value", value=BLANK))
    policies.rewrite(PolicyChange, lambda it: replace(blank(it), old_content=None))
    axes.update(part="value", held=BLANK)
    policies.update(held=BLANK)


def fold_settings(db: Connection, chain: ChainName, records: Sequence[Record]) -> None:
    for event in (record.event for record in records):
        if isinstance(event, NamespaceConfigured) and event.changes.own_axes is not None:
            db.execute("DELETE FROM own_axes WHERE namespace = ?", (chain.namespace,))
            rows = ((chain.namespace, name) for name in event.changes.own_axes)
            db.executemany("INSERT INTO own_axes VALUES (?, ?)", rows)


def fold_run(db: Connection, chain: ChainName, records: Sequence[Record[Any]]) -> None:
    before = find_run(db, chain.namespace, chain.id)
    if not (before or any(isinstance(each.event, RunStarted) and each.notes.profile for each in records)):
        return
    run = copy(before)
    for record in records:
        check_decided(run, record)
        run = evolve_outline(run, [record])
    assert run
    profile, seen = pin_of(run)  # a rerun is listed under its profile only once it is live
    db.execute(
        "INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)"
        " ON CONFLICT DO UPDATE SET view = excluded.view, profile = excluded.profile",
        (
            chain.namespace,
            run.id,
            "" if run.is_dry else profile,
            seen,
            parse_time(run.started_at).key,
            any(map(_starts_with_tree_budget, records)),
            encode(run),
        ),
    )
    if not run.is_dry and (before is None or before.is_dry or _counted_as(before) != _counted_as(run)):
        if before and not before.is_dry:
            _tally(db, chain.namespace, before, -1)
        _tally(db, chain.namespace, run, 1)


def pin_of(run: RunView) -> tuple[str, int]:
    """The run's profile, and how many of its entries the run saw."""
    if run.profile is None or run.profile_at_start is None:
        raise ValueError("the run names no profile, or pins none")
    return run.profile, run.profile_at_start.seq


def find_run(db: Connection, namespace: str, run_id: str) -> Run | None:
    view = first(db, "SELECT view FROM runs WHERE namespace = ? AND id = ?", namespace, run_id)
    return decode_run(view) if view else None


def _starts_with_tree_budget(record: Record[Any]) -> bool:
    """The outline has no contract."""
    run = evolve_run(None, record) if isinstance(record.event, RunStarted) else None
    return run is not None and limits_its_tree(run)


def has_tree_budgets(db: Connection, namespace: str, profile: str) -> bool:
    select = "SELECT 1 FROM runs INDEXED BY limiting WHERE (namespace, profile) = (?, ?) AND limits_tree"
    return bool(first(db, select, namespace, profile))


def _counted_as(run: RunView) -> tuple[str, str]:
    return standing_of(run), run.completion_claim or ""


def _tally(db: Connection, namespace: str, run: RunView, count: int) -> None:
    db.execute(
        "INSERT INTO outcomes VALUES (?, ?, ?, ?, ?, ?)"
        " ON CONFLICT DO UPDATE SET runs = runs + excluded.runs",
        (namespace, *pin_of(run), *_counted_as(run), count),
    )
