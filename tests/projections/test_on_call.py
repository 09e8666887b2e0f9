"""Causes, tool calls, the steps of a verdict, and lost runs."""

import json
from math import ceil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from attestream_contracts.api.queries import GetRun, GetStats, ListRuns
from attestream_contracts.runs.views import VerdictStep
from attestream_projections.runs.lineage import LineageProjection
from tests.projections.folding import folded, relinked
from tests.support import spans
from tests.support.history import (
    History,
    cancel_requested,
    event,
    spawned_by,
    started,
    step,
    stopped,
)


def answers(events, *queries):
    with folded(LineageProjection, History(*events).commits) as store:
        return [store.answer("default", query) for query in queries]


def at(time, sent):
    return sent | {"time": f"2026-05-{time}Z"}


@pytest.mark.parametrize(
    ("reason", "said", "cause"),
    [
        ("error", {"error_type": "openai.RateLimitError"}, "openai.RateLimitError"),
        ("error", {"result": {"error": {"type": "overloaded_error"}}}, "overloaded_error"),
        ("error", {"summary": "KeyError: 'ada'"}, "KeyError"),
        ("error", {"error_type": "no mail for ada@example.com"}, "error"),
        ("error", {"error_type": 7, "summary": "Ada: not found"}, "error"),
        ("budget_exhausted", {}, "budget_exhausted"),
        ("completed", {"error_type": "KeyError"}, None),
        ("user_cancelled", {"error_type": "KeyboardInterrupt"}, None),
    ],
)
def test_a_cause_is_a_name_and_outlasts_an_erasure(reason, said, cause):
    events = started("r"), stopped("r", reason, **said), event("content.erased", "run/r", {"reason": "asked"})
    stats, found = answers(events, GetStats(by=("error",)), ListRuns(error=cause or "KeyError"))
    assert [each.error for each in stats.tallies] == [cause] * found.total == ([cause] if cause else [])


def test_a_run_of_format_1_has_the_cause_that_its_stop_gave():
    history = History(started("r"), stopped("r", "error"))
    start, stop = (json.loads(line) | {"format": 1} for line in history.lines)
    stop["data"]["result"] = {"error": {"type": "KeyError", "message": "'ada'"}}
    with folded(LineageProjection, [relinked(history.commits[0], start, stop)]) as store:
        assert [it.error for it in store.answer("default", GetStats(by=("error",))).tallies] == ["KeyError"]


@pytest.mark.parametrize("label", [(), ("team=x",)])
@pytest.mark.parametrize(
    ("day", "began", "failed"), [(1, 4, []), (3, 0, ["long", "silent", "traced"]), (4, 0, [])]
)
def test_a_failure_counts_when_it_happened_and_a_run_when_it_began(label, day, began, failed):
    labels, two_days = {"team": "x"}, 2 * 86_400
    traced = spans.agent(1, attributes={"attestream.label.team": "x"}, start=-21 * 86_400, lasts=two_days)
    events = [
        *(at("01T10:00:00", started(run, labels=labels)) for run in ("long", "silent", "fine")),
        at("03T10:00:00", stopped("long", "error", error_type="KeyError")),
        at("03T10:00:00", stopped("fine")),
        at("03T11:00:00", event("run.lost", "run/silent", {"last_seq": 1})),
        at("04T11:00:00", stopped("silent", "lost")),
        *spans.events(traced | spans.raised("KeyError")),
    ]
    asked = {"since": f"2026-05-0{day}", "until": f"2026-05-0{day + 1}", "label": label}
    every, causes, *lists = answers(
        events,
        GetStats(**asked),
        GetStats(by=("error",), **asked),
        ListRuns(failed=True, **asked),
        ListRuns(error=("KeyError", "lost"), **asked),
    )
    assert (every.total.runs, causes.total.runs) == (began, len(failed))
    for found in lists:
        assert sorted(run.id.replace(spans.run_id(1), "traced") for run in found.runs) == failed


CALLS = st.lists(
    st.tuples(
        st.sampled_from(["01T23:59:30", "02T00:00:10", "02T07:30:00", "04T12:00:00"]),
        st.sampled_from("ab"),
        st.booleans(),
        st.integers(0, 50) | st.integers(0, 10**6),
    ),
    max_size=25,
)


@given(CALLS, st.sampled_from(["01T00:00:00", "02T00:00:00", "02T07:29:00"]))
def test_the_figures_of_a_tool_are_exact_with_and_without_a_label(calls, since):
    events = [started("r", labels={"team": "x"})]
    for number, (time, tool, fails, ms) in enumerate(calls):
        events.append(at(time, step("r", tool, step_id=f"s{number}", kind="tool", status="attempted")))
        events.append(
            step("r", tool, step_id=f"s{number}", status="failed" if fails else None, elapsed_ms=ms)
        )
    expected = []
    for tool in "ab":
        if own := [call for call in calls if call[1] == tool and call[0] >= since]:
            took = sorted(call[3] for call in own)
            ranks = (took[ceil(len(took) * percent / 100) - 1] for percent in (50, 95))
            expected.append((tool, len(own), sum(call[2] for call in own), *ranks))
    asked = (GetStats(by=("tool",), since=f"2026-05-{since}Z", label=label) for label in ((), ("team=x",)))
    for stats in answers(events, *asked):
        assert [(it.tool, it.calls, it.failed, it.p50_ms, it.p95_ms) for it in stats.tallies] == expected


@pytest.mark.parametrize("label", [(), ("team",)])
def test_a_call_counts_once_it_has_begun_and_is_timed_once_it_has_ended(label):
    events = [
        started("r", labels={"team": "x"}),
        step("r", "hangs", kind="tool", status="attempted", elapsed_ms=5),
        at("01T10:00:00", step("r", "t", step_id="s", kind="tool", status="attempted")),
        at("01T10:00:03", step("r", "t", step_id="s")),
        *(step("r", "t", kind="tool", status=each) for each in ("planned", "skipped", "attempted", "failed")),
    ]
    [stats] = answers(events, GetStats(by=("tool",), label=label))
    assert [
        (it.tool, it.calls, it.failed, it.unended, it.p50_ms, it.mean_duration_ms) for it in stats.tallies
    ] == [
        ("hangs", 1, 0, 1, None, None),
        ("t", 3, 1, 1, 3000, 3000),
    ]
    assert stats.total.outcomes == {"attempted": 2, "completed": 1, "failed": 1}


def test_the_mean_of_one_short_call_is_its_duration():
    [stats] = answers([started("r"), step("r", "t", kind="tool", elapsed_ms=0.125)], GetStats(by=("tool",)))
    assert [(it.p50_ms, it.mean_duration_ms) for it in stats.tallies] == [(0.125, 0.125)]


@pytest.mark.parametrize("order", [list, reversed])
def test_a_tool_span_counts_once_in_its_agents_run_whenever_that_comes(order):
    sent = spans.agent(1, **spans.raised("KeyError")), spans.tool(2, 1, lasts=2, **spans.raised("KeyError"))
    stats, found = answers(order(spans.events(*sent)), GetStats(by=("tool",)), ListRuns(tool="grep"))
    assert [(it.tool, it.calls, it.failed, it.p95_ms) for it in stats.tallies] == [("grep", 1, 1, 2000)]
    assert [(run.id, run.error_type, run.verdict_steps) for run in found.runs] == [
        (spans.run_id(1), "KeyError", (VerdictStep("grep", "tool", "failed", step_id=f"{2:016x}"),))
    ]


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(("turn_at", "unended"), [(2, 1), (9, 0)])
def test_a_tool_span_without_a_result_has_ended_only_if_a_turn_followed_it(order, turn_at, unended):
    sent = spans.events(spans.agent(1), spans.answer(2, 1, start=turn_at), spans.tool(3, 1, lasts=1))
    sent[2]["data"]["ending"] = "unknown"
    with folded(LineageProjection, []) as store:
        for commit in History(*order(sent)).commits:
            store.fold([commit])
        [tally] = store.answer("default", GetStats(by=("tool",))).tallies
    assert (tally.calls, tally.unended) == (1, unended)


def test_a_verdict_names_its_steps_as_they_stood_at_the_stop():
    events = [
        started("r"),
        step("r", "retried", step_id="a", kind="tool", status="failed"),
        step("r", "retried", step_id="a", status="completed"),
        step("r", "pay", step_id="b", kind="tool", status="failed"),
        stopped("r", claim="complete"),
        step("r", "pay", step_id="b", status="completed"),
    ]
    for run in (*answers(events, GetRun(run="r")), History(*events).run("r")):
        assert run.verdict_steps == (VerdictStep("pay", "tool", "failed", 2),)


def test_a_flag_finds_a_tree_that_overspends_together():
    events = [started("a", budget={"max_tokens": 10}), started("b", parent=spawned_by("a"))]
    events += (step(run, usage={"input_tokens": 6}) for run in "ab")
    assert [run.id for run in answers(events, ListRuns(flag="over_max_tokens"))[0].runs] == ["a"]


LOST = [
    at("01T10:00:00", started("quick")),
    at("01T10:00:10", stopped("quick")),
    at("01T10:00:00", started("r")),
    at("01T10:00:05", step("r")),
    at("01T10:05:00", cancel_requested("r")),
    at("01T10:20:00", event("run.lost", "run/r", {"last_seq": 3})),
    at("02T06:00:00", cancel_requested("r")),
    at("02T06:00:01", stopped("r", "lost", summary="Closed by Ada.")),
]


@pytest.mark.parametrize("upto", [6, 7, 8])
def test_a_lost_run_has_no_duration_and_no_sign_of_life_from_an_operator(upto):
    run, stats, causes = answers(LOST[:upto], GetRun(run="r"), GetStats(), GetStats(by=("error",)))
    assert (run.updated_at, stats.total.mean_duration_ms) == ("2026-05-01T10:00:05Z", 10_000)
    assert [(each.error, each.runs) for each in causes.tallies] == [("lost", 1)]


def test_the_words_that_close_a_lost_run_are_not_its_report_and_can_be_erased():
    [run] = answers(LOST, GetRun(run="r"))
    assert (run.closing_note, run.summary, run.reported) == ("Closed by Ada.", None, None)
    [run] = answers([*LOST, event("content.erased", "run/r", {"reason": "asked"})], GetRun(run="r"))
    assert run.closing_note is None


@pytest.mark.parametrize(
    "query",
    [
        *(
            GetStats(by=(by,), since="2026-05-01T10:07:00Z")
            for by in ("error", "tool", "model", "label:team")
        ),
        GetStats(by=("tool",), label=("team=x",)),
        GetStats(by=("label:grade", "label:team")),
        ListRuns(label=("grade=good",)),
        GetStats(by=("label:user",), label=("team=x",)),
        ListRuns(stop_reason=("error", "timed_out"), since="2026-05-01"),
        ListRuns(claim="complete", trace_status="trace-conflicted"),
        *(ListRuns(**each) for each in ({"error": "E"}, {"tool": "t"}, {"flag": "over_max_cost"})),
    ],
)
def test_no_question_scans_a_table(query):
    events = [started("r", labels={"team": "x"}), step("r", "t", kind="tool", elapsed_ms=1), stopped("r")]
    events.append(event("run.annotated", "run/r", {"labels": {"grade": "good"}}))
    with folded(LineageProjection, History(*events).commits) as store:
        db, statements = store.db, []
        db.set_trace_callback(statements.append)
        store.answer("default", query)
        db.set_trace_callback(None)
        tables = {name for (name,) in db.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")}
        plans = [row[3] for each in statements for row in db.execute(f"EXPLAIN QUERY PLAN {each}")]
    assert any(line.startswith("SEARCH") for line in plans)
    assert [line for line in plans if line.startswith("SCAN") and line.split()[1] in tables] == []
    assert [line for line in plans if line.startswith("SCAN") and "LEFT-JOIN" in line] == []


def test_a_question_about_a_day_costs_the_same_however_many_runs_came_before():
    day = {"since": "2026-05-20"}
    queries = [GetStats(by=(by,), **day) for by in ("error", "tool", "model")]
    queries += (ListRuns(**each, **day) for each in ({"tool": "t"}, {"failed": True}, {"error": "error"}))

    def cost(earlier):
        times, events, instructions = ["01T10:00:00"] * earlier + ["21T10:00:00"], [], []
        for run, time in enumerate(times):
            call = step(f"r{run}", "t", kind="tool", status="attempted" if run % 2 else "failed")
            events += (at(time, each) for each in (started(f"r{run}"), call, stopped(f"r{run}", "error")))
        with folded(LineageProjection, History(*events).commits) as store:
            store.db.set_progress_handler(lambda: instructions.append(1), 1)
            assert all(store.answer("default", query).total for query in queries)
        return len(instructions)

    assert cost(40) == cost(2)
