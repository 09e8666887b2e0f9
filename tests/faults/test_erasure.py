"""On a cluster each server also has a page of keys in the log by which it replicates."""

import asyncio
from contextlib import closing

import pytest

from attestream.transport.client import Client
from attestream.transport.settings import Settings
from attestream_contracts.api.queries import GetPurge
from attestream_contracts.limits import CLUSTER_ERASURE_S
from attestream_services.ops.admin import set_up_streams
from attestream_services.runtime.jetstream.api import get_message
from attestream_services.runtime.jetstream.streams import KEYS
from tests.faults.cluster import PATIENCE_S, Cluster, wait_until
from tests.faults.network import Network
from tests.support import async_wait_until
from tests.support.erasure import content_erased, files_holding
from tests.support.history import started
from tests.support.services import Services


@pytest.mark.timeout(CLUSTER_ERASURE_S + 120)
async def test_a_destroyed_key_leaves_every_servers_files_by_the_deadline(nats_server, tmp_path):
    with closing(Network()) as network, closing(Cluster(nats_server, tmp_path, network)) as cluster:
        cluster.start()
        cluster.wait_whole()
        settings = Settings(
            home=tmp_path / "home", nats_url=",".join(node.url for node in cluster.nodes), replicas=3
        )
        await set_up_streams(settings, PATIENCE_S, print)
        async with Services(cluster.nodes[0].url, settings.home) as services:
            services.settings, services.client = settings, Client(settings)
            await services.start("ledger", "attachments")
            await services.record(started("r", input="said"))
            page = await get_message(
                await services.client.link(), KEYS, seq=1, next_by_subj="attest.keys.page.*"
            )
            key = page.payload[20:52]
            await asyncio.to_thread(
                wait_until, lambda: len({path.parts[0] for path in files_holding(tmp_path, key)}) == 3
            )
            await services.record(content_erased("run/r"))

            async def is_destroyed():
                asked = GetPurge(subjects=("run/r",), after="latest")
                return not (await services.client.ask("default", asked)).unfinished

            await async_wait_until(is_destroyed)
            await asyncio.to_thread(wait_until, lambda: not files_holding(tmp_path, key), CLUSTER_ERASURE_S)
