"""A second instance of each service that keeps a store: on the same home, and on another."""

import asyncio
import json
import shutil
from datetime import timedelta

import pytest

from attestream_contracts.api.queries import LATEST, GetKeys, GetRemoval, GetRun
from attestream_contracts.api.wire import Notice
from attestream_projections import attachments
from attestream_services.gateway.live import Changes
from attestream_services.notary import claim
from attestream_services.ops.serve import run_host
from attestream_services.runtime.feed import Feed
from attestream_services.runtime.jetstream.log import Log
from attestream_services.runtime.jetstream.streams import BLOBS
from attestream_services.runtime.startup import PROJECTORS, CannotStart
from tests.support import async_wait_until
from tests.support.erasure import digests_in, private
from tests.support.history import cancel_requested, configured, spawned_by, started, step
from tests.support.services import Services


@pytest.fixture
async def elsewhere(services, tmp_path, caplog):
    """Services of another home, on the same broker."""
    caplog.set_level("INFO")
    await services.start("ledger")
    async with Services(services.settings.nats_url, tmp_path / "elsewhere") as running:
        running.settings = running.settings.changed(content_key=services.settings.home / "content.key")
        yield running


async def start_twice(name, services, elsewhere, caplog):
    await services.start(name)
    elsewhere.launch(name)
    await async_wait_until(lambda: caplog.messages.count(f"{name} is serving") == 2)


async def entries(services, type):
    return [entry for entry in map(json.loads, await services.lines()) if entry["type"] == type]


async def test_on_the_same_home_a_second_instance_refuses_to_start(services):
    await services.start("ledger", *PROJECTORS)
    for name in PROJECTORS:
        with pytest.raises(CannotStart, match=f"another {name} service .* its own ATTESTREAM_HOME"):
            await run_host([name], services.settings)


async def test_with_two_projectors_a_read_sees_its_write_and_notices_leave_no_gap(
    services, elsewhere, caplog
):
    await start_twice("lineage", services, elsewhere, caplog)
    notices, changes = await services.nats.subscribe("attest.view.default.lineage"), Changes(0)
    await services.record(started("r"))
    for _ in range(2):  # each instance's first, which reads like a rebuild
        await notices.next_msg(30)
    changes.add("lineage", Notice([], "1", None))
    for count in range(1, 21):
        (receipt,) = await services.record(step("r"))
        run = await services.client.ask("default", GetRun(run="r", after=receipt.position))
        assert run.step_count == count
    last = []
    while len(last) < 2:
        changes.add("lineage", notice := Notice(**json.loads((await notices.next_msg(30)).data)))
        last += [notice] * (notice.position == receipt.position)
    assert b"event: reload" not in changes.after(0, 10**6)[0]
    await services.stop("lineage")
    assert (await services.client.ask("default", GetRun(run="r", after=LATEST))).step_count == 20


async def test_a_projector_that_joins_takes_no_read_until_it_has_caught_up(services, elsewhere, monkeypatch):
    await services.start("lineage")
    await services.record(started("r"))
    reading, may_read, read = asyncio.Event(), asyncio.Event(), Log.follow

    async def held_up(*args):
        reading.set()
        await may_read.wait()
        async for commits in read(*args):
            yield commits

    monkeypatch.setattr(Log, "follow", held_up)
    elsewhere.launch("lineage")
    await async_wait_until(reading.is_set)
    assert {(await services.client.admin("lineage")).home for _ in range(20)} == {str(services.settings.home)}
    may_read.set()
    await services.restart("ledger")
    await services.stop("lineage")
    await elsewhere.wait_ready("lineage")
    assert (await services.client.ask("default", GetRun(run="r"))).state == "running"


async def test_a_notice_that_a_crash_swallowed_shows_as_a_gap_on_the_next_start(services, monkeypatch):
    async def swallow(*_):
        pass

    await services.start("ledger", "lineage")
    notices = await services.nats.subscribe("attest.view.default.lineage")
    await services.nats.flush()
    with monkeypatch.context() as patch:
        patch.setattr(Feed, "_announce", swallow)
        await services.record(started("r"))
        await services.client.ask("default", GetRun(run="r", after=LATEST))
    await services.restart("lineage")
    reminder = Notice(**json.loads((await notices.next_msg(30)).data))
    assert reminder == Notice([], "1", "1")
    missed, informed = Changes(0), Changes(1)
    for changes in (missed, informed):
        changes.add("lineage", reminder)
    assert (b"event: reload" in missed.after(0, 1000)[0], informed.serial) == (True, 0)


async def test_two_supervisors_record_each_event_once(services, elsewhere, caplog):
    await start_twice("supervisor", services, elsewhere, caplog)
    children = [started(f"child-{number}", parent=spawned_by("r")) for number in range(20)]
    await services.record(started("r"), *children, started("quiet", lease_s=0.1))
    await services.record(cancel_requested("r"))

    async def both_have_acted():
        lost, cancels = [await entries(services, type) for type in ("run.lost", "run.cancel_requested")]
        return lost and len(cancels) >= 21

    await async_wait_until(both_have_acted)
    await services.stop("supervisor")
    await elsewhere.stop()
    assert len(await entries(services, "run.cancel_requested")) == 21
    assert [entry["authid"] for entry in await entries(services, "run.lost")] == ["attestream-supervisor"]


async def test_two_attachment_services_erase_by_age_once_though_their_clocks_differ(
    services, elsewhere, caplog, monkeypatch
):
    await start_twice("attachments", services, elsewhere, caplog)
    await services.record(*(private(started(run, input="secret"), "input") for run in "abc"))
    digests, expired, append = (
        digests_in(await services.lines()),
        attachments.due,
        type(services.client).append,
    )
    stores, both = [], asyncio.Barrier(2)

    def due(db, now):
        """To the second instance, only the oldest is ever due."""
        stores.append(db)
        found = expired(db, now + timedelta(days=2))
        return (
            found
            if db is stores[0]
            else [each._replace(chains=each.chains[:1], attachments=each.attachments[:1]) for each in found]
        )

    async def together(client, namespace, body, *rest):
        if b"attachment.erased" in body and not both.broken:
            await both.wait()
            monkeypatch.setattr(type(client), "append", append)
        return await append(client, namespace, body, *rest)

    monkeypatch.setattr(attachments, "due", due)
    monkeypatch.setattr(type(services.client), "append", together)
    await services.record(configured(erase_after_days=1))

    async def all_removed():
        removal = await services.client.ask("default", GetRemoval(digests=tuple(digests), after=LATEST))
        return len(removal.erased) == 3 and not await services.stored(BLOBS)

    await async_wait_until(all_removed)
    erasures = await entries(services, "attachment.erased")
    assert sorted(digest for entry in erasures for digest in entry["data"]["digests"]) == sorted(digests)
    assert sorted(entry["subject"] for entry in await entries(services, "content.erased")) == [
        "run/a",
        "run/b",
        "run/c",
    ]


async def test_of_two_notaries_that_missed_each_other_the_later_ends(services, elsewhere, monkeypatch):
    await services.start("notary")
    keys = await services.client.ask("default", GetKeys())
    shutil.copytree(services.settings.paths.notary, elsewhere.settings.paths.notary)
    monkeypatch.setattr(claim, "RIVAL_WAIT_S", 0)  # as if the first had been paused just then
    with pytest.raises(CannotStart, match="another notary"):
        await run_host(["notary"], elsewhere.settings)
    assert [await services.client.ask("default", GetKeys()) for _ in range(10)] == [keys] * 10
