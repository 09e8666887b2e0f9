"""Past a limit, a request is refused by name, before its values are built."""

import json

import pytest

from attestream_contracts.limits import MAX_NESTING_LEVELS
from tests.support.history import History, event, started, step


def with_data(data, rest=b""):
    return b'{"type":"x.a","subject":"a/b","data":%b%b}' % (data, rest)


def test_an_event_at_the_limit_of_nesting_is_stored():
    def nested(levels):
        return with_data(b'{"a":%b}' % (b"[" * (levels - 2) + b"]" * (levels - 2)))

    history = History(nested(MAX_NESTING_LEVELS))
    assert history.refusal(nested(MAX_NESTING_LEVELS + 1)).code == "too_deep"


def test_a_whole_number_counts_as_an_integer_however_it_is_written():
    history = History(started("r", budget={"max_steps": 1.0}, input=2.0), step("r"))
    history.add(json.dumps(step("r", usage={"input_tokens": 0})).replace(": 0", ": 5e0").encode())
    start, _, last = history.read()
    assert repr(last.event.usage.input_tokens) == "5"
    assert last.notes.flags == ("over_max_steps",)
    assert (bytes(start.event.input), b'"input_tokens":5e0' in bytes(last.entry.data)) == (b"2.0", True)


@pytest.mark.parametrize("count", ["5.5", "5.0000000000000000001", '"5"', "true", "1e400", "1e17", "-1.0"])
def test_nothing_else_counts_as_an_integer(count):
    sent = json.dumps(event("run.gap", "run/r", {"count": 0})).replace("0", count)
    refusal = History(started("r")).refusal(sent.encode())
    assert (refusal.code, "data.count" in refusal.message) == ("invalid_data", True)
