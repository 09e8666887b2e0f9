import pytest
from mcp import MCPError

from attestream.transport.client import Client
from attestream.transport.settings import Settings
from attestream_contracts.errors import Refused
from attestream_services.mcp.tool import Access
from attestream_services.ops.agents.declared import Agent
from attestream_services.ops.agents.runner import RunAgent, Runner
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


async def test_a_token_that_may_not_record_runs_no_agent_and_spools_no_start(
    guarded, tokens, tmp_path, monkeypatch
):
    reader, home = tokens["reader"], tmp_path / "home"
    for name, value in {"URL": guarded.http_url, "TOKEN": reader.text, "HOME": str(home)}.items():
        monkeypatch.setenv(f"ATTESTREAM_{name}", value)
    settings = Settings(namespace=reader.namespace)
    tool = Runner({"maker": Agent(command=["touch", "made"])}, tmp_path, settings).tool
    async with Client.for_user(settings) as client:
        with pytest.raises(Refused, match="needs the role producer"):
            await tool.answer(Access(client, reader.namespace), RunAgent(role="maker", input=""))
    assert list(tmp_path.iterdir()) == []
