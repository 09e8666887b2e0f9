import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from attestream_contracts.chains.chain import Draft
from attestream_contracts.chains.intake import read_submission
from attestream_contracts.chains.kinds import EVENT_TYPES
from attestream_contracts.chains.records import as_erased, read_disclosed, read_in_commit, read_record
from attestream_contracts.jsontext import value_of
from attestream_contracts.log.data import NOTES_KEY, Erased
from attestream_contracts.log.entry import Commit
from attestream_contracts.log.kind import Facts
from attestream_contracts.log.sealing import disclosed
from tests.support.erasure import content_erased
from tests.support.history import History, event, started, step, stopped
from tests.support.markers import MARK, marked_events

ERASED = Erased("2026-05-22T10:00:00Z", "Request 114", "run/r", through=9)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def test_no_line_of_any_type_holds_content_and_its_reader_gets_all_of_it_back():
    sent = marked_events("m", "default")
    history = History(*sent)
    for_ever = {"attachment.erased", "content.erased", "notary.claimed", "notary.epoch_started"}
    assert EVENT_TYPES.keys() - {each["type"] for each in sent} == for_ever
    assert [line for line in history.lines if MARK.encode() in line] == []
    for given_event, record in zip(sent, history.read(), strict=True):
        assert {name: json.loads(bytes(value)) for name, value in record.fields().items()} == given_event[
            "data"
        ]


def test_an_erased_record_is_the_same_whether_or_not_its_reader_had_the_content():
    history = History(*marked_events("m", "default"))
    for line, whole in zip(history.lines, history.read(), strict=True):
        bare, stripped = as_erased(read_record(line), ERASED), as_erased(whole, ERASED)
        assert (stripped.event, stripped.notes, stripped.hash) == (bare.event, bare.notes, bare.hash)
        assert (
            value_of(stripped.entry.data)
            == value_of(bare.entry.data)
            == value_of(read_record(line).entry.data)
        )


@given(st.dictionaries(st.text().filter(lambda key: key != NOTES_KEY), values, max_size=4))
def test_any_keys_of_ones_own_leave_the_line_and_come_back(own):
    history = History(event("x.note", "notes/n", own))
    (line,), (commit,) = history.lines, history.commits
    assert json.loads(line)["data"].keys() <= {NOTES_KEY, "imported"}
    record = read_disclosed(disclosed(line, next(iter(commit.content.values()), None)))
    assert {name: json.loads(bytes(value)) for name, value in record.fields().items()} == own


@pytest.mark.parametrize(
    ("reported", "clear"),
    [
        ({"reason": "completed", "claim": "complete"}, {"reason": "completed", "claim": "complete"}),
        ({"reason": "completed", "claim": True}, {"reason": "completed", "claim": True}),
        ({"reason": "failed for Ana", "claim": "partly, Ana"}, {"reason": "…", "claim": None}),
    ],
)
def test_only_the_ledgers_own_words_stay_of_a_report(reported, clear):
    data = json.loads(History(started("r"), stopped("r", **reported)).lines[1])["data"]
    assert (data.pop(NOTES_KEY).keys() >= {"outcome"}, data) == (True, clear)


def test_an_entry_without_content_has_no_digest():
    history = History(
        started("r", role="analyst", budget={"max_steps": 2}), step("r", usage={"input_tokens": 1})
    )
    assert [record.notes.sealed for record in history.read()] == [None, None]


def test_altered_content_opens_nothing_and_missing_content_is_flagged():
    history = History(started("r", input="true"))
    (line,), (commit,) = history.lines, history.commits
    (stored,) = commit.content.values()
    assert read_disclosed(disclosed(line, stored.replace(b"true", b"lies"))).fields() == {}
    opened, erased, lost = (Commit(1, "", line, content=each) for each in (commit.content, {}, None))
    assert [read_in_commit(line, each).notes.flags for each in (opened, erased, lost)] == [
        (),
        (),
        ("content_lost",),
    ]


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (content_erased("run/absent"), "not_found"),
        (content_erased("run/r", through=2), "not_found"),
        (content_erased("run/r", reason=" "), "blank_value"),
    ],
)
def test_an_erasure_that_makes_no_sense_is_refused(sent, code):
    assert History(started("r")).refusal(sent).code == code


@pytest.mark.parametrize(
    "events", [(step("r"), content_erased("run/r")), (content_erased("run/r"), step("r"))]
)
def test_an_erasure_has_its_commit_to_itself(events):
    draft = Draft(History(started("r")).chain("run/r"), "2026-05-22T10:00:00Z", lambda _: bytes(32))
    submissions = (read_submission("default", json.dumps(each).encode(), each["type"]) for each in events)
    assert [bool(draft.admit(sent, Facts(), "anonymous")) for sent in submissions] == [True, False]


def test_a_continuation_of_an_erased_run_is_told_nothing_of_it():
    history = History(started("a", task="secret", role="analyst"), stopped("a", summary="secret"))
    start = history.add(content_erased("run/a"), started("b", parent={"run": "a"}))
    assert (b"secret" in bytes(start.entry.data), history.run("b").role) == (False, "analyst")
