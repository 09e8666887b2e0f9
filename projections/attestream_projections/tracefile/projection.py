"""Folds runs, marks the files that each commit outdates, and rewrites them once it is stored."""

import logging
import posixpath
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path
from sqlite3 import Connection
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple

import msgspec
from msgspec.structs import astuple, replace

from attestream_contracts.api.queries import GetTrace
from attestream_contracts.errors import Code, Refused
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import MAX_TRACE_BYTES, MIB
from attestream_contracts.log.data import Erased
from attestream_contracts.log.entry import Record
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.runs.events import RunStopped
from attestream_contracts.runs.views import RunView, TraceText
from attestream_contracts.spans.decide import check_span, trace_of_run
from attestream_contracts.spans.events import OtelSpan
from attestream_contracts.spans.views import recorded_run
from attestream_projections.paging import first
from attestream_projections.places import LogReader, Place, place_of
from attestream_projections.projection import Offload, Projection
from attestream_projections.runs import tables
from attestream_projections.tracefile.files import FREE_REWRITE_BYTES, LastWrite, TraceFiles
from attestream_projections.tracefile.markdown import render
from attestream_projections.tracefile.trace import ParentLink, Trace, write_sealed

log = logging.getLogger(__name__)

MAX_RUNNING_STEPS = 200
"""Shown while a run is going, so that its thousandth step costs no more than its two hundredth."""

MAX_STEP_BYTES_IN_MEMORY = 4 * MIB
"""While a run is rendered, any more of its steps wait in a file without a name."""

MAX_FAILED_RETRIES = 8
"""In one `settle`, so that a folder which takes no files does not slow the others."""


_FILES_FROM = """
WITH RECURSIVE line(run) AS (SELECT ? UNION SELECT links.run FROM line JOIN links ON final_parent = line.run)
SELECT run FROM line JOIN files USING (run)
"""
_UNWRITTEN = "SELECT view, path FROM outdated JOIN files USING (run) JOIN runs ON key = run WHERE failures"


class _Unrendered(NamedTuple):
    """A trace that lacks its steps, and its parent's checksum."""

    trace: Trace
    steps: AsyncIterator[tuple[bytes, int]]


def _steps_left_out(run: RunView) -> int:
    return 0 if run.stopped_at else max(0, run.step_count - MAX_RUNNING_STEPS)


def _trace(namespace: str, run: RunView, parent: ParentLink | None) -> Trace:
    return Trace(namespace=namespace, run=run, parent=parent, steps_left_out=_steps_left_out(run), steps=[])


def _before_prices(run: RunView) -> RunView:
    """Its file stays as it was first written, since copies of its children's files hold that checksum."""
    by_model = {model: replace(usage, unpriced_calls=0) for model, usage in run.usage_by_model.items()}
    return replace(run, usage=replace(run.usage, unpriced_calls=0), usage_by_model=by_model)


def _add_spans(db: Connection, chain: ChainName, position: int, records: Sequence[Record[Any]]) -> None:
    for record in records:
        if isinstance(record.event, OtelSpan):
            check_span(chain, record.event, record.entry.id, record.entry.source)
    row = (chain.namespace, chain.id, *astuple(place_of(position, records)))
    db.execute("INSERT INTO span_places VALUES (?, ?, ?, ?, ?, ?)", row)


def _text(body: Iterable[str]) -> str:
    text = BytesIO()

    def keep(piece: bytes) -> None:
        _check_size(text.tell() + len(piece))
        text.write(piece)

    write_sealed(body, keep)
    return text.getvalue().decode()


def _check_size(size: int) -> None:
    if size > MAX_TRACE_BYTES:
        raise Refused(
            Code.TOO_LARGE,
            f"the trace takes more than {MAX_TRACE_BYTES // MIB} MiB; "
            "read the run's steps by the page, or its file if it is exported",
        )


def _text_of_spans(records: Sequence[Record[Any]], namespace: str, run_id: str) -> str:
    """Made when it is asked for, and never written to disk: a later span may change it."""
    if (run := recorded_run(records, run_id)) is None:
        raise tables.no_such_run(namespace, run_id)
    link = ParentLink(started_at) if (started_at := run.parent_started_at) else None
    trace = _trace(namespace, run.view, link)
    steps = list(map(encode, run.steps(trace.steps_left_out)))
    return _text(render(trace, steps.__iter__))


def _lines_of(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    yield from (line.removesuffix(b"\n") for line in file)


def _up_to_the_stop(records: Sequence[Record[Any]]) -> Iterator[Record[Any]]:
    for record in records:
        yield record
        if isinstance(record.event, RunStopped) and record.notes.outcome:
            return


def _link(child: RunView, parent: RunView) -> ParentLink:
    if child.trace_file is None or parent.trace_file is None:
        return ParentLink(parent.started_at)
    # Both paths are made absolute here, or relpath would consult the working directory.
    path = posixpath.relpath(f"/{parent.trace_file}", posixpath.dirname(f"/{child.trace_file}"))
    return ParentLink(parent.started_at, path)


class TracesProjection(Projection):
    name = "traces"
    layout = 11  # children hold checksums of rendered text, so a change to the rendering raises it too
    kinds = frozenset({"run", "otel"})
    schema = f"""
        {tables.SCHEMA}
        CREATE TABLE span_places (
            namespace TEXT, trace TEXT, position INTEGER NOT NULL, seq INTEGER, count INTEGER NOT NULL,
            hash BLOB NOT NULL, PRIMARY KEY (namespace, trace, seq)
        ) WITHOUT ROWID;
        CREATE TABLE links (
            run INTEGER PRIMARY KEY, link BLOB NOT NULL,
            final_parent INTEGER  -- if its file was final at the child's start, which holds its checksum
        );
        CREATE INDEX below ON links (final_parent) WHERE final_parent IS NOT NULL;
        CREATE TABLE files (
            run INTEGER PRIMARY KEY, path TEXT NOT NULL, written INTEGER NOT NULL DEFAULT 0, checksum TEXT
        );
        CREATE TABLE outdated (run INTEGER PRIMARY KEY, failures INTEGER NOT NULL DEFAULT 0);
        CREATE TABLE before_prices (run INTEGER PRIMARY KEY);  -- its last entry is of format 1
        CREATE INDEX by_failures ON outdated (failures);
    """

    def __init__(self, root: Path, log: LogReader, offload: Offload, clock: Callable[[], float]) -> None:
        """`root` is the home, to which each run's `trace_file` is relative. `clock` only paces writes."""
        self._root, self._clock = root, clock
        self._last_writes: dict[int, LastWrite] = {}
        self._files, self._log, self._offload = TraceFiles(root), log, offload
        self.answerers = {GetTrace: self._get_trace}

    def apply(self, db: Connection, chain: ChainName, position: int, records: Sequence[Record[Any]]) -> None:
        if chain.kind == "otel":
            _add_spans(db, chain, position, records)
            return
        before = tables.find_run(db, chain.namespace, chain.id)
        if before and before.run.stopped_at:
            return  # its children may hold the checksum of its file
        folded = list(_up_to_the_stop(records))
        if (after := tables.fold_run(db, chain, before, position, folded)) is None:
            return
        key, run = after.key, after.run
        if before is None and run.parent and (parent := tables.find_run(db, chain.namespace, run.parent)):
            link = _link(run, parent.run)
            final_parent = parent.key if link.path and parent.run.stopped_at else None
            db.execute("INSERT INTO links VALUES (?, ?, ?)", (key, encode(link), final_parent))
        if run.usage.unpriced_calls and folded[-1].entry.format == 1:
            db.execute("INSERT OR IGNORE INTO before_prices VALUES (?)", (key,))
        elif run.usage.unpriced_calls:
            db.execute("DELETE FROM before_prices WHERE run = ?", (key,))
        if run.trace_file:
            db.execute("INSERT OR IGNORE INTO files (run, path) VALUES (?, ?)", (key, run.trace_file))
            db.execute("INSERT OR IGNORE INTO outdated (run) VALUES (?)", (key,))
        if run.stopped_at:
            self._last_writes.pop(key, None)
        elif last := self._last_writes.get(key):
            last.new_bytes += sum(len(record.entry.data) for record in records)

    def erase(self, db: Connection, chain: ChainName, erased: Erased) -> None:
        """The files below it hold its file's checksum, against which a guess could be checked."""
        self._log.forget()
        if chain.kind != "run" or (stored := tables.erase_stored_run(db, chain, erased)) is None:
            return
        self._last_writes.pop(stored.key, None)
        changed = db.execute(_FILES_FROM, (stored.key,)).fetchall()
        db.executemany("UPDATE files SET checksum = NULL WHERE run = ?", changed)
        db.executemany("REPLACE INTO outdated (run) VALUES (?)", changed)

    def purge(self, db: Connection) -> None:
        for row, path in db.execute(_UNWRITTEN).fetchall():
            if tables.decode_run(row).erased:
                self._files.remove(path, written=True)

    async def settle(self, db: Connection) -> None:
        failed = 0
        for (key,) in db.execute("SELECT run FROM outdated WHERE failures > 0 ORDER BY failures").fetchall():
            if (failed := failed + (await self._write(db, key) is not None)) == MAX_FAILED_RETRIES:
                break
        for (key,) in db.execute("SELECT run FROM outdated WHERE failures = 0 ORDER BY run").fetchall():
            last = self._last_writes.get(key)
            if (not last or last.is_paid_for(self._clock())) and (failure := await self._write(db, key)):
                log.error("%s. Remove the cause; the file is tried again until it is written.", failure)

    def discard(self, db: Connection) -> None:
        self._last_writes.clear()
        for path, written in db.execute("SELECT path, written FROM files").fetchall():
            try:
                self._files.remove(path, written=written)
            except OSError as error:
                log.error("%s cannot be removed (%s); remove it by hand", path, error)

    async def _get_trace(self, db: Connection, namespace: str, query: GetTrace) -> TraceText:
        if trace_id := trace_of_run(query.run):
            places = db.execute(
                "SELECT position, seq, count, hash FROM span_places"
                " WHERE (namespace, trace) = (?, ?) ORDER BY seq",
                (namespace, trace_id),
            )
            records, size = list[Record[Any]](), 0
            async for more in self._log.read(db, [Place(*place) for place in places]):
                _check_size(size := size + sum(len(record.entry.data) for record in more))
                records += more
            return TraceText(await self._offload(partial(_text_of_spans, records, namespace, query.run)))
        key = tables.require_run(db, namespace, query.run).key
        return TraceText(await self._render(db, key, _text, _check_size))

    async def _render(
        self,
        db: Connection,
        key: int | None,
        take: Callable[[Iterable[str]], Any],
        check_size: Callable[[int], None] = lambda size: None,
    ) -> Any:
        """Give `take` a run's text. It holds its parent's checksum, so ancestors without one go first."""
        line, checksum = list[_Unrendered](), None
        while key is not None and checksum is None:
            namespace, row, link, final_parent, checksum = db.execute(
                "SELECT namespace, view, link, final_parent, checksum FROM runs"
                " LEFT JOIN links ON links.run = key LEFT JOIN files ON files.run = final_parent"
                " WHERE key = ?",
                (key,),
            ).fetchone()
            run = msgspec.json.decode(row, type=RunView)
            if first(db, "SELECT 1 FROM before_prices WHERE run = ?", key):
                run = _before_prices(run)
            trace = _trace(namespace, run, link and msgspec.json.decode(link, type=ParentLink))
            steps = tables.read_steps(db, self._log, key, trace.steps_left_out, run.step_count)
            line.append(_Unrendered(trace, steps))
            key = final_parent
        while True:
            trace, steps = line.pop()
            with SpooledTemporaryFile(MAX_STEP_BYTES_IN_MEMORY, dir=str(self._root)) as spool:
                async for step, _ in steps:
                    spool.write(step + b"\n")
                    check_size(0 if line else spool.tell())
                link = trace.parent and replace(trace.parent, checksum=checksum)
                body = render(replace(trace, parent=link), partial(_lines_of, spool))
                if not line:
                    return await self._offload(partial(take, body))
                checksum = await self._offload(partial(write_sealed, body, len))

    async def _write(self, db: Connection, key: int) -> str | None:
        """Bring one file up to date, or say why not. The mark goes last, so a crash repeats the write."""
        row, path = db.execute(
            "SELECT view, path FROM runs JOIN files ON run = key WHERE key = ?", (key,)
        ).fetchone()
        final = tables.decode_run(row).stopped_at is not None
        read_before = self._log.bytes_given
        try:
            checksum, size = await self._render(db, key, partial(self._files.write, path, final=final))
        except (OSError, Refused, ValueError) as error:  # the last two: an entry that no ledger wrote
            if isinstance(error, Refused) and error.retryable:
                raise
            with db:
                db.execute("UPDATE outdated SET failures = failures + 1 WHERE run = ?", (key,))
            return f"{path} cannot be written ({error})"
        if not final and (cost := size + self._log.bytes_given - read_before) > FREE_REWRITE_BYTES:
            self._last_writes[key] = LastWrite(cost, self._clock())
        with db:
            checksum = checksum if final else None
            db.execute("UPDATE files SET written = 1, checksum = ? WHERE run = ?", (checksum, key))
            db.execute("DELETE FROM outdated WHERE run = ?", (key,))
        return None
