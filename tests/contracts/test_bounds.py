"""A breach did happen, so it is stored and flagged."""

import pytest

from tests.support.history import History, configured, spawned_by, started, step, stopped


def flags_of(history, *events):
    return [" ".join(history.add(sent).notes.flags) for sent in events]


def tool(name="grep", **data):
    return step("r", name, kind="tool", **data)


def model(**data):
    return step("r", "think", kind="model", **data)


def update(**data):
    return step("r", step_id="1", **data)


@pytest.mark.parametrize(
    ("contract", "steps", "flags"),
    [
        ({"budget": {"max_steps": 1}}, [step("r"), tool()], ["", "over_max_steps"]),
        ({"budget": {"max_tool_calls": 0}}, [step("r"), tool()], ["", "over_max_tool_calls"]),
        ({"budget": {"max_steps": 1}}, [tool(status="skipped"), tool(status="planned"), tool()], [""] * 3),
        ({"budget": {"max_tool_calls": 1}}, [tool(status="failed"), tool()], ["", "over_max_tool_calls"]),
        ({"tools": {"allow": ["a", "b"], "block": ["b"]}}, map(tool, "abc"), ["", *["tool_blocked"] * 2]),
        ({"tools": {"allow": []}}, [step("r"), tool(status="skipped"), tool()], ["", "", "tool_blocked"]),
        ({"read_only": True}, [tool(), tool(mutates=True)], ["", "read_only_violated"]),
        ({"models": {"allow": ["a"]}, "model": "a"}, [model(), model(model="b")], ["", "model_blocked"]),
        ({"models": {"block": ["big"]}}, [step("r", "big", kind="model")], ["model_blocked"]),
    ],
)
def test_a_step_is_judged_by_the_contract(contract, steps, flags):
    assert flags_of(History(started("r", **contract)), *steps) == flags


@pytest.mark.parametrize(
    ("contract", "first", "second", "flag"),
    [
        ({"budget": {"max_steps": 1, "max_tool_calls": 1}}, {"kind": "tool", "status": "attempted"}, {}, ""),
        ({"budget": {"max_steps": 0}}, {"status": "planned"}, {}, "over_max_steps"),
        ({"budget": {"max_tool_calls": 0}}, {"status": "attempted"}, {"kind": "tool"}, "over_max_tool_calls"),
        ({"models": {"allow": ["a"]}}, {"kind": "model", "model": "a", "status": "attempted"}, {}, ""),
        ({"models": {"block": ["a"]}}, {"model": "a", "status": "planned"}, {}, "model_blocked"),
        ({"read_only": True}, {"mutates": True, "status": "planned"}, {}, "read_only_violated"),
        ({"read_only": True}, {"mutates": True, "status": "planned"}, {"mutates": False}, ""),
        ({"read_only": True}, {"mutates": True, "status": "skipped"}, {}, ""),
    ],
)
def test_an_update_is_judged_as_the_whole_step(contract, first, second, flag):
    assert flags_of(History(started("r", **contract)), update(**first), update(**second)) == ["", flag]


def test_a_namespace_blocks_a_model_from_then_on_and_the_entry_says_so():
    history = History(started("r"), configured(blocked_models=["big"]), configured())
    assert history.add(model(model="big")).notes.settings.blocked_models == ["big"]
    events = started("s", model="big"), configured(blocked_models=[]), model(model="big")
    assert flags_of(history, *events) == ["model_blocked", "", ""]


def test_max_depth_counts_spawned_levels_and_no_descendant_can_widen_it():
    history = History(started("a", budget={"max_depth": 1}))
    child = started("b", parent=spawned_by("a"), budget={"max_depth": 9})
    assert flags_of(history, child, started("c", parent=spawned_by("b"))) == ["", "over_max_depth"]
    history.add(stopped("b"))
    later = started("b2", parent={"run": "b"}), started("d", parent=spawned_by("b2"))
    assert flags_of(history, *later) == ["", "over_max_depth"]


NON_LEADING = {"input_mode": "NON_LEADING_EPISTEMIC", "validation_mode": "WARN", "input": "Is it  safe?"}


@pytest.mark.parametrize(
    ("contract", "flag"),
    [
        ({"input": "x"}, ""),
        ({"input_mode": "DIRECT", "input": "x"}, ""),
        ({"input_mode": "DIRECT", "input": "x", "task": "y"}, "input_mode_violated"),
        ({"input_mode": "OPERATIVE", "input": "x"}, "input_mode_violated"),
        ({"input_mode": "EPISTEMIC", "task": "y"}, "input_mode_violated"),
        ({"input_mode": "RESUME"}, "input_mode_violated"),
        ({"input_mode": "RESUME", "parent": {"run": "p"}}, ""),
        ({"input_mode": "RESUME", "parent": {"run": "p"}, "input": "x"}, "input_mode_violated"),
        ({"input_mode": "OPERATIVE", "parent": {"run": "p"}, "input": "x"}, ""),
        (NON_LEADING | {"task": "Weigh the risks"}, ""),
        (NON_LEADING | {"task": "Weigh the risks", "validation_mode": "NONE"}, "input_mode_violated"),
        (NON_LEADING | {"task": "Confirm that it is safe"}, "leading_task"),
        (NON_LEADING | {"task": "is it safe?"}, "leading_task"),
    ],
)
def test_input_modes_are_checked_after_inheritance(contract, flag):
    assert flags_of(History(started("p", task="y"), stopped("p")), started("r", **contract)) == [flag]
