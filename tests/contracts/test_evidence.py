"""Forgeries of an evidence file. The files are made here as `docs/reference/formats.md` describes them."""

import json
from base64 import b64encode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attestream import NotProven, verify_evidence
from attestream_contracts.proof.audit import ChainAudit
from attestream_contracts.proof.checkpoint import Signer
from attestream_contracts.proof.merkle import inclusion_proof
from tests.support.forging import leaf, nodes_of, rewritten, root_of, subject_of
from tests.support.history import History, axis_changed, spawned_by, started, step, stopped

NOTARY, FORGER = Signer("attestream/aa", bytes(32)), Signer("attestream/aa", b"\1" * 32)
LOG = History(
    axis_changed("careful"),
    started("parent"),
    stopped("parent"),
    started("r", parent={"run": "parent"}, profile="careful"),
    started("other"),
    step("r", "pay é", output="40 euros") | {"private": ["output"]},
    step("r", "check"),
    started("child", parent=spawned_by("r")),
    stopped("r", "error"),
    stopped("other"),
).lines
DIGEST = json.loads(LOG[5])["data"]["$ledger"]["attachments"]["output"]["digest"]


def evidence(runs=("r", "child"), log=LOG, signer=NOTARY):
    def proof(line):
        index = log.index(line)
        path = inclusion_proof(nodes_of(log), index, len(log))
        return {"index": index, "hashes": [b64encode(each).decode() for each in path]}

    chains = {f"run/{run}": [line for line in log if subject_of(line) == f"run/{run}"] for run in runs}
    entries = [line for lines in chains.values() for line in lines]
    checkpoint = f"attestream/aa/default/1\n{len(log)}\n{b64encode(root_of(log)).decode()}\n"
    manifest = {
        "checkpoint": checkpoint,
        "run": runs[0],
        "tree": len(runs) > 1,
        "runs": {run: f"run/{run}" for run in runs},
        "chains": {
            name: {"length": len(lines), "head": leaf(lines[-1]).hex()} for name, lines in chains.items()
        },
    }
    return {
        "format": "attestream-evidence/1",
        "checkpoint": signer.sign(checkpoint),
        "manifest": signer.sign(f"attestream evidence manifest 1\n{json.dumps(manifest)}\n"),
        "entries": [line.decode() for line in entries],
        "proofs": [proof(line) for line in entries],
        "pinned": [{"entry": line.decode(), **proof(line)} for line in (log[0], log[2]) if "r" in runs],
        "attachments": {DIGEST: {"salt": "00" * 32, "json": '"40 euros"'}} if "r" in runs else {},
    }


GOOD, OTHER = evidence(), evidence(["other"])
REWRITTEN = evidence(log=rewritten(LOG, b'"check"', b'"skip"'), signer=FORGER)


def verify(document):
    return verify_evidence(json.dumps(document).encode(), str(NOTARY.key))


def taking(source, *members):
    return GOOD | {member: source[member] for member in members}


def keeping(*places, members=("entries", "proofs")):
    return GOOD | {member: [GOOD[member][place] for place in places] for member in members}


def replacing(member, old, new):
    return GOOD | {member: json.loads(json.dumps(GOOD[member]).replace(old, new))}


def test_good_evidence_says_what_it_proves():
    proven = verify(GOOD)
    run, child = proven.runs
    assert (run.id, run.entries, run.outcome.stop_reason, child.outcome) == ("r", 4, "error", None)
    assert (proven.origin, proven.size, proven.key) == ("attestream/aa/default/1", 10, str(NOTARY.key))
    assert [(pin.subject, pin.seq) for pin in proven.pinned] == [("profile/careful", 1), ("run/parent", 2)]
    assert (proven.attachments, proven.attachments_left_out, proven.attachments_erased) == ([DIGEST], [], [])


def test_evidence_without_an_attachments_content_verifies_and_says_so():
    left_out, erased = (verify(GOOD | {"attachments": held}) for held in ({}, {DIGEST: None}))
    assert (left_out.attachments, left_out.attachments_left_out) == ([], [DIGEST])
    assert (erased.attachments, erased.attachments_erased) == ([], [DIGEST])


FORGERIES = {
    "an edited entry": (replacing("entries", "check", "cheat"), "inclusion", "run/r", 3),
    "an edited last entry": (replacing("entries", "error", "completed"), "inclusion", "run/r", 4),
    "two swapped": (keeping(0, 2, 1, 3, 4), "link", "run/r", 3),
    "two swapped, not their proofs": (keeping(0, 2, 1, 3, 4, members=["entries"]), "link", "run/r", 3),
    "one removed": (keeping(0, 2, 3, 4), "link", "run/r", 3),
    "one doubled": (keeping(0, 1, 1, 2, 3, 4), "link", "run/r", 2),
    "the tail removed": (keeping(0, 1, 2, 4), "whole", "run/r", 4),
    "a whole chain removed": (keeping(0, 1, 2, 3), "whole", "run/child", 1),
    "a chain removed, not its proof": (keeping(0, 1, 2, 3, members=["entries"]), "whole", "run/child", 1),
    "a proof removed": (keeping(0, 1, 2, 3, members=["proofs"]), "inclusion", "run/child", 1),
    "a proof too many": (keeping(0, 1, 2, 3, 4, 4, members=["proofs"]), "inclusion", None, None),
    "rewritten with correct hashes": (taking(REWRITTEN, "entries"), "inclusion", "run/r", 3),
    "rewritten, with its proofs": (taking(REWRITTEN, "entries", "proofs"), "inclusion", "run/r", 1),
    "rewritten, and signed with another key": (REWRITTEN, "checkpoint", None, None),
    "another key, named inside": (REWRITTEN | {"keys": [str(FORGER.key)]}, "file", None, None),
    "another key's manifest": (taking(evidence(signer=FORGER), "manifest"), "manifest", None, None),
    "an edited manifest": (replacing("manifest", ": 4,", ": 3,"), "manifest", None, None),
    "an older manifest": (taking(evidence(log=LOG[:8]), "manifest"), "manifest", None, None),
    "a manifest for a checkpoint": (GOOD | {"checkpoint": GOOD["manifest"]}, "checkpoint", None, None),
    "a checkpoint for a manifest": (GOOD | {"manifest": GOOD["checkpoint"]}, "manifest", None, None),
    "another run's entries": (taking(OTHER, "entries", "proofs"), "manifest", "run/other", 1),
    "a pinned entry removed": (keeping(0, members=["pinned"]), "pin", "run/r", 1),
    "a pinned entry edited": (
        replacing("pinned", "risk_tolerance", "testing_rigor"),
        "inclusion",
        "profile/careful",
        1,
    ),
    "another run's entry as a pin": (
        GOOD | {"pinned": [{"entry": OTHER["entries"][1], **OTHER["proofs"][1]}]},
        *("pin", "run/other", 2),
    ),
    "a changed attachment": (replacing("attachments", "40 euros", "90 euros"), "attachment", "run/r", 2),
    "content moved into the salt": (
        GOOD | {"attachments": {DIGEST: {"salt": "00" * 32 + b'"4'.hex(), "json": '0 euros"'}}},
        *("attachment", "run/r", 2),
    ),
    "an attachment of no entry": (replacing("attachments", DIGEST, "0" * 64), "attachment", None, None),
    "half a surrogate pair": (replacing("entries", "check", "\\ud800"), "entry", None, None),
}


@pytest.mark.parametrize("name", FORGERIES)
def test_a_forgery_is_caught_and_named(name):
    forged, *named = FORGERIES[name]
    with pytest.raises(NotProven) as caught:
        verify(forged)
    assert [caught.value.check, caught.value.subject, caught.value.seq] == named


def test_entries_that_the_log_holds_in_another_order_are_not_proven():
    log = [*LOG[:5], LOG[6], LOG[5], *LOG[7:]]
    forged = evidence(log=log)
    for member in ("entries", "proofs"):
        forged[member][1:3] = forged[member][2:0:-1]
    with pytest.raises(NotProven, match=r"entry 3 of 'run/r': the log holds it before"):
        verify(forged)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"[]",
        b"\xff",
        b"[" * 100_000,
        b'{"format":"x/2"}',
        b'{"entries":[],' + json.dumps(GOOD).encode()[1:],
    ],
    ids=["empty", "array", "binary", "deep", "newer", "a member twice"],
)
def test_what_is_no_evidence_file_fails_the_first_check(content):
    with pytest.raises(NotProven, match="the file check failed"):
        verify_evidence(content, [str(NOTARY.key)])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_another_program_wrote_out_again_verifies(encoding, tmp_path):
    text = json.dumps(GOOD, indent="\t", sort_keys=True, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "e.json").write_bytes(text.encode(encoding))
    assert verify_evidence(tmp_path / "e.json", str(NOTARY.key)) == verify(GOOD)


# Without a space between tokens, every byte of the file means something.
FILE = json.dumps(GOOD, separators=(",", ":"), ensure_ascii=False).encode()


def assert_fails_with(offset, change):
    flipped = bytearray(FILE)
    flipped[offset] ^= change
    with pytest.raises(NotProven):
        verify_evidence(bytes(flipped), str(NOTARY.key))


@settings(max_examples=300)
@given(st.integers(0, len(FILE) - 1), st.integers(1, 255))
def test_no_file_with_any_one_byte_changed_passes(offset, change):
    assert_fails_with(offset, change)


def test_no_byte_of_the_file_goes_unchecked():
    assert verify_evidence(FILE, str(NOTARY.key)).run == "r"
    for offset in range(len(FILE)):
        assert_fails_with(offset, 1)


@pytest.mark.parametrize(
    ("log", "fate"),
    [
        (LOG[1:], "is missing"),
        ([LOG[0].replace(b"risk_tolerance", b"testing_rigor"), *LOG[1:]], "has been changed"),
    ],
)
def test_an_audit_follows_pins_to_what_no_link_covers(log, fate):
    (found,) = filter(None, map(ChainAudit("default").check, log))
    assert found[1:] == ("run/r", 1, f"entry 1 pins entry 1 of 'profile/careful', which {fate}")
