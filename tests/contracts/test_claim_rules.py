"""The frozen rules of claims. An answer that changes here makes stored claims false."""

import json
import random
from base64 import b64encode
from hashlib import sha256

import pytest

from attestream_contracts.api.access import ANONYMOUS, NOTARY, check_may_send
from attestream_contracts.claims.checking import fault_of_claim
from attestream_contracts.claims.events import LabelQuery, RunQuery
from attestream_contracts.claims.rules import answer
from attestream_contracts.errors import Refused
from tests.support.forging import leaf, root_of, tree_of
from tests.support.history import History, event, spawned_by, started, step, stopped

TRACE = "ab" * 16
OTEL, ONE, TWO = f"otel/{TRACE}", {"customer": "c-1"}, {"customer": "c-2"}
MARCH = {"since": "2026-03-01T00:00:00.000000000Z", "until": "2026-04-01T00:00:00.000000000Z"}


def span(number, parent=None, **data):
    ids = {"trace_id": TRACE, "span_id": f"{number:016x}", "parent_span_id": parent and f"{parent:016x}"}
    times = dict.fromkeys(("start_time", "end_time"), "2026-05-22T10:00:00Z")
    return event("otel.span", OTEL, ids | times | {"name": "work"} | data)


def run_of(number):
    return f"otel-{TRACE}-{number:016x}"


def child(run, parent, **data):
    return started(run, parent=spawned_by(parent), **data)


def found(query, *events, size=None):
    """Whole chains by their ids, and a shared trace as the numbers of its spans."""
    lines = History(*events).lines
    answered = answer(query, size or len(lines), tree_of(lines))
    spans = [int(each["data"]["span_id"], 16) for each in events if each["subject"] == OTEL]
    part = sorted(spans[seq - 1] for seq in answered.parts.get(OTEL, ()))
    return {"trace" if each == OTEL else each[4:] for each in answered.chains.keys() - answered.parts} | {
        *part
    }


def test_labels_pass_down_in_any_order_and_a_childs_own_value_wins():
    events = [started("a", labels=ONE), child("b", "a"), child("c", "b", labels=TWO), child("d", "c")]
    events += [child("e", "d", labels=ONE), started("f"), child("g", "absent")]
    for seed in range(10):
        random.Random(seed).shuffle(events)
        assert found(LabelQuery(ONE), *events) == {"a", "b", "e"}
        assert found(LabelQuery(TWO), *events) == {"c", "d"}


def test_several_labels_must_all_hold():
    events = (
        started("a", labels=ONE),
        child("b", "a", labels={"team": "x"}),
        started("c", labels={"team": "x"}),
    )
    assert found(LabelQuery(ONE | {"team": "x"}), *events) == {"b"}


def test_a_period_takes_a_run_by_its_place_or_by_its_time_and_all_below_it():
    def at(run, month, **data):
        return started(run, **data) | {"time": f"2026-{month:02}-15T00:00:00Z"}

    events = [at("before", 2, labels=ONE), at("backdated", 1, labels=ONE)]
    events += [at("goes on", 3, parent=spawned_by("before")), at("after", 4, labels=ONE)]
    events += [at("delivered late", 3, labels=ONE), at("below", 5, parent=spawned_by("backdated"))]
    expected = {"backdated", "goes on", "delivered late", "below"}
    assert found(LabelQuery(ONE, start=1, end=3, **MARCH), *events) == expected


def test_lines_after_the_checkpoint_change_nothing():
    events = child("b", "a"), started("c", labels=ONE), started("a", labels=ONE), child("d", "c")
    assert found(LabelQuery(ONE), *events, size=2) == {"c"}
    assert found(RunQuery("c", tree=True), *events, size=3) == {"c"}


TRACES = {
    "a label on an inner span": ([span(1), span(2, 1), span(3, 2, labels=ONE), span(4, 1)], {"trace"}),
    "a label of the run that it names": ([span(1), span(2, 1, run="one"), span(3, 9)], {"trace"}),
    "two customers below a shared root": (
        [span(1), span(2, 1, labels=ONE), span(3, 2), span(4, 1, labels=TWO), span(5, 4), span(6, 1)],
        {2, 3},
    ),
    "two customers on inner spans": (
        [span(1), span(2, 1), span(3, 2, labels=ONE), span(4, 1), span(5, 4, labels=TWO)],
        {2, 3},
    ),
    "two runs named": ([span(1), span(2, 1, run="one"), span(3, 1, run="two"), span(4, 3)], {2}),
    "another customer's agent in our run": (
        [span(1, run="one"), span(2, 1, run="one", labels=TWO), span(3, 2, run="one")],
        {1},
    ),
    "a cycle": ([span(1, 2, labels=ONE), span(2, 1)], {"trace"}),
    "runs below spans": (
        [span(1, labels=ONE), span(2, labels=TWO), child("x", run_of(1)), child("y", run_of(2))],
        {1, "x"},
    ),
}


@pytest.mark.parametrize("name", TRACES)
def test_a_trace_belongs_as_far_as_it_is_the_customers(name):
    events, expected = TRACES[name]
    for order in (events, events[::-1]):
        runs = started("one", labels=ONE), started("two", labels=TWO)
        assert found(LabelQuery(ONE), *runs, *order) == {"one", *expected}


def test_in_a_shared_trace_a_log_record_goes_with_its_span():
    lines = History(span(1, labels=ONE), span(2, labels=TWO)).lines
    for seq, number in enumerate((2, 1, 9), 3):
        entry = json.loads(lines[0]) | {"type": "otel.log", "seq": seq, "data": {"span_id": f"{number:016x}"}}
        lines.append(json.dumps(entry).encode())
    assert answer(LabelQuery(ONE), 5, tree_of(lines)).parts == {OTEL: [1, 4]}


def test_a_span_of_format_1_has_its_labels_among_its_attributes():
    entry = json.loads(History(span(1)).lines[0]) | {"format": 1}
    entry["data"]["attributes"] = {"user.id": "u", "otel": {"resource": {"attestream.label.customer": "c-1"}}}
    assert answer(
        LabelQuery(ONE | {"user": "u"}), 1, tree_of([json.dumps(entry).encode()])
    ).chains.keys() == {OTEL}


def test_a_tree_has_ancestors_and_descendants_through_traces_and_no_cousins():
    events = [started("a"), child("b", "a"), child("sibling", "a"), span(1, run="b"), span(2, 1), span(3, 1)]
    events += [child("x", run_of(2)), child("y", run_of(3))]
    assert found(RunQuery("b", tree=True), *events) == {"a", "b", "trace", "x", "y"}
    assert found(RunQuery(run_of(2), tree=True), *events) == {"a", "b", "trace", "x"}
    assert found(RunQuery("b"), *events) == {"b"}


LOG = History(started("r"), step("r"), child("c", "r"), stopped("r")).lines
TRUE = sha256(f"run/c\n1\n{leaf(LOG[2]).hex()}\nrun/r\n3\n{leaf(LOG[3]).hex()}\n".encode()).hexdigest()
AS_OF = {"origin": "o", "size": 4, "root": b64encode(root_of(LOG)).decode()}


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({}, None),
        ({"answer": "0" * 64}, "tree of run 'r' is false: the first 4 lines hold 4 entries in 2 chains"),
        ({"as_of": AS_OF | {"size": 3}}, "rests on another history"),
        ({"as_of": AS_OF | {"size": 9}}, "rests on another history"),
        ({"as_of": AS_OF | {"origin": "earlier epoch"}, "answer": "0" * 64}, None),
        ({"rule": 2}, "follows rule 2"),
    ],
)
def test_a_claim_is_recomputed(changes, fault):
    claim = {"rule": 1, "query": {"kind": "run", "run": "r", "tree": True}, "as_of": AS_OF, "answer": TRUE}
    entry = json.loads(LOG[0]) | {"type": "notary.claimed", "subject": "claim/1", "data": claim | changes}
    line = json.dumps(entry).encode()
    said = fault_of_claim(line, 4, "o", tree_of([*LOG, line]))
    assert fault in said if fault else said is None


def test_only_the_notary_may_claim():
    check_may_send(NOTARY, "notary.claimed", "notary")
    with pytest.raises(Refused, match="only the notary"):
        check_may_send(ANONYMOUS, "notary.claimed", "notary")
