"""Reruns of decorated code, on a ledger in memory."""

import asyncio
import contextvars
import dataclasses
import enum
import os
import re
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from multiprocessing import get_context
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple, TypedDict

import msgspec
import pydantic
import pytest

from attestream import ApprovalRejected, BoundExceeded, Diverged, RunCancelled, current_run
from attestream.testing import RecordingLedger
from attestream_contracts.webhooks.alerts import alerts_of
from attestream_contracts.webhooks.hooks import Webhook


@pytest.fixture
def ran():
    """What has really run."""
    return []


@pytest.fixture
def tool(ledger, ran):
    """Makes a tool that gives its argument back, with the number of real calls so far."""

    def make(name, **options):
        @ledger.tool(name, **options)
        def function(value=None):
            ran.append(name)
            return f"{name} {value} #{len(ran)}"

        return function

    return make


@pytest.fixture
def record(ledger, ran):
    def recorded(code, **contract):
        with ledger.run(id="r1", **contract):
            result = code()
        ran.clear()
        return result

    return recorded


@pytest.fixture
def rerun(ledger):
    def again(code, contract=(), **options):
        with ledger.rerun("r1", **options), ledger.run(id="r1", **dict(contract)):
            return code()

    return again


@contextmanager
def diverges(cause, step, match=None):
    with pytest.raises(Diverged, match=match) as raised:
        yield
    assert (raised.value.cause, raised.value.step) == (cause, step), raised.value


def in_pool(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [each.result() for each in [pool.submit(contextvars.copy_context().run, job) for job in jobs]]


def test_each_call_gets_its_own_recorded_answer_and_none_runs(tool, record, rerun, ran):
    poll = tool("poll")
    code = lambda: [poll(1), poll(1), poll(2)]  # noqa: E731
    answers = record(code)
    assert rerun(code) == answers == ["poll 1 #1", "poll 1 #2", "poll 2 #3"]
    assert ran == []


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


class Sky(enum.Enum):
    CLEAR = "clear"


class Place(NamedTuple):
    name: str
    height: timedelta


class Reading(pydantic.BaseModel):
    taken_at: datetime = pydantic.Field(alias="takenAt")


class Station(msgspec.Struct):
    file: Path


class Row(TypedDict):
    price: Decimal


@dataclasses.dataclass(frozen=True)
class Forecast:
    sky: Sky
    places: tuple[Place, ...]
    readings: dict[int, Reading | None]
    source: Row | Station | str
    hours: set[int]
    image: bytes


def test_an_output_comes_back_as_its_declared_type(ledger, record, rerun):
    reading = Reading(takenAt=datetime(2026, 1, 2, tzinfo=UTC))
    places = (Place("Oslo", timedelta(days=-1, seconds=1.5)),)
    forecast = Forecast(Sky.CLEAR, places, {1: reading, 2: None}, {"price": Decimal("1.10")}, {3}, b"\xff")

    @ledger.tool
    def declared() -> "tuple[Forecast, list[Station]]":
        return forecast, [Station(Path("a/b"))]

    @ledger.tool
    def undeclared():
        return forecast

    record(lambda: (declared(), undeclared()))
    typed, loose = rerun(lambda: (declared(), undeclared()))
    assert typed == (forecast, [Station(Path("a/b"))])
    assert loose.places[0].name == loose["places"][0]["name"] == "Oslo"


class OutageError(ConnectionError):
    def __init__(self, host, port):
        super().__init__(f"{host}:{port} is down")


@pytest.mark.parametrize(
    "error", [ValueError("no"), KeyError("city"), OutageError("a", 1), OSError(2, "gone")]
)
def test_a_failure_is_raised_again(ledger, record, rerun, error):
    @ledger.tool
    def failing():
        raise error

    with pytest.raises(type(error)):
        record(failing)
    with pytest.raises(type(error)) as raised:
        rerun(failing)
    assert raised.value is not error
    assert str(raised.value) == str(error)


async def test_every_kind_of_function_is_answered_in_its_own_shape(async_ledger, ran):
    ledger = async_ledger

    def items() -> Iterator[Sky]:
        ran.append(1)
        yield Sky.CLEAR

    async def async_items() -> AsyncIterator[Sky]:
        ran.append(1)
        yield Sky.CLEAR
        raise TimeoutError("cut")

    async def value() -> Sky:
        ran.append(1)
        return Sky.CLEAR

    async def opens():
        return items()

    @ledger.agent(id="r1")
    async def agent():
        got = [next(stream := ledger.model(items)()), *stream, await ledger.tool(value)()]
        with pytest.raises(TimeoutError, match="cut"):
            async for item in ledger.model(async_items)():
                got.append(item)
        return [*got, Sky(await ledger.tool(lambda: value())()), Sky(next(await ledger.model(opens)()))]

    assert await agent() == [Sky.CLEAR] * 5
    ran.clear()
    async with ledger.rerun("r1"):
        assert await agent() == [Sky.CLEAR] * 5
    assert ran == []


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


def _in_block(ledger, ran):
    with current_run().tool("t"):
        ran.append("t")


def _returning(value):
    return lambda ledger, ran: ledger.tool("t")(lambda: ran.append("t") or value)()


def _interrupted(ledger, ran):
    @ledger.tool
    def t():
        ran.append("t")
        raise asyncio.CancelledError

    with suppress(asyncio.CancelledError):
        t()


def _long_stream(ledger, ran):
    list(ledger.tool("t")(lambda: ran.append("t") or (number for number in range(1002)))())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (_in_block, "unskippable"),
        (_returning({"password": "hunter2"}), "masked"),
        (_returning([object()]), "cut_short"),
        (_interrupted, "cut_short"),
        (_long_stream, "cut_short"),
    ],
)
def test_a_call_that_cannot_be_answered_runs_only_if_it_is_let(ledger, record, rerun, ran, call, cause):
    record(code := lambda: call(ledger, ran))
    for options in ({}, {"live_from": "divergence"}):
        with diverges(cause, 1, "let_run"):
            rerun(code, **options)
    assert ran == []
    rerun(code, let_run="t")
    assert ran == ["t"]


def test_a_call_that_is_let_run_must_still_match(tool, record, rerun, ran):
    record(lambda: tool("refund")(10))
    with diverges("differs", 1):
        rerun(lambda: tool("refund")(1000), let_run=["refund"])
    assert ran == []


def test_an_output_of_another_type_and_a_stream_that_is_read_further_are_refused(ledger, record, rerun):
    def stream() -> Iterator[Sky]:
        yield from ("clear", "hail", "clear")

    def read(count, function=stream):
        items = ledger.tool("stream")(function)()
        return [next(items) for _ in range(count)], items.close()

    record(lambda: read(2))
    with diverges("wrong_type", 1, "Sky"):
        rerun(lambda: read(2))
    with diverges("cut_short", 1, "not read this far"):
        rerun(lambda: read(3, lambda: (yield)))


def test_a_masked_input_matches_and_an_erased_record_is_refused(ledger, tool, record, rerun, ran):
    @ledger.tool
    def fetch(api_key):
        ran.append("fetch")
        return "page"

    record(lambda: fetch("hunter2"))
    assert rerun(lambda: fetch("hunter2")) == "page"
    ledger.emit("content.erased", "run/r1", {"reason": "asked for"})
    with diverges("erased", 1, "asked for"):
        rerun(lambda: fetch("hunter2"))
    assert ran == []


def test_the_rerun_is_a_run_of_its_own_that_costs_nothing_and_keeps_what_was_private(ledger, record):
    def ask(prompt):
        return "an answer"

    record(lambda: ledger.model("gpt-4o", private=True)(ask)("a secret"), labels={"user": "ada"}, export=True)
    with ledger.rerun("r1") as rerun, ledger.run(id="r1", export=True):
        ledger.model("gpt-4o")(ask)("a secret")
    run, [step] = ledger.get_run(rerun.run.id), ledger.steps(rerun.run.id)
    assert (run.rerun_of, run.went_live, run.parent, run.flags) == ("r1", False, None, ())
    assert (run.labels, run.usage.unpriced_calls, "export" in run.contract) == ({"user": "ada"}, 0, False)
    assert (step["replayed"], step["output"], set(step["attachments"])) == (
        True,
        "an answer",
        {"input", "output"},
    )


def test_bounds_refuse_what_they_refused_and_a_call_that_was_refused_does_not_run_now(
    tool, record, rerun, ran
):
    def code():
        with pytest.raises(BoundExceeded):
            tool("refund")()

    record(code, block_tools=["refund"])
    rerun(code, {"block_tools": ["refund"]})
    with diverges("not_run", 1, "is blocked"):
        rerun(tool("refund"))
    assert ran == []


def test_a_budget_runs_out_where_it_did(ledger, rerun):
    with ledger.run(id="r1") as run:
        run.step("m", kind="model", input={}, output="hi", usage={"input_tokens": 60})
    ask = ledger.model("m")(lambda: None)
    with pytest.raises(BoundExceeded, match="max_tokens"):
        rerun(lambda: [ask(), ask()], {"max_tokens": 50})


def test_decisions_are_given_again_and_nobody_is_asked(ledger, tool, ran):
    def code(decide):
        with ledger.run(id="r1", approve_tools=["refund"], approval_wait_s=0):
            for order, verdict in ((1, ledger.approve), (2, ledger.reject)):
                if decide:
                    with suppress(Exception):
                        tool("refund")(order)
                    verdict("r1", ledger.approvals()[0].approval_id, by="ada")
                try:
                    yield tool("refund")(order)
                except ApprovalRejected as rejection:
                    yield str(rejection), rejection.approval.decision.by

    outcomes = list(code(decide=True))
    with ledger.rerun("r1") as rerun:
        assert list(code(decide=False)) == outcomes
    assert (ran, ledger.approvals(rerun.run.id, decided=True)) == (["refund"], [])
    assert ledger.get_run(rerun.run.id).flags == ()


def test_a_cancelled_run_is_cancelled_again(ledger, tool, record, rerun):
    with pytest.raises(RunCancelled):
        record(lambda: [tool("a")(), ledger.cancel("r1"), tool("b")()])
    with pytest.raises(RunCancelled):
        rerun(lambda: [tool("a")(), tool("b")()])


def test_a_thread_without_the_context_cannot_escape(tool, record, rerun, ran):
    record(tool("a"))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # its worker is older than the block
        with diverges("extra", 2):
            rerun(lambda: [tool("a")(), pool.submit(tool("refund")).exception()])
        assert ran == []
        pool.submit(tool("refund")).result()
    assert ran == ["refund"]


@pytest.fixture
def elsewhere():
    """Calls a function in a thread that is older than any rerun, as a server's is."""
    with ThreadPool(1) as pool:
        yield pool.apply


def test_code_that_the_block_has_not_started_is_never_given_the_record(ledger, tool, record, ran, elsewhere):
    record(profile := tool("profile"))
    with diverges("unskippable", None, "whole_process"), ledger.rerun("r1") as rerun:
        elsewhere(ledger.agent(profile))
    assert (ran, rerun.run) == ([], None)


@pytest.mark.parametrize("options", [{"whole_process": False}, {"live_from": 1}])
def test_real_work_beside_a_rerun_is_recorded_as_real(ledger, tool, record, rerun, ran, elsewhere, options):
    @ledger.agent(id="real")
    def serve():
        return tool("refund")(), os.environ.get("ATTESTREAM_RERUN")

    record(tool("a"))
    assert rerun(lambda: (tool("a")(), elsewhere(serve)), **options)[1] == (f"refund None #{len(ran)}", None)
    assert ledger.get_run("real").rerun_of is None


def test_a_run_that_began_before_keeps_its_subprocesses(ledger, record, rerun, elsewhere):
    record(int)
    with ledger.run() as real:
        assert rerun(lambda: elsewhere(lambda: os.environ | real.env))["ATTESTREAM_RERUN"] == ""
        assert rerun(lambda: os.environ | real.env)["ATTESTREAM_RERUN"] == "r1"


def test_a_job_or_a_thread_that_outlives_the_block_stays_in_it(tool, record, rerun, ran):
    over, raised = threading.Event(), []

    def late():
        over.wait()
        with pytest.raises(Diverged, match="after the rerun's block") as caught:
            tool("refund")()
        raised.append(caught)

    record(int)
    with ThreadPoolExecutor(1) as pool:
        thread = threading.Thread(target=late)
        rerun(lambda: (pool.submit(late), thread.start()))
        over.set()
        thread.join()
        pool.submit(tool("real")).result()  # the worker was started in the block, and is not bound to it
    assert (ran, len(raised)) == (["real"], 2)


def test_a_run_that_began_before_goes_on_in_its_own_context_and_not_inside_the_block(
    ledger, tool, record, ran
):
    record(tool("a"))
    with ledger.run() as real:
        outside = contextvars.copy_context()
        with ledger.rerun("r1"):
            outside.run(tool("real"))
            assert tool("a")() == "a None #1"
        with diverges("unskippable", None), ledger.rerun("r1"), real.tool("refund"):
            ran.append("refund")
    assert (ran, [step["name"] for step in ledger.steps(real.id)]) == (["real"], ["real"])


def test_code_that_is_decorated_with_another_ledger_is_answered_and_records_nothing_there(
    record, rerun, tool
):
    production = RecordingLedger(namespace="production")
    answer = record(tool("a"))
    assert rerun(production.tool("a")(lambda: 1 / 0)) == answer
    assert production.events() == []


def test_a_subprocess_makes_no_real_call(record, rerun):
    code = "from attestream.testing import *; RecordingLedger().tool(print)('refunded')"
    record(int)
    done = rerun(lambda: subprocess.run([sys.executable, "-c", code], capture_output=True, text=True))
    assert (done.stdout, "a rerun started this process" in done.stderr) == ("", True)
    assert "ATTESTREAM_RERUN" not in os.environ


def _refund_in_worker():
    return RecordingLedger().tool(lambda: "refunded")()


def test_nor_does_a_worker_process_that_is_older_than_the_block(record, rerun):
    record(int)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert pool.submit(_refund_in_worker).result() == "refunded"
        with diverges("unskippable", None, "this job"):
            rerun(lambda: pool.submit(_refund_in_worker).result())
        assert pool.submit(_refund_in_worker).result() == "refunded"


def test_a_run_is_handed_on_only_from_a_call_that_really_runs(ledger, record, rerun):
    request = ledger.tool("request")(lambda: bool(current_run().headers))
    record(request)
    assert rerun(request, let_run=["request"])
    with diverges("unskippable", None, "another process"):
        rerun(lambda: (request(), current_run().headers), let_run=["request"])


def test_nothing_else_in_the_ledger_is_changed(ledger, record, rerun):
    record(int)
    other = ledger.run()
    before = len(ledger.events())
    rerun(lambda: (ledger.cancel(other.id), ledger.tracking("t").open("i"), ledger.emit("x.seen", "run/r1")))
    assert [each["type"] for each in ledger.events()[before:]] == ["run.started", "x.seen", "run.stopped"]
    assert ledger.events("x.seen", run="r1") == []
    for effect in (
        lambda: ledger.approve(other.id, "a"),
        lambda: ledger.attach(other.id),
        lambda: ledger.resume(other),
    ):
        with diverges("unskippable", None):
            rerun(effect)


def test_no_webhook_hears_of_a_rerun_until_it_is_live(ledger, tool, record):
    def occasions(**options):
        with suppress(ZeroDivisionError), ledger.rerun("r1", **options) as rerun, ledger.run():
            len(tool("a")()) / 0
        run = ledger._recorder._ledger.chain(f"run/{rerun.run.id}").state
        hook = Webhook(id="h", origin="https://hooks.example", on=("failed",), created_at=run.started_at)
        return [alert.occasion for alert in alerts_of([run], list, hook)]

    record(tool("a"))
    assert (occasions(), occasions(live_from=1)) == ([], ["failed"])
