"""How a proposal is read and judged, and when it can be applied."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from attestream_contracts.errors import Code
from attestream_contracts.knowledge.judging import WEIGHTS
from tests.support.claims import WINDOW, decided, examples, insert, item, output, proposed, retract, supersede
from tests.support.history import History

STOCKED = (proposed("first", output(insert("a"), insert("b"))), decided("first"))


def verdict(given_output, task=None):
    return History().add(proposed("p", given_output, task=task)).notes.verdict


@pytest.mark.parametrize(
    ("name", "task", "scores", "score", "notes"),
    [
        ("A", WINDOW, (0.75, 0.5, 0.6, 0.75), 0.67, None),
        ("B", None, (2 / 3, 1, 1, 1), 13 / 15, "citation density 0.67 is below 0.70"),
        ("C", None, (0, 0, 1, 1), 0.4, "there are no items; citation density 0.00 is below 0.70"),
        ("C", WINDOW, (0, 0, 0, 1), 0.2, "there are no items; citation density 0.00 is below 0.70"),
        ("D", {"recencyWindow": {}}, (0.7, 0.4, 1, 0), 0.56, None),
        ("E", "A bare question?", (1, 0.5, 1, 0.5), 0.8, "namespace 'other' is not the task's 'default'"),
    ],
)
def test_the_worked_examples(name, task, scores, score, notes):
    judged = verdict(examples()[name], task)
    checks = {"items": name != "C", "provenance": 1, "namespace": name != "E"}
    expected = dict(zip(WEIGHTS, scores, strict=True)) | {key: float(held) for key, held in checks.items()}
    assert judged.scores == pytest.approx(expected, abs=1e-9)
    assert judged.score == pytest.approx(score, abs=1e-9)
    assert (judged.valid, judged.notes) == (notes is None, notes)


@pytest.mark.parametrize(
    ("inner", "failed"),
    [(item("x", "other"), "namespace"), (item("x", evidence=[{"quote": "no source"}]), "provenance")],
)
def test_the_item_inside_a_write_is_checked_whatever_the_task_says(inner, failed):
    judged = verdict(output(insert("x") | {"item": inner}), {"namespaceCheck": False})
    assert (judged.valid, judged.scores[failed], judged.score) == (False, 0, 1)


@pytest.mark.parametrize(
    ("window", "share"),
    [
        ({"since": "1970-01-01T01:00:01+01:00"}, 0.8),
        ({"until": "1970-01-01T00:00:00.999Z"}, 0.2),
        ({"until": 0}, 0),
    ],
)
def test_a_window_may_be_open_at_one_end_and_written_as_a_time(window, share):
    assert verdict(examples()["A"], {"recencyWindow": window}).scores["recency_match"] == share


def test_a_task_can_raise_the_floor():
    judged = verdict(examples()["A"], {"citationDensityMin": 0.8, "knowledgeNamespace": "default"})
    assert (judged.notes, judged.citation_density_min) == ("citation density 0.75 is below 0.80", 0.8)


def test_what_is_malformed_is_dropped_and_counted_and_the_entry_keeps_it_all():
    odd = item(
        "x", confidence=7, retractedAt=-1, tags=["t"], evidence=[{"source": " s", "capturedAt": "now"}, 1]
    )
    sent = output(insert("x") | {"item": odd}, {"kind": "merge"}, retract(""), insert("y", claim=""))
    sent["items"] += [item(""), item("y", authoredBy={"kind": "robot", "id": "r"}), "text"]
    sent["citations"] += [{"url": "u"}, {"url": "u", "quote": ""}]
    sent |= {"gaps": [1], "own": {"n": 1}}
    record = History().add(proposed("p", sent))
    assert record.notes.verdict.dropped == {"items": 3, "citations": 2, "proposedWrites": 3, "gaps": 1}
    assert (record.notes.verdict.valid, record.notes.verdict.score) == (True, 1)
    (read,) = (write.item for write in record.notes.writes)
    assert (read.confidence, read.retracted_at, read.raw) == (1, None, {"tags": ["t"]})
    assert [(each.source, each.captured_at) for each in read.evidence] == [(" s", 0)]
    assert json.loads(bytes(record.entry.data))["output"] == sent


@pytest.mark.parametrize("number", ["1e999", "9" * 5000, "true", "-3"])
def test_a_number_that_is_none_or_out_of_range_becomes_zero(number):
    sent = json.dumps(proposed("p", output(insert("x", confidence="N", own="N")))).replace('"N"', number)
    history = History(sent.encode())
    assert history.read()[0].notes.writes[0].item.confidence == 0


junk = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["source", "kind", "id"]), inner)
    ),
    max_leaves=4,
)
findings = st.dictionaries(
    st.sampled_from([*item("x"), "supersedes", "retractedAt", "raw"]), junk, max_size=2
)


@given(junk | findings.map(lambda fields: output(insert("x") | {"item": item("x") | fields})))
def test_any_output_is_recorded_and_reads_back_as_it_was_judged(sent):
    history = History()
    notes = history.add(proposed("p", sent)).notes
    assert history.read()[0].notes == notes
    assert 0 <= notes.verdict.score <= 1


@pytest.mark.parametrize(
    ("events", "code"),
    [
        ([proposed("p", output(), task={"knowledgeNamespace": "other"})], Code.WRONG_NAMESPACE),
        ([proposed("p", output(), task={"citationDensityMin": 0})], Code.INVALID_DATA),
        ([proposed("p", output(), task={"recencyWindow": "a week"})], Code.INVALID_DATA),
        ([proposed("p", output(), task={"recencyWindow": {"since": "May"}})], Code.INVALID_TIME),
        ([proposed("p", output()) | {"private": ["output"]}], Code.NOT_ATTACHABLE),
        ([proposed("p", output(), task="Why?") | {"private": ["task"]}], Code.NOT_ATTACHABLE),
        ([proposed("first", output())], Code.PROPOSAL_EXISTS),
        ([decided("p")], Code.UNKNOWN_PROPOSAL),
        ([proposed("p", examples()["B"]), decided("p")], Code.PROPOSAL_INVALID),
        ([decided("first")], Code.PROPOSAL_ALREADY_DECIDED),
        ([proposed("p", {}), decided("p", "reject"), decided("p")], Code.PROPOSAL_ALREADY_DECIDED),
        ([proposed("p", output(insert("c"), insert("a"))), decided("p")], Code.WRITE_CONFLICT),
        ([proposed("p", output(insert("c"), insert("c"))), decided("p")], Code.WRITE_CONFLICT),
        ([proposed("p", output(supersede("a", "b"))), decided("p")], Code.WRITE_CONFLICT),
        ([proposed("p", output(retract("a"), retract("a"))), decided("p")], Code.WRITE_CONFLICT),
        ([proposed("p", output(supersede("z", "c"))), decided("p")], Code.WRITE_CONFLICT),
    ],
)
def test_what_cannot_be_recorded_or_applied_is_refused(events, code):
    assert History(*STOCKED, *events[:-1]).refusal(events[-1]).code == code


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        (supersede("a", "c"), retract("a")),
        (retract("a"), supersede("a", "a")),
        (insert("c"), insert("c")),
        (retract("c"), insert("c")),
    ],
)
def test_a_proposal_whose_target_has_since_changed_can_only_be_rejected(mine, theirs):
    history = History(*STOCKED, proposed("mine", output(mine)), proposed("theirs", output(theirs)))
    history.add(decided("theirs"))
    refusal = history.refusal(decided("mine"))
    assert refusal.code == Code.TARGET_CHANGED
    assert "changed by 'theirs'" in refusal.message
    assert history.add(decided("mine", "reject")).notes.proposal.seq == 3


def test_a_rejection_and_changes_to_other_items_stand_in_nobodys_way():
    proposals = (proposed(name, output(retract(target))) for name, target in ("pa", "qa", "rb"))
    history = History(*STOCKED, *proposals, decided("q", "reject"), decided("r"), decided("p"))
    assert history.add(proposed("again", output(insert("a"))), decided("again")).entry.seq == 10
