"""What the ledger asks of a span, and the ids of the read-only runs that spans give."""

import re
from collections.abc import Generator, Mapping

from msgspec import Raw

from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.log.data import NO_NOTES, Flag, NamespaceSettings, Notes
from attestream_contracts.log.entry import Record
from attestream_contracts.log.kind import Facts, Found, Need, Submission, check_ids
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.runs.contract import Call, step_breaches
from attestream_contracts.runs.cost import price_call
from attestream_contracts.runs.events import RunAnnotated, RunStarted
from attestream_contracts.runs.fold import Run
from attestream_contracts.spans.conventions.reading import read_if_unread
from attestream_contracts.spans.events import OtelLog, OtelLost, OtelSpan, SpanNotes
from attestream_contracts.times import parse_time

SPAN_SOURCE = "otlp"
"""Every span has this source and its span id as its id, so a chain holds it once, whichever way it came."""
BREACHES_OF_SPANS = (Flag.TOOL_BLOCKED, Flag.MODEL_BLOCKED, Flag.UNAPPROVED_TOOL)
"""They also flag the run that the span was made in."""

_RUN_ID = re.compile("otel-([0-9a-f]{32})(?:-[0-9a-f]{16})?")
_TRACEPARENT = re.compile(
    rb'"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}["-]'
)
_AS_SENT = ("parent_span_id", "name", "start_time", "end_time")


def span_run_id(trace_id: str, agent_span_id: str | None) -> str:
    """The run of an agent span, or with no span id the run of the trace itself."""
    return f"otel-{trace_id}-{agent_span_id}" if agent_span_id else f"otel-{trace_id}"


def trace_of_run(run_id: str) -> str | None:
    """The trace that gives a run with this id. None for an ordinary run."""
    match = run_id.startswith("otel-") and _RUN_ID.fullmatch(run_id)
    return match[1] if match else None


def chain_of_run(run_id: str) -> str:
    return f"otel/{trace}" if (trace := trace_of_run(run_id)) else f"run/{run_id}"


def owner_of_run(run_id: str) -> str:
    """The agent span in the id of a run that a trace gives. Empty for the run of the trace itself."""
    return run_id.removeprefix("otel-").partition("-")[2]


def trace_named_in(attributes: Mapping[str, Raw]) -> str | None:
    """By an event's `traceparent`. One that is malformed names none, as W3C Trace Context has it."""
    found = _TRACEPARENT.match(bytes(attributes.get("traceparent", b"")))
    return found[1].decode() if found else None


def check_not_read_only(sent: Submission) -> None:
    """These ids are taken whether or not their spans have come, so no ordinary run can ever have one."""
    check_writable(sent.chain.id)
    if isinstance(start := sent.event, RunStarted) and start.parent and start.parent.relation != "spawned":
        check_continuable(start.parent.run)


def check_writable(run_id: str) -> None:
    if trace_of_run(run_id):
        raise Refused(
            Code.RUN_READ_ONLY,
            f"run {quoted(run_id)} is made from OpenTelemetry spans, and takes no events and no cancel "
            "request; stop its program where it runs, or record into a run with another id",
        )


def check_continuable(run_id: str) -> None:
    if trace_of_run(run_id):
        raise Refused(
            Code.RUN_READ_ONLY,
            f"run {quoted(run_id)} is made from OpenTelemetry spans, and has no contract to continue; "
            "start a new run, with parent.relation 'spawned' if it belongs under this one",
        )


def check_trace(chain: ChainName, event: OtelSpan | OtelLog) -> None:
    if chain.id != event.trace_id:
        raise Refused(Code.WRONG_CHAIN, f"this event belongs on the subject otel/{event.trace_id}")


def check_span(chain: ChainName, span: OtelSpan, event_id: str | None, source: str | None) -> None:
    check_trace(chain, span)
    if event_id not in (None, span.span_id) or source not in (None, SPAN_SOURCE):
        raise Refused(
            Code.INVALID_EVENT,
            f"a span's id is its span_id, and its source is {SPAN_SOURCE!r}; leave both out",
        )
    check_ids("otel.span", {"run": span.run})
    parse_time(span.start_time)
    parse_time(span.end_time)


def identify_span(sent: Submission) -> None:
    if isinstance(span := sent.event, OtelSpan):
        check_span(sent.chain, span, sent.id or None, sent.source or None)
        sent.id, sent.source = span.span_id, SPAN_SOURCE
        read_if_unread(sent)
    elif isinstance(sent.event, OtelLog):
        check_trace(sent.chain, sent.event)


def is_read_anew(sent: Submission, record: Record) -> bool:
    """So that a file which an earlier release imported adds nothing, and meets no refusal."""
    new, old = sent.event, record.event
    if not (isinstance(new, OtelSpan) and isinstance(old, OtelSpan)) or new.conventions == old.conventions:
        return False
    return all(getattr(new, field) == getattr(old, field) for field in _AS_SENT)


def last_seq(_: int, record: Record) -> int:
    """All that the ledger remembers of a trace."""
    return record.entry.seq


def gather_terms(_: int, sent: Submission) -> Generator[Need, Found, Run | None] | None:
    """A call that only a span shows is held to the contract of the run that it was made in."""
    span = sent.event
    if isinstance(span, OtelSpan) and span.run and span.kind in ("tool", "model") and not span.recorded:
        return _run_of(span, ChainName(sent.chain.namespace, "run", span.run))
    return None


def _run_of(span: OtelSpan, name: ChainName) -> Generator[Need, Found, Run | None]:
    run: Run | None = (yield Need(name, lambda run: run is not None and not _is_unapproved(span, run))).state
    return run


def _is_unapproved(span: OtelSpan, run: Run) -> bool:
    """A rerun may have answered the call from its record."""
    tool, tools = span.tool or span.name, run.terms.tools
    if span.kind != "tool" or run.is_dry or not (tools and run.gate and tool in (tools.approve or ())):
        return False
    return not run.gate.accounts_for(tool, has_failed=span.status == "error" or span.error_type is not None)


def decide_span(seq: int, sent: Submission, facts: Facts) -> Notes:
    span = sent.event
    if isinstance(span, OtelLost) and (span.last_seq != seq or not seq):
        message = f"trace {sent.chain.id} is not lost: its chain does not end at entry {span.last_seq}"
        raise Refused(Code.RUN_NOT_LOST, message)
    if isinstance(span, RunAnnotated) and not seq:
        raise Refused(
            Code.RUN_NOT_STARTED, f"no span of trace {quoted(sent.chain.id)} has come; send this after them"
        )
    if not isinstance(span, OtelSpan):
        return NO_NOTES
    blocked = facts.settings.blocked_models
    flags = _breaches(span, facts) if blocked or facts.gathered else ()
    used = NamespaceSettings(blocked_models=blocked) if blocked and Flag.MODEL_BLOCKED in flags else None
    models, at = (span.response_model, span.model), parse_time(span.start_time) if span.usage else None
    return SpanNotes(flags, settings=used, price=price_call(span.usage, models, span.provider, at, facts))


def _breaches(span: OtelSpan, facts: Facts) -> tuple[Flag, ...]:
    if span.kind == "model" and span.model:
        call = Call(span.model, "model", span.model, False, 0, 0)
    elif span.kind == "tool" and not span.tool_part and span.ending != "awaiting_input":
        call = Call(span.tool or span.name, "tool", None, False, 0, 0)
    else:
        return ()
    run: Run | None = facts.gathered
    breaches = step_breaches(run.terms if run else RunStarted(), call, facts.settings)
    flags = tuple(each.flag for each in breaches if each.flag in BREACHES_OF_SPANS)
    return (*flags, Flag.UNAPPROVED_TOOL) if run and _is_unapproved(span, run) else flags
