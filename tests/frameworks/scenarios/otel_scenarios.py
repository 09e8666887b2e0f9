"""An integration beside the framework's usual instrumentation, which exports to the gateway."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import agents
import pydantic_ai
import pytest
from openinference.instrumentation.langchain import LangChainInstrumentor
from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from attestream import BoundExceeded, received
from attestream.integrations import otel
from attestream.transport.home import Home
from tests.frameworks.model import say, use
from tests.frameworks.scenarios.drivers import EACH_FRAMEWORK, ending, forbidden, get_weather

CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o", "gen_ai.usage.input_tokens": 7}


@pytest.fixture
def provider(ledger):
    gateway = Home(Path(os.environ["ATTESTREAM_HOME"])).addresses().http_url
    exporter = OTLPSpanExporter(f"{gateway}/v1/traces", headers={"Attestream-Namespace": ledger.namespace})
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    otel.instrument(provider)
    yield provider
    provider.shutdown()


@pytest.fixture
def instrumented(provider):
    LangChainInstrumentor().instrument(tracer_provider=provider)
    agents.set_trace_processors([])  # nothing is uploaded to OpenAI
    OpenAIAgentsInstrumentor().instrument(tracer_provider=provider)
    agents.set_tracing_disabled(False)
    pydantic_ai.Agent.instrument_all(pydantic_ai.InstrumentationSettings(tracer_provider=provider))
    yield provider
    pydantic_ai.Agent.instrument_all(False)
    agents.set_tracing_disabled(True)
    OpenAIAgentsInstrumentor().uninstrument()
    LangChainInstrumentor().uninstrument()


def calls_in(ledger):
    found = (step for run in ledger.runs() for step in ledger.steps(run.id))
    return sorted(step["kind"] for step in found if step["kind"] != "note")


def span(provider, name, attributes):
    provider.get_tracer("a.library").start_span(name, attributes=attributes).end()


@pytest.mark.parametrize("driver", EACH_FRAMEWORK, ids=str)
def test_a_call_counts_once(ledger, model, instrumented, driver):
    model.script(use("get_weather", city="Oslo"), say("Sunny."))
    with ledger.run() as run:
        driver.ask(driver.agent(get_weather))
    assert ledger.flush()
    assert instrumented.force_flush()
    assert [child.chain.partition("/")[0] for child in ledger.runs(parent=run.id)] == ["otel"]
    total = ledger.get_run(run.id).tree_usage
    assert (calls_in(ledger), total.input_tokens, total.unpriced_calls) == (
        ["model", "model", "tool"],
        200,
        0,
    )


@pytest.mark.parametrize("driver", EACH_FRAMEWORK, ids=str)
def test_the_span_of_a_tool_that_was_refused_flags_nothing(ledger, model, instrumented, driver):
    model.script(use("refund", order="A1"))
    with pytest.raises(BoundExceeded), ledger.run(block_tools=["refund"]) as run:
        driver.ask(driver.agent(forbidden))
    assert ledger.flush()
    assert instrumented.force_flush()
    assert ending(ledger, run) == ("tool_blocked",)


@pytest.mark.parametrize("driver", EACH_FRAMEWORK, ids=str)
def test_a_model_that_only_a_span_tells_of_still_counts(ledger, model, provider, driver):
    def get_weather(city: str):
        """The weather in a city."""
        span(provider, "chat", CHAT)
        return "sunny"

    model.script(use("get_weather", city="Oslo"), say("Sunny."))
    with ledger.run() as run:
        driver.ask(driver.agent(get_weather))
    assert provider.force_flush()
    assert ledger.get_run(run.id).tree_usage.input_tokens == 207


@pytest.mark.parametrize("driver", EACH_FRAMEWORK, ids=str)
def test_the_spans_of_a_rerun_are_not_exported(ledger, model, instrumented, driver):
    def counted():
        assert instrumented.force_flush()
        return [run.id for run in ledger.runs() if not run.is_dry]

    model.script(use("get_weather", city="Oslo"), say("Sunny."))
    driver.ask(agent := driver.agent(get_weather))
    before, [original] = counted(), [run for run in ledger.runs() if run.chain.startswith("run/")]
    with ledger.rerun(original.id):
        driver.ask(agent)
    with ledger.rerun(original.id), ThreadPoolExecutor(1) as pool:
        pool.submit(driver.ask, agent).result()
    assert counted() == before


def test_the_span_of_real_work_in_a_rerun_counts(ledger, provider):
    search = ledger.tool("search")(lambda: span(provider, "chat", CHAT))
    with ledger.run() as original:
        search()
    with ledger.rerun(original.id, let_run=["search"]) as rerun, ledger.run():
        search()
    span(provider, "chat", CHAT)
    assert provider.force_flush()
    assert ledger.get_run(rerun.run.id).tree_usage.input_tokens == 7
    assert sum(run.usage.input_tokens for run in ledger.runs()) == 21


def test_a_span_inside_a_model_call_is_that_call(ledger, provider):
    with ledger.run() as run, run.model("gpt-4o") as call:
        span(provider, "chat", CHAT)
        call.usage = {"input_tokens": 7}
    assert provider.force_flush()
    assert (calls_in(ledger), ledger.get_run(run.id).tree_usage.input_tokens) == (["model"], 7)


def test_a_blocked_tool_that_only_a_span_tells_of_flags_the_run(ledger, provider):
    with ledger.run(block_tools=["rm"]) as run, received(run.headers["Attestream-Run"]):
        span(provider, "execute_tool rm", {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "rm"})
    assert ledger.flush()
    assert provider.force_flush()
    assert ending(ledger, run) == ("completed", "tool_blocked")


def test_without_a_provider_it_says_so():
    with pytest.raises(TypeError, match="no tracer provider yet"):
        otel.instrument()
