"""Commands that read across a namespace: `runs`, `digest` and `tail`."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, get_args

from cyclopts import Parameter
from msgspec import Raw

from attestream_contracts.api import queries
from attestream_contracts.api.queries import ListRuns, ReadLines
from attestream_contracts.api.wire import Period
from attestream_contracts.chains.records import read_record
from attestream_contracts.errors import quoted
from attestream_contracts.jsontext import encode
from attestream_contracts.log.data import Flag
from attestream_contracts.log.entry import Damage
from attestream_contracts.runs.failures import FAILURES
from attestream_contracts.runs.outcome import CLAIMS, STOP_REASONS, TraceStatus
from attestream_contracts.runs.views import RunState, RunView
from attestream_contracts.spans.events import OtelSpan
from attestream_services.cli import printing
from attestream_services.cli.common import DEFAULTS, FIRST_PAGE, PAGE_SIZE, Common, Page, Repeated, UsageError
from attestream_services.cli.printing import Table, brief, complain, say, short_time
from attestream_services.ops.session import keep_polling

POLL_S = 0.2

_SPAN_PLACE = ("trace_id", "span_id", "parent_span_id", "start_time", "end_time")
"""These would fill a span's line before its name."""
_CHOICES: dict[str, Sequence[str]] = {
    "state": get_args(RunState),
    "stop_reason": STOP_REASONS,
    "claim": CLAIMS,
    "trace_status": get_args(TraceStatus),
    "flag": list(Flag),
}


def _any_of(about: str, choices: Iterable[str] = ()) -> Parameter:
    listed = f": {', '.join(choices)}" if choices else ""
    return Parameter(help=f"Only runs {about}{listed}.", consume_multiple=True)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Filters:
    state: Annotated[Repeated, _any_of("in one of these states", get_args(RunState))] = ()
    stop_reason: Annotated[Repeated, _any_of("that stopped so", STOP_REASONS)] = ()
    failed: Annotated[bool, Parameter(help="Only runs that failed or are lost, whatever the cause.")] = False
    error: Annotated[Repeated, _any_of("with such an error, as `stats --by error` names it")] = ()
    claim: Annotated[Repeated, _any_of("whose claim the ledger has found so", CLAIMS)] = ()
    trace_status: Annotated[Repeated, _any_of("with such a record", get_args(TraceStatus))] = ()
    flag: Annotated[Repeated, _any_of("with one of these flags")] = ()
    tool: Annotated[Repeated, _any_of("that called one of these tools")] = ()
    failed_tool: Annotated[Repeated, _any_of("in which one of these tools failed")] = ()
    role: Annotated[Repeated, _any_of("with one of these roles")] = ()
    model: Annotated[Repeated, _any_of("with one of these models")] = ()
    profile: Annotated[Repeated, _any_of("under one of these profiles")] = ()
    label: Annotated[Repeated, Parameter(help="KEY=VALUE, a key alone, or a lineage label.")] = ()
    parent: Annotated[Repeated, _any_of("whose parent is one of these")] = ()
    q: Annotated[str | None, Parameter(name="--search", help='Words and "phrases" that it holds.')] = None
    since: Annotated[
        str | None,
        Parameter(
            help="Started at or after this time, such as 24h. With --failed or --error it bounds the "
            "failure, and with --failed-tool the failed call."
        ),
    ] = None
    until: Annotated[str | None, Parameter(help="Likewise, before this time.")] = None

    def query(self) -> ListRuns:
        given = asdict(self)
        for name, choices in _CHOICES.items():
            given[name] = tuple(word for each in given[name] for word in each.split(","))
            for word in set(given[name]).difference(choices):
                raise UsageError(
                    f"--{name.replace('_', '-')} takes {', '.join(choices)}, and not {quoted(word)}"
                )
        return ListRuns(**given)


EVERY_RUN = Filters()


async def runs(*, filters: Filters = EVERY_RUN, page: Page = FIRST_PAGE, common: Common = DEFAULTS) -> None:
    """List runs, newest first."""
    found = await common.read(page.of(filters.query()), only_shows=True)
    rows = [
        (
            run.id,
            short_time(run.started_at),
            printing.outcome_of(run),
            brief(run.role or "", 24),
            run.step_count,
            brief(_trouble(run), 80),
        )
        for run in found.runs
    ]
    columns = ("RUN", "STARTED (UTC)", "OUTCOME", "ROLE", "STEPS", *["ERROR"] * any(row[-1] for row in rows))
    empty = f"No runs in namespace {common.settings().namespace}{'' if filters == EVERY_RUN else ' match'}."
    table = Table(columns, [row[: len(columns)] for row in rows], empty)
    shown = f"{len(found.runs):,} of {found.total:,} runs. "
    common.show(found, table, printing.offer_more(found.next, shown))


def _trouble(run: RunView) -> str:
    """The error of a run that failed, and else the steps that stand against it."""
    if run.stop_reason not in FAILURES:
        return printing.verdict_steps(run)
    said = run.summary or ""
    if run.error_type and run.error_type.rpartition(".")[2] not in said:
        said = f"{run.error_type}: {said}".removesuffix(": ")
    return said or printing.verdict_steps(run)


async def digest(
    *,
    tracking: Annotated[str | None, Parameter(help="This tracking chain, and not the runs.")] = None,
    period: Annotated[Period, Parameter(help="What each digest covers.")] = "day",
    page: Page = FIRST_PAGE,
    common: Common = DEFAULTS,
) -> None:
    """Sum up each day or week of the namespace's runs, or of a tracking chain, newest first."""
    query: queries.ListDigests = queries.ListRunDigests(period=period)
    if tracking is not None:
        query = queries.ListTrackingDigests(tracking=tracking, period=period)
    answer = await common.read(page.of(query))
    rows = [(each.start, each.text) for each in answer.digests]
    common.show_page(answer, (f"{period.upper()} (UTC)", "DIGEST"), rows, "digests")


async def tail(
    subject: str | None = None,
    /,
    *,
    lines: Annotated[int, PAGE_SIZE, Parameter(alias="-n")] = 10,
    follow: Annotated[bool, Parameter(alias="-f", negative="--no-follow")] = True,
    common: Common = DEFAULTS,
) -> None:
    """Print the newest entries, and then each new one, until Ctrl-C.

    Args:
        subject: Only this chain, such as run/r1.
        lines: How many entries to begin with.
        follow: Wait for new entries.
    """
    query = ReadLines(subject=subject, last=lines, content=True)

    async def print_new() -> None:
        nonlocal query
        async for page, cursor in session.lines(query):
            for line in page:
                print_entry(line, common.json)
            query = ReadLines(subject=subject, cursor=cursor, content=True)
            sys.stdout.flush()

    async with common.connect() as session:
        await print_new()
        if follow:
            await keep_polling(print_new, POLL_S, complain)


def print_entry(line: bytes, as_json: bool, after: str = "") -> None:
    try:
        record = read_record(line)
    except Damage as damage:
        return complain(f"{damage}; run `attestream chain verify`")
    if as_json:
        return printing.print_json(Raw(line), indent=-1)
    entry, flags = record.entry, "".join(f" !{flag}" for flag in record.notes.flags)
    hidden = _SPAN_PLACE if isinstance(record.event, OtelSpan) else ()
    shown = {name: value for name, value in record.fields().items() if name not in hidden}
    data = brief(encode(shown).decode(), 100)
    return say(f"{short_time(entry.time)}  {entry.subject} #{entry.seq}  {entry.type}{flags}  {data}{after}")
