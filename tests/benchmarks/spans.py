"""The workload as OpenTelemetry spans, and the row that sends them."""

import json
import time
from contextlib import ExitStack

from more_itertools import chunked
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.benchmarks import require
from tests.benchmarks.figures import Figure, Target, by_turns, column, middle, obstacles
from tests.benchmarks.peers.phoenix import phoenix, require_phoenix
from tests.benchmarks.report import number
from tests.benchmarks.systems import NAMESPACE, Burst
from tests.benchmarks.web import Web
from tests.benchmarks.workload import RUN_EVENTS, step_fields

EXPORT_SPANS = 500
AGENT = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "analyst"}


def span_attributes(step):
    """A step's fields under the GenAI conventions."""
    if step["kind"] == "tool":
        return {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": step["name"],
            "input.value": step["input"]["path"],
            "output.value": step["output"],
        }
    usage = {f"gen_ai.usage.{name}": count for name, count in step["usage"].items()}
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": step["model"],
        **usage,
        "output.value": step["output"],
    }


def new_provider(processor):
    resource, limits = Resource({"service.name": "bench"}), SpanLimits(max_attributes=10_000)
    provider = TracerProvider(resource=resource, span_limits=limits, shutdown_on_exit=False)
    provider.add_span_processor(processor)
    return provider


def exports_of(record, size):
    """Request bodies of `size` spans each, of all that `record` does with a tracer."""
    exporter = InMemorySpanExporter()
    record(new_provider(SimpleSpanProcessor(exporter)).get_tracer("bench"))
    return [encode_spans(part).SerializeToString() for part in chunked(exporter.get_finished_spans(), size)]


def _exports(traces):
    """A trace is an agent's span with 24 children."""

    def record(tracer):
        for _ in range(traces):
            with tracer.start_as_current_span("invoke_agent analyst", attributes=AGENT):
                for step in map(step_fields, range(RUN_EVENTS - 1)):
                    tracer.start_span(step["name"], attributes=span_attributes(step)).end()

    return exports_of(record, EXPORT_SPANS)


def _runs_once_caught_up(web):
    while (answer := web.ask(f"/api/v1/{NAMESPACE}/runs?limit=1&after=latest"))[0] != 200:
        require(b'"behind"' in answer[1], f"the runs cannot be read: {answer[1][:300]}")
    return json.loads(answer[1])["total"]


async def export_to_us(stack, system, bodies, traces, spans):
    web = Web(stack.http_url)
    before = _runs_once_caught_up(web)
    began = time.perf_counter()
    web.export(bodies)
    shown = _runs_once_caught_up(web) - before
    seconds = time.perf_counter() - began
    require(shown == traces, f"{traces:,} traces were sent, and {shown:,} are shown")
    lag_s = await system.settle()
    await system.new_lines(spans)
    return Burst(spans, seconds, lag_s)


async def otlp(lab):
    stack, system = await lab.whole_stack()
    notes, acknowledged = obstacles(lambda: require_phoenix(lab.peers)), []

    def export_here(share):
        traces = lab.size(200, share)
        return export_to_us(stack, system, _exports(traces), traces, traces * RUN_EVENTS)

    async def export_to_phoenix(share):
        traces = lab.size(20, share)
        acknowledged_s, stored_s = order("export", _exports(traces), traces * RUN_EVENTS)
        acknowledged.append(traces * RUN_EVENTS / acknowledged_s)
        return Burst(traces * RUN_EVENTS, stored_s)

    with ExitStack() as running:
        if not notes:
            order = running.enter_context(phoenix(lab.peers, lab.new_folder()))
            order("launch")
        ours, theirs = await by_turns(lab.rounds, export_here, None if notes else export_to_phoenix)
    notes.append(f"Our other projectors had caught up {number(middle(ours, 'lag_s'))} s later.")
    if theirs:
        notes.append(
            f"Phoenix does not sync (it sets SQLite's `synchronous` to `OFF`), and acknowledges "
            f"{number(max(acknowledged))}/s at best, before storing."
        )
    what, beside = "OTLP spans until they can be queried", "Arize Phoenix on SQLite"
    return [
        Figure("otlp", what, "/s", column(ours, "rate"), beside, column(theirs, "rate"), Target(75), notes)
    ]
