import asyncio

import nats
import uvloop

from attestream.transport.broker import connect_options, open_link
from attestream.transport.link import Link
from attestream.transport.settings import Settings
from attestream_services.runtime.host import WatchedBroker
from tests.support import async_wait_until
from tests.support.broker import free_port


async def test_a_cancellation_ends_the_attempts_to_connect_at_whichever_moment_it_comes():
    url = f"nats://127.0.0.1:{free_port()}"
    for turns in range(40):
        options = {"max_reconnect_attempts": -1, "reconnect_time_wait": 0, **Link().callbacks()}
        connecting = asyncio.create_task(nats.connect(url, **options))
        for _ in range(turns):
            await asyncio.sleep(0)
        connecting.cancel()
        ended, _ = await asyncio.wait([connecting], timeout=10)
        while not connecting.done():
            connecting.cancel()
            await asyncio.sleep(0)
        assert ended, f"the cancellation after {turns} turns of the loop was swallowed"


async def test_a_service_that_stops_while_its_broker_is_away_leaves_no_task(services, broker):
    link = await services.client.link()
    before = asyncio.all_tasks()
    await services.start("ledger")
    broker.kill()
    await async_wait_until(lambda: not link.connected)
    await services.stop()
    await services.nats.close()
    await async_wait_until(lambda: asyncio.all_tasks() <= before)


async def test_a_cancellation_ends_a_publisher_that_waits_for_a_full_buffer(broker):
    link = Link()
    async with await nats.connect(broker.url, pending_size=10, **link.callbacks()) as connection:
        await link.attach(connection)
        publishing = asyncio.create_task(link.publish("anywhere", b"more than the buffer holds"))
        await asyncio.sleep(0)
        assert publishing.cancel()
        await asyncio.wait([publishing])
        assert publishing.cancelled()


def test_a_services_connection_closes_with_bytes_waiting_for_a_dead_socket(broker):
    async def close_after_a_loss():
        watched = WatchedBroker("ledger", Settings(nats_url=broker.url))
        connection = await watched.connect()
        connection._transport._io_writer.transport.abort()
        await connection.publish("anywhere", b"never sent")
        await watched.link.close()
        return connection.is_closed

    assert uvloop.run(close_after_a_loss())


async def test_a_link_that_is_closed_on_a_dead_socket_leaves_no_task_behind(broker):
    before = asyncio.all_tasks()
    link = await open_link(connect_options(Settings(), broker.url), "test", broker.url)
    await link.connection.flush()
    await link.publish("unsent", b"")
    link.connection._transport._io_writer.transport.abort()
    await link.close()
    await async_wait_until(lambda: asyncio.all_tasks() <= before)
