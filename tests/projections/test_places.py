"""Stores index the log: they keep no step's content, and a page costs what it shows."""

import json
from contextlib import closing
from itertools import groupby
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from attestream_contracts.api.queries import GetTrace, ListSteps
from attestream_contracts.errors import Refused
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import MAX_STEP_BYTES
from attestream_projections import places
from attestream_projections.paging import write_cursor
from attestream_projections.runs.lineage import LineageProjection
from attestream_projections.runs.tables import BLOCK_STEPS
from tests.fuzz.test_folds import PROJECTIONS
from tests.projections.folding import OfflineStore, as_one, folded, pages
from tests.support.history import History, event, started, step, stopped


def joined(commits, size):
    """The same entries, `size` to a commit."""
    groups = (list(group) for _, group in groupby(commits, lambda commit: (commit.position - 1) // size))
    return [as_one(group, group[-1].position) for group in groups]


@pytest.fixture(scope="module")
def long_run():
    return History(started("r"), *(step("r", step_id=str(number)) for number in range(50_000))).commits


@pytest.mark.parametrize("name", PROJECTIONS)
def test_no_store_holds_what_a_step_said(name, tmp_path):
    work = step("r", "MARK-name", step_id="s", input="MARK-input", output="MARK-output", own="MARK-own")
    history = History(
        started("r", profile="default"), work, step("r", "MARK-name", step_id="s"), stopped("r")
    )
    with closing(OfflineStore(PROJECTIONS[name], tmp_path / "store")) as store:
        store.fold(history.commits)
        store.settle()
        assert store.cursor.position == 4
    assert b"MARK" not in b"".join(path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.parametrize("commit_size", [1, 250])
def test_a_page_of_steps_costs_the_same_on_a_long_run_as_on_a_short_one(long_run, commit_size, monkeypatch):
    parsed, read = [], places.read_in_commit
    monkeypatch.setattr(places, "read_in_commit", lambda *line: parsed.append(line) or read(*line))

    def cost(steps, after):
        with folded(LineageProjection, joined(long_run[: steps + 1], commit_size)) as store:
            instructions = []
            store.db.set_progress_handler(lambda: instructions.append(1), 100)
            parsed.clear()
            page = store.answer("default", ListSteps(run="r", cursor=write_cursor([after])))
            assert [json.loads(bytes(each["number"])) for each in page.steps] == [
                *range(after + 1, after + 101)
            ]
            return len(store.fetched), len(parsed), len(instructions)

    # Both pages begin at the same place in a block and in a commit.
    short, long = cost(500, 2 * BLOCK_STEPS), cost(50_000, 48_000 + 2 * BLOCK_STEPS)
    assert long == short
    assert long[1] <= 100 + BLOCK_STEPS


@settings(max_examples=20)
@given(
    ids=st.lists(st.none() | st.sampled_from("abcde"), min_size=70, max_size=90),
    commit_size=st.integers(1, 50),
    limit=st.integers(1, 70),
)
def test_pages_from_the_log_are_the_steps_of_one_fold(ids, commit_size, limit):
    history = History(started("r"))
    for number, step_id in enumerate(ids):
        history.add(step("r", step_id=step_id, **{f"key{number % 3}": number}))
        if number % 7 == 0:
            history.add(event("run.alive", "run/r"))
    with folded(LineageProjection, joined(history.commits, commit_size)) as store:
        read = [each for page in pages(store, ListSteps(run="r", limit=limit)) for each in page.steps]
    assert encode(read) == encode(history.steps("r"))


@pytest.mark.parametrize(("name", "query"), [("lineage", ListSteps(run="r")), ("traces", GetTrace(run="r"))])
@pytest.mark.parametrize("damage", ["edited", "lost"])
def test_a_step_that_the_broker_has_changed_is_not_shown(name, query, damage):
    (commit,) = joined(History(started("r"), step("r", "one"), step("r", "two")).commits, 3)
    with folded(PROJECTIONS[name], [commit]) as store:
        store.log[3] = (
            replace(commit, payload=commit.payload.replace(b"one", b"won")) if damage == "edited" else None
        )
        with pytest.raises(Refused, match="attestream chain verify") as refusal:
            store.answer("default", query)
    assert refusal.value.code == "chain_damaged"


def test_a_step_that_gains_keys_for_ever_is_shown_within_its_limit():
    updates = (step("r", step_id="s", **{f"key{number}": "x" * 50_000}) for number in range(200))
    history = History(started("r"), step("r", step_id="s", input="asked"), *updates)
    with folded(LineageProjection, history.commits) as store:
        (shown,) = json.loads(encode(store.answer("default", ListSteps(run="r")).steps))
        assert sorted(store.fetched) == [*range(2, 203)]
    assert len(encode(shown)) < MAX_STEP_BYTES + 1000
    assert [name for name in shown if name.startswith("key")] == [
        f"key{number}" for number in range(180, 200)
    ]
    assert (shown["input"], shown["fields_left_out"]) == ("asked", 180)


def test_opening_a_large_store_reads_no_more_of_it_than_its_cursor(long_run, tmp_path, monkeypatch):
    monkeypatch.setattr("attestream_projections.store.MAX_CHECKED_BYTES", 100_000)

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    with closing(OfflineStore(LineageProjection, tmp_path / "store")) as store:
        store.fold(joined(long_run, 250))
    before = bytes_read()
    with closing(OfflineStore(LineageProjection, tmp_path / "store")) as store:
        assert store.cursor.position == 50_001
        assert bytes_read() - before < (tmp_path / "store").stat().st_size / 20


def test_a_step_that_is_updated_again_and_again_is_read_from_few_entries():
    updates = (step("r", step_id="s", **{"output" if n % 2 else "progress": n}) for n in range(2000))
    history = History(started("r"), step("r", step_id="s", input="asked"), *updates)
    with folded(LineageProjection, history.commits) as store:
        page = store.answer("default", ListSteps(run="r"))
        assert sorted(store.fetched) == [2, 3, 4, 2001, 2002]
    assert encode(page.steps) == encode(history.steps("r"))
