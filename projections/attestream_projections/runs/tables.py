"""A row for each run, and the places of its steps in the log. The lineage and traces projections share it."""

from collections.abc import AsyncIterator, Sequence
from hashlib import blake2b
from itertools import groupby
from operator import itemgetter
from pathlib import PurePosixPath
from sqlite3 import Connection
from typing import Any

import msgspec
from msgspec import NODEFAULT
from msgspec.structs import replace
from rpds import HashTrieMap

from attestream_contracts.api.producer_reads import foreign_parts
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import encode, without_nulls
from attestream_contracts.log.data import Erased, Flag
from attestream_contracts.log.entry import Record
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.runs.events import RunStep
from attestream_contracts.runs.fold import Run, Step, Steps, check_decided, erase_run, evolve_run
from attestream_contracts.runs.shown_steps import show_steps
from attestream_contracts.runs.views import RunView, StepView
from attestream_contracts.spans.decide import check_writable, trace_of_run
from attestream_contracts.times import parse_time
from attestream_projections.places import LogReader, Place, place_of
from attestream_projections.runs import labels
from attestream_projections.runs.labels import safe_folder, trace_path

SCHEMA = f"""
CREATE TABLE runs (
    key INTEGER PRIMARY KEY,  -- in the stream order of the starts; below zero for runs made from spans
    namespace TEXT NOT NULL, id TEXT NOT NULL, parent TEXT, started TEXT NOT NULL,
    view BLOB NOT NULL,
    UNIQUE (namespace, id)
);
CREATE INDEX children ON runs (namespace, parent, started) WHERE parent IS NOT NULL;
CREATE TABLE step_places (
    run INTEGER, block INTEGER, seq INTEGER,
    position INTEGER NOT NULL, count INTEGER NOT NULL, hash BLOB NOT NULL,
    shape BLOB,  -- of an update: its step, and which fields, attachments and flags it gives
    PRIMARY KEY (run, block, seq)
) WITHOUT ROWID;
CREATE INDEX updates ON step_places (run, shape, seq) WHERE shape IS NOT NULL;
CREATE TABLE named_steps (run INTEGER, id TEXT, step BLOB NOT NULL, PRIMARY KEY (run, id)) WITHOUT ROWID;
{labels.SCHEMA}
"""

BLOCK_STEPS = 32
"""Steps are found by block, so a page reads its own entries and few more, however long the run is."""

_FORGET_UPDATES = """
DELETE FROM step_places INDEXED BY updates WHERE (run, shape) = (:run, :shape)
AND seq > (SELECT min(seq) FROM step_places INDEXED BY updates WHERE (run, shape) = (:run, :shape))
"""

_KEPT = (
    *("costs", "started_by", "foreign", "stop_seq", "never_came", "imported"),
    *("alive_at", "lost_at", "pending", "failing"),
)
_LEFT_OUT = {
    field.name: field.default if field.default is not NODEFAULT else field.default_factory()
    for field in msgspec.structs.fields(Run)
    if field.name not in (*RunView.__struct_fields__, *_KEPT)
}
"""What only the ledger's decisions read, with the defaults that a row omits."""

decode_run = msgspec.json.Decoder(Run).decode
_decode_step = msgspec.json.Decoder(Step).decode


class StoredRun(msgspec.Struct, frozen=True):
    key: int
    run: Run


def start_key(run: RunView) -> str:
    """Sorts runs by their start. For those made from spans the id breaks a tie, not their arrival."""
    return parse_time(run.started_at).key + (run.id if trace_of_run(run.id) else "")


def find_run(db: Connection, namespace: str, run_id: str) -> StoredRun | None:
    found = db.execute("SELECT key, view FROM runs WHERE namespace = ? AND id = ?", (namespace, run_id))
    row = found.fetchone()
    return StoredRun(row[0], decode_run(row[1])) if row else None


def require_run(db: Connection, namespace: str, run_id: str) -> StoredRun:
    if run := find_run(db, namespace, run_id):
        return run
    raise no_such_run(namespace, run_id)


def no_such_run(namespace: str, run_id: str) -> Refused:
    message = f"namespace {namespace!r} has no run {quoted(run_id)}; list its runs to find the id"
    return Refused(Code.NOT_FOUND, message)


def ancestors(db: Connection, namespace: str, run_id: str) -> list[str]:
    """The run itself, then its parent, and so on to a root or to a run that has not been seen."""
    rows = db.execute(
        "WITH RECURSIVE line(id) AS (SELECT :id UNION SELECT runs.parent FROM line"
        " JOIN runs ON runs.namespace = :namespace AND runs.id = line.id WHERE runs.parent IS NOT NULL)"
        " SELECT id FROM line",
        {"namespace": namespace, "id": run_id},
    )
    return [ancestor for (ancestor,) in rows]


def fold_run(
    db: Connection, chain: ChainName, before: StoredRun | None, position: int, records: Sequence[Record[Any]]
) -> StoredRun | None:
    """Fold a run's next entries into the tables. `before` is what `find_run` gives for it."""
    check_writable(chain.id)
    steps = [record for record in records if isinstance(record.event, RunStep)]
    run = replace(before.run, steps=_named_steps(db, before.key, steps)) if before else None
    highest = run.step_count if run else 0
    for record in records:
        check_decided(run, record)
        run, unstarted = evolve_run(run, record), run is None
        if run and unstarted:
            _join_tree(db, chain.namespace, run)
    if run is None:
        return None
    row = encode(replace(run, **_LEFT_OUT))
    if before:
        key = before.key
        db.execute("UPDATE runs SET view = ? WHERE key = ?", (row, key))
    else:
        (key,) = db.execute(
            "INSERT INTO runs SELECT max(ifnull(max(key), 0), 0) + 1, ?, ?, ?, ?, ? FROM runs RETURNING key",
            (chain.namespace, chain.id, run.parent, start_key(run), row),
        ).fetchone()
    if run.steps:
        named = [(key, step_id, encode(step)) for step_id, step in run.steps.items()]
        db.executemany("REPLACE INTO named_steps VALUES (?, ?, ?)", named)
    _place_steps(db, key, highest, position, steps)
    return StoredRun(key, run)


def erase_stored_run(db: Connection, chain: ChainName, erased: Erased) -> StoredRun | None:
    if stored := find_run(db, chain.namespace, chain.id):
        erase_run(stored.run, erased)
        db.execute("UPDATE runs SET view = ? WHERE key = ?", (encode(stored.run), stored.key))
    return stored


def _place_steps(db: Connection, key: int, highest: int, position: int, steps: Sequence[Record[Any]]) -> None:
    """New steps in a row share a place. `highest` is the last step's number before these entries.

    Of a step's updates that have one shape, the first gives its fields their order and the last their values.
    Those between are forgotten, so a step that reports progress a thousand times is read like any other.
    """
    groups: list[tuple[int, bytes | None, list[Record[Any]]]] = []
    for record in steps:
        number = record.notes.step
        block, shape = _block_of(number), _shape_of(record) if number <= highest else None
        highest = max(highest, number)
        if shape is None and groups and groups[-1][:2] == (block, None):
            groups[-1][2].append(record)
        else:
            groups.append((block, shape, [record]))
    for block, shape, records in groups:
        if shape:
            db.execute(_FORGET_UPDATES, {"run": key, "shape": shape})
        place = place_of(position, records)
        row = (key, block, place.seq, position, place.count, place.hash, shape)
        db.execute("INSERT INTO step_places VALUES (?, ?, ?, ?, ?, ?, ?)", row)


def _shape_of(update: Record[Any]) -> bytes:
    notes, fields = update.notes, without_nulls(update.fields())
    shape = notes.step, sorted(fields), sorted(notes.attachments), notes.flags
    return blake2b(encode(shape), digest_size=16).digest()


def _named_steps(db: Connection, key: int, steps: Sequence[Record[Any]]) -> Steps:
    """The steps that these entries update."""
    ids = {record.event.step_id for record in steps if isinstance(record.event, RunStep)} - {None}
    select = "SELECT id, step FROM named_steps WHERE run = ? AND id = ?"
    return HashTrieMap(
        {id: _decode_step(step) for each in ids for id, step in db.execute(select, (key, each))}
    )


def _block_of(number: int) -> int:
    return (number - 1) // BLOCK_STEPS


def read_steps(
    db: Connection, log: LogReader, key: int, after: int, last: int
) -> AsyncIterator[tuple[bytes, int]]:
    """The steps after one number and up to another, each as JSON with its number.

    The database is read at once, and the log as the steps are taken.
    """
    rows = db.execute(
        "SELECT block, position, seq, count, hash FROM step_places WHERE run = ? AND block BETWEEN ? AND ?"
        " ORDER BY block, seq",
        (key, _block_of(after + 1), _block_of(last)),
    ).fetchall()

    async def fold() -> AsyncIterator[tuple[bytes, int]]:
        entries = log.read(db, (Place(*place) for _, *place in rows))
        for _, places in groupby(rows, itemgetter(0)):
            steps: dict[int, StepView] = {}
            for _ in places:
                found = await anext(entries)
                show_steps(steps, (it for it in found if _is_step_in(it, after, last)))
            for number in sorted(steps):
                yield encode(steps[number]), number

    return fold()


def _is_step_in(record: Record[Any], after: int, last: int) -> bool:
    return isinstance(record.event, RunStep) and after < record.notes.step <= last


def _join_tree(db: Connection, namespace: str, run: Run) -> None:
    if run.parent is not None and run.carried:
        continued = find_run(db, namespace, run.parent)
        run.foreign = foreign_parts(run, continued.run if continued else None)
    if run.parent is not None and _closes_cycle(db, namespace, run.id, run.parent):
        run.parent, run.relation, run.flags = None, None, (*run.flags, Flag.PARENT_CYCLE)
    if export := run.terms.export:
        folder = safe_folder(export.folder)
        parent = None if run.parent is None else find_run(db, namespace, run.parent)
        parents_label = parent.run.label if parent and _folder_of(parent.run) == folder else None
        run.label = labels.deal_label(db, f"{namespace}/{folder}", export.label, parents_label)
        run.trace_file = trace_path(namespace, folder, run.label, run.role or run.model)


def _closes_cycle(db: Connection, namespace: str, run_id: str, parent: str) -> bool:
    """The ledger refuses a cycle, but two starts that race can each pass its check."""
    child = db.execute("SELECT 1 FROM runs WHERE namespace = ? AND parent = ?", (namespace, run_id))
    return run_id in ancestors(db, namespace, parent) if child.fetchone() else parent == run_id


def _folder_of(view: RunView) -> str | None:
    return "/".join(PurePosixPath(view.trace_file).parts[2:-1]) if view.trace_file else None
