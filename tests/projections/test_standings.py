"""What qualifies an outcome: standings, the steps that went wrong, and continuations that nobody took up."""

import pytest
from msgspec import UNSET

from attestream_contracts.api.queries import GetLineage, GetRun, GetStats, GetTrajectory, ListFaults, ListRuns
from attestream_projections.profiles import AxesProjection
from attestream_projections.runs.lineage import LineageProjection
from tests.projections.folding import folded
from tests.support import spans
from tests.support.history import (
    History,
    axis_changed,
    cancel_requested,
    event,
    spawned_by,
    started,
    step,
    stopped,
)


def answer(query, *events, projection=LineageProjection):
    with folded(projection, History(*events).commits) as store:
        return store.answer("default", query)


def test_a_breach_after_the_stop_changes_the_standing_and_not_the_outcome():
    events = [axis_changed(), started("r", profile="default", tools={"block": ["rm"]})]
    for sent, standing in [
        (stopped("r", claim="complete"), "completed"),
        (step("r", "rm", kind="tool"), "out_of_bounds"),
    ]:
        events.append(sent)
        trajectory = answer(GetTrajectory(profile="default"), *events, projection=AxesProjection)
        for counted in (answer(GetStats(), *events).total, trajectory.changes[0].runs):
            assert (counted.outcomes, counted.standings) == ({"completed": 1}, {standing: 1})


def test_a_tree_shows_a_budget_that_its_runs_overspent_together():
    events = [started("r", budget={"max_tokens": 15})]
    for child in "ab":
        events += started(child, parent=spawned_by("r")), step(child, usage={"input_tokens": 10})
    nodes = answer(GetLineage(run="a"), *events).nodes
    assert [node.flags for node in nodes] == [("over_max_tokens",), (), ()]


def test_faults_are_the_steps_that_failed_or_broke_the_contract_in_their_order():
    events = (
        started("r", tools={"block": ["rm"]}),
        step("r", "mended", step_id="s", status="failed"),
        step("r", "rm", kind="tool"),
        step("r", "fine", kind="tool"),
        step("r", "ask", kind="model", status="failed"),
        step("r", "mended", step_id="s", status="completed"),
    )
    faults = answer(ListFaults(run="r"), *events)
    assert [(it.number, it.name, it.why) for it in faults.steps] == [
        (2, "rm", "tool_blocked"),
        (4, "ask", "failed"),
    ]
    first = answer(ListFaults(run="r", limit=1), *events)
    assert (first.steps, first.total) == (faults.steps[:1], 2)


def test_a_span_that_failed_has_the_number_of_its_step():
    events = spans.events(spans.tool(3, 1, status=spans.ERROR), spans.chat(2, 1), spans.agent(1))
    [fault] = answer(ListFaults(run=spans.run_id(1)), *events).steps
    assert (fault.number, fault.why) == (2, "failed")
    assert answer(GetRun(run=spans.run_id(1)), *events).has_failed_step is True


@pytest.mark.parametrize(
    ("later", "unattended"),
    [
        (cancel_requested("next"), True),
        (event("run.alive", "run/next"), UNSET),
        (step("next"), UNSET),
        (stopped("next", "cancelled"), UNSET),
    ],
)
def test_a_continuation_is_unattended_until_it_shows_life_or_ends(later, unattended):
    events = started("r"), stopped("r"), started("next", parent={"run": "r"}), later
    assert answer(GetRun(run="next"), *events).unattended is unattended
    assert [node.unattended for node in answer(GetLineage(run="r"), *events).nodes] == [UNSET, unattended]


def test_each_page_knows_its_place_and_the_page_before():
    with folded(LineageProjection, History(*(started(f"r{n}") for n in range(7))).commits) as store:
        cursors = [None, None]
        for newer in (0, 2, 4, 6):
            page = store.answer("default", ListRuns(limit=2, cursor=cursors[-1], with_place=True))
            assert (page.newer, page.previous) == (newer, cursors[-2])
            cursors.append(page.next)


def test_a_tool_that_failed_finds_its_runs_by_the_time_of_the_call():
    def call(run, day, status):
        return step(run, "search", kind="tool", status=status) | {"time": f"2020-01-0{day}T00:00:00Z"}

    events = [started(run) | {"time": "2020-01-01T00:00:00Z"} for run in ("early", "late", "fine")]
    events += call("early", 1, "failed"), call("late", 3, "failed"), call("fine", 3, "completed")
    events.append(step("fine", "search", kind="model", status="failed"))
    for period, runs in [
        ({}, {"early", "late"}),
        ({"since": "2020-01-02T00:00:00Z"}, {"late"}),
        ({"until": "2020-01-02T00:00:00Z"}, {"early"}),
    ]:
        assert {run.id for run in answer(ListRuns(failed_tool="search", **period), *events).runs} == runs


@pytest.mark.parametrize("stops_at", [1, 5])
def test_statistics_follow_a_budget_that_a_tree_overspends_before_or_after_the_stop(stops_at):
    def used(run, tokens):
        return step(run, step_id="s", usage={"input_tokens": tokens})

    events = [started("r", role="lead", budget={"max_tokens": 15})]
    events += started("a", parent=spawned_by("r")), started("b", parent=spawned_by("a"))
    events += used("a", 10), used("b", 10)
    events.insert(stops_at, stopped("r", claim="complete"))
    history = History()
    with folded(LineageProjection, []) as store:
        for sent, standing in [
            (events, "out_of_bounds"),
            ([used("b", 5)], "completed"),
            ([started("next", role="other", parent={"run": "r"}), used("next", 10)], "completed"),
        ]:
            for each in sent:
                known = len(history.commits)
                history.add(each)
                store.fold(history.commits[known:])
            tallies = store.answer("default", GetStats(by=("role",))).tallies
            assert [it.standings for it in tallies if it.role == "lead"] == [{standing: 1}]


@pytest.mark.parametrize("kind", ["model", "note"])
@pytest.mark.parametrize(
    ("failed", "mended", "standing"),
    [(1, 0, "failed_step"), (2, 1, "failed_step"), (2, 2, "completed"), (102, 101, "failed_step")],
)
def test_a_failed_step_qualifies_a_completion_until_it_is_mended(kind, failed, mended, standing):
    events = [axis_changed(), started("r", profile="default"), step("r")]
    events += (step("r", kind=kind, step_id=str(n), status="failed") for n in range(failed))
    events += (step("r", step_id=str(n), status="completed") for n in range(mended))
    events.append(stopped("r", claim="complete"))
    trajectory = answer(GetTrajectory(profile="default"), *events, projection=AxesProjection)
    for counted in (answer(GetStats(), *events).total, trajectory.changes[0].runs):
        assert (counted.outcomes, counted.standings) == ({"completed": 1}, {standing: 1})
