"""All of a span that its trace's runs depend on. None of it is content, so no erasure changes a run."""

import msgspec

from attestream_contracts.log.entry import Record
from attestream_contracts.runs.events import Price, Usage
from attestream_contracts.spans.conventions.endings import CONTROL_FLOW
from attestream_contracts.spans.conventions.reading import as_read_now
from attestream_contracts.spans.events import Ending, OtelSpan, SpanKind, SpanNotes, SpanStatus
from attestream_contracts.times import parse_time

JOINED_RUN = "attestream.run"
"""The key under which the run that a span was made in travels among its labels, and by their rules."""


class Outline(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    id: str
    parent: str | None
    kind: SpanKind
    name: str
    """Of its agent or tool, or else its own."""
    start: str
    end: str
    """Both are time keys."""
    status: SpanStatus = "unset"
    service: str | None = None
    labels: dict[str, str] = {}
    ending: Ending | None = None
    model: str | None = None
    usage: Usage | None = None
    call_id: str | None = None
    graph_task: str | None = None
    error_type: str | None = None
    flags: tuple[str, ...] = ()
    tool_part: bool = False
    remote_parent: bool = False
    recorded: bool = False
    aside: bool = False
    takes_over: bool = False
    price: Price | None = None
    wraps: bool = False

    @property
    def order(self) -> str:
        """Sorts spans by their start. Their end and id break a tie, so that their arrival never does."""
        return self.start + self.end + self.id

    @property
    def failed(self) -> bool:
        """Only an explicit `ok` outweighs an error that the span recorded."""
        raised = self.status == "error" or (self.status == "unset" and self.error_type is not None)
        return raised and self.ending not in CONTROL_FLOW

    @property
    def series(self) -> str | None:
        """What it shares with the spans that it may repeat, or take over from.

        Some providers number tool calls anew in each response, so those are compared only with siblings.
        """
        if self.kind == "model":
            return self.call_id and f"model {self.call_id}"
        if self.kind == "tool":
            return self.call_id and f"tool {self.parent} {self.call_id} {self.name}"
        return self.parent and f"agent {self.parent}" if self.kind == "agent" else None


def outline_of(record: Record, span: OtelSpan) -> Outline:
    span, start = as_read_now(record, span), parse_time(span.start_time).key
    labels = {"conversation": span.conversation, **(span.labels or {}), JOINED_RUN: span.run}
    name = span.agent if span.kind == "agent" or span.wraps else span.tool if span.kind == "tool" else None
    return Outline(
        span.span_id,
        span.parent_span_id,
        span.kind or "other",
        name or span.name,
        start,
        max(start, parse_time(span.end_time).key),
        span.status or "unset",
        span.service,
        {name: value for name, value in labels.items() if value},
        span.ending,
        span.model,
        None if span.recorded else span.usage,
        span.call_id,
        span.graph_task,
        span.error_type,
        record.notes.flags,
        bool(span.tool_part),
        bool(span.remote_parent and span.parent_span_id),
        bool(span.recorded),
        bool(span.aside),
        bool(span.takes_over),
        record.notes.price if isinstance(record.notes, SpanNotes) and not span.recorded else None,
        bool(span.wraps),
    )
