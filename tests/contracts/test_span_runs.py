from random import Random

import pytest
from msgspec.structs import astuple

from attestream_contracts.chains.records import read_record
from attestream_contracts.runs.events import Usage
from attestream_contracts.spans.fold import Earlier, RecordedTrace, Trace
from attestream_contracts.spans.outline import Outline
from attestream_contracts.spans.tree import Tree
from tests.support import whole_trace
from tests.support.history import History, cancel_requested, configured, event, spawned_by, started, step
from tests.support.spans import ERROR, OK, TRACE, agent, answer, chat, events, pairs, run_id, span, tool

RAISED = [{"name": "exception", "attributes": pairs({"exception.type": "KeyError"})}]
SUPPORTED, INCOMPLETE = "trace-supported", "trace-incomplete"


def outcomes(*spans):
    runs = RecordedTrace(map(read_record, History(*events(*spans)).lines)).runs
    found = {name: run.outcome for name, run in runs.items()}
    return {run: outcome and astuple(outcome) for run, outcome in found.items()}


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([agent(1, status=OK)], ("unknown", "unresolved", INCOMPLETE)),
        ([agent(1, status=OK), answer(2, 1)], ("completed", "complete", SUPPORTED)),
        ([agent(1), answer(2, 1, status=OK)], ("completed", "unresolved", SUPPORTED)),
        ([agent(1, status=ERROR)], ("error", "unresolved", INCOMPLETE)),
        ([agent(1, events=RAISED)], ("error", "unresolved", INCOMPLETE)),
        ([agent(1, attributes={"error.type": "timeout"})], ("timed_out", "unresolved", INCOMPLETE)),
        ([agent(1, status=OK, events=RAISED), answer(2, 1)], ("completed", "complete", SUPPORTED)),
        ([agent(1, status=OK), chat(2, 1, status=ERROR)], ("error", "unresolved", INCOMPLETE)),
        (
            [agent(1, attributes={"output.value": "Sorry."}, status=OK), chat(2, 1, status=ERROR)],
            ("completed", "partial", SUPPORTED),
        ),
        (
            [agent(1, status=OK), answer(2, 1), tool(3, 1, status=ERROR)],
            ("completed", "complete", "trace-conflicted"),
        ),
        ([agent(1, status=OK), answer(3, 2)], ("completed", "complete", INCOMPLETE)),
        ([agent(1, 9, status=OK), answer(2, 1)], ("completed", "complete", INCOMPLETE)),
        ([agent(1, 9, status=OK, flags=0x300), answer(2, 1)], ("completed", "complete", SUPPORTED)),
        ([agent(1, 9, status=ERROR)], ("error", "unresolved", INCOMPLETE)),
        ([agent(1, 2, status=OK), span(2, 1)], ("unknown", "unresolved", INCOMPLETE)),
        ([agent(1, 1, status=OK)], ("unknown", "unresolved", INCOMPLETE)),
    ],
)
def test_an_outcome_is_never_rounded_up(spans, expected):
    assert outcomes(*spans) == {run_id(1): expected}


@pytest.mark.parametrize(
    ("spans", "runs"),
    [
        ([], []),
        ([span(1), chat(2, 1)], [None]),
        ([span(1), agent(2, 1), span(3, 1)], [2]),
        ([span(1), agent(2, 1), chat(3, 1)], [None, 2]),
        ([agent(1), tool(2, 1), agent(3, 2)], [1, 3]),
        ([chat(2, 1)], [None]),
    ],
)
def test_the_trace_is_a_run_only_for_work_outside_every_agent(spans, runs):
    assert outcomes(*spans).keys() == set(map(run_id, runs))


@pytest.mark.parametrize(
    "sent",
    [
        started(run_id()),
        step(run_id(1)),
        cancel_requested(run_id(1)),
        event("x.note", f"run/{run_id(1)}"),
        started("next", parent={"run": run_id(1)}),
    ],
)
def test_a_run_of_spans_cannot_be_written_cancelled_or_continued(sent):
    refusal = History().refusal(sent)
    assert (refusal.code, refusal.retryable) == ("run_read_only", False)


def test_it_can_spawn_an_ordinary_run_and_similar_ids_stay_free():
    assert len(History(started("otel-demo", parent=spawned_by(run_id(1)))).lines) == 1


@pytest.mark.parametrize(
    ("envelope", "data", "code"),
    [
        ({"subject": f"otel/{TRACE[::-1]}"}, {}, "wrong_chain"),
        ({"id": "again"}, {}, "invalid_event"),
        ({"source": "mine"}, {}, "invalid_event"),
        ({}, {"start_time": "noon"}, "invalid_time"),
        ({}, {"parent_span_id": "000000000000000a\n"}, "invalid_data"),
        ({"private": ["usage"]}, {}, "not_attachable"),
    ],
)
def test_a_span_sent_as_a_plain_event_is_checked(envelope, data, code):
    (sent,) = events(chat(1, used=5))
    assert History().refusal(sent | envelope | {"data": sent["data"] | data}).code == code


def test_a_span_without_an_id_gets_the_one_that_makes_a_repeat_a_duplicate():
    (sent,) = events(span(1))
    entry = History().add({name: sent[name] for name in ("type", "subject", "data")}).entry
    assert (entry.source, entry.id) == (sent["source"], sent["id"])


def test_a_call_of_a_blocked_model_is_flagged():
    history = History(configured(blocked_models=["small"]))
    other = chat(2, attributes={"gen_ai.request.model": "large"})
    assert [history.add(sent).notes.flags for sent in events(chat(1), other)] == [("model_blocked",), ()]


def random_outlines(random):
    """Any shape at all: several roots or none, absent parents, cycles, equal times."""
    count, rootless = random.randint(1, 14), random.random() < 0.3
    for number in range(1, count + 1):
        parent = random.randint(rootless, count + 1 if random.random() < 0.3 else max(number - 1, rootless))
        kind = random.choice(["agent", "model", "model", "tool", "other"])
        start, end = sorted(random.choices("123456", k=2))
        usage = random.choice([None, Usage(*random.choices([None, 0, 2], k=4), random.choice([None, 0.1]))])
        status, parent_id = random.choice(["unset", "ok", "error"]), f"{parent:02}" if parent else None
        yield Outline(f"{number:02}", parent_id, kind, "", start, end, status, model="m", usage=usage)


@pytest.mark.parametrize("seed", range(4))
def test_the_fold_of_spans_in_any_order_agrees_with_the_whole_trace(seed):
    random = Random(seed)
    for _ in range(500):
        outlines = list(random_outlines(random))
        random.shuffle(outlines)
        trace, expected = Trace(TRACE, Earlier(), outlines), whole_trace.span_runs(TRACE, outlines)
        runs = filter(None, map(trace.run, trace.touched))
        assert {run.id: (run.parent, run.flags, run.step_count) for run in runs} == {
            run.id: (run.parent, run.flags, len(run.steps)) for run in expected
        }
        for each in whole_trace.place(outlines):
            placed = trace.tree[each.span.id]
            assert (placed.above, placed.owner or None) == (each.above and each.above.span.id, each.owner)
            assert (placed.kind, placed.usage, placed.orphan) == (each.kind, each.usage, each.orphan)


def test_a_deep_line_of_spans_is_placed_in_linear_work_though_each_would_move_all_below_it(monkeypatch):
    def outline(number, parent, kind="other", start="1"):
        return Outline(str(number), parent, kind, "", start, start)

    # As an orphan, every other one would go under the agent, which ran only at the time "1".
    line = [outline(number, str(number + 1), start=str(1 + number % 2)) for number in range(500)]
    placings, place = [], Tree._place
    monkeypatch.setattr(Tree, "_place", lambda *given: placings.append(1) or place(*given))
    Trace(TRACE, Earlier(), [outline("root", None), outline("agent", "root", "agent"), *line])
    assert 500 < len(placings) < 3 * 500
