"""`run_agent`, on the real `attestream mcp`."""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import pytest
from mcp import Client, MCPError, StdioServerParameters

from attestream_contracts.errors import Refused
from attestream_services.ops.agents.declared import Limits, read_agents, within
from tests.support import REPOSITORY
from tests.support.docs import code_block, page
from tests.support.history import started, stopped
from tests.support.mcp import READ_ONLY, call, names_of_tools, refusal
from tests.support.processes import is_running
from tests.support.waiting import async_wait_until

AGENTS = """
[agents.echo]
command = ["cat"]
max_steps = 10
allow_tools = ["read", "write"]
[agents.failing]
command = ["sh", "-c", "echo half done; exit 3"]
[agents.absent]
command = ["./absent"]
[agents.sleeper]
command = ["sh", "-c", "sleep 600 & echo $PPID $! > pids.tmp; mv pids.tmp pids; wait"]
[agents.looping]
command = ["sh", "-c", "while attestream step again; do :; done"]
max_steps = 1
[agents.nested]
command = ["python", "nested.py"]
max_depth = 1
[agents.opening]
command = ["python", "opening.py"]
max_tool_calls = 3
"""

# An agent as most are written: it opens runs of its own, and exits with 0 however they end.
OPENING = """
import contextlib, sys
from attestream import BoundExceeded, Ledger

with Ledger() as ledger, contextlib.suppress(BoundExceeded):
    for plan in sys.stdin.read().split():
        with ledger.run(plan) as run:
            for _ in range(2):
                with run.tool("read"):
                    print("read", end=" ")
            run.finish("Done.") if plan == "finish" else run.stop(plan)
"""

# Its client passes on none of the run's variables.
NESTED = """
import asyncio, os, sys
from mcp import Client, StdioServerParameters

async def main():
    env = {"ATTESTREAM_HOME": os.environ["ATTESTREAM_HOME"]}
    server = StdioServerParameters(command="attestream", args=["mcp", "--agents", "agents.toml"], env=env)
    async with Client(server) as client:
        for arguments in ({"role": "echo", "continues": "outside"}, {"role": "nested", "max_depth": 9}):
            print((await client.call_tool("run_agent", {"input": "", **arguments})).content[0].text)

asyncio.run(main())
"""


@pytest.fixture
def connect(stack, namespace, tmp_path):
    (tmp_path / "agents.toml").write_text(AGENTS)
    (tmp_path / "nested.py").write_text(NESTED)
    (tmp_path / "opening.py").write_text(OPENING)
    env = {"ATTESTREAM_HOME": str(stack.home), "ATTESTREAM_NAMESPACE": namespace, "HOME": str(tmp_path)}
    env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    def connect(command="attestream", args=("mcp", "--agents", "~/agents.toml"), **options):
        return Client(
            StdioServerParameters(command=command, args=list(args), env=env, cwd=REPOSITORY), **options
        )

    return connect


async def sleeping(client, folder):
    """The call, the id of the server's process, and that of the agent's own child."""
    (pids := folder / "pids").unlink(missing_ok=True)
    calling = asyncio.create_task(call(client, "run_agent", role="sleeper", input=""))
    await async_wait_until(pids.exists)
    return calling, *map(int, pids.read_text().split())


def has_watchdog(server):
    tasks = Path(f"/proc/{server}/task").glob("*/children")
    return sum(len(each.read_text().split()) for each in tasks) == 2


def reasons(api):
    return [run["stop_reason"] for run in api.read("/runs")["runs"]]


async def test_the_manuals_agent_is_listed_run_continued_viewed_and_verified(connect):
    for example in (REPOSITORY / "examples/mcp").glob("*.*"):
        assert example.read_text() in page("docs/mcp.md")
    async with connect(**json.loads(code_block("docs/mcp.md", "json"))["mcpServers"]["attestream"]) as client:
        assert await names_of_tools(client) == [*READ_ONLY, "cancel_run", "run_agent"]
        (role,) = (await call(client, "list_roles"))["items"]
        assert (role["role"], role["runnable"], role["max_tool_calls"]) == ("forecaster", True, 5)
        assert "forecaster.py" not in str(role)
        first = await call(client, "run_agent", role="forecaster", input="Do I need a coat?")
        assert (first["stop_reason"], first["summary"]) == ("awaiting_input", "Which city?")
        second = await call(client, "run_agent", role="forecaster", input="Oslo", continues=first["id"])
        assert (second["stop_reason"], second["completion_claim"]) == ("completed", "complete")
        assert second["summary"] == "It is 4 degrees in Oslo."
        assert second["summary"] in Path(second["trace_file"]).read_text()
        brief = await call(client, "view_run", run=second["id"], surface="conversation-brief")
        assert brief["parents_answer"] == "Which city?"
        proof = await call(client, "verify_run", run=second["id"], tree=True)
        assert (proof["verified"], proof["total"]) == (True, 2)


async def test_an_agent_that_stops_its_own_run_leaves_no_error_in_the_clients_log(connect, tmp_path):
    logged = "exec attestream mcp --agents examples/mcp/agents.toml 2> ~/log"
    async with connect("sh", ["-c", logged]) as client:
        run = await call(client, "run_agent", role="forecaster", input="Oslo")
    assert (run["summary"], run["exit_code"]) == ("It is 4 degrees in Oslo.", 0)
    assert (tmp_path / "log").read_text() == ""


async def test_without_a_file_nothing_can_be_run(connect):
    async with connect(args=["mcp"]) as client:
        assert await names_of_tools(client) == [*READ_ONLY, "cancel_run"]
        with pytest.raises(MCPError, match="no tool 'run_agent'"):
            await client.call_tool("run_agent", {"role": "echo", "input": ""})


async def test_a_model_narrows_the_bounds_names_no_command_and_is_told_how_it_ended(connect, api, tmp_path):
    def bounds(run):
        contract = api.read(f"/runs/{run['id']}")["contract"]
        return contract["budget"]["max_steps"], contract["tools"]["allow"], contract.get("read_only")

    async with connect() as client:

        async def run(role, input="", **arguments):
            return await call(client, "run_agent", role=role, input=input, **arguments)

        said = "$(touch made); `touch made` é"
        wide = await run("echo", said, max_steps=99, allow_tools=["read", "write", "shell"])
        assert (wide["summary"], bounds(wide)) == (said, (10, ["read", "write"], None))
        assert not (tmp_path / "made").exists()
        assert "cost_usd" not in wide
        narrow = await run("echo", max_steps=2, allow_tools=["read"], read_only=True)
        assert bounds(await run("echo", continues=narrow["id"])) == bounds(narrow) == (2, ["read"], True)
        wider = await run(
            "echo", continues=narrow["id"], max_steps=99, allow_tools=["write"], read_only=False
        )
        assert bounds(wider) == (10, [], True)

        assert "`command`" in await refusal(client, "run_agent", role="echo", input="", command=["true"])
        assert "choose from echo" in await refusal(client, "run_agent", role="true", input="")
        assert "only that role" in await refusal(
            client, "run_agent", role="failing", input="", continues=wide["id"]
        )

        failed = await run("failing")
        assert (failed["stop_reason"], failed["summary"]) == (
            "error",
            "The command exited with 3.\n\nhalf done",
        )
        assert "cannot run ./absent" in (await run("absent"))["summary"]
        assert (await run("looping"))["stop_reason"] == "budget_exhausted"
        assert (await run("sleeper", timeout_s=0.1))["stop_reason"] == "timed_out"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_every_way_to_cancel_ends_the_run_and_its_processes(connect, api, tmp_path, mode):
    async with connect(mode=mode) as client:
        calling, _, child = await sleeping(client, tmp_path)
        calling.cancel()
        await async_wait_until(lambda: reasons(api) == ["user_cancelled"])
        assert not is_running(child)
        assert api.read("/runs")["runs"][0]["cancel"]["via"] == "mcp"

        calling, _, child = await sleeping(client, tmp_path)
        (running,) = (await call(client, "list_runs", state="running"))["items"]
        await call(client, "cancel_run", run=running["id"])
        assert ((await calling)["stop_reason"], is_running(child)) == ("user_cancelled", False)

        calling, server, child = await sleeping(client, tmp_path)
        if mode == "legacy":
            os.kill(server, signal.SIGTERM)
            await async_wait_until(lambda: not is_running(server))
    with pytest.raises(MCPError):
        await calling
    assert (reasons(api), is_running(child)) == (["user_cancelled"] * 3, False)
    assert list((tmp_path / ".cache/attestream/agents").iterdir()) == []


async def test_a_server_that_is_killed_leaves_no_agent_and_no_note(connect, tmp_path):
    async with connect() as client:
        calling, server, child = await sleeping(client, tmp_path)
        notes = tmp_path / ".cache/attestream/agents"
        await async_wait_until(lambda: has_watchdog(server))
        assert len(list(notes.iterdir())) == 1
        os.killpg(server, signal.SIGKILL)
        await async_wait_until(lambda: not is_running(child))
        assert list(notes.iterdir()) == []
    with pytest.raises(MCPError):
        await calling


async def test_an_agent_that_opens_its_own_runs_is_bounded_and_ends_as_they_do(connect):
    async with connect() as client:
        done, asking, spent = [
            await call(client, "run_agent", role="opening", input=plans)
            for plans in ("finish", "awaiting_input", "finish finish")
        ]
    assert (done["stop_reason"], done["completion_claim"]) == ("completed", "complete")
    assert asking["stop_reason"] == "awaiting_input"
    assert (spent["stop_reason"], spent["summary"].count("read")) == ("budget_exhausted", 3)


async def test_an_agent_gets_past_max_depth_neither_by_a_new_run_nor_by_a_continuation(connect, api):
    api.record(started("outside", role="echo"), stopped("outside"))
    async with connect() as client:
        top = await call(client, "run_agent", role="nested", input="")
    assert "can continue only what it has spawned" in top["summary"]
    assert "nested deeper than max_depth allows" in top["items"][0]["summary"]
    nodes = api.read(f"/runs/{top['id']}/lineage")["nodes"]
    assert [(node["depth"], "over_max_depth" in node["flags"]) for node in nodes] == [
        (1, False),
        (2, False),
        (3, True),
    ]
    assert {node["stop_reason"] for node in nodes} == {"budget_exhausted"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "declares no agent"),
        ("[agent.a]\ncommand = ['x']", "'agent' belongs in a table"),
        ("[agents.a]\ncommand = 'python a.py'", "write it as a list"),
        ("[agents.a]\ncommand = []", "length >= 1"),
        ("[agents.a]\ncommand = ['x']\nmax_step = 1", "unknown field `max_step`"),
        ("[agents.a]\ncommand = ['x']\ntimeout_s = inf", "timeout_s"),
        ("[agents.a]\ncommand = ['x']\nmax_cost_usd = 0,5", "line 3"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(text, cause):
    with pytest.raises(Refused, match=cause):
        read_agents(text.encode())


def test_blocks_and_approvals_add_up():
    both = within(Limits(block_tools=["a"], approve_tools=["p"]), Limits(block_tools=["b"], approve_tools=[]))
    assert both.given() == {"block_tools": ["a", "b"], "approve_tools": ["p"]}
