import pytest
from mcp import MCPError

from tests.support.history import started
from tests.support.mcp import READ_ONLY, call, names_of_tools, over_http


@pytest.fixture
def tokens(bearer):
    return {role: bearer(role) for role in ("reader", "operator")}


async def test_a_reader_reads_its_own_namespace_and_only_an_operator_cancels(guarded, tokens):
    reader, operator = tokens.values()
    operator.record(started("r"))
    async with over_http(guarded, reader.headers) as client:
        assert await names_of_tools(client) == READ_ONLY
        assert [run["id"] for run in (await call(client, "list_runs"))["items"]] == ["r"]
        with pytest.raises(MCPError, match="no tool 'cancel_run'"):
            await client.call_tool("cancel_run", {"run": "r"})
    assert reader.read("runs/r")["state"] == "running"
    async with over_http(guarded, operator.headers) as client:
        assert (await call(client, "cancel_run", run="r"))["state"] == "cancelling"
    assert f'"authid":"{operator.id}"' in reader.get("chains/run/r").text.splitlines()[-1]
