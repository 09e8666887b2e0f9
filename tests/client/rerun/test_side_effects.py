"""What a rerun leaves alone: other threads, processes and services, and the rest of the ledger."""

import contextvars
import os
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from multiprocessing.pool import ThreadPool

import pytest

from attestream import Diverged, current_run
from attestream.testing import RecordingLedger
from attestream_contracts.webhooks.alerts import alerts_of
from attestream_contracts.webhooks.hooks import Webhook
from tests.client.rerun.helpers import diverges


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
        return [alert.occasion for alert in alerts_of([run], [], list, hook)]

    record(tool("a"))
    assert (occasions(), occasions(live_from=1)) == ([], ["failed"])
