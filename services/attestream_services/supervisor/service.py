"""The supervisor's wiring. It acts only by appending events, so any number of them agree."""

import asyncio
import logging
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from time import monotonic

from attestream._client import Client
from attestream._link import Unreachable
from attestream._settings import Settings
from attestream_contracts.access import SUPERVISOR
from attestream_contracts.errors import Refused
from attestream_contracts.queries import LATEST, GetCancellation
from attestream_contracts.subjects import ChainName
from attestream_contracts.views import Cancellation
from attestream_contracts.wire import Receipt
from attestream_projections import supervision
from attestream_projections.store import Store
from attestream_projections.supervision import SupervisionProjection
from attestream_services.host import Host
from attestream_services.projector.feed import Feed
from attestream_services.projector.service import open_store, route_upkeep, run_projector
from attestream_services.supervisor.leases import Leases

log = logging.getLogger(__name__)

SOURCE = SUPERVISOR.authid
CASCADE_TICK_S = 0.05
LEASE_TICK_S = 0.25
MAX_BLIND_S = 1.0
"""After this long without proof that runs could have been heard, every lease begins again."""
MAX_CASCADE_RUNS = 5000
RETRY_S = 1.0


class Supervisor:
    def __init__(self, store: Store, feed: Feed, client: Client) -> None:
        self._store, self._feed, self._client = store, feed, client

    async def cascade(self) -> None:
        while True:
            await asyncio.sleep(CASCADE_TICK_S)
            try:
                with self._feed.reading():
                    await self._pass_down()
            except (Refused, sqlite3.DatabaseError):  # the feed reports the one, and /readyz the other
                await asyncio.sleep(RETRY_S)

    async def _pass_down(self) -> None:
        await self._feed.wait_for(None)
        events = []
        for chain, watch, _ in supervision.owed_cancels(self._store.db, MAX_CASCADE_RUNS):
            if request := watch.cancel:
                data = {
                    "by": request.by,
                    "via": request.via,
                    "reason": request.reason,
                    "origin": request.origin,
                }
                given = {name: value for name, value in data.items() if value is not None}
                events.append((chain, {"type": "run.cancel_requested", "id": "cascade", "data": given}))
        if events:
            stored = await self._append(events)
            await self._feed.wait_for(LATEST)
            if stored < len(events):
                await asyncio.sleep(RETRY_S)

    async def watch_leases(self) -> None:
        leases, sighted = Leases(), monotonic()
        while True:
            await asyncio.sleep(LEASE_TICK_S)
            try:
                began = monotonic()
                await self._check_sight()
                if monotonic() - sighted > MAX_BLIND_S + LEASE_TICK_S:
                    leases = Leases()
                sighted = monotonic()
                with self._feed.reading():
                    leases.observe(supervision.changed_since(self._store.db, leases.turn), sighted)
                    await self._mark_lost(leases.expired(began, RETRY_S))
            except (Refused, sqlite3.DatabaseError):
                leases = Leases()

    async def _check_sight(self) -> None:
        """Silence means something only while a ledger takes events and this projection has them all."""
        if not (await self._client.admin("ledger", silence_s=MAX_BLIND_S)).ready:
            raise Unreachable("the ledger is not ready")
        await self._feed.wait_for(LATEST)

    async def _mark_lost(self, chains: list[ChainName]) -> None:
        # The ledger refuses the mark if the chain has moved past `last_seq` meanwhile.
        watches = ((chain, supervision.find(self._store.db, chain)) for chain in chains)
        events = [
            (
                chain,
                {"type": "run.lost", "id": f"lost-{watch.last_seq}", "data": {"last_seq": watch.last_seq}},
            )
            for chain, watch in watches
            if watch
        ]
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


async def serve(settings: Settings) -> None:
    host = Host("supervisor", settings)
    with open_store(SupervisionProjection(), settings.paths.projections) as store:
        async with Client(settings, SOURCE) as client:
            feed = route_upkeep(host, store)
            supervisor = Supervisor(store, feed, client)
            host.on_query(GetCancellation, supervisor.cancellation)
            await run_projector(host, store, feed, supervisor.cascade, supervisor.watch_leases)
