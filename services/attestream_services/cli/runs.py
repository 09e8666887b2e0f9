"""Commands that read across a namespace: `runs`, `stats`, `roles`, `models`, `digest` and `tail`."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Literal

from cyclopts import Parameter
from msgspec import Raw

from attestream_contracts.api import queries
from attestream_contracts.api.queries import Bucket, GetStats, Grouping, ListRuns, ReadLines
from attestream_contracts.api.wire import Period
from attestream_contracts.chains.records import read_record
from attestream_contracts.jsontext import encode
from attestream_contracts.log.entry import Damage
from attestream_contracts.runs.cost import cost_in_words
from attestream_contracts.runs.outcome import StopReason
from attestream_contracts.runs.views import RunState, Tally
from attestream_contracts.spans.events import OtelSpan
from attestream_services.cli import printing
from attestream_services.cli.common import DEFAULTS, FIRST_PAGE, PAGE_SIZE, Common, Page, Repeated
from attestream_services.cli.printing import Table, brief, complain, say, short_time
from attestream_services.ops.session import keep_polling

POLL_S = 0.2

_SPAN_PLACE = ("trace_id", "span_id", "parent_span_id", "start_time", "end_time")
"""These would fill a span's line before its name."""
_NUMBERS = ("RUNS", "OUTCOMES", "TOKENS IN", "TOKENS OUT", "COST (USD)", "MEAN TIME")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Filters:
    state: Annotated[RunState | None, Parameter(help="Only runs in this state.")] = None
    stop_reason: Annotated[StopReason | None, Parameter(help="Only runs that stopped so.")] = None
    role: Annotated[str | None, Parameter(help="Only runs with this role.")] = None
    model: Annotated[str | None, Parameter(help="Only runs with this model.")] = None
    profile: Annotated[str | None, Parameter(help="Only runs under this profile.")] = None
    label: Annotated[Repeated, Parameter(help="KEY=VALUE, a key alone, or a lineage label.")] = ()
    parent: Annotated[str | None, Parameter(help="Only the children of this run.")] = None
    q: Annotated[str | None, Parameter(name="--search", help='Words and "phrases" that it holds.')] = None
    since: Annotated[str | None, Parameter(help="Started at or after this time.")] = None
    until: Annotated[str | None, Parameter(help="Started before this time.")] = None


EVERY_RUN = Filters()


async def runs(*, filters: Filters = EVERY_RUN, page: Page = FIRST_PAGE, common: Common = DEFAULTS) -> None:
    """List runs, newest first."""
    found = await common.read(page.of(ListRuns(**asdict(filters))), only_shows=True)
    rows = (
        (
            run.id,
            short_time(run.started_at),
            printing.outcome_of(run),
            brief(run.role or "", 24),
            run.step_count,
        )
        for run in found.runs
    )
    empty = f"No runs in namespace {common.settings().namespace}{'' if filters == EVERY_RUN else ' match'}."
    table = Table(("RUN", "STARTED (UTC)", "OUTCOME", "ROLE", "STEPS"), rows, empty)
    shown = f"{len(found.runs):,} of {found.total:,} runs. "
    common.show(found, table, printing.offer_more(found.next, shown))


async def stats(
    *,
    by: Annotated[list[Literal[Grouping, Bucket]] | None, Parameter(consume_multiple=True)] = None,
    label: Repeated = (),
    since: str | None = None,
    until: str | None = None,
    common: Common = DEFAULTS,
) -> None:
    """Tally outcomes, tokens and durations.

    Args:
        by: What to group by. Default: day, role and model.
        label: Only runs that have or inherit this label: KEY=VALUE, or a key alone.
        since: Runs that started at or after this time, rounded down to its day, hour or minute.
        until: Runs that started before this time, rounded up likewise.
    """
    chosen = by or ["day", "role", "model"]
    bucket = next((size for size in ("minute", "hour", "day") if size in chosen), None)
    groups = tuple(name for name in ("role", "model") if name in chosen)
    query = GetStats(bucket=bucket, by=groups, label=label, since=since, until=until)
    answer = await common.read(query, only_shows=True)
    if not answer.tallies:
        return common.show(
            answer, f"No runs in namespace {common.settings().namespace}{' match' * bool(label)}."
        )
    keys = ([f"{bucket.upper()} (UTC)"] if bucket else []) + [name.upper() for name in groups]
    rows = [_keys(each, bucket, groups) + _numbers(each) for each in answer.tallies]
    rows.append(["total", *[""] * (len(keys) - 1), *_numbers(answer.total)])
    return common.show(answer, Table((*keys, *_NUMBERS), rows))


async def roles(*, common: Common = DEFAULTS) -> None:
    """List the roles that runs have had."""
    await _list_seen("role", common)


async def models(*, common: Common = DEFAULTS) -> None:
    """List the models that runs and their steps have named."""
    await _list_seen("model", common)


async def _list_seen(name: Grouping, common: Common) -> None:
    tallies = (await common.read(GetStats(by=(name,)), only_shows=True)).tallies
    seen = [each for each in tallies if getattr(each, name)]
    empty = f"No run in namespace {common.settings().namespace} has named a {name}."
    rows = ([getattr(each, name), *_numbers(each)] for each in seen)
    common.show({f"{name}s": seen}, Table((name.upper(), *_NUMBERS), rows, empty))


def _keys(tally: Tally, bucket: str | None, groups: Sequence[str]) -> list[str]:
    start = [tally.start[: 10 if bucket == "day" else 16].replace("T", " ")] if tally.start else []
    return start + [brief(getattr(tally, name) or "-", 40) for name in groups]


def _numbers(tally: Tally) -> list[str]:
    usage = tally.usage
    spent = f"{usage.input_tokens:,}", f"{usage.output_tokens:,}", cost_in_words(usage) or ""
    mean = "" if tally.mean_duration_ms is None else f"{tally.mean_duration_ms / 1000:,.1f} s"
    return [f"{tally.runs:,}", printing.tallied(tally.outcomes), *spent, mean]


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
