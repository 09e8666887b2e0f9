"""The runs of a trace, worked out from all its spans at once. The fold must always agree with this."""

from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

import msgspec
from msgspec.structs import astuple, replace

from attestream_contracts.log.data import Flag
from attestream_contracts.runs.events import Outcome, StepKind, Usage
from attestream_contracts.runs.fold import MAX_MODELS_OF_A_RUN
from attestream_contracts.runs.outcome import Claim, Evidence, StopReason, reconcile, trace_status
from attestream_contracts.runs.views import Reported, RunView, UsageTotals
from attestream_contracts.spans.decide import span_run_id
from attestream_contracts.spans.tree import Outline

_MODEL_CALL = 1 << len(Usage.__struct_fields__)
"""In a set of bits, whose lower ones stand for the fields of `Usage`."""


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
    ordered = sorted(spans, key=attrgetter("start", "id"))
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
    outcome: Outcome | None
    """None while it is open."""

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
    rooted = any(each.span.parent is None for each in placed)
    whole = not any(each.orphan for each in placed)
    runs = []
    for agent, spans in by_agent.items():
        own = _own_span(agent, spans)
        steps = [each for each in spans if each is not own or each.kind != "note"]
        parent = span_run_id(trace_id, own.agent) if own and agent and own.agent in by_agent else None
        outcome = _outcome(own.span, steps, rooted, whole) if own else None
        runs.append(SpanRun(span_run_id(trace_id, agent), parent, own, spans, steps, outcome))
    return runs


def _own_span(agent: str | None, spans: list[Placed]) -> Placed | None:
    if agent is None:
        return next((each for each in spans if each.span.parent is None), None)
    return next(each for each in spans if each.span.id == agent)


def _outcome(own: Outline, steps: list[Placed], rooted: bool, whole: bool) -> Outcome | None:
    """A process that is killed sends no root, so without the root nothing has completed."""
    if not (own.failed or rooted):
        return None
    reason: StopReason = "error" if own.failed else "completed"
    claim: Claim = "complete" if own.status == "ok" else "unresolved"
    failed = [step for step in steps if step.span.failed]
    evidence = Evidence(
        work_unfinished=bool(steps) and len(failed) == len(steps),
        tool_failed=any(step.kind == "tool" for step in failed),
        events_dropped=not whole,
    )
    return Outcome(reason, reconcile(claim, reason, evidence), trace_status(claim, reason, evidence))


def run_view(trace_id: str, run: SpanRun) -> RunView:
    """All but the input and output of its own span."""
    first, own = (run.own or run.spans[0]).span, run.own.span if run.own else None
    labels = {
        "trace_id": trace_id,
        "service": first.service,
        "conversation": first.conversation
        or next((each.span.conversation for each in run.spans if each.span.conversation), None),
    }
    by_model = _usage_by_model(run.spans)
    view = RunView(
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
        usage=sum_usage([each.usage for each in run.spans if each.usage]),
        usage_by_model=by_model,
        flags=run.flags,
    )
    if own is None or run.outcome is None:
        return view
    return replace(
        view,
        state="stopped",
        stopped_at=own.end,
        stop_reason=run.outcome.stop_reason,
        completion_claim=run.outcome.completion_claim,
        trace_status=run.outcome.trace_status,
        reported=_reported(own),
        summary=own.error_type if own.failed else None,
    )


def _reported(own: Outline) -> Reported:
    """In words from which the ledger reads the same outcome, should the run's trace file be imported."""
    reason = f"span {'failed' if own.failed else 'finished'} with status {own.status}"
    return Reported(reason, "complete" if own.status == "ok" else None)


def _usage_by_model(spans: list[Placed]) -> dict[str, UsageTotals]:
    used: dict[str, list[Usage]] = {}
    for each in spans:
        model = each.span.model if each.kind == "model" or each.usage else None
        if model and (model in used or len(used) < MAX_MODELS_OF_A_RUN):
            used.setdefault(model, []).append(each.usage or Usage())
    return {model: sum_usage(usages) for model, usages in used.items()}


def sum_usage(usages: Iterable[Usage]) -> UsageTotals:
    columns = zip(astuple(Usage()), *map(astuple, usages), strict=True)
    *tokens, cost = [sum(filter(None, column)) for column in columns][:5]
    return replace(UsageTotals(*tokens), cost_usd=round(float(cost), 10))
