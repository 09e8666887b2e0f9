"""What ties a trace's runs to the rest: labels, the run that they were made in, leases and old ids."""

import pytest

from attestream_contracts.api.queries import GetLineage, GetRun, GetTrace, ListRuns, ListSteps, SelectRuns
from attestream_contracts.errors import Refused
from attestream_projections.runs import supervision
from attestream_projections.runs.lineage import LineageProjection
from attestream_projections.runs.supervision import SupervisionProjection
from attestream_projections.tracefile.projection import TracesProjection
from tests.projections.folding import folded
from tests.support.approvals import decided, guarded, refunded, requested
from tests.support.erasure import content_erased
from tests.support.history import History, event, spawned_by, started, step, stopped
from tests.support.recordings import runs_of
from tests.support.spans import TRACE, agent, answer, chat, events, raised, run_id, span, tool

IN_JOB = {"attestream.run": "job"}


def lost(last_seq):
    return event("otel.lost", f"otel/{TRACE}", {"last_seq": last_seq})


def by_id(*sent):
    return {run["id"]: run for run in runs_of(list(sent))}


def test_labels_come_from_a_runs_spans_and_from_those_around_it_and_the_nearest_wins():
    request = {
        "user.id": "ann",
        "session.id": "s",
        "attestream.label.tier": 2,
        "attestream.label.team": "web",
    }
    runs = by_id(
        *events(
            span(1, None, request),
            agent(2, 1, attributes={"attestream.label.team": "billing"}),
            tool(3, 2, {"attestream.label.customer": "c-9", "attestream.label.trace_id": "forged"}),
            agent(4, 3, attributes={"user.id": "bob"}),
            agent(5, 1),
        )
    )
    shared = {"trace_id": TRACE, "service": "checkout", "conversation": "s", "tier": "2"}
    assert {name: run["labels"] for name, run in runs.items()} == {
        run_id(2): shared | {"user": "ann", "team": "billing", "customer": "c-9"},
        run_id(4): shared | {"user": "bob", "team": "billing", "customer": "c-9"},
        run_id(5): shared | {"user": "ann", "team": "web"},
    }


@pytest.mark.parametrize("marked", [1, 2, 3])
@pytest.mark.parametrize("run_comes_first", [True, False])
def test_a_trace_is_a_child_of_the_run_that_its_spans_name(marked, run_comes_first):
    made = [(span, 1, None), (agent, 2, 1), (tool, 3, 2)]
    sent = events(*(make(n, parent, attributes=IN_JOB if n == marked else {}) for make, n, parent in made))
    sent.insert(0 if run_comes_first else 3, started("job", labels={"customer": "c-9"}))
    child = by_id(*sent)[run_id(2)]
    assert (child["parent"], child["relation"], child["labels"]["customer"]) == ("job", "spawned", "c-9")


@pytest.mark.parametrize("order", [1, -1])
def test_a_trace_that_names_its_own_descendant_makes_no_cycle(order):
    sent = [started("job", parent=spawned_by(run_id(2))), *events(agent(1, attributes=IN_JOB), agent(2, 1))]
    with folded(LineageProjection, []) as store:
        for commit in History(*sent[::order]).commits:
            store.fold([commit])
        nodes = store.answer("default", GetLineage(run="job")).nodes
    assert (len(nodes), sum("parent_cycle" in node.flags for node in nodes)) == (3, 1)


@pytest.mark.parametrize("envelope", [{}, {"specversion": "1.0", "source": "app", "id": "1", "tenant": "a"}])
@pytest.mark.parametrize("carrier", [0, 1])
def test_a_traceparent_on_an_event_links_its_run_to_the_trace_also_after_an_erasure(carrier, envelope):
    sent = [started("job"), step("job"), started("other") | {"traceparent": f"00-{'0' * 32}-{'1' * 16}-01"}]
    sent[carrier] |= envelope | {"traceparent": f"00-{TRACE}-{'1' * 16}-01"}
    with folded(
        LineageProjection, History(*sent, *events(agent(1)), content_erased("run/job")).commits
    ) as store:
        linked = store.answer("default", ListRuns(label=("trace_id",))).runs
    assert {run.id: run.labels["trace_id"] for run in linked} == {"job": TRACE, run_id(1): TRACE}


def test_a_forbidden_call_that_only_a_span_shows_flags_its_run_and_the_one_that_forbade_it():
    start = started("job", tools={"block": ["grep"]}, models={"allow": ["small"]})
    calls = events(agent(1, attributes=IN_JOB), tool(2, 1, IN_JOB), chat(3, 1, 0, IN_JOB))
    runs = by_id(start, *calls, step("job"), stopped("job"))
    assert [runs[name]["flags"] for name in ("job", run_id(1))] == [["tool_blocked"]] * 2
    paused = events(tool(2, None, IN_JOB, **raised("GraphInterrupt")))
    assert by_id(start, *paused)["job"]["flags"] == []


def test_a_call_that_the_sdk_has_recorded_counts_there_alone():
    twice = IN_JOB | {"attestream.recorded": True}
    calls = events(agent(1, attributes=twice), tool(2, 1, twice), answer(3, 1, used=7, attributes=twice))
    run = by_id(started("job", tools={"block": ["grep"]}), *calls)[run_id(1)]
    assert [each["kind"] for each in run["steps"]] == ["note", "note"]
    assert (run["stop_reason"], run["flags"], any(run["usage"].values())) == ("completed", [], False)


@pytest.mark.parametrize(
    ("before", "fails", "is_flagged"),
    [
        ([], False, True),
        ([], True, True),
        ([requested("job")], False, True),
        ([requested("job"), decided("job", decision="reject")], False, True),
        ([requested("job"), decided("job")], False, False),
        ([requested("job")], True, False),  # the call has given up its wait
        (
            [requested("job"), decided("job", decision="reject"), refunded("job", status="skipped")],
            False,
            False,
        ),
    ],
)
def test_a_tool_that_only_a_span_shows_needs_its_approval_too(before, fails, is_flagged):
    call = tool(2, 1, IN_JOB | {"gen_ai.tool.name": "refund"}, **raised("OSError") if fails else {})
    runs = by_id(guarded("job"), *before, *events(agent(1, attributes=IN_JOB), call))
    assert [runs[name]["flags"] for name in ("job", run_id(1))] == [["unapproved_tool"] * is_flagged] * 2
    assert (runs[run_id(1)]["trace_status"] == "trace-conflicted") == is_flagged


def test_an_agent_whose_span_never_comes_is_lost_until_a_later_span_revives_it():
    first, second, own = events(chat(2, 1, 0, {"attestream.lease_s": 60}), answer(3, 1), agent(1))
    history, shown = History(first, lost(1), second, lost(3), own), []
    with folded(LineageProjection, []) as runs, folded(SupervisionProjection, []) as leases:
        for commit in history.commits:
            runs.fold([commit])
            leases.fold([commit])
            ((run,), (watched,)) = (
                runs.answer("default", ListRuns()).runs,
                supervision.changed_since(leases.db, 0),
            )
            shown.append((run.stop_reason or run.state, supervision.lease_of(watched.run)))
    assert shown == [("open", 60), ("lost", None), ("open", 60), ("lost", None), ("completed", None)]
    assert history.refusal(lost(4)).code == "run_not_lost"


def test_the_end_of_a_web_request_does_not_end_an_agent_whose_span_is_missing():
    assert by_id(*events(span(1), answer(3, 2)))[run_id()]["state"] == "open"


@pytest.mark.parametrize("entry", [{"flags": 0x300}, {"kind": 2}], ids=["flags", "a server without flags"])
def test_no_lease_waits_for_a_parent_in_another_service(entry):
    sent = events(answer(2, 1), span(1, 9, **entry))
    with folded(SupervisionProjection, History(*sent).commits) as store:
        assert [supervision.lease_of(each.run) for each in supervision.changed_since(store.db, 0)] == [None]
    run = by_id(*sent)[run_id()]
    assert (run["stop_reason"], run["trace_status"], run["flags"]) == ("completed", "trace-supported", [])


def test_an_id_that_is_no_longer_a_runs_leads_to_the_run_that_has_its_span():
    commits = History(*events(span(1), agent(2, 1), span(3, 2), agent(4, 3), span(5, 4))).commits
    with folded(LineageProjection, commits) as store, folded(TracesProjection, commits) as files:
        for old, now in {None: 2, 1: 2, 3: 2, 5: 4}.items():
            assert store.answer("default", GetRun(run=run_id(old))).id == run_id(now)
            assert store.answer("default", SelectRuns(runs=(run_id(old),))).runs[0].id == run_id(now)
            for where, query in ((store, ListSteps), (store, GetLineage), (files, GetTrace)):
                assert where.answer("default", query(run=run_id(old))) == where.answer(
                    "default", query(run=run_id(now))
                )
        with pytest.raises(Refused, match="has no run"):
            store.answer("default", GetRun(run=run_id(6)))
