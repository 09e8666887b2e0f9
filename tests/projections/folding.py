"""Stores to ask, and commits that no ledger would write."""

import json
from collections import defaultdict
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from msgspec.structs import replace

from attestream_contracts.log.entry import GENESIS, Commit, entry_hash
from attestream_projections.places import LogReader
from attestream_projections.store import Store

_LOGS = defaultdict(dict)
"""The commits that each store has folded, by position. Like a broker, this outlasts a restart."""


async def _at_once(work):
    return work()


def finish(coroutine):
    """Nothing in memory has to wait, so the first step runs it all."""
    with pytest.raises(StopIteration) as done:
        coroutine.send(None)
    return done.value.value


class OfflineStore(Store):
    """A store whose log is in memory. It takes a projection's class, and answers without an event loop."""

    def __init__(self, kind, path):
        self.log, self.fetched, self.now = _LOGS[path], [], 0
        reader = self.reader = LogReader(self._fetch)
        home = Path(path).parent
        given = {"lineage": [reader], "traces": [home, reader, _at_once, lambda: self.now], "notary": [home]}
        super().__init__(kind(*given.get(kind.name, ())), path)

    async def _fetch(self, positions):
        self.fetched += positions
        return list(map(self.log.get, positions))

    def fold(self, commits, lost=0):
        self.log |= {commit.position: commit for commit in commits}
        return super().fold(commits, lost)

    def settle(self):
        finish(super().settle())

    def purge(self):
        finish(super().purge(_at_once))

    def answer(self, namespace, query):
        return finish(super().answer(namespace, query))


@contextmanager
def folded(kind, commits):
    with TemporaryDirectory() as home, closing(OfflineStore(kind, Path(home, "store.sqlite3"))) as store:
        store.fold(commits)
        yield store


def pages(store, query):
    """Every page of a list, each fetched only when it is asked for."""
    while True:
        page = store.answer("default", query)
        yield page
        if page.next is None:
            return
        query = replace(query, cursor=page.next)


def in_a_row(*commits):
    """Commits of separate histories, as one stream would hold them."""
    return [replace(commit, position=position) for position, commit in enumerate(commits, 1)]


def as_one(commits, position):
    """Commits of one chain, had their events come together."""
    content = {digest: stored for commit in commits for digest, stored in commit.content.items()}
    return Commit(
        position, commits[0].subject, b"".join(commit.payload for commit in commits), content=content
    )


def relinked(commit, *entries):
    """One commit that begins a chain with these entries (dicts), whatever they hold."""
    payload, prev = b"", GENESIS
    for seq, entry in enumerate(entries, 1):
        line = json.dumps(entry | {"seq": seq, "prev": prev}).encode()
        payload, prev = payload + line + b"\n", entry_hash(line)
    return replace(commit, payload=payload)
