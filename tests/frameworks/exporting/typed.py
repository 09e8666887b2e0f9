"""Pydantic AI."""

import asyncio

from pydantic_ai import Agent, ApprovalRequired, DeferredToolRequests, ModelRetry, RunContext
from pydantic_ai.exceptions import AgentRunError

from tests.frameworks.exporting import ANSWER, PROMPT, Forecast, request_from_another_service, scenario
from tests.frameworks.model import say, use

LOOK, SAY = use("weather", city="Oslo"), say(ANSWER)


def weather(city: str) -> str:
    return "sleet"


def assistant(*tools, name="assistant", **options):
    return Agent("openai-chat:gpt-4o-mini", name=name, tools=tools or [weather], **options)


@scenario(LOOK, SAY, tools=["weather"])
async def streamed():
    async with assistant().run_stream(PROMPT) as run:
        await run.get_output()


@scenario(SAY, ends="unknown", input_tokens=0, answer=None)
async def stream_left_early():
    async with assistant().run_stream(PROMPT):
        pass


@scenario(SAY.but(cut_short="length"), ends="budget_exhausted")
async def cut_off():
    await assistant().run(PROMPT)


@scenario(use("final_result", sky="sleet"), answer={"sky": "sleet"})
async def structured():
    await assistant(output_type=Forecast).run(PROMPT)


@scenario(SAY, SAY, ends="error", answer=None, raises=[AgentRunError])
async def answer_refused():
    def refuse(output: str) -> str:
        raise ModelRetry("Say more.")

    agent = assistant()
    agent.output_validator(refuse)
    await agent.run(PROMPT)


@scenario(use("ask", question="Oslo?"), LOOK, say("Wet."), SAY, runs=2, tools=["ask", "weather"])
async def delegated():
    async def ask(context: RunContext, question: str) -> str:
        return (await assistant(name="expert").run(question, usage=context.usage)).output

    await assistant(ask).run(PROMPT)


@scenario(
    use("ask", question="Oslo?"),
    say("Wet."),
    ends="user_cancelled",
    runs=2,
    tools=["ask"],
    failed=["ask"],
    answer=None,
    raises=[TimeoutError],
)
async def cancelled_after_its_sub_agent_answered():
    async def ask(question: str) -> str:
        await assistant(name="expert").run(question)
        limit.reschedule(0)
        return await asyncio.Future()

    async with asyncio.timeout(None) as limit:
        await assistant(ask).run(PROMPT)


@scenario(use("refund"), SAY, ends="awaiting_input completed", tools=["refund"])
async def approved():
    def refund(context: RunContext) -> str:
        if not context.tool_call_approved:
            raise ApprovalRequired
        return "refunded"

    agent = assistant(refund, output_type=[str, DeferredToolRequests])
    paused = await agent.run(PROMPT)
    results = paused.output.build_results(approve_all=True)
    await agent.run(message_history=paused.all_messages(), deferred_tool_results=results)


@scenario(SAY, user="ann")
async def under_a_remote_parent():
    with request_from_another_service():
        await assistant().run(PROMPT)
