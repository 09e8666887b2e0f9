"""The broker goes back to an older copy of its files, and so loses the end of a signed chain."""

import asyncio
import json
import shutil
from contextlib import suppress

import pytest

from attestream import Ledger
from attestream_contracts.errors import Code, Refused
from attestream_services.ledger import append_gate
from attestream_services.notary.claim import Claim
from attestream_services.notary.notary import Notary
from attestream_services.projector.supervisor import Leases
from tests.support import async_wait_until
from tests.support.history import configured, started, step
from tests.support.services import codes


@pytest.fixture
def broker(process_broker):
    return process_broker


@pytest.fixture
async def lose_the_end(scene, broker, tmp_path):
    """Gives what loses the second entry of the run `t`, and a change of settings."""
    await scene.services.record(started("t"))
    shutil.copytree(tmp_path / "store", tmp_path / "older")
    await scene.services.record(step("t"), configured(erase_after_days=9))
    await scene.checkpoint()

    async def lose():
        broker.kill()
        shutil.rmtree(tmp_path / "store")
        (tmp_path / "older").rename(tmp_path / "store")
        await asyncio.to_thread(broker.start)

    return lose


async def answers(services):
    with suppress(Refused):
        return await services.client.admin("ledger")


async def until_held(services):
    async def says_why():
        await services.wait_ready("ledger")
        (result,) = await services.append(step("t"))
        assert (result.error.code, result.error.retryable) == ("unavailable", True)
        return "attestream epoch --namespace default" in result.error.message

    await async_wait_until(says_why)


async def test_only_that_namespace_is_held_and_the_sdk_sends_its_events_after_the_epoch(scene, lose_the_end):
    services = scene.services
    await lose_the_end()
    await until_held(services)
    await services.record(started("r"), namespace="other")
    ledger = Ledger()
    try:
        with ledger.run("Write it.", id="kept") as run:
            run.step("search")
        await asyncio.to_thread(ledger.flush, 0.5)
        assert len(await services.lines()) == 7

        assert (await scene.cli("epoch", "--reason", "An older disk was put in.")).code == 0
        assert [receipt.seq for receipt in await services.record(step("t"))] == [2]
        await asyncio.to_thread(ledger.flush, 30)
    finally:
        await asyncio.to_thread(ledger.close)
    types = [json.loads(line)["type"] for line in await services.lines("run/kept")]
    assert (types[0], types[-1], "run.step" in types) == ("run.started", "run.stopped", True)


@pytest.mark.parametrize("lost", ["the end", "everything"])
async def test_a_ledger_that_starts_first_waits_for_the_notary(
    scene, lose_the_end, monkeypatch, broker, tmp_path, lost
):
    services, asked, ask = scene.services, asyncio.Event(), append_gate.AppendGate.check

    async def check_and_tell(*args):
        asked.set()
        await ask(*args)

    monkeypatch.setattr(append_gate, "NOTARY_WAIT_S", 30)
    monkeypatch.setattr(append_gate.AppendGate, "check", check_and_tell)
    await services.stop()
    if lost == "everything":
        shutil.rmtree(tmp_path / "older/jetstream")
    await lose_the_end()
    services.launch("ledger")
    await async_wait_until(lambda: answers(services))
    early = asyncio.create_task(services.append(started("s") if lost == "everything" else step("t")))
    await asked.wait()
    services.launch("notary")
    assert codes(await early) == ["unavailable"]


async def test_the_ledger_is_not_ready_while_the_notary_is_still_checking(scene, monkeypatch):
    services, unproven = scene.services, ["default"]

    async def still_reading(_):
        return unproven

    monkeypatch.setattr(Notary, "unproven", still_reading)
    await services.stop("ledger")
    services.launch("ledger")
    await async_wait_until(lambda: answers(services))
    (result,) = await services.append(started("t"))
    assert ("still checking" in result.error.message, (await answers(services)).ready) == (True, False)
    unproven.clear()
    await services.wait_ready("ledger")
    await services.record(started("t"))


async def test_the_ledger_gets_ready_though_the_broker_does_not_take_the_notarys_record(
    scene, lose_the_end, monkeypatch
):
    async def is_full(*_):
        raise Refused(Code.STORAGE_FULL, "the broker's disk is full")

    monkeypatch.setattr(Claim, "tell", is_full)
    await lose_the_end()
    await until_held(scene.services)


async def test_with_the_notary_away_appends_go_on_except_where_it_had_stopped(
    scene, lose_the_end, monkeypatch
):
    await lose_the_end()
    await until_held(scene.services)
    monkeypatch.setattr(append_gate, "NOTARY_WAIT_S", 0.1)
    await scene.services.stop()
    await scene.services.start("ledger")
    await until_held(scene.services)
    await scene.services.record(started("r"), namespace="other")


async def test_a_log_that_is_put_back_takes_events_again(scene):
    await scene.replace_log(*scene.lines[:5])
    await async_wait_until(lambda: is_held(scene.services))
    await scene.jetstream.publish("attest.log.default.run.s", scene.lines[5] + b"\n")
    await scene.services.wait_ready("notary")
    await scene.services.record(started("t"))


async def is_held(services):
    return (await services.client.admin("ledger")).held == ["default"]


async def test_appends_to_a_sound_log_ask_the_notary_nothing(scene):
    asked = await scene.services.nats.subscribe("attest.admin.notary.>")
    await scene.services.nats.flush()
    for _ in range(20):
        await scene.services.record(step("r"))
    await scene.services.nats.flush()
    assert asked.pending_msgs == 0


async def test_a_run_that_cannot_be_heard_is_not_marked_lost(scene, monkeypatch):
    services, expiries, expired = scene.services, [], Leases.expired
    await services.record(started("t", lease_s=1), started("u"))
    lines = await services.lines()
    await scene.checkpoint()
    await scene.replace_log(*lines[:-1])
    await async_wait_until(lambda: is_held(services))

    def counted(leases, *args):
        expiries.append((leases, found := expired(leases, *args)))
        return found

    monkeypatch.setattr(Leases, "expired", counted)
    await services.start("supervisor")
    await async_wait_until(lambda: any(found for _, found in expiries))
    run_out = expiries[-1][0]
    await scene.cli("epoch", "--reason", "A disk failed.")
    await async_wait_until(lambda: expiries[-1][0] is not run_out)
    assert len(await services.lines("run/t")) == 1
