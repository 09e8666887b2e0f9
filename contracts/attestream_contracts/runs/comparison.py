"""Two runs side by side. They are called the same only if all of both could be compared."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import Any, Literal, NamedTuple, get_args

import msgspec

from attestream_contracts.differences import Difference, differences, without
from attestream_contracts.errors import quoted
from attestream_contracts.messages.message import plain
from attestream_contracts.runs.alignment import align
from attestream_contracts.runs.behaviour import Act, StepName, act_of_spawned, acts_of, ending_of, unread_of
from attestream_contracts.runs.outcome import Claim, StopReason
from attestream_contracts.runs.views import (
    RunState,
    RunView,
    StepView,
    UsageTotals,
    to_cost_units,
    to_dollars,
)
from attestream_contracts.text import count
from attestream_contracts.times import elapsed_ms

MAX_STEP_DIFFERENCES = 10
MAX_RUN_DIFFERENCES = 50

Change = Literal["same", "changed", "removed", "added", "unknown"]
_DIVERGENT = ("changed", "removed", "added")
_PAIRED_BY = (
    lambda act: act.call,
    lambda act: (act.step.kind, act.step.name),
    lambda act: act.step.kind == "model" or id(act),  # a model's step is named after the model
)


class Recording(NamedTuple):
    """A run and then the runs that it spawned and their continuations, each with its steps."""

    runs: list[tuple[RunView, list[StepView]]]
    axes: dict[str, str | None] = {}
    """The values that its profile's axes had when it started."""
    cut_short: bool = False


class Row(msgspec.Struct, frozen=True):
    """A step of each run, or of one. `unknown` says that some of their content could not be read."""

    change: Change
    a: StepName | None
    b: StepName | None
    differences: list[Difference] = []
    more: bool = False


class Totals(msgspec.Struct, frozen=True):
    """`step_count` and `usage` include the runs that it spawned."""

    id: str
    state: RunState
    stop_reason: StopReason | None
    completion_claim: Claim | None
    step_count: int
    usage: UsageTotals
    elapsed_ms: int | None

    @property
    def has_token_counts(self) -> bool:
        """False if it called a model, and no call said what it used."""
        return bool(self.usage.input_tokens or self.usage.output_tokens or not self.usage.unpriced_calls)


class Growth(msgspec.Struct, frozen=True):
    """The second run's figures less the first's. None where either is not known."""

    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    elapsed_ms: int | None


class RunDiff(msgspec.Struct, frozen=True, kw_only=True):
    """`verdict` is about behaviour: the steps and the outcome. `gaps` says what could not be compared."""

    verdict: Literal["same", "different", "unknown"]
    gaps: list[str]
    a: Totals
    b: Totals
    change: Growth
    outcome: list[Difference]
    contract: list[Difference]
    axes: list[Difference]
    first_divergence: Row | None
    counts: dict[str, int]
    rows: list[Row]
    total: int
    next: str | None


class Window(NamedTuple):
    start: int
    size: int
    changes_only: bool = False


def compare(a: Recording, b: Recording, window: Window, ignore: Collection[str] = ()) -> RunDiff:
    ours, theirs = _acts(a, ignore), _acts(b, ignore)
    pairs = list(align(ours, _in_the_order_of(ours, theirs), _PAIRED_BY))
    changes = _changes(pairs, a.cut_short or b.cut_short)
    first = next((at for at, change in enumerate(changes) if change in _DIVERGENT), None)
    listed = [at for at, change in enumerate(changes) if change != "same" or not window.changes_only]
    end = window.start + window.size

    one, other = a.runs[0][0], b.runs[0][0]
    unread = set(without(dict.fromkeys(unread_of(one) | unread_of(other)), ignore))
    outcome = _listed(ending_of(one), ending_of(other), unread, ignore)
    gaps = [*_gaps(a), *_gaps(b), *_unread_gaps(changes.count("unknown"), unread & ending_of(one).keys())]
    before, after = _totals(a), _totals(b)
    return RunDiff(
        verdict="different" if first is not None or outcome else "unknown" if gaps else "same",
        gaps=list(dict.fromkeys(gaps)),
        a=before,
        b=after,
        change=_growth(before, after),
        outcome=outcome,
        contract=_listed(_contract(one), _contract(other), unread, (*ignore, "labels.trace_id")),
        axes=_listed(a.axes, b.axes, (), ()),
        first_divergence=None if first is None else _row(changes[first], *pairs[first]),
        counts=dict.fromkeys(get_args(Change), 0) | Counter(changes),
        rows=[_row(changes[at], *pairs[at]) for at in listed[window.start : end]],
        total=len(listed),
        next=str(end) if end < len(listed) else None,
    )


def _acts(recording: Recording, ignore: Collection[str]) -> list[Act]:
    acts: list[Act] = []
    for place, (run, steps) in enumerate(recording.runs):
        acts += [act_of_spawned(run, ignore)] if place else []
        acts += acts_of(run, steps, ignore)
    return acts


def _in_the_order_of(ours: list[Act], theirs: list[Act]) -> list[Act]:
    """`theirs`, with each group of parallel calls in the order that the same group has in `ours`."""

    def groups(acts: list[Act]) -> Iterator[tuple[tuple[bytes, ...], list[Act]]]:
        starts = [at for at, act in enumerate(acts) if not (at and act.alongside)]
        for start, end in pairwise([*starts, len(acts)]):
            yield tuple(sorted(act.call for act in acts[start:end])), acts[start:end]

    orders = defaultdict[tuple[bytes, ...], deque[dict[bytes, int]]](deque)
    for calls, group in groups(ours):
        orders[calls].append({act.call: place for place, act in enumerate(group)})
    ordered: list[Act] = []
    for calls, group in groups(theirs):
        order = orders[calls].popleft() if orders[calls] else {}
        ordered += sorted(group, key=lambda act: order.get(act.call, 0))
    return ordered


def _changes(pairs: Sequence[tuple[Act | None, Act | None]], cut_short: bool) -> list[Change]:
    changes = [_change(*pair) for pair in pairs]
    for at in reversed(range(len(pairs)) if cut_short else ()):  # their counterparts may be among the unread
        if changes[at] not in ("removed", "added"):
            break
        changes[at] = "unknown"
    return changes


def _change(one: Act | None, other: Act | None) -> Change:
    if one is None or other is None:
        return "added" if one is None else "removed"
    if one.digest != other.digest and next(_differences(one, other), None):
        return "changed"
    return "unknown" if one.unread or other.unread else "same"


def _differences(one: Act, other: Act) -> Iterator[Difference]:
    unread = one.unread | other.unread
    return differences(_less(one.fields(), unread), _less(other.fields(), unread))


def _less(fields: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _row(change: Change, one: Act | None, other: Act | None) -> Row:
    found = list(islice(_differences(one, other), MAX_STEP_DIFFERENCES + 1)) if one and other else []
    names = (act.step if act else None for act in (one, other))
    return Row(
        change, next(names), next(names), found[:MAX_STEP_DIFFERENCES], len(found) > MAX_STEP_DIFFERENCES
    )


def _listed(
    before: dict[str, Any], after: dict[str, Any], unread: Collection[str], ignore: Collection[str]
) -> list[Difference]:
    return list(islice(differences(_less(before, unread), _less(after, unread), ignore), MAX_RUN_DIFFERENCES))


def _contract(run: RunView) -> dict[str, Any]:
    return {name: plain(value) for name, value in run.contract.items()}


def _gaps(recording: Recording) -> Iterator[str]:
    runs = [run for run, _ in recording.runs]
    if recording.cut_short:
        read = count(sum(len(steps) for _, steps in recording.runs), "step")
        yield f"run {quoted(runs[0].id)} is too long to compare whole, and only its first {read} were read"
    if going := next((run for run in runs if run.state != "stopped"), None):
        yield f"run {quoted(going.id)} has not stopped"
    if lossy := next((run for run in runs if run.events_dropped), None):
        yield f"run {quoted(lossy.id)} dropped {count(lossy.events_dropped, 'event')}"


def _unread_gaps(steps: int, fields: Collection[str]) -> Iterator[str]:
    for what in chain([f"content of {count(steps, 'step')}"] if steps else (), sorted(fields)):
        yield f"could not compare the {what}: erased, or past the limit of size"


def _totals(recording: Recording) -> Totals:
    run, usages = recording.runs[0][0], [each.usage for each, _ in recording.runs]
    sums = {name: sum(getattr(each, name) for each in usages) for name in UsageTotals.__struct_fields__}
    sums["cost_usd"] = to_dollars(sum(to_cost_units(each.cost_usd) for each in usages))
    elapsed = elapsed_ms(run.started_at, run.stopped_at) if run.stopped_at else None
    steps = sum(each.step_count for each, _ in recording.runs)
    return Totals(
        run.id, run.state, run.stop_reason, run.completion_claim, steps, UsageTotals(**sums), elapsed
    )


def _growth(a: Totals, b: Totals) -> Growth:
    cost = to_dollars(to_cost_units(b.usage.cost_usd) - to_cost_units(a.usage.cost_usd))
    counted = a.has_token_counts and b.has_token_counts
    return Growth(
        b.usage.input_tokens - a.usage.input_tokens if counted else None,
        b.usage.output_tokens - a.usage.output_tokens if counted else None,
        None if a.usage.unpriced_calls or b.usage.unpriced_calls else cost,
        None if a.elapsed_ms is None or b.elapsed_ms is None else b.elapsed_ms - a.elapsed_ms,
    )
