"""LangGraph and LangChain."""

from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    PIIMiddleware,
    before_agent,
)
from langchain.agents.structured_output import ToolStrategy
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, RetryPolicy, interrupt

from tests.frameworks.exporting import ANSWER, PROMPT, Forecast, request_from_another_service, scenario
from tests.frameworks.model import fail, say, use

ASKED, THREAD = {"messages": [("user", PROMPT)]}, {"configurable": {"thread_id": "t"}}
LOOK, SAY = use("weather", city="Oslo"), say(ANSWER)


@tool
def weather(city: str) -> str:
    """The weather of a city."""
    return "sleet"


def chat(**options):
    return ChatOpenAI(model="gpt-4o-mini", stream_usage=True, **options)


def assistant(*tools, name="assistant", **options):
    return create_agent(chat(), tools or [weather], name=name, **options)


def in_a_row(**nodes):
    return StateGraph(MessagesState).add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))


def answer(state):
    return {"messages": [chat().invoke(state["messages"])]}


@scenario(LOOK, SAY, tools=["weather"])
async def streamed():
    async for _ in assistant().astream(ASKED, stream_mode="messages"):
        pass


@scenario(SAY.but(cut_short="length"), ends="budget_exhausted")
async def streamed_and_cut_off():
    async for _ in assistant().astream(ASKED, stream_mode="messages"):
        pass


@scenario(LOOK, SAY, ends="user_cancelled", answer=None)
async def stream_left_early():
    updates = assistant().stream(ASKED)
    next(updates)
    updates.close()


@scenario(LOOK, SAY, tools=["weather"])
async def over_responses():
    create_agent(chat(use_responses_api=True), [weather]).invoke(ASKED)


@scenario(SAY.but(cut_short="length"), ends="budget_exhausted")
async def cut_off_over_responses():
    create_agent(chat(use_responses_api=True), [weather]).invoke(ASKED)


@scenario(use("Forecast", sky="sleet"), answer={"sky": "sleet"})
async def structured():
    assistant(response_format=ToolStrategy(Forecast)).invoke(ASKED)


@scenario(use("Forecast", sky="sleet"), answer={"sky": "sleet"})
async def structured_in_a_node():
    def forecast(state):
        chat().with_structured_output(Forecast, method="function_calling").invoke(state["messages"])

    in_a_row(forecast=forecast).compile().invoke(ASKED)


@scenario(LOOK, ends="unknown", answer=None)
async def at_a_breakpoint():
    assistant(checkpointer=InMemorySaver(), interrupt_before=["tools"]).invoke(ASKED, THREAD)


@scenario(LOOK, tools=["weather"], answer="sleet")
async def with_a_direct_answer_from_a_tool():
    assistant(weather.model_copy(update={"return_direct": True})).invoke(ASKED)


@scenario(LOOK, SAY, ends="awaiting_input completed", tools=["weather"])
async def approved():
    agent = assistant(middleware=[HumanInTheLoopMiddleware({"weather": True})], checkpointer=InMemorySaver())
    agent.invoke(ASKED, THREAD)
    agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)


@scenario(SAY, ends="awaiting_input", answer=None)
async def paused_after_an_answer():
    graph = in_a_row(agent=answer, review=lambda state: interrupt("Send it?"))
    graph.compile(InMemorySaver()).invoke(ASKED, THREAD)


@scenario(LOOK, LOOK, ends="budget_exhausted", tools=["weather"], answer=None, raises=[Exception])
async def over_its_limit():
    assistant(middleware=[ModelCallLimitMiddleware(run_limit=1, exit_behavior="error")]).invoke(ASKED)


@scenario(ends="policy_stop", answer=None, raises=[Exception])
async def blocked_by_a_guardrail():
    assistant(middleware=[PIIMiddleware("city", detector="Oslo", strategy="block")]).invoke(ASKED)


@scenario(ends="unknown", answer=None)
async def turned_away_by_its_own_middleware():
    @before_agent(can_jump_to=["end"])
    def refuse(state, runtime):
        return {"messages": [("ai", "Not that.")], "jump_to": "end"}

    assistant(middleware=[refuse]).invoke(ASKED)


@scenario(LOOK, LOOK, ends="budget_exhausted", tools=["weather"], answer=None)
async def ended_at_its_limit():
    assistant(middleware=[ModelCallLimitMiddleware(run_limit=1)]).invoke(ASKED)


@scenario(use("ask_agent", question="Oslo?"), LOOK, say("Wet."), SAY, runs=2, tools=["ask_agent", "weather"])
async def agent_as_tool():
    @tool
    def ask_agent(question: str) -> str:
        """Ask the expert."""
        return assistant(name="expert").invoke({"messages": [("user", question)]})["messages"][-1].content

    assistant(ask_agent).invoke(ASKED)


@scenario(LOOK, say("Wet."), SAY, runs=3, tools=["weather"])
async def agents_as_nodes():
    in_a_row(finder=assistant(name="finder"), writer_agent=assistant(name="writer")).compile().invoke(ASKED)


@scenario(use("transfer"), SAY, runs=3, tools=["transfer"])
async def handed_over():
    @tool
    def transfer() -> Command:
        """Hand over to the expert."""
        return Command(goto="expert", graph=Command.PARENT)

    graph = StateGraph(MessagesState).add_node("triage", assistant(transfer, name="triage"))
    graph.add_node("expert", assistant(name="expert")).add_edge(START, "triage").compile().invoke(ASKED)


@scenario(fail(500), SAY)
async def retried():
    graph = StateGraph(MessagesState).add_edge(START, "agent")
    graph.add_node("agent", answer, retry_policy=RetryPolicy(0, jitter=False, retry_on=Exception))
    graph.compile(name="retrying").invoke(ASKED)


@scenario(SAY, SAY, ends="completed completed", user="ann")
async def twice_under_a_remote_parent():
    with request_from_another_service():
        assistant().invoke(ASKED)
        assistant().invoke(ASKED)


@scenario(SAY)
async def a_chain_and_no_graph():
    (chat() | (lambda message: message.content)).invoke(PROMPT)
