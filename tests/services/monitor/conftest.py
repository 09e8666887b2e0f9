import json
from base64 import b64encode
from contextlib import ExitStack

import pytest

from attestream.transport.link import Answer
from attestream_contracts.api.queries import GetKeys
from attestream_contracts.api.wire import MORE_HEADER, NEXT_HEADER
from attestream_contracts.claims.events import RunQuery
from attestream_contracts.claims.rules import RULE, answer
from attestream_contracts.proof.checkpoint import Checkpoint, Signer, to_base64
from attestream_contracts.proof.evidence import Consistency, Keys
from attestream_contracts.proof.merkle import consistency_proof
from attestream_services.monitor.follower import Trust
from attestream_services.monitor.monitor import load_key, open_monitor
from tests.support.forging import nodes_of, root_of, tree_of
from tests.support.history import History, event, spawned_by, started, step, stopped

PAGE_LINES = 3


class Operator:
    """Holds the key, signs whatever `lines` are, and answers a monitor as a client of the ledger would."""

    signer = Signer("attestream/aa", bytes(32))

    def __init__(self):
        self.history = History(started("r"), step("r"), started("c", parent=spawned_by("r")), stopped("r"))
        self.lines, self.epoch, self.reads = self.history.lines, 1, []

    def add(self, *events):
        self.history.add(*events)
        self.lines = self.history.lines

    def checkpoint(self, size=None):
        return Checkpoint("aa", "default", self.epoch, size or len(self.lines), root_of(self.lines[:size]))

    def note(self, size=None):
        return self.signer.sign(self.checkpoint(size).text)

    def proof(self, old_size, size=None):
        return consistency_proof(nodes_of(self.lines), old_size, size or len(self.lines))

    def claim(self, seen=None, **changes):
        """That the tree of run r is what the first `seen` lines say."""
        as_of = self.checkpoint()
        digest = answer(RunQuery("r", tree=True), seen or as_of.size, tree_of(self.lines)).digest
        data = {
            "rule": RULE,
            "query": {"kind": "run", "run": "r", "tree": True},
            "as_of": {"origin": as_of.origin, "size": as_of.size, "root": b64encode(as_of.root).decode()},
            "answer": digest,
        }
        data["as_of"] |= changes.pop("as_of", {})
        self.add(json.dumps(event("notary.claimed", "claim/all", data | changes)).encode())

    async def ask(self, namespace, query):
        if isinstance(query, GetKeys):
            return Keys([str(self.signer.key)])
        return Consistency("", 0, 0, list(map(to_base64, self.proof(query.old_size, query.size))))

    async def query(self, namespace, query):
        self.reads.append(start := int(query.cursor or 0))
        end = min(start + PAGE_LINES, len(self.lines))
        more = {MORE_HEADER: "1"} if end < len(self.lines) else {}
        return Answer(
            b"".join(line + b"\n" for line in self.lines[start:end]), {NEXT_HEADER: str(end), **more}
        )


class Auditor:
    def __init__(self, operator, folder):
        self._operator, self._folder, self.running = operator, folder, ExitStack()
        self.cosigner = load_key(folder, None)
        self.restart()

    def restart(self, **trust):
        self.running.close()
        opened = open_monitor(self._operator, self._folder, self.cosigner, ["default"], Trust(**trust))
        (self.follower,) = self.running.enter_context(opened).followers

    async def cosign(self, size=None):
        note = self._operator.note(size)
        return note + await self.follower.cosign(note, await self.follower.open(note))


@pytest.fixture
def operator():
    return Operator()


@pytest.fixture
def auditor(operator, tmp_path):
    auditor = Auditor(operator, tmp_path / "monitor")
    with auditor.running:
        yield auditor
