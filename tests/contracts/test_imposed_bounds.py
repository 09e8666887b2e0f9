"""What a run may do bounds every run below it, and the ledger flags a breach whoever sends it."""

from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from attestream_contracts.log.data import NamespaceSettings
from attestream_contracts.runs.bounds import bounds_of, narrowed
from attestream_contracts.runs.contract import Call, step_breaches
from attestream_contracts.runs.events import RunStarted, Tools
from tests.support.history import History, spawned_by, started, step, stopped

LINE = (
    started("top", tools={"allow": ["a", "b", "c"]}, models={"block": ["big"]}, read_only=True),
    started("middle", parent=spawned_by("top"), tools={"block": ["b"]}, read_only=False),
    started("low", parent=spawned_by("middle"), tools={"allow": ["a", "b", "d"]}, models={"allow": ["big"]}),
)


def flags(history, run, name, **data):
    return " ".join(history.add(step(run, name, **data)).notes.flags)


@pytest.mark.parametrize("starts", list(permutations(LINE)))
def test_a_child_can_only_narrow_whichever_start_comes_first(starts):
    history = History(*starts)
    assert [flags(history, "low", name, kind="tool") for name in "abcd"] == ["", *["tool_blocked"] * 3]
    assert flags(history, "low", "big", kind="model") == "model_blocked"
    assert flags(history, "low", "write", mutates=True) == "read_only_violated"
    assert history.run("low").imposed.tools == Tools(["a", "b", "c"], ["b"])


def test_what_is_known_holds_while_a_start_is_still_missing():
    history = History(LINE[2], LINE[1])
    assert [flags(history, "low", name, kind="tool") for name in "bd"] == ["tool_blocked", ""]
    history.add(LINE[0])
    assert flags(history, "low", "d", kind="tool") == "tool_blocked"


def test_a_continuation_may_override_its_own_bounds_and_not_those_from_above():
    history = History(*LINE[:2], stopped("middle", "awaiting_input"))
    history.add(started("on", parent={"run": "middle"}, tools={"block": []}))
    assert [flags(history, "on", name, kind="tool") for name in "bd"] == ["", "tool_blocked"]


def test_a_child_that_names_a_forbidden_model_is_flagged_at_its_start():
    record = History(LINE[0]).add(started("child", parent=spawned_by("top"), model="big"))
    assert record.notes.flags == ("model_blocked",)


@pytest.mark.parametrize("run", ["top", "child"])
@pytest.mark.parametrize(
    ("budget", "flag"), [({"max_tokens": 20}, "over_max_tokens"), ({"max_cost_usd": 0.2}, "over_max_cost")]
)
def test_the_call_that_passes_a_budget_is_flagged(run, budget, flag):
    history = History(started("top", budget=budget), started("child", parent=spawned_by("top")))
    usage = {"input_tokens": 7, "output_tokens": 3, "cost_usd": 0.1}
    calls = [flags(history, run, "m", kind="model", usage=usage, step_id=each) for each in "1223"]
    assert calls == ["", "", "", flag]


def test_a_call_that_was_put_off_counts_once_it_is_made():
    history = History(started("r", budget={"max_tool_calls": 1}))
    calls = [("1", "attempted"), ("1", "planned"), ("2", "completed"), ("1", "attempted")]
    found = [flags(history, "r", "t", kind="tool", step_id=each, status=status) for each, status in calls]
    assert found == ["", "", "", "over_max_tool_calls"]


_names = st.none() | st.lists(st.sampled_from("abc"))
_terms = st.builds(RunStarted, tools=st.none() | st.builds(Tools, _names, _names), read_only=st.booleans())


@given(_terms, _terms, st.sampled_from("abc"), st.booleans())
def test_narrowed_terms_forbid_just_what_either_forbids(own, above, name, mutates):
    def breaches(terms):
        call = Call(name, "tool", None, mutates, 0, 0)
        return {breach.flag for breach in step_breaches(terms, call, NamespaceSettings())}

    assert breaches(narrowed(own, bounds_of(above))) == breaches(own) | breaches(above)
