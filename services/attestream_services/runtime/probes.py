"""What an orchestrator asks of one process: whether it is alive, and whether its own services are ready.

The gateway's `/readyz` speaks for the whole system, so it cannot tell which instance to restart or wait for.
These routes are an application of their own: they answer for every service of the process, and while those
still wait for the broker.
"""

import asyncio
import logging
import socket
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from faststream.asgi import AsgiFastStream, AsgiResponse, get
from faststream.asgi.response import JSONResponse

from attestream_contracts.jsontext import encode
from attestream_services.runtime.health import http_server, own_status
from attestream_services.runtime.startup import CannotStart

log = logging.getLogger(__name__)


def health_app(names: Sequence[str]) -> AsgiFastStream:
    @get
    async def alive() -> AsgiResponse:
        return JSONResponse(encode({"alive": True}))

    @get
    async def ready() -> AsgiResponse:
        statuses = dict(zip(names, await asyncio.gather(*map(own_status, names)), strict=True))
        all_ready = all(status.ready for status in statuses.values())
        return JSONResponse(encode({"ready": all_ready, "services": statuses}), 200 if all_ready else 503)

    return AsgiFastStream(asgi_routes=[("/healthz", alive), ("/readyz", ready)], logger=log)


def answering_probes(names: Sequence[str], host: str, port: int) -> AbstractAsyncContextManager[object]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        message = f"cannot answer probes on {host}:{port} ({error.strerror}); check ATTESTREAM_PROBE_PORT"
        raise CannotStart(message) from None
    return http_server(health_app(names), listener, drain_s=1, http="h11")  # h11 bounds a request's head
