from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attestream_contracts.api.queries import GetHolders, GetRemoval
from attestream_projections import attachments as index
from tests.projections.folding import OfflineStore
from tests.support.erasure import digests_in, erased, private
from tests.support.history import History, configured, event, started, step, stopped

BEGINNING = datetime(2026, 5, 22, 10, tzinfo=UTC)
PARENT = (private(started("a", input="i", task="t"), "input", "task"), stopped("a"))


@pytest.fixture
def store(tmp_path):
    with closing(OfflineStore(index.AttachmentsProjection, tmp_path / "attachments.sqlite3")) as opened:
        yield opened


def test_the_first_erasure_says_when_and_why_and_only_in_its_namespace(store):
    history = History(*PARENT)
    first, second = digests_in(history.lines)
    history.add(erased(first), erased(first, reason="Again", chain="e2"))
    store.fold(history.commits)
    removal = store.answer("default", GetRemoval(digests=(first, second)))
    assert {digest: (each.at, each.reason) for digest, each in removal.erased.items()} == {
        first: ("2026-05-22T10:00:03Z", "Request 114")
    }
    assert (removal.unfinished, index.unfinished(store.db)) == (1, [("default", first)])
    assert store.answer("other", GetRemoval(digests=(first,))).erased == {}
    index.note_removed(store.db, "default", first)
    assert store.answer("default", GetRemoval(digests=(first,))).unfinished == 0


def test_an_inherited_attachment_is_shared_and_inheriting_does_not_undo_its_erasure(store):
    history = History(*PARENT)
    own, task = digests_in(history.lines)
    history.add(erased(task), started("b", parent={"run": "a"}))
    store.fold(history.commits)
    assert store.answer("default", GetHolders(digests=(own, task))).shared == {task: ["run/a", "run/b"]}
    assert [index.is_kept(store.db, "default", digest) for digest in (own, task)] == [True, False]


def test_attachments_expire_together_once_the_first_is_overdue(store):
    notes = (private(event("x.note", "any/kind", {"text": text}), "text") for text in "ab")
    history = History(*notes, configured(erase_after_days=1))
    store.fold(history.commits)
    assert index.due(store.db, BEGINNING + timedelta(days=1, seconds=30)) == []
    later = BEGINNING + timedelta(days=1, seconds=62)
    assert index.due(store.db, later) == [
        ("default", 1, [], [("any/kind", each) for each in digests_in(history.lines)])
    ]
    history.add(configured(blocked_models=[]))
    store.fold(history.commits)
    assert len(index.due(store.db, later)) == 1
    history.add(configured(erase_after_days=0))
    store.fold(history.commits)
    assert index.due(store.db, later) == []


@settings(max_examples=15)
@given(erasures=st.lists(st.booleans(), min_size=1, max_size=8), cut=st.integers(0, 16))
def test_each_attachment_is_either_kept_or_erased_however_commits_are_batched(
    tmp_path_factory, erasures, cut
):
    history, expected = History(started("r")), {}
    for number, erase in enumerate(erasures):
        digest = history.add(private(step("r", output=number), "output")).notes.attachments["output"].digest
        history.add(*[erased(digest)] * erase)
        expected[digest] = erase
    with closing(OfflineStore(index.AttachmentsProjection, tmp_path_factory.mktemp("index") / "db")) as store:
        store.fold(history.commits[:cut])
        store.fold(history.commits)
        found = store.answer("default", GetRemoval(digests=tuple(expected))).erased
        assert {digest: digest in found for digest in expected} == expected
        assert {digest: not index.is_kept(store.db, "default", digest) for digest in expected} == expected
