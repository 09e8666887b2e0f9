"""Parents and children: inheritance, the carried outcome, and cycles."""

import json
from itertools import permutations

import pytest
from msgspec.structs import astuple

from attestream_contracts.jsontext import encode
from tests.support.history import History, spawned_by, started, step, stopped

PARENT = {
    "input": "first",
    "task": "Find the cause",
    "role": "analyst",
    "budget": {"max_steps": 5, "max_tool_calls": 2},
    "export": {"folder": "incidents", "label": "07"},
    "labels": {"team": "x"},
    "own": "no part of the contract",
}


def continues(run, parent, **data):
    return started(run, parent={"run": parent}, **data)


def contract(history, run):
    return json.loads(encode(history.chain(f"run/{run}").state.contract))


def test_a_continuation_inherits_all_but_input_parent_labels_and_the_export_label():
    history = History(started("a", **PARENT), stopped("a"), continues("b", "a"), stopped("b"))
    child = history.add(continues("c", "b", budget={"max_steps": 9}, role=None, read_only=True))
    assert contract(history, "c") == {
        "task": "Find the cause",
        "role": "analyst",
        "budget": {"max_steps": 9, "max_tool_calls": 2},
        "export": {"folder": "incidents"},
        "parent": {"run": "b"},
        "read_only": True,
    }
    run = history.chain("run/c").state
    assert (run.inherited, child.notes.overridden) == (("export", "role", "task"), ("budget",))


def test_a_continuation_overrides_only_the_parts_that_it_gives():
    history = History(started("a", tools={"block": ["rm"]}, models={"block": ["big"]}), stopped("a"))
    history.add(continues("b", "a", tools={"allow": ["rm"], "block": None}, models={"block": []}))
    assert contract(history, "b")["tools"] == {"allow": ["rm"], "block": ["rm"]}
    assert contract(history, "b")["models"] == {"block": []}
    assert history.add(step("b", "rm", kind="tool")).notes.flags == ("tool_blocked",)


@pytest.mark.parametrize(("asked", "inherited"), [(None, "ran"), ("asked", "asked")])
def test_the_model_that_ran_is_inherited_where_the_contract_names_none(asked, inherited):
    steps = step("a", model="ran"), step("a", model="not run", status="skipped")
    history = History(started("a", model=asked), *steps, stopped("a"), step("a", model="late"))
    history.add(continues("b", "a"))
    assert contract(history, "b")["model"] == inherited


def test_a_continuation_pins_its_parents_stop_and_leaves_the_parent_alone():
    history = History(started("a"))
    stop = history.add(stopped("a"))
    history.add(step("a"))
    parent = history.chain("run/a")
    assert astuple(history.add(continues("b", "a")).notes.parent) == ("run/a", 2, stop.hash)
    assert history.chain("run/a") == parent


def test_the_last_eight_outcomes_are_carried_in_short():
    history = History(started("0", task="t" * 999))
    for run in range(10):
        stop = stopped(run, "awaiting_input", claim="partial", summary={"found": "s" * 999})
        child = history.add(stop, continues(run + 1, str(run)))
    assert [item.run for item in child.notes.carried] == list("23456789")
    told = ("9", "awaiting_input", "partial", "t" * 320, "FOUND: " + "s" * 693)
    assert astuple(child.notes.carried[-1]) == told


@pytest.mark.parametrize(("before", "cause"), [([], "has not started"), ([started("a")], "has not stopped")])
def test_a_continuation_waits_for_its_parents_stop(before, cause):
    refusal = History(*before).refusal(continues("b", "a"))
    assert (refusal.code, refusal.retryable) == ("parent_not_stopped", True)
    assert cause in refusal.message


@pytest.mark.parametrize(
    ("before", "own", "flags"),
    [
        ([], {"parent": spawned_by("a")}, ()),
        ([started("a", **PARENT), stopped("a")], {"parent": spawned_by("a")}, ()),
        ([], {"imported": {}}, ("parent_absent",)),
        ([started("a", **PARENT)], {"imported": {}}, ()),
        ([started("a", **PARENT, profile="p"), stopped("a")], {"imported": {}}, ()),
    ],
)
def test_spawned_and_imported_runs_inherit_nothing_and_need_no_parent(before, own, flags):
    notes = History(*before).add(started("b", **{"parent": {"run": "a"}} | own)).notes
    assert (notes.flags, notes.inherited, notes.carried, notes.profile) == (flags, {}, (), None)


@pytest.mark.parametrize("relation", ["continues", "spawned"])
def test_a_run_cannot_be_its_own_parent(relation):
    refusal = History().refusal(started("a", parent={"run": "a", "relation": relation}))
    assert (refusal.code, refusal.retryable) == ("parent_cycle", False)


def test_the_start_that_would_close_a_cycle_is_refused_in_any_order():
    ring = [started(run, parent=spawned_by(parent)) for run, parent in zip("abcde", "bcdea", strict=True)]
    for *first, last in permutations(ring):
        assert History(*first).refusal(last).code == "parent_cycle"


def test_a_cycle_is_seen_through_continuations():
    history = History(started("a", parent=spawned_by("c")), stopped("a"), continues("b", "a"), stopped("b"))
    assert history.refusal(continues("c", "b")).code == "parent_cycle"


def test_a_cycle_that_a_race_stored_does_not_trap_a_later_child():
    history = History(started("a", parent=spawned_by("b")))
    history.chains |= History(started("b", parent=spawned_by("a"))).chains
    assert history.add(started("c", parent=spawned_by("a"))).notes.unseen_ancestor is None
