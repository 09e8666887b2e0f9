"""The ledger refuses an erasure of what is held, whoever sends it and whichever ledger takes it."""

import asyncio

import pytest

from attestream_services.ledger.hold_guard import HoldGuard
from attestream_services.runtime.jetstream import turns
from attestream_services.runtime.jetstream.streams import UPLOADS
from tests.support import async_wait_until, spans
from tests.support.erasure import digests_in, erased, private
from tests.support.history import event, spawned_by, started, step, stopped
from tests.support.holds import placed, released
from tests.support.services import codes


def erasure(subject, **envelope):
    return event("content.erased", subject, {"reason": "Request 114"}, **envelope)


@pytest.fixture
async def ledger(ledger):
    await ledger.start("lineage", "attachments")
    return ledger


async def test_no_kind_of_erasure_reaches_a_held_run_until_the_release(ledger):
    await ledger.record(
        private(started("root", task="t", labels={"customer": "c-9"}), "task"),
        stopped("root"),
        started("next", parent={"run": "root"}, labels={"customer": "c-10"}),
        started("child", parent=spawned_by("root")),
        started("free"),
        *spans.events(spans.agent(1)),
        placed("by-label", labels=["customer=c-9"]),
        placed("by-id", run=spans.run_id(1)),
    )
    attachment = erased(*digests_in(await ledger.lines("run/root")))
    held = [attachment, erasure("run/root"), erasure("run/child"), erasure(f"otel/{spans.TRACE}")]
    results = await ledger.append(*held, erasure("hold/by-id"), erasure("run/free"))
    assert codes(results) == ["held"] * 5 + [None]
    assert "'run/child' is under the hold 'by-label'" in results[2].error.message
    await ledger.record(placed("heir", run="next"), released("by-label"), released("by-id"))
    assert codes(await ledger.append(*held)) == ["held", "held", None, None]
    await ledger.record(released("heir"), *held[:2])
    assert await ledger.stored(UPLOADS) == 0


async def test_one_request_takes_effect_in_order(ledger):
    before = erasure("run/a", id="1")
    results = await ledger.append(
        started("a"),
        before,
        placed(labels=["k"]),
        started("b", parent=spawned_by("a"), labels={"k": "v"}),
        erasure("run/b"),
        step("b"),
        placed("late", run="a"),
        before,
        erasure("run/a"),
    )
    assert codes(results) == [None, None, None, None, "held", None, None, None, "held"]
    assert results[-2].duplicate


async def test_nothing_is_erased_while_it_cannot_be_known_what_is_held(ledger):
    await ledger.record(started("a"), started("b"))
    await ledger.stop("lineage")
    await ledger.record(erasure("run/a"), placed(run="other"))
    assert codes(await ledger.append(erasure("run/b"), step("a"))) == ["unavailable", None]


async def test_no_erasure_follows_its_hold_in_the_log_although_two_ledgers_race(ledger, monkeypatch, caplog):
    with caplog.at_level("INFO"):
        ledger.launch("ledger")
        await async_wait_until(lambda: "ledger is serving" in caplog.text)
    passed, check = asyncio.Queue(), HoldGuard.check

    async def slow_check(self, sent):
        await check(self, sent)
        if sent.type == "content.erased":
            passed.put_nowait(None)
            # Until the hold has been stored, or has its ticket and waits.
            await async_wait_until(lambda: has_arrived(sent.chain.id))

    async def has_arrived(run):
        return await ledger.stored(UPLOADS) > 1 or await ledger.lines(f"hold/{run}")

    monkeypatch.setattr(HoldGuard, "check", slow_check)
    for run in "abcdef":
        await ledger.record(started(run))
        erasing = asyncio.create_task(ledger.record(erasure(f"run/{run}")))
        await passed.get()
        (hold,) = await ledger.record(placed(run, run=run))
        assert int((await erasing)[0].position) < int(hold.position)
        while not passed.empty():
            passed.get_nowait()


async def test_the_turn_of_a_dead_ledger_is_waited_out_and_a_late_write_is_not_sent(ledger, monkeypatch):
    monkeypatch.setattr(turns, "ABANDONED_S", 0.1)
    await ledger.record(started("a"))
    for number in range(3):
        await ledger.nats.jetstream().publish(f"attest.upload.default.turn.erase.{number}")
    await ledger.record(placed(run="other"))
    assert await ledger.stored(UPLOADS) == 0
    monkeypatch.setattr(turns, "TURN_S", 0)
    assert codes(await ledger.append(erasure("run/a"))) == ["overloaded"]
    assert len(await ledger.lines("run/a")) == 1
