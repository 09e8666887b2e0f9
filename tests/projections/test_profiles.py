"""A profile at a time and as a run saw it, the runs under each value, and policies."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attestream_contracts.api.queries import (
    GetPolicyHistory,
    GetProfile,
    GetTrajectory,
    ListAxes,
    ListAxisRuns,
    ListPolicies,
    ListProfiles,
)
from attestream_contracts.errors import Refused
from attestream_contracts.profiles.views import RunOutcomes
from attestream_projections.profiles import AxesProjection
from attestream_projections.profiles.state import MAX_MATCHED_LINES, diff
from tests.projections.folding import folded, pages
from tests.support.history import (
    History,
    axis_changed,
    configured,
    event,
    policy_changed,
    started,
    step,
    stopped,
)

RISK = {"profile": "default", "axis": "risk_tolerance"}


def on(day, sent):
    return sent | {"time": f"2026-03-{day:02}T00:00:00Z"}


def run(name, reason=None, **data):
    return [started(name, profile="default"), *([stopped(name, reason, **data)] if reason else [])]


def ask(query, *events):
    with folded(AxesProjection, History(*events).commits) as store:
        assert store.cursor.left_out == 0
        return store.answer("default", query)


STORY = History(
    *run("early", "error"),
    on(10, axis_changed(old_value="1", new_value="2")),  # entry 1
    *run("a", "completed", claim="complete", summary="Done."),
    started("across", profile="default"),
    on(12, axis_changed(old_value="confidence=(absent)", new_value="confidence=elicited")),  # 2
    *run("b"),
    event("run.lost", "run/b", {"last_seq": 1}),
    on(20, axis_changed(old_value="value=2", new_value="value=4")),  # 3
    stopped("across", "timed_out"),
    *run("c", "error"),
    on(15, axis_changed(old_value="2", new_value="3")),  # 4, backfilled
    on(16, policy_changed()),  # 5
    *run("d"),
    step("d"),
    started("plain"),
    started("other", profile="other"),
)


@pytest.fixture(scope="module")
def store():
    with folded(AxesProjection, STORY.commits) as opened:
        yield opened


@pytest.mark.parametrize("limit", [1, 100])
def test_a_change_is_set_against_the_one_before_it_of_the_same_field(store, limit):
    changes = [each for page in pages(store, GetTrajectory(**RISK, limit=limit)) for each in page.changes]
    assert [(each.field, each.previous, each.value, each.mismatch) for each in changes] == [
        ("value", None, "2", False),
        ("confidence", None, "elicited", False),
        ("value", "2", "3", False),
        ("value", "3", "4", True),
    ]


def test_a_change_that_gives_no_old_value_contradicts_nothing():
    changes = ask(GetTrajectory(**RISK), axis_changed(new_value="1"), axis_changed(new_value="2")).changes
    assert [(each.previous, each.mismatch) for each in changes] == [(None, False), ("1", False)]


def test_a_run_counts_under_the_value_that_its_start_saw(store):
    trajectory = store.answer("default", GetTrajectory(**RISK))
    assert trajectory.runs_before == RunOutcomes(1, {"error": 1}, {"unresolved": 1}, {"error": 1})
    assert [each.runs for each in trajectory.changes] == [
        RunOutcomes(
            3,
            {"completed": 1, "lost": 1, "timed_out": 1},
            {"complete": 1, "unresolved": 1},
            {"completed": 1, "lost": 1, "timed_out": 1},
        ),
        None,
        RunOutcomes(0, {}, {}),
        RunOutcomes(2, {"error": 1, "running": 1}, {"unresolved": 1}, {"error": 1, "running": 1}),
    ]


@pytest.mark.parametrize(
    ("under", "expected"),
    [
        (0, {"early": None}),
        (1, {"b": "2", "across": "2", "a": "2"}),
        (3, {"d": "4", "c": "4"}),
        (4, {}),
        (None, {"d": "4", "c": "4", "b": "2", "across": "2", "a": "2", "early": None}),
    ],
)
def test_the_runs_under_a_value_are_listed_newest_first(store, under, expected):
    found = list(pages(store, ListAxisRuns(**RISK, under=under, limit=2)))
    assert [(each.id, each.value) for page in found for each in page.runs] == list(expected.items())
    assert {page.total for page in found} == {len(expected)}


@pytest.mark.parametrize(
    ("moment", "expected"),
    [
        ({}, ([("4", "elicited")], 1)),
        ({"at": "2026-03-09"}, ([], 0)),
        ({"at": "2026-03-10T01:00:00+01:00"}, ([("2", None)], 0)),
        ({"at": "2026-03-17"}, ([("3", "elicited")], 1)),
        ({"run": "early"}, ([], 0)),
        ({"run": "across"}, ([("2", None)], 0)),
        ({"run": "c"}, ([("4", "elicited")], 0)),
        ({"run": "d"}, ([("4", "elicited")], 1)),
        ({"run": "other"}, ([], 0)),
    ],
    ids=str,
)
def test_a_profile_at_a_time_and_as_a_run_saw_it(store, moment, expected):
    state = store.answer("default", GetProfile(**moment))
    assert ([(axis.value, axis.confidence) for axis in state.axes], len(state.policies)) == expected


@pytest.mark.parametrize(
    ("query", "says"),
    [
        (GetProfile(run="plain"), "no run 'plain' that names a profile"),
        (GetProfile(run="other", profile="default"), "has the profile 'other'"),
        (GetProfile(run="a", at="2026-03-09"), "only one"),
        (GetProfile(at="March"), "not a time"),
        (ListAxisRuns(**RISK, under=2), "does not change the value"),
        (ListAxisRuns(profile="default", axis="risk"), "unknown axis"),
        (GetPolicyHistory(profile="default", policy="workflow"), "unknown policy"),
    ],
)
def test_a_question_that_has_no_answer_is_refused(store, query, says):
    with pytest.raises(Refused, match=says):
        store.answer("default", query)


@settings(max_examples=25)
@given(st.lists(st.none() | st.tuples(st.integers(1, 3), st.sampled_from(["", "confidence="])), max_size=8))
def test_each_run_saw_what_the_profile_held_when_it_started(moves):
    history, held, seen = History(), (0, None), {}
    for number, move in enumerate(moves):
        if move is None:
            history.add(*run(f"r{number}"))
            seen[f"r{number}"] = held[1]
        else:
            history.add(on(move[0], axis_changed(new_value=f"{move[1]}{number}")))
            held = (move[0], str(number)) if not move[1] and move[0] >= held[0] else held
    with folded(AxesProjection, history.commits) as store:
        assert {each.id: each.value for each in store.answer("default", ListAxisRuns(**RISK)).runs} == seen
        for name, value in seen.items():
            assert [axis.value for axis in store.answer("default", GetProfile(run=name)).axes] in (
                [value],
                [],
            )
        for change in store.answer("default", GetTrajectory(**RISK)).changes:
            assert change.runs is None or change.runs.total == list(seen.values()).count(change.value)


def test_a_change_of_confidence_is_not_the_value_of_an_axis():
    changes = axis_changed(new_value="2"), axis_changed(new_value="confidence=elicited")
    assert [(axis.value, axis.changes) for axis in ask(ListAxes(profile="default"), *changes).axes] == [
        ("2", 2)
    ]


def test_an_own_axis_is_readable_before_its_first_change_and_after_it_is_undeclared():
    query = GetTrajectory(profile="default", axis="top_k")
    declared = configured(own_axes=["top_k"]), configured(blocked_models=[])
    assert ask(query, *declared).changes == []
    assert ask(query, *declared, axis_changed(axis="top_k"), configured(own_axes=[])).total == 1
    with pytest.raises(Refused, match="unknown axis"):
        ask(query, *declared, configured(own_axes=[]))


POLICY = (
    policy_changed(" Gate ", "one\ntwo\n", old_content=""),
    policy_changed("Tone", "Be brief.", file_name="agent_feedback"),
    policy_changed("Gate", "one\nthree"),
    policy_changed("Handoff", "Leave a note."),
    policy_changed("Gate", None, old_content="four"),
)


def test_each_change_of_a_section_has_its_diff():
    changes = ask(
        GetPolicyHistory(profile="default", policy="workflow_policy", section="Gate"), *POLICY
    ).changes
    assert [(each.diff, each.mismatch) for each in changes] == [
        ("@@ -0,0 +1,2 @@\n+one\n+two\n", False),
        ("@@ -1,2 +1,2 @@\n one\n-two\n+three\n", False),
        ("@@ -1 +0,0 @@\n-four\n", True),
    ]


def test_a_profile_with_only_policies_is_listed_with_them():
    policies = ask(ListPolicies(profile="default"), *POLICY).policies
    assert [(each.file_name, each.changes) for each in policies] == [
        ("agent_feedback", 1),
        ("workflow_policy", 4),
    ]
    assert [(each.axes, each.changes) for each in ask(ListProfiles(), *POLICY).profiles] == [(0, 5)]
    assert [each.content for each in ask(GetProfile(), *POLICY).policies] == [
        "Be brief.",
        None,
        "Leave a note.",
    ]


def test_a_very_long_section_is_shown_as_replaced():
    long, size = "a\n" * MAX_MATCHED_LINES + "b\n", MAX_MATCHED_LINES + 1
    assert diff("a", long).splitlines()[:3] == [f"@@ -1,1 +1,{size} @@", "-a", "+a"]
    assert diff(long, long) == ""
