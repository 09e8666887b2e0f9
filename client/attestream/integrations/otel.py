"""OpenTelemetry: a span processor that ties each span to the run in which it starts."""

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Span, SpanProcessor, TracerProvider

from attestream.context import enclosing, model_call
from attestream.integrations.invocation import switched_on

__all__ = ["RunSpanProcessor", "instrument"]


def instrument(provider: TracerProvider | None = None) -> None:
    """Add the processor to a provider, or else to the global one. Exporting stays yours to set up."""
    chosen = provider or trace.get_tracer_provider()
    if not hasattr(chosen, "add_span_processor"):
        raise TypeError("there is no tracer provider yet; pass one, or call trace.set_tracer_provider first")
    chosen.add_span_processor(RunSpanProcessor())


class RunSpanProcessor(SpanProcessor):
    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        for reference, run in enclosing():
            span.set_attribute("attestream.run", getattr(run, "id", reference.id))
            break
        if _is_recorded_as_step(span):
            span.set_attribute("attestream.recorded", True)


def _is_recorded_as_step(span: Span) -> bool:
    """It lies inside a model call of the SDK's, or tells of a framework whose calls the SDK records."""
    if (marker := model_call.get()) and marker.is_open:
        return True
    if (span.attributes or {}).get("gen_ai.operation.name") == "embeddings":  # no framework has a hook for it
        return False
    library = span.instrumentation_scope.name if span.instrumentation_scope else ""
    return any(part in library for integration in switched_on for part in integration.span_scopes)
