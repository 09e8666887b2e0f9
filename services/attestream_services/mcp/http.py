"""One exchange of MCP's streamable HTTP. No session is kept, so any gateway can answer any request."""

import asyncio
from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from attestream_services.mcp.server import server_of
from attestream_services.mcp.tool import Access
from attestream_services.mcp.tools import ledger_tools

_NOT_PASSED_ON = (b"authorization", b"content-encoding", b"content-length")


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


async def exchange(scope: Mapping[str, Any], body: bytes, access: Access, *, read_only: bool) -> Reply:
    """The caller has checked the request's host, origin and token, and has read its body within limits."""
    tools = {name: tool for name, tool in ledger_tools().items() if tool.read_only or not read_only}
    manager = StreamableHTTPSessionManager(server_of(tools, access), json_response=True, stateless=True)
    request = {name: scope[name] for name in ("type", "method", "path", "query_string")}
    request["headers"] = [header for header in scope["headers"] if header[0] not in _NOT_PASSED_ON]
    incoming, sent = asyncio.Queue[dict[str, Any]](), list[MutableMapping[str, Any]]()
    incoming.put_nowait({"type": "http.request", "body": body})

    async def send(message: MutableMapping[str, Any]) -> None:
        sent.append(message)

    async with manager.run():
        await manager.handle_request(request, incoming.get, send)
    start, *parts = sent
    named = {name.decode(): value.decode() for name, value in start["headers"] if name != b"content-length"}
    return Reply(start["status"], named, b"".join(part.get("body", b"") for part in parts))
