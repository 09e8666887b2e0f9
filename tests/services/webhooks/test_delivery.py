"""Webhooks on a real broker, with receivers of the test's own."""

import asyncio
import gzip
import json
from contextlib import closing

import pytest

from attestream_contracts.api.access import Caller
from attestream_contracts.api.producer_reads import as_asked_by
from attestream_contracts.api.queries import AddWebhook, GetCheckpoint, ListWebhooks, RemoveWebhook
from attestream_contracts.errors import Refused
from attestream_services.ops.admin import rebuild_projection
from attestream_services.ops.backup.archive import ArchiveReader
from attestream_services.ops.backup.backup import back_up
from attestream_services.ops.backup.restore import Sources, restore
from attestream_services.projector.webhooks import courier, service
from attestream_services.runtime.jetstream.streams import LOG
from tests.support.api import run_cli
from tests.support.broker import ProcessBroker
from tests.support.history import started, stopped
from tests.support.receiver import Receiver
from tests.support.services import Services
from tests.support.waiting import async_wait_until


@pytest.fixture
def broker(process_broker):
    return process_broker


@pytest.fixture(autouse=True)
def _quick_and_allowed(monkeypatch):
    monkeypatch.setenv("ATTESTREAM_WEBHOOK_NETWORKS", "127.0.0.1")
    for name in ("TICK_S", "WATCH_TICK_S", "FIRST_WAIT_S"):
        monkeypatch.setattr(courier, name, 0.03)
    monkeypatch.setattr(service, "WATCH_TICK_S", 0.03)


@pytest.fixture
def receiver():
    with Receiver() as running:
        yield running


@pytest.fixture
async def cli(services, capsys, monkeypatch):
    monkeypatch.setenv("ATTESTREAM_NATS_URL", services.settings.nats_url)
    monkeypatch.setenv("ATTESTREAM_HOME", str(services.settings.home))
    await services.start("ledger", "lineage")
    return lambda *args, **more: asyncio.to_thread(run_cli, capsys, *args, **more)


async def add(cli, receiver, *on):
    return (await cli("webhook", "add", receiver.url, "--on", *on, "--json")).json()


async def fail(services, run):
    await services.record(started(run), stopped(run, "error"))


async def heard(receiver, hook, last):
    """The runs that it was told of, once `last` is among them."""

    async def runs():
        found = [each["data"]["run"] for each in receiver.messages(hook["secret"])]
        return last in found and found

    return await async_wait_until(runs)


async def settled(services):
    async def is_saved():
        (hook,) = (await services.client.ask("default", ListWebhooks())).webhooks
        return hook.delivered_at and not hook.problem

    await async_wait_until(is_saved)


async def test_a_message_is_retried_under_one_id_across_a_restart_and_a_rebuild_sends_none_again(
    services, cli, receiver, caplog, tmp_path
):
    await fail(services, "before")
    hook, receiver.status = await add(cli, receiver, "failed,lost", "cost=2"), 500
    await fail(services, "a")

    async def retried():
        return len(receiver.requests) > 1

    await async_wait_until(retried)
    listed = (await cli("webhook", "list")).out
    assert "status 500" in listed
    await services.stop("lineage")
    await fail(services, "b")
    receiver.status = 200
    await services.start("lineage")
    assert await heard(receiver, hook, "b") == ["a", "b"]
    assert len({each.headers["webhook-id"] for each in receiver.requests}) == 2
    await rebuild_projection(services.client, "lineage", lambda _: None)
    await services.restart("lineage")
    await fail(services, "c")
    assert await heard(receiver, hook, "c") == ["a", "b", "c"]

    files = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"webhook.hook.default" in files
    for secret in ("hidden-path", "hidden-query", hook["secret"][6:]):
        assert secret not in listed + caplog.text
        assert secret.encode() not in files


async def test_a_dead_receiver_delays_no_other_and_a_removed_one_hears_no_more(services, cli, receiver):
    with Receiver() as dead:
        dead.answering.clear()
        stuck, hook = await add(cli, dead, "failed"), await add(cli, receiver, "failed")
        assert await add(cli, receiver, "failed") == hook
        await services.record(started("elsewhere"), stopped("elsewhere", "error"), namespace="other")
        await fail(services, "a")
        await heard(dead, stuck, "a")
        await fail(services, "b")
        assert await heard(receiver, hook, "b") == ["a", "b"]
        assert "no webhook has" in (await cli("webhook", "remove", stuck["id"], "--namespace", "other")).err
        assert (await cli("webhook", "remove", stuck["id"])).code == 0
        dead.answering.set()
        await fail(services, "c")
        await heard(receiver, hook, "c")
        assert len(dead.requests) == 1
    assert [each["id"] for each in (await cli("webhook", "list", "--json")).json()["webhooks"]] == [
        hook["id"]
    ]


async def test_two_instances_send_each_message_once(services, cli, receiver, tmp_path):
    hook = await add(cli, receiver, "failed")
    async with Services(services.settings.nats_url, tmp_path / "second") as second:
        second.settings = second.settings.changed(content_key=services.settings.home / "content.key")
        await second.start("lineage")
        for run in range(8):
            await fail(services, str(run))
        assert await heard(receiver, hook, "7") == list(map(str, range(8)))


async def test_a_restored_ledger_goes_on_where_the_backup_left_off(
    services, cli, receiver, tmp_path, nats_server
):
    hook = await add(cli, receiver, "failed")
    await fail(services, "a")
    await settled(services)
    await services.stop("lineage")
    await fail(services, "b")
    options = {"signing_key": False, "keys_path": None, "on_progress": lambda *_: None}
    assert (await back_up(services.client, services.settings, tmp_path / "archive", **options)).webhooks == 1
    archive = gzip.decompress((tmp_path / "archive").read_bytes())
    assert b"hook.default" in archive
    for secret in ("hidden-path", f":{receiver.port}/", hook["secret"][6:]):
        assert secret.encode() not in archive
    (tmp_path / "new").mkdir()
    with closing(ProcessBroker(nats_server, tmp_path / "new")) as broker:
        broker.start()
        async with Services(broker.url, tmp_path / "new home") as restored:
            with (tmp_path / "archive").open("rb") as file:
                await restore(Sources(ArchiveReader(file)), restored.settings, lambda *_: None)
            await restored.start("lineage")
            assert await heard(receiver, hook, "b") == ["a", "b"]


async def test_the_notary_s_alarm_is_told_though_the_projection_has_stopped(services, cli, receiver):
    await services.start("notary")
    await fail(services, "a")
    await services.client.ask("default", GetCheckpoint(after="latest"))
    hook, jetstream = await add(cli, receiver, "alarm", "failed"), services.nats.jetstream()
    config = (await jetstream.stream_info(LOG)).config
    await jetstream.delete_stream(LOG)
    await jetstream.add_stream(config)

    async def messages():
        return receiver.messages(hook["secret"])

    (alarm,) = await async_wait_until(messages)
    assert (alarm["type"], "stopped signing" in alarm["data"]["problem"]) == ("notary.alarm", True)
    assert (await cli("epoch", "--reason", "A disk failed.")).code == 0
    assert (await cli("rebuild", "lineage")).code == 0
    await fail(services, "b")

    async def failures():
        return [each["data"]["run"] for each in (await messages())[1:]]

    assert await async_wait_until(failures) == ["b"]


async def test_loopback_needs_the_operator_s_leave(services, cli, receiver):
    services.settings = services.settings.changed(webhook_networks="")
    await services.restart("lineage")
    refused = await cli("webhook", "add", "-", "--on", "lost", input=f"{receiver.url}\n")
    assert (refused.code, "ATTESTREAM_WEBHOOK_NETWORKS" in refused.err) == (1, True)
    for on in ("cost", "cost=x", "cost=nan", "cost=-1", "broken", ","):
        assert (await cli("webhook", "add", receiver.url, "--on", on)).code == 2
    assert json.loads((await cli("webhook", "list", "--json")).out) == {"webhooks": []}


@pytest.mark.parametrize("role", ["producer", "reader", "operator", "monitor"])
def test_a_tenant_below_admin_may_not_even_list_them(role):
    for query in (AddWebhook(url=""), ListWebhooks(), RemoveWebhook(webhook="1")):
        assert as_asked_by(Caller("admin", "t"), query) == query
        with pytest.raises(Refused, match="needs the role admin"):
            as_asked_by(Caller(role, "t"), query)
