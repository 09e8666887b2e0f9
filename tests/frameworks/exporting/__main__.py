"""Runs every scenario, exports to where the OTEL_ variables say, and prints what each really did."""

import asyncio
import json
import os
from contextlib import suppress

import agents
from openinference.instrumentation.langchain import LangChainInstrumentor
from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from pydantic_ai import Agent

from tests.frameworks.exporting import ANSWER, PROMPT, SCENARIOS, graphs, handoffs, typed  # noqa: F401
from tests.frameworks.model import MockModel


class Labelling(SpanProcessor):
    scenario = ""

    def on_start(self, span, parent_context=None):
        span.set_attribute("attestream.label.scenario", self.scenario)


async def run_all(model, labelling):
    truths = {}
    for name, (program, replies, truth) in SCENARIOS.items():
        labelling.scenario = name
        model.script(*replies)
        with suppress(*truth.pop("raises", ())):
            await asyncio.create_task(program())
        usual = {"runs": len(truth["ends"]), "tools": [], "failed": [], "prompt": PROMPT, "answer": ANSWER}
        calls = len(model.requests)
        answered = sum(reply.status == 200 for reply in replies[:calls])
        truths[name] = usual | {"calls": calls, "input_tokens": 100 * answered} | truth
    return truths


provider = TracerProvider()
provider.add_span_processor(labelling := Labelling())
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)

LangChainInstrumentor().instrument()
agents.set_trace_processors([])  # without the one that uploads to OpenAI
agents.set_tracing_disabled(False)
OpenAIAgentsInstrumentor().instrument()
Agent.instrument_all()

with MockModel() as mock:
    os.environ["OPENAI_BASE_URL"] = mock.url
    print(json.dumps(asyncio.run(run_all(mock, labelling))))
provider.shutdown()
