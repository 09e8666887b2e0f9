"""A loopback relay to a test's broker or gateway, so that one client can lose it while the others keep it."""

import asyncio
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Relay:
    def __init__(self, broker_url, tls=None):
        self._tls = tls
        self._broker = urlsplit(broker_url)
        self._is_cut = False
        self._answering = asyncio.Event()
        self._answering.set()
        self._writers = []
        self._started = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()))
        self._thread.start()
        self._started.wait()

    def cut(self):
        self._do(self._cut)

    def withhold_answers(self):
        """Requests still arrive."""
        self._do(self._answering.clear)

    def restore(self):
        self._is_cut = False
        self._do(self._answering.set)

    def close(self):
        self.cut()
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _do(self, action):
        async def act():
            action()

        asyncio.run_coroutine_threadsafe(act(), self._loop).result()

    def _cut(self):
        self._is_cut = True
        while self._writers:
            self._writers.pop().transport.abort()

    async def _serve(self):
        self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._relay, "127.0.0.1", 0, ssl=self._tls)
        self.url = f"{'https' if self._tls else self._broker.scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        self._started.set()
        await self._closing.wait()
        server.close()

    async def _relay(self, from_client, to_client):
        if self._is_cut:
            return to_client.close()
        with suppress(asyncio.CancelledError):
            from_broker, to_broker = await asyncio.open_connection(self._broker.hostname, self._broker.port)
            self._writers += [to_client, to_broker]
            await asyncio.gather(
                _copy(from_client, to_broker), _copy(from_broker, to_client, self._answering)
            )
        return None


async def _copy(reader, writer, gate=None):
    with suppress(OSError):
        while data := await reader.read(65536):
            if gate:
                await gate.wait()
            writer.write(data)
    writer.close()
