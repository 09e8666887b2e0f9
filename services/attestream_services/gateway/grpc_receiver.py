"""OTLP over gRPC. Each call becomes a request to the gateway's own route, so both have the same checks."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import grpc
from litestar.types import ASGIApp

from attestream.transport.settings import Settings
from attestream_contracts import limits
from attestream_services.formats.otlp import protobuf
from attestream_services.gateway.access.policy import LOGS_PATH, NAMESPACE_HEADER, TRACES_PATH
from attestream_services.gateway.request import ENCODING_UNSTATED
from attestream_services.gateway.responses import PROTOBUF
from attestream_services.runtime.startup import Address, CannotStart

MAX_ARRIVING_MESSAGES = limits.MAX_HELD_BYTES // limits.MAX_OTLP_BYTES
"""A message's size is known only once it has all come, so until then each counts as the largest."""

_SERVICES = {
    "opentelemetry.proto.collector.trace.v1.TraceService": TRACES_PATH,
    "opentelemetry.proto.collector.logs.v1.LogsService": LOGS_PATH,
}
_OPTIONS = {
    "grpc.max_receive_message_length": limits.MAX_OTLP_BYTES,
    "grpc.per_message_decompression": 0,  # the route inflates a message, and stops at the limit
    "grpc.http2.bdp_probe": 0,  # or a caller could send megabytes before its token is checked
    "grpc.so_reuseport": 0,  # or a second listener on the port would get a share of the calls
}
_HEADERS = ("authorization", NAMESPACE_HEADER.lower())
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    **dict.fromkeys((429, 503), grpc.StatusCode.UNAVAILABLE),  # which every exporter tries again
}
_MAX_DETAILS_CHARS = 600
"""They travel percent-encoded in a trailer, of which clients take 8 KiB."""


@asynccontextmanager
async def grpc_server(app: ASGIApp, address: Address, settings: Settings, drain_s: int) -> AsyncIterator[int]:
    """Serves during the block, on the port that it gives. Open calls then have `drain_s` to end."""
    server = grpc.aio.server(options=list(_OPTIONS.items()))
    arriving = asyncio.Semaphore(MAX_ARRIVING_MESSAGES)
    for service, path in _SERVICES.items():
        # As a stream, whose one message is read only when the route asks for its body.
        export = grpc.stream_unary_rpc_method_handler(partial(_export, app, path, arriving))
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {"Export": export})])
    port = _listen(server, address, settings)
    await server.start()
    try:
        yield port
    finally:
        await server.stop(drain_s)


def _listen(server: Any, address: Address, settings: Settings) -> int:
    target = (
        f"{address}:{settings.grpc_port}" if address.version == 4 else f"[{address}]:{settings.grpc_port}"
    )
    try:
        if not settings.tls_cert:
            return int(server.add_insecure_port(target))
        pair = (settings.tls_key or settings.tls_cert).read_bytes(), settings.tls_cert.read_bytes()
        return int(server.add_secure_port(target, grpc.ssl_server_credentials([pair])))
    except RuntimeError:
        raise CannotStart(f"cannot listen for gRPC at {target}; change --grpc-port or --host") from None


async def _export(app: ASGIApp, path: str, arriving: asyncio.Semaphore, _: object, call: Any) -> bytes:
    status, body = 500, b""

    async def receive() -> Any:
        async with arriving:
            message = await call.read()
        if message is grpc.aio.EOF:  # the caller has gone, or gRPC has refused the message for its size
            return {"type": "http.disconnect"}
        return {"type": "http.request", "body": message, "more_body": False}

    async def send(message: Any) -> None:
        nonlocal status, body
        status, body = message.get("status", status), body + message.get("body", b"")

    await app(_as_request(path, call.invocation_metadata()), receive, send)
    if status != 200:
        details = (
            protobuf.message_of_status(body) if status in _CODES else "the gateway failed; its log says why"
        )
        await call.abort(_CODES.get(status, grpc.StatusCode.INTERNAL), details[:_MAX_DETAILS_CHARS])
    return body


def _as_request(path: str, metadata: Iterable[tuple[str, str]]) -> Any:
    headers = [(name.encode(), value.encode()) for name, value in metadata if name in _HEADERS]
    return {
        "type": "http",
        "http_version": "2",
        "method": "POST",
        "scheme": "http",
        "path": path,
        "raw_path": path.encode(),
        "root_path": "",
        "query_string": b"",
        "headers": [(b"content-type", PROTOBUF.encode()), *headers],
        "state": {ENCODING_UNSTATED: True},
    }
