"""A span in its tree: what it takes from the spans around it, and what it tells those above."""

from itertools import islice
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from attestream_contracts.log.data import Flag
from attestream_contracts.runs.cost import Spent, priced, spent_on
from attestream_contracts.runs.events import Price, StepKind, StepStatus, Usage
from attestream_contracts.spans.conventions.reading import MAX_LABELS
from attestream_contracts.spans.events import Ending
from attestream_contracts.spans.outline import Outline

NO_AGENT = ""
"""The owner of the spans that lie outside every agent."""
_MODEL_CALL, _FAILED_PART, _COST = "call", "failed part", "cost_usd"


class Reports(NamedTuple):
    """What a span and those below it report: names of the figures of `Usage`, and the two marks above."""

    anywhere: set[str]
    within_call: set[str]
    """Leaving out tools and agents, with all that is below them."""


class Inside(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What encloses a span, up to the nearest agent."""

    labels: dict[str, str] = {}
    aside: bool = False
    """A tool or a guardrail, whose calls are not the run's own turns."""
    tool: str | None = None
    """The id of the nearest call, if that is a tool's."""
    ending: Ending | None = None
    """That of the nearest call, if that is a model's."""
    failure: str | None = None
    """The id of the nearest span that failed."""
    in_agent: bool = False
    """At any height, a span whose own kind is `agent`."""
    paid: Literal["call", "all"] | None = None
    """At any height, a span's cost covers the model call that this is part of, or all below that span."""


class Placed(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    span: Outline
    above: str | None = None
    """Its parent, or for an orphan the nearest span that is known to enclose it."""
    agent: str = NO_AGENT
    """The nearest agent above it, or the one that it takes over from."""
    orphan: bool = False
    """Its parent has not come, or a cycle is cut here."""
    rooted: bool = False
    """Its parents lead to a root. Once they do, no later span changes what is above it."""
    inside: Inside = Inside()
    below: dict[str, int] = {}
    within_call: dict[str, int] = {}
    """How many of the spans directly below it make each report. Counts, since an orphan can move away."""
    previous: str | None = None
    """The span before it in its series."""
    repeats: tuple[str, ...] | None = None
    """If another span stands for its call: the figures that this other one has."""
    is_graph: bool = False
    cycle: str | None = None
    """If its parents lead into a cycle: the lowest `order` among them and itself."""
    paid_by_next: bool = False
    """The span that repeats its call has the cost."""

    @property
    def is_agent(self) -> bool:
        return self.span.kind == "agent" or self.is_graph

    @property
    def owner(self) -> str:
        """The agent whose run it belongs to, which may be itself."""
        return self.span.id if self.is_agent else self.agent

    @property
    def lacks_parent(self) -> bool:
        return self.orphan and not self.span.remote_parent

    @property
    def flags(self) -> tuple[str, ...]:
        return (*self.span.flags, Flag.PARENT_ABSENT) if self.lacks_parent else self.span.flags

    @property
    def labels(self) -> dict[str, str]:
        return self.inside.labels | self.span.labels

    @property
    def kind(self) -> StepKind:
        """Of model spans that wrap each other, the innermost is the call. A tool that paused has not run."""
        span = self.span
        if span.recorded or self.repeats is not None:
            return "note"
        if span.kind == "model" and _MODEL_CALL not in self.within_call:
            return "model"
        return "tool" if span.kind == "tool" and span.ending != "awaiting_input" else "note"

    @property
    def failed(self) -> bool:
        if self.span.kind == "tool" and self.span.status == "unset" and _FAILED_PART in self.within_call:
            return True
        return self.span.failed

    def status(self, last_turn: str) -> StepStatus:
        """Given when its run's last turn began. A tool without a result did run if a turn followed it."""
        span = self.span
        held_back = span.kind == "tool" and span.ending == "unknown" and last_turn < span.end
        if self.failed:
            return "failed"
        return "attempted" if held_back or span.ending == "awaiting_input" else "completed"

    @property
    def ending(self) -> Ending | None:
        """A model call that does not say how it ended takes that from another span of the same call."""
        if self.failed and self.span.ending in (None, "completed", "unknown"):
            return "error"
        if self.span.kind == "model" and self.span.ending in (None, "returned"):
            return self.inside.ending or self.span.ending
        return self.span.ending

    @property
    def usage(self) -> Usage | None:
        """The part of its usage that no span below it repeats, as enclosing spans do with their calls'.

        A tool or agent under a model call is what that call asked for: its tokens are others.
        """
        usage, inner = self.span.usage, self.within_call if self.span.kind == "model" else self.below
        if usage is None or not (inner or self.repeats):
            return usage
        own, elsewhere = figures(usage), inner.keys() | set(self.repeats or ())
        if own and own <= elsewhere:
            return None
        return replace(usage, **dict.fromkeys(own & elsewhere))

    @property
    def _paid_from_above(self) -> Literal["call", "all"] | None:
        is_another_call = self.inside.paid == "call" and (self.is_agent or self.span.kind == "tool")
        return None if is_another_call else self.inside.paid

    @property
    def is_paid_for(self) -> bool:
        """Another span of its call, or one around it, has the cost."""
        inner = self.within_call if self.span.kind == "model" else self.below
        return bool(
            self._paid_from_above or self.paid_by_next or _COST in inner or _COST in (self.repeats or ())
        )

    @property
    def price(self) -> Price | None:
        """The ledger's price counts where all the span's tokens do, and only for want of another cost."""
        own, counted = self.span.usage, self.span.price and self.usage
        if not (own and counted) or self.is_paid_for:
            return None
        is_whole = (own.input_tokens, own.output_tokens) == (counted.input_tokens, counted.output_tokens)
        return self.span.price if is_whole else None

    @property
    def pays(self) -> bool:
        return bool(self.span.usage and (self.price or ((usage := self.usage) and usage.cost_usd)))

    @property
    def spent(self) -> Spent:
        spent = spent_on(priced(self.usage, self.price), self.kind == "model")
        return spent._replace(unpriced_calls=0) if spent.unpriced_calls and self.is_paid_for else spent

    def reports(self) -> Reports:
        span, is_repeat = self.span, self.repeats is not None
        own = figures(span.usage).difference(self.repeats or ())
        if span.kind == "model" and not is_repeat:
            own.add(_MODEL_CALL)
        if span.kind == "tool":
            return Reports(own.union(self.below), {_FAILED_PART} if is_repeat and self.failed else set())
        return Reports(own.union(self.below), set() if self.is_agent else own.union(self.within_call))

    def enclosure(self) -> Inside:
        """What the spans directly below it are inside of."""
        span, inside = self.span, self.inside
        paid = self._paid_from_above
        if paid != "all" and (self.paid_by_next or self.pays):
            paid = "call" if span.kind == "model" else "all"
        if self.is_agent:
            return Inside(in_agent=inside.in_agent or span.kind == "agent", paid=paid)
        is_call = span.kind != "other" and not span.tool_part
        labels = span.labels | inside.labels | span.labels if span.labels else inside.labels
        return Inside(
            dict(islice(labels.items(), MAX_LABELS)) if len(labels) > MAX_LABELS else labels,
            inside.aside or span.aside or span.kind == "tool",
            (span.id if span.kind == "tool" else None) if is_call else inside.tool,
            self.ending if span.kind == "model" else None if is_call else inside.ending,
            span.id if span.failed else inside.failure,
            inside.in_agent,
            paid,
        )


def figures(usage: Usage | None) -> set[str]:
    return {name for name, figure in asdict(usage).items() if figure} if usage else set()
