"""An operator who holds the signing key, with a witness and a monitor that are not the operator's.

The files are put together here as `docs/reference/evidence.md` describes them, and not by the product.
`python -m tests.support.operator` writes them to `tests/contracts/evidence`.
"""

import json
import sqlite3
from base64 import b64encode
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from pathlib import Path

import msgspec

from attestream.testing import MemoryLedger
from attestream_contracts.claims.events import Query
from attestream_contracts.claims.rules import answer
from attestream_contracts.proof.checkpoint import Signer
from attestream_contracts.proof.cosignature import Cosigner
from attestream_contracts.proof.merkle import consistency_proof, inclusion_proof
from attestream_services.monitor.checks import SCHEMA, Fault, LogChecker
from tests.support.forging import leaf, nodes_of, root_of, subject_of, tree_of
from tests.support.history import event, spawned_by, started, step, stopped

FILES = Path(__file__).parent.parent / "contracts/evidence"
NOTARY = Signer("attestream/aa", bytes(32))
WITNESS, MONITOR = Cosigner("witness.test", b"\1" * 32), Cosigner("monitor.test", b"\2" * 32)
WITNESS_ONLY = f"log {NOTARY.key}\norigin attestream/aa/default/1\nwitness w {WITNESS.key}\nquorum w\n"
POLICY = f"{WITNESS_ONLY}monitor m {MONITOR.key}\n"
ONE, TWO = {"customer": "c-1"}, {"customer": "c-2"}
MARCH = {"since": "2026-03-01T00:00:00.000000000Z", "until": "2026-04-01T00:00:00.000000000Z"}


def _base64(hashes):
    return [b64encode(each).decode() for each in hashes]


def _size(note):
    return int(note.split("\n")[1])


class Operator:
    def __init__(self, epoch=1):
        self.origin, self.now = f"attestream/aa/default/{epoch}", datetime(2026, 2, 1, tzinfo=UTC)
        self.ledger = MemoryLedger("default", lambda _: f"{self.now:%Y-%m-%dT%H:%M:%SZ}")
        self.witnessed, self.refusal, self.notes = [], None, {}

    @property
    def lines(self):
        return [commit.payload[:-1] for commit in self.ledger.commits]

    def on(self, month, day):
        self.now = datetime(2026, month, day, tzinfo=UTC)
        return self

    def record(self, *events):
        for sent in events:
            self.ledger.append(json.dumps(sent).encode())
        return self

    def checkpoint(self, name=None):
        """Cosigned by those who will. Both want a log that only grows, and the monitor true claims too."""
        self.now += timedelta(seconds=1)
        lines, now = self.lines, int(self.now.timestamp())
        note = NOTARY.sign(text := f"{self.origin}\n{len(lines)}\n{b64encode(root_of(lines)).decode()}\n")
        if lines[: len(self.witnessed)] == self.witnessed:
            self.witnessed, note = lines, note + WITNESS.cosign(text, now)
            (db := sqlite3.connect(":memory:")).executescript(SCHEMA)
            (monitor := LogChecker(db, self.origin)).add(lines)
            try:
                monitor.check()
                note += MONITOR.cosign(text, now)
            except Fault as fault:
                self.refusal = str(fault)
        self.notes[name] = note
        return note

    def _proof(self, line, size):
        log = self.lines[:size]
        index = log.index(line)
        return {"index": index, "hashes": _base64(inclusion_proof(nodes_of(log), index, size))}

    def _related(self, note, own):
        old, new = sorted((_size(note), _size(own)))
        return {"checkpoint": note, "hashes": _base64(consistency_proof(nodes_of(self.lines), old, new))}

    def _chains(self, query, note):
        log = self.lines[: _size(note)]
        subjects = answer(msgspec.convert(query, Query), len(log), tree_of(log)).chains
        return {subject: [line for line in log if subject_of(line) == subject] for subject in subjects}

    def _statement(self, query, note, chains):
        records = (
            f"{name}\n{len(lines)}\n{leaf(lines[-1]).hex()}\n" for name, lines in sorted(chains.items())
        )
        origin, size, root = note.split("\n")[:3]
        as_of = {"origin": origin, "size": int(size), "root": root}
        return {
            "rule": 1,
            "query": query,
            "as_of": as_of,
            "answer": sha256("".join(records).encode()).hexdigest(),
        }

    def _claim(self, statement, own, **bounds):
        self.record(event("notary.claimed", f"claim/{len(self.lines)}", statement))
        line, covering = self.lines[-1], self.checkpoint()
        included = {"entry": line.decode(), **self._proof(line, _size(covering))}
        related = {name: self._related(note, own) for name, note in bounds.items() if note}
        return {"included": included, "covering": self._related(covering, own), **related}

    def _content(self, lines):
        stored = {key: value for commit in self.ledger.commits for key, value in commit.content.items()}
        digests = filter(None, (json.loads(line)["data"]["$ledger"].get("sealed") for line in lines))
        return {
            each: {"salt": stored[each][:32].hex(), "json": stored[each][32:].decode()} for each in digests
        }

    def evidence(self, run, *, tree=True, forge=dict, claims="forged", as_of=None, holding=None):
        """`forge` changes the chains. `holding` gives a run another's, and `claims` may be `true` or None."""
        own, query = as_of or self.checkpoint(), {"kind": "run", "run": run, "tree": tree}
        true = self._chains(query, own)
        chains = forge(self._chains(query | {"run": holding or run}, own))
        runs = {run if name[4:] == holding else name[4:]: name for name in chains}
        manifest = {"checkpoint": own.partition("\n\n")[0] + "\n", "run": run, "tree": tree, "runs": runs}
        manifest["chains"] = {name: _extent(lines) for name, lines in chains.items()}
        entries = [line for lines in chains.values() for line in lines]
        file = {
            "format": "attestream-evidence/2",
            "checkpoint": own,
            "manifest": NOTARY.sign(f"attestream evidence manifest 1\n{json.dumps(manifest)}\n"),
            "entries": [line.decode() for line in entries],
            "proofs": [self._proof(line, _size(own)) for line in entries],
            "pinned": [],
            "content": self._content(entries),
            "attachments": {},
        }
        if claims:
            file["claim"] = self._claim(
                self._statement(query, own, true if claims == "true" else chains), own
            )
        return json.dumps(file, indent=1).encode() + b"\n"

    def bundle(
        self, labels=ONE, *, forge=dict, as_of=None, opening="February", closing="April", content=False
    ):
        own, bounds = as_of or self.checkpoint(), {"opening": opening, "closing": closing}
        bounds = {bound: self.notes.get(name) for bound, name in bounds.items() if name}
        start, end = (_size(bounds[each]) if each in bounds else 0 for each in ("opening", "closing"))
        query = {"kind": "label", "labels": labels, **MARCH, "start": start, "end": end}
        chains = forge(self._chains(query, own))
        statement = self._statement(query, own, chains)
        manifest = NOTARY.sign(f"attestream bundle manifest 1\n{json.dumps(statement)}\n")
        head = {"format": "attestream-bundle/1", "checkpoint": own, "manifest": manifest}
        rows = [head | {"claim": self._claim(statement, own, **bounds)}]
        for name, lines in sorted(chains.items()):
            rows.append({"is": "chain", "subject": name, "extent": _extent(lines)})
            rows += (
                {"is": "entry", "entry": line.decode(), **self._proof(line, _size(own))} for line in lines
            )
            disclosed = self._content(lines) if content else {}
            rows += (
                {"is": "content", "digest": digest, "content": each} for digest, each in disclosed.items()
            )
        return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def _extent(lines):
    return {"length": len(lines), "head": leaf(lines[-1]).hex()}


def spring():
    """In March, c-1's refund failed in a child, and c-2's went well."""
    it = Operator().record(started("february", labels=ONE), stopped("february"))
    it.on(2, 28).checkpoint("February")
    it.on(3, 5).record(started("refund", labels=ONE, input="Refund order 7"), step("refund", "look up"))
    it.record(started("other", labels=TWO), stopped("other")).checkpoint("early March")
    it.on(3, 20).record(started("pay", parent=spawned_by("refund")), stopped("pay", "error"))
    it.record(stopped("refund", "error"), started("complaint", labels=ONE) | {"time": "2026-02-10T00:00:00Z"})
    it.on(3, 31).checkpoint("late March")
    it.on(4, 1).checkpoint("April")
    return it.on(4, 15).record(started("april", labels=ONE)).on(5, 1)


def without(subject):
    return lambda chains: {name: lines for name, lines in chains.items() if name != subject}


def cut(chains):
    return chains | {"run/refund": chains["run/refund"][:-1]}


def _stale_run(it):
    return it.evidence("refund", as_of=it.notes["early March"])


def _stale_with_a_witness_kept_behind(it):
    """The witness has been shown nothing since early March, so in May it still dates that checkpoint anew."""
    text = it.notes["early March"].partition("\n\n")[0] + "\n"
    return it.evidence("refund", as_of=NOTARY.sign(text) + WITNESS.cosign(text, int(it.now.timestamp())))


def _stale_with_the_monitors_old_word(it):
    old = it.notes["early March"]
    text, by_monitor = old.partition("\n\n")[0] + "\n", old.splitlines(keepends=True)[-1]
    anew = WITNESS.cosign(text, int(it.now.timestamp()))
    return it.evidence("refund", as_of=NOTARY.sign(text) + anew + by_monitor)


def _stale_bundle(it):
    return it.bundle(as_of=it.notes["early March"], closing="early March")


def _inserted_later(it):
    it.on(3, 10).record(started("consent", labels=ONE), stopped("consent"))
    return it.on(5, 1).bundle()


def _second_history(it):
    it.ledger = Operator().record(started("refund", labels=ONE), stopped("refund")).ledger
    return it.evidence("refund")


def _new_epoch(it):
    it.origin, it.witnessed = "attestream/aa/default/2", []  # even with witnesses that take the new log
    it.ledger = Operator().record(started("other", labels=TWO)).ledger
    return it.bundle(opening=None, closing=(it.checkpoint("now") and "now"))


HONEST = {
    "run.json": lambda it: it.evidence("refund", tree=False),
    "tree.json": lambda it: it.evidence("refund"),
    "bundle.jsonl": lambda it: it.bundle(),
    "bundle-with-content.jsonl": lambda it: it.bundle(content=True),
    "empty-bundle.jsonl": lambda it: it.bundle({"customer": "c-9"}),
}
NO_MONITOR = "claim", "no monitor has cosigned it"
FORGED = {
    "cut-tail.json": (lambda it: it.evidence("refund", forge=cut), *NO_MONITOR),
    "cut-tail-true-claim.json": (
        lambda it: it.evidence("refund", forge=cut, claims="true"),
        *("claim", "the claim in the log has another answer"),
    ),
    "cut-tail-no-claim.json": (
        lambda it: it.evidence("refund", forge=cut, claims=None),
        "claim",
        "it has no claim",
    ),
    "omitted-child.json": (lambda it: it.evidence("refund", forge=without("run/pay")), *NO_MONITOR),
    "omitted-run.jsonl": (lambda it: it.bundle(forge=without("run/refund")), *NO_MONITOR),
    "swapped-chain.json": (
        lambda it: it.evidence("refund", holding="other"),
        *("manifest", "'run/other', the chain of another run, as that of 'refund'"),
    ),
    "stale-run.json": (
        _stale_run,
        "stale",
        "as of 2026-03-05T00:00:01Z, although the log went on until 2026-05-01",
    ),
    "stale-witness.json": (_stale_with_a_witness_kept_behind, "stale", "none of 'm' cosigned its checkpoint"),
    "stale-redated.json": (
        _stale_with_the_monitors_old_word,
        "stale",
        "as of 2026-03-05T00:00:01Z, although",
    ),
    "stale-bundle.jsonl": (_stale_bundle, "stale", "no quorum saw after the period"),
    "backdated-out.jsonl": (lambda it: it.bundle(forge=without("run/complaint")), *NO_MONITOR),
    "backdated-period.jsonl": (
        lambda it: it.bundle(opening="late March"),
        *("period", "the first 10 lines, which no quorum saw before the period"),
    ),
    "backdated-in.jsonl": (_inserted_later, "backdated", "witnessed at 2026-04-01T00:00:01Z did not have it"),
    "second-history.json": (_second_history, "checkpoint", "it is not cosigned by 'w', 'm'"),
    "new-epoch.jsonl": (_new_epoch, "checkpoint", "the policy pins only attestream/aa/default/1"),
}


if __name__ == "__main__":
    makers = HONEST | {name: make for name, (make, _, _) in FORGED.items()}
    for name, make in makers.items():
        (FILES / name).write_bytes(make(spring()))
    expected = dict.fromkeys(HONEST) | {name: check for name, (_, check, _) in FORGED.items()}
    (FILES / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    (FILES / "policy.txt").write_text(POLICY)
