"""Which recorded step a call is matched with, where a rerun diverges, and where it goes live."""

import asyncio
import re
from contextlib import suppress

import pytest

from attestream import Diverged
from tests.client.rerun.helpers import diverges, in_pool


@pytest.mark.parametrize(
    ("today", "cause", "step", "said"),
    [
        ("a1 b3", "differs", 2, "value: 2 -> 3"),
        ("a1 c2", "differs", 2, "'c' is called, where the record has the tool 'b'"),
        ("a1 b2 a1", "extra", 3, "no more"),
        ("a1", "left_over", 2, "goes on with the tool 'b'"),
        ("b2", "left_over", 1, "goes on with the tool 'a'"),
        ("b2 a1", "out_of_order", 1, "'a' came after the tool 'b'"),
    ],
)
def test_a_departure_is_named_with_its_step(tool, record, rerun, ran, today, cause, step, said):
    record(lambda: [tool("a")(1), tool("b")(2)])
    with diverges(cause, step, said):
        rerun(lambda: [tool(call[0])(int(call[1])) for call in today.split()])
    assert ran == []


def test_a_divergence_that_the_code_swallows_still_fails_the_block_and_the_run(ledger, tool, record, ran):
    record(lambda: [tool("a")(1), tool("b")(2)])
    with diverges("differs", 1), ledger.rerun("r1") as rerun, ledger.run():
        for name in "ab":
            with suppress(Exception):
                tool(name)(2)
    assert [step["status"] for step in ledger.steps(rerun.run.id)] == ["skipped", "skipped"]
    assert ledger.get_run(rerun.run.id).stop_reason == "error"
    assert ran == []


def test_keys_paths_and_patterns_can_be_ignored(tool, record, rerun):
    def code(now):
        return tool("a")({"at": now, "meta": {"host": now}, "text": f"It is {now}:00.", "client": object()})

    answer = record(lambda: code(11))
    assert rerun(lambda: code(12), ignore=["at", "value.meta.*", re.compile(r"\d+:00")]) == answer
    with diverges("differs", 1, "value.text"):
        rerun(lambda: code(12), ignore=["at", "host"])


def test_parallel_calls_match_in_any_order_and_one_that_is_left_out_is_missed(ledger, record, rerun):
    @ledger.tool
    def weather(city):
        if city == "Oslo":  # so that the other call lies wholly within this one
            in_pool(lambda: weather("Rome"))
        return city.upper()

    record(lambda: in_pool(lambda: weather("Oslo")))
    assert rerun(lambda: [in_pool(lambda c=city: weather(c)) for city in ("Rome", "Oslo")]) == [
        ["ROME"],
        ["OSLO"],
    ]
    with diverges("left_over", 2):
        rerun(lambda: in_pool(lambda: weather("Oslo")))


async def test_a_call_beside_another_is_told_from_one_inside_it(ledger, tool):
    @ledger.tool
    async def slow():
        tool("inside")()
        await asyncio.sleep(0)
        await asyncio.sleep(0)

    @ledger.tool
    async def quick():
        pass

    @ledger.agent(id="r1")
    async def agent(*calls):
        await asyncio.gather(*(call() for call in calls))

    await agent(slow, quick)
    async with ledger.rerun("r1"):
        await agent(quick, slow)
    with diverges("left_over", 3, "'quick'"), ledger.rerun("r1"):
        await agent(slow)


async def test_a_sub_run_beside_a_call_is_told_from_one_inside_it(ledger, tool):
    @ledger.agent
    async def expert():
        tool("think")()

    @ledger.tool
    async def slow():
        await expert()
        tool("inside")()
        await asyncio.sleep(0)
        await asyncio.sleep(0)

    @ledger.agent
    async def checker():
        pass

    @ledger.agent(id="r1")
    async def agent(*calls):
        await asyncio.gather(*(call() for call in calls))

    await agent(slow, checker)
    async with ledger.rerun("r1"):
        await agent(checker, slow)
    with diverges("left_over", None, "sub-run 'checker'"), ledger.rerun("r1"):
        await agent(slow)


def test_a_call_that_a_streams_reader_makes_is_no_part_of_the_stream(ledger, tool, record, rerun):
    @ledger.model("m")
    def stream():
        yield 1
        yield tool("inside")()

    answers = record(code := lambda: [tool("speak")(each) for each in stream()])
    assert rerun(code) == answers
    with diverges("left_over", 2, "'speak'"):
        rerun(lambda: list(stream()))


def test_what_a_skipped_body_called_is_passed_over(ledger, tool, record, rerun, ran):
    look_up, expert = tool("look_up"), ledger.agent(role="expert")(lambda: tool("think")())

    @ledger.tool
    def research():
        return [look_up(), expert()]

    code = lambda: [research(), look_up(), expert()]  # noqa: E731
    answers = record(code)
    assert rerun(code) == rerun(code, let_run=[research]) == answers
    with diverges("extra", 4):
        rerun(lambda: [code(), look_up()])
    assert ran == []


def test_sub_runs_and_continuations_follow_their_own_records(ledger, tool, ran):
    @ledger.agent
    def worker(city):
        return tool("weather")(city)

    def code(*cities):
        with ledger.run(id="r1"):
            answers = {city: worker(city) for city in cities}
        with ledger.continue_run("r1"):
            return answers, tool("sum_up")()

    answers = code("Oslo", "Rome")
    rome = ledger.runs(role="worker")[0]
    ran.clear()
    with ledger.rerun("r1") as rerun:
        assert code("Rome", "Oslo") == answers
    assert {run.rerun_of for run in ledger.runs(parent=rerun.run.id)} == {
        run.id for run in ledger.runs(parent="r1")
    }
    with pytest.raises(Diverged, match=f"step 1 of run '{rome.id}'"), ledger.rerun("r1"):
        code("Oslo", "Bern")
    with diverges("left_over", None, "sub-run 'worker'"), ledger.rerun("r1"):
        code("Oslo")
    assert ran == []


@pytest.mark.parametrize(("live_from", "real"), [(1, "abc"), (2, "bc"), (4, ""), ("divergence", "")])
def test_calls_are_real_from_a_chosen_step(tool, record, rerun, ran, live_from, real):
    code = lambda: [tool(name)() for name in "abc"]  # noqa: E731
    record(code)
    rerun(code, live_from=live_from)
    assert "".join(ran) == real


def test_calls_are_real_from_the_divergence_but_not_from_one_before_the_chosen_step(
    ledger, tool, record, rerun, ran
):
    code = lambda value: [tool("a")(), tool("b")(value), tool("c")()]  # noqa: E731
    record(lambda: code(1))
    with diverges("differs", 2):
        rerun(lambda: code(2), live_from=3)
    with diverges("left_over", 2):
        rerun(lambda: [tool("a")(), tool("c")()], live_from=3)
    with pytest.raises(ValueError, match="steps 1 to 3"):
        rerun(lambda: code(2), live_from=9)
    with ledger.rerun("r1", live_from="divergence") as what_if:
        assert code(2) == ["a None #1", "b 2 #1", "c None #2"]
    assert (ran, what_if.went_live, what_if.diverged.step) == (["b", "c"], True, 2)
    assert [step.get("replayed") for step in ledger.steps(what_if.run.id)] == [True, None, None]
    assert ledger.get_run(what_if.run.id).went_live


def test_an_earlier_parallel_call_is_still_answered_once_the_rerun_is_live(tool, record, rerun, ran):
    record(lambda: [tool("refund")(), tool("mail")(1)])
    rerun(lambda: [in_pool(lambda: tool("mail")(2)), in_pool(tool("refund"))], live_from="divergence")
    assert ran == ["mail"]
