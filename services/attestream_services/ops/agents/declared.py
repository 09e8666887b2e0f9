"""The file of agents, and the bounds that a run of one gets."""

import tomllib
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict

from attestream_contracts.errors import Code, Refused, cause_of, quoted
from attestream_contracts.log.data import Amount, Count, Text
from attestream_contracts.log.subjects import NAME_RULE, is_name
from attestream_contracts.runs.bounds import bounds_of, least, narrowest
from attestream_contracts.runs.events import Access, Bounds, Budget, RunStarted, Seconds, Tools

DEFAULT_MAX_DEPTH = 3
DEFAULT_TIMEOUT_S = 600.0
NUMBERS = (*Budget.__struct_fields__, "timeout_s")

Names = Annotated[list[str], Meta(max_length=1000)]


class Limits(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """None sets no limit."""

    max_steps: Count | None = None
    max_tool_calls: Count | None = None
    max_depth: Count | None = None
    max_tokens: Count | None = None
    max_cost_usd: Amount | None = None
    timeout_s: Seconds | None = None
    allow_tools: Names | None = None
    block_tools: Names | None = None
    approve_tools: Names | None = None
    allow_models: Names | None = None
    block_models: Names | None = None
    read_only: bool | None = None

    def given(self) -> dict[str, Any]:
        values = ((name, getattr(self, name)) for name in Limits.__struct_fields__)
        return {name: value for name, value in values if value is not None}


class Agent(Limits, frozen=True, kw_only=True):
    command: Annotated[list[str], Meta(min_length=1)]
    description: str | None = None
    cwd: str = "."
    """From the file's folder."""
    model: Text | None = None
    profile: Text | None = None
    max_depth: Count | None = DEFAULT_MAX_DEPTH
    timeout_s: Seconds | None = DEFAULT_TIMEOUT_S


def read_agents(content: bytes) -> dict[str, Agent]:
    """By role. Raises `Refused`. A misspelt bound is a fault, since to pass over it would widen the rest."""
    try:
        document = tomllib.loads(content.decode())
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise _fault(f"it is not TOML in UTF-8: {cause_of(error)}") from None
    if others := [name for name in document if name != "agents"]:
        raise _fault(f"{quoted(others[0])} belongs in a table such as [agents.researcher]")
    if not (isinstance(agents := document.get("agents"), dict) and agents):
        raise _fault("it declares no agent; add a table such as [agents.researcher], with a command")
    return {role: _agent(role, table) for role, table in agents.items()}


def _agent(role: str, table: object) -> Agent:
    if not is_name(role):
        raise _fault(f"the role {quoted(role)} must be {NAME_RULE}")
    if isinstance(table, dict) and isinstance(table.get("command"), str):
        why = 'no shell reads it, so write it as a list, such as ["python", "agent.py"]'
        raise _fault(f"the command of {quoted(role)} is one string: {why}")
    try:
        agent = msgspec.convert(table, Agent)
    except msgspec.ValidationError as error:
        keys = ", ".join(Agent.__struct_fields__)
        raise _fault(f"agent {quoted(role)}: {cause_of(error)}; its keys are {keys}") from None
    if "\0" in "".join((*agent.command, agent.cwd)):
        raise _fault(f"the command or cwd of {quoted(role)} holds a NUL")
    return agent


def _fault(message: str) -> Refused:
    return Refused(Code.INVALID_REQUEST, message)


def within(one: Limits, other: Limits) -> Limits:
    """What both allow: the ledger's narrowing of a run's bounds, and the lesser of each number."""
    both = narrowest(_access_of(one), _access_of(other))
    numbers = {name: least(getattr(one, name), getattr(other, name)) for name in NUMBERS}
    return _limits(both, numbers)


def limits_of(terms: RunStarted) -> Limits:
    return _limits(bounds_of(terms), asdict(terms.budget or Budget()))


def _access_of(limits: Limits) -> Bounds:
    tools = Tools(limits.allow_tools, limits.block_tools, limits.approve_tools)
    return Bounds(tools, Access(limits.allow_models, limits.block_models), bool(limits.read_only))


def _limits(access: Bounds, numbers: dict[str, Any]) -> Limits:
    tools, models = access.tools or Tools(), access.models or Access()
    return Limits(
        **numbers,
        allow_tools=tools.allow,
        block_tools=tools.block,
        approve_tools=tools.approve,
        allow_models=models.allow,
        block_models=models.block,
        read_only=access.read_only or None,
    )
