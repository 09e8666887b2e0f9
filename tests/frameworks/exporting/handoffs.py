"""The OpenAI Agents SDK."""

import asyncio

from agents import (
    Agent,
    AgentsException,
    GuardrailFunctionOutput,
    ModelSettings,
    OpenAIChatCompletionsModel,
    RunConfig,
    Runner,
    function_tool,
    input_guardrail,
    output_guardrail,
    trace,
)
from openai import APIError, AsyncOpenAI

from tests.frameworks.exporting import ANSWER, PROMPT, Forecast, request_from_another_service, scenario
from tests.frameworks.model import fail, say, use

LOOK, SAY = use("weather", city="Oslo"), say(ANSWER)


def weather(city: str) -> str:
    return "sleet"


def assistant(name="assistant", **options):
    return Agent(name, **{"model": "gpt-4o-mini", "tools": [function_tool(weather)]} | options)


def tripping(*_):
    return GuardrailFunctionOutput(None, tripwire_triggered=True)


async def drain(run):
    async for _ in run.stream_events():
        pass


@scenario(LOOK, SAY, tools=["weather"])
async def streamed():
    await drain(Runner.run_streamed(assistant(), PROMPT))


@scenario(
    SAY.but(cut_short="length"),
    ends="budget_exhausted",
    input_tokens=0,
    prompt=None,
    answer=None,
    raises=[AgentsException],
)
async def cut_off():
    await Runner.run(assistant(), PROMPT)


@scenario(SAY.but(cut_short="length"), ends="budget_exhausted")
async def cut_off_over_chat_completions():
    """Its span has no finish reason."""
    model = OpenAIChatCompletionsModel("gpt-4o-mini", AsyncOpenAI())
    await Runner.run(
        assistant(model=model, model_settings=ModelSettings(max_tokens=SAY.output_tokens)), PROMPT
    )


@scenario(LOOK, SAY, tools=["weather"], prompt=None, answer=None)
async def without_content():
    model = OpenAIChatCompletionsModel("gpt-4o-mini", AsyncOpenAI())
    await Runner.run(assistant(model=model), PROMPT, run_config=RunConfig(trace_include_sensitive_data=False))


@scenario(SAY, ends="policy_stop", calls=0, prompt=None, answer=None, raises=[AgentsException])
async def input_refused():
    await Runner.run(assistant(input_guardrails=[input_guardrail(tripping)]), PROMPT)


@scenario(ends="policy_stop", prompt=None, answer=None, raises=[AgentsException])
async def input_refused_first():
    guardrail = input_guardrail(run_in_parallel=False)(tripping)
    await Runner.run(assistant(input_guardrails=[guardrail]), PROMPT)


@scenario(SAY, ends="policy_stop", answer=None, raises=[AgentsException])
async def output_refused():
    await Runner.run(assistant(output_guardrails=[output_guardrail(tripping)]), PROMPT)


@scenario(SAY, ends="policy_stop", answer=None, raises=[AgentsException])
async def streamed_output_refused():
    await drain(Runner.run_streamed(assistant(output_guardrails=[output_guardrail(tripping)]), PROMPT))


@scenario(say("Harmless."), SAY, say("Polite."), runs=3)
async def passed_by_agents_that_guard():
    async def judge(*_):
        return GuardrailFunctionOutput((await Runner.run(assistant("judge"), "Safe?")).final_output, False)

    guards = {"input_guardrails": [input_guardrail(run_in_parallel=False)(judge)]}
    await Runner.run(assistant(output_guardrails=[output_guardrail(judge)], **guards), PROMPT)


@scenario(use("transfer_to_expert"), use("transfer_to_writer"), SAY, runs=3)
async def handed_over_twice():
    await Runner.run(assistant(handoffs=[assistant("expert", handoffs=[assistant("writer")])]), PROMPT)


@scenario(use("transfer_to_expert"), fail(), ends="error", runs=2, answer=None, raises=[APIError])
async def failed_after_a_handoff():
    await Runner.run(assistant(handoffs=[assistant("expert")]), PROMPT)


@scenario(use("ask", input="Oslo?"), fail(), SAY, runs=2, tools=["ask"], failed=["ask"])
async def outlived_its_sub_agent():
    await Runner.run(assistant(tools=[assistant("expert").as_tool("ask", "Ask the expert.")]), PROMPT)


@scenario(LOOK, SAY, ends="awaiting_input completed", tools=["weather"])
async def approved():
    agent = assistant(tools=[function_tool(weather, needs_approval=True)])
    with trace("approval"):
        paused = await Runner.run(agent, PROMPT)
        state = paused.to_state()
        state.approve(paused.interruptions[0])
        await Runner.run(agent, state)


@scenario(LOOK, tools=["weather"], ends="unknown", answer=None)
async def ended_by_its_tool():
    """Its spans are those of a run that was cancelled just after the tool."""
    await Runner.run(assistant(tool_use_behavior="stop_on_first_tool"), PROMPT)


@scenario(LOOK, LOOK, ends="budget_exhausted", tools=["weather"], answer=None, raises=[AgentsException])
async def streamed_over_its_turns():
    await drain(Runner.run_streamed(assistant(), PROMPT, max_turns=1))


@scenario(
    LOOK, ends="user_cancelled", tools=["weather"], failed=["weather"], answer=None, raises=[TimeoutError]
)
async def cancelled_in_a_tool():
    async def weather(city: str) -> str:
        limit.reschedule(0)
        return await asyncio.Future()

    async with asyncio.timeout(None) as limit:
        await Runner.run(assistant(tools=[function_tool(weather)]), PROMPT)


@scenario(say('{"sky": "sleet"}'), answer={"sky": "sleet"})
async def structured():
    await Runner.run(assistant(output_type=Forecast), PROMPT)


@scenario(SAY, ends="error", answer=None, raises=[AgentsException])
async def answer_of_the_wrong_form():
    await Runner.run(assistant(output_type=Forecast), PROMPT)


@scenario(LOOK, SAY, tools=["weather"])
async def with_a_tool_that_returns_nothing():
    def weather(city: str) -> None:
        pass

    await Runner.run(assistant(tools=[function_tool(weather)]), PROMPT)


@scenario(SAY, user="ann")
async def under_a_remote_parent():
    with request_from_another_service():
        await Runner.run(assistant(), PROMPT)
