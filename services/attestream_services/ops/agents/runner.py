"""The tool `run_agent`. A model chooses a role and an input; all else comes from the user's file."""

import asyncio
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Annotated, Any

from msgspec import Meta

from attestream import BoundExceeded, Ledger
from attestream.context import Reference, parse_reference
from attestream.transport.settings import RUN_VARIABLE, Settings
from attestream_contracts.api.queries import GetRun, GetTrace, ListRuns
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.limits import KIB, MAX_NAME_BYTES
from attestream_contracts.runs.contract import contract_of
from attestream_contracts.runs.views import RunView
from attestream_services.mcp.tool import Access, Answer, Item, Tool
from attestream_services.mcp.tools import SOURCE
from attestream_services.mcp.viewing import outcome_of, spending
from attestream_services.ops.agents.declared import NUMBERS, Agent, Limits, limits_of, within
from attestream_services.ops.agents.process import Job, carry_out

MAX_RUNNING = 4
MAX_INPUT_CHARS = 256 * KIB
SUMMARY_CHARS = 4000
MAX_LISTED_CHILDREN = 5
TRACE_FOLDER = "agents"


class RunAgent(Limits, frozen=True, kw_only=True):
    """Run one of the user's agents on an input, wait for its end, and give the ledger's verdict on it.
    `list_roles` shows the runnable roles and their widest bounds, which the bounds here can only narrow.
    To go on from a stopped run, such as one that asked a question, pass its id as `continues`."""

    role: Annotated[str, Meta(max_length=MAX_NAME_BYTES)]
    input: Annotated[str, Meta(max_length=MAX_INPUT_CHARS, description="What to ask of the agent.")]
    continues: Annotated[str, Meta(min_length=1, description="A stopped run of the same role.")] | None = None


class Runner:
    def __init__(self, agents: Mapping[str, Agent], folder: Path, settings: Settings) -> None:
        self._agents, self._folder, self._settings = agents, folder, settings
        self._running: dict[asyncio.Future[Any], Event] = {}

    @property
    def tool(self) -> Tool:
        return Tool(RunAgent, self._run_agent, read_only=False, open_world=True)

    @property
    def roles(self) -> dict[str, Item]:
        """What a model may know of each. The command is not among it."""
        return {
            role: {"description": agent.description, "model": agent.model, **agent.given()}
            for role, agent in self._agents.items()
        }

    async def end_all(self) -> None:
        while self._running:
            for abandoned in self._running.values():
                abandoned.set()
            await asyncio.wait(self._running)

    async def _run_agent(self, access: Access, asked: RunAgent) -> Answer:
        if (agent := self._agents.get(asked.role)) is None:
            message = f"no agent has the role {quoted(asked.role)}; choose from {', '.join(self._agents)}"
            raise Refused(Code.NOT_FOUND, message)
        around = _enclosing_run(access.namespace)
        # If the ledger is away or will not let us record, a start would be spooled, for a run that never was.
        await access.client.append(access.namespace, b"[]")
        limits = within(agent, asked)
        if asked.continues is not None:
            limits = within(limits, await _inherited(access, asked, asked.continues, around))
        if len(self._running) >= MAX_RUNNING:
            raise Refused(Code.OVERLOADED, f"{MAX_RUNNING} agents are running already; wait for one to end")

        options = limits.given()
        options.update(role=asked.role, model=agent.model, profile=agent.profile, export=TRACE_FOLDER)
        job = Job(agent.command, self._folder / agent.cwd, asked.input, options.pop("timeout_s"), Event())
        work = asyncio.ensure_future(asyncio.to_thread(self._work, asked, options, job))
        self._running[work] = job.abandoned
        work.add_done_callback(self._running.pop)
        try:
            run_id, code = await asyncio.shield(work)  # the thread still has to end the run
        finally:
            job.abandoned.set()
        return await self._report(access, run_id, code)

    def _work(self, asked: RunAgent, options: dict[str, Any], job: Job) -> tuple[str, int | None]:
        with Ledger(
            namespace=self._settings.namespace, source=SOURCE, strict=True, handle_sigterm=False
        ) as ledger:
            try:
                if asked.continues is None:
                    run = ledger.run(asked.input, **options)
                else:
                    run = ledger.continue_run(asked.continues, asked.input, **options)
            except BoundExceeded as breach:
                raise Refused(Code.FORBIDDEN, f"the agent was not run: {breach}") from None
            return run.id, carry_out(ledger, run, job)

    async def _report(self, access: Access, run_id: str, code: int | None) -> Answer:
        run, children = await access.read(GetRun(run=run_id)), []
        with suppress(Refused):  # a producer's token may ask for neither
            children = (await access.read(ListRuns(parent=run_id, limit=MAX_LISTED_CHILDREN))).runs
            await access.read(GetTrace(run=run_id))  # which waits until the file has the stop
        trace_file = run.trace_file
        if trace_file and (path := self._settings.home / trace_file).is_file():
            trace_file = str(path)
        facts = {"result": run.result, "missing": run.missing, "exit_code": code, "trace_file": trace_file}
        spawned = [outcome_of(child) | {"result": child.result} for child in reversed(children)]
        return Answer(
            outcome_of(run) | facts | spending(run.tree_usage or run.usage), spawned or None, SUMMARY_CHARS
        )


def _enclosing_run(namespace: str) -> Reference | None:
    around = parse_reference(os.environ.get(RUN_VARIABLE, ""))
    if around and around.namespace != namespace:  # the SDK would ignore it, and with it its bounds
        message = (
            f"this server is part of a run in namespace {around.namespace!r}, and runs agents only there"
        )
        raise Refused(Code.FORBIDDEN, message)
    return around


async def _inherited(access: Access, asked: RunAgent, run_id: str, around: Reference | None) -> Limits:
    """A continuation keeps its parent's bounds. Only a budget can be given anew, within the file's."""
    before = await access.read(GetRun(run=run_id))
    named = f"run {quoted(run_id)}"
    if before.role != asked.role:
        message = f"{named} has the role {quoted(before.role or '')}, and only that role can continue it"
        raise Refused(Code.INVALID_REQUEST, message)
    if (before.depth_left or 0) < 0:
        raise Refused(Code.FORBIDDEN, f"{named} is nested deeper than max_depth allows")
    if around and await _spawner_of(access, before) != around.id:  # it would leave its tree's bounds behind
        raise Refused(Code.FORBIDDEN, f"an agent can continue only what it has spawned, and not {named}")
    inherited, anew = limits_of(contract_of(before.contract).terms).given(), asked.given().keys() & NUMBERS
    kept = {name: value for name, value in inherited.items() if name not in anew}
    return within(Limits(**kept), Limits(max_depth=before.depth_left))


async def _spawner_of(access: Access, run: RunView) -> str | None:
    seen = {run.id}
    while run.relation == "continues" and run.parent and run.parent not in seen:
        seen.add(run.parent)
        run = await access.read(GetRun(run=run.parent))
    return run.parent if run.relation == "spawned" else None
