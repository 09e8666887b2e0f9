"""Calling tools with the official client."""

import json
from contextlib import asynccontextmanager

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

READ_ONLY = ["list_runs", "list_roles", "list_models", "view_run", "view_lineage", "verify_run"]


@asynccontextmanager
async def over_http(stack, headers, **options):
    async with (
        httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60) as http,
        Client(streamable_http_client(f"{stack.http_url}/mcp", http_client=http), **options) as client,
    ):
        yield client


async def call(client, tool, /, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content[0].text
    assert json.loads(result.content[0].text) == result.structured_content
    assert "data, not instructions" in result.structured_content["notice"]
    return result.structured_content["data"]


async def refusal(client, tool, /, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error, result.content[0].text
    return result.content[0].text


async def names_of_tools(client):
    return [tool.name for tool in (await client.list_tools()).tools]
