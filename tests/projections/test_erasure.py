"""An erasure leaves each store as a rebuild does, which never sees the content."""

import random
from contextlib import closing

import pytest
from msgspec.structs import replace

from attestream_contracts.api.queries import GetRun, ListSteps
from attestream_contracts.jsontext import encode
from attestream_projections.knowledge import KnowledgeProjection
from attestream_projections.profiles import AxesProjection
from attestream_projections.runs.lineage import LineageProjection
from attestream_projections.runs.supervision import SupervisionProjection
from attestream_projections.tracefile.projection import TracesProjection
from attestream_projections.tracking import TrackingProjection
from tests.projections.folding import OfflineStore, folded
from tests.support.erasure import content_erased, files_holding
from tests.support.history import History, started, step, stopped
from tests.support.markers import MARK, marked_events

KINDS = [
    *(LineageProjection, TracesProjection, AxesProjection),
    *(TrackingProjection, KnowledgeProjection, SupervisionProjection),
]


def views_in(store, home):
    """Every stored view, and every trace file."""
    store.settle()
    tables = store.db.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall()
    rows = (row for (name,) in tables for row in store.db.execute(f"SELECT * FROM {name}"))
    views = sorted(cell for row in rows for cell in row if isinstance(cell, bytes) and cell.startswith(b'{"'))
    return [view for view in views if view != b"{}"], [
        path.read_bytes() for path in sorted(home.rglob("*.md"))
    ]


def erased_history(seed):
    """With seed 0 all is erased. Others erase some chains, each up to some entry."""
    history, rng = History(*marked_events("m", "default")), random.Random(seed)
    through = {
        subject: rng.randint(0, len(records)) if seed else len(records)
        for subject, records in history.records.items()
    }
    history.add(*(content_erased(subject, through=seq) for subject, seq in through.items() if seq))
    records = history.read()
    bare = [
        replace(commit, content={}) if record.entry.seq <= through[record.entry.subject] else commit
        for commit, record in zip(history.commits, records, strict=True)
    ]
    return history.commits, bare


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_a_rebuild_without_the_content_gives_the_same_views_and_files(kind, tmp_path):
    for seed in range(5):
        found = []
        for name, commits in zip(("live", "rebuilt"), erased_history(seed), strict=True):
            home = tmp_path / f"{name}{seed}"
            with closing(OfflineStore(kind, home / "store.sqlite3")) as store:
                for start in range(0, len(commits), 20):
                    store.fold(commits[start : start + 20])
                    store.settle()
                found.append(views_in(store, home))
                assert store.cursor.left_out == 0
        assert found[0] == found[1], seed


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_no_file_holds_erased_content_although_the_log_still_gives_it(kind, tmp_path):
    commits, _ = erased_history(0)
    before = next(at for at, commit in enumerate(commits) if b"content.erased" in commit.payload)
    with closing(OfflineStore(kind, tmp_path / "store.sqlite3")) as store:
        store.fold(commits[:before])
        store.settle()
        assert files_holding(tmp_path, MARK)
        store.fold(commits[before:])
        store.settle()
    with closing(OfflineStore(kind, tmp_path / "store.sqlite3")) as store:  # as after a kill
        store.purge()
        assert (files_holding(tmp_path, MARK), store.cursor.unpurged) == ([], 0)


def test_rows_that_have_moved_between_pages_leave_no_copy(tmp_path):
    rng, runs = random.Random(1), [f"r{number}" for number in range(400)]
    history = History(
        *(started(run, input=f"{MARK}{number % 2} " * rng.randint(1, 60)) for number, run in enumerate(runs))
    )
    history.add(*(stopped(run, result="x" * rng.randint(1, 900)) for run in rng.sample(runs, len(runs))))
    history.add(*(content_erased(f"run/{run}") for run in runs[::2]))
    with closing(OfflineStore(LineageProjection, tmp_path / "store.sqlite3")) as store:
        store.fold(history.commits)
        store.purge()
        assert [bool(files_holding(tmp_path, f"{MARK}{number}")) for number in (0, 1)] == [False, True]


def test_what_follows_an_erasure_stays():
    history = History(started("r", input="old"), step("r", output="old"), content_erased("run/r"))
    history.add(step("r", output="new"), stopped("r", summary="new"))
    with folded(LineageProjection, history.commits) as store:
        run, page = (store.answer("default", query(run="r")) for query in (GetRun, ListSteps))
    assert (run.contract, run.summary, run.erased.through) == ({}, "new", 2)
    assert [("erased" in each, encode(each.get("output"))) for each in page.steps] == [
        (True, b"null"),
        (False, b'"new"'),
    ]
