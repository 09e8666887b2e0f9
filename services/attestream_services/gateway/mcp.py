"""`/mcp`. It is a route like any other, so that all the gateway's checks come before it."""

import asyncio
from importlib import import_module
from typing import Annotated, Any

from litestar import Response, post
from litestar.params import HeaderParameter

from attestream_contracts.api.access import ALL_NAMESPACES
from attestream_contracts.jsontext import compact
from attestream_contracts.limits import MAX_MESSAGE_BYTES
from attestream_contracts.log.subjects import check_namespace
from attestream_services.gateway.access.policy import MCP_PATH, NAMESPACE_HEADER, READER, allow
from attestream_services.gateway.openapi import gives
from attestream_services.gateway.request import GatewayRequest, read_body
from attestream_services.gateway.responses import JSON

MAX_OPEN_CALLS = 8
"""Others wait, since each may hold much of a run."""


@post(
    MCP_PATH,
    summary="The Model Context Protocol, over streamable HTTP with no session.",
    status_code=200,
    responses={200: gives(Any, "A JSON-RPC response.")},
    **allow(READER),
)
async def mcp(
    request: GatewayRequest, named: Annotated[str | None, HeaderParameter(name=NAMESPACE_HEADER)] = None
) -> Response[bytes]:
    token = request.token
    own = token.namespace if token and token.namespace != ALL_NAMESPACES else "default"
    namespace = check_namespace(own if named is None else named)
    body = compact(await read_body(request, MAX_MESSAGE_BYTES))

    # Loaded at the first use, and in a thread, so that no other request waits for it.
    await asyncio.to_thread(import_module, "attestream_services.mcp.http")
    from attestream_services.mcp.http import exchange
    from attestream_services.mcp.tool import Access

    access = Access(request.services, namespace, request.caller)
    async with request.app.state.mcp_calls:
        reply = await exchange(request.scope, body, access, read_only=bool(token and token.role == "reader"))
    media_type = reply.headers.pop("content-type", JSON)
    return Response(reply.body, status_code=reply.status, headers=reply.headers, media_type=media_type)
