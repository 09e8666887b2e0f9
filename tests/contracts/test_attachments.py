"""Large and private fields leave the entry."""

from hashlib import sha256

import pytest

from attestream_contracts.chains.records import opened_line
from attestream_contracts.limits import KIB, MAX_INLINE_FIELD_BYTES
from attestream_contracts.log import attachments
from tests.support.history import History, event, started, step, stopped


def private(sent, *fields):
    return sent | {"private": fields}


def test_the_digest_covers_the_salt_and_then_the_json():
    attachment = attachments.attachment_of(b"s" * 32, b'"text"')
    assert (attachment.digest, attachment.size) == (sha256(b"s" * 32 + b'"text"').hexdigest(), 6)


@pytest.mark.parametrize(("extra", "attached"), [(0, []), (1, ["output"])])
def test_a_field_leaves_when_its_json_passes_the_limit(extra, attached):
    record = History(started("r")).add(step("r", output="x" * (MAX_INLINE_FIELD_BYTES - 2 + extra)))
    assert list(record.notes.attachments) == attached
    assert ("output" in record.fields()) != bool(attached)


def test_the_largest_fields_leave_until_the_rest_fit():
    record = History().add(event("x.big", "notes/n", {f"f{n}": "x" * (50 + n) * KIB for n in range(6)}))
    assert list(record.notes.attachments) == ["f4", "f5"]


def test_nothing_derived_from_a_private_field_is_stored():
    history = History(
        private(started("a", input="secret", task="secret", own="secret"), "input", "task", "own"),
        private(stopped("a", summary={"found": ["secret"]}), "summary"),
        started("b", parent={"run": "a"}),
    )
    assert b"secret" not in b"".join(map(opened_line, history.read())).lower()


def test_a_continuation_inherits_the_digest():
    history = History()
    parent = history.add(private(started("a", input="x", task="y"), "input", "task"))
    child = history.add(stopped("a"), started("b", parent={"run": "a"}))
    assert list(child.notes.attachments) == ["task"]
    assert child.notes.attachments["task"].digest == parent.notes.attachments["task"].digest
    assert child.notes.attachments["task"].inherited


def test_private_may_name_a_standard_field_that_is_absent():
    assert History(started("r")).add(private(step("r"), "output")).notes.attachments == {}


@pytest.mark.parametrize(
    ("sent", "code", "advice"),
    [
        (private(step("r"), "name"), "not_attachable", "rules read it"),
        (private(step("r", output="x"), "ouptut"), "not_attachable", "spelling"),
        (step("r", "x" * 257 * KIB), "too_large", "must stay in the entry"),
        (step("r", output="x" * 101 * KIB), "too_large", "split it"),
    ],
    ids=["read by rules", "misspelt", "inline", "attachment"],
)
def test_what_cannot_be_attached_is_refused(sent, code, advice, monkeypatch):
    monkeypatch.setattr("attestream_contracts.limits.MAX_ATTACHMENT_BYTES", 100 * KIB)
    refusal = History(started("r")).refusal(sent)
    assert refusal.code == code
    assert advice in refusal.message


def test_an_entry_never_outgrows_a_message():
    fields = {f"f{number}": 0 for number in range(7000)}
    assert History().refusal(private(event("x.many", "notes/n", fields), *fields)).code == "too_large"
