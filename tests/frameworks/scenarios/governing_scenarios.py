"""What holds for every framework."""

import asyncio
import threading
from contextlib import suppress

import pytest

from attestream import BoundExceeded, RunCancelled, current_run
from tests.frameworks.model import Reply, fail, say, use
from tests.frameworks.scenarios.drivers import (
    EACH_FRAMEWORK,
    EVERY_WAY,
    OpenAIAgents,
    ending,
    forbidden,
    get_weather,
    refund,
    steps,
)
from tests.support import wait_until

every_way = pytest.mark.parametrize("driver", EVERY_WAY, ids=str)
not_sync = pytest.mark.parametrize("driver", [each for each in EVERY_WAY if each.mode != "sync"], ids=str)
each_framework = pytest.mark.parametrize("driver", EACH_FRAMEWORK, ids=str)

WEATHER, REFUND = use("get_weather", city="Oslo"), use("refund", order="A1")
ONE_TURN = ["gpt-4o completed", "get_weather completed"]


def delegation(driver):
    return use("delegate", **{"input" if isinstance(driver, OpenAIAgents) else "question": "And in Oslo?"})


@every_way
def test_an_unchanged_agent_is_recorded_with_its_messages_and_tokens(ledger, model, driver):
    model.script(WEATHER, say("Sunny.").but(input_tokens=200, output_tokens=20, cached_tokens=32))
    assert driver.ask(driver.agent(get_weather)) == "Sunny."
    [run] = ledger.runs()
    assert (run.role, run.contract["input"], run.result) == (
        "helper",
        "What is the weather in Oslo?",
        "Sunny.",
    )
    assert (ending(ledger, run), run.trace_status) == (("completed",), "trace-supported")
    assert (run.usage.input_tokens, run.usage.output_tokens, run.usage.cached_tokens) == (300, 30, 32)
    assert run.usage.cost_usd == pytest.approx((268 * 2.5 + 32 * 1.25 + 30 * 10) / 1e6)
    first, tool, last = ledger.steps(run.id)
    [asked] = first["output"][0]["tool_calls"]
    assert (asked["name"], asked["id"]) == (tool["name"], tool["tool_call_id"])
    assert (tool["input"], tool["output"]) == ({"city": "Oslo"}, "sunny in Oslo")
    assert [(each["role"], each["text"]) for each in last["input"] + last["output"]] == [
        ("system", "Be brief."),
        ("user", "What is the weather in Oslo?"),
        ("assistant", ""),
        ("tool", "sunny in Oslo"),
        ("assistant", "Sunny."),
    ]


@every_way
def test_a_blocked_tool_does_not_run(ledger, model, driver):
    model.script(REFUND, say("Done."))
    with pytest.raises(BoundExceeded), ledger.run(block_tools=["refund"]) as run:
        driver.ask(driver.agent(forbidden))
    assert steps(ledger, run) == ["gpt-4o completed", "refund skipped"]
    assert ending(ledger, run) == ("tool_blocked",)


@not_sync
def test_a_blocked_model_is_not_called(ledger, model, driver):
    with pytest.raises(BoundExceeded), ledger.run(block_models=["gpt-4o"]) as run:
        driver.ask(driver.agent())
    assert (model.requests, steps(ledger, run), ending(ledger, run)) == (
        [],
        ["gpt-4o skipped"],
        ("policy_stop",),
    )


@every_way
def test_a_dollar_budget_stops_the_next_call(ledger, model, driver):
    model.script(*[WEATHER.but(input_tokens=100_000, output_tokens=0)] * 5)  # $0.25 each
    with pytest.raises(BoundExceeded, match="max_cost_usd"), ledger.run(max_cost_usd=0.4) as run:
        driver.ask(driver.agent(get_weather))
    assert steps(ledger, run) == [*ONE_TURN, "gpt-4o completed", "get_weather skipped"]
    assert ending(ledger, run) == ("budget_exhausted", "over_max_cost")


@each_framework
def test_max_tool_calls_ends_the_agent(ledger, model, driver):
    model.script(*[WEATHER] * 8)
    with pytest.raises(BoundExceeded), ledger.run(max_tool_calls=2) as run:
        driver.ask(driver.agent(get_weather))
    assert (len(model.requests), ending(ledger, run)) == (3, ("budget_exhausted",))


@every_way
def test_a_cancel_from_another_process_stops_an_agent_in_its_own_run(ledger, model, driver, cancel_elsewhere):
    def cancelled_meanwhile():
        [run] = ledger._recorder.watched()
        cancel_elsewhere(run.id)
        wait_until(lambda: run._cancellation.requested)
        return REFUND

    model.script(cancelled_meanwhile, say("Done."))
    with pytest.raises(RunCancelled):
        driver.ask(driver.agent(forbidden))
    [run] = ledger.runs()
    assert (ending(ledger, run), run.cancel.by, len(model.requests)) == (("user_cancelled",), "on-call", 1)


@not_sync
async def test_a_cancel_interrupts_a_model_that_has_not_answered(ledger, model, driver, cancel_elsewhere):
    stopped = threading.Event()

    def silent():
        cancel_elsewhere(run.id)
        stopped.wait(60)
        return say("Too late.")

    model.script(silent)
    with pytest.raises(RunCancelled):
        async with ledger.run() as run:
            await driver.run_async(driver.agent(), driver.prompt("Hello"))
    stopped.set()
    assert (steps(ledger, run), ending(ledger, run)) == (["gpt-4o failed"], ("user_cancelled",))


@each_framework
async def test_an_agent_in_a_thread_does_not_outlive_its_cancelled_block(
    ledger, model, driver, cancel_elsewhere
):
    left = threading.Event()

    def after_the_block():
        cancel_elsewhere(run.id)
        left.wait(60)
        return REFUND

    model.script(after_the_block, say("Done."))
    with suppress(RunCancelled):
        async with ledger.run() as run:
            agent = asyncio.create_task(asyncio.to_thread(driver.ask, driver.agent(forbidden)))
            await asyncio.shield(agent)
    left.set()
    with pytest.raises(RunCancelled):
        await agent
    assert ending(ledger, run) == ("user_cancelled",)


@every_way
def test_a_pause_ends_the_run_and_a_continuation_goes_on(ledger, model, driver):
    model.script(REFUND, say("Refunded."))
    agent = driver.agent(refund, approve=True)
    with ledger.run(max_tool_calls=1) as first:
        assert driver.ask(agent) is None
    with ledger.continue_run(first) as second:
        assert driver.approve(agent) == "Refunded."
    assert (steps(ledger, first), ending(ledger, first)) == (["gpt-4o completed"], ("awaiting_input",))
    assert "refund" in ledger.get_run(first.id).summary
    assert steps(ledger, second) == ["refund completed", "gpt-4o completed"]
    assert (ending(ledger, second), ledger.get_run(second.id).result) == (("completed",), "Refunded.")


@each_framework
def test_a_pause_that_is_answered_in_the_same_block_is_no_ending(ledger, model, driver):
    model.script(REFUND, say("Refunded."))
    agent = driver.agent(refund, approve=True)
    with ledger.run(max_tool_calls=1) as run:
        driver.ask(agent)
        driver.approve(agent)
    assert (ending(ledger, run), ledger.get_run(run.id).trace_status) == (("completed",), "trace-supported")


@each_framework
def test_an_agent_that_is_resumed_outside_any_run_keeps_its_bounds(ledger, model, driver):
    model.script(REFUND)
    agent = driver.agent(forbidden, approve=True)
    with ledger.run(read_only=True) as first:
        driver.ask(agent)
    with pytest.raises(BoundExceeded):
        driver.approve(agent)
    second, _ = ledger.runs()
    assert (second.parent, second.relation, second.stop_reason) == (first.id, "continues", "policy_stop")


@every_way
def test_a_sub_agent_is_a_child(ledger, model, driver):
    model.script(delegation(driver), WEATHER, say("Sunny."), say("They say sunny."))
    with ledger.run() as run:
        driver.ask(driver.agent(sub_agent=driver.agent(get_weather, name="expert")))
    [child] = ledger.runs(parent=run.id)
    assert (child.role, child.contract["input"], child.result) == ("expert", "And in Oslo?", "Sunny.")
    assert steps(ledger, child) == [*ONE_TURN, "gpt-4o completed"]
    assert steps(ledger, run) == ["gpt-4o completed", "delegate completed", "gpt-4o completed"]
    record = ledger.get_run(run.id)
    assert (record.result, record.tree_usage.input_tokens) == ("They say sunny.", 400)


@each_framework
def test_a_sub_agent_is_held_to_its_parents_tools(ledger, model, driver):
    model.script(delegation(driver), REFUND, say("It could not."))
    with suppress(BoundExceeded), ledger.run(block_tools=["refund"]) as run:
        driver.ask(driver.agent(sub_agent=driver.agent(forbidden, name="expert")))
    [child] = ledger.runs(parent=run.id)
    assert (child.stop_reason, steps(ledger, run)[1]) == ("tool_blocked", "delegate failed")


@each_framework
@pytest.mark.parametrize("budget", [{"max_tokens": 330}, {"max_tool_calls": 2}], ids=str)
def test_a_sub_agent_spends_its_parents_budget(ledger, model, driver, budget):
    model.script(delegation(driver), *[WEATHER] * 5)
    with pytest.raises(BoundExceeded), ledger.run(**budget):
        driver.ask(driver.agent(sub_agent=driver.agent(get_weather, name="expert")))
    assert (len(model.requests), [run.stop_reason for run in ledger.runs()]) == (3, ["budget_exhausted"] * 2)


@not_sync
def test_a_models_error_fails_its_step_and_the_run(ledger, model, driver):
    model.script(fail())
    with pytest.raises(Exception, match="mock failure"):
        driver.ask(driver.agent())
    [run] = ledger.runs()
    assert (steps(ledger, run), ending(ledger, run)) == (["gpt-4o failed"], ("error",))


@each_framework
def test_a_tools_error_fails_its_step_even_if_the_agent_goes_on(ledger, model, driver):
    def get_weather(city: str):
        """The weather in a city."""
        raise LookupError("no such city")

    model.script(WEATHER, say("I cannot tell."))
    with suppress(LookupError), ledger.run() as run:
        driver.ask(driver.agent(get_weather))
    assert ledger.steps(run.id)[1]["error"] == {"type": "LookupError", "message": "no such city"}


@not_sync
def test_the_frameworks_own_limit_is_a_spent_budget(ledger, model, driver):
    model.script(*[WEATHER] * 30)
    with pytest.raises(Exception, match=r"(?i)limit|max turns"):
        driver.ask(driver.agent(get_weather))
    assert [run.stop_reason for run in ledger.runs()] == ["budget_exhausted"]


@not_sync
@pytest.mark.parametrize(
    ("cut", "reason"), [("length", "budget_exhausted"), ("content_filter", "policy_stop")]
)
def test_an_answer_that_was_cut_short_is_not_completed(ledger, model, driver, cut, reason):
    model.script(say("It is sun").but(cut_short=cut))
    with suppress(Exception):
        driver.ask(driver.agent())
    assert [(run.stop_reason, run.usage.input_tokens) for run in ledger.runs()] == [(reason, 100)]


@each_framework
def test_parallel_tools_are_each_a_step_and_see_the_run(ledger, model, driver):
    def get_weather(city: str):
        """The weather in a city."""
        current_run().step(f"looked at {city}")
        return city

    model.script(Reply(calls=tuple(("get_weather", {"city": city}) for city in "AB")), say("Sunny."))
    driver.ask(driver.agent(get_weather))
    recorded = ledger.steps(ledger.runs()[0].id)
    assert sorted((step["input"]["city"], step["output"]) for step in recorded if step["kind"] == "tool") == [
        ("A", "A"),
        ("B", "B"),
    ]
    assert sorted(step["name"] for step in recorded if step["kind"] == "note") == [
        "looked at A",
        "looked at B",
    ]
    assert current_run() is None


@each_framework
def test_a_tool_that_is_also_decorated_counts_once(ledger, model, driver):
    model.script(WEATHER, say("Sunny."))
    with ledger.run(max_tool_calls=1) as run:
        driver.ask(driver.agent(ledger.tool(get_weather)))
    assert (steps(ledger, run), ending(ledger, run)) == ([*ONE_TURN, "gpt-4o completed"], ("completed",))


@each_framework
async def test_concurrent_agents_keep_to_their_own_runs(ledger, model, driver):
    async def ask(number):
        async with ledger.run(id=f"r{number}", block_models=["gpt-4o"] * (number % 2)):
            await driver.run_async(agent, driver.prompt(f"Question {number}"))

    model.script(*[say("Yes.")] * 3)
    agent = driver.agent()
    await asyncio.gather(*map(ask, range(6)), return_exceptions=True)
    for number in range(6):
        [step] = ledger.steps(f"r{number}")
        assert (step["input"][-1]["text"], step["status"] == "skipped") == (f"Question {number}", number % 2)
