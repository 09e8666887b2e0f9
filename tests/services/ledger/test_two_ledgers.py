import asyncio
from collections import Counter

import pytest

from attestream_services.runtime.jetstream.log import Conflict, Log
from attestream_services.runtime.jetstream.streams import BLOBS, CONTENT
from tests.support import async_wait_until
from tests.support.api import verified
from tests.support.history import configured, started, step, stopped
from tests.support.services import codes

RUNS = "abc"


@pytest.fixture
async def conflicts(ledger, monkeypatch, caplog):
    """Starts a second ledger, and counts the commits that lose a race."""
    lost, append = [], Log.append

    async def counted(self, subject, *args):
        try:
            return await append(self, subject, *args)
        except Conflict:
            lost.append(subject)
            raise

    monkeypatch.setattr(Log, "append", counted)
    with caplog.at_level("INFO"):
        ledger.launch("ledger")
        await async_wait_until(lambda: "ledger is serving" in caplog.text)
    return lost


async def test_two_ledgers_on_the_same_chains_never_fork_one(ledger, conflicts):
    await ledger.record(*map(started, RUNS))

    async def write(writer):
        receipts = []
        for number in range(15):
            receipts += await ledger.record(*(step(run, f"{writer}:{number}") for run in RUNS))
        return receipts

    written = await asyncio.gather(*map(write, range(8)))
    entries = verified(await ledger.lines())
    assert conflicts
    assert len(entries) == len(RUNS) * (1 + 8 * 15)
    for writer, receipts in enumerate(written):
        names = [entries[each.hash]["data"]["name"] for each in receipts]
        assert names == [f"{writer}:{number}" for number in range(15) for _ in RUNS]


async def test_twins_that_race_are_stored_once_with_one_attachment(ledger, conflicts):
    for number in range(10):
        twin = started(f"r{number}", input="the secret") | {"id": "1", "private": ["input"]}
        receipts = [each for (each,) in await asyncio.gather(*(ledger.record(twin) for _ in range(8)))]
        assert len({each.hash for each in receipts}) == 1
        assert sum(not each.duplicate for each in receipts) == 1
    assert conflicts
    assert await ledger.stored(BLOBS) == 10 * 2  # a chunk and its description


async def test_a_twin_that_loses_its_race_leaves_no_content_that_an_erasure_would_miss(ledger, conflicts):
    await ledger.record(configured(erase_after_days=30))
    for number in range(5):
        twin = started(f"r{number}", input="the secret") | {"id": "1"}
        await asyncio.gather(*(ledger.record(twin) for _ in range(8)))
    assert conflicts
    assert await ledger.stored(CONTENT) == 5
    assert sum(b"the secret" in line for line in await ledger.lines(content=True)) == 5


@pytest.mark.usefixtures("conflicts")
async def test_of_racing_stops_one_wins_and_no_stale_cache_refuses_an_event(ledger):
    for number in range(20):
        run = f"r{number}"
        await ledger.record(started(run))
        await ledger.record(step(run))
        stops = await asyncio.gather(*(ledger.append(stopped(run, summary=str(each))) for each in range(6)))
        assert Counter(codes(each for (each,) in stops)) == {None: 1, "run_already_stopped": 5}
        await ledger.record(started(f"{run}+", parent={"run": run}))
