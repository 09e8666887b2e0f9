"""Reading requests and events, before any history is consulted."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from attestream_contracts.chains.intake import read_submission
from attestream_contracts.chains.kinds import EVENT_TYPES
from attestream_contracts.chains.records import opened_line
from attestream_contracts.errors import Refused
from attestream_contracts.jsontext import split_request
from attestream_contracts.limits import MAX_EXPECTED_NAMES, MAX_NESTING_LEVELS
from attestream_contracts.log.kind import repeats
from tests.contracts.stories import json_values
from tests.support.history import History, configured, event, started, step, stopped

EVENTS = [started("r", input='a "}, {" \u2028 é'), step("r", output=[{"a": "]"}])]
LINES = "\n".join(json.dumps(each, ensure_ascii=False) for each in EVENTS) + "\n"


def note(value):
    return b'{"type":"x.note","subject":"notes/n","data":{"value":%s}}' % value


@pytest.mark.parametrize(
    ("sent", "code", "advice"),
    [
        (b'{"type": }', "malformed_json", "Expecting value at column 10"),
        (note(b'"a\tb"'), "malformed_json", "character at column"),
        (note(b"NaN"), "malformed_json", "send them as strings"),
        (note(b'"\\ud83d"'), "malformed_json", "surrogate"),
        (note(b'"caf\xe9"'), "malformed_json", "as UTF-8"),
        (b"\0{\0}\0", "malformed_json", "column 1"),
        (note(b"[" * 5000 + b"]" * 5000), "too_deep", "as a string"),
        (b"[]", "invalid_event", "an event is an object"),
        ({"type": "run.step"}, "invalid_event", "subject"),
        (step("r") | {"privat": ["input"]}, "invalid_event", "privat"),
        (step("r") | {"id": ""}, "invalid_event", "id must be printable"),
        (step("r") | {"source": "a\nb"}, "invalid_event", "source must be printable"),
        (step("r") | {"time": "yesterday"}, "invalid_time", "2026-05-22T10:00:00Z"),
        (event("run.step", "r1"), "invalid_subject", "<kind>/<id>"),
        (event("run.stoped", "run/r"), "unknown_type", "did you mean 'run.stopped'"),
        (event("x.", "run/r"), "unknown_type", "begins with 'x.'"),
        (event("run.started", "profile/p"), "wrong_chain", "run/<id>"),
        (configured() | {"subject": "settings/other"}, "wrong_chain", "settings/namespace"),
        (configured(blocked_model=["m"]), "invalid_data", "use one of blocked_models"),
        (event("x.note", "run/r", [1]), "invalid_data", "must be an object"),
        (event("run.step", "run/r"), "invalid_data", "name"),
        (step("r", usage={"input_tokens": -1}), "invalid_data", "data.usage.input_tokens"),
        (step("r", kind="x" * 9999), "invalid_data", "correct it"),
        (started("s", parent={"run": ""}), "invalid_data", "data.parent.run"),
        (started("s", profile="\0"), "invalid_data", "data.profile"),
        (started("s", expects={"steps": ["s"] * (MAX_EXPECTED_NAMES + 1)}), "invalid_data", "expects.steps"),
        (step("r", **{"$ledger": {}}), "reserved_field", "leave it out"),
        (note(b'1,"\\u0024ledger":{}'), "reserved_field", "leave it out"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause_briefly(sent, code, advice):
    refusal = History(started("r")).refusal(sent)
    assert (refusal.code, refusal.retryable) == (code, False)
    assert advice in refusal.message
    assert len(refusal.message) < 500


@pytest.mark.parametrize(
    "value",
    [b"1.10", b"-0", b"1E+999", b"9" * 5000, b'"\\u00e9\\/"', b'"%s"' % (b"[" * 200), b'{"b":1,"a":2}'],
    ids=lambda value: value[:12].decode(),
)
def test_a_value_is_stored_as_it_was_written(value):
    assert b'"data":{"value":%s,' % value in opened_line(History(note(value)).read()[0])


def test_nesting_is_counted_from_the_event():
    levels = MAX_NESTING_LEVELS - 2
    history = History(note(b"[" * levels + b"]" * levels))
    assert history.refusal(note(b"[" * (levels + 1) + b"]" * (levels + 1))).code == "too_deep"


def test_null_is_the_same_as_leaving_a_field_out():
    history = History(started("r", **dict.fromkeys(EVENT_TYPES["run.started"].data.__struct_fields__)))
    stop = history.add(stopped("r", missing=[{"label": "x", "kind": None}]) | {"time": None, "id": None})
    assert history.chain("run/r").state.contract == {}
    assert stop.notes.outcome.trace_status == "trace-supported"


@pytest.mark.parametrize(
    ("stored", "sent", "same"),
    [
        (b'{"a":1,"b":"\\u00e9"}', '{"b": "é", "a": 1.0}'.encode(), True),
        (b"1e2", b"100", True),
        (None, b'"an erased field matches anything"', True),
        (b"1", b"true", False),
        (b"0.1", b"0.10000000000000000001", False),
        (b"[1,2]", b"[2,1]", False),
    ],
)
def test_a_repeat_has_the_same_json_value(stored, sent, same):
    assert repeats(read_submission("default", note(sent), "1"), "x.note", {"value": stored}) is same


def test_another_type_or_field_is_no_repeat():
    sent = read_submission("default", note(b"1"), "1")
    assert not repeats(sent, "x.other", {"value": Raw(b"1")})
    assert not repeats(sent, "x.note", {"value": Raw(b"1"), "more": None})


def accept_or_refuse(body):
    history = History(started("r"), stopped("r"), started("s"))
    with suppress(Refused):
        for text in split_request(body):
            with suppress(Refused):
                record = history.add(text)
                assert b"\n" not in history.lines[-1]
                assert history.read()[-1] == record


FRAGMENTS = [b'"', b"\\", b"{", b"}", b"[", b"]", b",", b"\n", b"\0", b"\xff", b"\\ud800", b"1e999", b""]


@settings(max_examples=200)
@given(
    st.sampled_from([LINES, json.dumps(EVENTS), json.dumps(stopped("s", summary=[1]), indent=1)]), st.data()
)
def test_a_damaged_request_is_stored_or_refused(text, data):
    body = bytearray(text.encode())
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(body)))
        body[at : at + data.draw(st.integers(0, 3))] = data.draw(st.sampled_from(FRAGMENTS))
    accept_or_refuse(bytes(body))


@given(st.binary())
def test_any_bytes_are_stored_or_refused(body):
    accept_or_refuse(body)


@settings(max_examples=15)
@given(json_values)
def test_any_value_in_any_field_is_stored_or_refused(value):
    for sent in (started("t", parent={"run": "r"}), step("s"), stopped("s"), configured()):
        fields = (*EVENT_TYPES[sent["type"]].data.__struct_fields__, "own")
        in_data = [sent | {"data": sent["data"] | {field: value}} for field in fields]
        for each in (*in_data, *(sent | {field: value} for field in ("data", "time", "private", "id"))):
            accept_or_refuse(json.dumps(each).encode())
