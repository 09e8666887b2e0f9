import json

import pytest
from msgspec.structs import replace

from attestream_contracts.chains.intake import read_submission
from attestream_contracts.chains.privacy import make_private
from attestream_contracts.jsontext import encode
from attestream_contracts.log.data import NamespaceSettings
from attestream_contracts.namespaces.erasure import MAX_DIGESTS, Holdings, attachment_erasures
from tests.support.erasure import erased, private
from tests.support.history import History, configured, event, started, step, stopped

DIGEST = "a" * 64


def detached(sent, *fields):
    read = read_submission("default", json.dumps(sent).encode(), "1")
    made = make_private(read, NamespaceSettings(private_fields=list(fields)))
    assert made.inline | made.detached == read.inline | read.detached
    assert all(b"secret" not in encode(part) for part in (made.inline, made.event)) or not made.detached
    return set(made.detached)


@pytest.mark.parametrize(
    ("sent", "fields", "expected"),
    [
        (started("r", input="secret", task="open", role="a"), ["input"], {"input"}),
        (started("r", input="secret"), [], set()),
        (started("r", input=None), ["input"], set()),
        (private(started("r", input="secret", task="secret"), "task"), ["input"], {"input", "task"}),
        (step("r", error={"message": "secret"}, imported={"a": "secret"}), ["input"], {"error", "imported"}),
        (event("x.span", "x/1", {"attributes": "secret", "own": 1}), ["output"], {"attributes"}),
        (step("r", output="secret", own="secret", model="m"), ["*"], {"output", "own"}),
        (stopped("r", summary="open", result=[1]), ["input"], set()),
        (stopped("r", "error", summary="KeyError: secret"), ["input"], {"summary"}),
        (stopped("r", "timed out", summary="secret"), ["input"], {"summary"}),
        (stopped("r", "cancelled", summary="secret", result={"error": 1}), ["input"], {"summary", "result"}),
        (stopped("r", summary="open"), ["output"], set()),
        (stopped("r", summary="secret", imported={}), ["output"], {"summary", "imported"}),
        (erased(DIGEST), ["*"], set()),
    ],
)
def test_what_a_namespace_keeps_private(sent, fields, expected):
    assert detached(sent, *fields) == expected


@pytest.mark.parametrize(
    ("field", "advice"),
    [("inputs", "did you mean 'input'"), ("Output", "did you mean 'output'"), ("labels", "rules read it")],
)
def test_a_private_field_that_would_have_no_effect_is_refused(field, advice):
    assert advice in History().refusal(configured(private_fields=[field])).message


def test_keys_of_ones_own_can_be_private():
    fields = ["prompt", "input", "inputs", "error", "*"]
    history = History(configured(private_fields=fields))
    assert history.chain("settings/namespace").state.private_fields == fields


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (erased(), "invalid_data"),
        (erased("A" * 64), "invalid_data"),
        (erased(DIGEST + "\n"), "invalid_data"),
        (erased(DIGEST, reason=" \n"), "blank_value"),
        (erased(DIGEST) | {"subject": "run/r"}, "wrong_chain"),
        (private(erased(DIGEST), "digests"), "not_attachable"),
        (configured(erase_after_days=-1), "invalid_data"),
    ],
)
def test_an_erasure_that_makes_no_sense_is_refused(sent, code):
    assert History().refusal(sent).code == code


def test_an_erasure_of_any_size_fits_its_entries():
    digests = [f"{number:064x}" for number in range(2 * MAX_DIGESTS + 1)]
    history = History()
    events = attachment_erasures("erasure/e", digests, by="é" * 256, reason="\x01" * 1000, source="test")
    assert [digest for each in events for digest in history.add(encode(each)).event.digests] == digests


def test_holdings_name_what_a_continuation_has_copied_from_its_parent():
    history = History(private(started("a", task="open", context="c"), "context"), stopped("a", summary="s"))
    holdings = Holdings()
    holdings.add(history.add(started("b", parent={"run": "a"})))
    assert [(held.field, held.inherited) for held in holdings.attachments.values()] == [("context", True)]
    assert (holdings.unerased, holdings.inline) == ([1], {})
    (start,) = history.records["run/b"]
    holdings.add(replace(start, entry=replace(start.entry, format=1)))
    assert list(holdings.inline["run.started"]) == ["$ledger.inherited", "$ledger.carried"]
