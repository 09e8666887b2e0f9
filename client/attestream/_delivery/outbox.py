"""A process's unsent events, in memory and in the spool, and the count of what became of them."""

import logging
import sqlite3
import threading
from collections import deque
from collections.abc import Container, Sequence
from itertools import islice
from typing import NamedTuple
from uuid import uuid4

from attestream._client import MAX_BATCH_EVENTS, batches
from attestream._delivery.courier import Fate, home_spool
from attestream._delivery.item import Encoder, Item
from attestream._delivery.spool import Spool
from attestream._link import Unreachable
from attestream._settings import Settings
from attestream_contracts.wire import Rejection

log = logging.getLogger("attestream")


class Stats(NamedTuple):
    """What became of the events that this `Ledger` recorded in this process."""

    recorded: int
    unsent: int
    """In memory or in the spool."""
    refused: int
    dropped: int


class Outbox:
    """Callers only append to `memory`. An event leaves it under `lock`, once it is answered or spooled."""

    def __init__(self, settings: Settings, encoder: Encoder) -> None:
        self._settings, self._encoder = settings, encoder
        self.owner = uuid4().hex[:16]
        self.memory: deque[Item] = deque()
        self.lock = threading.RLock()
        self.spools = [home_spool(settings)]
        self.backlog = self.spools[0].exists
        """The spool may hold events that must go before those in memory."""
        self.spooled = self.refused = self.dropped = 0

    def next_batch(self, held: Container[str]) -> tuple[list[Item], list[bytes]]:
        """The oldest events in memory, which stay there. Those of a held chain join it in the spool."""
        with self.lock:
            while self.memory:
                oldest = self._oldest(MAX_BATCH_EVENTS)
                behind = [item for item in oldest if item.subject in held]
                if not behind:
                    lines = next(batches(map(self._encoder.line, oldest)))
                    return oldest[: len(lines)], lines
                self._to_spool(behind, "an earlier event of its chain is still waiting")
                self._forget(oldest, keep=[item for item in oldest if item.subject not in held])
        return [], []

    def settle(self, items: Sequence[Item], fates: Sequence[Fate], why: str) -> None:
        with self.lock:
            if not self.memory or self.memory[0] is not items[0]:
                return  # they were spilled while they were on their way, and will be answered again
            self._to_spool([item for item, fate in zip(items, fates, strict=True) if fate is Fate.WAITS], why)
            self.refused += fates.count(Fate.REFUSED)
            self._forget(items)

    def spill_if_older(self, moment: float) -> None:
        """Bounds what a kill can lose, unless a caller is waiting, who has been promised nothing yet."""
        with self.lock:
            if self.memory and self.memory[0].at < moment and not self.memory[0].waiter:
                self.spill("the ledger is slow to answer")

    def spill(self, why: str) -> None:
        """Move all of memory to the spool. Those who wait for a receipt are told why."""
        with self.lock:
            items = self._oldest(len(self.memory))
            if self._to_spool(items, why):
                self.backlog = True
            self._forget(items)

    def _oldest(self, count: int) -> list[Item]:
        return list(islice(self.memory, count))  # one step for the interpreter, so no append can interrupt it

    def _forget(self, oldest: Sequence[Item], keep: Sequence[Item] = ()) -> None:
        for _ in oldest:
            self.memory.popleft()
        self.memory.extendleft(reversed(keep))

    def _to_spool(self, items: Sequence[Item], why: str) -> bool:
        kept = [item for item in items if item.type != "run.alive"]  # an old sign of life proves nothing
        if not kept:
            return False
        try:
            self.spools[-1].add(self._settings.namespace, self.owner, kept, self._encoder)
        except (sqlite3.Error, OSError) as error:
            self.fall_back(error).add(self._settings.namespace, self.owner, kept, self._encoder)
        self.spooled += len(kept)
        self.count_losses()
        for item in kept:
            if item.waiter:
                item.answer(Rejection(Unreachable(f"{why}; the event waits in the spool").error))
        return True

    def fall_back(self, error: Exception) -> Spool:
        if self.spools[-1].path:
            log.error(
                "cannot use the spool %s (%s); unsent events stay in memory", self.spools[-1].path, error
            )
            self.spools.append(Spool(None, self._settings.spool_bytes))
        return self.spools[-1]

    def count_losses(self) -> None:
        with self.lock:
            try:
                losses = [spool.collect_losses(self.owner) for spool in self.spools]
                waiting = sum(spool.waiting(self.owner) for spool in self.spools)
            except (sqlite3.Error, OSError):
                return
            dropped = sum(each.dropped for each in losses)
            if dropped and not self.dropped:
                log.error("the spool is full, and events are being dropped; see ATTESTREAM_SPOOL_BYTES")
            self.dropped += dropped
            self.refused += sum(each.refused for each in losses)
            self.spooled = waiting
