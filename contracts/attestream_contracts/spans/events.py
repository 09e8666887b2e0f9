"""The events of a trace's chain."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta

from attestream_contracts.log.data import Count, Data, Json, Notes, Text
from attestream_contracts.log.kind import EventType
from attestream_contracts.runs.events import Price, SpanId, Usage

SpanKind = Literal["other", "agent", "model", "tool"]
SpanStatus = Literal["unset", "ok", "error"]
Ending = Literal[
    "completed",  # with an answer
    "returned",  # with something that may or may not be one
    "handed_over",  # to another agent
    "unknown",  # without an answer, as a call does that asks for a tool
    "awaiting_input",
    "budget_exhausted",
    "policy_stop",
    "user_cancelled",
    "timed_out",
    "error",
]
TraceId = Annotated[str, Meta(pattern="^[0-9a-f]{32}$", max_length=32)]


class OtelSpan(Data, frozen=True):
    """One OpenTelemetry span. The last three fields are its content, on which no outcome or count rests."""

    trace_id: TraceId
    span_id: SpanId
    name: Text
    start_time: str
    end_time: str
    parent_span_id: SpanId | None = None
    remote_parent: bool | None = None
    """Its parent is in another process, which need not export here."""
    kind: SpanKind | None = None
    status: SpanStatus | None = None
    error_type: str | None = None
    ending: Ending | None = None
    agent: str | None = None
    tool: str | None = None
    model: str | None = None
    response_model: str | None = None
    provider: str | None = None
    usage: Usage | None = None
    call_id: str | None = None
    """The id of a model's response or of a tool call, by which a second span of that call is known."""
    tool_part: bool | None = None
    """A phase of the tool call whose span is above it."""
    recorded: bool | None = None
    """The SDK has recorded this call as a step, so the span does not count."""
    aside: bool | None = None
    """Like a guardrail or an embedding, it and the calls within it give the run no answer."""
    takes_over: bool | None = None
    """An agent that goes on with the work of the one before it, under a parent that is no agent."""
    wraps: bool | None = None
    """It is an agent only if it holds more than the one that `agent` names."""
    graph_task: str | None = None
    """The execution of a graph's node that it is part of. A span with other tasks below it is a graph."""
    service: str | None = None
    conversation: str | None = None
    labels: dict[str, str] | None = None
    run: str | None = None
    """The run that it was made in."""
    lease_s: Annotated[float, Meta(gt=0, le=10**9)] | None = None
    conventions: Count | None = None
    """The version of the tables that gave these fields."""
    input: Json = UNSET
    output: Json = UNSET
    attributes: Json = UNSET


class OtelLog(Data, frozen=True):
    """OpenTelemetry log records of one span and instant. Each field of content is `{"events": […]}`."""

    trace_id: TraceId
    span_id: SpanId
    ending: Ending | None = None
    input: Json = UNSET
    output: Json = UNSET
    attributes: Json = UNSET


class OtelLost(Data, frozen=True):
    """A trace still lacked a span when its lease ran out at `last_seq`. A later span revives it."""

    last_seq: Count


class SpanNotes(Notes, frozen=True):
    price: Price | None = None


SPAN_EVENTS = {
    "otel.span": EventType(OtelSpan, notes=SpanNotes),
    "otel.log": EventType(OtelLog),
    "otel.lost": EventType(OtelLost, "service"),
}
