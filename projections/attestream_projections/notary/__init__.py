"""The notary's store: a tree for each namespace, and what it has read of which stream."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from heapq import nsmallest
from pathlib import Path
from sqlite3 import Connection

from attestream_contracts.claims.events import Query
from attestream_contracts.claims.rules import Answer, answer
from attestream_contracts.errors import quoted
from attestream_contracts.log.entry import Commit
from attestream_contracts.log.subjects import namespace_of_log_subject
from attestream_contracts.proof.checkpoint import Checkpoint
from attestream_projections.notary import stretches, tree
from attestream_projections.notary.tree import Tree, grown_since
from attestream_projections.projection import Projection

__all__ = ["NotaryProjection", "Tree", "name_stream", "stream_name"]

MAX_NAMED_CHAINS = 10


def stream_name(db: Connection) -> str:
    """The stream's identity when reading began."""
    stream: str = db.execute("SELECT stream FROM source").fetchone()[0]
    return stream


def name_stream(db: Connection, stream: str) -> None:
    with db:
        db.execute("UPDATE source SET stream = ?", (stream,))


class NotaryProjection(Projection):
    name = "notary"
    layout = 5
    kinds = frozenset[str]()
    schema = f"""
        CREATE TABLE source (stream TEXT NOT NULL);
        INSERT INTO source VALUES ('');
        {stretches.SCHEMA}
        {tree.SCHEMA}
    """

    def __init__(self, folder: Path) -> None:
        self.answerers = {}
        self._store = folder / f"{self.name}.sqlite3"
        self._former = folder / f"{self.name}.former.sqlite3"

    def witness(self, db: Connection, commits: Sequence[Commit]) -> None:
        by_namespace: defaultdict[str, list[Commit]] = defaultdict(list)
        for commit in commits:
            if namespace := namespace_of_log_subject(commit.subject):
                by_namespace[namespace].append(commit)
        for namespace, own in by_namespace.items():
            Tree(db, namespace).grow(own)
        stretches.add(db, commits)

    def discard(self, db: Connection) -> None:
        """The store is set aside until the new one has proved as good: only it can name what is missing."""
        if grown_since(db, 0) and self._store.exists() and not self._former.exists():
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            self._store.replace(self._former)

    def forget_former(self) -> None:
        self._former.unlink(missing_ok=True)

    def answer(self, query: Query, signed: Checkpoint) -> Answer | None:
        """None if the store does not extend the checkpoint. Any thread may ask."""
        with _reading(self._store, "mode=ro") as db:
            stored = Tree(db, signed.namespace)
            return answer(query, signed.size, stored) if stored.extends(signed) else None

    def missing(self, signed: Checkpoint) -> list[str]:
        """The signed entries that the log has lost, as far as the former store knows. Any thread may ask."""
        try:
            with _reading(self._former, "immutable=1") as former, _reading(self._store, "mode=ro") as present:
                old, new = Tree(former, signed.namespace), Tree(present, signed.namespace)
                if not old.extends(signed):
                    return []
                losses = (_loss(subject, signed.size, old, new) for subject in old.subjects())
                named = [text for _, text in nsmallest(MAX_NAMED_CHAINS + 1, filter(None, losses))]
        except sqlite3.DatabaseError:  # there is none, or it is damaged, or it has another layout
            return []
        return [*named[:-1], "entries of more chains"] if len(named) > MAX_NAMED_CHAINS else named


@contextmanager
def _reading(path: Path, option: str) -> Iterator[Connection]:
    with closing(sqlite3.connect(f"{path.as_uri()}?{option}", uri=True)) as db:
        db.execute("BEGIN")  # every read sees the same state
        yield db


def _loss(subject: str, size: int, old: Tree, new: Tree) -> tuple[int, str] | None:
    """The index of the chain's first line that `new` lacks, and words for all that it lacks."""
    kept = {leaf.hash for leaf in new.leaves(subject, new.size)}
    lost = [leaf for leaf in old.leaves(subject, size) if leaf.hash not in kept]
    if not lost:
        return None
    first, last = lost[0].seq, lost[-1].seq
    some = "entries" if len(lost) == last - first + 1 else f"{len(lost)} of the entries"
    entries = f"entry {first}" if len(lost) == 1 else f"{some} {first} to {last}"
    return min(leaf.number for leaf in lost), f"{entries} of {quoted(subject)}"
