"""Cosignatures, and the policy file that says whose count."""

from base64 import b64decode
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from hypothesis import given
from hypothesis import strategies as st

from attestream_contracts.proof.checkpoint import Checkpoint, Invalid, Signer, read_keys
from attestream_contracts.proof.cosignature import AddCheckpoint, Cosigner, read_add_checkpoint
from attestream_contracts.proof.policy import open_witnessed, read_policy

LOG = Signer("attestream/aa", bytes(32))
A, B, C, M = (Cosigner(f"example.org/{name}", name.encode() * 32) for name in "abcm")
CHECKPOINT = Checkpoint("aa", "default", 1, 7, bytes(32))
WITNESSES = f"log {LOG.key}\nwitness a {A.key} https://example.org/a/\nwitness b {B.key}\nwitness c {C.key}\n"
TWO_OF_THREE = WITNESSES + "group two 2 a b c\nquorum two\n"


def note(*cosigned, of=CHECKPOINT):
    return LOG.sign(of.text) + "".join(witness.cosign(of.text, time) for witness, time in cosigned)


def at(seconds):
    return datetime.fromtimestamp(seconds, UTC)


def test_a_cosignature_is_laid_out_as_c2sp_says():
    dash, name, encoded = A.cosign(CHECKPOINT.text, 1700000000).split()
    data = b64decode(encoded)
    assert (dash, name, len(data)) == ("—", "example.org/a", 76)
    assert data[:4] == sha256(b"example.org/a\n\x04" + A.key.public).digest()[:4]
    assert int.from_bytes(data[4:12]) == 1700000000
    message = f"cosignature/v1\ntime 1700000000\n{CHECKPOINT.text}".encode()
    Ed25519PublicKey.from_public_bytes(A.key.public).verify(data[12:], message)


def test_no_witness_outside_a_quorum_moves_its_dates():
    dates = open_witnessed(note((A, 1), (B, 500), (C, 9000)), read_policy(TWO_OF_THREE)).dates
    assert dates == (at(500), at(500))


def test_a_checkpoint_is_never_both_before_and_after_a_time():
    dates = open_witnessed(note((A, 500), (B, 500)), read_policy(TWO_OF_THREE)).dates
    sides = [(dates.is_before(at(time)), dates.is_after(at(time))) for time in (500, 500.5, 501)]
    assert sides == [(False, True), (False, False), (True, False)]


@pytest.mark.parametrize(
    ("cosigned", "cause"),
    [
        (note((A, 5)), "lacks the quorum 'two': it is not cosigned by 'b', 'c'"),
        (note((A, 5), (A, 6), (M, 5)), "lacks the quorum"),
        (note((A, 5)) + B.cosign(CHECKPOINT._replace(size=8).text, 5), "'example.org/b' does not match"),
        (note((A, 5), (B, 2**63)), "no possible time"),
        (note((A, 5), (B, 5), of=CHECKPOINT._replace(epoch=2)), "origin attestream/aa/default/2"),
    ],
)
def test_a_checkpoint_that_falls_short_has_its_cause_named(cosigned, cause):
    with pytest.raises(Invalid, match=cause):
        open_witnessed(cosigned, read_policy(TWO_OF_THREE))


def test_a_pinned_origin_admits_no_other_namespace_or_epoch():
    policy = read_policy(f"log {LOG.key}\norigin attestream/aa/default/2\nquorum none")
    assert open_witnessed(note(of=CHECKPOINT._replace(epoch=2)), policy).dates is None
    for other in (CHECKPOINT, CHECKPOINT._replace(namespace="other", epoch=2)):
        with pytest.raises(Invalid, match="pins only attestream/aa/default/2"):
            open_witnessed(note(of=other), policy)


def test_a_policy_with_a_monitor_takes_no_claim_without_it_whatever_its_quorum():
    policy = read_policy(f"{WITNESSES}monitor m {M.key}\nquorum a")
    assert not open_witnessed(note((A, 5)), policy).is_checked
    assert open_witnessed(note((A, 5), (M, 5)), policy, for_claims=True).is_checked
    with pytest.raises(Invalid, match="no monitor has cosigned it"):
        open_witnessed(note((A, 5)), policy, for_claims=True)


def test_groups_nest():
    policy = read_policy(f"{WITNESSES}  # ours\ngroup x any a b\n\ngroup y all x c\nquorum y")
    met = [policy.is_quorum({each.key for each in some}) for some in ((A, B), (C,), (B, C))]
    assert met == [False, False, True]
    assert read_policy(str(policy)) == policy


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("", "0 `quorum` lines"),
        ("quorum a\nquorum b", "2 `quorum` lines"),
        ("quorum d", "line 5: no earlier line defines 'd'"),
        ("group g 2 a a", "member twice"),
        ("group g 0 a", "from 1 to 1"),
        ("group g 3 a b", "from 1 to 2"),
        ("group a any b", "name 'a' is taken"),
        (f"witness d {Cosigner('another', b'a' * 32).key}", "same key"),
        (f"witness d {LOG.key}", "a log's key"),
        (f"witness d {M.key} ftp://example.org", "URL"),
        (f"witness d {M.key} http://example.org:99999", "URL"),
        ("witness d", "witness NAME KEY"),
        ("origin example.org/log", "not an origin"),
        ("origin attestream/aa/x/1\norigin attestream/aa/x/2", "pinned already"),
        ("PRIVATE+KEY", "line 5: it begins with none of log"),
    ],
)
def test_a_faulty_policy_is_refused(lines, cause):
    with pytest.raises(Invalid, match=cause):
        read_policy(WITNESSES + lines)


def test_a_witness_key_given_as_a_logs_is_called_what_it_is():
    with pytest.raises(Invalid, match="a witness's key"):
        read_keys(str(A.key))


WORDS = st.sampled_from([*TWO_OF_THREE.split(), "monitor", "origin", "any", "none", "#", "²"])


@given(st.lists(st.lists(WORDS, max_size=5).map(" ".join), max_size=3))
def test_any_policy_is_refused_or_survives_being_written_out(lines):
    with suppress(Invalid):
        policy = read_policy("\n".join([TWO_OF_THREE, *lines]))
        assert read_policy(str(policy)) == policy


@given(st.integers(0, 2**53), st.lists(st.binary(min_size=32, max_size=32), max_size=63))
def test_a_request_to_a_witness_reads_back(old_size, proof):
    request = AddCheckpoint(old_size, proof, note())
    assert read_add_checkpoint(str(request).encode()) == request
