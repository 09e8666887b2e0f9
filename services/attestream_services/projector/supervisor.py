"""The supervisor: passes cancel requests down a tree of runs, marks lost runs, and lets approvals expire."""

import asyncio
import heapq
import logging
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from time import monotonic

from attestream.transport.client import Client
from attestream.transport.link import Unreachable
from attestream_contracts.api.access import SUPERVISOR
from attestream_contracts.api.queries import LATEST, GetCancellation
from attestream_contracts.api.wire import Receipt
from attestream_contracts.errors import Refused
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.runs.approvals import EXPIRY
from attestream_contracts.runs.views import Cancellation
from attestream_contracts.times import format_time
from attestream_projections.runs import supervision
from attestream_projections.runs.supervision import Watched
from attestream_projections.store import Store
from attestream_services.runtime.feed import Feed

log = logging.getLogger(__name__)

SOURCE = SUPERVISOR.authid
CASCADE_TICK_S = 0.05
LEASE_TICK_S = 0.25
MAX_BLIND_S = 1.0
"""After this long without proof that runs could have been heard, every lease begins again."""
MAX_CASCADE_RUNS = 5000
RETRY_S = 1.0


class Leases:
    """A lease counts from the moment at which its sign of life was first seen here.

    Made anew after every outage, it therefore gives each run a whole lease in which to be heard from.
    """

    def __init__(self) -> None:
        self.turn: int | None = None
        self._held: dict[ChainName, tuple[int, float]] = {}
        """Each run's last sign of life, and when its lease runs out."""
        self._checks: list[tuple[float, ChainName]] = []
        """One for each run, at or before its deadline."""

    def observe(self, changes: Iterable[Watched], now: float) -> None:
        for chain, run, turn in changes:
            self.turn = max(self.turn or 0, turn)
            held = self._held.get(chain)
            if (lease_s := supervision.lease_of(run)) is None:
                self._held.pop(chain, None)
            elif held is None or held[0] != run.alive_seq:
                self._held[chain] = run.alive_seq, now + lease_s
                if held is None:
                    heapq.heappush(self._checks, (now + lease_s, chain))
        if len(self._checks) > 2 * len(self._held) + 1000:  # most runs stop long before their first check
            self._checks = sorted((deadline, chain) for chain, (_, deadline) in self._held.items())

    def expired(self, now: float, ask_again_s: float) -> list[ChainName]:
        """The runs whose lease has run out. One that is not marked comes up again."""
        found: dict[ChainName, None] = {}
        while self._checks and self._checks[0][0] <= now:
            _, chain = heapq.heappop(self._checks)
            if chain in self._held and chain not in found:
                deadline = self._held[chain][1]
                if deadline <= now:
                    found[chain] = None
                heapq.heappush(self._checks, (deadline if deadline > now else now + ask_again_s, chain))
        return list(found)


class Supervisor:
    def __init__(self, store: Store, feed: Feed, client: Client) -> None:
        self._store, self._feed, self._client = store, feed, client

    async def cascade(self) -> None:
        await self._feed.repeat("passing cancel requests down", self._pass_down, CASCADE_TICK_S)

    async def _pass_down(self) -> None:
        await self._feed.wait_for(None)
        events = []
        for chain, run, _ in supervision.owed_cancels(self._store.db, MAX_CASCADE_RUNS):
            if request := run.cancel:
                passed = {name: getattr(request, name) for name in ("by", "via", "reason", "origin")}
                data = {name: value for name, value in passed.items() if value is not None}
                events.append((chain, {"type": "run.cancel_requested", "id": "cascade", "data": data}))
        await self._append_and_see(events)

    async def _append_and_see(self, events: Sequence[tuple[ChainName, Mapping[str, object]]]) -> None:
        if events:
            stored = await self._append(events)
            await self._feed.wait_for(LATEST)
            if stored < len(events):
                await asyncio.sleep(RETRY_S)

    async def expire_approvals(self) -> None:
        await self._feed.repeat("letting approvals expire", self._reject_expired, LEASE_TICK_S)

    async def _reject_expired(self) -> None:
        """The ledger refuses an expiry that is early by its own clock, or that a decision came before."""
        await self._feed.wait_for(None)
        due = supervision.expired_approvals(self._store.db, format_time(datetime.now(UTC)), MAX_CASCADE_RUNS)
        await self._append_and_see(
            [
                (chain, {"type": "run.approval_decided", "data": {"approval_id": id, **EXPIRY}})
                for chain, id in due
            ]
        )

    async def watch_leases(self) -> None:
        leases, sighted, held = Leases(), monotonic(), set[str]()
        while True:
            await asyncio.sleep(LEASE_TICK_S)
            try:
                began = monotonic()
                were_held, held = held, await self._check_sight()
                if were_held - held or monotonic() - sighted > MAX_BLIND_S + LEASE_TICK_S:
                    leases = Leases()
                sighted = monotonic()
                with self._feed.reading():
                    leases.observe(supervision.changed_since(self._store.db, leases.turn), sighted)
                    expired = leases.expired(began, RETRY_S)
                    await self._mark_lost([chain for chain in expired if chain.namespace not in held])
            except (Refused, sqlite3.DatabaseError):
                leases = Leases()

    async def _check_sight(self) -> set[str]:
        """Silence means something only while a ledger takes events and this projection has them all.

        Gives the namespaces in which the ledger takes none.
        """
        if not (status := await self._client.admin("ledger", silence_s=MAX_BLIND_S)).ready:
            raise Unreachable("the ledger is not ready")
        await self._feed.wait_for(LATEST)
        return set(status.held)

    async def _mark_lost(self, chains: list[ChainName]) -> None:
        events = []
        for chain in chains:
            if run := supervision.find(self._store.db, chain):
                data = {"last_seq": run.last_seq}  # the ledger refuses the mark if the chain has moved on
                kind = run.chain.partition("/")[0]  # a trace is watched under the id of its run
                mark = {"type": f"{kind}.lost", "subject": run.chain, "id": f"lost-{run.last_seq}"}
                events.append((chain, mark | {"data": data}))
        if marked := await self._append(events):
            log.info("marked %d run(s) lost", marked)

    async def _append(self, events: Iterable[tuple[ChainName, Mapping[str, object]]]) -> int:
        by_namespace = defaultdict(list)
        for chain, event in events:
            by_namespace[chain.namespace].append({"subject": chain.subject, "source": SOURCE, **event})
        stored = 0
        for namespace, batch in by_namespace.items():
            results = self._client.append_events(namespace, batch, SUPERVISOR)
            stored += sum([isinstance(each, Receipt) async for each in results])
        return stored

    async def cancellation(self, namespace: str, query: GetCancellation) -> Cancellation:
        await self._feed.wait_for(query.after or LATEST)
        with self._feed.reading(), suppress(TimeoutError):
            answer = supervision.get_cancellation(self._store.db, namespace, query)
            async with asyncio.timeout(query.wait):
                while not (answer.cancel_requested or answer.stopped):
                    await asyncio.sleep(2 * CASCADE_TICK_S)
                    await self._feed.wait_for(None)
                    answer = supervision.get_cancellation(self._store.db, namespace, query)
        return answer
