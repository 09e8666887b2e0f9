"""The notary and its witnesses: Debian's litewitness, which is not ours, and a monitor."""

import asyncio
import gzip
import os
import socket
from datetime import UTC, datetime

import pytest

from attestream_contracts.api.access import NOTARY
from attestream_contracts.api.queries import AddCosignature, GetCosigned, GetKeys, GetOffer, GetWitnesses
from attestream_contracts.claims.rules import RULE
from attestream_contracts.errors import Refused
from attestream_contracts.jsontext import encode
from attestream_contracts.proof.checkpoint import split_note, stated_in
from attestream_contracts.proof.cosignature import Cosigner
from attestream_contracts.proof.policy import open_witnessed, read_policy
from attestream_contracts.proof.witnessing import NewPolicy
from attestream_contracts.times import format_time
from attestream_services.monitor.follower import Alarm
from attestream_services.notary import witnessing
from attestream_services.ops.session import Session
from attestream_services.ops.up.download import Unavailable
from tests.support.history import event, started
from tests.support.waiting import async_wait_until
from tests.support.witnesses import Litewitness, litewitness_programs, monitoring

AWAY = Cosigner("away", bytes(32))


@pytest.fixture(autouse=True)
def _quick_rounds(monkeypatch):
    monkeypatch.setattr(witnessing, "ASKED_ROUND_S", 0.05)


@pytest.fixture
def litewitness(tmp_path):
    try:
        litewitness_programs()
    except (Unavailable, OSError) as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"cannot fetch Debian's litewitness: {error}")
    with Litewitness(tmp_path) as running:
        yield running


async def ask(scene, query, namespace="default"):
    return await scene.services.client.ask(namespace, query)


async def set_policy(scene, *lines):
    (path := scene.home / "given.policy").write_text("\n".join(lines))
    return await scene.cli("witness", "set", path)


async def grown(scene, run, namespace="default"):
    """Records a run, and asks for a cosigned checkpoint that covers it."""
    await scene.services.record(started(run), namespace=namespace)
    size = stated_in(await scene.checkpoint(namespace)).size
    return await ask(scene, GetCosigned(size=size, wait=20), namespace)


async def opened(scene, cosigned, **options):
    policy = read_policy((await ask(scene, GetWitnesses())).policy)
    return open_witnessed(cosigned.checkpoint, policy, **options)


async def test_litewitness_cosigns_once_it_has_what_the_notary_names(scene, litewitness):
    origin, (key,) = stated_in(scene.signed).origin, (await ask(scene, GetKeys())).keys
    told = await set_policy(scene, litewitness.line, "quorum witness.test/w1")
    assert (told.code, f"register {origin} with the key {key}" in told.out) == (1, True), told

    litewitness.register(origin, key)
    assert (await opened(scene, await grown(scene, "a"))).checkpoint.size == 7
    await scene.services.restart("notary")  # which forgets the size that the witness holds
    assert (await opened(scene, await grown(scene, "b"))).checkpoint.size == 8
    other = origin.replace("default", "other")
    assert f"register {other} with the key {key}" in (await grown(scene, "c", "other")).problem

    await scene.cli("keys", "--rotate")
    key = (await ask(scene, GetKeys())).keys[0]
    assert f"add {key} for the origin {origin}" in (await grown(scene, "d")).problem
    litewitness.register(origin, key)
    assert (await grown(scene, "e")).problem is None

    await scene.cli("epoch", "--reason", "A drill.")
    second = origin.removesuffix("1") + "2"
    unknown = await grown(scene, "f")
    assert (unknown.checkpoint, f"register {second} with" in unknown.problem) == (None, True)
    litewitness.register(second, key)
    assert (await opened(scene, await grown(scene, "g"))).checkpoint.origin == second


async def test_a_witness_that_hangs_delays_neither_appends_nor_signing_nor_the_others(scene, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        deaf.setblocking(False)
        policy = f"witness away {AWAY.key} http://127.0.0.1:{deaf.getsockname()[1]}\nquorum none"
        await Session(scene.services.client, "default").tell_notary("witnesses", NewPolicy(policy), NewPolicy)
        held, _ = await asyncio.get_running_loop().sock_accept(deaf)
        with held:
            async with monitoring(scene.services.client, tmp_path / "monitor"):
                await scene.services.record(started("a"))
                assert stated_in(await scene.checkpoint()).size == 7
                assert (await scene.status()).ready
                cosigned = await ask(scene, GetCosigned())
    assert cosigned.problem == "'away' has not cosigned"
    assert (await opened(scene, cosigned)).is_checked


async def test_a_period_is_bounded_by_kept_checkpoints_of_an_idle_log(scene, tmp_path, monkeypatch):
    monkeypatch.setattr(witnessing, "IDLE_ROUND_S", 0.2)
    assert "nobody witnesses" in (await ask(scene, GetCosigned(wait=20))).problem
    async with monitoring(scene.services.client, tmp_path / "monitor"):
        first = (await opened(scene, await ask(scene, GetCosigned()))).dates.existed

        async def renewed():
            newest = (await opened(scene, await ask(scene, GetCosigned()))).dates.newest
            return newest > first and newest

        border = await async_wait_until(renewed)
        await grown(scene, "later")
    await scene.services.restart("notary")
    before = await opened(scene, await ask(scene, GetCosigned(before=format_time(border))))
    after = await opened(scene, await ask(scene, GetCosigned(since=format_time(border))))
    assert (before.dates.is_before(border), after.dates.is_after(border)) == (True, True)
    assert (before.checkpoint.size, after.checkpoint.size) == (6, 6)
    assert (await ask(scene, GetCosigned(before=format_time(first)))).checkpoint is None
    assert (await ask(scene, GetCosigned(since="2999-01-01", wait=20))).checkpoint is None
    strangers = f"witness away {AWAY.key}\nquorum away"
    assert (await ask(scene, GetCosigned(before="2999-01-01", policy=strangers))).checkpoint is None


async def test_a_monitor_exits_with_proof_of_a_false_claim_and_cosigns_nothing_beyond_it(scene, tmp_path):
    origin, size, root = split_note(scene.signed)[0].split()
    as_of = {"origin": origin, "size": int(size), "root": root}
    lie = {"rule": RULE, "query": {"kind": "run", "run": "r"}, "as_of": as_of, "answer": "0" * 64}
    async with monitoring(scene.services.client, tmp_path / "monitor") as monitor:
        await scene.services.client.append("default", encode(event("notary.claimed", "claim/x", lie)), NOTARY)
        await scene.checkpoint()
        refused = await ask(scene, GetCosigned(size=7, wait=0.5))
        with pytest.raises(Alarm, match="the claim about run 'r' is false") as alarm:
            await monitor
    assert refused.checkpoint is None
    (packed := tmp_path / "proof.gz").write_bytes(gzip.compress(alarm.value.proof.read_bytes()))
    checked = await scene.cli("monitor", "check", packed, "--key", (await ask(scene, GetKeys())).keys[0])
    assert (checked.code, "the claim about run 'r' is false" in checked.out) == (0, True)
    again = await scene.cli("monitor", "--once", "--folder", tmp_path / "monitor")
    assert (again.code, again.out.splitlines()[0]) == (1, "ALARM: the monitor has found misconduct before.")


async def test_only_a_true_cosignature_of_an_open_offer_enrols_a_monitor(scene):
    offer, now = await ask(scene, GetOffer()), int(datetime.now(UTC).timestamp())
    text = split_note(offer.checkpoint)[0]
    attempts = {
        "no longer open": (offer.id + 1, AWAY.key, AWAY.cosign(text, now)),
        "does not match": (offer.id, AWAY.key, AWAY.cosign(text.replace("\n6\n", "\n7\n"), now)),
        "another key": (offer.id, Cosigner("b", b"b" * 32).key, AWAY.cosign(text, now)),
        "not a verifier key": (offer.id, "key", AWAY.cosign(text, now)),
    }
    for cause, (offer_id, key, line) in attempts.items():
        with pytest.raises(Refused, match=cause):
            await ask(scene, AddCosignature(offer=offer_id, key=str(key), cosignature=line))
    assert (await ask(scene, GetWitnesses())).witnesses == []
    told = await set_policy(scene, f"witness away {AWAY.key}", "quorum away")
    assert (told.code, "needs a URL for the witness 'away'" in told.err) == (1, True)
