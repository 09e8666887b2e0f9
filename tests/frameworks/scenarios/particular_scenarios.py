"""What only one framework has."""

import asyncio
import json
from contextlib import suppress
from contextvars import Context
from typing import TypedDict

import agents
import openai
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware, ToolCallLimitMiddleware
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, create_react_agent, tools_condition
from langgraph.types import Command, interrupt
from pydantic_ai.capabilities import WebSearch
from pydantic_ai.models.fallback import FallbackModel

from attestream import BoundExceeded, current_run
from attestream.budgets import Question
from tests.frameworks.model import Reply, fail, say, use
from tests.frameworks.scenarios.drivers import LangGraph, OpenAIAgents, ending, get_weather, refund, steps
from tests.support import wait_until

THREAD = {"configurable": {"thread_id": "t1"}}
HELLO = {"messages": "Hello"}


def chat(name="gpt-4o"):
    return ChatOpenAI(model=name, stream_usage=True)


def graph_of(tool, handle_tool_errors=False, **options):
    model = chat().bind_tools([tool])
    graph = StateGraph(MessagesState).add_edge(START, "agent").add_edge("tools", "agent")
    graph.add_node("agent", lambda state: {"messages": model.invoke(state["messages"])})
    graph.add_node("tools", ToolNode([tool], handle_tool_errors=handle_tool_errors))
    return graph.add_conditional_edges("agent", tools_condition).compile(InMemorySaver(), **options)


def asks_first(order: str):
    """Refund an order."""
    return f"refunded: {interrupt(f'Refund {order}?')}"


@pytest.mark.parametrize("decorated", [False, True])
def test_an_interrupt_in_a_tool_is_no_failure_and_costs_no_call(ledger, model, decorated):
    model.script(use("asks_first", order="A1"), say("Refunded."))
    graph = graph_of(ledger.tool(asks_first) if decorated else asks_first)
    with ledger.run(max_tool_calls=1) as run:
        graph.invoke(HELLO, THREAD)
        assert steps(ledger, run) == ["gpt-4o completed", "asks_first planned"]
        graph.invoke(Command(resume="yes"), THREAD)
    assert steps(ledger, run) == ["gpt-4o completed", "asks_first completed", "gpt-4o completed"]
    assert ending(ledger, run) == ("completed",)


def test_an_interrupt_leaves_a_nodes_own_run_waiting_and_no_graph_without_a_thread_takes_it_up(ledger):
    def graph(node):
        return StateGraph(MessagesState).add_node("n", node).add_edge(START, "n").compile()

    graph(ledger.agent(lambda _: interrupt("Go on?"))).invoke(HELLO)
    graph(lambda _: None).invoke(HELLO)
    assert [(run.stop_reason, run.relation) for run in ledger.runs()] == [
        ("completed", None),
        ("awaiting_input", "spawned"),
        ("awaiting_input", None),
    ]


async def test_the_event_loop_runs_while_a_call_waits_for_the_ledger(ledger, model, monkeypatch):
    async def get_weather(city: str):
        """The weather in a city."""
        return "sunny"

    monkeypatch.setattr(Question, "wait", lambda _: pytest.fail("the event loop is held up"))
    model.script(use("get_weather", city="Oslo"), say("Sunny."))
    async with ledger.run(max_tokens=1000) as run:
        assert run.headers  # from now on, tool calls ask the ledger too
        await create_agent(chat(), [get_weather]).ainvoke(HELLO)
    assert steps(ledger, run) == ["gpt-4o completed", "get_weather completed", "gpt-4o completed"]


def test_a_breakpoint_is_a_pause_and_the_thread_is_the_conversation(ledger, model):
    model.script(use("refund", order="A1"), say("Refunded."))
    graph = graph_of(refund, interrupt_before=["tools"])
    graph.invoke(HELLO, THREAD)
    graph.invoke(None, THREAD)
    second, first = ledger.runs()
    assert (first.stop_reason, first.labels) == ("awaiting_input", {"conversation": "t1"})
    assert (second.stop_reason, second.parent, second.result) == ("completed", first.id, "Refunded.")


def test_a_subgraph_is_a_child_and_its_pause_is_its_parents(ledger, model):
    model.script(use("asks_first", order="A1"), say("Refunded."))
    clerk = create_agent(chat(), [asks_first], name="clerk")
    graph = StateGraph(MessagesState).add_node("desk", clerk).add_edge(START, "desk").compile(InMemorySaver())
    with ledger.run() as run:
        graph.invoke(HELLO, THREAD)
        graph.invoke(Command(resume="yes"), THREAD)
    children = [(each.role, each.stop_reason, each.summary) for each in ledger.runs(parent=run.id)]
    assert children == [("clerk", "completed", None), ("clerk", "awaiting_input", "Refund A1?")]
    assert ending(ledger, run) == ("completed",)


def test_a_call_beside_an_interrupt_is_not_put_off(ledger, model):
    def once_paused():
        wait_until(lambda: run._frameworks.pauses)
        return say("Hi.")

    def ask(_):
        wait_until(lambda: model.requests)
        interrupt("Go on?")

    model.script(once_paused)
    graph = (
        StateGraph(MessagesState).add_node(ask).add_node("greet", lambda _: {"messages": chat().invoke("Hi")})
    )
    with ledger.run() as run:
        graph.add_edge(START, "ask").add_edge(START, "greet").compile(InMemorySaver()).invoke(HELLO, THREAD)
    assert (steps(ledger, run), ending(ledger, run)) == (["gpt-4o completed"], ("awaiting_input",))


def test_bounds_hold_although_the_paused_run_cannot_be_continued(ledger, model):
    model.script(use("refund", order="A1"))
    graph = graph_of(refund, interrupt_before=["tools"])
    with ledger.run(block_tools=["refund"]):
        graph.invoke(HELLO, THREAD)
        with pytest.raises(BoundExceeded):
            Context().run(graph.invoke, None, THREAD)


def test_a_budget_sticks_where_the_graph_turns_errors_into_results(ledger, model):
    model.script(*[use("get_weather", city="Oslo")] * 8)
    with pytest.raises(BoundExceeded), ledger.run(max_tool_calls=1) as run:
        graph_of(get_weather, handle_tool_errors=True).invoke(HELLO, THREAD)
    assert (len(model.requests), ending(ledger, run)) == (2, ("budget_exhausted",))


def test_a_run_that_a_node_opens_bounds_the_calls_inside_it(ledger, model):
    class State(TypedDict):
        text: str

    def node(state, config):
        with ledger.run(role="inner", block_models=["gpt-4o"]):
            chat().invoke("Hello", config)

    with pytest.raises(BoundExceeded):
        StateGraph(State).add_node(node).add_edge(START, "node").compile().invoke({"text": "x"})
    inner, outer = ledger.runs()
    assert (inner.parent, steps(ledger, inner), steps(ledger, outer)) == (outer.id, ["gpt-4o skipped"], [])


def test_a_chain_is_one_run_and_a_prompt_alone_is_none(ledger, model):
    model.script(say("Hi."), say("Hi again."))
    prompt = ChatPromptTemplate([("user", "Greet {name}")])
    prompt.invoke({"name": "Ada"})
    assert "".join((prompt | chat() | StrOutputParser()).stream({"name": "Ada"})) == "Hi."
    chat().invoke("Hello")
    found = [(run.result, run.usage.input_tokens, run.stop_reason) for run in ledger.runs()]
    assert found == [("Hi again.", 100, "completed"), ("Hi.", 100, "completed")]


def test_a_graphs_stream_that_is_left_early_does_not_complete_or_hold_its_reader(ledger, model):
    model.script(use("get_weather", city="Oslo"), say("Sunny."))
    stream = LangGraph("sync").agent(get_weather).stream(HELLO)
    next(stream)
    assert current_run() is None
    stream.close()
    assert [run.stop_reason for run in ledger.runs()] == ["unknown"]


async def test_the_tasks_of_an_entrypoint_are_no_sub_agents(ledger, model):
    @task
    async def greet(name):
        return (await chat().ainvoke(name)).text

    @entrypoint()
    async def greeter(names):
        return await asyncio.gather(*map(greet, names))

    model.script(say("Hi."), say("Hi."))
    assert [event async for event in greeter.astream_events(["Ada", "Bo"])]
    [run] = ledger.runs()
    assert (steps(ledger, run), run.stop_reason) == (["gpt-4o completed"] * 2, "completed")


@pytest.mark.parametrize("mode", ["async", "stream"])
def test_a_cut_off_chat_completion_and_errors_that_a_tool_turns_into_results(ledger, model, mode):
    @agents.function_tool(failure_error_function=lambda *_: "Try later.")
    def broken():
        raise OSError("down")

    @agents.function_tool(timeout=0.01)
    async def slow():
        await asyncio.Event().wait()

    model.script(use("broken"), use("slow"), say("It is sun").but(cut_short="length"))
    chat_model = agents.OpenAIChatCompletionsModel("org/llama", openai.AsyncOpenAI())
    settings = agents.ModelSettings(include_usage=True)
    OpenAIAgents(mode).ask(agents.Agent("a", model=chat_model, model_settings=settings, tools=[broken, slow]))
    [run] = ledger.runs()
    assert steps(ledger, run)[:4] == [
        "org/llama completed",
        "broken failed",
        "org/llama completed",
        "slow failed",
    ]
    assert (run.usage.input_tokens, run.stop_reason) == (300, "budget_exhausted")


def test_a_handoff_is_a_step_of_the_same_run_and_the_users_hooks_still_run(ledger, model):
    seen = []

    class Hooks(agents.RunHooks):
        async def on_handoff(self, context, from_agent, to_agent):
            seen.append(to_agent.name)

        async def on_llm_end(self, context, agent, response):
            seen.append(agent.name)

    model.script(use("transfer_to_billing"), say("Paid."))
    triage = agents.Agent(
        "triage", model="gpt-4o", handoffs=[agents.Agent("billing", model="openai/gpt-4.1")]
    )
    agents.Runner.run_sync(triage, "Hello", hooks=Hooks(), run_config=agents.RunConfig(workflow_name="w"))
    [run] = ledger.runs()
    assert steps(ledger, run) == ["gpt-4o completed", "handoff to billing completed", "gpt-4.1 completed"]
    assert seen == ["triage", "billing", "billing"]


@pytest.mark.parametrize("mode", ["async", "stream"])
def test_a_guardrail_is_a_policy_stop(ledger, model, mode):
    @agents.input_guardrail
    def never(*_):
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=True)

    model.script(say("Hi."))
    with pytest.raises(agents.InputGuardrailTripwireTriggered):
        OpenAIAgents(mode).ask(agents.Agent("guarded", model="gpt-4o", input_guardrails=[never]))
    assert [run.stop_reason for run in ledger.runs()] == ["policy_stop"]


async def test_a_sub_agents_approval_survives_its_state_being_saved(ledger, model):
    model.script(
        use("delegate", input="Refund A1"), use("refund", order="A1"), say("Done."), say("Refunded.")
    )
    driver = OpenAIAgents("async")
    agent = driver.agent(sub_agent=driver.agent(refund, name="clerk", approve=True))
    saved = json.dumps((await agents.Runner.run(agent, "Hello")).to_state().to_json())
    state = await agents.RunState.from_json(agent, json.loads(saved))
    state.approve(state.get_interruptions()[0])
    await agents.Runner.run(agent, state)
    runs = ledger.runs()[::-1]
    assert [run.stop_reason for run in runs] == ["awaiting_input"] * 2 + ["completed"] * 2
    assert (runs[2].parent, steps(ledger, runs[0])) == (runs[0].id, ["gpt-4o completed", "delegate planned"])
    assert steps(ledger, runs[2]) == ["delegate completed", "gpt-4o completed"]


@pytest.mark.parametrize(
    "ask",
    [
        lambda: chat().bind_tools([{"type": "web_search"}]).invoke("Hello"),
        lambda: agents.Runner.run_sync(agents.Agent("a", tools=[agents.WebSearchTool()]), "Hello"),
        lambda: pydantic_ai.Agent("openai-responses:gpt-4o", capabilities=[WebSearch()]).run_sync("Hello"),
    ],
    ids=["LangChain", "OpenAIAgents", "PydanticAI"],
)
def test_a_blocked_tool_that_the_provider_would_run_is_not_offered(ledger, model, ask):
    with pytest.raises(BoundExceeded), ledger.run(block_tools=["web_search"]) as run:
        ask()
    assert (model.requests, ending(ledger, run)) == ([], ("tool_blocked",))


def limited_by(middleware):
    return lambda: create_agent(chat(), [get_weather], middleware=[middleware]).invoke(HELLO)


@pytest.mark.parametrize(
    "ask",
    [
        limited_by(ModelCallLimitMiddleware(run_limit=1)),
        limited_by(ToolCallLimitMiddleware(run_limit=1, exit_behavior="end")),
        lambda: create_react_agent(chat(), [get_weather]).invoke(HELLO, {"recursion_limit": 2}),
        lambda: agents.Runner.run_sync(
            OpenAIAgents("sync").agent(get_weather),
            "Hello",
            max_turns=1,
            error_handlers={"max_turns": lambda _: "Sorry."},
        ),
    ],
    ids=["model calls", "tool calls", "remaining steps", "max_turns"],
)
@pytest.mark.filterwarnings("ignore:create_react_agent has been moved")
def test_a_limit_that_raises_nothing_is_a_spent_budget_too(ledger, model, ask):
    model.script(*[use("get_weather", city="Oslo")] * 2)
    ask()
    assert [run.stop_reason for run in ledger.runs()] == ["budget_exhausted"]


def test_each_model_of_a_fallback_is_a_call_of_its_own(ledger, model):
    model.script(fail(500), say("Hi."))
    agent = pydantic_ai.Agent(FallbackModel("openai-chat:gpt-4o", "openai-chat:gpt-4.1"))
    with suppress(BoundExceeded), ledger.run(block_models=["gpt-4.1"]) as run:
        agent.run_sync("Hello")
    assert (steps(ledger, run), len(model.requests)) == (["gpt-4o failed", "gpt-4.1 skipped"], 1)


@pytest.mark.parametrize("decorated", [False, True])
def test_a_tool_that_asks_for_approval_itself_is_put_off(ledger, model, decorated):
    model.script(use("careful"))
    agent = pydantic_ai.Agent("openai-chat:gpt-4o", output_type=[str, pydantic_ai.DeferredToolRequests])

    def careful():
        raise pydantic_ai.ApprovalRequired

    agent.tool_plain(ledger.tool(careful) if decorated else careful)
    agent.run_sync("Hello")
    [run] = ledger.runs()
    assert (steps(ledger, run), run.stop_reason) == (
        ["gpt-4o completed", "careful planned"],
        "awaiting_input",
    )


async def test_parallel_calls_of_a_decorated_tool_keep_their_own_ids(ledger, model):
    recorded, b_has_run = ledger.tool(get_weather), asyncio.Event()

    async def b_first(city: str):
        """The weather in a city."""
        if city == "A":
            await b_has_run.wait()
        b_has_run.set()
        return recorded(city)

    model.script(Reply(calls=tuple(("get_weather", {"city": city}) for city in "AB")), say("Sunny."))
    await pydantic_ai.Agent("openai-chat:gpt-4o", tools=[pydantic_ai.Tool(b_first, name="get_weather")]).run(
        "Hi"
    )
    asking, *tools, _ = ledger.steps(ledger.runs()[0].id)
    asked = {call["id"]: call["arguments"] for call in asking["output"][0]["tool_calls"]}
    assert {step["tool_call_id"]: step["input"] for step in tools} == asked


def test_an_agent_of_one_framework_is_the_child_of_anothers(ledger, model):
    async def delegate(question: str):
        """Ask the expert."""
        return (await pydantic_ai.Agent("openai-chat:gpt-4o", name="expert").run(question)).output

    model.script(use("delegate", question="Well?"), say("Yes."), say("They say yes."))
    driver = LangGraph("async")
    driver.ask(driver.agent(delegate))
    child, parent = ledger.runs()
    assert (child.role, child.parent, parent.result) == ("expert", parent.id, "They say yes.")
