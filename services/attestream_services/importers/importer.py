"""An import from start to end: read the files, ask the ledger what is new, send it, and report."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, Protocol

import msgspec

from attestream_contracts.errors import OUTAGES, Refused
from attestream_contracts.submission import Event
from attestream_contracts.wire import Rejection, Result
from attestream_services.importers import files
from attestream_services.importers.file_run import FileRun, printable
from attestream_services.importers.identity import Identities
from attestream_services.importers.known import Asker, Known
from attestream_services.importers.news import ends_otherwise, new_events
from attestream_services.importers.reading import Options, Problem, Reading, Unreadable

Status = Literal["imported", "unchanged", "skipped", "failed"]
Progress = Callable[[str, int, int], None]
"""Takes the name of a stage, how much of it is done, and of how much."""


class Ledger(Asker, Protocol):
    def append_events(self, namespace: str, events: Iterable[object]) -> AsyncIterator[Result]: ...


class FileReport(msgspec.Struct, kw_only=True):
    path: str
    format: str | None
    status: Status
    subject: str | None = None
    """The chain that the file's first event belongs on."""
    added: int = 0
    notes: list[str]
    problems: list[Problem]

    def add_event(self) -> None:
        self.added += 1
        self.status = "failed" if self.problems else "imported"

    def fail(self, problem: Problem) -> None:
        self.problems.append(problem)
        self.status = "failed"


class _Job(msgspec.Struct):
    reading: Reading
    report: FileReport
    events: list[Event]
    parent: str | None = None
    """The subject whose events must go first."""


async def run_import(
    ledger: Ledger, namespace: str, paths: Iterable[Path], options: Options, progress: Progress
) -> list[FileReport]:
    """A bad file fails alone. An outage raises `Refused`, and the same import then carries on from there."""
    found, jobs = files.find(paths), []
    for done, item in enumerate(found, 1):
        jobs.append(_job(files.read_file(item, options)))
        progress("Reading", done, len(found))
    await _plan_runs(jobs, Known(ledger, namespace), progress)
    await _send(list(_parents_first(jobs)), ledger, namespace, progress)
    return [job.report for job in jobs]


def _job(file: files.ReadFile) -> _Job:
    reading = file.reading
    report = FileReport(
        path=printable(str(file.path)),
        format=file.format,
        status="unchanged" if reading.events or reading.run else "skipped",
        subject=reading.events[0].subject if reading.events else None,
        notes=list(reading.notes),
        problems=[],
    )
    if reading.problem:
        report.fail(reading.problem)
    return _Job(reading, report, reading.events)


async def _plan_runs(jobs: Sequence[_Job], known: Known, progress: Progress) -> None:
    runs = [(job.reading.run, job) for job in jobs if job.reading.run]
    identities = Identities([run for run, _ in runs], known, files.run_at)
    planned: dict[str, FileRun] = {}
    # Of several copies of a run, the one that has come furthest is sent.
    runs.sort(key=lambda pair: (pair[0].stop is None, -len(pair[0].progress)))
    for done, (run, job) in enumerate(runs, 1):
        identity = await identities.settle(run)
        job.report.subject = f"run/{identity.id}"
        job.parent = f"run/{identity.parent.run}" if identity.parent else None
        first = planned.setdefault(identity.id, run)
        try:
            if first is run or (identity.held and identity.held.stopped_at):
                job.events = await new_events(run, identity, known)
            elif first.own == run.own and first.stop and run.stop and first.stop.data != run.stop.data:
                raise ends_otherwise(identity.id)
        except Unreadable as error:
            job.report.fail(Problem(str(error)))
        if job.events and identity.awaited:
            name = printable(identity.awaited.path.name)
            job.report.notes.append(f"its parent {name} is absent; importing it later completes the tree")
        progress("Matching", done, len(runs))


def _parents_first(jobs: Sequence[_Job]) -> Iterator[_Job]:
    """Only a child that starts after its parent has stopped gets the link and checksum in its file."""
    waiting = {job.report.subject: job for job in jobs if job.events and job.reading.run}
    for job in jobs:
        if job.reading.run is None:
            yield job
            continue
        line, subject = [], job.report.subject
        while ancestor := waiting.pop(subject, None):
            line.append(ancestor)
            subject = ancestor.parent
        yield from reversed(line)


async def _send(jobs: Sequence[_Job], ledger: Ledger, namespace: str, progress: Progress) -> None:
    sent = [(job, event) for job in jobs for event in job.events]
    done = 0
    async for result in ledger.append_events(namespace, (event for _, event in sent)):
        job, event = sent[done]
        if isinstance(result, Rejection):
            _refused(job, event, result)
        elif not result.duplicate:
            job.report.add_event()
        done += 1
        progress("Sending", done, len(sent))


def _refused(job: _Job, event: Event, rejection: Rejection) -> None:
    error = rejection.error
    if error.code in OUTAGES:  # going on could stop a run that lacks this event
        raise Refused(error.code, error.message)
    if error.retryable and job.report.problems:
        return  # it follows from the refusal that was reported
    line = job.reading.lines.get(event.id)
    place = event.type if line is None else f"line {line}"
    job.report.fail(Problem(f"the ledger refused {place}: {error.message}", line, check=error.code))
