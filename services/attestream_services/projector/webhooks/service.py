"""The wiring of webhooks: their three requests, and a courier for each that the broker holds."""

import asyncio
import logging
import socket
from hashlib import blake2b
from ipaddress import ip_network
from os import fsencode

from attestream.transport.client import Client
from attestream.transport.link import Link
from attestream.transport.settings import Settings
from attestream_contracts.api.queries import AddWebhook, ListWebhooks, RemoveWebhook
from attestream_contracts.errors import Refused
from attestream_contracts.webhooks.hooks import Webhook
from attestream_projections.store import Store
from attestream_services.projector.webhooks.courier import WATCH_TICK_S, Courier, Surroundings
from attestream_services.projector.webhooks.registry import Hook, Registry
from attestream_services.runtime.feed import Feed
from attestream_services.runtime.sealed.master import master_path
from attestream_services.runtime.service import Service, cancel_and_wait, persist

log = logging.getLogger(__name__)

RESTART_WAIT_S = 30.0


def attach_webhooks(
    service: Service, link: Link, settings: Settings, client: Client, store: Store, feed: Feed
) -> None:
    def gateway_url() -> str:
        return settings.public_url or settings.gateway_url() or f"http://127.0.0.1:{settings.http_port}"

    allowed = [ip_network(each) for each in settings.webhook_networks.split(",") if each]
    # The same after a restart, so that it need not wait to take over from itself.
    instance = blake2b(fsencode(f"{socket.gethostname()} {settings.home}"), digest_size=8).hexdigest()
    registry = Registry(link, master_path(settings), allowed)
    couriers = Couriers(registry, Surroundings(link, client, store, feed, allowed, gateway_url, instance))
    service.on_query(AddWebhook, registry.add)
    service.on_query(ListWebhooks, registry.listed)
    service.on_query(RemoveWebhook, couriers.remove)
    service.work.append(couriers.run)


class Couriers:
    def __init__(self, registry: Registry, around: Surroundings) -> None:
        self._registry, self._around = registry, around
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._revision, self._looking = 0, asyncio.Lock()

    async def run(self) -> None:
        try:
            while True:
                await self._look()
                await asyncio.sleep(WATCH_TICK_S)
        finally:
            tasks, self._tasks, self._revision = self._tasks.values(), {}, 0
            await asyncio.gather(*map(cancel_and_wait, tasks))

    async def remove(self, namespace: str, query: RemoveWebhook) -> Webhook:
        removed = await self._registry.remove(namespace, query)
        await self._look()
        return removed

    async def _look(self) -> None:
        try:
            async with self._looking:
                async for hook_id, hook, revision in self._registry.changes(after=self._revision):
                    if hook and hook_id not in self._tasks:
                        self._tasks[hook_id] = asyncio.create_task(self._carry(hook))
                    elif not hook and hook_id in self._tasks:
                        await cancel_and_wait(self._tasks.pop(hook_id))
                    self._revision = revision
        except Refused:
            self._revision = 0  # the broker that comes back may be an older one

    async def _carry(self, hook: Hook) -> None:
        while True:
            try:
                await persist(Courier(hook, self._around).run)
            except Exception:  # whatever it is, the other webhooks and the projection go on
                log.exception(
                    "webhook %s has failed, and starts again in %g s", hook.shown.id, RESTART_WAIT_S
                )
                await asyncio.sleep(RESTART_WAIT_S)
