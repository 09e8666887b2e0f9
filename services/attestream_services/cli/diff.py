"""`attestream diff`."""

from collections.abc import Iterable, Iterator
from typing import Annotated

from cyclopts import Parameter

from attestream_contracts.api.queries import LATEST
from attestream_contracts.differences import Difference
from attestream_contracts.errors import OUTAGES, Refused
from attestream_contracts.runs.behaviour import StepName
from attestream_contracts.runs.comparison import Row, RunDiff, Totals
from attestream_contracts.runs.cost import cost_in_words
from attestream_services.cli.common import DEFAULTS, PAGE_SIZE, Common, Repeated, UsageError
from attestream_services.cli.printing import Part, Table, brief, offer_more, tallied
from attestream_services.formats.diff import GetDiff, read_diff

_SIGNS = {"same": "=", "changed": "~", "removed": "-", "added": "+", "unknown": "?"}
_VERDICTS = {
    "same": "The runs behaved the same.",
    "different": "The runs behaved differently.",
    "unknown": "No difference was found, but not everything could be compared.",
}


async def diff(
    a: Annotated[str, Parameter(help="The first run's id.")],
    b: Annotated[str, Parameter(help="The second run's id.")],
    /,
    *,
    ignore: Repeated = (),
    all: bool = False,
    limit: Annotated[int, PAGE_SIZE] = 20,
    cursor: str | None = None,
    common: Common = DEFAULTS,
) -> int:
    """Compare two runs: their steps, outcomes, contracts, axes, tokens, cost and time.

    Exits 0 if they behaved the same, 1 if they did not or that is not known, and 2 or 3 on trouble.

    Args:
        ignore: A key, or a path such as `input.*.now`, whose values may differ. Can be repeated.
        all: List the steps that are the same, too.
        limit: How many steps to list.
        cursor: Go on from where an earlier list ended.
    """
    query = GetDiff(
        run=a, other=b, ignore=ignore, changes_only=not all, limit=limit, cursor=cursor, after=LATEST
    )
    async with common.connect() as session:
        try:
            found = await read_diff(session.client, session.namespace, query)
        except Refused as refusal:
            if refusal.code in OUTAGES:
                raise
            raise UsageError(f"{refusal} [{refusal.code}]") from None  # 1 would read as "they differ"
    common.show(found, *_report(found))
    return 0 if found.verdict == "same" else 1


def _report(found: RunDiff) -> Iterator[Part]:
    yield _VERDICTS[found.verdict]
    yield from (f"  {gap}" for gap in found.gaps)
    if first := found.first_divergence:
        yield from ("", f"First divergence: {_step(first, found)}")
        yield from _indented(first.differences)
        yield "  and more" if first.more else None
    for title, listed in (("Outcome", found.outcome), ("Contract", found.contract), ("Axes", found.axes)):
        yield from ("", title, *_indented(listed)) if listed else ()
    yield from ("", Table(("", found.a.id, found.b.id, "CHANGE"), _figures(found)))
    if counts := tallied({name: number for name, number in found.counts.items() if number}):
        yield from ("", f"Steps: {counts}")
    for row in found.rows:
        places = brief(", ".join(each.path for each in row.differences), 80)
        yield f"  {_SIGNS[row.change]} {_step(row, found)}" + (f": {places}" if places else "")
    yield offer_more(found.next)


def _indented(listed: Iterable[Difference]) -> Iterator[str]:
    return (f"  {each}" for each in listed)


def _step(row: Row, found: RunDiff) -> str:
    step = row.a or row.b
    assert step
    places = [_place(each, found) for each in (row.a, row.b) if each]
    where = " / ".join(dict.fromkeys(places)) + ("" if row.a and row.b else f", only in {_owner(row, found)}")
    return f"{step.kind} {brief(step.name)} ({where})"


def _owner(row: Row, found: RunDiff) -> str:
    return found.a.id if row.a else found.b.id


def _place(step: StepName, found: RunDiff) -> str:
    if not step.number:
        return step.run
    return f"step {step.number}" + ("" if step.run in (found.a.id, found.b.id) else f" of {step.run}")


def _figures(found: RunDiff) -> Iterator[tuple[str, ...]]:
    a, b, change = found.a, found.b, found.change
    yield "outcome", _outcome(a), _outcome(b), ""
    yield "steps", f"{a.step_count:,}", f"{b.step_count:,}", f"{b.step_count - a.step_count:+,}"
    for title, name in (("tokens in", "input_tokens"), ("tokens out", "output_tokens")):
        sides = (getattr(run.usage, name) if run.has_token_counts else None for run in (a, b))
        yield title, *map(_number, sides), _number(getattr(change, name), "+")
    cost = "unknown" if change.cost_usd is None else f"{change.cost_usd:+,.6f}"
    yield "cost (USD)", cost_in_words(a.usage) or "0", cost_in_words(b.usage) or "0", cost
    yield "time (s)", _seconds(a.elapsed_ms), _seconds(b.elapsed_ms), _seconds(change.elapsed_ms, "+")


def _outcome(run: Totals) -> str:
    return f"{run.stop_reason} ({run.completion_claim})" if run.stop_reason else run.state


def _seconds(milliseconds: int | None, sign: str = "") -> str:
    return "unknown" if milliseconds is None else f"{milliseconds / 1000:{sign},.3f}"


def _number(number: int | None, sign: str = "") -> str:
    return "unknown" if number is None else f"{number:{sign},}"
