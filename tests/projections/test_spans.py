import json
from contextlib import contextmanager
from random import Random
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from attestream_contracts.api.queries import GetLineage, GetRun, GetStats, GetTrace, ListRuns, ListSteps
from attestream_contracts.jsontext import encode
from attestream_contracts.log.entry import GENESIS, Commit, entry_hash
from attestream_contracts.runs.events import Outcome
from attestream_contracts.spans.events import Ending
from attestream_contracts.spans.fold import RecordedTrace
from attestream_contracts.spans.outline import outline_of
from attestream_contracts.spans.views import recorded_run
from attestream_projections import paging
from attestream_projections.runs import lineage, tables
from attestream_projections.runs import spans as span_index
from attestream_projections.runs.lineage import LineageProjection
from attestream_projections.tracefile.projection import TracesProjection
from attestream_projections.tracefile.trace import is_sealed
from tests.projections.folding import folded, pages, relinked
from tests.support import whole_trace
from tests.support.history import History, event, spawned_by, started
from tests.support.recordings import runs_of, without_seq
from tests.support.spans import ERROR, OK, TRACE, agent, answer, chat, events, run_id, span, tokens, tool

SHAPE = (
    "started_at",
    "role",
    "model",
    "parent",
    "relation",
    "step_count",
    "usage",
    "usage_by_model",
    "flags",
)
BY_EVERYTHING = GetStats(bucket="minute", by=("role", "model"))


@contextmanager
def asking(*spans):
    with folded(LineageProjection, History(*events(*spans)).commits) as store:
        yield lambda query: json.loads(encode(store.answer("default", query)))


def answers(store):
    runs = [run for page in pages(store, ListRuns(limit=2)) for run in page.runs]
    steps = [
        [step for page in pages(store, ListSteps(run=run.id, limit=2)) for step in page.steps] for run in runs
    ]
    trees = [store.answer("default", GetLineage(run=run.id)) for run in runs]
    tagged = store.answer("default", ListRuns(label=("service=checkout",), limit=1))
    found = store.answer("default", ListRuns(q="planner"))
    return json.loads(encode([runs, steps, trees, store.answer("default", BY_EVERYTHING), tagged, found]))


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        pytest.param(
            [agent(1), chat(2, 1, 7), chat(3, 2, 7), span(4, 3), chat(5, 4, 7)], {1: 7}, id="levels"
        ),
        pytest.param([agent(1, attributes=tokens(12)), chat(2, 1, 5), chat(3, 1, 7)], {1: 12}, id="a sum"),
        pytest.param([agent(1, attributes=tokens(12)), chat(2, 1)], {1: 12}, id="only the sum"),
        pytest.param([agent(1, attributes=tokens(12)), chat(3, 2, 12)], {1: 12}, id="across a gap"),
        pytest.param(
            [agent(1, attributes=tokens(12)), chat(2, 1, 5), agent(3, 1), chat(4, 3, 7)],
            {1: 5, 3: 7},
            id="a child's",
        ),
        pytest.param(
            [agent(1), chat(2, 1, 5), tool(3, 2), agent(4, 3), chat(5, 4, 7)],
            {1: 5, 4: 7},
            id="an agent that a call asked for",
        ),
    ],
)
def test_tokens_count_once(spans, expected):
    with asking(*spans) as ask:
        used = {run["id"]: run["usage"]["input_tokens"] for run in ask(ListRuns())["runs"]}
        assert used == {run_id(number): count for number, count in expected.items()}
        assert ask(GetStats())["total"]["usage"]["input_tokens"] == sum(expected.values())


def test_wrappers_of_a_call_are_notes_and_keep_a_figure_that_only_they_have():
    priced = chat(2, 1, 7, {"gen_ai.usage.cost": 0.5})
    with asking(tool(4, 1, status=ERROR), chat(3, 2, 7), priced, agent(1)) as ask:
        steps = ask(ListSteps(run=run_id(1)))["steps"]
    assert [(step["number"], step["kind"], step["status"], step.get("usage")) for step in steps] == [
        (1, "note", "completed", {"cost_usd": 0.5}),
        (2, "model", "completed", {"input_tokens": 7}),
        (3, "tool", "failed", None),
    ]


def test_a_run_shows_its_agent_span():
    said = {"input.value": "Why?", "output.value": "Because.", "session.id": "s1"}
    with asking(agent(1, attributes=said, status=OK), chat(2, 1)) as ask:
        (run,) = ask(ListRuns(q="why because s1"))["runs"]
    assert run["labels"] == {"trace_id": TRACE, "service": "checkout", "conversation": "s1"}
    assert run["contract"] == {"input": "Why?", "role": "planner", "model": "small"}
    assert (run["chain"], run["summary"], run["step_count"]) == (f"otel/{TRACE}", "Because.", 1)
    assert (run["started_at"][11:19], run["stopped_at"][11:19]) == ("10:00:01", "10:00:31")


@pytest.mark.parametrize(("start", "parent"), [(5, run_id(2)), (100, None)])
def test_an_agent_cut_off_by_a_lost_span_goes_under_the_only_agent_that_was_running(start, parent):
    with asking(span(1), agent(2, 1), agent(4, 3, start=start)) as ask:
        run = ask(GetRun(run=run_id(4)))
    assert (run["parent"], run["flags"]) == (parent, ["parent_absent"])


def test_private_content_changes_no_run_and_enters_no_table():
    sent = events(agent(1, attributes={"input.value": "a diagnosis"}, status=OK), answer(2, 1, used=7))
    history = History(*(each | {"private": ["input", "output", "attributes"]} for each in sent))
    with folded(LineageProjection, history.commits) as store:
        run = store.answer("default", GetRun(run=run_id(1)))
        assert b"a diagnosis".hex() not in "".join(store.db.iterdump()).lower()
    assert (run.role, run.usage.input_tokens, run.completion_claim) == ("planner", 7, "complete")
    assert run.attachments.keys() == {"input"}


def test_a_provisional_run_leaves_no_trace_and_notices_name_the_runs_that_changed():
    first, second, third, fourth = History(*events(chat(2, 1, 7), agent(1), agent(3, 1), tool(4, 3))).commits
    chain = f"otel/{TRACE}"
    with folded(LineageProjection, [first]) as store:
        assert store.answer("default", GetRun(run=run_id())).state == "open"
        assert set(store.fold([second])["default"].subjects) == {chain, f"run/{run_id()}", f"run/{run_id(1)}"}
        assert [run.id for run in store.answer("default", ListRuns()).runs] == [run_id(1)]
        assert [tally.role for tally in store.answer("default", BY_EVERYTHING).tallies] == ["planner"]
        for table in ("runs", "facets", "texts", "span_counts"):
            assert store.db.execute(f"SELECT count(*) FROM {table}").fetchone() == (1,)
        store.fold([third])
        assert store.fold([fourth])["default"].subjects == [chain, f"run/{run_id(3)}"]


def test_a_notice_names_only_the_chain_where_its_runs_would_not_fit(monkeypatch):
    monkeypatch.setattr(lineage, "MAX_NOTICED_SPAN_RUNS", 1)
    with folded(LineageProjection, []) as store:
        notice = store.fold(History(*events(agent(1), agent(2, 1))).commits)["default"]
    assert notice.subjects == [f"otel/{TRACE}"]


def test_a_trace_is_derived_once_for_all_the_commits_of_a_transaction(monkeypatch):
    calls, derive = [], span_index.Trace
    monkeypatch.setattr(span_index, "Trace", lambda *given, lost: calls.append(1) or derive(*given))
    with asking(*(chat(number, 1) for number in range(2, 50))):
        assert len(calls) == 1


def test_a_span_that_was_forged_twice_into_a_chain_counts_once():
    history = History(*events(chat(1, used=7)))
    entry = json.loads(history.lines[0])
    with folded(LineageProjection, [relinked(history.commits[0], entry, entry)]) as store:
        assert (store.answer("default", GetStats()).total.usage.input_tokens, store.cursor.left_out) == (7, 1)


def test_a_run_has_a_trace_file(tmp_path):
    history = History(*events(agent(1), agent(2, 1, "critic", status=ERROR), tool(3, 2)))
    with folded(TracesProjection, history.commits) as store:
        text = store.answer("default", GetTrace(run=run_id(2))).markdown
    assert is_sealed(text)
    for line in ("# critic Evidence", "- Stop Reason: error", "- Step 1 (tool, completed): grep"):
        assert f"\n{line}\n" in text


@st.composite
def traces(draw):
    """Any shape at all: several roots or none, absent parents, cycles, equal times."""
    count = draw(st.integers(1, 9))
    spans = []
    for number in range(1, count + 1):
        make, parent = draw(st.sampled_from([agent, answer, chat, span])), draw(st.integers(0, count + 1))
        status, start = draw(st.sampled_from([{}, OK, ERROR])), draw(st.sampled_from([0, 1, 70]))
        used = tokens(draw(st.integers(0, 3)))
        spans.append(make(number, parent, attributes=used, status=status, start=start))
    return events(*spans)


@settings(max_examples=30)
@given(traces(), st.randoms(use_true_random=False))
def test_neither_batching_nor_the_order_of_arrival_changes_an_answer(sent, random):
    ordinary = started("plain", parent=spawned_by(run_id(1))) | {"time": "2026-05-22T10:00:00Z"}
    history = History(*sent[:2], ordinary, *sent[2:])
    with folded(LineageProjection, history.commits) as store:
        whole = answers(store)
    with folded(LineageProjection, []) as store:
        for commit in history.commits:
            store.fold([commit])
        assert answers(store) == whole
    with folded(LineageProjection, History(*random.sample(sent, len(sent)), ordinary).commits) as store:
        shuffled = answers(store)
    for step in (step for each in (whole, shuffled) for steps in each[1] for step in steps):
        del step["seq"]
    assert shuffled[:4] == whole[:4]

    fields = Outcome.__struct_fields__
    shown = {run["id"]: run["stop_reason"] and Outcome(*map(run.get, fields)) for run in whole[0]}
    recorded = RecordedTrace(history.read()).runs
    assert shown == {name: run.outcome for name, run in recorded.items()} | {"plain": None}


def random_spans(random):
    """As `traces`, and with all that a run takes from the first or the last of its spans."""
    count, rootless = random.randint(1, 12), random.random() < 0.3
    for number in range(1, count + 1):
        parent = random.randint(rootless, count + 1 if random.random() < 0.3 else max(number - 1, rootless))
        given = {
            "gen_ai.usage.input_tokens": random.randint(1, 3),
            "gen_ai.usage.cost": random.choice([0.1, 0.7]),
            "gen_ai.request.model": random.choice("abc"),
            "gen_ai.conversation.id": random.choice("xyz"),
            "input.value": f"in {number}",
            "output.value": f"out {number}",
        }
        attributes = {name: value for name, value in given.items() if random.random() < 0.4}
        fields = {"status": random.choice([{}, OK, ERROR]), "start": random.choice([0, 1, 2, 70])}
        make = random.choice([agent, answer, chat, span, tool])
        yield make(
            number,
            parent,
            **fields,
            attributes={"gen_ai.tool.name": f"t{number}"} if make is tool else attributes,
        )


def runs_with_steps(store):
    """Each run as it is stored, and so without the labels that it inherits."""
    return {
        run.id: (
            tables.find_run(store.db, "default", run.id).run.view(),
            [step for page in pages(store, ListSteps(run=run.id, limit=2)) for step in page.steps],
        )
        for run in store.answer("default", ListRuns()).runs
    }


def check_against_the_whole_trace(found, records):
    expected = whole_trace.span_runs(TRACE, (outline_of(record, record.event) for record in records))
    assert found.keys() == {run.id for run in expected}
    for run in expected:
        (view, steps), bare = found[run.id], whole_trace.run_view(TRACE, run)
        assert [getattr(view, name) for name in SHAPE] == [getattr(bare, name) for name in SHAPE]
        shown = [[step.get(name) for name in ("step_id", "kind", "usage", "flags")] for step in steps]
        assert encode(shown) == encode(
            [[each.span.id, each.kind, each.usage, each.flags] for each in run.steps]
        )
        assert bool(view.has_failed_step) == any(encode(step["status"]) == b'"failed"' for step in steps)
        recorded = recorded_run(records, run.id)
        assert (recorded.view, list(recorded.steps())) == (view, steps)
        assert recorded.parent_started_at == (run.parent and found[run.parent][0].started_at)


@pytest.mark.parametrize("seed", range(4))
def test_after_each_batch_the_store_agrees_with_the_whole_trace_and_names_what_changed(seed):
    random = Random(seed)
    for _ in range(25):
        sent = events(*random_spans(random))
        history, before, end = History(*random.sample(sent, len(sent))), {}, 0
        with folded(LineageProjection, []) as store:
            while end < len(sent):
                end += random.randint(1, 3)
                notice = store.fold(history.commits[:end])["default"]
                found = runs_with_steps(store)
                check_against_the_whole_trace(found, history.read()[:end])
                changed = {run for run in before.keys() | found.keys() if before.get(run) != found.get(run)}
                assert set(notice.subjects) == {f"otel/{TRACE}", *(f"run/{run}" for run in changed)}
                before = found


def random_framework_spans(random):
    """With every field by which a span's meaning depends on other spans."""
    count = random.randint(1, 14)
    for number, sent in enumerate(
        events(
            *(span(each + 1, start=random.randint(0, 3), lasts=random.randint(0, 3)) for each in range(count))
        ),
        1,
    ):
        parent = (
            random.randint(0, count + 1)
            if random.random() < 0.2
            else random.randint(min(1, number - 1), number - 1)
        )
        kind = random.choice(["agent", "model", "model", "tool", "tool", "other", "other"])
        given = {
            "status": random.choice(["ok", "error"]),
            "ending": random.choice(get_args(Ending)),
            "usage": {random.choice(["input_tokens", "output_tokens"]): number}
            | random.choice([{}, {}, {"cost_usd": 0.5}]),
            "labels": {random.choice("ab"): str(number)},
            "output": f"out {number}",
            **dict.fromkeys(("call_id", "tool", "graph_task"), random.choice("xy")),
            "model": random.choice(["x", "gpt-4o"]),
            **dict.fromkeys(("takes_over", "remote_parent", "tool_part", "wraps"), True),
        }
        fields = {name: value for name, value in given.items() if random.random() < 0.5}
        fields |= {"kind": kind, "parent_span_id": f"{parent:016x}" if parent else None}
        yield sent | {"data": sent["data"] | fields | {"aside": random.random() < 0.1}}
        for at in range(random.choice([0, 0, 1, 2])):
            logged = {"trace_id": TRACE, "span_id": sent["id"], "ending": random.choice(get_args(Ending))}
            yield event("otel.log", sent["subject"], logged, time=f"2026-05-22T10:00:0{at}Z")


@pytest.mark.parametrize("seed", range(3))
def test_repeats_graphs_and_hand_overs_come_out_the_same_in_any_order_and_batches(seed):
    random = Random(seed)
    for _ in range(10):
        sent = list(random_framework_spans(random))
        assert without_seq(runs_of(sent, random)) == without_seq(runs_of(sent))


def exported(count, agent_every):
    """Commits of ten spans as an exporter sends them: calls, then their agent, and the root last."""
    root = count + 1
    entry = json.loads(History(*events(chat(1, root, 7, {"session.id": "s"}))).lines[0])
    lines, prev = [], GENESIS
    for number in range(1, root + 1):
        around = -(-number // agent_every) * agent_every
        if number == root:
            fields = {"kind": "agent", "parent_span_id": None}
        elif number == around:
            fields = {"kind": "agent", "parent_span_id": f"{root:016x}"}
        else:
            fields = {"parent_span_id": f"{root if number % 2 or around > count else around:016x}"}
        span_id = f"{number:016x}"
        data = entry["data"] | fields | {"span_id": span_id}
        lines.append(encode(entry | {"seq": number, "prev": prev, "id": span_id, "data": data}))
        prev = entry_hash(lines[-1])
    subject = f"attest.log.default.otel.{TRACE}"
    return [Commit(at // 10 + 1, subject, b"\n".join(lines[at : at + 10])) for at in range(0, root, 10)]


def work_of(store, action):
    """The instructions that SQLite runs for it, which count the rows that it reads and writes."""
    instructions = []
    store.db.set_progress_handler(lambda: instructions.append(1), 1)
    action()
    store.db.set_progress_handler(None, 1)
    return len(instructions)


@pytest.mark.parametrize("agent_every", [5, 10**6])
def test_a_batch_costs_the_same_late_in_a_trace_as_early(agent_every):
    commits = exported(2000, agent_every)
    with folded(LineageProjection, commits[:5]) as store:
        early = work_of(store, lambda: store.fold(commits[:6]))
        store.fold(commits[:199])
        assert work_of(store, lambda: store.fold(commits[:200])) < 1.1 * early


def test_a_page_costs_the_same_wherever_it_lies_and_however_long_the_run_is():
    def last_page(count):
        with folded(LineageProjection, exported(count, 10**6)) as store:
            *_, before, page = pages(store, query := ListSteps(run=run_id(count + 1), limit=50))
            assert (json.loads(encode(page.steps[-1]))["number"], page.total) == (count, count)
            assert len(store.fetched) == count // 10
            return work_of(store, lambda: store.answer("default", replace(query, cursor=before.next)))

    assert last_page(2000) == last_page(100)


def test_a_span_that_comes_between_two_pages_repeats_no_step():
    commits = History(*events(agent(1), chat(3, 1), chat(4, 1), chat(2, 1))).commits
    with folded(LineageProjection, commits[:3]) as store:
        reading = pages(store, ListSteps(run=run_id(1), limit=1))
        first = next(reading)
        store.fold(commits)
        steps = json.loads(encode([step for page in (first, *reading) for step in page.steps]))
    assert [step["name"] for step in steps] == ["span 3", "span 4"]


def test_a_page_of_spans_ends_at_its_size(monkeypatch):
    monkeypatch.setattr(paging, "MAX_PAGE_BYTES", 1)
    with folded(LineageProjection, History(*events(agent(1), chat(2, 1), chat(3, 1))).commits) as store:
        assert [len(page.steps) for page in pages(store, ListSteps(run=run_id(1)))] == [1, 1]


@pytest.mark.parametrize(("projection", "copies"), [(LineageProjection, 1), (TracesProjection, 0)])
def test_a_store_keeps_a_prompt_once_however_many_calls_repeat_it_and_no_history(projection, copies):
    said = json.dumps([{"role": "system", "content": "the rules"}, {"role": "user", "content": "a prompt"}])
    calls = (chat(number, 1, 7, {"gen_ai.input.messages": said}) for number in range(2, 6))
    sent = events(agent(1, attributes={"input.value": "the task"}), *calls)
    with folded(projection, History(*sent).commits) as store:
        dump = "".join(store.db.iterdump()).lower()
    assert (dump.count(b"the rules".hex()), dump.count(b"a prompt".hex())) == (0, copies)


def test_a_span_that_cannot_be_placed_costs_only_itself(monkeypatch):
    def columns(placed, real=span_index._columns):
        if int(placed.span.id, 16) == 2:
            raise OverflowError("too large")
        return real(placed)

    monkeypatch.setattr(span_index, "_columns", columns)
    with folded(LineageProjection, History(*events(agent(1), chat(2, 1), chat(3, 1))).commits) as store:
        assert store.answer("default", GetRun(run=run_id(1))).step_count == 1
        assert (store.cursor.position, store.cursor.left_out) == (3, 1)
