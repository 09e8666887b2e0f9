"""A reader that stops holds little, and not for long."""

import asyncio
import json
import socket
from contextlib import ExitStack, asynccontextmanager
from types import SimpleNamespace

import httpx
import pytest

from attestream_contracts.limits import KIB, MAX_HEAD_BYTES, MIB
from attestream_services.gateway import connection, drain, live, request
from attestream_services.gateway.app import create_app
from attestream_services.ledger import reads
from attestream_services.runtime.health import http_server
from attestream_services.runtime.jetstream.blobs import Blobs
from tests.support import async_wait_until
from tests.support.erasure import digests_in, private
from tests.support.history import started, step

API = "/api/v1/default"
LARGE = "x" * (4 * MIB)
PAGE_BYTES = 512 * KIB


@pytest.fixture
async def recorded(services, monkeypatch):
    """A run whose steps fill a long page, and the digest and path of an attachment of many pages."""
    monkeypatch.setattr(reads, "RAW_PAGE_BYTES", PAGE_BYTES)
    await services.start("ledger", "lineage", "attachments")
    await services.record(started("r"), *(step("r", output="y" * 60_000) for _ in range(20)))
    await services.record(private(step("r", output=LARGE), "output"))
    [digest] = digests_in(await services.lines())
    return SimpleNamespace(digest=digest, path=f"/attachments/{digest}")


@asynccontextmanager
async def gateway(services):
    """On a real socket with small buffers, which a small answer fills."""
    connections, app = [], create_app(services.client)

    class Watched(connection.BoundedConnection):
        is_lost = False

        def connection_made(self, transport):
            connections.append(self)
            super().connection_made(transport)

        def connection_lost(self, error):
            self.is_lost = True
            super().connection_lost(error)

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16 * KIB)
    host, port = listener.getsockname()

    async def stuck_on(path):
        """Ask, never read, and give the gateway's end of the connection once it is full."""
        reader, known = readers.enter_context(socket.socket()), len(connections)
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * KIB)
        reader.connect((host, port))
        reader.sendall(f"GET {API}{path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        await async_wait_until(
            lambda: any(each.flow.write_paused or each.is_lost for each in connections[known:])
        )
        return connections[known]

    client = httpx.AsyncClient(base_url=f"http://{host}:{port}{API}", trust_env=False, timeout=60)
    async with http_server(app, listener, 1, Watched), client as http:
        with ExitStack() as readers:
            yield SimpleNamespace(http=http, stuck_on=stuck_on, address=(host, port), app=app)


async def test_an_attachment_is_fetched_only_as_fast_as_it_is_read(services, recorded, monkeypatch):
    fetched, query = [], services.client.query

    async def counting(*arguments):
        fetched.append(len((answer := await query(*arguments)).payload))
        return answer

    monkeypatch.setattr(services.client, "query", counting)
    async with gateway(services) as served:
        for _ in range(3):
            stuck = await served.stuck_on(recorded.path)
            assert stuck.transport.get_write_buffer_size() < PAGE_BYTES
        assert sum(fetched) <= 3 * PAGE_BYTES
        assert (await served.http.get(recorded.path)).json() == LARGE


async def test_an_attachment_that_does_not_match_its_digest_never_arrives_whole(services, recorded):
    blobs = Blobs(await services.client.link())
    stored, received = b"".join(await services.client.attachment("default", recorded.digest)), bytearray()

    async def replace_with(damaged):
        await blobs.remove("default", recorded.digest)
        await blobs.put("default", recorded.digest, damaged)

    async def receive(answer):
        async for chunk in answer.aiter_bytes():
            received.extend(chunk)

    async with gateway(services) as served:
        await replace_with(stored.replace(b"xxxxxxxx", b"xxxxxxxy", 1))
        async with served.http.stream("GET", recorded.path) as answer:
            with pytest.raises(httpx.RemoteProtocolError):
                await receive(answer)
        assert 0 < len(received) < len(json.dumps(LARGE))
        await replace_with(stored[:1000])
        refused = await served.http.get(recorded.path)
        assert (refused.status_code, refused.json()["code"]) == (409, "chain_damaged")


@pytest.mark.parametrize("cause", ["the gateway is stopping", "no service answers"])
async def test_an_answer_that_a_restart_breaks_off_is_no_error_of_the_gateway(
    services, recorded, monkeypatch, caplog, cause
):
    monkeypatch.setattr(drain, "DRAIN_TIMEOUT_S", 0)
    async with gateway(services) as served, served.http.stream("GET", recorded.path) as answer:
        if cause == "no service answers":
            await services.stop("ledger")
        else:
            served.app.state.drain.begin()
        with pytest.raises(httpx.RemoteProtocolError):
            await answer.aread()
    assert (f"broken off: {cause}" in caplog.text, "ERROR" in caplog.text) == (True, False)


async def test_an_answer_that_is_broken_off_has_no_end_though_another_request_follows_it(services, recorded):
    async with gateway(services) as served:
        reader, writer = await asyncio.open_connection(*served.address)
        writer.write(2 * f"GET {API}{recorded.path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        assert b"200" in await reader.readline()
        await services.stop("ledger")
        rest = await reader.read()
        writer.close()
    assert (len(rest) < len(LARGE), b"\r\n0\r\n\r\n" in rest) == (True, False)


async def test_a_stuck_reader_is_dropped_whatever_it_asked_for(services, recorded, monkeypatch):
    monkeypatch.setattr(connection, "MAX_READER_SILENCE_S", 0.1)
    monkeypatch.setattr(live, "PING_S", 0)
    monkeypatch.setattr(live, "NOTICE_PING_S", 0)
    paths = (recorded.path, "/log", "/chains/run/r", "/runs/r/steps?after=latest", "/live", "/notices")
    async with gateway(services) as served:
        stuck = [await served.stuck_on(path) for path in paths]
        await async_wait_until(lambda: all(each.is_lost for each in stuck) and not stuck[0].tasks)


async def test_a_reader_that_keeps_up_with_a_quiet_stream_stays(services, monkeypatch):
    monkeypatch.setattr(connection, "MAX_READER_SILENCE_S", 0.01)
    monkeypatch.setattr(live, "PING_S", 0.05)
    await services.start("ledger")
    async with gateway(services) as served, served.http.stream("GET", "/live") as answer:
        lines = answer.aiter_lines()
        for _ in range(3):
            while await anext(lines) != "event: ping":
                pass


async def test_stuck_readers_of_a_view_count_against_the_limit_and_keep_no_producer_out(
    services, recorded, monkeypatch
):
    monkeypatch.setattr(request, "MAX_HELD_BYTES", 2 * MIB)
    steps = "/runs/r/steps?after=latest"
    async with gateway(services) as served:
        stuck = await served.stuck_on(steps)
        refused = await served.http.get(steps)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert "limit of 2 MiB of answers" in refused.json()["detail"]
        appended = await served.http.post("/events", json=[started(f"r{each}") for each in range(1000)])
        assert (appended.status_code, len(appended.content) > 64 * KIB) == (200, True)
        stuck.transport.abort()
        await async_wait_until(lambda: not stuck.tasks)
        assert len((await served.http.get(steps)).json()["steps"]) == 21


async def test_a_head_with_no_end_is_refused(services):
    async with gateway(services) as served:
        reader, writer = await asyncio.open_connection(*served.address)
        writer.write(b"GET /healthz HTTP/1.1\r\n")
        await served.http.get("/nothing")  # by now the gateway has read that line
        writer.write(b"a: " + b"b" * (MAX_HEAD_BYTES - 2))
        assert b"headers are limited" in await reader.read()
        writer.close()
