import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from faststream.nats import NatsBroker

import attestream.asgi
import attestream.faststream
from attestream import current_run, received
from tests.support import async_wait_until


def parent_of(ledger, run):
    return ledger.get_run(run.id).parent


def test_a_nested_run_is_a_spawned_child_unless_told_otherwise(ledger):
    with ledger.run() as outer:
        with ledger.run() as inner:
            assert current_run() is inner
        assert current_run() is outer
        root = ledger.run(parent=None)
    assert (parent_of(ledger, inner), ledger.get_run(inner.id).relation) == (outer.id, "spawned")
    assert parent_of(ledger, root) is None


async def test_a_hundred_tasks_never_mix_their_steps(async_ledger):
    @async_ledger.tool
    async def echo(number):
        await asyncio.sleep(0)

    @async_ledger.agent
    async def agent(number):
        for _ in range(3):
            await echo(number)

    async with async_ledger.run() as root:
        await asyncio.gather(*map(agent, range(100)))
    children = await async_ledger.runs(parent=root.id)
    assert len(children) == 100
    for run in children:
        assert [step["input"] for step in await async_ledger.steps(run.id)] == [run.contract["input"]] * 3


def test_a_thread_pool_gets_the_run_with_a_copy_of_the_context(ledger):
    with ledger.run() as run, ThreadPoolExecutor() as pool:
        child = pool.submit(contextvars.copy_context().run, ledger.run).result()
    assert parent_of(ledger, child) == run.id


def test_any_id_survives_the_header_and_the_variable(ledger, monkeypatch):
    run = ledger.run(id="a b/ü;depth=9")
    with received(run.headers["Attestream-Run"]):
        assert parent_of(ledger, ledger.run()) == run.id
    for name, value in run.env.items():
        monkeypatch.setenv(name, value)
    assert parent_of(ledger, ledger.run()) == ledger.attach().id == run.id


@pytest.mark.parametrize("header", ["nonsense", "default/~00;depth=0", "other/r;depth=0"])
def test_a_header_that_names_no_run_of_ours_is_ignored_with_a_warning(ledger, header, caplog):
    with received(header):
        assert parent_of(ledger, ledger.run()) is None
    assert "is ignored" in caplog.text


async def test_the_asgi_middleware_carries_the_run(ledger):
    async def app(scope, receive, send):
        async with ledger.run(id=scope["path"]):
            await send({"type": "http.response.start", "status": 204})
            await send({"type": "http.response.body"})

    transport = httpx.ASGITransport(attestream.asgi.RunMiddleware(app))
    async with httpx.AsyncClient(transport=transport, base_url="http://app") as client, ledger.run() as run:
        await client.get("/with", headers=run.headers)
        await client.get("/without")
    assert [ledger.get_run(path).parent for path in ("/with", "/without")] == [run.id, None]


async def test_the_faststream_middleware_carries_the_run(ledger, broker):
    bus = NatsBroker(broker.url, middlewares=[attestream.faststream.RunMiddleware], logger=None)

    @bus.subscriber("jobs")
    async def handle(job: str):
        ledger.run(id=job)

    async with bus:
        await bus.start()
        async with ledger.run() as run:
            await bus.publish("with", "jobs")
        await bus.publish("without", "jobs")
        await async_wait_until(lambda: len(ledger.runs()) == 3)
    assert [ledger.get_run(job).parent for job in ("with", "without")] == [run.id, None]


def test_private_reaches_children_here_and_through_the_header_unless_they_say_otherwise(ledger):
    with ledger.run(private=["input", "output"]) as parent, ledger.run("Ann") as here:
        header = parent.headers["Attestream-Run"]
    with received(header), ledger.run("Ann") as there, ledger.run("Ann", private=False) as open_child:
        pass
    starts = [ledger.events("run.started", run=run.id)[0] for run in (here, there, open_child)]
    assert [start["private"] for start in starts] == [["input", "output"], ["input", "output"], []]


def test_the_warning_about_a_malformed_header_gives_its_form(caplog):
    with received("r1"):
        assert "NAMESPACE/RUN_ID;depth=N" in caplog.text
