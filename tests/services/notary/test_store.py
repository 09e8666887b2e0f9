"""The notary's store against plain lists of lines."""

import json
import sqlite3
from contextlib import closing
from itertools import pairwise
from random import Random

import pytest

from attestream_contracts.claims.rules import Extent
from attestream_contracts.log.entry import FORMAT, Commit, entry_hash
from attestream_contracts.proof import merkle
from attestream_contracts.proof.checkpoint import Checkpoint
from attestream_projections.notary import NotaryProjection, Tree
from attestream_projections.store import Store
from tests.support.forging import root_of
from tests.support.history import History, started, step

ENTRY = json.loads(History(started("r"), step("r")).lines[1])


def line(run, seq):
    return json.dumps(ENTRY | {"subject": f"run/{run}", "seq": seq}).encode()


def commits_of(groups):
    return [
        Commit(position, "attest.log.default.run.r", b"\n".join(lines))
        for position, lines in enumerate(groups, 1)
    ]


def in_commits_of_25(count):
    """Of eight runs that take turns."""
    return commits_of([line(n % 8, n // 8 * 25 + i) for i in range(1, 26)] for n in range(count // 25))


def signed(lines):
    return Checkpoint("ledger", "default", 1, len(lines), root_of(lines))


@pytest.fixture
def store(tmp_path):
    with closing(Store(NotaryProjection(tmp_path), tmp_path / "notary.sqlite3")) as store:
        yield store


@pytest.mark.parametrize("seed", range(3))
def test_proofs_pages_and_extents_hold_for_junk_and_for_entries_that_repeat_a_seq(store, seed):
    random, groups = Random(seed), []
    for _ in range(40):
        run, first = random.choice("ab"), random.randint(1, 600)
        own = [line(run, first + offset) for offset in range(random.choice([1, 3, 60]))]
        groups.append(
            [random.choice([b"junk", line("b", 7)]) if random.random() < 0.05 else it for it in own]
        )
    commits = commits_of(groups)
    for start, end in pairwise([0, *sorted(random.sample(range(40), 15)), None]):
        store.fold(commits[start:end])
    lines = [each for group in groups for each in group]
    positions = [position for position, group in enumerate(groups, 1) for _ in group]
    tree = Tree(store.db, "default")
    assert tree.root() == root_of(lines)

    for size in (len(lines), *random.sample(range(1, len(lines)), 5)):
        root = root_of(lines[:size])
        assert tree.extends(signed(lines[:size]))
        leaves = sorted(
            (json.loads(each)["seq"], number, bytes.fromhex(entry_hash(each)), positions[number])
            for number, each in enumerate(lines[:size])
            if b'"run/b"' in each
        )
        assert list(tree.leaves("run/b", size)) == leaves
        last = leaves and max(leaves, key=lambda leaf: leaf[1])
        assert tree.extent("run/b", size) == (Extent(len(leaves), last[2].hex()) if last else None)
        for index, (seq, number, leaf, _) in list(enumerate(leaves))[::17]:
            assert tree.page("run/b", size, (seq, number), 9, None) == leaves[index + 1 : index + 10]
            assert list(tree.leaves("run/b", size, seq=seq)) == [each for each in leaves if each[0] == seq]
            proof = merkle.inclusion_proof(tree.nodes, number, size)
            assert merkle.proves_inclusion(proof, leaf, number, size, root)


def test_an_event_takes_under_55_bytes_and_a_proof_reads_two_tiles_of_each_tier(store):
    commits = in_commits_of_25(20_000)
    for start in range(0, len(commits), 4):
        store.fold(commits[start : start + 4])
    (size,) = store.db.execute(
        "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    ).fetchone()
    assert size / 20_000 < 55

    tree, statements = Tree(store.db, "default"), []
    store.db.set_trace_callback(statements.append)
    merkle.inclusion_proof(tree.nodes, 7_777, 19_999)
    assert 0 < len(statements) <= 2 * 4


def test_a_store_that_lacks_a_tile_is_damaged(store):
    store.fold(in_commits_of_25(25))
    store.db.execute("DELETE FROM tiles WHERE tier = 1")
    with pytest.raises(sqlite3.DatabaseError, match="lacks"):
        Tree(store.db, "default").root()


def test_only_the_first_ten_chains_that_lost_entries_are_named(store):
    groups = [[line(run, seq) for seq in (1, 2, 3)] for run in range(12, 0, -1)]
    store.fold(commits_of(groups))
    store.reset()
    store.fold(commits_of([groups[0], groups[1][1:2]]))
    assert store.projection.missing(signed([each for group in groups for each in group])) == [
        "2 of the entries 1 to 3 of 'run/11'",
        *(f"entries 1 to 3 of 'run/{run}'" for run in range(10, 1, -1)),
        "entries of more chains",
    ]


def test_a_store_of_another_layout_is_rebuilt_and_names_no_loss(tmp_path):
    lines = [line("r", 1), line("r", 2)]
    with closing(sqlite3.connect(tmp_path / "notary.sqlite3")) as db:
        db.executescript(
            f"PRAGMA user_version = 1; PRAGMA application_id = {FORMAT};"
            "CREATE TABLE trees (namespace, size, position); INSERT INTO trees VALUES ('default', 2, 1)"
        )
    with closing(Store(NotaryProjection(tmp_path), tmp_path / "notary.sqlite3")) as store:
        store.fold(commits_of([lines[:1]]))
        assert not Tree(store.db, "default").extends(signed(lines))
        assert store.projection.missing(signed(lines)) == []
        store.projection.forget_former()
    assert [path.name for path in tmp_path.iterdir()] == ["notary.sqlite3"]
