"""The tools that need nothing but the ledger."""

from collections.abc import Mapping
from contextlib import aclosing
from functools import partial
from typing import Annotated

from msgspec import Meta, to_builtins
from msgspec.structs import asdict

from attestream_contracts.api import queries
from attestream_contracts.api.wire import Rejection
from attestream_contracts.errors import Code, Refused
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import MAX_NAME_BYTES, MAX_QUERY_CHARS
from attestream_contracts.proof import wording
from attestream_contracts.proof.verification import RunSummary
from attestream_contracts.runs.outcome import Claim, StopReason
from attestream_contracts.runs.views import RunState
from attestream_contracts.spans.decide import check_writable
from attestream_services.formats.evidence import EvidenceWriter
from attestream_services.mcp.tool import (
    MAX_VALUE_CHARS,
    Access,
    Answer,
    Arguments,
    Item,
    Offset,
    PageSize,
    RunId,
    Tool,
    paged,
)
from attestream_services.mcp.viewing import ViewRun, outcome_of, spending, view_run

SOURCE = "attestream-mcp"
_OWN_KEY = (
    "that whoever runs the ledger has not rewritten the record and signed it again: "
    "the key came from the same ledger. An auditor uses `attestream verify`, with a key kept elsewhere"
)

Time = Annotated[str, Meta(max_length=64, description="RFC 3339, a date, or an age such as 24h.")]
Words = Annotated[str, Meta(max_length=MAX_QUERY_CHARS, description="Words in its messages or errors.")]


class ListRuns(Arguments, frozen=True, kw_only=True):
    """List recorded runs of agents that match every filter, newest first. For more, pass `next_cursor` as
    `cursor`."""

    state: RunState | None = None
    stop_reason: StopReason | None = None
    failed: Annotated[bool, Meta(description="Only runs that failed or are lost.")] = False
    claim: Claim | None = None
    flag: str | None = None
    tool: str | None = None
    role: str | None = None
    model: str | None = None
    parent: str | None = None
    label: Annotated[queries.LabelFilters, Meta(description="Each is key=value, or a key alone.")] = ()
    search: Words | None = None
    since: Time | None = None
    until: Time | None = None
    limit: PageSize = 10
    cursor: str | None = None


async def list_runs(access: Access, asked: ListRuns) -> Answer:
    filters = {name: value for name, value in asdict(asked).items() if value is not None}
    page = await access.read(queries.ListRuns(q=filters.pop("search", None), **filters))
    runs = [
        outcome_of(run)
        | {"input": run.contract.get("input"), "started_at": run.started_at, "parent": run.parent}
        | spending(run.tree_usage or run.usage)
        for run in page.runs
    ]
    return Answer({"total": page.total, "next_cursor": page.next}, runs, MAX_NAME_BYTES)


class ListRoles(Arguments, frozen=True, kw_only=True):
    """List the roles of agents, with how their runs ended. Those that `run_agent` can start come first,
    with `runnable`, a description and their widest bounds."""

    limit: PageSize = 20
    offset: Offset = 0


class ListModels(Arguments, frozen=True, kw_only=True):
    """List the models that runs have used, with outcomes, tokens and cost, and whether each is blocked."""

    limit: PageSize = 20
    offset: Offset = 0


async def list_roles(declared: Mapping[str, Item], access: Access, asked: ListRoles) -> Answer:
    seen = await _tallies(access, "role")
    roles = [
        {"role": name, "runnable": name in declared} | declared.get(name, {}) | seen.get(name, {"runs": 0})
        for name in {**declared, **seen}
    ]
    return paged(roles, asked.offset, asked.limit)._replace(value_chars=MAX_VALUE_CHARS)


async def list_models(access: Access, asked: ListModels) -> Answer:
    seen, blocked = await _tallies(access, "model"), (await access.read(queries.GetSettings())).blocked_models
    models = [{"model": name, "blocked": name in (blocked or ())} | tally for name, tally in seen.items()]
    return paged(models, asked.offset, asked.limit)


async def _tallies(access: Access, by: str) -> dict[str, Item]:
    return {
        name: {"runs": tally.runs, "outcomes": tally.outcomes} | spending(tally.usage)
        for tally in (await access.read(queries.GetStats(by=(by,)))).tallies
        if (name := getattr(tally, by)) and tally.usage
    }


class ViewLineage(Arguments, frozen=True, kw_only=True):
    """List the tree that a run belongs to, depth first: the runs that were spawned, and continuations."""

    run: RunId
    limit: PageSize = 20
    offset: Offset = 0


async def view_lineage(access: Access, asked: ViewLineage) -> Answer:
    tree = await access.read(queries.GetLineage(run=asked.run))
    nodes = [to_builtins(node) | {"placeholder": node.placeholder or None} for node in tree.nodes]
    return paged(nodes, asked.offset, asked.limit, {"root": tree.root, "depth": tree.depth})


class VerifyRun(Arguments, frozen=True, kw_only=True):
    """Check a run's record against the ledger's signed log: its hashes, inclusion proofs and signature.
    `verified` says that the record matches what this ledger's own key signed: not that the run succeeded,
    nor that the ledger is honest. `not_proven` lists the limits."""

    run: RunId
    tree: Annotated[bool, Meta(description="Its ancestors and descendants too.")] = False
    limit: PageSize = 20
    offset: Offset = 0


async def verify_run(access: Access, asked: VerifyRun) -> Answer:
    query = queries.GetEvidence(run=asked.run, tree=asked.tree, attachments=True, after=queries.LATEST)
    summary = RunSummary()
    writer = EvidenceWriter(access.client, access.namespace, query, summary)
    try:
        async with aclosing(writer.pieces()) as pieces:
            async for _ in pieces:  # the writer makes the verifier's checks as it goes
                pass
    except Refused as refusal:
        if refusal.code not in (Code.CHAIN_DAMAGED, Code.LOG_DIVERGED):
            raise
        return Answer({"verified": False, "cause": refusal.message})
    proven = summary.proven(writer.checks)
    facts = {
        "verified": True,
        "completeness": proven.completeness,
        "checkpoint": {"origin": proven.origin, "size": proven.size, "root": proven.root},
        "key": proven.key,
        "not_proven": [_OWN_KEY, *wording.not_proven(proven)],
    }
    runs = [
        {name: getattr(run, name) for name in ("id", "entries", "outcome", "flags")} for run in proven.runs
    ]
    return paged(runs, asked.offset, asked.limit, facts)._replace(value_chars=MAX_VALUE_CHARS)


class CancelRun(Arguments, frozen=True, kw_only=True):
    """Ask a run, and every run that it has spawned, to stop. It has stopped only once its `state` says so."""

    run: RunId
    reason: Annotated[str, Meta(max_length=2000, description="Why, for the record.")] | None = None


async def cancel_run(access: Access, asked: CancelRun) -> Answer:
    check_writable(asked.run)
    await access.read(queries.GetRun(run=asked.run))  # which says so if there is no such run
    data = {"by": access.by, "via": "mcp", "reason": asked.reason}
    event = {"type": "run.cancel_requested", "subject": f"run/{asked.run}", "source": SOURCE, "data": data}
    (result,) = await access.client.append(access.namespace, encode([event]), access.caller)
    if isinstance(result, Rejection):
        raise Refused(result.error.code, result.error.message)
    return Answer(outcome_of(await access.read(queries.GetRun(run=asked.run))))


def ledger_tools(declared_roles: Mapping[str, Item] = {}) -> dict[str, Tool]:
    return {
        "list_runs": Tool(ListRuns, list_runs),
        "list_roles": Tool(ListRoles, partial(list_roles, declared_roles)),
        "list_models": Tool(ListModels, list_models),
        "view_run": Tool(ViewRun, view_run),
        "view_lineage": Tool(ViewLineage, view_lineage),
        "verify_run": Tool(VerifyRun, verify_run),
        "cancel_run": Tool(CancelRun, cancel_run, read_only=False),
    }
