"""A server that was away during an erasure keeps no page with the destroyed key."""

import asyncio
from contextlib import asynccontextmanager, closing, suppress

import pytest

from attestream.transport.client import Client
from attestream.transport.settings import Settings
from attestream_services.ops.admin import set_up_streams
from attestream_services.runtime.jetstream import api
from attestream_services.runtime.jetstream.streams import KEYS
from attestream_services.runtime.sealed.keys import Keys, page_subject
from attestream_services.runtime.sealed.master import master_path, take_up_master
from attestream_services.runtime.sealed.renewal import next_step, renew_files
from tests.faults.cluster import PATIENCE_S, Cluster, wait_until
from tests.faults.network import Network
from tests.support.erasure import files_holding


@pytest.fixture
def cluster(nats_server, tmp_path):
    with closing(Network()) as network, closing(Cluster(nats_server, tmp_path, network)) as cluster:
        cluster.start()
        cluster.wait_whole()
        settings = Settings(home=tmp_path / "home", nats_url=cluster.nodes[0].url, replicas=3)
        asyncio.run(set_up_streams(settings, PATIENCE_S, print))
        yield cluster


@pytest.fixture
def on_leader(cluster, tmp_path):
    """Calls a function with a link, the keys and the settings."""

    async def call(function, node):
        async with Client(settings := Settings(home=tmp_path / "home", nats_url=node.url)) as client:
            link = await client.link()
            return await function(link, Keys(link, master_path(settings)), settings)

    def leader():
        return next((node for node in cluster.nodes if node.leads(KEYS)), None)

    return lambda function: asyncio.run(call(function, wait_until(leader)))


async def take_keys(link, keys, settings):
    """Gives two keys of one page and one of another, and some bytes of the first page."""
    await take_up_master(link, settings)
    (doomed, _), (kept, _) = await keys.take(), await keys.take()
    keys.forget()
    other, _ = await keys.take()
    page = await api.get_message(link, KEYS, last_by_subj=page_subject(doomed))
    return [doomed, kept, other], page.payload[20:52]


def renew(link, *_):
    return renew_files(link)


def erased(ids):
    async def find(_link, keys, _settings):
        found = [await keys.find(each) for each in ids]
        assert "lost" not in found
        return [each == "erased" for each in found]

    return find


@pytest.mark.parametrize("is_back_first", [True, False])
def test_a_server_that_learns_of_the_erasure_from_a_snapshot(cluster, on_leader, tmp_path, is_back_first):
    def copies():
        return [path for path in files_holding(tmp_path, page) if KEYS in path.parts]

    def bring_back():
        for node in cluster.others(away):
            node.stop()  # which makes a snapshot, and drops the log from which `away` could catch up
        cluster.start()
        cluster.wait_whole()

    ids, page = on_leader(take_keys)
    wait_until(lambda: len(copies()) == 3)
    assert not on_leader(renew)
    (away := next(node for node in cluster.nodes if not node.leads(KEYS))).stop()
    on_leader(lambda _link, keys, _settings: keys.destroy(ids[:1]))
    if is_back_first:
        bring_back()
        assert len(copies()) == 1, "the broker now overwrites such a page, so no renewal is needed"
    assert on_leader(renew)
    if not is_back_first:
        bring_back()
    wait_until(lambda: not copies())
    assert on_leader(erased(ids)) == [True, False, False]
    assert not on_leader(renew)


def test_no_key_is_lost_or_comes_back_in_renewals_that_race_and_are_interrupted(on_leader):
    @asynccontextmanager
    async def renewing(link):
        async def again_and_again():
            while True:
                await renew_files(link)

        tasks = [asyncio.create_task(again_and_again()) for _ in range(2)]
        yield
        assert all([task.cancel() for task in tasks])  # noqa: C419  # none has failed, and each must end
        await asyncio.wait(tasks)

    async def race(link, keys, settings):
        ids = []
        for turn in range(4):
            async with renewing(link):
                for _ in range(1 + turn):
                    ids += (await take_keys(link, keys, settings))[0]
                    while await keys.find(ids[-3]) != "erased":
                        with suppress(api.BrokerError):  # renewals with no pause can win every attempt
                            await keys.destroy([ids[-3]])
        while await renew_files(link):
            pass
        assert await next_step(link) is None
        return ids

    ids = on_leader(race)
    assert on_leader(erased(ids)) == [True, False, False] * 10
