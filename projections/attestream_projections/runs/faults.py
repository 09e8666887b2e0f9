"""The steps of a run that went wrong, found without reading its others."""

from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any

from attestream_contracts.api.queries import ListFaults
from attestream_contracts.log.entry import Record
from attestream_contracts.runs.events import RunStep
from attestream_contracts.runs.fold import kind_and_status
from attestream_contracts.runs.standing import BREACHES
from attestream_contracts.runs.views import Faults, VerdictStep
from attestream_contracts.spans.decide import trace_of_run
from attestream_projections.runs import spans, tables

SCHEMA = """
CREATE TABLE breaches (
    run INTEGER, step INTEGER, name TEXT NOT NULL, kind TEXT NOT NULL, flag TEXT NOT NULL,
    PRIMARY KEY (run, step)
) WITHOUT ROWID;
"""
_FAULTS = """
SELECT step, name, kind, why FROM verdict_steps WHERE run = :key
UNION ALL SELECT step, name, kind, status FROM calls WHERE run = :key AND status = 'failed'
UNION ALL SELECT step, name, kind, flag FROM breaches WHERE run = :key
"""
"""Of a step that is in several, the last row says most."""


def fold_breaches(db: Connection, key: int, records: Sequence[Record[Any]]) -> None:
    for record in records:
        flag = next((flag for flag in record.notes.flags if flag in BREACHES), None)
        if flag and isinstance(event := record.event, RunStep):
            kind, _ = kind_and_status(event, record.notes)
            row = key, record.notes.step, event.name, kind, str(flag)
            db.execute("INSERT OR IGNORE INTO breaches VALUES (?, ?, ?, ?, ?)", row)


def list_faults(db: Connection, namespace: str, query: ListFaults) -> Faults:
    run_id = spans.current_id(db, namespace, query.run)
    key = tables.require_run(db, namespace, run_id).key
    found = {step: what for step, *what in db.execute(_FAULTS, {"key": key})}
    if found and (trace_id := trace_of_run(run_id)):
        numbered = enumerate(spans.step_ids(db, namespace, trace_id, run_id), 1)
        found = {number: found[span_id] for number, span_id in numbered if span_id in found}
    first = sorted(found.items())[: query.limit]
    return Faults([VerdictStep(name, kind, why, number) for number, (name, kind, why) in first], len(found))
