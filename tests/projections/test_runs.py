"""Runs and steps as readers see them, and the lists of them."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from attestream_contracts.api.queries import GetRun, ListRuns, ListSteps
from attestream_contracts.errors import Refused
from attestream_contracts.jsontext import encode
from attestream_projections import paging
from attestream_projections.runs.lineage import LineageProjection
from tests.projections.folding import folded, pages, relinked
from tests.support.history import History, cancel_requested, event, spawned_by, started, step, stopped

CANCEL, ALIVE = cancel_requested("r"), event("run.alive", "run/r")


def lost(last_seq):
    return event("run.lost", "run/r", {"last_seq": last_seq})


def ask(query, *events):
    with folded(LineageProjection, History(*events).commits) as store:
        return store.answer("default", query)


def run_after(*events):
    return ask(GetRun(run="r"), *events)


def steps_after(*events):
    return json.loads(encode(ask(ListSteps(run="r"), started("r"), *events).steps))


@pytest.mark.parametrize(
    ("events", "state"),
    [
        ([], "running"),
        ([CANCEL, step("r")], "cancelling"),
        ([CANCEL, stopped("r")], "stopped"),
        ([stopped("r"), CANCEL, step("r")], "stopped"),
        ([lost(1)], "lost"),
        ([lost(1), CANCEL, event("x.note", "run/r")], "lost"),
        ([lost(1), ALIVE], "running"),
        ([lost(1), step("r")], "running"),
        ([lost(1), CANCEL, ALIVE], "cancelling"),
        ([lost(1), stopped("r", "lost")], "stopped"),
    ],
)
def test_the_state_of_a_run(events, state):
    assert [run.state for run in ask(ListRuns(state=state), started("r"), *events).runs] == [state]


def test_an_import_without_an_ending_is_open():
    assert run_after(started("r", imported={}), step("r")).state == "open"


def test_a_stopped_run_shows_the_verdict_beside_the_report():
    run = run_after(
        started("r", expects={"steps": ["check"], "tools": ["grep"]}),
        *[event("run.gap", "run/r", {"count": 2})] * 2,
        stopped("r", "Out of budget", claim=True, summary=["a"], missing=["check"], result={"n": 1.5}),
        CANCEL,
    )
    assert (run.stop_reason, run.completion_claim) == ("budget_exhausted", "partial")
    assert astuple(run.reported) == ("Out of budget", True)
    assert (run.summary, bytes(run.result), run.stopped_at) == ("- a", b'{"n":1.5}', "2026-05-22T10:00:04Z")
    assert [(item.kind, item.label) for item in run.missing] == [("step", "check"), ("tool", "grep")]
    assert (run.events_dropped, run.cancel.seq) == (4, 5)
    assert run.flags == ("events_dropped", "claim_lowered", "late")


def test_a_continuation_shows_what_it_inherited_and_overrode():
    parent = started("p", task="t", role="a", model="m") | {"private": ["task"]}
    run = run_after(parent, stopped("p"), started("r", parent={"run": "p"}, role="b"))
    assert (run.parent, run.relation, run.role, run.model) == ("p", "continues", "b", "m")
    assert (run.inherited, run.overridden) == (("model", "task"), ("role",))


def test_a_run_never_shows_a_model_that_did_not_run():
    refused, planned = (
        step("r", model="big", status="skipped"),
        step("r", step_id="1", model="small", status="planned"),
    )
    assert run_after(started("r"), refused, planned).model is None
    assert run_after(started("r"), refused, planned, step("r", step_id="1")).model == "small"


def test_an_update_keeps_the_steps_place_and_what_it_leaves_out():
    first = step("r", "read", step_id="s", kind="tool", status="attempted", input="a", own=1)
    updated, other = steps_after(first, step("r"), step("r", "read", step_id="s", input=None, output="b"))
    assert updated == first["data"] | {
        "status": "completed",
        "output": "b",
        "number": 1,
        "seq": 4,
        "time": "2026-05-22T10:00:02Z",
        "updated_at": "2026-05-22T10:00:04Z",
        "flags": [],
        "attachments": {},
    }
    assert (other["number"], other["kind"]) == (2, "note")


def test_an_update_moves_a_field_into_or_out_of_an_attachment():
    sent = step("r", step_id="s", input="a", output="b")
    (merged,) = steps_after(sent | {"private": ["input"]}, sent | {"private": ["output"]})
    assert (merged["input"], "output" in merged, list(merged["attachments"])) == ("a", False, ["output"])


def test_a_step_and_its_usage_count_once():
    run = run_after(
        started("r"),
        step("r", step_id="s", usage={"input_tokens": 100, "cost_usd": 5}),
        step("r", usage={"input_tokens": 1, "cached_tokens": 1, "cost_usd": 0.2}),
        step("r", step_id="s", usage={"input_tokens": 10, "output_tokens": 4, "cost_usd": 0.1}),
        step("r", step_id="s"),
    )
    assert (run.step_count, astuple(run.usage)) == (2, (11, 4, 1, 0, 0.3, 0))


@pytest.mark.parametrize(
    ("order", "bare", "cause"),
    [
        ([1, 0], None, "has not started"),
        ([0, 0], None, "already started"),
        ([0, 2, 2], None, "not the first"),
        ([0, 1], 1, "no number"),
        ([0, 2], 2, "no outcome"),
    ],
)
def test_an_entry_that_no_ledger_would_write_does_not_pass_unnoticed(order, bare, cause, caplog):
    history = History(started("r"), step("r"), stopped("r"))
    entries = list(map(json.loads, history.lines))
    if bare:
        del entries[bare]["data"]["$ledger"]
    with folded(LineageProjection, [relinked(history.commits[0], *(entries[n] for n in order))]) as store:
        assert (store.cursor.left_out, store.answer("default", GetRun(run="r")).id) == (1, "r")
    assert cause in caplog.text


@pytest.fixture(scope="module")
def listed():
    history = History(
        started("a", role="analyst", labels={"team": "x", "tier": "1"}, export={}, profile="p"),
        started("b", role="it's 100%", labels={"team": "y"}, parent=spawned_by("a")),
        started("c", role="analyst") | {"time": "2026-05-22T11:00:00+02:00"},
        step("b", model="small"),
        stopped("a", "error"),
    )
    with folded(LineageProjection, history.commits) as store:
        yield store


@pytest.mark.parametrize(
    ("filters", "ids"),
    [
        ({}, "bac"),
        ({"state": "running"}, "bc"),
        ({"stop_reason": "error"}, "a"),
        ({"role": "analyst", "state": "running"}, "c"),
        ({"role": "it's 100%"}, "b"),
        ({"role": "%"}, ""),
        ({"model": "small"}, "b"),
        ({"profile": "p"}, "a"),
        ({"parent": "a"}, "b"),
        ({"label": ("team",)}, "ba"),
        ({"label": ("team=y",)}, "b"),
        ({"label": ("team:x", "tier=1", "01")}, "a"),
        ({"label": ("team=y", "tier")}, "b"),
        ({"label": ("team=y", "01")}, ""),
        ({"since": "2026-05-22T12:00:01+02:00"}, "ba"),
        ({"since": "2026-05-22", "until": "2026-05-22T10:00:02Z"}, "ac"),
    ],
)
def test_runs_are_filtered_and_listed_newest_first(listed, filters, ids):
    page = listed.answer("default", ListRuns(**filters))
    assert ([run.id for run in page.runs], page.total, page.next) == (list(ids), len(ids), None)


def test_runs_that_arrive_between_pages_neither_repeat_nor_hide_others():
    history = History(*(started(run) | {"time": "2026-01-01"} for run in "abcdef"))
    seen = []
    with folded(LineageProjection, history.commits) as store:
        for page in pages(store, ListRuns(limit=2)):
            seen.append("".join(run.id for run in page.runs))
            history.add(started(len(seen)))
            store.fold(history.commits[-1:])
    assert seen == ["fe", "dc", "ba"]


def test_a_page_of_large_steps_ends_early(monkeypatch):
    monkeypatch.setattr(paging, "MAX_PAGE_BYTES", 1500)
    with folded(
        LineageProjection, History(started("r"), *[step("r", output="x" * 999)] * 5).commits
    ) as store:
        found = [(len(page.steps), page.total) for page in pages(store, ListSteps(run="r"))]
    assert found == [(2, 5), (2, 5), (1, 5)]


@pytest.mark.parametrize("cursor", ["?", "é", "WzFd", "WyJhIiwxZTMwXQ"])
def test_a_foreign_cursor_is_refused(listed, cursor):
    with pytest.raises(Refused, match="not a cursor of this list"):
        listed.answer("default", ListRuns(cursor=cursor))


@given(st.sampled_from(["cursor", "since", "role", "parent"]), st.text(min_size=1))
def test_any_text_in_a_query_is_answered_or_refused(listed, field, text):
    with suppress(Refused):
        assert listed.answer("default", ListRuns(**{field: text})).total <= 3
