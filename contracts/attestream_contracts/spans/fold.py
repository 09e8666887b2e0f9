"""The read-only runs of an OpenTelemetry trace: a fold of its spans, in whatever order and batches."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from msgspec.structs import astuple, replace

from attestream_contracts.log.entry import Record
from attestream_contracts.runs.events import Outcome, Usage
from attestream_contracts.runs.outcome import Claim, Evidence, StopReason, reconcile, trace_status
from attestream_contracts.runs.views import UsageTotals, to_cost_units, to_dollars
from attestream_contracts.spans.decide import span_run_id
from attestream_contracts.spans.events import OtelSpan
from attestream_contracts.spans.tree import NO_AGENT, EarlierSpans, Outline, Placed, Shape, Tree, outline_of


class Sums(msgspec.Struct, array_like=True):
    """Usage in whole numbers, so that a span can be taken out again and leave no rounding behind."""

    spans: int = 0
    tokens: tuple[int, ...] = (0, 0, 0, 0)
    cost_units: int = 0

    def count(self, usage: Usage | None, sign: int) -> None:
        self.spans += sign
        if usage:
            *tokens, cost = (sign * (figure or 0) for figure in astuple(usage)[:5])
            self.tokens = tuple(map(sum, zip(self.tokens, tokens, strict=True)))
            self.cost_units += to_cost_units(cost)

    def totals(self) -> UsageTotals:
        return replace(UsageTotals(*self.tokens), cost_usd=to_dollars(self.cost_units))


class Counts(msgspec.Struct, omit_defaults=True):
    """Over the spans of one owner, its own among them. Whatever a run's outcome needs is counted here."""

    total: Sums = msgspec.field(default_factory=Sums)
    by_model: dict[str, Sums] = {}
    flags: dict[str, int] = {}
    failed: int = 0
    failed_tools: int = 0
    work: int = 0
    """Calls, and other spans whose usage counts."""

    def count(self, placed: Placed, sign: int) -> None:
        """With 1 for a span that joins, and -1 for one that leaves."""
        kind, usage, failed = placed.kind, placed.usage, placed.span.failed
        self.total.count(usage, sign)
        if model := counted_model(placed):
            self.by_model.setdefault(model, Sums()).count(usage, sign)
            if not self.by_model[model].spans:
                del self.by_model[model]
        for flag in placed.flags:
            self.flags[flag] = self.flags.get(flag, 0) + sign
        self.failed += sign * failed
        self.failed_tools += sign * (failed and kind == "tool")
        self.work += sign * (kind != "note" or usage is not None)


def counted_model(placed: Placed) -> str | None:
    return placed.span.model if placed.kind == "model" or placed.usage else None


class SpanRun(NamedTuple):
    trace_id: str
    owner: str
    parent: str | None
    """The id of the run above it."""
    own: Placed | None
    """The agent span, or the trace's root. None while that root has not come."""
    counts: Counts
    rooted: bool
    """Whether the trace's root has come."""
    whole: bool
    """Whether the trace has no orphan."""

    @property
    def id(self) -> str:
        return span_run_id(self.trace_id, self.owner)

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(sorted(flag for flag, spans in self.counts.flags.items() if spans))

    @property
    def not_a_step(self) -> Outline | None:
        """Each of its spans is a step, except its own if that is no call."""
        return self.own.span if self.own and self.own.kind == "note" else None

    @property
    def step_count(self) -> int:
        return self.counts.total.spans - bool(self.not_a_step)

    @property
    def outcome(self) -> Outcome | None:
        """None while it is open. A process that is killed sends no root, so without it nothing completed."""
        if self.own is None or not (self.own.span.failed or self.rooted):
            return None
        reason: StopReason = "error" if self.own.span.failed else "completed"
        claim: Claim = "complete" if self.own.span.status == "ok" else "unresolved"
        failed_steps = self.counts.failed - bool(self.not_a_step and self.not_a_step.failed)
        evidence = Evidence(
            work_unfinished=0 < failed_steps == self.step_count,
            tool_failed=self.counts.failed_tools > 0,
            events_dropped=not self.whole,
        )
        return Outcome(reason, reconcile(claim, reason, evidence), trace_status(claim, reason, evidence))


class Earlier(EarlierSpans):
    """What the earlier batches of a trace have left: nothing, unless a store overrides this."""

    def shape(self) -> Shape:
        return Shape()

    def counts(self, owner: str) -> Counts:
        return Counts()


class Trace:
    """A trace after one more batch of spans. It reads from `earlier` only what the batch touches."""

    def __init__(self, trace_id: str, earlier: Earlier, batch: Iterable[Outline] = ()) -> None:
        self.id, self._shape = trace_id, earlier.shape()
        self.touched: dict[str, Counts] = {}
        """The owners that have gained or lost a span, or whose spans show differently."""
        self._earlier = earlier
        shared = self._shared()
        self.tree = Tree(self._shape, earlier, batch)
        for span_id, new in self.tree.changed.items():
            old = self.tree.before(span_id)
            if old is None or _shown(old) != _shown(new):
                self._count(new, 1)
                if old:
                    self._count(old, -1)
        self.touches_all = shared != self._shared()
        """Whether the runs of other owners may have changed as well."""

    def _count(self, placed: Placed, sign: int) -> None:
        counts = self.touched[placed.owner] = self._counts(placed.owner)
        counts.count(placed, sign)

    def _counts(self, owner: str) -> Counts:
        return self.touched.get(owner) or self._earlier.counts(owner)

    def _shared(self) -> tuple[bool, bool, bool]:
        """All that a run depends on beyond its own spans."""
        return self._shape.root is not None, not self._shape.orphans, self._is_run(NO_AGENT)

    def _is_run(self, owner: str) -> bool:
        """Each agent span has a run. The trace has one if it has no agent, or does work outside them."""
        if owner != NO_AGENT:
            return True
        outside = self._counts(NO_AGENT)
        return (outside.work if self._shape.agents else outside.total.spans) > 0

    def run(self, owner: str) -> SpanRun | None:
        """For an agent span that the trace has, or for `NO_AGENT`."""
        if not self._is_run(owner):
            return None
        shape = self._shape
        own = self.tree.get(owner or shape.plain_root)
        parent = span_run_id(self.id, own.agent) if own and owner and self._is_run(own.agent) else None
        rooted, whole = shape.root is not None, not shape.orphans
        return SpanRun(self.id, owner, parent, own, self._counts(owner), rooted, whole)


def _shown(placed: Placed) -> tuple[object, ...]:
    return placed.agent, placed.orphan, placed.kind, placed.usage


class RecordedTrace(Trace):
    """The whole of a trace, from the entries of its chain."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.records: dict[str, Record] = {}
        """By span id. Only a forged chain repeats one, and then the first counts."""
        outlines, trace_id = [], ""
        for record in records:
            if isinstance(span := record.event, OtelSpan) and span.span_id not in self.records:
                self.records[span.span_id], trace_id = record, record.entry.subject.partition("/")[2]
                outlines.append(outline_of(record, span))
        super().__init__(trace_id, Earlier(), outlines)
        self.runs = {run.id: run for run in map(self.run, self.touched) if run}

    def spans(self, run: SpanRun) -> list[Placed]:
        """By their start. Its children's are not among them."""
        owned = (each for each in self.tree.changed.values() if each.owner == run.owner)
        return sorted(owned, key=lambda each: each.span.order)
