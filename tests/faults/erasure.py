"""An erasure on a cluster, where each server also has the page of keys in the log by which it replicates."""

import asyncio
import time
from contextlib import closing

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

POLL_S = 1.0


def files_left_at_the_deadline(nats_server, folder, erased, given_up):
    """Those that hold a destroyed key. Once it has set `erased` it only waits, until `given_up` at most."""
    with closing(Network()) as network, closing(Cluster(nats_server, folder, network)) as cluster:
        cluster.start()
        cluster.wait_whole()
        key, deadline = asyncio.run(_erase(cluster, folder))
        erased.set()
        while (left := files_holding(folder, key)) and time.monotonic() + POLL_S < deadline:
            if given_up.wait(POLL_S):
                break
        return left


async def _erase(cluster, folder):
    """Gives the destroyed key as the servers had it, and when they must have dropped it."""
    urls = ",".join(node.url for node in cluster.nodes)
    settings = Settings(home=folder / "home", nats_url=urls, replicas=3)
    await set_up_streams(settings, PATIENCE_S, print)
    async with Services(cluster.nodes[0].url, settings.home) as services:
        services.settings, services.client = settings, Client(settings)
        await services.start("ledger", "attachments")
        await services.record(started("r", input="said"))
        page = await get_message(await services.client.link(), KEYS, seq=1, next_by_subj="attest.keys.page.*")
        key = page.payload[20:52]
        await asyncio.to_thread(
            wait_until, lambda: len({path.parts[0] for path in files_holding(folder, key)}) == 3
        )
        await services.record(content_erased("run/r"))
        deadline = time.monotonic() + CLUSTER_ERASURE_S

        async def is_destroyed():
            asked = GetPurge(subjects=("run/r",), after="latest")
            return not (await services.client.ask("default", asked)).unfinished

        await async_wait_until(is_destroyed)
        return key, deadline
