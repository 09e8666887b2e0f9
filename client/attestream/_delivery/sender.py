"""The recorder that sends to a real ledger, as its callers' threads see it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from time import time as now
from typing import Any, TypeVar

from attestream import _known_settings
from attestream._delivery import process
from attestream._delivery.item import Encoder, Item
from attestream._delivery.outbox import Outbox, Stats
from attestream._delivery.worker import Worker
from attestream._link import Unreachable
from attestream._recorder import Reader, Recorder
from attestream._settings import Settings
from attestream_contracts.wire import Receipt

MAX_MEMORY_EVENTS = 50_000
"""A caller that gets this far ahead of the sender writes to the spool itself."""

AnswerT = TypeVar("AnswerT")
_inherited: list[Worker] = []


class Sender(Recorder):
    def __init__(self, settings: Settings, encoder: Encoder, *, strict: bool) -> None:
        self._worker: Worker | None = None
        super().__init__(settings, encoder, strict=strict)
        self.namespace_settings = _known_settings.last_seen(settings.paths, settings.namespace)
        self._start()

    def _begin_process(self) -> None:
        super()._begin_process()
        if self._worker:  # its socket is the parent's: closing it, even by collecting it, would speak on it
            _inherited.append(self._worker)
        self._worker = None
        self._outbox = Outbox(self.settings, self.encoder)
        self._recorded = self._lost_before = 0

    def after_fork(self) -> None:
        """The parent sends what was unsent, keeps its runs alive, and ends them."""
        self._begin_process()
        for run in self.watched():
            run._lease_s = None

    def _start(self) -> Worker | None:
        with self.lock:
            if self._worker is None and not process.exiting():
                process.enrol(self)
                with suppress(RuntimeError):  # Python is exiting, and starts no thread
                    self._worker = Worker(self, self._outbox)
            return self._worker

    def put(
        self,
        type: str,
        subject: str,
        data: dict[str, Any],
        private: Sequence[str] = (),
        *,
        wait: bool = False,
        time: str | None = None,
    ) -> Future[Receipt] | None:
        item = Item(type, subject, data, self.next_id(), now(), private, time)
        if wait:
            item.waiter = Future()
            item.waiter.set_running_or_notify_cancel()  # the event goes out even if its caller gives up
        self._recorded += 1
        self._outbox.memory.append(item)
        worker = self._worker or self._start()
        if worker is None or len(self._outbox.memory) > MAX_MEMORY_EVENTS:
            self.spill()
        if worker:
            worker.wake(hurry=wait)
        return item.waiter

    def _on_worker(self, work: Callable[[Worker], Coroutine[Any, Any, AnswerT]]) -> Future[AnswerT]:
        worker = self._worker or self._start()
        if worker is None:
            raise Unreachable("the process is exiting")
        return asyncio.run_coroutine_threadsafe(work(worker), worker.loop)

    def read(self, reading: Callable[[Reader], Awaitable[AnswerT]]) -> Future[AnswerT]:
        return self._on_worker(lambda worker: worker.read(reading))

    def flush(self, timeout_s: float) -> Future[bool]:
        async def all_stored(worker: Worker) -> bool:
            sent = await worker.flush(timeout_s, through_outage=True)
            before, self._lost_before = self._lost_before, self._outbox.refused + self._outbox.dropped
            return sent and before == self._lost_before

        try:
            return self._on_worker(all_stored)
        except Unreachable:
            unsent: Future[bool] = Future()
            unsent.set_result(not self._outbox.spooled)
            return unsent

    def stats(self) -> Stats:
        box = self._outbox
        return Stats(self._recorded, len(box.memory) + box.spooled, box.refused, box.dropped)

    def last_round(self, timeout_s: float) -> Future[bool] | None:
        worker = self._worker
        if worker is None or not (self._outbox.memory or self._outbox.backlog):
            return None
        return asyncio.run_coroutine_threadsafe(worker.flush(timeout_s, through_outage=False), worker.loop)

    def spill(self) -> None:
        self._outbox.spill("the ledger has not answered in time")

    def retire(self) -> None:
        """Let the thread end after one more round. Recording again starts a new one."""
        worker, self._worker = self._worker, None
        if worker:
            worker.retire()

    def close(self) -> None:
        process.hand_over([self])
        self.retire()
