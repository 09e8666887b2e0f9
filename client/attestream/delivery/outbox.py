"""Unsent events: where they wait, how they are sent, and what becomes of each once it is answered."""

import asyncio
import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Generic, NamedTuple, TypeVar
from uuid import uuid4

from attestream.delivery.critical import holding
from attestream.delivery.destination import Destination
from attestream.delivery.recorder import Encoder, Item
from attestream.delivery.reused_ids import redirected
from attestream.delivery.spool import MAX_AGE_S, Spool, Spooled
from attestream.transport.client import MAX_BATCH_EVENTS, Client, batches
from attestream.transport.link import Unreachable
from attestream.transport.settings import Settings
from attestream_contracts.api.wire import Receipt, Rejection, Result
from attestream_contracts.errors import DENIALS, Code, Error, Refused, quoted

log = logging.getLogger("attestream")

MAX_SPILLED_EVENTS = 5000
"""In one write to the spool, so that no lock is held for long."""

FIRST_HOLD_S = 0.1
MAX_HOLD_S = 30.0
SPOOL_POLL_S = 0.5
MAX_REMEMBERED = 10_000

EventT = TypeVar("EventT", bound=Item | Spooled)
_OUTAGES = (Code.UNAVAILABLE, Code.OVERLOADED, Code.STORAGE_FULL)


class Outbox:
    """Callers only append to `memory`. An event leaves it under `lock`, once it is answered or spooled.

    `memory` is a list because taking and replacing a slice are single steps, which no append can interrupt.
    """

    def __init__(self, settings: Settings, encoder: Encoder) -> None:
        self._settings, self._encoder = settings, encoder
        self.destination = Destination(settings)
        self.owner = uuid4().hex[:16]
        self.memory: list[Item] = []
        self.lock = threading.RLock()
        self.spools = [home_spool(settings)]
        """The home's, and after it one in memory for as long as the home's cannot be written."""
        self.backlog = False
        """The spool may hold events that must go before those in memory."""
        self.emptying = False
        """The backlog is being sent."""
        self.spooled = self.refused = self.dropped = 0

    def next_batch(self, held: Container[str]) -> tuple[list[Item], list[bytes]]:
        """The oldest events in memory, which stay there. Those of a held chain join it in the spool."""
        with self.lock:
            while self.memory and not self.backlog:
                oldest = self.memory[:MAX_BATCH_EVENTS]
                behind = [item for item in oldest if item.subject in held]
                if not behind:
                    lines = next(batches(map(self._encoder.line, oldest)))
                    return oldest[: len(lines)], lines
                self._to_spool(behind, "an earlier event of its chain is still waiting")
                self.memory[: len(oldest)] = [item for item in oldest if item.subject not in held]
        return [], []

    def settle(self, items: Sequence[Item], waiting: Sequence[Item], refused: int) -> None:
        """Take an answered batch out of memory. Those of it that must wait go to the spool."""
        with self.lock:
            if not self.memory or self.memory[0] is not items[0]:
                return  # they were spilled while they were on their way, and will be answered again
            self._to_spool(waiting, "the ledger cannot store it now")
            self.refused += refused
            del self.memory[: len(items)]

    def spill_if_older(self, moment: float) -> None:
        """Bounds what a kill can lose, unless a caller is waiting, who has been promised nothing yet."""
        if any(item.at < moment and not item.waiter for item in self.memory[:1]):
            self.spill("the ledger is slow to answer")

    def spill(self, why: str) -> None:
        """Move memory to the spool. Those who wait for a receipt are told why."""
        try:
            for _ in range(0, len(self.memory), MAX_SPILLED_EVENTS):
                with holding(self.lock):
                    items = self.memory[:MAX_SPILLED_EVENTS]
                    self.backlog |= self._to_spool(items, why)
                    del self.memory[: len(items)]
        except TimeoutError as error:
            log.error("cannot write %d events to the spool: %s", len(self.memory), error)

    def save(self) -> None:
        """The process may be about to end."""
        self.spill("the ledger has not answered in time")
        if len(self.spools) > 1:
            try:
                with holding(self.lock):
                    self._return_to_disk()
            except (sqlite3.Error, OSError) as error:
                if self.spooled:
                    log.error("%d unsent events will end with this process: %s", self.spooled, error)

    def _to_spool(self, items: Sequence[Item], why: str) -> bool:
        kept = [item for item in items if item.type != "run.alive"]  # an old sign of life proves nothing
        if not kept:
            return False
        try:
            self._return_to_disk()
            self.spools[0].add(
                self.destination.label, self._settings.namespace, self.owner, kept, self._encoder
            )
        except (sqlite3.Error, OSError) as error:
            if len(self.spools) == 1:
                home = self.spools[0]
                log.error("cannot use the spool %s (%s); unsent events stay in memory", home.path, error)
                self.spools = [home, Spool(None, self._settings.spool_bytes)]
            self.spools[1].add(
                self.destination.label, self._settings.namespace, self.owner, kept, self._encoder
            )
        self.spooled += len(kept)
        self.count_losses()
        for item in kept:
            if item.waiter:
                item.answer(Rejection(Unreachable(f"{why}; the event waits in the spool").error))
        return True

    def _return_to_disk(self) -> None:
        if len(self.spools) > 1:
            self.spools[0].absorb(self.spools[1])
            self.spools, self.backlog = self.spools[:1], True

    def count_losses(self) -> None:
        with self.lock:
            waiting = 0
            for spool in self.spools:
                try:
                    account = spool.account(self.owner)
                except (sqlite3.Error, OSError):
                    if spool.written:  # what lies there cannot be counted, and must not pass for stored
                        return
                    continue
                if account.dropped and not self.dropped:
                    log.error("the spool is full, and events are being dropped; see ATTESTREAM_SPOOL_BYTES")
                self.dropped += account.dropped
                self.refused += account.refused
                waiting += account.waiting
            self.spooled = waiting


class Answers(NamedTuple, Generic[EventT]):
    """The ledger's result for each event of a request, and the events by what becomes of them."""

    results: list[Result]
    stored: list[EventT]
    refused: list[EventT]
    waiting: list[EventT]


class _Hold(NamedTuple):
    until: float
    length_s: float


class Dispatcher:
    """A chain that waits, for its start or its parent, is held back without holding back any other."""

    def __init__(
        self,
        client: Client,
        namespace: str,
        on_receipt: Callable[[Receipt], None],
        expected_refusals: Container[tuple[str, str]] = (),
    ) -> None:
        self._client, self._namespace, self._on_receipt = client, namespace, on_receipt
        self._expected_refusals = expected_refusals
        self.holds: dict[str, _Hold] = {}
        self._never_starting: set[Hashable] = set()
        self._logged: set[Hashable] = set()

    async def send(self, events: Sequence[EventT], lines: Sequence[bytes]) -> Answers[EventT]:
        """Raises `Refused` only for what is worth trying again, if only with another token."""
        results = await self._append(lines)
        again = dict(enumerate(lines))
        while again := _to_send_again(events, again, results):
            for index, result in zip(again, await self._append(list(again.values())), strict=True):
                results[index] = result
        answers = Answers[EventT](results, [], [], [])
        for event, result in zip(events, results, strict=True):
            if isinstance(result, Receipt):
                self._on_receipt(result)
                answers.stored.append(event)
            else:
                (answers.waiting if self._waits(event, result.error) else answers.refused).append(event)
        return answers

    async def _append(self, lines: Sequence[bytes]) -> list[Result]:
        try:
            return await self._client.append(self._namespace, b"\n".join(lines))
        except Refused as refusal:
            if refusal.retryable or refusal.code in DENIALS:
                raise
            return [Rejection(refusal.error)] * len(lines)

    def _waits(self, event: Item | Spooled, error: Error) -> bool:
        can_wait = not event.waiter if isinstance(event, Item) else time.time() - event.at < MAX_AGE_S
        may_pass = error.retryable and event.subject not in self._never_starting
        if error.code in _OUTAGES or (may_pass and can_wait):
            return True
        if event.type == "run.started" and error.code != Code.RUN_ALREADY_STARTED:
            _remember(self._never_starting, event.subject)
        refusal = event.subject, error.code
        if refusal not in self._expected_refusals and _remember(self._logged, refusal):
            log_refusal(event.type, event.subject, error)
        return False

    def hold_waiting(self, answers: Answers[EventT], released: Mapping[str, _Hold]) -> None:
        """Once the answers have been acted on. Raises `Refused` if one of them tells of an outage."""
        for result in answers.results:
            if isinstance(result, Rejection) and result.error.code in _OUTAGES:
                raise Refused(result.error.code, result.error.message)
        for subject in {event.subject for event in answers.waiting}:
            self._hold(subject, released)

    def _hold(self, subject: str, released: Mapping[str, _Hold]) -> None:
        length = min(MAX_HOLD_S, released[subject].length_s * 1.5) if subject in released else FIRST_HOLD_S
        self.holds[subject] = _Hold(time.monotonic() + length, length)

    @property
    def due(self) -> bool:
        return any(hold.until <= time.monotonic() for hold in self.holds.values())

    async def empty(self, spools: Sequence[Spool], destination: Destination) -> None:
        """Go through the spools once, in order. Raises `Refused` at an outage."""
        due = [subject for subject, hold in self.holds.items() if hold.until <= time.monotonic()]
        released = {subject: self.holds.pop(subject) for subject in due}
        labels = destination.labels_taken()
        for spool in spools:
            try:
                after = 0
                while events := spool.take(labels, self._namespace, after, self.holds):
                    answers = await self.send(events, [event.line for event in events])
                    spool.remove(answers.stored, answers.refused)
                    self.hold_waiting(answers, released)
                    after = events[-1].number
            except (sqlite3.Error, OSError) as error:  # it must not keep newer events from the ledger
                if _remember(self._logged, (str(spool.path), str(error))):
                    log.error("cannot send from the spool %s: %s", spool.path, error)
                self._hold(str(spool.path), released)  # it is tried again as a waiting chain is


def _to_send_again(
    events: Sequence[Item | Spooled], sent: Mapping[int, bytes], results: Sequence[Result]
) -> dict[int, bytes]:
    """By index: the lines that a reused id has changed, and those that failed only for coming after one."""
    again, moved = {}, set()
    for index, line in sent.items():
        if isinstance(result := results[index], Rejection):
            if changed := redirected(events[index], line, result.error):
                again[index] = changed
                moved.add(events[index].subject)
            elif result.error.retryable and events[index].subject in moved:
                again[index] = line
    return again


def log_refusal(event_type: str, subject: str, error: Error) -> None:
    chain = quoted(subject)
    log.error("the ledger refused a %s on %s: %s [%s]", event_type, chain, error.message, error.code)


def _remember(memory: set[Hashable], item: Hashable) -> bool:
    """Give whether it is new."""
    if new := item not in memory:
        if len(memory) >= MAX_REMEMBERED:
            memory.clear()
        memory.add(item)
    return new


def home_spool(settings: Settings) -> Spool:
    return Spool(settings.client_paths.spool_file, settings.spool_bytes)


async def deliver_spool(settings: Settings) -> None:
    """Send what the processes of a home leave in its spool for its own ledger, for ever."""
    spool, trouble = home_spool(settings), None
    destination = Destination(settings.changed(url=None, token=None, nats_url=None))
    async with Client(settings, "attestream-spool") as client:
        dispatcher_of = cache(lambda namespace: Dispatcher(client, namespace, lambda _: None))
        while True:
            try:
                for namespace in spool.unsent():
                    with suppress(Refused):
                        await client.link()  # what has been taken can no longer make room for a stop
                        if not destination.ledger_id:
                            await destination.identify(client, namespace)
                        await dispatcher_of(namespace).empty([spool], destination)
            except (sqlite3.Error, OSError) as error:
                if trouble != (trouble := str(error)):
                    log.warning("cannot read the spool %s: %s", spool.path, error)
            await asyncio.sleep(SPOOL_POLL_S)
