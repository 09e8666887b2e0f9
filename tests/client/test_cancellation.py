import asyncio
from contextlib import suppress

import pytest

from attestream import RunCancelled, current_run
from tests.client.reading import only_run, outcome, statuses


async def forever():
    await asyncio.Event().wait()


def test_sync_code_is_cancelled_at_its_next_step(ledger):
    with pytest.raises(RunCancelled), ledger.run() as run:
        ledger.cancel(run.id, by="ops", reason="wrong input")
        assert ledger.get_run(run.id).state == "cancelling"
        with run.tool("deploy"):
            pytest.fail("the body ran")
    record = ledger.get_run(run.id)
    assert (record.stop_reason, record.cancel.by, record.cancel.via) == ("user_cancelled", "ops", "sdk")
    assert statuses(ledger, run) == [("deploy", "skipped")]


def test_a_swallowed_cancel_is_raised_again_and_is_no_success(ledger):
    with ledger.run() as run:
        ledger.cancel(run.id)
        for _ in range(2):
            with pytest.raises(RunCancelled):
                run.step("done already")
        run.finish("All good.")
    assert outcome(ledger, run) == ("user_cancelled", "unresolved")


def test_code_that_polls_and_leaves_was_cancelled(ledger):
    with ledger.run() as run:
        assert not run.cancelled
        ledger.cancel(run.id)
        assert run.cancelled
    assert outcome(ledger, run)[0] == "user_cancelled"


def test_a_run_that_finished_first_stays_completed(ledger):
    with ledger.run() as run:
        run.finish("Done.")
        ledger.cancel(run.id, by="ops")
        run.step("tidy up")
    assert outcome(ledger, run) == ("completed", "complete")
    assert ledger.get_run(run.id).cancel.by == "ops"


async def test_async_code_is_cancelled_at_its_next_await_and_its_task_goes_on(ledger):
    with pytest.raises(RunCancelled):
        async with ledger.run() as run, ledger.run() as child:
            ledger.cancel(run.id)
            try:
                await forever()
            finally:
                await asyncio.sleep(0)
                cleaned_up = True
    assert cleaned_up
    assert asyncio.current_task().cancelling() == 0
    assert [outcome(ledger, each)[0] for each in (run, child)] == ["user_cancelled"] * 2


async def test_a_cancel_of_the_task_itself_stays_one(ledger):
    async def work():
        async with ledger.run() as run:
            ledger.cancel(run.id)
            asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
            await forever()

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(work())


async def test_a_helper_that_notices_first_does_not_spare_the_task(ledger):
    async def helper():
        ledger.cancel(run.id)
        assert run.cancelled

    with pytest.raises(RunCancelled):
        async with asyncio.timeout(10), ledger.run() as run:
            await asyncio.gather(helper(), forever())


async def test_a_request_that_the_block_outran_does_not_hit_the_code_after_it(ledger):
    with ledger.run() as run:
        ledger.cancel(run.id)
    await asyncio.sleep(0)
    assert outcome(ledger, run)[0] == "completed"


def test_descendants_are_cancelled_and_say_who_asked(ledger):
    with suppress(RunCancelled), ledger.run(id="root"), ledger.run(id="early"):
        ledger.cancel("root", by="ops", reason="wrong input")
        with ledger.run(id="late") as late:
            late.step("work")
    for run in map(ledger.get_run, ("early", "late")):
        assert (run.stop_reason, run.cancel.by, run.cancel.via) == ("user_cancelled", "ops", "sdk")
        assert (run.cancel.reason, run.cancel.origin) == ("wrong input", "root")


def test_a_childs_cancel_leaves_its_parent_alone(ledger):
    with ledger.run() as parent:
        with pytest.raises(RunCancelled), ledger.run() as child:
            ledger.cancel(child.id)
            child.step("work")
        parent.step("goes on")
    assert outcome(ledger, parent)[0] == "completed"


def test_a_generator_is_cancelled_at_its_next_step(ledger):
    @ledger.agent(id="r")
    def stream():
        while True:
            yield current_run().step("token")

    tokens = stream()
    next(tokens)
    ledger.cancel("r")
    with pytest.raises(RunCancelled):
        next(tokens)
    assert only_run(ledger).stop_reason == "user_cancelled"


async def test_an_async_generators_consumer_is_safe_until_it_asks_for_more(ledger):
    @ledger.agent(id="r")
    async def stream():
        yield 1
        await forever()

    tokens = stream()
    await anext(tokens)
    ledger.cancel("r")
    await asyncio.sleep(0)
    with pytest.raises(RunCancelled):
        await anext(tokens)
    assert only_run(ledger).stop_reason == "user_cancelled"
