"""Clients and services leave a server that is cut off from its cluster, and no other."""

import asyncio
from contextlib import closing

import pytest

from attestream import Ledger
from attestream.transport import majority
from attestream.transport.client import Client
from attestream.transport.link import Denied, Link, Unreachable
from attestream.transport.settings import Settings
from attestream_contracts.api.queries import GetSettings
from attestream_contracts.log.subjects import WHOLE_LOG
from attestream_services.ops.admin import patiently, set_up_streams
from attestream_services.ops.backup.archive import ArchiveWriter, Contents, LogCommit
from attestream_services.runtime.jetstream.log import Log
from tests.faults.cluster import PATIENCE_S, Cluster
from tests.faults.network import Network
from tests.support import async_wait_until
from tests.support.backups import restore
from tests.support.history import started
from tests.support.services import Services


@pytest.fixture
def network():
    with closing(Network()) as relays:
        yield relays


@pytest.fixture
def cluster(nats_server, tmp_path, network):
    with closing(Cluster(nats_server, tmp_path, network)) as nodes:
        nodes.start()
        nodes.wait_whole()
        yield nodes


@pytest.fixture
async def system(cluster, tmp_path, monkeypatch):
    """A ledger. Everyone names all three servers, and tries the log's leader first."""
    urls = ",".join(node.url for node in cluster.nodes)
    await set_up_streams(Settings(nats_url=urls, replicas=3), PATIENCE_S, print)
    first = (await asyncio.to_thread(cluster.leader)).url
    monkeypatch.setattr(majority, "shuffled", lambda servers: sorted(servers, key=lambda url: url != first))
    monkeypatch.setattr(majority, "CHECK_INTERVAL_S", 0.1)
    services = Services(first, tmp_path / "home")
    async with services:
        services.settings = Settings(home=tmp_path / "home", nats_url=urls)
        services.client = Client(services.settings)
        await services.start("ledger")
        yield services


def connections(node):
    return {each["name"]: each["cid"] for each in node.ask("connz")["connections"] if "name" in each}


@pytest.mark.parametrize("partition", ["cut", "silent"])
async def test_the_ledger_the_sdk_and_a_command_move_to_the_majority(cluster, network, system, partition):
    lost, sdk = cluster.leader(), Ledger(nats_url=system.settings.nats_url)

    def record(run_id):
        with sdk.run(run_id):
            pass
        return sdk.flush(PATIENCE_S)

    try:
        await system.client.close()
        assert await asyncio.to_thread(record, "before")
        assert len(connections(lost)) == 2
        network.set(cluster.routes_of(lost), partition)
        assert await asyncio.to_thread(record, "after")
        assert not connections(lost)
    finally:
        await asyncio.to_thread(sdk.close)
    async with Client(system.settings) as system.client:  # it tries the lost server first, and asks once
        assert len(await system.lines()) == 4


async def test_a_tenant_moves_although_it_may_not_ask_jetstream(cluster, network, system, monkeypatch):
    async def request(link, subject, *arguments, ask=Link.request, **options):
        if subject.startswith("$JS.") and link.connection.options["name"] == "tenant":
            raise Denied(subject)
        return await ask(link, subject, *arguments, **options)

    monkeypatch.setattr(Link, "request", request)
    lost = cluster.leader()
    async with Client(system.settings, "tenant") as tenant:
        await tenant.link()
        assert "tenant" in connections(lost)
        network.set(cluster.routes_of(lost), "cut")

        async def is_answered():
            try:
                return await tenant.ask("default", GetSettings())
            except Unreachable:
                return None

        await async_wait_until(lambda: "attestream-ledger" not in connections(lost), PATIENCE_S)
        await async_wait_until(is_answered, PATIENCE_S)
        assert "tenant" not in connections(lost)


async def test_nobody_moves_for_an_election_or_for_a_service_that_is_down(cluster, system, monkeypatch):
    searches, better_link = [], majority.better_link

    async def counted(link, *arguments):
        searches.append((link, better := await better_link(link, *arguments)))
        return better

    monkeypatch.setattr(majority, "better_link", counted)
    await system.record(started("r"))
    home, link = cluster.leader(), await system.client.link()
    before = connections(home)

    async def has_checked_again(times):
        with pytest.raises(Unreachable):
            await system.client.admin("lineage")
        return sum(each is link for each, _ in searches) >= times

    await async_wait_until(lambda: has_checked_again(3))
    await link.request("$JS.API.STREAM.LEADER.STEPDOWN.ATTEST", b"")
    (await asyncio.to_thread(cluster.leader, cluster.others(home))).kill()
    await async_wait_until(lambda: majority.reaches_log(link), PATIENCE_S)
    checked = sum(each is link for each, _ in searches)
    await async_wait_until(lambda: has_checked_again(checked + 2))
    assert not any(better for _, better in searches)
    assert before.items() <= connections(home).items()


async def test_a_restore_outlasts_the_loss_of_its_server_and_of_the_logs_leader(
    cluster, network, tmp_path, monkeypatch
):
    commits = [(f"attest.log.default.run.r{number % 7}", b"commit %d" % number) for number in range(500)]
    with (path := tmp_path / "ledger.backup").open("wb") as file, closing(ArchiveWriter(file)) as writer:
        for subject, payload in commits:
            writer.add(LogCommit(len(payload), subject), payload)
        writer.finish(Contents("2026-05-22T10:00:00Z"))
    settings = Settings(home=tmp_path / "home", nats_url=",".join(n.url for n in cluster.nodes), replicas=3)
    await set_up_streams(settings, PATIENCE_S, print)
    lost = await asyncio.to_thread(cluster.leader)
    monkeypatch.setattr(majority, "shuffled", lambda urls: sorted(urls, key=lambda url: url != lost.url))
    await restore(path, settings, on_progress=lambda *_: network.set(cluster.routes_of(lost), "cut"))
    async with Client(settings) as client:
        stored, _ = await patiently(client, lambda link: Log(link).page(WHOLE_LOG, 0, 1000))
    assert [(commit.subject, commit.payload) for commit in stored] == commits
