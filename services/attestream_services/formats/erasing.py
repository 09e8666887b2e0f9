"""Erasing content: what would go, recording that, and waiting until it has gone.

The command and the gateway both erase through this.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TypeVar
from uuid import uuid4

import msgspec
from msgspec.structs import replace

from attestream.transport.client import Client
from attestream.transport.reading import erasures_of, records_of
from attestream_contracts.api.access import Caller
from attestream_contracts.api.queries import (
    LATEST,
    GetCovers,
    GetHolders,
    GetPurge,
    LabelFilters,
    ListRuns,
    Query,
    SelectRuns,
)
from attestream_contracts.api.wire import Rejection
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.holds.cover import MAX_COVERED_CHAINS, held_refusal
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
from attestream_services.formats.pages import PAGE_ITEMS, chains_proposed_to, pages

POLL_S = 0.05
STALL_S = 120.0
CHAINS_READ_AT_ONCE = 32

AnswerT = TypeVar("AnswerT")


class Scope(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A run and all below it, every run that has the labels, or a chain."""

    run: str | None = None
    labels: LabelFilters = ()
    chain: str | None = None
    alone: bool = False
    """Only the run that is named, and not its children and continuations."""
    whole_traces: bool = False
    """Also erase the traces that hold what is another's, since a trace's chain goes only as a whole."""

    def __post_init__(self) -> None:
        # No labels at all would match every run.
        if (self.run is not None) + bool(self.labels) + (self.chain is not None) != 1:
            raise ValueError("name one of a run, labels or a chain")
        if self.alone and self.run is None:
            raise ValueError("alone goes with a run's id")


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
    annotated: list[str] = []
    """Runs that are not erased, because only an annotation has given them the labels."""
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


class Erasing:
    """In one namespace. Each of its reads reflects every write that was acknowledged before it."""

    def __init__(self, client: Client, namespace: str) -> None:
        self._client, self._namespace = client, namespace

    async def _ask(self, query: Query[AnswerT]) -> AnswerT:
        return await self._client.ask(self._namespace, replace(query, after=LATEST))

    async def plan(self, scope: Scope) -> Plan:
        """It erases nothing."""
        chosen = await self._select(scope)
        holdings = await self._holdings_of(chosen.chains if scope.chain is None else [scope.chain])
        mixed = [] if scope.whole_traces else [each for each in chosen.mixed if holdings[each].unerased]
        for subject in mixed:
            del holdings[subject]
        runs = [each for each in chosen.runs if each.chain in holdings]
        running = [each.id for each in runs if each.state in ("running", "waiting", "cancelling")]
        same_trace = [run for run in chosen.same_trace if f"otel/{trace_of_run(run)}" in holdings]
        own, shared = await self._proposals_of({each.id for each in chosen.runs})
        holdings |= own
        ids = [each.id for each in runs]
        plan = Plan(list(holdings), ids, running, same_trace, chosen.with_copies, mixed, shared)
        plan.annotated = await self._annotated(scope.labels, chosen) if scope.labels else []
        await self._take_stock(plan, holdings)
        await self._check_not_held([*plan.chains, *plan.also_held_by])
        return plan

    async def _select(self, scope: Scope) -> Selection:
        """A child with another value of its own for a label is another customer's, and is left out."""
        if scope.chain is not None:
            return Selection([], [], [])
        runs = () if scope.run is None else (scope.run,)
        selection = await self._ask(SelectRuns(runs=runs, label=scope.labels, alone=scope.alone))
        if not selection.chains:
            labels = " and ".join(map(quoted, scope.labels))
            fault = f"no run of namespace {self._namespace!r} has the label {labels}"
            remedy = "`attestream runs --label` also finds annotated ones, which you can erase by id"
            raise Refused(Code.NOT_FOUND, f"{fault} from its start or a span; {remedy}")
        return selection

    async def _annotated(self, labels: LabelFilters, chosen: Selection) -> list[str]:
        """Lists show them under the labels, so they are not passed over in silence."""
        query, taken = ListRuns(label=labels, limit=PAGE_ITEMS, after=LATEST), set(chosen.chains)
        chains: dict[str, str] = {}
        async for page in pages(self._client, self._namespace, query):
            chains |= {run.id: run.chain for run in page.runs if run.chain not in taken}
        holdings = await self._holdings_of(sorted(set(chains.values())))
        return [run for run, chain in chains.items() if holdings[chain].unerased]

    async def _holdings_of(self, subjects: list[str]) -> dict[str, Holdings]:
        found = {subject: Holdings() for subject in subjects}

        async def read(subject: str) -> None:
            async for record in records_of(self._client, self._namespace, subject, content=False):
                found[subject].add(record)

        for batch in in_batches(subjects, CHAINS_READ_AT_ONCE):
            await asyncio.gather(*map(read, batch))
        return found

    async def _proposals_of(self, runs: set[str]) -> tuple[dict[str, Holdings], list[str]]:
        """The knowledge chains with no content but these runs' proposals, and those with theirs and more."""
        own, shared = dict[str, Holdings](), list[str]()
        for subject in await chains_proposed_to(self._client, self._namespace, runs) if runs else ():
            records = [it async for it in records_of(self._client, self._namespace, subject, content=False)]
            holdings, theirs = Holdings(), entries_of_runs(records, runs)
            for record in records:
                holdings.add(record)
            if theirs.issuperset(holdings.unerased):
                own[subject] = holdings
            elif theirs.intersection(holdings.unerased):
                shared.append(subject)
        return own, shared

    async def _take_stock(self, plan: Plan, by_chain: dict[str, Holdings]) -> None:
        attachments, inline = dict[str, Held](), defaultdict[str, Counter[str]](Counter)
        for subject, holdings in by_chain.items():
            if holdings.unerased:
                plan.entries[subject] = len(holdings.unerased)
            for digest, held in holdings.attachments.items():
                if digest not in attachments or not held.inherited:
                    attachments[digest] = held
            for name, fields in holdings.inline.items():
                inline[name] += fields
        erased = await erasures_of(self._client, self._namespace, attachments)
        plan.attachments = [held for digest, held in attachments.items() if digest not in erased]
        plan.already_erased = list(erased)
        plan.inline = {name: dict(fields) for name, fields in inline.items()}
        holders: set[str] = set()
        for digests in in_batches(held.digest for held in plan.attachments):
            holders.update(*(await self._ask(GetHolders(digests=digests))).shared.values())
        plan.also_held_by = sorted(holders.difference(plan.chains))

    async def _check_not_held(self, subjects: Sequence[str]) -> None:
        """So that an erasure is refused whole, before it begins. The ledger still checks each event."""
        covered: dict[str, list[str]] = {}
        for batch in in_batches(subjects, MAX_COVERED_CHAINS):
            covered |= (await self._ask(GetCovers(subjects=batch))).covered
        if covered:
            raise held_refusal(covered)

    async def record(self, plan: Plan, why: ContentErased, source: str, caller: Caller | None = None) -> None:
        """Record the erasure on each chain. It can be repeated."""
        name = uuid4().hex[:16]
        shared = [held.digest for held in plan.attachments if held.inherited]  # their own chain is not erased
        events = [
            *(erasure_event(subject, why, name, source) for subject in plan.entries),
            *attachment_erasures(f"erasure/{name}", shared, by=why.by, reason=why.reason, source=source),
        ]
        results = [result async for result in self._client.append_events(self._namespace, events, caller)]
        if refused := [
            (event, it) for event, it in zip(events, results, strict=True) if isinstance(it, Rejection)
        ]:
            first, error = refused[0][0].subject, refused[0][1].error
            cause = f"{len(refused):,} of {len(events):,} erasures were refused, the first on {quoted(first)}"
            raise Refused(error.code, f"{cause}: {error.message}. Those stay until you erase again")
        plan.recorded = bool(events)

    async def until_removed(self, plan: Plan) -> None:
        for subjects in in_batches(plan.chains, MAX_SUBJECTS):
            plan.replicated = (await self._until_purged(subjects)).replicated

    async def _until_purged(self, subjects: tuple[str, ...]) -> Purge:
        before, waited_from = None, 0.0
        while (left := await self._ask(GetPurge(subjects=subjects))).unfinished or left.waiting_for:
            now = asyncio.get_running_loop().time()
            before, waited_from = left, waited_from if left == before else now
            if now - waited_from > STALL_S:
                waiting = ", ".join(left.waiting_for) or "attachments"
                message = f"{waiting} did not get on for {STALL_S:g} s; see `attestream doctor`"
                raise Refused(Code.BEHIND, message)
            await asyncio.sleep(POLL_S)
        return left
