"""The gateway's wiring, and the routes that belong to no namespace."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from functools import cache
from typing import cast

from litestar import Litestar, Response, Router, get
from litestar.datastructures import State
from litestar.types import ASGIApp

from attestream.transport.client import Client
from attestream.transport.settings import Settings
from attestream_contracts.api.access import ALL_NAMESPACES
from attestream_contracts.api.schemas import Schema
from attestream_contracts.api.wire import Namespaces, Status
from attestream_services.gateway import mcp, otlp, scrape
from attestream_services.gateway.access.gate import Gate
from attestream_services.gateway.access.policy import ANY_TOKEN, OPEN, allow, oversees
from attestream_services.gateway.connection import BoundedConnection
from attestream_services.gateway.dashboard import dashboard
from attestream_services.gateway.drain import DRAIN_TIMEOUT_S, Drain
from attestream_services.gateway.health import Readiness, namespaces, readiness
from attestream_services.gateway.live import Live, Notices
from attestream_services.gateway.middleware import before_routing, forbid_sniffing
from attestream_services.gateway.openapi import describe, gives
from attestream_services.gateway.request import PREFIX, GatewayRequest, bound_held_bodies, check_parameters
from attestream_services.gateway.responses import error_response, json_response
from attestream_services.gateway.routes import MAX_FIRST_PAGES, ROUTES, TOKEN_ROUTES
from attestream_services.runtime.health import http_server, probed
from attestream_services.runtime.startup import (
    Address,
    CannotStart,
    gateway_address,
    gateway_tls,
    listen,
    local_url,
)

log = logging.getLogger(__name__)


@get("/healthz", summary="The gateway is running.", **allow(OPEN))
async def healthz() -> dict[str, bool]:
    return {"alive": True}


@get(
    "/readyz",
    summary="Whether every service answers.",
    responses={200: gives(Readiness, "They all do."), 503: gives(Readiness, "Some do not.")},
    **allow(OPEN._replace(identifies=True)),
)
async def readyz(request: GatewayRequest) -> Response[bytes]:
    state = await readiness(request.services)
    if request.app.state.auth and not oversees(request.token):
        state = state.without_details()
    return json_response(state, 200 if state.ready else 503)


@get("/api/v1/namespaces", summary="The namespaces in use.", **allow(ANY_TOKEN))
async def list_namespaces(request: GatewayRequest) -> Namespaces:
    if request.token and request.token.namespace != ALL_NAMESPACES:
        return Namespaces([request.token.namespace])
    return await namespaces(request.services)


@get("/openapi.json", include_in_schema=False, sync_to_thread=True, **allow(OPEN))
def openapi_json() -> Schema:
    return openapi()


_API = (
    Router(PREFIX, route_handlers=ROUTES, guards=[check_parameters]),
    *(TOKEN_ROUTES, list_namespaces, *otlp.ROUTES, mcp.mcp, healthz, readyz, scrape.metrics),
)


@cache
def openapi() -> Schema:
    return describe(_API)


def create_app(client: Client, allowed_hosts: Collection[str] = (), *, auth: bool = False) -> Litestar:
    live, scraper = Live(client), scrape.Scraper(client)
    scraper.meter.gauges.append(live.gauges)
    state = {"client": client, "auth": auth, "live": live, "notices": Notices(client), "scraper": scraper}
    turns = {
        "otlp_readers": (asyncio.Lock(), asyncio.Lock()),
        "mcp_calls": asyncio.Semaphore(mcp.MAX_OPEN_CALLS),
        "first_pages": asyncio.Semaphore(MAX_FIRST_PAGES),
    }
    app = Litestar(
        [*_API, openapi_json, dashboard],
        state=State(state | turns | {"drain": (drain := Drain())}),
        request_class=GatewayRequest,
        middleware=[Gate(client)] if auth else [],
        exception_handlers={Exception: error_response},
        before_send=[forbid_sniffing],
        request_max_body_size=None,  # `read_body` has the limits, since they also hold once it is inflated
        openapi_config=None,  # Litestar would serve the document under /schema, without the request bodies
        logging_config=None,
    )
    # Litestar runs `middleware` only once it has found a route. These see every request.
    measured = scraper.measure(drain.around(bound_held_bodies(app.asgi_handler)))
    app.asgi_handler = before_routing(measured, None if auth else allowed_hosts)
    return app


async def serve(settings: Settings) -> None:
    async def reaches_broker() -> Status:
        await client.link()
        return Status(ready=True)

    address, port, tls = gateway_address(settings), settings.http_port, gateway_tls(settings)
    async with Client(settings, "attestream-gateway") as client:
        app = create_app(client, settings.allowed_hosts.lower().replace(",", " ").split(), auth=settings.auth)
        try:
            listener = listen(address, port)
        except OSError as error:
            cause = f"cannot listen at {address}, port {port} ({error.strerror})"
            raise CannotStart(f"{cause}; change --http-port or --host") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        log.info("gateway is serving on %s", local_url(address, listener.getsockname()[1], tls=bool(tls)))
        async with (
            _grpc_if_asked(app, address, settings),
            http_server(app, listener, DRAIN_TIMEOUT_S + 1, BoundedConnection, tls) as serving,
        ):
            answering = asyncio.create_task(app.state.scraper.answer_other_gateways())
            try:
                with probed("gateway", reaches_broker):
                    await asyncio.shield(serving)
            finally:
                app.state.drain.begin()
                answering.cancel()
                app.state.live.close()
                app.state.notices.close()


@asynccontextmanager
async def _grpc_if_asked(app: Litestar, address: Address, settings: Settings) -> AsyncIterator[None]:
    if settings.grpc_port is None:
        yield
        return
    from attestream_services.gateway.grpc_receiver import grpc_server

    async with grpc_server(cast(ASGIApp, app), address, settings, DRAIN_TIMEOUT_S) as port:
        log.info("gateway takes OTLP over gRPC on %s", local_url(address, port, tls=bool(settings.tls_cert)))
        yield
