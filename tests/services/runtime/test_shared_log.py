"""The projectors of a host share one consumer and one parse, and none holds up another."""

import asyncio
import sqlite3
import threading
from contextlib import closing

import pytest

from attestream_contracts.api.queries import GetRun, GetTrace
from attestream_contracts.errors import Refused
from attestream_projections import projection
from attestream_projections.store import Store
from attestream_projections.tracefile.files import TraceFiles
from attestream_projections.tracefile.projection import TracesProjection
from attestream_services.runtime import shared_log
from attestream_services.runtime.feed import MAX_FOLD_BYTES
from attestream_services.runtime.jetstream.streams import LOG
from attestream_services.runtime.startup import GROUPS
from tests.support import async_wait_until
from tests.support.history import started, step, stopped

NAMES = GROUPS["projectors"]


@pytest.fixture
async def host(services, monkeypatch):
    monkeypatch.setattr("attestream_services.runtime.feed.FAULT_WAIT_S", 0.01)
    await services.start("ledger")
    services.launch(*NAMES)
    await services.record(started("r", export={}))
    await level(services)
    return services


async def level(services):
    """Wait until every projector has the whole log, from one consumer."""

    async def is_level():
        statuses = [await services.client.admin(name) for name in NAMES]
        info = await services.nats.jetstream().stream_info(LOG)
        return all(each.ready and each.reached == each.target for each in statuses) and (
            info.state.consumer_count == 1
        )

    for name in NAMES:
        await services.wait_ready(name)
    await async_wait_until(is_level)


async def steps_in_lineage(services):
    return (await services.client.ask("default", GetRun(run="r", after="latest"))).step_count


async def trace(services):
    return (await services.client.ask("default", GetTrace(run="r", after="latest"))).markdown


async def test_each_line_is_delivered_and_parsed_once_for_all_projectors(host, monkeypatch):
    parsed, read = [], projection.read_in_commit
    monkeypatch.setattr(
        projection, "read_in_commit", lambda line, commit: parsed.append(line) or read(line, commit)
    )
    for number in range(20):
        await host.record(step("r"), started(f"r{number}", profile="default"), stopped(f"r{number}"))
    await level(host)
    assert parsed == (await host.lines())[1:]


async def test_a_projector_that_fails_falls_behind_alone_and_joins_again(host, monkeypatch):
    def fail(*_):
        raise ZeroDivisionError("a fault of ours")

    with monkeypatch.context() as patch:
        patch.setattr(TracesProjection, "apply", fail)
        for count in range(1, 6):
            await host.record(step("r", f"step-{count}"))
            assert await steps_in_lineage(host) == count
        with pytest.raises(Refused, match="traces projector has stopped: a fault of ours"):
            await trace(host)
    await level(host)
    assert "step-5" in await trace(host)


async def test_a_locked_store_holds_up_no_other(host):
    with closing(sqlite3.connect(host.settings.paths.projections / "traces.sqlite3")) as other_program:
        other_program.execute("BEGIN IMMEDIATE")
        await host.record(step("r", "while-locked"))
        assert await steps_in_lineage(host) == 1
        with pytest.raises(Refused, match="locked"):
            await trace(host)
    await level(host)
    assert "while-locked" in await trace(host)


async def test_a_disk_that_hangs_holds_up_no_other_and_loses_no_commit(host, monkeypatch):
    hanging, freed, write = threading.Event(), threading.Event(), TraceFiles.write

    def hang(*args, **options):
        hanging.set()
        assert freed.wait(60)
        return write(*args, **options)

    monkeypatch.setattr(TraceFiles, "write", hang)
    monkeypatch.setattr(shared_log, "MAX_HELD_BYTES", 1)
    try:
        for count in range(1, 11):
            await host.record(step("r", f"step-{count}"))
            assert await steps_in_lineage(host) == count
            await async_wait_until(hanging.is_set)
            assert (await host.client.admin("traces")).reached == 1, "its file has yet to show more"
    finally:
        freed.set()
    await level(host)
    assert (await host.client.admin("traces")).left_out == 0
    assert "Step 10 (note, completed): step-10" in await trace(host)


async def test_a_rebuild_under_load_disturbs_no_other_and_ends_on_the_shared_consumer(host):
    async def write():
        for count in range(1, 41):
            await host.record(step("r"))
            assert await steps_in_lineage(host) == count

    writing = asyncio.create_task(write())
    for name in ("traces", "axes", "supervisor", "traces"):
        await host.client.admin(name, "rebuild")
    await writing
    await level(host)
    assert "Steps: 40" in await trace(host)


async def test_a_store_that_does_not_open_holds_up_no_other_and_opens_once_it_can(services, monkeypatch):
    monkeypatch.setattr("attestream_services.runtime.feed.FAULT_WAIT_S", 0.01)
    in_the_way = services.settings.paths.projections / "traces.sqlite3"
    in_the_way.mkdir(parents=True)
    await services.start("ledger")
    services.launch(*NAMES)
    await services.record(started("r"), step("r", "meanwhile"))
    await services.wait_ready("lineage")
    assert await steps_in_lineage(services) == 1
    with pytest.raises(Refused, match="traces projector has stopped: unable to open"):
        await trace(services)
    in_the_way.rmdir()
    await level(services)
    assert "meanwhile" in await trace(services)


async def test_a_rebuild_folds_little_at_a_time_so_that_the_others_can_answer(host, monkeypatch):
    for _ in range(20):
        await host.record(step("r", output="x" * 50_000))
    await level(host)
    sizes, fold = [], Store.fold

    def noting(store, commits, lost=0):
        sizes.append(sum(commit.size for commit in commits))
        return fold(store, commits, lost)

    monkeypatch.setattr(Store, "fold", noting)
    await host.client.admin("lineage", "rebuild")
    await level(host)
    assert max(sizes) <= MAX_FOLD_BYTES < sum(sizes) / 3
