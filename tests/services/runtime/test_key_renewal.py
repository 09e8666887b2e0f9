"""Moving pages of keys: when it is done, and with an erasure or a faulty broker in its way."""

import asyncio

import pytest

from attestream.transport.settings import Settings
from attestream_contracts.limits import CLUSTER_ERASURE_S
from attestream_services.projector import renewer
from attestream_services.runtime.jetstream import api
from attestream_services.runtime.jetstream.streams import KEYS, ensure_streams
from attestream_services.runtime.sealed.keys import Keys, page_subject
from attestream_services.runtime.sealed.master import master_path, take_up_master
from attestream_services.runtime.sealed.renewal import PADDING, _move_behind

PATIENCE_S = 60


@pytest.fixture
async def link(services):
    await ensure_streams(link := await services.client.link())
    return link


@pytest.fixture
async def keys(link, tmp_path):
    await take_up_master(link, settings := Settings(home=tmp_path / "home"))
    return Keys(link, master_path(settings))


async def move_every_page(link):
    async with asyncio.timeout(PATIENCE_S):
        await _move_behind(link, await api.store(link, PADDING, b""))


async def test_a_stale_answer_does_not_cost_a_page_its_only_copy(link, keys, monkeypatch):
    key, get_message = (await keys.take())[0], api.get_message
    stale = [await get_message(link, KEYS, last_by_subj=page_subject(key))]
    await move_every_page(link)

    async def once_from_a_server_that_is_behind(link, stream, **selector):
        if stale and selector == {"last_by_subj": page_subject(key)}:
            return stale.pop()
        return await get_message(link, stream, **selector)

    monkeypatch.setattr(api, "get_message", once_from_a_server_that_is_behind)
    await move_every_page(link)
    assert not stale
    assert await keys.find(key) not in ("lost", "erased")


async def test_a_deletion_that_the_broker_refuses_ends_the_move(link, keys):
    config = (await api.leader_info(link, KEYS))["config"]
    await api.call(link, f"STREAM.UPDATE.{KEYS}", config | {"deny_delete": True})
    with pytest.raises(api.BrokerError, match="not permitted"):
        await move_every_page(link)


@pytest.mark.parametrize("before", ["store", "call"], ids=["before its write", "before its deletion"])
async def test_a_key_is_destroyed_though_its_page_is_moved_meanwhile(link, keys, monkeypatch, before):
    (doomed, _), (kept, _) = await keys.take(), await keys.take()
    original = getattr(api, before)

    async def overtaken(link, target, *rest):
        if target in (page_subject(doomed), f"STREAM.MSG.DELETE.{KEYS}"):
            monkeypatch.setattr(api, before, original)
            await move_every_page(link)
        return await original(link, target, *rest)

    monkeypatch.setattr(api, before, overtaken)
    await keys.destroy([doomed])
    assert getattr(api, before) is original
    assert await keys.find(doomed) == "erased"
    assert await keys.find(kept) not in ("lost", "erased")
    assert (await api.leader_info(link, KEYS))["state"]["messages"] == 3  # padding, master and one page


async def test_a_single_server_is_asked_once_a_minute(link, monkeypatch):
    now, looks, renew_files = 0, [], renewer.renew_files
    monkeypatch.setattr(renewer, "monotonic", lambda: now)
    monkeypatch.setattr(renewer, "renew_files", lambda link: looks.append(now) or renew_files(link))
    alone = renewer.Renewer(link)
    while now < 150:
        await alone.step()
        now += 2
    assert looks == [0, 60, 120]


@pytest.mark.parametrize(("took_s", "least_s"), [(1, 30), (25, 225)])
def test_instances_that_end_a_renewal_together_begin_the_next_apart(took_s, least_s):
    pauses = [renewer.pause_after(took_s) for _ in range(200)]
    assert min(pauses) >= least_s
    assert max(pauses) - min(pauses) > 10
    assert took_s + max(pauses) + took_s < CLUSTER_ERASURE_S
