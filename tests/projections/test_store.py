"""The guarantees of a store, for every projection."""

import json
import sqlite3
from contextlib import closing
from itertools import groupby, pairwise
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from attestream_contracts.api.wire import Notice
from attestream_contracts.errors import Refused
from attestream_contracts.jsontext import encode
from attestream_projections.profiles import AxesProjection
from attestream_projections.runs.lineage import LineageProjection
from attestream_projections.tracefile.projection import TracesProjection
from tests.contracts.stories import PROFILES, RUNS, histories, json_values
from tests.projections.folding import OfflineStore, as_one, in_a_row, relinked
from tests.support.history import History, axis_changed, event, started, step, stopped

PROJECTIONS = {
    "axes": AxesProjection,
    "lineage": LineageProjection,
    "traces": TracesProjection,
}
RUN = [started("a", export={}), step("a", usage={"input_tokens": 1}), stopped("a", summary=["Fine."])]
CHAINS = {"axes": [axis_changed(new_value=value) for value in "123"], "lineage": RUN, "traces": RUN}

pytestmark = pytest.mark.parametrize("name", PROJECTIONS)


def open_store(name, home):
    return closing(OfflineStore(PROJECTIONS[name], Path(home, "store.sqlite3")))


def everything(store, home, namespace="default"):
    """Every answer and every file, as bytes."""
    store.settle()
    seen = {path.relative_to(home): path.read_bytes() for path in Path(home).rglob("*.trace.md")}
    for shape in store.projection.answerers:
        field = next((field for field in ("run", "profile") if field in shape.__struct_fields__), None)
        axis = {"axis": "risk_tolerance"} if shape.name == "axis_runs" else {}
        for query in (shape(**{field: each}, **axis) for each in (*RUNS, *PROFILES)) if field else ():
            seen[query] = answer(store, namespace, query)
        if shape.name in ("runs", "profiles"):
            seen[shape] = answer(store, namespace, shape())
    return seen


def answer(store, namespace, query):
    try:
        return encode(store.answer(namespace, query))
    except Refused as refusal:
        if refusal.code != "not_found":
            raise
        return None


def result_of(name, commits):
    """What a new store holds after these commits, and how many lines it left out."""
    with TemporaryDirectory() as home, open_store(name, home) as store:
        store.fold(commits)
        return everything(store, home), store.cursor.left_out


def merged(commits):
    """The same entries, with each chain's neighbours in one commit."""
    groups = (list(group) for _, group in groupby(commits, attrgetter("subject")))
    return [as_one(group, group[-1].position) for group in groups]


@settings(max_examples=25)
@given(history=histories, cuts=st.lists(st.integers(0, 15), max_size=4))
def test_any_batching_with_restarts_gives_what_a_rebuild_gives(name, history, cuts):
    with TemporaryDirectory() as home:
        for start, end in pairwise([0, *sorted(cuts), None]):
            with open_store(name, home) as store:
                store.fold(history.commits[start:end])
                before = everything(store, home)
        with open_store(name, home) as store:
            assert store.cursor.left_out == 0
            store.reset()
            assert not any(Path(home).rglob("*.trace.md"))
            store.fold(merged(history.commits))
            assert everything(store, home) == before


def test_a_commit_that_is_delivered_again_changes_nothing(name, tmp_path):
    commits = History(*CHAINS[name]).commits
    with open_store(name, tmp_path) as store:
        store.fold(commits[:2])
        assert store.fold(commits[:1]) == {}
        assert store.cursor.position == 2
        store.fold(commits)
        assert (everything(store, tmp_path), store.cursor.left_out) == result_of(name, commits)


def test_rows_and_cursor_move_together_or_not_at_all(name, tmp_path, monkeypatch):
    commits = History(*CHAINS[name]).commits
    with open_store(name, tmp_path) as store:
        apply = store.projection.apply

        def fail_at_the_third(db, chain, position, records):
            apply(db, chain, position, records)
            if records[0].entry.seq == 3:
                raise sqlite3.OperationalError("database or disk is full")

        with monkeypatch.context() as patch:
            patch.setattr(store.projection, "apply", fail_at_the_third)
            with pytest.raises(sqlite3.OperationalError):
                store.fold(commits)
        assert (everything(store, tmp_path), store.cursor.position) == result_of(name, [])
        store.fold(commits)
        assert (everything(store, tmp_path), store.cursor.left_out) == result_of(name, commits)


def test_notices_follow_each_other_within_a_namespace(name, tmp_path):
    ours, theirs = History(*CHAINS[name]), History(*CHAINS[name], namespace="acme")
    skipped = History(event("x.note", "notes/n"))
    commits = in_a_row(ours.commits[0], theirs.commits[0], *skipped.commits, *ours.commits[1:])
    changed = [CHAINS[name][0]["subject"]]
    with open_store(name, tmp_path) as store:
        assert store.fold(commits[:2]) == dict.fromkeys(["default", "acme"], Notice(changed, "2", None))
        assert (store.fold(commits[2:3]), store.cursor.position) == ({}, 3)
    with open_store(name, tmp_path) as store:
        assert store.fold(commits[3:]) == {"default": Notice(changed, "5", "2")}


def test_a_namespace_sees_nothing_of_another(name):
    ours, theirs = History(*CHAINS[name][:1]).commits, History(*CHAINS[name], namespace="acme").commits
    alone, beside = result_of(name, ours)[0], result_of(name, in_a_row(*theirs, *ours))[0]
    assert alone != result_of(name, [])[0]
    assert alone.items() <= beside.items()


@pytest.mark.parametrize(
    "stray",
    [
        pytest.param(lambda commit: replace(commit, payload=b""), id="empty"),
        pytest.param(lambda commit: replace(commit, payload=b"\xff\xfe junk\n"), id="not text"),
        pytest.param(lambda commit: replace(commit, payload=b'{"data":' + b"[" * 99_999), id="deep"),
        pytest.param(lambda commit: replace(commit, payload=commit.payload[:-9]), id="torn"),
        pytest.param(lambda commit: commit, id="replayed"),
        pytest.param(lambda commit: replace(commit, subject=commit.subject + "2"), id="on another chain"),
        pytest.param(lambda commit: replace(commit, subject="attest.log.junk"), id="on no chain"),
    ],
)
def test_a_stray_line_is_reported_counted_and_left_out(name, stray, caplog):
    first, *rest = History(*CHAINS[name]).commits
    assert result_of(name, in_a_row(first, stray(first), *rest)) == (result_of(name, [first, *rest])[0], 1)
    (report,) = caplog.records
    assert report.levelname == "ERROR"
    assert "position 2" in report.message
    assert "attestream chain verify" in report.message


def test_nothing_after_a_gap_in_a_chain_is_believed(name):
    first, _, third = History(*CHAINS[name]).commits
    assert result_of(name, [first, third]) == (result_of(name, [first])[0], 1)


@pytest.mark.parametrize(("change", "left_out"), [({"time": "soon"}, 1), ({"type": "newer.type"}, 0)])
def test_a_linked_entry_that_cannot_be_folded_costs_only_itself(name, change, left_out):
    history = History(*CHAINS[name])
    first, second = map(json.loads, history.lines[:2])
    commit = relinked(history.commits[0], first, second, second | change)
    assert result_of(name, [commit]) == (result_of(name, [relinked(commit, first, second)])[0], left_out)


NOTED = ["step", "flags", "attachments", "inherited", "outcome", "carried", "summary", "kind", "missing"]
FOREIGN = st.sampled_from([2**70, -1, {"budget": 1}, {"export": 1}, {"parent": {"run": "a"}}]) | json_values


@settings(max_examples=30)
@given(place=st.integers(0, 2), note=st.sampled_from(NOTED), value=FOREIGN)
def test_no_forged_note_stops_a_fold_or_a_query(name, place, note, value):
    history = History(*CHAINS[name])
    entries = list(map(json.loads, history.lines))
    entries[place]["data"]["$ledger"][note] = value
    later = History(*CHAINS[name], namespace="acme").commits
    with TemporaryDirectory() as home, open_store(name, home) as store:
        assert "acme" in store.fold(in_a_row(relinked(history.commits[0], *entries), *later))
        everything(store, home)


@pytest.mark.parametrize("damage", ["junk", "cut short", "another layout"])
def test_a_store_that_cannot_be_used_starts_again(name, damage, tmp_path):
    commits, path = History(*CHAINS[name]).commits, tmp_path / "store.sqlite3"
    with open_store(name, tmp_path) as store:
        store.fold(commits)
        before = everything(store, tmp_path)
    if damage == "another layout":
        with closing(sqlite3.connect(path)) as db:
            db.execute("PRAGMA user_version = 999")
    else:
        path.write_bytes(b"junk" * 999 if damage == "junk" else path.read_bytes()[:5000])
    with open_store(name, tmp_path) as store:
        assert store.cursor.position == 0
        store.fold(commits)
        assert everything(store, tmp_path) == before
