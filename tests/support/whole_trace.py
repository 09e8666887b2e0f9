"""The shape and the sums of a trace's runs, from all its spans at once. The fold must agree with this."""

from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

import msgspec
from msgspec.structs import astuple

from attestream_contracts.log.data import Flag
from attestream_contracts.runs.events import StepKind, Usage
from attestream_contracts.runs.fold import MAX_MODELS_OF_A_RUN
from attestream_contracts.runs.views import RunView, UsageTotals
from attestream_contracts.spans.decide import span_run_id
from attestream_contracts.spans.outline import Outline

_MODEL_CALL = 1 << len(Usage.__struct_fields__)
"""In a set of bits, whose lower ones stand for the fields of `Usage`."""
_COST = 1 << Usage.__struct_fields__.index("cost_usd")


class Placed(msgspec.Struct, eq=False, gc=False):
    """A span in its tree. It points only upwards, so there is no cycle to collect."""

    span: Outline
    above: "Placed | None"
    agent: str | None
    """The nearest agent span above it."""
    orphan: bool
    """Its parent has not come, so `above` is the nearest span that is known to enclose it."""
    kind: StepKind = "note"
    usage: Usage | None = None
    """The part of its usage that no span below it repeats."""
    below: int = 0
    """What the spans below it report, as bits."""
    within_call: int = 0
    """The same, leaving out tools and agents with all that is below them."""

    @property
    def owner(self) -> str | None:
        """The agent span whose run it belongs to, which may be itself."""
        return self.span.id if self.span.kind == "agent" else self.agent

    @property
    def flags(self) -> tuple[str, ...]:
        return (*self.span.flags, Flag.PARENT_ABSENT) if self.orphan else self.span.flags


def place(spans: Iterable[Outline]) -> list[Placed]:
    """Every span, by its start."""
    ordered = sorted(spans, key=attrgetter("order"))
    tree = _Tree(ordered)
    for span in ordered:
        if span.parent is None:
            tree.grow(span, None)
    rooted = list(tree.placed.values())
    agents = [each for each in rooted if each.span.kind == "agent" and each.agent is None]
    known = {span.id for span in ordered}
    # What is left after the spans whose parent is absent hangs on a cycle, which is cut at one of them.
    for span in (*(span for span in ordered if span.parent not in known), *ordered):
        if span.id not in tree.placed:
            tree.grow(span, _foster_parent(span, rooted[0], agents) if rooted else None)
    for each in reversed(tree.placed.values()):
        _count(each)
    return [tree.placed[span.id] for span in ordered]


class _Tree:
    def __init__(self, spans: Iterable[Outline]) -> None:
        self.placed: dict[str, Placed] = {}
        """Each comes after the one above it."""
        self._children: defaultdict[str | None, list[Outline]] = defaultdict(list)
        for span in spans:
            self._children[span.parent].append(span)

    def grow(self, top: Outline, above: Placed | None) -> None:
        waiting = [(top, above)]
        while waiting:
            span, above = waiting.pop()
            agent = above.owner if above else None
            placed = self.placed[span.id] = Placed(span, above, agent, span is top and bool(span.parent))
            if children := self._children.get(span.id):
                waiting += [(child, placed) for child in children if child.id not in self.placed]


def _foster_parent(orphan: Outline, root: Placed, outermost_agents: list[Placed]) -> Placed:
    """The trace's only outermost agent, if the orphan began while that ran. Otherwise the root."""
    match outermost_agents:
        case [only] if only.span.start <= orphan.start <= only.span.end:
            return only
    return root


def _count(placed: Placed) -> None:
    """Settle a span once all below it are settled, and tell the one above.

    Enclosing spans repeat the usage of the calls in them, so each figure counts at the innermost span
    that has it. But a tool or agent under a model call is what that call asked for: its tokens are others.
    """
    span, reports = placed.span, 0
    if span.usage is not None:
        figures = astuple(span.usage)
        reports = sum(1 << bit for bit, figure in enumerate(figures) if figure)
        repeated = reports & (placed.within_call if span.kind == "model" else placed.below)
        if not repeated:
            placed.usage = span.usage
        elif repeated != reports:
            placed.usage = Usage(*(None if repeated >> bit & 1 else it for bit, it in enumerate(figures)))
    if span.kind == "model":
        placed.kind = "note" if placed.within_call & _MODEL_CALL else "model"
        reports |= _MODEL_CALL
    elif span.kind == "tool":
        placed.kind = "tool"
    if above := placed.above:
        above.below |= reports | placed.below
        if span.kind in ("model", "other"):
            above.within_call |= reports | placed.within_call


class SpanRun(NamedTuple):
    id: str
    parent: str | None
    own: Placed | None
    """The agent span, or the trace's root. None while that root has not come."""
    spans: list[Placed]
    """Its own span and those that belong to it, by their start. Its children's are not among them."""
    steps: list[Placed]

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(sorted({flag for each in self.spans for flag in each.flags}))


def span_runs(trace_id: str, outlines: Iterable[Outline]) -> list[SpanRun]:
    """One run for each agent span, and one for the trace if it has no agent or does work outside them."""
    placed = place(outlines)
    by_agent: defaultdict[str | None, list[Placed]] = defaultdict(list)
    for each in placed:
        by_agent[each.owner].append(each)
    if len(by_agent) > 1 and not any(each.kind != "note" or each.usage for each in by_agent[None]):
        del by_agent[None]
    runs = []
    for agent, spans in by_agent.items():
        own = _own_span(agent, spans)
        steps = [each for each in spans if each is not own or each.kind != "note"]
        parent = span_run_id(trace_id, own.agent) if own and agent and own.agent in by_agent else None
        runs.append(SpanRun(span_run_id(trace_id, agent), parent, own, spans, steps))
    return runs


def _own_span(agent: str | None, spans: list[Placed]) -> Placed | None:
    if agent is None:
        return next((each for each in spans if each.span.parent is None), None)
    return next(each for each in spans if each.span.id == agent)


def run_view(trace_id: str, run: SpanRun) -> RunView:
    """All but its outcome and its content."""
    first, own = (run.own or run.spans[0]).span, run.own.span if run.own else None
    labels = {"trace_id": trace_id, "service": first.service}
    by_model = _usage_by_model(run.spans)
    return RunView(
        id=run.id,
        chain=f"otel/{trace_id}",
        state="open",
        started_at=first.start,
        updated_at=own.end if own else max(each.span.end for each in run.spans),
        role=own.name if own else None,
        model=(own and own.model) or next(iter(by_model), None),
        labels={key: value for key, value in labels.items() if value},
        parent=run.parent,
        relation="spawned" if run.parent else None,
        step_count=len(run.steps),
        usage=sum_usage(run.spans),
        usage_by_model=by_model,
        flags=run.flags,
    )


def _usage_by_model(spans: list[Placed]) -> dict[str, UsageTotals]:
    used: dict[str, list[Placed]] = {}
    for each in spans:
        model = each.span.model if each.kind == "model" or each.usage else None
        if model and (model in used or len(used) < MAX_MODELS_OF_A_RUN):
            used.setdefault(model, []).append(each)
    return {model: sum_usage(calls) for model, calls in used.items()}


def _is_paid_for(placed: Placed) -> bool:
    """By its own cost, by that of a span below it, or by one above that covers it."""
    inner = placed.within_call if placed.span.kind == "model" else placed.below
    at, same_call = placed, True
    while at and not (at.usage and at.usage.cost_usd and (same_call or at.span.kind != "model")):
        same_call &= at.span.kind in ("model", "other")
        at = at.above
    return bool(at or inner & _COST)


def sum_usage(spans: list[Placed]) -> UsageTotals:
    usages = [astuple(each.usage or Usage())[:5] for each in spans]
    *tokens, cost = (sum(filter(None, column)) for column in zip(*usages, strict=True))
    spending = (each for each in spans if each.kind == "model" or (each.usage and each.usage.input_tokens))
    unpriced = sum(not _is_paid_for(each) for each in spending)
    return UsageTotals(*tokens, round(float(cost), 10), unpriced)
