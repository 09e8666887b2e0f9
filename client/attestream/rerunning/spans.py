"""A rerun's OpenTelemetry spans would tell of calls that were never made, so they are not sampled."""

from collections.abc import Callable
from secrets import randbits

from attestream.rerunning.script import Script


def withhold_spans(script: Script) -> Callable[[], object]:
    """Make an unsampled span current, whose choice a sampler follows. Returns what undoes that."""
    try:
        from opentelemetry import context, trace
    except ImportError:
        return lambda: None

    unsampled = trace.SpanContext(randbits(128), randbits(64), is_remote=False)

    class Parent(trace.NonRecordingSpan):
        def get_span_context(self) -> trace.SpanContext:
            """Where real work may be done, a span begins a trace of its own."""
            return trace.INVALID_SPAN_CONTEXT if script.allows("spans") else unsampled

    token = context.attach(trace.set_span_in_context(Parent(unsampled)))
    return lambda: context.detach(token)
