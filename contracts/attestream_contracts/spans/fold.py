"""The read-only runs of an OpenTelemetry trace: a fold of its spans, in whatever order and batches."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from attestream_contracts.log.data import Flag
from attestream_contracts.log.entry import Record
from attestream_contracts.runs.cost import Spent
from attestream_contracts.runs.events import Outcome
from attestream_contracts.runs.outcome import Claim, Evidence, reconcile, trace_status
from attestream_contracts.spans.decide import owner_of_run, span_run_id, trace_of_run
from attestream_contracts.spans.events import Ending, OtelLog, OtelLost, OtelSpan
from attestream_contracts.spans.logs import log_order, worst_ending
from attestream_contracts.spans.outline import JOINED_RUN, Outline, outline_of
from attestream_contracts.spans.placed import NO_AGENT, Placed
from attestream_contracts.spans.tree import EarlierSpans, Shape, Tree
from attestream_contracts.spans.verdict import Signs, Verdict, judge, sorts_of


class Counts(msgspec.Struct, omit_defaults=True):
    """Over the spans of one owner, its own among them."""

    spans: int = 0
    spent: Spent = Spent()
    spent_by_model: dict[str, Spent] = {}
    models: dict[str, int] = {}
    flags: dict[str, int] = {}
    labels: dict[str, int] = {}
    """How many spans have each model, flag and key of a label."""
    failed: int = 0
    failed_tools: int = 0
    work: int = 0
    """Calls, and other spans whose usage counts."""

    def count(self, placed: Placed, sign: int) -> None:
        """With 1 for a span that joins, and -1 for one that leaves."""
        kind, usage, failed = placed.kind, placed.usage, placed.failed
        self.spans += sign
        if kind == "model" or usage:
            self._spend(placed.span.model, placed.spent, sign)
        _tally(self.flags, placed.flags, sign)
        _tally(self.labels, placed.span.labels, sign)
        self.failed += sign * failed
        self.failed_tools += sign * (failed and kind == "tool")
        self.work += sign * (kind != "note" or usage is not None)

    def _spend(self, model: str | None, spent: Spent, sign: int) -> None:
        self.spent = self.spent.plus(spent, sign)
        if model:
            _tally(self.models, [model], sign)
            self.spent_by_model[model] = self.spent_by_model.get(model, Spent()).plus(spent, sign)
            if model not in self.models:
                del self.spent_by_model[model]


def _tally(counts: dict[str, int], names: Iterable[str], sign: int) -> None:
    for name in names:
        counts[name] = counts.get(name, 0) + sign
        if not counts[name]:
            del counts[name]


def counted_model(placed: Placed) -> str | None:
    return placed.span.model if placed.kind == "model" or placed.usage else None


class Mark(NamedTuple):
    """Lets a run find its first or last span of some sort, without reading the others."""

    owner: str
    sort: str
    order: str
    """It ends in the span's id."""
    span: str


def _marks(placed: Placed | None) -> set[Mark]:
    if placed is None:
        return set()
    span, owner, order = placed.span, placed.owner, placed.span.order
    sorts = [f"label {name}" for name in span.labels]
    if model := counted_model(placed):
        sorts.append(f"model {model}")
    marks = {Mark(owner, sort, order, span.id) for sort in sorts}
    if placed.agent == NO_AGENT:
        marks.add(Mark(NO_AGENT, "agent" if placed.is_agent else "start", order, span.id))
    if owner == NO_AGENT:
        marks.add(Mark(owner, "end", span.end + span.id, span.id))
    # To the run above it, an agent is a step like any other.
    return marks | {Mark(placed.agent, sort, order, span.id) for sort in sorts_of(placed)}


class SpanRun(NamedTuple):
    trace_id: str
    owner: str
    parent: str | None
    """The id of the run above it, which may be the one that its spans were made in."""
    own: Placed | None
    """The agent span, or the span at which the trace began here. None while that has not come."""
    counts: Counts
    labels: dict[str, str]
    """Those that its spans give it."""
    verdict: Verdict | None
    """None while it is open."""
    whole: bool
    """Whether the trace lacks no span that another names as its parent."""
    lost: bool

    @property
    def id(self) -> str:
        return span_run_id(self.trace_id, self.owner)

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(sorted(self.counts.flags))

    @property
    def not_a_step(self) -> Outline | None:
        """Each of its spans is a step, except its own if that is no call."""
        return self.own.span if self.own and self.own.kind == "note" else None

    @property
    def step_count(self) -> int:
        return self.counts.spans - bool(self.not_a_step)

    @property
    def failed_steps(self) -> int:
        return self.counts.failed - bool(self.own and self.not_a_step and self.own.failed)

    @property
    def claim(self) -> Claim:
        return "complete" if self.own and self.own.span.status == "ok" else "unresolved"

    @property
    def outcome(self) -> Outcome | None:
        if self.verdict is None:
            return None
        reason, claim = self.verdict.reason, self.claim
        evidence = Evidence(
            work_unfinished=0 < self.failed_steps == self.step_count,
            tool_unapproved=Flag.UNAPPROVED_TOOL in self.counts.flags,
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

    def marks(self, owner: str, sort: str, last: bool) -> Iterable[Mark]:
        """In order, from the first or from the last. Only the foremost few are taken."""
        return ()


class Trace:
    """A trace after one more batch of spans. It reads from `earlier` only what the batch touches."""

    def __init__(
        self,
        trace_id: str,
        earlier: Earlier,
        batch: Iterable[Outline] = (),
        endings: Mapping[str, Ending | None] | None = None,
        *,
        lost: bool = False,
    ) -> None:
        """`endings`: those of spans' new log records. `lost`: its lease ran out, with no span since."""
        self.id, self._shape, self._earlier, self._lost = trace_id, earlier.shape(), earlier, lost
        self.touched: dict[str, Counts] = {}
        """The owners that have gained or lost a span, or whose spans show differently."""
        self.marked, self.unmarked = set[Mark](), set[Mark]()
        self._new_marks: defaultdict[tuple[str, str], list[Mark]] = defaultdict(list)
        self._verdicts: dict[str, Verdict] = {}
        shared = self._shared()
        self.tree = Tree(self._shape, earlier, batch, endings or {})
        for span_id, new in self.tree.changed.items():
            self._change(self.tree.before(span_id), new)
        self.touches_all = shared != self._shared()
        """Whether the runs of all other owners may have changed as well."""

    def _change(self, old: Placed | None, new: Placed) -> None:
        if old is None or _shown(old) != _shown(new):
            for placed, sign in ((new, 1), (old, -1)):
                if placed:
                    counts = self.touched[placed.owner] = self._counts(placed.owner)
                    counts.count(placed, sign)
        before, after = _marks(old), _marks(new)
        self.unmarked |= before - after
        for mark in after - before:
            self.marked.add(mark)
            self._new_marks[mark.owner, mark.sort].append(mark)

    def _counts(self, owner: str) -> Counts:
        return self.touched.get(owner) or self._earlier.counts(owner)

    def _shared(self) -> tuple[object, ...]:
        """All that a run depends on beyond its own spans and its sub-agents."""
        return not self._shape.absent_parents, self._is_run(NO_AGENT)

    def affected(self) -> set[str]:
        """The owners whose runs may have changed, unless `touches_all`. A sub-agent can decide an outcome."""
        owners = {NO_AGENT, *self.touched, *(mark.owner for mark in self.unmarked)}
        waiting = [*owners, *(each.owner for each in self.tree.changed.values())]
        owners.update(waiting)
        while waiting:
            if (own := self.tree.get(waiting.pop() or None)) and own.agent not in owners and sorts_of(own):
                owners.add(own.agent)
                waiting.append(own.agent)
        return {owner for owner in owners if owner == NO_AGENT or self.tree[owner].is_agent}

    def first(self, owner: str, sort: str) -> Placed | None:
        return self._foremost(owner, sort, last=False)

    def last(self, owner: str, sort: str) -> Placed | None:
        return self._foremost(owner, sort, last=True)

    def last_turn(self, owner: str) -> str:
        """When it began. Empty if the run has had none."""
        return turn.span.start if (turn := self.last(owner, "turn")) else ""

    def _foremost(self, owner: str, sort: str, *, last: bool) -> Placed | None:
        kept = next(
            (mark for mark in self._earlier.marks(owner, sort, last) if mark not in self.unmarked), None
        )
        marks = [*self._new_marks.get((owner, sort), ()), *([kept] if kept else ())]
        return self.tree[(max if last else min)(marks).span] if marks else None

    def _is_run(self, owner: str) -> bool:
        """Each agent has a run. The trace has one if it has no agent, or does work outside them."""
        if owner != NO_AGENT:
            return True
        outside = self._counts(NO_AGENT)
        return (outside.work if self._shape.agents else outside.spans) > 0

    def _own(self, owner: str) -> Placed | None:
        own = self.tree.get(owner or self._shape.plain_root or self._shape.entry)
        return own if own and own.owner == owner else None

    def run(self, owner: str) -> SpanRun | None:
        """For an agent that the trace has, or for `NO_AGENT`."""
        if not self._is_run(owner):
            return None
        own, counts = self._own(owner), self._counts(owner)
        labels = own.labels if own else {}
        for name in sorted(counts.labels.keys() - labels.keys()):
            if labelled := self.first(owner, f"label {name}"):
                labels[name] = labelled.span.labels[name]
        parent = labels.pop(JOINED_RUN, None)
        if own and owner and self._is_run(own.agent):
            parent = span_run_id(self.id, own.agent)
        elif parent and trace_of_run(parent) == self.id:
            parent = None
        # Calls whose parent has not come are those of an agent that is still running, or was killed.
        is_open = not owner and Flag.PARENT_ABSENT in counts.flags and not (own and own.failed)
        verdict, whole = None if is_open else self._verdict(owner), not self._shape.absent_parents
        return SpanRun(self.id, owner, parent, own, counts, labels, verdict, whole, is_open and self._lost)

    def _verdict(self, owner: str) -> Verdict:
        """A run whose last turn is a sub-agent needs that one's verdict first, and so on down."""
        line, below = list[tuple[str, Placed | None]](), owner
        while below not in self._verdicts:
            line.append((below, turn := self.last(below, "turn")))
            if not (turn and turn.is_agent):
                break
            below = turn.span.id
        for each, turn in reversed(line):
            signs = Signs(
                self._own(each),
                turn,
                self._verdicts[turn.span.id] if turn and turn.is_agent else None,
                self.tree.get(turn.inside.failure) if turn else None,
                not self._shape.absent_parents,
                **{sort: self.last(each, sort) for sort in ("tool", "failure", "pause", "halt")},
            )
            self._verdicts[each] = judge(signs)
        return self._verdicts[owner]

    def leads_to(self, run_id: str) -> str | None:
        """The run that an id stands for now: an earlier release, or earlier spans, may have made it a run."""
        span = self.tree.get(owner_of_run(run_id) or None)
        if span is None and owner_of_run(run_id):
            return None
        if self._is_run(owner := span.owner if span else NO_AGENT):
            return span_run_id(self.id, owner)
        return span_run_id(self.id, agent.span.id) if (agent := self.first(NO_AGENT, "agent")) else None


def _shown(placed: Placed) -> tuple[object, ...]:
    return placed.owner, placed.agent, placed.flags, placed.kind, placed.usage, placed.spent, placed.failed


class RecordedTrace(Trace):
    """The whole of a trace, from the entries of its chain."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.records: dict[str, Record] = {}
        """By span id. Only a forged chain repeats one, and then the first counts."""
        self.logs: dict[str, list[Record]] = {}
        """By span id, in order."""
        outlines, trace_id, lost, endings = [], "", False, dict[str, Ending]()
        for record in records:
            if isinstance(record.event, OtelSpan | OtelLost):
                lost = isinstance(record.event, OtelLost)
            if isinstance(span := record.event, OtelSpan) and span.span_id not in self.records:
                self.records[span.span_id], trace_id = record, record.entry.subject.partition("/")[2]
                outlines.append(outline_of(record, span))
            elif isinstance(record.event, OtelLog):
                self.logs.setdefault(record.event.span_id, []).append(record)
                if ending := worst_ending((endings.get(record.event.span_id), record.event.ending)):
                    endings[record.event.span_id] = ending
        for logs in self.logs.values():
            logs.sort(key=log_order)
        super().__init__(trace_id, Earlier(), outlines, endings, lost=lost)
        self.runs = {run.id: run for run in map(self.run, self.touched) if run}

    def spans(self, run: SpanRun) -> list[Placed]:
        """By their start. Its children's are not among them."""
        owned = (each for each in self.tree.changed.values() if each.owner == run.owner)
        return sorted(owned, key=lambda each: each.span.order)
