import json
import random

import pytest

from attestream_contracts.api.access import Caller, check_may_send
from attestream_contracts.chains.records import read_record
from attestream_contracts.errors import Refused
from attestream_contracts.runs.approvals import EXPIRY, approvals_in, exact_json
from attestream_contracts.runs.fold import evolve_run
from tests.support.approvals import ARGUMENTS, cheats, decided, guarded, refunded, requested
from tests.support.history import History, cancel_requested, event, spawned_by, started, step, stopped

OTHER = ARGUMENTS | {"amount": 4000}
ERASED = event("content.erased", "run/r", {"reason": "asked to"})


def approved(*events):
    return History(guarded(), requested(), decided(), *events)


def fault(record):
    assert ("unapproved_tool" in record.notes.flags) == bool(record.notes.approval.fault)
    return record.notes.approval.fault


def verdict(run):
    return run.completion_claim, run.trace_status, "unapproved_tool" in run.flags


def without_content(history):
    run = None
    for line in history.lines:
        run = evolve_run(run, read_record(line))
    return run


def test_a_run_waits_until_each_request_is_decided_and_is_not_lost_meanwhile():
    history = History(guarded(), requested(), requested(id="b"), decided())
    assert history.run("r").state == "waiting"
    assert history.refusal(event("run.lost", "run/r", {"last_seq": 4})).code == "run_not_lost"
    history.add(decided(id="b", decision="reject"))
    assert history.run("r").state == "running"


def test_the_approved_call_runs_however_its_json_is_spelt():
    history = approved(
        refunded(input={"amount": 40.0, "order": "A1"}, step_id="s", status="attempted"),
        step("r", "refund", step_id="s", output="done"),
        step("r", "refund", step_id="s", elapsed_ms=3),
        stopped("r", claim="complete"),
    )
    assert verdict(history.run("r")) == ("complete", "trace-supported", False)
    [approval] = approvals_in(history.read())
    assert (approval.state, approval.decision.by, approval.step) == ("approved", "ada", 1)


@pytest.mark.parametrize("private", [(), ("input",)])
@pytest.mark.parametrize("way", cheats())
def test_each_way_to_cheat_is_flagged_in_the_clear_and_lowers_the_verdict(way, private):
    history = History(guarded())
    assert fault(history.add(*cheats(private=private)[way])) == way
    history.add(stopped("r", claim="complete"))
    assert (
        verdict(history.run("r"))
        == verdict(without_content(history))
        == ("partial", "trace-conflicted", True)
    )
    assert not any(b"A1" in line for line in history.lines)


@pytest.mark.parametrize(
    ("updates", "expected"),
    [
        ([{"status": "attempted"}, {"input": OTHER}], "other_arguments"),
        ([{"status": "attempted"}, {"name": "wire"}], "other_tool"),
        ([{}, {"status": "attempted"}], "used_twice"),
        ([{"status": "failed"}, {"status": "completed"}], "used_twice"),
        ([{"status": "attempted"}, {"status": "planned"}, {"status": "attempted"}], "used_twice"),
        ([{"status": "planned", "input": OTHER}, {"status": "completed"}], "other_arguments"),
        ([{"status": "planned"}, {"status": "completed"}], None),
        ([{}, {"status": "failed"}], None),
    ],
)
def test_updates_of_a_step_hide_nothing(updates, expected):
    first, *later = updates
    events = [step("r", **{"name": "refund", "step_id": "s"} | each) for each in later]
    assert fault(approved().add(refunded(step_id="s", **first), *events)) == expected


@pytest.mark.parametrize("input", [None, {}, {"order": "A1", "amount": "40"}, ARGUMENTS | {"to": "x"}])
def test_arguments_that_are_left_out_or_added_are_other_arguments(input):
    assert fault(approved().add(refunded(input=input))) == "other_arguments"


def test_an_approval_holds_for_its_own_tool_and_run_and_not_before_it_is_given():
    assert fault(approved().add(refunded(name="wire"))) == "other_tool"
    assert fault(approved(guarded("q")).add(refunded("q"))) == "no_approval"
    assert fault(History(guarded(), requested()).add(refunded())) == "no_approval"


@pytest.mark.parametrize("input", [ARGUMENTS, OTHER, None])
def test_erased_arguments_approve_nothing(input):
    assert fault(approved(ERASED).add(refunded(input=input))) == "arguments_erased"


def test_a_request_whose_arguments_were_erased_can_only_be_rejected():
    history = History(guarded(), requested(), ERASED)
    assert history.refusal(decided()).code == "erased"
    history.add(decided(decision="reject"))


def test_a_step_that_is_held_back_until_after_the_stop_lowers_the_verdict_too():
    history = History(guarded(), stopped("r", claim="complete"), refunded(approval=None))
    assert (
        verdict(history.run("r"))
        == verdict(without_content(history))
        == ("partial", "trace-conflicted", True)
    )


def test_a_call_that_has_yet_to_begin_can_be_refused_in_place_of_a_flag():
    history = approved(refunded(only_if_approved=True))
    assert history.refusal(refunded(only_if_approved=True)).code == "not_approved"
    assert history.run("r").flags == ()


def test_a_key_called_approval_stays_content_where_no_approval_is_meant():
    history = History(started("r"), refunded(approval="from Grace"), refunded(approval={"ok": True}))
    assert (history.run("r").flags, any(b"Grace" in line for line in history.lines)) == ((), False)


def test_a_request_is_decided_once():
    history = approved()
    refusal = history.refusal(decided(decision="reject", by="bob"))
    assert (refusal.code, "approved by 'ada' (authid anonymous)" in refusal.message) == (
        "approval_already_decided",
        True,
    )
    assert history.refusal(requested(input=OTHER)).code == "approval_exists"
    assert history.refusal(decided(id="b")).code == "not_found"


def test_an_expiry_is_a_rejection_and_comes_neither_early_nor_late():
    expiry = event("run.approval_decided", "run/r", {"approval_id": "a", **EXPIRY})
    history = History(
        started("r", tools={"approve": ["refund"], "approval_timeout_s": 2}), requested(timeout_s=9)
    )
    assert history.refusal(expiry).code == "invalid_data"
    history.add(step("r"))
    assert "expiry" in history.refusal(decided()).message
    assert fault(history.add(expiry, refunded())) == "rejected"


@pytest.mark.parametrize(
    ("ending", "state"), [(cancel_requested("r"), "cancelling"), (stopped("r"), "stopped")]
)
def test_nothing_waits_on_a_run_that_is_cancelled_or_over(ending, state):
    history = History(guarded(), requested(), ending, requested(id="b"))
    assert (history.run("r").state, [each.state for each in approvals_in(history.read())]) == (
        state,
        ["withdrawn"] * 2,
    )
    assert history.refusal(decided()).code == "approval_already_decided"


def test_the_need_for_approval_passes_down_and_cannot_be_dropped():
    history = History(guarded(), started("c", parent=spawned_by("r"), tools={"approve": [], "block": ["x"]}))
    assert fault(history.add(started("g", parent=spawned_by("c")), refunded("g", None))) == "no_approval"


def test_a_producer_may_ask_and_not_decide():
    check_may_send(Caller("producer", "p"), "run.approval_requested", "s")
    with pytest.raises(Refused, match="needs the role operator"):
        check_may_send(Caller("producer", "p"), "run.approval_decided", "s")


def test_arguments_are_shown_so_that_nothing_in_them_is_unseen():
    value = {"to": "Åse\u202e\u200b\U000e0041\x9b"}
    shown = exact_json(json.dumps(value, ensure_ascii=False).encode())
    assert (json.loads(shown), shown.isprintable(), "Åse" in shown) == (value, True, True)


@pytest.mark.parametrize("seed", range(20))
def test_a_call_is_unflagged_exactly_if_it_is_the_first_with_what_was_approved(seed):
    chance, history, asked, usable = random.Random(seed), History(guarded()), {}, {}
    for _ in range(40):
        id, input = chance.choice("abcd"), chance.choice([ARGUMENTS, OTHER])
        if id not in asked and chance.random() < 0.7:
            history.add(requested(id=id, input=input))
            asked[id] = input
        elif asked.get(id) and chance.random() < 0.5:
            history.add(
                decided(id=id, decision=(decision := chance.choice(["approve", "approve", "reject"])))
            )
            usable[id], asked[id] = decision == "approve" and asked[id], None
        else:
            is_clean = fault(history.add(refunded(approval=id, input=input))) is None
            assert is_clean == (usable.get(id) == input)
            usable[id] = not is_clean and usable.get(id)
        assert (history.run("r").state == "waiting") == any(asked.values())
