import os
import threading
from contextlib import suppress
from pathlib import Path
from unittest.mock import create_autospec

import msgspec
import pytest

from attestream import AsyncLedger, BoundExceeded, Ledger, Refused, RunCancelled, Stats
from attestream.testing import AsyncRecordingLedger, RecordingLedger

_DIFFERENT_EACH_TIME = {"time", "elapsed_ms", "step_id", "digest", "size", "hash"}


def a_busy_day(ledger):
    ledger.change_axis("risk_tolerance", 3, reason="Three releases went out cleanly.")
    contract = {"role": "analyst", "profile": "default", "expect_tools": ["test"], "block_tools": ["rm"]}
    with ledger.run(
        {"n": 10**30}, id="first", task="look", labels={"a": 1}, private=["task"], **contract
    ) as run:
        for cost in (0.1, 0.2):
            with run.model("small", input="hi", private=["output"]) as call:
                call.output, call.usage = "hello", {"input_tokens": 3, "cost_usd": cost}
        run.step("no usage", model="large")
        run.step("no model", usage={"output_tokens": 1})
        with suppress(BoundExceeded), run.tool("rm"):
            pass
        with suppress(KeyError), ledger.run(id="failed", private=True):
            raise KeyError("k")
        run.finish({"causes": ["disk", "dns"]}, result=[1.5], missing=["review"])
    run.step("late")
    with suppress(RunCancelled), ledger.continue_run("first", "more", id="second", role="fixer") as run:
        ledger.cancel("second", by="ops")
        ledger.flush()
        run.step("work")
    assert ledger.flush()
    ids = [run.id for run in ledger.runs()]
    return steady(msgspec.to_builtins([[ledger.get_run(each), ledger.steps(each)] for each in ids]))


def steady(value):
    if isinstance(value, dict):
        return {k: steady(v) for k, v in value.items() if k not in _DIFFERENT_EACH_TIME and k[-3:] != "_at"}
    return [steady(item) for item in value] if isinstance(value, list | tuple) else value


def test_it_answers_as_the_real_ledger_does(ledger, connect):
    assert a_busy_day(ledger) == a_busy_day(connect())


def test_it_uses_no_thread_and_no_disk():
    threads = set(threading.enumerate())
    with RecordingLedger() as ledger:
        a_busy_day(ledger)
        assert set(threading.enumerate()) <= threads
    assert not Path(os.environ["ATTESTREAM_HOME"]).exists()


def test_events_are_filtered_by_type_and_run(ledger):
    with ledger.run(id="a") as run, ledger.run(id="b"):
        run.step("work")
    ledger.emit("x.note", "run/a", 5)
    assert [each["type"] for each in ledger.events(run="a")] == [
        "run.started",
        "run.step",
        "run.stopped",
        "x.note",
    ]
    assert [each["data"] for each in ledger.events("x.note")] == [{"value": 5}]
    assert [run.id for run in ledger.runs(limit=1)] == ["b"]


def test_runs_are_filtered_by_error_and_tool(ledger):
    for id, error in (("a", KeyError()), ("b", ExceptionGroup("", [OSError(), OSError()]))):
        with pytest.raises(type(error)), ledger.run(id=id) as run, run.tool(f"tool {id}"):
            raise error
    assert [run.id for run in ledger.runs(error=["OSError", "ValueError"])] == ["b"]
    assert [run.id for run in ledger.runs(tool="tool a", stop_reason="error")] == ["a"]
    assert ledger.runs(flag="late") == []
    with ledger.run(id="c") as run, run.tool("tool a"):
        pass
    assert [run.id for run in ledger.runs(failed_tool="tool a")] == ["a"]


def test_a_refusal_is_kept_counted_and_reported_by_flush(ledger):
    ledger.change_axis("risk_tolerance", 3, reason="n/a")
    assert (ledger.events(), len(ledger.refusals), ledger.stats) == ([], 1, Stats(1, 0, 1, 0))
    assert [ledger.flush(), ledger.flush()] == [False, True]


@pytest.mark.parametrize(
    "read",
    [
        lambda it: it.trace("r"),
        lambda it: it.lineage("r"),
        lambda it: it.axis_history(),
        lambda it: it.runs(label="a"),
    ],
)
def test_a_read_that_it_cannot_answer_says_so(ledger, read):
    ledger.run(id="r")
    with pytest.raises(NotImplementedError, match="use a real Ledger"):
        read(ledger)


async def test_the_async_twin_raises_a_refusal_where_it_is_awaited_or_at_the_blocks_end():
    async with AsyncRecordingLedger(strict=True) as ledger:
        with pytest.raises(Refused, match="elapsed_ms"):
            async with ledger.run(role="analyst") as run:
                with pytest.raises(Refused, match="status"):
                    await run.step("awaited", status="great")
                run.step("not awaited", elapsed_ms=-1)
        async with ledger.continue_run(run) as child:
            assert (await ledger.attach()).id == child.id
        assert (await ledger.get_run(child.id)).role == "analyst"


def test_a_continuation_that_cannot_be_read_back_is_stopped(ledger, monkeypatch):
    ledger.run(id="first").finish()
    read = ledger._recorder._ledger.run

    def behind(run_id):
        if run_id == "second":
            raise Refused("behind", "the projector is behind")
        return read(run_id)

    monkeypatch.setattr(ledger._recorder._ledger, "run", behind)
    with pytest.raises(Refused, match="behind"):
        ledger.continue_run("first", id="second")
    assert [stop["data"]["reason"] for stop in ledger.events("run.stopped", run="second")] == ["error"]


async def test_a_mock_made_from_a_ledger_has_its_signatures_and_waits_as_it_does():
    blocking, awaited = (create_autospec(kind, instance=True) for kind in (Ledger, AsyncLedger))
    blocking.trace.return_value = awaited.trace.return_value = "text"
    assert blocking.trace("r") == await awaited.trace("r") == "text"
    with pytest.raises(TypeError, match="run_id"):
        blocking.trace()
