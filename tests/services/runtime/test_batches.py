import asyncio
from contextlib import closing

import pytest

from attestream.transport.link import Unreachable
from attestream_services.runtime.jetstream import api
from attestream_services.runtime.jetstream.batches import MAX_BATCHED_BYTES, MIN_BATCH_COMMITS, Appender
from attestream_services.runtime.jetstream.log import Conflict, Log
from attestream_services.runtime.jetstream.streams import LOG, ensure_streams
from tests.support.broker import ProcessBroker
from tests.support.services import Services

CHAINS = [f"attest.log.default.x.c{number}" for number in range(40)]


@pytest.fixture
async def link(services):
    link = await services.client.link()
    await ensure_streams(link)
    return link


@pytest.fixture
async def old_link(old_nats_server, tmp_path):
    if old_nats_server is None:
        pytest.skip("nats-server 2.10 cannot be had here")
    with closing(ProcessBroker(old_nats_server, tmp_path)) as broker:
        broker.start()
        async with Services(broker.url, tmp_path / "home") as services:
            link = await services.client.link()
            await ensure_streams(link)
            yield link


def append_to_all(appender, guards=(), payload=b""):
    appends = (appender.append(name, name.encode() + payload, dict(guards).get(name, 0)) for name in CHAINS)
    return asyncio.gather(*appends, return_exceptions=True)


async def subjects_at(link, positions):
    return [(await Log(link).at(position)).subject for position in positions]


async def count_batched(link):
    stream = link.connection.jetstream()
    stored = [await stream.get_msg(LOG, position + 1) for position in range(await Log(link).end())]
    return sum("Nats-Batch-Id" in (message.headers or ()) for message in stored)


async def test_commits_that_wait_together_share_a_batch_and_each_gets_its_own_position(link):
    appender = Appender(link)
    first = await append_to_all(appender)
    assert await count_batched(link) == len(CHAINS) - (MIN_BATCH_COMMITS - 1)
    second = await append_to_all(appender, dict(zip(CHAINS, first, strict=True)))
    assert await subjects_at(link, first + second) == CHAINS + CHAINS


@pytest.mark.parametrize("stale", [MIN_BATCH_COMMITS - 1, 20, len(CHAINS) - 1])
async def test_a_stale_guard_in_a_batch_fails_only_its_own_commit(link, stale):
    await Log(link).append(CHAINS[stale], b"another ledger's", 0)
    outcomes = await append_to_all(Appender(link))
    assert isinstance(outcomes.pop(stale), Conflict)
    assert await subjects_at(link, outcomes) == CHAINS[:stale] + CHAINS[stale + 1 :]
    assert await Log(link).end() == len(CHAINS)


async def test_large_commits_go_alone(link):
    positions = await append_to_all(Appender(link), payload=b"x" * MAX_BATCHED_BYTES)
    assert await subjects_at(link, positions) == CHAINS
    assert await count_batched(link) == 0


async def test_a_broker_without_batches_is_sent_none(old_link):
    assert await subjects_at(old_link, await append_to_all(Appender(old_link))) == CHAINS
    assert await count_batched(old_link) == 0


async def test_no_commit_is_acknowledged_by_a_broker_that_ignores_the_batch(old_link, monkeypatch):
    monkeypatch.setattr(api, "takes_batches", lambda *_: asyncio.sleep(0, True))
    await Log(old_link).append(CHAINS[MIN_BATCH_COMMITS - 1], b"another ledger's", 0)
    outcomes = await append_to_all(Appender(old_link))
    assert {type(outcome) for outcome in outcomes[MIN_BATCH_COMMITS - 1 :]} == {Unreachable}
