import asyncio
import json
import os

import pytest

from attestream_services.runtime.jetstream.streams import BLOBS, LOG, UPLOADS, hazards
from attestream_services.runtime.startup import CannotStart
from tests.support import async_wait_until
from tests.support.history import started, step
from tests.support.services import codes

CHAIN = "attest.log.default.run.r"


@pytest.mark.parametrize("subject", ["attest.append.default", "attest.query.default.lines"])
async def test_a_request_whose_reply_subject_is_no_inbox_is_dropped(ledger, caplog, subject):
    await ledger.nats.publish(subject, json.dumps(started("r")).encode(), reply=CHAIN)
    await async_wait_until(lambda: "reply subject is not an inbox" in caplog.text)
    await ledger.record(started("other"))
    assert await ledger.stored(LOG) == 1


@pytest.mark.parametrize(
    ("stream", "setting", "value"),
    [
        (LOG, "max_msgs", 1000),
        (LOG, "max_msgs_per_subject", 1000),
        (LOG, "max_age", 3600),
        (LOG, "discard", "old"),
        (LOG, "storage", "memory"),
        (LOG, "retention", "interest"),
        (LOG, "deny_purge", False),
        (LOG, "subjects", ["attest.log.default.>"]),
        (BLOBS, "max_age", 3600),
        (UPLOADS, "storage", "file"),
        (LOG, "persist_mode", "async"),
        (LOG, "allow_msg_ttl", True),
        (BLOBS, "persist_mode", "async"),
    ],
)
async def test_an_unsafe_stream_is_refused(ledger, stream, setting, value):
    await ledger.stop("ledger")
    jetstream = ledger.nats.jetstream()
    config = (await jetstream.stream_info(stream)).config
    await jetstream.delete_stream(stream)
    await jetstream.add_stream(config, allow_atomic=False, **{setting: value})
    await asyncio.wait([ledger.launch("ledger")], timeout=30)
    with pytest.raises(CannotStart, match=f"stream {stream} is not safe to use: {setting} is"):
        await ledger.stop("ledger")


async def test_the_log_takes_more_than_a_thousand_readers(ledger):
    jetstream = ledger.nats.jetstream(timeout=30)
    for _ in range(1001):
        await jetstream.add_consumer(LOG, mem_storage=True, inactive_threshold=600)
    assert (await jetstream.stream_info(LOG)).state.consumer_count >= 1001


async def test_replicas_are_refused_on_servers_that_can_fork_a_chain(ledger):
    info = await ledger.nats.request(f"$JS.API.STREAM.INFO.{LOG}", timeout=30)
    config = json.loads(info.data)["config"] | {"num_replicas": 3}
    assert "can fork a chain" in hazards(config, (2, 10, 22))[0]
    assert hazards(config, (2, 10, 23)) == []


async def test_a_full_log_refuses_events_and_drops_none(ledger):
    jetstream = ledger.nats.jetstream()
    await jetstream.update_stream((await jetstream.stream_info(LOG)).config, max_bytes=5000)
    await ledger.record(started("r"))
    kept = await ledger.lines()
    assert codes(await ledger.append(step("r", output=os.urandom(4500).hex()))) == ["storage_full"]
    assert await ledger.lines() == kept


async def test_garbage_on_a_chain_is_reported_and_hides_no_duplicate(ledger, caplog):
    await ledger.nats.jetstream().publish(CHAIN, b"\xffgarbage")
    start = started("r") | {"id": "1"}
    (first,) = await ledger.record(start)
    assert "passed over a line at position 1" in caplog.text
    await ledger.restart("ledger")
    again, work = await ledger.record(start, step("r"))
    assert (again.hash, again.duplicate, work.seq) == (first.hash, True, 2)


@pytest.mark.parametrize("restart", [False, True])
async def test_a_chain_that_starts_again_takes_no_more_events(ledger, restart):
    await ledger.record(started("r"))
    await ledger.record(step("r"))
    await ledger.nats.jetstream().publish(CHAIN, (await ledger.lines())[0] + b"\n")
    if restart:
        await ledger.restart("ledger")
    assert codes(await ledger.append(step("r"), started("other"))) == ["chain_damaged", None]


async def test_a_chain_that_the_broker_has_lost_is_not_begun_again(ledger):
    await ledger.record(started("r"))
    jetstream = ledger.nats.jetstream()
    config = (await jetstream.stream_info(LOG)).config
    await jetstream.delete_stream(LOG)
    await jetstream.add_stream(config)
    assert codes(await ledger.append(step("r"))) == ["chain_damaged"]
