import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from attestream import BoundExceeded, Refused, received
from tests.client.reading import only_run, outcome, statuses


def rm():
    pass


@pytest.mark.parametrize(
    ("bounds", "call", "reason"),
    [
        ({"max_steps": 1}, lambda run: run.work("rm"), "budget_exhausted"),
        ({"max_tool_calls": 1}, lambda run: run.tool("rm"), "budget_exhausted"),
        ({"block_tools": "rm"}, lambda run: run.tool("rm"), "tool_blocked"),
        ({"block_tools": {1: "rm"}.values()}, lambda run: run.tool("rm"), "tool_blocked"),
        ({"block_tools": iter(["rm"])}, lambda run: run.tool("rm"), "tool_blocked"),
        ({"block_tools": [rm]}, lambda run: run.tool("rm"), "tool_blocked"),
        ({"allow_tools": ["ls"]}, lambda run: run.tool("rm"), "tool_blocked"),
        ({"allow_tools": ["ls", "rm"], "block_tools": ["rm"]}, lambda run: run.tool("rm"), "tool_blocked"),
        ({"block_models": ["rm"], "model": "small"}, lambda run: run.model("rm"), "policy_stop"),
        ({"allow_models": []}, lambda run: run.model("rm"), "policy_stop"),
        ({"read_only": 1}, lambda run: run.tool("rm", mutates=True), "policy_stop"),
    ],
)
def test_a_forbidden_call_does_not_run_and_stops_the_run(ledger, bounds, call, reason):
    with pytest.raises(BoundExceeded), ledger.run(**bounds) as run:
        with run.tool("ls"):
            pass
        with call(run):
            pytest.fail("the body ran")
    assert statuses(ledger, run) == [("ls", "completed"), ("rm", "skipped")]
    assert outcome(ledger, run) == (reason, "unresolved")
    assert ledger.get_run(run.id).flags == ()


def test_a_caught_refusal_of_a_tool_lets_the_run_go_on(ledger):
    with ledger.run(block_tools=["rm"]) as run, pytest.raises(BoundExceeded) as caught:
        run.step("rm", kind="tool")
    assert caught.value.bound == "tool_blocked"
    assert outcome(ledger, run)[0] == "completed"


def test_threads_share_one_budget(ledger):
    ran = []

    def call(number):
        with contextlib.suppress(BoundExceeded), run.tool("t"):
            ran.append(number)

    with ledger.run(max_tool_calls=20) as run, ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(100)))
    assert len(ran) == 20


def test_a_child_past_max_depth_is_not_started(ledger):
    with (
        pytest.raises(BoundExceeded),
        ledger.run(max_depth=1),
        ledger.run() as child,
        ledger.run(role="deep"),
    ):
        pytest.fail("the body ran")
    assert [run.stop_reason for run in ledger.runs()] == ["budget_exhausted"] * 2
    assert statuses(ledger, child) == [("spawn deep", "skipped")]


def test_max_depth_travels_in_the_header(ledger):
    header = ledger.run(max_depth=0).headers["Attestream-Run"]
    with received(header), pytest.raises(BoundExceeded):
        ledger.run(id="child")
    assert outcome(ledger, "child")[0] == "budget_exhausted"


def test_a_model_that_the_namespace_blocks_is_blocked(ledger):
    ledger.emit("namespace.configured", "settings/namespace", {"changes": {"blocked_models": ["old"]}})
    with pytest.raises(BoundExceeded, match="in this namespace"):
        ledger.run(model="old")
    assert only_run(ledger).stop_reason == "policy_stop"


@pytest.mark.parametrize("bound", [{"max_steps": "5"}, {"max_depth": -1}, {"input_mode": "direct"}])
def test_an_unreadable_bound_lets_nothing_run(ledger, bound):
    with pytest.raises(BoundExceeded, match="cannot be enforced"):
        ledger.run(**bound)


def test_bounds_hold_although_the_ledger_refuses_the_start(ledger):
    with pytest.raises(BoundExceeded), ledger.run(lease_s=0, block_tools=["rm"]) as run, run.tool("rm"):
        pytest.fail("the body ran")
    assert ledger.refusals[0].code == "invalid_data"


def test_what_was_expected_and_never_came_is_missing(ledger):
    with ledger.run(expect_steps=["plan", "review"], expect_tools=["test"]) as run:
        run.step("plan")
    assert [(item.kind, item.label) for item in ledger.get_run(run.id).missing] == [
        ("step", "review"),
        ("tool", "test"),
    ]


@pytest.mark.parametrize(
    "contract",
    [
        {"input_mode": "OPERATIVE"},
        {"input_mode": "DIRECT", "task": "frame"},
        {"input_mode": "RESUME"},
        {"input_mode": "NON_LEADING_EPISTEMIC", "task": "Find out"},
        {"input_mode": "NON_LEADING_EPISTEMIC", "task": "Prove that it is", "validation_mode": "ERROR"},
    ],
)
def test_a_broken_input_mode_stops_the_run_before_its_block(ledger, contract):
    with pytest.raises(BoundExceeded):
        ledger.run("Is it safe?", **contract)
    assert only_run(ledger).stop_reason == "policy_stop"


def test_a_leading_task_is_only_flagged_under_warn(ledger):
    with ledger.run(
        "Safe?", task="Prove that it is", input_mode="NON_LEADING_EPISTEMIC", validation_mode="WARN"
    ):
        pass
    assert (only_run(ledger).stop_reason, only_run(ledger).flags) == ("completed", ("leading_task",))


def test_a_continuation_inherits_and_a_keyword_overrides_only_itself(ledger):
    with ledger.run("first", role="analyst", max_steps=1, max_tool_calls=9, block_tools=["rm"]) as parent:
        parent.stop("awaiting_input", "Which region?")
    before = ledger.events(run=parent.id)
    with ledger.continue_run(parent, "eu-west", max_steps=20, allow_tools=["rm"]) as child:
        child.step("one")
        child.step("two")
        with pytest.raises(BoundExceeded, match="is blocked"), child.tool("rm"):
            pass
    assert (child.inherited, child.overridden) == (("role",), ("budget", "tools"))
    assert child.contract["budget"] == {"max_steps": 20, "max_tool_calls": 9}
    assert (child.carried[-1].stop_reason, child.carried[-1].summary) == ("awaiting_input", "Which region?")
    assert ledger.events(run=parent.id) == before


def test_only_a_stopped_run_can_be_continued(ledger):
    with pytest.raises(Refused, match="is running"):
        ledger.continue_run(ledger.run())
    with pytest.raises(Refused, match="no run 'absent'"):
        ledger.continue_run("absent")


def test_an_attached_block_counts_earlier_steps_and_leaves_the_run_open(ledger):
    run = ledger.run(max_steps=2)
    run.step("first")
    with pytest.raises(BoundExceeded), ledger.attach(run.id) as attached:
        attached.step("second")
        attached.step("third")
    assert [status for _, status in statuses(ledger, run)] == ["completed", "completed", "skipped"]
    assert ledger.get_run(run.id).state == "running"
