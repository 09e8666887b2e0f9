"""Inherited labels, in every read that takes or shows one."""

from contextlib import contextmanager
from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attestream_contracts.api.queries import GetRun, GetStats, ListRuns, SelectRuns
from attestream_contracts.errors import Refused
from attestream_contracts.runs.labels import Labels, Link, has_labels
from attestream_projections.runs.lineage import LineageProjection
from tests.contracts.test_labels import LINKS
from tests.projections.folding import folded, in_a_row
from tests.support import spans
from tests.support.history import History, spawned_by, started, step, stopped

C9 = {"customer": "c-9"}
FAMILY = (
    started("root", labels=C9 | {"team": "a"}, export={}),
    step("root", usage={"cost_usd": 0.2}),
    stopped("root"),
    started("child", parent=spawned_by("root"), role="helper"),
    step("child", model="small", usage={"cost_usd": 1}),
    started("next", parent={"run": "root"}),
    step("next", usage={"cost_usd": 1}),
    started("other", parent={"run": "root"}, labels={"customer": "c-10"}),
    step("other", usage={"cost_usd": 40}),
    started("below other", parent=spawned_by("other")),
    started("stranger"),
)


@contextmanager
def asking(commits):
    with folded(LineageProjection, commits) as store:
        yield lambda query: store.answer("default", query)


@pytest.fixture(scope="module")
def ask():
    with asking(History(*FAMILY).commits) as ask:
        yield ask


def ids(answer):
    return [run.id for run in answer.runs]


def racing(links):
    """Each start is decided without sight of the others, so they may form a cycle."""
    starts = (started(run, parent=up and spawned_by(up), labels=own) for run, (up, own) in links.items())
    return in_a_row(*(History(start).commits[0] for start in starts))


def test_labels_hold_for_children_and_continuations_unless_they_have_their_own(ask):
    assert ids(ask(ListRuns(label=("customer=c-9",)))) == ["next", "child", "root"]
    assert ids(ask(ListRuns(label=("customer:c-10", "team")))) == ["below other", "other"]
    assert list(ask(GetRun(run="other")).labels.items()) == [("customer", "c-10"), ("team", "a")]
    assert "labels" not in ask(GetRun(run="child")).contract


def test_a_lineage_label_does_not_pass_down(ask):
    assert ids(ask(ListRuns(label=("01",)))) == ["root"]


def test_statistics_by_label_count_what_is_below(ask):
    total = ask(GetStats(label=("customer=c-9",))).total
    assert (total.runs, total.usage.cost_usd) == (3, 2.2)


@pytest.mark.parametrize(
    "grouping",
    [
        {},
        {"bucket": "minute", "by": ("role", "model")},
        {"since": "2026-05-22T10:01"},
        {"until": "2026-05-22"},
    ],
)
def test_statistics_by_a_label_that_all_have_equal_the_stored_ones(grouping):
    with asking(History(*FAMILY[:-1]).commits) as ask:
        assert ask(GetStats(label=("team=a",), **grouping)) == ask(GetStats(**grouping))


@settings(derandomize=True, max_examples=25, deadline=None)
@given(LINKS.map(lambda links: {run: it for run, it in links.items() if it.parent != run}), st.data())
def test_the_store_follows_the_rule_in_any_order_and_through_cycles(links, data):
    arrival = dict(data.draw(st.permutations(list(links.items()))))
    expected = {run: dict(Labels(links.get).of(run)) for run in links}
    with asking(racing(arrival)) as ask:
        assert {run.id: run.labels for run in ask(ListRuns()).runs} == expected
        for label in ("k", "k=1", "j:1:2", "k=1="):
            wanted = {run for run, labels in expected.items() if has_labels(labels, [label])}
            assert (
                set(ids(ask(ListRuns(label=(label,))))) == set(ids(ask(SelectRuns(label=(label,))))) == wanted
            )


def test_a_cycle_shares_its_labels_whichever_run_closes_it():
    for arrival in permutations({"a": Link("b", C9), "b": Link("c", {}), "c": Link("a", {})}.items()):
        with asking(racing(dict(arrival))) as ask:
            assert [run.labels for run in ask(ListRuns(label=("customer",))).runs] == [C9] * 3
            assert sorted(ids(ask(SelectRuns(runs=("b",))))) == ["a", "b", "c"]


def test_a_namespace_inherits_nothing_from_another():
    commits = History(started("root", labels=C9), namespace="other").commits
    with asking(in_a_row(*commits, *History(started("child", parent=spawned_by("root"))).commits)) as ask:
        assert (ask(GetRun(run="child")).labels, ask(ListRuns(label=("customer",))).total) == ({}, 0)


def test_a_producer_learns_no_label_by_spawning_below_the_run_of_another():
    history = History(
        started("root", labels=C9), started("mid", parent=spawned_by("root"), labels={"k": "v"})
    )
    history.add(started("leaf", parent=spawned_by("mid")))
    first, *rest = history.commits
    theirs = type(first)(first.position, first.subject, first.payload.replace(b'"anonymous"', b'"another"'))
    with asking([theirs, *rest]) as ask:
        assert ask(GetRun(run="leaf", producer="anonymous")).labels == {"k": "v"}
        assert ask(GetRun(run="leaf")).labels == C9 | {"k": "v"}


@pytest.mark.parametrize("order", [1, -1])
def test_the_work_for_a_line_of_runs_grows_with_its_length(order):
    def work(length):
        line = {str(n): Link(str(n - 1) if n else None, {f"key {n}": "x"}) for n in range(length)[::order]}
        with folded(LineageProjection, []) as store:
            ticks = []
            store.db.set_progress_handler(lambda: ticks.append(None), 100)
            store.fold(racing(line))
            page = store.answer("default", ListRuns(label=("key 0",), limit=20))
            assert page.total == len(store.answer("default", GetRun(run=str(length - 1))).labels) == length
            return len(ticks)

    assert work(400) < 5 * work(100)


def test_a_selection_by_id_takes_all_below_with_parents_first(ask):
    assert ids(ask(SelectRuns(runs=("other", "root")))) == ["root", "other", "child", "next", "below other"]
    alone = ask(SelectRuns(runs=("root",), alone=True))
    assert (alone.chains, alone.with_copies) == (["run/root"], ["next", "other"])
    with pytest.raises(Refused, match="has no run 'nobody'"):
        ask(SelectRuns(runs=("nobody",)))


def test_a_selection_by_label_leaves_out_a_child_of_another_customer(ask):
    selection = ask(SelectRuns(label=("customer=c-9",)))
    assert (ids(selection), selection.with_copies) == (["root", "child", "next"], ["other"])
    assert ask(SelectRuns()).runs == []


def test_a_selection_names_the_other_runs_of_a_trace():
    history = History(*spans.events(spans.agent(1), spans.agent(2, 1), spans.agent(3, 1)))
    history.add(started("sdk", parent=spawned_by(spans.run_id(2))))
    with asking(history.commits) as ask:
        selection = ask(SelectRuns(runs=(spans.run_id(2),)))
    assert selection.chains == [f"otel/{spans.TRACE}", "run/sdk"]
    assert selection.same_trace == [spans.run_id(1), spans.run_id(3)]


def test_labels_pass_between_spans_and_recorded_runs_in_any_order():
    attributes = {"attestream.run": "root", "user.id": "u-1", "attestream.label.tier": "gold"}
    parts = [
        [started("root", labels=C9)],
        spans.events(spans.agent(1, attributes=attributes)),
        spans.events(spans.agent(2, 1)),
        [started("leaf", parent=spawned_by(spans.run_id(2)))],
    ]
    for arrival in (parts, parts[::-1], parts[2:] + parts[:2]):
        with asking(History(*(event for part in arrival for event in part)).commits) as ask:
            assert ask(GetStats(label=("customer=c-9",))).total.runs == 4
            found = ask(SelectRuns(label=("customer=c-9", "user=u-1", "tier=gold")))
            assert (ids(found), found.shared) == ([spans.run_id(1), spans.run_id(2), "leaf"], [])


def test_a_selection_finds_each_user_of_a_run_that_serves_several():
    calls = (spans.chat(n, 1, attributes={"user.id": f"u-{n}"}) for n in (2, 3))
    with asking(History(*spans.events(spans.span(1), *calls)).commits) as ask:
        for labels in (["user=u-2"], ["user:u-3"], ["user=u-3", "service=checkout"]):
            assert ask(SelectRuns(label=tuple(labels))).chains == [f"otel/{spans.TRACE}"]
        assert ask(SelectRuns(label=("user=u-3",))).same_trace == [spans.run_id()]
        assert ask(SelectRuns(label=("user=u-3",))).mixed == [f"otel/{spans.TRACE}"]
        assert ask(SelectRuns(label=("user",))).mixed == ask(SelectRuns(runs=(spans.run_id(),))).mixed == []
        assert ask(SelectRuns(label=("user=u-3", "service=other"))).chains == []
