"""Services inside the test's own event loop: real code on a real broker, at no cost in processes."""

import asyncio
import json
from contextlib import nullcontext, suppress

import nats

from attestream.transport.client import Client
from attestream.transport.link import Link
from attestream.transport.settings import Settings
from attestream_contracts.api.queries import ReadLines
from attestream_contracts.api.wire import Rejection, Status
from attestream_contracts.errors import Refused
from attestream_services.ops.serve import run_host
from attestream_services.runtime.host import Host
from attestream_services.runtime.service import Service
from tests.support.waiting import async_wait_until


def codes(results):
    """The error code of each result, and None for a receipt."""
    return [result.error.code if isinstance(result, Rejection) else None for result in results]


def host_of(settings, wire=lambda service: None, prepare=None):
    """A host of one service, `test`, which has what `wire` gives it."""

    async def status():
        return Status(ready=True)

    def open_service(link, settings):
        service = Service("test", link, settings, status, prepare)
        wire(service)
        return nullcontext([service])

    return Host("test", settings, open_service)


class Services:
    """An async context manager. `client` is the project's client, and `nats` a plain connection."""

    def __init__(self, url, home):
        self.settings = Settings(home=home, nats_url=url)
        self.client = Client(self.settings)
        self._tasks = []

    async def __aenter__(self):
        options = {"reconnect_time_wait": 0.05, "max_reconnect_attempts": -1, **Link().callbacks()}
        self.nats = await nats.connect(self.settings.nats_url, **options)
        return self

    async def __aexit__(self, *_):
        try:
            await self.stop()
        finally:
            await self.client.close()
            with suppress(nats.errors.Error, OSError):
                await self.nats.close()

    def launch(self, *names):
        """Begin one more host, of a service or of several projectors, and give its task."""
        task = asyncio.create_task(run_host(names, self.settings), name=names[0])
        self._tasks.append(task)
        return task

    async def start(self, *names):
        for name in names:
            self.launch(name)
            await self.wait_ready(name)

    async def wait_ready(self, name):
        async def is_ready():
            for task in self._tasks:
                if task.done():
                    task.result()
            with suppress(Refused):
                return (await self.client.admin(name)).ready

        await async_wait_until(is_ready)

    async def stop(self, *names):
        """Stop every instance of the named services, or of all. Raises what any of them died of."""
        tasks = [task for task in self._tasks if not names or task.get_name() in names]
        self._tasks = [task for task in self._tasks if task not in tasks]
        for task in tasks:
            task.cancel()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    async def restart(self, name):
        await self.stop(name)
        await self.start(name)

    async def append(self, *events, namespace="default"):
        return await self.client.append(namespace, json.dumps(events).encode())

    async def record(self, *events, namespace="default"):
        """Append events that must all be accepted, and give their receipts."""
        receipts = await self.append(*events, namespace=namespace)
        assert not any(codes(receipts)), receipts
        return receipts

    async def lines(self, subject=None, namespace="default", content=False):
        pages = self.client.pages(namespace, ReadLines(subject=subject, content=content))
        return b"".join([page async for page, _ in pages]).splitlines()

    async def stored(self, stream):
        """How many messages a stream holds."""
        return (await self.nats.jetstream().stream_info(stream)).state.messages
