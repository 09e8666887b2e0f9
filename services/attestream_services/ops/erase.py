"""Erasing content: what would go, recording that, and waiting until it has gone."""

import asyncio
from collections import Counter, defaultdict
from typing import NamedTuple
from uuid import uuid4

import msgspec

from attestream.delivery import damaged_spool, discard_spooled, send_spooled
from attestream.transport.reading import erasures_of, records_of
from attestream.transport.settings import Settings
from attestream_contracts.api.queries import GetHolders, GetPurge
from attestream_contracts.api.wire import Rejection
from attestream_contracts.errors import OUTAGES, Code, Refused, quoted
from attestream_contracts.knowledge.fold import entries_of_runs
from attestream_contracts.log.erasure import ContentErased
from attestream_contracts.namespaces.erasure import (
    MAX_SUBJECTS,
    Held,
    Holdings,
    Purge,
    attachment_erasures,
    erasure_event,
    in_batches,
)
from attestream_contracts.runs.selection import Selection
from attestream_contracts.spans.decide import trace_of_run
from attestream_services.formats.pages import chains_proposed_to
from attestream_services.ops.holds import check_not_held
from attestream_services.ops.selection import select_runs
from attestream_services.ops.session import SOURCE, Session, whoami

POLL_S = 0.05
STALL_S = 120.0
CHAINS_READ_AT_ONCE = 32


class Request(NamedTuple):
    """A run and all below it, every run that has the labels, or a chain."""

    run: str | None
    labels: tuple[str, ...]
    chain: str | None
    alone: bool
    whole_traces: bool = False
    """Also erase the traces that hold what is another's, since a trace's chain goes only as a whole."""


class Plan(msgspec.Struct):
    """What an erasure removes, and what it leaves."""

    chains: list[str]
    runs: list[str]
    still_running: list[str]
    same_trace: list[str]
    """Runs that were not chosen, and whose spans are on a chosen run's chain."""
    with_copies: list[str]
    """Runs that were not chosen, and keep what they were told of a chosen one."""
    mixed: list[str] = []
    """The chains of traces that are not erased, because they also hold what is another's."""
    shared_knowledge: list[str] = []
    """Knowledge chains that are not erased, because they hold more than the chosen runs' proposals."""
    entries: dict[str, int] = {}
    """By chain: how many have content to erase."""
    attachments: list[Held] = []
    already_erased: list[str] = []
    also_held_by: list[str] = []
    inline: dict[str, dict[str, int]] = {}
    """Content of format 1, which stays in the log. By type of event: how many entries have each field."""
    recorded: bool = False
    replicated: bool = False
    unsent: int = 0
    """Events that the ledger could not take yet, and that were dropped from the home's spool."""
    damaged_spool: str | None = None

    @property
    def has_work(self) -> bool:
        return bool(self.entries or self.attachments)


async def plan_erasure(session: Session, settings: Settings, request: Request) -> Plan:
    """It erases nothing."""
    run, labels, chain, alone, whole_traces = request
    if (run is not None) + bool(labels) + (chain is not None) != 1:  # no labels at all would match every run
        raise ValueError("name one of a run, labels or a chain")
    await send_spooled(settings, session.client)
    chosen = Selection([], [], [])
    if chain is None:
        chosen = await select_runs(session, runs=[] if run is None else [run], labels=labels, alone=alone)
    holdings = await _holdings_of(session, chosen.chains if chain is None else [chain])
    mixed = [] if whole_traces else [subject for subject in chosen.mixed if holdings[subject].unerased]
    for subject in mixed:
        del holdings[subject]
    runs = [each for each in chosen.runs if each.chain in holdings]
    running = [each.id for each in runs if each.state in ("running", "waiting", "cancelling")]
    same_trace = [run for run in chosen.same_trace if f"otel/{trace_of_run(run)}" in holdings]
    own, shared = await _proposals_of(session, {each.id for each in chosen.runs})
    holdings |= own
    ids = [each.id for each in runs]
    plan = Plan(list(holdings), ids, running, same_trace, chosen.with_copies, mixed, shared)
    await _take_stock(session, plan, holdings)
    await check_not_held(session, [*plan.chains, *plan.also_held_by])
    return plan


async def _holdings_of(session: Session, subjects: list[str]) -> dict[str, Holdings]:
    found = {subject: Holdings() for subject in subjects}

    async def read(subject: str) -> None:
        async for record in records_of(session.client, session.namespace, subject, content=False):
            found[subject].add(record)

    for batch in in_batches(subjects, CHAINS_READ_AT_ONCE):
        await asyncio.gather(*map(read, batch))
    return found


async def _proposals_of(session: Session, runs: set[str]) -> tuple[dict[str, Holdings], list[str]]:
    """The knowledge chains with no content but these runs' proposals, and those with theirs and more."""
    own, shared = dict[str, Holdings](), list[str]()
    for subject in await chains_proposed_to(session.client, session.namespace, runs) if runs else ():
        records = [it async for it in records_of(session.client, session.namespace, subject, content=False)]
        holdings, theirs = Holdings(), entries_of_runs(records, runs)
        for record in records:
            holdings.add(record)
        if theirs.issuperset(holdings.unerased):
            own[subject] = holdings
        elif theirs.intersection(holdings.unerased):
            shared.append(subject)
    return own, shared


async def _take_stock(session: Session, plan: Plan, by_chain: dict[str, Holdings]) -> None:
    attachments, inline = dict[str, Held](), defaultdict[str, Counter[str]](Counter)
    for subject, holdings in by_chain.items():
        if holdings.unerased:
            plan.entries[subject] = len(holdings.unerased)
        for digest, held in holdings.attachments.items():
            if digest not in attachments or not held.inherited:
                attachments[digest] = held
        for name, fields in holdings.inline.items():
            inline[name] += fields
    erased = await erasures_of(session.client, session.namespace, attachments)
    plan.attachments = [held for digest, held in attachments.items() if digest not in erased]
    plan.already_erased, plan.inline = list(erased), {name: dict(fields) for name, fields in inline.items()}
    holders: set[str] = set()
    for digests in in_batches(held.digest for held in plan.attachments):
        holders.update(*(await session.read(GetHolders(digests=digests))).shared.values())
    plan.also_held_by = sorted(holders.difference(plan.chains))


async def carry_out(session: Session, settings: Settings, request: Request, plan: Plan, reason: str) -> None:
    """Record the erasure on each chain, and wait until the content is removed. It can be repeated."""
    by, name, with_children = whoami(), uuid4().hex[:16], not (request.alone or request.chain)
    shared = [held.digest for held in plan.attachments if held.inherited]  # their own chain is not erased
    events = [
        *(erasure_event(subject, ContentErased(reason, by), name, SOURCE) for subject in plan.entries),
        *attachment_erasures(f"erasure/{name}", shared, by=by, reason=reason, source=SOURCE),
    ]
    results = [result async for result in session.client.append_events(session.namespace, events)]
    if refused := [
        (event, it) for event, it in zip(events, results, strict=True) if isinstance(it, Rejection)
    ]:
        first, error = refused[0][0].subject, refused[0][1].error
        cause = f"{len(refused):,} of {len(events):,} erasures were refused, the first on {quoted(first)}"
        raise Refused(error.code, f"{cause}: {error.message}")
    plan.recorded = bool(events)
    plan.unsent = await discard_spooled(
        settings, session.client, plan.chains, request.labels, with_children=with_children
    )
    plan.damaged_spool = damaged_spool(settings)
    try:
        for subjects in in_batches(plan.chains, MAX_SUBJECTS):
            plan.replicated = (await _until_purged(session, subjects)).replicated
    except Refused as refusal:
        if refusal.code not in OUTAGES:
            raise
        raise Refused(
            refusal.code,
            f"the erasure is recorded, but its removal is not confirmed ({refusal}). "
            "The services finish it by themselves; run this again to see that they have",
        ) from refusal


async def _until_purged(session: Session, subjects: tuple[str, ...]) -> Purge:
    before, waited_from = None, 0.0
    while (left := await session.read(GetPurge(subjects=subjects))).unfinished or left.waiting_for:
        now = asyncio.get_running_loop().time()
        before, waited_from = left, waited_from if left == before else now
        if now - waited_from > STALL_S:
            waiting = ", ".join(left.waiting_for) or "attachments"
            raise Refused(Code.BEHIND, f"{waiting} did not get on for {STALL_S:g} s; see `attestream doctor`")
        await asyncio.sleep(POLL_S)
    return left
