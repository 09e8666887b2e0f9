"""The private fields of a run hold in all its events, and below it."""

import json

from attestream_contracts.chains.records import read_record
from attestream_contracts.runs.fold import evolve_run
from tests.support import spans
from tests.support.erasure import private
from tests.support.history import History, spawned_by, started, step, stopped

ROOT = private(started("root", input="secret"), "input", "output")


def attached(record):
    return {name for name, item in record.notes.attachments.items() if not (item.large or item.inherited)}


def test_they_hold_for_the_runs_own_events_its_children_and_its_continuations():
    history = History(ROOT)
    assert attached(history.add(step("root", input="i", own=1))) == {"input"}
    history.add(stopped("root"))
    assert attached(history.add(started("next", parent={"run": "root"}, input="i", task="t"))) == {"input"}
    assert attached(history.add(started("child", parent=spawned_by("next"), input="i"))) == {"input"}
    large = step("child", input="i" * 70_000, output="o", error="e")
    assert attached(history.add(large)) == {"input", "output", "error"}
    assert attached(history.add(stopped("child", "error", summary="KeyError: secret"))) == {"summary"}
    assert attached(history.add(started("stranger", input="i"))) == set()


def test_a_start_that_names_its_own_overrides_them_for_all_below_it():
    history = History(ROOT, private(started("open", parent=spawned_by("root"))))
    assert attached(history.add(started("a", parent=spawned_by("open"), input="i"))) == set()
    history.add(private(started("other", parent=spawned_by("root")), "task"))
    assert attached(history.add(started("b", parent=spawned_by("other"), input="i", task="t"))) == {"task"}


def test_a_step_adds_to_them_for_itself_alone():
    history = History(ROOT)
    assert attached(history.add(private(step("root", input="i", own=1), "own"))) == {"input", "own"}
    assert attached(history.add(private(step("root", input="i", own=1)))) == {"input"}


def test_runs_that_started_before_their_parent_take_them_up_once_it_has():
    history = History(started("leaf", parent=spawned_by("mid")), started("mid", parent=spawned_by("root")))
    assert attached(history.add(step("leaf", input="i"))) == set()
    history.add(ROOT)
    assert attached(history.add(step("leaf", input="i"))) == {"input"}
    assert attached(history.add(started("new", parent=spawned_by("leaf"), input="i"))) == {"input"}


def test_a_start_of_format_1_passes_down_the_fields_that_were_attached_although_small():
    entry = json.loads(History(private(started("r", task="t", context="c" * 70_000), "task")).lines[0])
    del entry["data"]["$ledger"]["private"]
    assert evolve_run(None, read_record(json.dumps(entry | {"format": 1}).encode())).private == ("task",)


def test_they_hold_for_the_spans_that_are_made_in_the_run():
    history = History(ROOT, started("child", parent=spawned_by("root")))
    said = {"attestream.run": "child", "input.value": "secret", "own": "secret"}
    assert attached(history.add(*spans.events(spans.chat(1, attributes=said)))) == {"input", "attributes"}


def test_a_child_of_format_1_passes_on_those_of_its_parent():
    history = History(ROOT, started("old", parent=spawned_by("root")))
    entry = json.loads(history.lines[1])
    del entry["data"]["$ledger"]["private"]
    history.chain("run/old").state = evolve_run(None, read_record(json.dumps(entry | {"format": 1}).encode()))
    assert attached(history.add(started("new", parent=spawned_by("old"), input="i"))) == {"input"}
