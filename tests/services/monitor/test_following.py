"""The monitor against an operator who holds the signing key."""

import json
from hashlib import sha256

import httpx
import pytest

from attestream_contracts.log.entry import split_lines
from attestream_contracts.proof.checkpoint import Invalid, Signer
from attestream_contracts.proof.cosignature import AddCheckpoint
from attestream_contracts.proof.policy import open_witnessed, read_policy
from attestream_projections.notary import NotaryProjection
from attestream_services.monitor.follower import Alarm, Outdated, Unsigned
from attestream_services.monitor.monitor import open_monitor
from attestream_services.monitor.proof_file import check_proof
from attestream_services.monitor.witness import witness_app
from attestream_services.runtime.startup import CannotStart
from tests.support.forging import leaf, rewritten
from tests.support.history import started, step

STRANGER = Signer("attestream/aa", b"s" * 32)


async def alarm_of(auditor, size=None):
    with pytest.raises(Alarm) as caught:
        await auditor.cosign(size)
    return caught.value


def proven_by(content, operator):
    return check_proof(([line] for line in split_lines(content)), [operator.signer.key])


def another_history(operator):
    operator.lines = rewritten(operator.lines, b'"work"', b'"play"')


async def test_it_cosigns_true_claims_and_keeps_its_place_over_restarts(operator, auditor, monkeypatch):
    operator.claim()
    operator.add(step("c"), step("c"), step("c"))
    operator.claim()
    await auditor.cosign(7)
    operator.reads.clear()
    monkeypatch.setattr(NotaryProjection, "layout", NotaryProjection.layout + 1)  # as after an upgrade
    auditor.restart()
    policy = read_policy(f"log {operator.signer.key}\nmonitor m {auditor.cosigner.key}\nquorum m")
    assert open_witnessed(await auditor.cosign(), policy, for_claims=True).checkpoint.size == 9
    assert (operator.reads, auditor.follower.mirror.place.claims) == ([6], 2)
    with pytest.raises(Outdated):
        await auditor.cosign(8)
    operator.add(step("c"))
    auditor.restart()
    await auditor.cosign()
    assert operator.reads == [6, 9]


async def test_a_producers_repeated_key_is_no_fault_of_the_ledger(operator, auditor):
    operator.add(b'{"type":"run.started","subject":"run/x","data":{"labels":{"a":"1","a":"2"},"b":1,"b":2}}')
    assert auditor.cosigner.key.name in await auditor.cosign()


async def test_a_line_that_was_never_signed_may_be_lost(operator, auditor):
    operator.add(started("unsigned"))
    await auditor.cosign(4)
    operator.lines[4] = operator.lines[4].replace(b"unsigned", b"another")
    assert auditor.cosigner.key.name in await auditor.cosign()


def edited(old, new, number=-1):
    def edit(operator):
        assert old in operator.lines[number]
        operator.lines[number] = operator.lines[number].replace(old, new, 1)

    return edit


def wrong_pin(operator):
    operator.add(started("next", parent={"run": "r"}))
    edited(leaf(operator.lines[3]).hex().encode(), b"a" * 64)(operator)


def claim_with_two_runs(operator):
    operator.claim()
    edited(b'"run":"r"', b'"run":"c","run":"r"')(operator)


@pytest.mark.parametrize(
    ("misdeed", "cause"),
    [
        (lambda operator: operator.claim(seen=3), "line 5, the claim about the tree of run 'r' is false"),
        (lambda operator: operator.claim(as_of={"size": 3}), "rests on another history"),
        (lambda operator: operator.lines.pop(1), "entry 3 stands where entry 2 should"),
        (lambda operator: operator.lines.append(b"\xff"), "line 5 breaks the log: the line is not an entry"),
        (lambda operator: operator.lines.append(b""), "line 5 breaks the log: the line is not an entry"),
        (edited(b'"subject":', b'"subject":"run/x","subject":'), "the key 'subject' twice"),
        (edited(b'"reason":', b'"re\\u0061son":"error","reason":'), "the key 'reason' twice"),
        (claim_with_two_runs, "the key 'run' twice"),
        (wrong_pin, "pins entry 3 of 'run/r', which has been changed"),
    ],
)
async def test_a_log_that_breaks_a_rule_is_proven_so_offline(operator, auditor, misdeed, cause):
    await auditor.cosign(1)
    misdeed(operator)
    alarm = await alarm_of(auditor)
    assert cause in alarm.cause
    assert cause in proven_by(alarm.proof.read_bytes(), operator)
    assert auditor.follower.cosigned_size("attestream/aa/default/1") == 1


async def test_an_alarm_outlasts_a_restart_and_a_mended_log(operator, auditor):
    honest = list(operator.lines)
    operator.claim(seen=3)
    proof = (await alarm_of(auditor)).proof
    operator.lines = honest
    auditor.restart()
    assert (await alarm_of(auditor)).proof == proof


@pytest.mark.parametrize("misdeed", [lambda it: it.claim(rule=99), edited(b'"format":', b'"format":9')])
async def test_what_it_cannot_read_is_neither_cosigned_nor_called_misconduct(operator, auditor, misdeed):
    misdeed(operator)
    alarm = await alarm_of(auditor)
    assert ("upgrade attestream" in alarm.cause, alarm.proof) == (True, None)


@pytest.mark.parametrize(("held", "size"), [(4, 4), (4, 7), (3, 7), (7, 3), (6, 4), (2, 3)])
async def test_a_second_history_is_proven_by_two_checkpoints(operator, auditor, held, size):
    operator.add(step("c"), step("c"), step("c"))
    await auditor.cosign(held)
    another_history(operator)
    content = (await alarm_of(auditor, size)).proof.read_bytes()
    assert f"two histories of the first {min(held, size)} lines" in proven_by(content, operator)
    assert content.count(b"\n") == 1


async def test_no_proof_can_be_made_against_an_honest_ledger(operator, auditor):
    honest, lines = {"checkpoint": operator.note()}, b"".join(line + b"\n" for line in operator.lines)
    smaller = {"checkpoint": operator.note(3)}
    another_history(operator)
    root = operator.checkpoint(3).text.split()[2]
    forgeries = {
        "its two sides agree": ([honest, honest], b""),
        "not of one namespace and size": ([honest, smaller], b""),
        "does not lead to the root": (
            [smaller, honest | {"steps": [{"size": 3, "root": root, "hashes": []}]}],
            b"",
        ),
        "by none that is trusted": ([honest, {"checkpoint": STRANGER.sign(operator.checkpoint().text)}], b""),
        "its lines break no rule": ([honest], lines),
        "not the 4 that the ledger signed": ([honest], lines.replace(b'"seq":2', b'"seq":3')),
        "not a monitor's proof": ([], b""),
    }
    for cause, (sides, rest) in forgeries.items():
        header = json.dumps({"format": "attestream-misconduct/1", "sides": sides}).encode()
        with pytest.raises(Invalid, match=cause):
            proven_by(header + b"\n" + rest, operator)


async def test_lines_that_are_not_the_signed_ones_are_never_kept(operator, auditor):
    note = operator.note()
    another_history(operator)
    with pytest.raises(Unsigned, match="does not serve the lines that it signed"):
        await auditor.follower.cosign(note, await auditor.follower.open(note))
    assert auditor.follower.mirror.tree.size == 0


async def test_a_new_epoch_that_loses_lines_waits_for_the_auditors_word(operator, auditor):
    await auditor.cosign()
    another_history(operator)
    operator.epoch = 2
    alarm = await alarm_of(auditor)
    assert "default/2 has lost or changed" in proven_by(alarm.proof.read_bytes(), operator)
    assert "--accept attestream/aa/default/2" in alarm.remedy
    auditor.restart(accepted=["attestream/aa/default/2"])
    await auditor.cosign()
    operator.epoch = 1
    with pytest.raises(Outdated, match="has given way"):
        await auditor.cosign()


async def test_a_false_claim_that_was_planted_for_a_later_epoch_is_found_then(operator, auditor):
    operator.claim(seen=3, as_of={"origin": "attestream/aa/default/2"})
    await auditor.cosign()
    operator.epoch = 2
    operator.add(step("c"))
    assert "is false" in proven_by((await alarm_of(auditor)).proof.read_bytes(), operator)


async def test_given_keys_it_takes_no_other(operator, auditor):
    auditor.restart(keys=[STRANGER.key])
    with pytest.raises(Invalid, match="by none that is trusted"):
        await auditor.cosign()


def test_two_monitors_never_share_a_key(operator, auditor, tmp_path):
    with pytest.raises(CannotStart, match="another monitor uses"):
        open_monitor(operator, tmp_path / "monitor", auditor.cosigner, [], None).__enter__()


async def test_it_answers_as_a_c2sp_witness(operator, auditor):
    alarms = []
    app = witness_app({"default": auditor.follower}, alarms.append)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as http:

        async def send(old_size, proof, note):
            return await http.post("/add-checkpoint", content=str(AddCheckpoint(old_size, proof, note)))

        first, checkpoint = await send(0, [], operator.note(3)), operator.checkpoint()
        assert (first.status_code, first.text.split()[1]) == (200, auditor.cosigner.key.name)
        held = await http.get(f"/{sha256(checkpoint.origin.encode()).hexdigest()}/checkpoint")
        assert held.text == operator.note(3) + first.text
        stale = await send(0, [], operator.note())
        assert (stale.status_code, stale.text) == (409, "3\n")
        assert stale.headers["content-type"] == "text/x.tlog.size"
        refused = [
            await http.post("/add-checkpoint", content=b"\xff"),
            await send(5, [], operator.note()),
            await send(3, [], STRANGER.sign(checkpoint.text)),
            await send(0, [], operator.signer.sign(checkpoint._replace(namespace="other").text)),
            await send(3, [bytes(32)] * 3, operator.note()),
        ]
        assert ([each.status_code for each in refused], alarms) == ([400, 400, 403, 404, 422], [])

        honest = operator.lines
        another_history(operator)  # which is shown to someone else
        request, operator.lines = (3, operator.proof(3), operator.note()), honest
        assert (await send(*request)).status_code == 422
    assert "two histories" in proven_by(alarms[0].proof.read_bytes(), operator)
