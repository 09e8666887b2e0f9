"""The deliveries to one webhook. Nothing here is shared, so a dead receiver delays no other.

A message is marked once it is delivered, and the cursor moves only past marked ones. So each is sent at least
once, and neither a restart, a rebuild nor a second instance sends a marked one again.
"""

import asyncio
import logging
import random
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from time import monotonic
from typing import NamedTuple

from cachetools import LRUCache
from msgspec.structs import replace

from attestream.transport.client import Client
from attestream.transport.link import Link
from attestream_contracts.api.queries import GetCheckpoint
from attestream_contracts.errors import Refused
from attestream_contracts.times import format_time
from attestream_contracts.webhooks.alerts import Alert, alarm_of, body_of
from attestream_contracts.webhooks.hooks import Network, read_url
from attestream_projections.runs.changes import alerts_after
from attestream_projections.store import Store
from attestream_services.projector.webhooks import post
from attestream_services.projector.webhooks.registry import Hook
from attestream_services.runtime.feed import Feed
from attestream_services.runtime.jetstream import webhooks as bucket
from attestream_services.runtime.jetstream.log import Log
from attestream_services.runtime.jetstream.notary_record import read_record
from attestream_services.runtime.service import together

log = logging.getLogger(__name__)

TICK_S = 0.25
WATCH_TICK_S = 1.0
FIRST_WAIT_S, MAX_WAIT_S = 1.0, 600.0
SAVE_EVERY_S = 10.0
"""A cursor that is saved late costs a second look at some runs, and no second message."""
TAKEOVER_S = 2 * post.TIMEOUT_S
"""A message that another instance has left unsent for this long is sent from here."""
MAX_REMEMBERED_MARKS = 4096


class Surroundings(NamedTuple):
    link: Link
    client: Client
    store: Store
    feed: Feed
    allowed: list[Network]
    gateway_url: Callable[[], str]
    instance: str


def wait_after(failures: int, asked_s: float) -> float:
    """It doubles, unless the receiver has asked for longer."""
    return min(max(FIRST_WAIT_S * 2 ** min(failures - 1, 20) * random.uniform(1, 1.25), asked_s), MAX_WAIT_S)


class Courier:
    def __init__(self, hook: Hook, around: Surroundings) -> None:
        self._hook, self._around, self._link = hook, around, around.link
        self._slot = bucket.progress_slot(around.link, hook.shown.id)
        self._saved = self._progress = bucket.Progress()
        self._saved_at = monotonic()
        self._delivered: LRUCache[str, bool] = LRUCache(MAX_REMEMBERED_MARKS)

    async def run(self) -> None:
        """An alarm does not wait for the runs: the loss that raises it stops their projection too."""
        self._saved = self._progress = (await self._slot.read())[0] or self._progress
        await together(
            lambda: _repeat(self._tell_of_runs, TICK_S),
            lambda: _repeat(self._keep_cursor, WATCH_TICK_S),
            lambda: _repeat(self._tell_of_alarm, WATCH_TICK_S),
        )

    async def _tell_of_runs(self) -> bool:
        if not self._around.feed.caught_up:
            return False
        hook, after = self._hook, self._progress.position
        with self._around.feed.reading():
            alerts, until = alerts_after(self._around.store.db, hook.namespace, after, hook.shown)
        for alert in alerts:
            await self._deliver(alert)
        if self._progress.position == after:  # or it has been set back meanwhile
            self._progress = replace(self._progress, position=until)
        return until > after

    async def _keep_cursor(self) -> None:
        """A log that has lost its end gives the same positions again."""
        position = self._progress.position
        if (end := await Log(self._link).end()) < position:
            await self._save(position=end)
        elif monotonic() - self._saved_at > SAVE_EVERY_S:
            await self._save()

    async def _tell_of_alarm(self) -> None:
        namespace = self._hook.namespace
        if "alarm" in self._hook.shown.on and namespace in (await read_record(self._link)).record.stopped:
            signed = await self._around.client.ask(namespace, GetCheckpoint())
            if signed.problem:
                await self._deliver(alarm_of(signed.checkpoint, signed.problem, _now()))

    async def _deliver(self, alert: Alert) -> None:
        hook, around, message_id = self._hook, self._around, alert.id_for(self._hook.shown)
        if self._delivered.get(message_id):
            return
        mark = bucket.mark_slot(self._link, message_id)
        body = body_of(alert, hook.shown, hook.namespace, around.gateway_url())
        for attempt in count(1):
            if not await self._claim(mark):
                break
            try:
                await post.post(read_url(hook.url), hook.secret, message_id, body, around.allowed)
            except post.Undelivered as failure:
                if str(failure) != self._progress.problem:
                    log.warning("webhook %s will try again: %s", hook.shown.id, failure)
                with suppress(Refused):
                    await self._save(problem=str(failure))
                await asyncio.sleep(wait_after(attempt, failure.wait_s))
            else:
                self._delivered[message_id] = True  # first, so that a full broker makes no flood of it
                await mark.write(bucket.Mark())
                await self._save(delivered_at=_now(), problem=None)
                break
        self._delivered[message_id] = True

    async def _claim(self, slot: bucket.Slot[bucket.Mark]) -> bool:
        """False if the message has been delivered. Raises `Refused` if another instance is first."""
        ours, patience = bucket.Mark(self._around.instance), monotonic() + TAKEOVER_S
        while True:
            mark, revision = await slot.read()
            if mark in (ours, bucket.Mark()):
                return mark == ours
            if mark is None or monotonic() > patience:
                await slot.write(ours, over=revision)
                return True
            await asyncio.sleep(TICK_S)

    async def _save(self, **changed: object) -> None:
        """What another instance has saved of its deliveries stays."""
        self._progress = replace(self._progress, **changed)
        if self._progress != self._saved:
            stored, revision = await self._slot.read()
            merged = replace(stored or self._progress, **{"position": self._progress.position, **changed})
            await self._slot.write(merged, over=revision)
        self._saved, self._saved_at = self._progress, monotonic()


async def _repeat(step: Callable[[], Awaitable[bool | None]], pause_s: float) -> None:
    """With a pause unless it says that more may be waiting. The service's status tells of an outage."""
    while True:
        more = None
        with suppress(Refused, sqlite3.DatabaseError):
            more = await step()
        await asyncio.sleep(0 if more else pause_s)


def _now() -> str:
    return format_time(datetime.now(UTC))
