"""`attestream mcp`."""

import asyncio
import signal
from pathlib import Path

from attestream.transport.client import Client
from attestream_services.cli.common import Common, Namespace
from attestream_services.cli.files import read_input, reading
from attestream_services.mcp.tool import Access
from attestream_services.mcp.tools import ledger_tools
from attestream_services.ops.agents.declared import read_agents
from attestream_services.ops.agents.nesting import join_enclosing_run
from attestream_services.ops.agents.runner import Runner
from attestream_services.ops.session import whoami


async def mcp(*, agents: Path | None = None, namespace: Namespace = None) -> None:
    """Serve the ledger to a model, over MCP on standard input and output.

    Args:
        agents: A TOML file of the agents that the model may run. Without it, it can run nothing.
    """
    if agents:
        join_enclosing_run()
    settings, runner, tools = Common(namespace=namespace).settings(), None, ledger_tools()
    if agents:
        content = read_input(agents := agents.expanduser().absolute())  # a client's settings pass no shell
        with reading(agents):
            runner = Runner(read_agents(content), agents.parent, settings)
        tools = ledger_tools(runner.roles) | {"run_agent": runner.tool}

    from attestream_services.mcp.server import serve_stdio  # so that the help, or a fault, comes at once

    async with Client.for_user(settings) as client:
        serving = asyncio.create_task(serve_stdio(tools, Access(client, settings.namespace, by=whoami())))
        signalled = asyncio.create_task(_next_signal())
        await asyncio.wait((serving, signalled), return_when=asyncio.FIRST_COMPLETED)
        if runner:
            await runner.end_all()
        if signalled.done():  # the thread that reads standard input cannot be cancelled
            signal.signal(signalled.result(), signal.SIG_DFL)
            signal.raise_signal(signalled.result())
        signalled.cancel()
        serving.result()


async def _next_signal() -> signal.Signals:
    received = asyncio.Queue[signal.Signals]()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, received.put_nowait, number)
    return await received.get()
