"""A recorded agent of each framework runs again, with no model and with tools that must not run."""

import asyncio
import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import agents
import pydantic
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.language_models import FakeListLLM, FakeMessagesListChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import InjectedToolCallId, tool
from langchain_openai import ChatOpenAI
from langgraph.types import Command
from pydantic_ai.models.function import FunctionModel

from attestream import Diverged
from tests.frameworks.model import MockModel, Reply, fail, say, use
from tests.frameworks.scenarios.drivers import EACH_FRAMEWORK, EVERY_WAY, forbidden, get_weather, refund

every_way = pytest.mark.parametrize("driver", EVERY_WAY, ids=str)
each_framework = pytest.mark.parametrize("driver", EACH_FRAMEWORK, ids=str)

TWO_CITIES = Reply(calls=(("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Rome"})))


def raising(city: str):
    """The weather in a city."""
    raise SystemExit("a tool ran")  # no framework turns this into a result


raising.__name__ = "get_weather"


def last_run(ledger):
    return next(run for run in ledger.runs() if run.parent is None)


def calls(ledger, run_id):
    return sorted((step["name"], step["status"], str(step.get("output"))) for step in ledger.steps(run_id))


def same_again(ledger, model, code, again=None):
    """Records `code`, and gives its answer if a rerun has the same, and the same steps, with no request."""
    answer, original = code(), last_run(ledger)
    model.script()
    with ledger.rerun(original.id) as rerun:
        assert (again or code)() == answer
    assert model.requests == []
    assert calls(ledger, rerun.run.id) == calls(ledger, original.id)
    assert ledger.get_run(rerun.run.id).stop_reason == original.stop_reason
    return answer


@every_way
def test_an_agent_reruns_with_the_model_stopped_and_a_changed_prompt_diverges(ledger, monkeypatch, driver):
    def chat(agent, second="And tomorrow?"):
        with ledger.run():
            return driver.ask(agent), driver.ask(agent, second)

    with MockModel() as model:
        monkeypatch.setenv("OPENAI_BASE_URL", model.url)
        model.script(TWO_CITIES, say("Sunny in both."), say("Rain,  I fear.\n"))
        answers, original = chat(driver.agent(get_weather)), last_run(ledger)
    with ledger.rerun(original.id) as rerun:
        assert chat(driver.agent(raising)) == answers == ("Sunny in both.", "Rain,  I fear.\n")
    run = ledger.get_run(rerun.run.id)
    assert (run.rerun_of, run.stop_reason, run.usage.input_tokens) == (original.id, "completed", 0)
    assert calls(ledger, run.id) == calls(ledger, original.id)
    with (
        pytest.raises(Diverged, match='"And tomorrow\\?" -> "And today\\?"') as raised,
        ledger.rerun(original.id),
    ):
        chat(driver.agent(raising), "And today?")
    assert (raised.value.cause, raised.value.step) == ("differs", 5)


@every_way
def test_it_goes_live_from_a_step(ledger, model, driver):
    model.script(use("get_weather", city="Oslo"), say("Sunny."))
    driver.ask(driver.agent(get_weather))
    model.script(say("Bright."))
    with ledger.rerun(last_run(ledger).id, live_from=3) as rerun:
        assert driver.ask(driver.agent(raising)) == "Bright."
    [request] = model.requests
    assert "sunny in Oslo" in str(request)
    assert "__fake_id__" not in str(request)
    assert ledger.get_run(rerun.run.id).usage.input_tokens == 100


@each_framework
def test_a_tool_that_is_also_decorated_is_one_call_whether_it_is_answered_or_let_run(ledger, model, driver):
    ran = []

    @ledger.tool
    def get_weather(city: str, days: int = 1):
        """The weather in a city."""
        ran.append(city)
        return {"sky": "sunny", "wind": 1.5}

    agent = driver.agent(get_weather)
    model.script(use("get_weather", city="Oslo"), say("Sunny."))
    same_again(ledger, model, lambda: driver.ask(agent))
    with ledger.rerun(last_run(ledger).rerun_of, let_run=[get_weather]):
        assert driver.ask(agent) == "Sunny."
    assert ran == ["Oslo", "Oslo"]


@dataclasses.dataclass
class Sky:
    kind: str
    hours: tuple[int, ...]


@each_framework
@pytest.mark.parametrize("declared", [True, False])
def test_objects_and_json_in_strings_come_back(ledger, model, driver, declared):
    def get_weather(city: str):
        """The weather in a city."""
        return Sky(city, (1, 2))

    if declared:
        get_weather.__annotations__["return"] = Sky
    model.script(use("get_weather", city='{"name":  "Oslo"}'), say("Sunny."))
    same_again(ledger, model, lambda: driver.ask(driver.agent(get_weather)))


@each_framework
def test_failures_of_tools_and_models_come_again(ledger, model, driver):
    def get_weather(city: str):
        """The weather in a city."""
        raise (pydantic_ai.ModelRetry if "Pydantic" in str(driver) else LookupError)("no such city")

    def outcome(tool):
        try:
            driver.ask(driver.agent(tool))
        except Exception as error:
            return type(error).__name__, str(error), getattr(error, "status_code", None)

    model.script(use("get_weather", city="Atlantis"), fail())
    assert same_again(ledger, model, lambda: outcome(get_weather), lambda: outcome(raising))


@each_framework
def test_a_sub_agent_is_passed_over_with_its_tool_or_follows_its_record(ledger, model, driver):
    arguments = {"input": "Oslo?"} if "OpenAI" in str(driver) else {"question": "Oslo?"}
    model.script(use("delegate", **arguments), use("get_weather", city="Oslo"), say("Sun."), say("Sunny."))

    def ask(tool):
        return driver.ask(driver.agent(sub_agent=driver.agent(tool, name="expert")))

    same_again(ledger, model, lambda: ask(get_weather), lambda: ask(raising))
    original = last_run(ledger).rerun_of
    with ledger.rerun(original, let_run=["delegate"]) as rerun:
        assert ask(raising) == "Sunny."
    [child], [child_then] = ledger.runs(parent=rerun.run.id), ledger.runs(parent=original)
    assert (child.rerun_of, child.step_count, model.requests) == (child_then.id, 3, [])


@each_framework
def test_a_pause_for_approval_asks_nobody_and_refunds_nothing(ledger, model, driver):
    def ask(tool):
        agent = driver.agent(tool, approve=True)
        return driver.ask(agent, "Refund A1."), driver.approve(agent)

    model.script(use("refund", order="A1"), say("Done."))
    assert same_again(ledger, model, lambda: ask(refund), lambda: ask(forbidden)) == (None, "Done.")
    assert len(ledger.approvals(decided=True)) == 1


@each_framework
def test_an_answer_that_was_cut_off_is_not_completed_the_second_time(ledger, model, monkeypatch, driver):
    monkeypatch.setattr(agents.models._openai_shared, "_use_responses_by_default", False)
    model.script(say("Sun").but(cut_short="length"))
    same_again(ledger, model, lambda: driver.ask(driver.agent()))
    assert last_run(ledger).stop_reason == "budget_exhausted"


@each_framework
@pytest.mark.parametrize(
    "plan", ['{\n  "price": 1.50,\n  "query": "{\\"a\\": 1}"\n}', "[]", '[{"text": "a"}]']
)
def test_a_reply_in_json_comes_back_letter_for_letter(ledger, model, driver, plan):
    def code():
        with ledger.run():
            return (said := driver.ask(driver.agent())), driver.ask(driver.agent(), f"Carry out {said}")

    model.script(say(plan), say("Done."))
    assert same_again(ledger, model, code) == (plan, "Done.")


@each_framework
def test_a_secret_in_json_is_not_kept_in_a_messages_text(ledger, model, driver):
    def vault():
        """Look up the login."""
        return '{"password": "hunter1"}'

    model.script(use("vault"), say('{"password":\n"hunter2"}'))
    driver.ask(driver.agent(vault))
    assert "hunter" not in str(ledger.steps(last_run(ledger).id))


def test_a_langchain_tools_artifact_comes_back(ledger, model):
    @tool(response_format="content_and_artifact")
    def retrieve(query: str) -> tuple[str, list[Document]]:
        """Find documents."""
        return "a text", [Document("a text", metadata={"source": "a.pdf"})]

    def count(call_id: Annotated[str, InjectedToolCallId]):
        """Count them."""
        return ToolMessage("Counted.", artifact={"pages": 2}, tool_call_id=call_id)

    def artifacts():
        agent = create_agent(ChatOpenAI(model="gpt-4o"), [retrieve, count])
        return [each.artifact for each in agent.invoke({"messages": "Hi"})["messages"] if each.type == "tool"]

    model.script(use("retrieve", query="x"), use("count"), say("Done."))
    documents = [Document("a text", metadata={"source": "a.pdf"})]
    assert same_again(ledger, model, artifacts) == [documents, {"pages": 2}]


def test_reasoning_comes_back(ledger, model):
    def of_langchain():
        said = AIMessage([{"type": "reasoning", "reasoning": "Hm."}, {"type": "text", "text": "Yes."}])
        blocks = FakeMessagesListChatModel(responses=[said]).invoke("Oslo?").content_blocks
        return [block[block["type"]] for block in blocks]

    def of_pydantic():
        said = pydantic_ai.ModelResponse([pydantic_ai.ThinkingPart("Hm."), pydantic_ai.TextPart("Yes.")])
        response = pydantic_ai.Agent(FunctionModel(lambda *_: said)).run_sync("Oslo?").response
        return [response.thinking, response.text]

    for code in (of_langchain, of_pydantic):
        assert same_again(ledger, model, code) == ["Hm.", "Yes."]


@each_framework
def test_a_call_beside_a_frameworks_tool_is_missed_and_one_inside_it_is_not(ledger, model, driver):
    audit, look_up = (ledger.tool(name)(lambda: None) for name in ("audit", "look_up"))

    async def code(beside):
        began, audited = asyncio.Event(), asyncio.Event()

        async def get_weather(city: str):
            """The weather in a city."""
            look_up()
            began.set()
            await audited.wait()
            return "sunny"

        async with ledger.run():
            asking = asyncio.create_task(driver.run_async(driver.agent(get_weather), driver.prompt("Oslo?")))
            await asyncio.wait([asking, asyncio.create_task(began.wait())], return_when="FIRST_COMPLETED")
            beside()
            audited.set()
            await asking

    model.script(use("get_weather", city="Oslo"), say("Sunny."))
    asyncio.run(code(audit))
    original = last_run(ledger)
    with ledger.rerun(original.id):
        asyncio.run(code(audit))
    with pytest.raises(Diverged, match="goes on with the tool 'audit'"), ledger.rerun(original.id):
        asyncio.run(code(int))


def test_what_a_tool_does_in_a_thread_of_its_own_is_passed_over_with_it(ledger, model):
    def research(topic: str, config: RunnableConfig):
        """Ask another model, and an agent."""
        with ThreadPoolExecutor(1) as pool:
            pool.submit(create_agent(llm).invoke, {"messages": topic}, config).result()
            return pool.submit(llm.invoke, topic, config).result().text

    agent = create_agent(llm := ChatOpenAI(model="gpt-4o"), [research])
    model.script(use("research", topic="Oslo"), say("A port."), say("A city."), say("Done."))
    agent.invoke({"messages": "Hi"})
    with ledger.rerun(last_run(ledger).id):
        assert agent.invoke({"messages": "Hi"})["messages"][2].text == "A city."


def test_an_openai_guardrail_that_is_left_out_is_missed(ledger, model):
    checked = threading.Event()

    @agents.input_guardrail
    async def guardrail(*_):
        while not model.requests:
            await asyncio.sleep(0)
        with ledger.run(role="checker"):
            checked.set()
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=False)

    model.script(lambda: checked.wait() and say("Sunny."))
    agents.Runner.run_sync(agents.Agent("a", model="gpt-4o", input_guardrails=[guardrail]), "Oslo?")
    with pytest.raises(Diverged, match="sub-run 'checker'"), ledger.rerun(last_run(ledger).id):
        agents.Runner.run_sync(agents.Agent("a", model="gpt-4o"), "Oslo?")


class Verdict(pydantic.BaseModel):
    sunny: bool


def test_structured_answers_come_back_as_their_types(ledger, model):
    for reply, ask in (
        (
            say('{"sunny":true}'),
            lambda: ChatOpenAI(model="gpt-4o").with_structured_output(Verdict).invoke("Oslo?"),
        ),
        (
            say('{"sunny":true}'),
            lambda: (
                agents.Runner.run_sync(
                    agents.Agent("a", model="gpt-4o", output_type=Verdict), "Oslo?"
                ).final_output
            ),
        ),
        (
            use("final_result", sunny=True),
            lambda: pydantic_ai.Agent("openai-chat:gpt-4o", output_type=Verdict).run_sync("Oslo?").output,
        ),
    ):
        model.script(reply)
        assert same_again(ledger, model, ask) == Verdict(sunny=True)


def test_text_is_streamed_in_pieces(ledger, model):
    async def of_openai():
        result = agents.Runner.run_streamed(agents.Agent("a", model="gpt-4o"), "Oslo?")
        events = [each.data async for each in result.stream_events() if each.type == "raw_response_event"]
        return [each.delta for each in events if each.type == "response.output_text.delta"]

    async def of_pydantic():
        async with pydantic_ai.Agent("openai-chat:gpt-4o").run_stream("Oslo?") as result:
            return [each async for each in result.stream_text(delta=True, debounce_by=None)]

    for pieces in (
        lambda: [each.text for each in ChatOpenAI(model="gpt-4o").stream("Oslo?") if each.text],
        lambda: asyncio.run(of_openai()),
        lambda: asyncio.run(of_pydantic()),
    ):
        model.script(say("Sunny all day."))
        pieces()
        with ledger.rerun(last_run(ledger).id):
            assert pieces() == ["Sunny", " all", " day."]


def test_a_langgraph_tool_that_returns_a_command_and_a_batch(ledger, model):
    def note(text: str, call_id: Annotated[str, InjectedToolCallId]):
        """Take a note."""
        return Command(update={"messages": [ToolMessage("Noted.", tool_call_id=call_id)]})

    def code():
        with ledger.run():
            messages = create_agent(llm := ChatOpenAI(model="gpt-4o"), [note]).invoke({"messages": "Hi"})[
                "messages"
            ]
            return [each.text for each in (*messages, *llm.batch(["a", "b", "c"]))]

    model.script(use("note", text="hi"), say("Done."), say("1"), say("2"), say("3"))
    answer, original = code(), last_run(ledger)
    with ledger.rerun(original.id):
        assert code() == answer


def test_a_model_whose_call_cannot_be_skipped_does_not_run(ledger):
    llm = FakeListLLM(responses=["one", "two", "three"])
    llm.invoke("Hi")
    with pytest.raises(Diverged, match="cannot be skipped"), ledger.rerun(last_run(ledger).id):
        llm.invoke("Hi")
    assert llm.i == 1
