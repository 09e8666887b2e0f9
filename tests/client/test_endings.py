import asyncio
import signal
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import anyio
import httpx
import pytest

from attestream import Refused, current_run
from attestream.testing import RecordingLedger
from tests.client.reading import only_run, outcome, statuses


def test_a_normal_exit_completes_and_claims_nothing(ledger):
    with ledger.run("task") as run:
        run.step("work")
    assert outcome(ledger, run) == ("completed", "unresolved")


def test_finish_claims_complete(ledger):
    with ledger.run("task") as run:
        run.finish("Two causes.", result={"causes": 2}, missing=["a third"])
    record = ledger.get_run(run.id)
    assert outcome(ledger, run) == ("completed", "complete")
    assert (record.summary, record.result, record.missing[0].label) == (
        "Two causes.",
        {"causes": 2},
        "a third",
    )


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (ValueError("bad"), "error"),
        (SystemExit(2), "error"),
        (SystemExit("no key"), "error"),
        (KeyboardInterrupt(), "user_cancelled"),
        (asyncio.CancelledError(), "unknown"),
        (TimeoutError(), "timed_out"),
        (subprocess.TimeoutExpired("make", 1), "timed_out"),
        (httpx.ReadTimeout("slow"), "timed_out"),
        (ExceptionGroup("both", [TimeoutError(), TimeoutError()]), "timed_out"),
        (ExceptionGroup("mixed", [TimeoutError(), ValueError()]), "error"),
    ],
)
def test_an_exception_decides_the_outcome_even_after_finish(ledger, error, reason):
    with pytest.raises(type(error)) as caught, ledger.run() as run:
        run.finish("Done.")
        raise error
    assert caught.value is error
    assert outcome(ledger, run) == (reason, "unresolved")
    assert ledger.get_run(run.id).result == {"error": {"type": type(error).__name__, "message": str(error)}}


def test_exiting_with_zero_is_a_normal_end(ledger):
    with pytest.raises(SystemExit), ledger.run() as run:
        sys.exit(0)
    assert outcome(ledger, run) == ("completed", "unresolved")


@pytest.mark.parametrize("handler", [lambda *_: sys.exit(0), lambda number, frame: sys.exit(128 + number)])
def test_a_signal_handler_that_exits_completes_nothing(ledger, handler):
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(SystemExit), ledger.run() as run, run.tool("deploy"):
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert outcome(ledger, run) == ("unknown", "unresolved")
    assert statuses(ledger, run) == [("deploy", "failed")]


def test_a_reason_that_the_code_set_stands(ledger):
    with pytest.raises(ValueError, match="later"), ledger.run() as run:
        run.stop("awaiting_input", "Which region?")
        raise ValueError("later")
    assert outcome(ledger, run) == ("awaiting_input", "unresolved")
    assert ledger.refusals == []


def test_a_run_without_a_block_ends_at_finish(ledger):
    run = ledger.run()
    assert ledger.get_run(run.id).state == "running"
    run.finish("Done.")
    assert outcome(ledger, run) == ("completed", "complete")


async def within_timeout(work):
    async with asyncio.timeout(0.01):
        await work


async def in_a_group(work):
    async with asyncio.TaskGroup() as group:
        group.create_task(work)


async def within_anyio(work):
    with anyio.fail_after(0.01):
        await work


async def cancelled_in_good_time(work):
    task = asyncio.create_task(asyncio.wait_for(work, 600))
    asyncio.get_running_loop().call_later(0.01, task.cancel)
    async with asyncio.timeout(600):
        await task


@pytest.mark.parametrize(
    ("around", "reason"),
    [
        (within_timeout, "timed_out"),
        (lambda work: asyncio.wait_for(work, 0.01), "timed_out"),
        (lambda work: asyncio.wait_for(asyncio.gather(work), 0.01), "timed_out"),
        (lambda work: within_timeout(in_a_group(work)), "timed_out"),
        (within_anyio, "timed_out"),
        (cancelled_in_good_time, "unknown"),
    ],
)
async def test_a_timeout_around_a_run_is_told_from_any_other_cancellation(ledger, around, reason):
    async def work():
        with ledger.run():
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0)

    with pytest.raises((TimeoutError, asyncio.CancelledError)):
        await around(work())
    assert only_run(ledger).stop_reason == reason


def test_ctrl_c_in_async_code_is_the_users_doing(ledger):
    async def work():
        async with ledger.run():
            signal.raise_signal(signal.SIGINT)
            await asyncio.Event().wait()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            asyncio.run(work())
    finally:
        signal.signal(signal.SIGINT, previous)
    assert only_run(ledger).stop_reason == "user_cancelled"


def test_a_dropped_generator_is_not_completed(ledger):
    def stream():
        with ledger.run():
            yield from range(3)

    next(stream())
    assert only_run(ledger).stop_reason == "unknown"
    assert current_run() is None


def test_generators_that_end_out_of_order_leave_no_current_run(ledger):
    def stream():
        with ledger.run():
            yield

    first, second = stream(), stream()
    for each in (first, second, first, second):
        next(each, None)
    assert current_run() is None
    assert ledger.get_run(ledger.run().id).parent is None


def test_a_call_is_attempted_before_its_body_and_updated_after(ledger):
    with ledger.run(model="small") as run:
        with run.model(input="hi") as call:
            assert statuses(ledger, run) == [("small", "attempted")]
            call.output, call.usage = "hello", {"input_tokens": 3}
        with suppress(OSError), run.tool("read"):
            raise OSError("gone")
        with run.work("check") as call:
            call.fail("no match")
    model, tool, work = ledger.steps(run.id)
    assert (model["input"], model["output"], model["status"]) == ("hi", "hello", "completed")
    assert (tool["status"], tool["error"]) == ("failed", {"type": "OSError", "message": "gone"})
    assert (work["status"], work["error"]) == ("failed", {"message": "no match"})
    assert ledger.get_run(run.id).usage.input_tokens == 3


def test_a_strict_refusal_never_hides_the_codes_own_exception():
    with pytest.raises(KeyError), RecordingLedger(strict=True).run() as run, run.model() as call:
        call.usage = {"input_tokens": -1}
        raise KeyError


def test_a_strict_run_whose_id_is_taken_leaves_the_other_alone():
    ledger = RecordingLedger(strict=True)
    ledger.run(id="r")
    with pytest.raises(Refused, match="already started"):
        ledger.run(id="r")
    assert ledger.get_run("r").state == "running"


def test_two_open_runs_of_one_id_each_keep_their_own_steps_and_cancel(ledger):
    first, second = ledger.run(id="r"), ledger.run(id="r")
    first.step("one")
    with ledger.attach(second.headers["Attestream-Run"]) as attached:
        attached.step("two")
    ledger.cancel("r")
    assert [statuses(ledger, run) for run in (first, second)] == [
        [("one", "completed")],
        [("two", "completed")],
    ]
    assert (first.cancelled, second.cancelled, ledger.refusals) == (True, False, [])


def test_a_providers_usage_is_taken_as_it_is(ledger, caplog):
    details = SimpleNamespace(cached_tokens=3)
    with ledger.run() as run:
        with run.model("small") as call:
            call.usage = SimpleNamespace(prompt_tokens=5, completion_tokens=2, prompt_tokens_details=details)
        run.step("unreadable", usage=object())
    usage = ledger.get_run(run.id).usage
    assert (usage.input_tokens, usage.output_tokens, usage.cached_tokens) == (5, 2, 3)
    assert (len(ledger.steps(run.id)), "without its usage" in caplog.text) == (2, True)


def test_a_misspelt_keyword_is_an_error(ledger):
    with pytest.raises(TypeError, match="max_step"):
        ledger.run(max_step=1)
