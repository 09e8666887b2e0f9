"""Whether this process's services are ready, and an HTTP server to run beside them."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Literal

import uvicorn

from attestream_contracts.api.wire import Status
from attestream_contracts.errors import Refused

CHECK_TIMEOUT_S = 2.0

Check = Callable[[], Awaitable[Status]]
_serving: dict[str, Check] = {}


@contextmanager
def probed(name: str, check: Check) -> Iterator[None]:
    """Outside this block, the service counts as not ready."""
    _serving[name] = check
    try:
        yield
    finally:
        _serving.pop(name, None)


async def own_status(name: str) -> Status:
    if name not in _serving:
        return Status(ready=False, problem="it is starting or stopping; its log says what it waits for")
    try:
        async with asyncio.timeout(CHECK_TIMEOUT_S):
            return await _serving[name]()
    except Refused as refusal:
        return Status(ready=False, problem=refusal.message)
    except TimeoutError:
        return Status(ready=False, problem="the broker does not answer")


class _EmbeddedServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the process runs more than this server, so the signals are not its to take


@asynccontextmanager
async def http_server(
    app: Callable[..., Any],
    listener: socket.socket,
    drain_s: int,
    http: type[asyncio.Protocol] | Literal["h11"],
    tls: ssl.SSLContext | None = None,
) -> AsyncIterator[asyncio.Task[None]]:
    """Serves during the block, after which open requests have `drain_s` to end."""
    config = uvicorn.Config(
        app,
        http=http,
        ssl_context_factory=(lambda *_: tls) if tls else None,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level=logging.WARNING,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=drain_s,
    )
    server = _EmbeddedServer(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield serving
    finally:
        server.should_exit = True
        await serving
