"""An export, as a stream of pieces that each end between two characters."""

from collections.abc import AsyncIterator, Callable
from typing import Literal

from msgspec.structs import replace

from attestream_contracts.api.queries import ListRuns, SelectRuns
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.profiles.decide import AXES, DEFAULT_PROFILE, how_to_declare
from attestream_contracts.profiles.events import AxisChanged, PolicyChanged
from attestream_contracts.runs.views import RunView
from attestream_contracts.text import count
from attestream_services.formats.exporters import steps, table
from attestream_services.formats.exporters.cp7 import HistoryWriter
from attestream_services.formats.exporters.opened import Opening
from attestream_services.formats.exporters.provenance import ProvenanceWriter
from attestream_services.formats.exporters.scope import Scope
from attestream_services.formats.importers import cp7
from attestream_services.formats.pages import Reader, chains_proposed_to
from attestream_services.ops.session import Session, Warn

Format = Literal["jsonl", "csv", "steps", "prov-json", "cp7"]
History = Literal["axis", "policy"]


def export_pieces(
    session: Session, format: Format, runs: ListRuns, history: History, warn: Warn
) -> AsyncIterator[bytes]:
    """Of the filters in `runs`, cp7 reads only the profile."""
    reader = Reader(session.client, session.namespace, warn)
    match format:
        case "jsonl":
            return reader.stored() if runs == ListRuns() else reader.stored_for(runs)
        case "csv":
            return _table(reader, runs)
        case "steps":
            return _steps(reader, runs)
        case "prov-json":
            return _provenance(reader, runs)
        case "cp7":
            return _history(reader, (*runs.wanted("profile"), DEFAULT_PROFILE)[0], history, warn)


async def export_content(
    session: Session, runs: ListRuns, write: Callable[[bytes], object], warn: Warn
) -> bool:
    """Entries with all their content. Gives False if some was neither there nor erased."""
    reader = Reader(session.client, session.namespace, warn)
    scope = None if runs == ListRuns() else await _scope_of(reader, runs)
    if scope and runs.label:
        for chain in (await session.read(SelectRuns(label=runs.label))).shared:
            of_trace = replace(runs, label=(f"trace_id={chain.partition('/')[2]}",))
            async for run in reader.runs(of_trace):
                if run.chain == chain:
                    scope.add_spans_of(run)
        proposed_to = await chains_proposed_to(session.client, session.namespace, scope.runs)
        scope.chains = dict.fromkeys(proposed_to) | scope.chains
    opening = Opening(session.client, reader, scope if runs.label else None)
    async for line in opening.lines(reversed(scope.chains) if scope else [None]):
        write(line)
    if opening.withheld:
        entries = count(opening.withheld, "entry", "entries")
        warn(f"withheld, in whole or in part, {entries} with the content of runs that were not asked for")
    if opening.lacking:
        lines = count(opening.lacking, "line")
        warn(f"the export is not whole: {lines} lack content that is not erased; run `attestream doctor`")
    return not opening.lacking


async def _scope_of(reader: Reader, runs: ListRuns) -> Scope:
    scope = Scope(runs.label)
    async for run in reader.runs(runs):
        scope.add(run)
    return scope


async def _views(reader: Reader, runs: ListRuns) -> AsyncIterator[RunView]:
    scope = await _scope_of(reader, runs) if runs.label else None
    async for run in reader.runs(runs):
        if scope is None:
            yield run
        elif run in scope:
            yield scope.own_view(run)


async def _table(reader: Reader, runs: ListRuns) -> AsyncIterator[bytes]:
    header = table.HEADER  # held back until the ledger has answered, so that a refusal prints no table
    async for run in _views(reader, runs):
        yield header + table.row(run)
        header = b""
    yield header


async def _steps(reader: Reader, runs: ListRuns) -> AsyncIterator[bytes]:
    header = steps.HEADER
    async for run in reader.runs(runs):
        async for step in reader.steps(run):
            yield header + steps.row(run, step)
            header = b""
    yield header


async def _provenance(reader: Reader, runs: ListRuns) -> AsyncIterator[bytes]:
    with ProvenanceWriter(reader.namespace) as writer:
        async for run in _views(reader, runs):
            writer.add_run(run)
            async for step in reader.steps(run):
                writer.add_step(run, step)
        for piece in writer.document():
            yield piece


async def _history(reader: Reader, profile: str, history: History, warn: Warn) -> AsyncIterator[bytes]:
    kind, other = (cp7.AXIS, "policy") if history == "axis" else (cp7.POLICY, "axis")
    writer, written, left_out, own_axes = HistoryWriter(kind), 0, 0, set[str]()
    async for record in reader.records(f"profile/{profile}"):
        if isinstance(record.event, kind.data):
            yield writer.lines(record)
            written += 1
            if isinstance(record.event, AxisChanged) and record.event.axis_name not in AXES:
                own_axes.add(record.event.axis_name)
        elif isinstance(record.event, AxisChanged | PolicyChanged):
            left_out += 1
    for_the_rest = f"--history {other} exports its {count(left_out, f'{other} change')}"
    if not written:
        remedy = for_the_rest if left_out else "check --profile and --namespace"
        raise Refused(Code.NOT_FOUND, f"profile {quoted(profile)} has no {history} history; {remedy}")
    if left_out:
        warn(f"this is the {history} history of the profile; {for_the_rest}")
    if own_axes:
        warn(
            "the history has axes of your own, which episteme does not know. Before you import it into "
            "another namespace, declare them there, beside any that it has: "
            f"{how_to_declare(sorted(own_axes))}"
        )
