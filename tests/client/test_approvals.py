import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from attestream import ApprovalPending, ApprovalRejected, BoundExceeded, Refused, RunCancelled
from attestream.testing import AsyncRecordingLedger, RecordingLedger
from tests.support.approvals import ARGUMENTS
from tests.support.waiting import wait_until

GUARDED = {"id": "r", "approve_tools": ["refund"]}


@pytest.fixture
def ledger():
    return RecordingLedger()


def refund(run, arguments=ARGUMENTS):
    with run.tool("refund", input=arguments):
        return "ran"


def left_waiting(ledger, arguments=ARGUMENTS, **options):
    with pytest.raises(ApprovalPending) as caught, ledger.run(**GUARDED, approval_wait_s=0, **options) as run:
        refund(run, arguments)
    assert ledger.get_run("r").state == "waiting"
    return caught.value.approval_id


def while_it_waits(ledger, act):
    def work():
        with ledger.run(**GUARDED) as run:
            return refund(run)

    with ThreadPoolExecutor() as pool:
        result = pool.submit(work)
        wait_until(lambda: ledger.approvals() or result.done())
        act(ledger.approvals()[0].approval_id)
        return result.result()


def test_a_call_waits_and_runs_once_it_is_approved(ledger):
    assert while_it_waits(ledger, lambda id: ledger.approve("r", id, by="ada")) == "ran"
    [approval], run = ledger.approvals(decided=True), ledger.get_run("r")
    assert (approval.input, approval.step, run.stop_reason, run.flags) == (ARGUMENTS, 1, "completed", ())


def test_a_rejected_call_does_not_run_and_the_agent_is_told_why(ledger):
    with pytest.raises(ApprovalRejected, match="rejected by ada: It was delivered"):
        while_it_waits(ledger, lambda id: ledger.reject("r", id, by="ada", reason="It was delivered."))
    run = ledger.get_run("r")
    assert (run.stop_reason, run.flags, ledger.steps("r")[0]["status"]) == ("tool_blocked", (), "skipped")


def test_a_waiting_call_can_be_cancelled(ledger):
    with pytest.raises(RunCancelled):
        while_it_waits(ledger, lambda _: ledger.cancel("r"))
    assert (ledger.get_run("r").stop_reason, ledger.approvals()) == ("user_cancelled", [])


def test_an_expiry_is_a_rejection(ledger):
    with pytest.raises(ApprovalRejected) as caught, ledger.run(**GUARDED, approval_timeout_s=0.01) as run:
        refund(run)
    assert caught.value.approval.decision.expired


@pytest.mark.parametrize("private", [None, True])
def test_a_run_is_taken_up_and_its_approval_serves_one_call_with_those_arguments(ledger, private):
    arguments = ARGUMENTS | {"api_key": "masked-on-the-record"}
    ledger.approve("r", left_waiting(ledger, arguments, private=private))
    with ledger.resume("r", approval_wait_s=0) as run:
        with pytest.raises(ApprovalPending):
            refund(run, arguments | {"amount": 4000})
        assert refund(run, arguments) == "ran"
        with pytest.raises(ApprovalPending):
            refund(run, arguments)
        run.finish()
    assert [each.state for each in ledger.approvals(decided=True)] == ["approved", "withdrawn", "withdrawn"]
    assert ledger.get_run("r").flags == ()


def test_a_later_process_is_told_of_the_rejection(ledger):
    ledger.reject("r", left_waiting(ledger), reason="No.")
    with pytest.raises(ApprovalRejected, match="No"), ledger.resume("r") as run:
        refund(run)


def test_of_two_processes_that_take_a_run_up_one_makes_the_call(ledger):
    ledger.approve("r", left_waiting(ledger))
    first, second = ledger.resume("r"), ledger.resume("r", approval_wait_s=0)
    late = second.tool("refund", input=ARGUMENTS)
    late._get_approval()  # both have seen that it is approved
    with first:
        refund(first)
        with pytest.raises(Refused, match="used_twice"), second, late:
            pytest.fail("it ran twice")
    assert (ledger.get_run("r").stop_reason, ledger.get_run("r").flags) == ("completed", ())


def test_erased_arguments_are_asked_for_again(ledger):
    ledger.approve("r", left_waiting(ledger))
    ledger.emit("content.erased", "run/r", {"reason": "asked to"})
    with pytest.raises(ApprovalPending), ledger.resume("r", approval_wait_s=0) as run:
        refund(run, None)


def test_a_spawned_run_needs_approval_too(ledger):
    with (
        pytest.raises(ApprovalPending),
        ledger.run(**GUARDED, approval_wait_s=0),
        ledger.run(id="c") as child,
    ):
        refund(child)
    assert (ledger.get_run("c").state, ledger.get_run("r").stop_reason) == ("waiting", "awaiting_input")


def test_nobody_is_asked_about_a_call_that_could_not_run(ledger):
    with pytest.raises(BoundExceeded), ledger.run(**GUARDED, max_tool_calls=0) as run:
        refund(run)
    assert ledger.approvals(decided=True) == []


async def test_a_wait_that_times_out_withdraws_its_request():
    ledger = AsyncRecordingLedger()
    async with ledger.run(**GUARDED) as run:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01), run.tool("refund"):
                pytest.fail("it ran")
    assert [each.state for each in await ledger.approvals(decided=True)] == ["withdrawn"]
    assert (await ledger.get_run("r")).stop_reason == "completed"
