"""The background thread that talks to the ledger. Everything here runs on its event loop."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from attestream.delivery.loop import SenderLoop
from attestream.delivery.outbox import Dispatcher, Outbox
from attestream.delivery.recorder import SENDER_THREAD, Item, Recorder, Watched
from attestream.transport.client import Client
from attestream.transport.link import Listener, Subscription, Unreachable
from attestream.transport.reading import Reader, read
from attestream_contracts.api.queries import LATEST, GetRun, GetSettings
from attestream_contracts.api.wire import Receipt
from attestream_contracts.errors import DENIALS, Refused
from attestream_contracts.log.data import Flag

log = logging.getLogger("attestream")

LINGER_S = 0.02
"""How long events gather before they are sent, unless someone is waiting for them."""
TICK_S = 0.1
RETRY_S = 0.25
MAX_MEMORY_AGE_S = 2.0
"""An event that has had no answer for this long is written to the spool."""
SETTINGS_REFRESH_S = 60.0
MAX_RESUBSCRIBE_S = 30.0
"""The longest time between attempts to get notices from a ledger that answers, but gives none."""

AnswerT = TypeVar("AnswerT")


class Worker:
    def __init__(self, recorder: Recorder, outbox: Outbox, retired: Sequence[Future[bool]]) -> None:
        self._recorder, self._outbox, self._retired = recorder, outbox, retired
        self._namespace = recorder.settings.namespace
        self._client = Client.for_user(recorder.settings, "attestream-sdk", patient=False)
        self._dispatcher = Dispatcher(
            self._client, self._namespace, self._on_receipt, recorder.expected_refusals
        )
        self._notices: Subscription | None = None
        self._resubscribe_s = self._resubscribe_at = 0.0
        self._settings_due = 0.0
        self._may_have_missed = True
        """A cancel request may have come while there was no connection."""
        self._cancel_check: asyncio.Task[None] | None = None
        self._jobs: set[Future[Any]] = set()
        self._round_waiters: list[asyncio.Future[Refused | None]] = []
        self._work, self._hurry = asyncio.Event(), asyncio.Event()
        self._woken = self._retiring = self._in_outage = False
        self._warned: str | None = None
        self.ended: Future[bool] = Future()
        self.loop = SenderLoop()
        self.lock_type = threading.Lock
        """gevent and eventlet replace it. Their locks cannot wait for a thread that began before that."""
        self._note_spools()
        threading.Thread(target=self._run, name=SENDER_THREAD, daemon=True).start()

    def _note_spools(self) -> None:
        self._outbox.backlog |= any(spool.exists for spool in self._outbox.spools)

    def submit(self, work: Coroutine[Any, Any, AnswerT]) -> Future[AnswerT]:
        """From any thread, before `retire`. The worker stays until the work is done."""
        job = asyncio.run_coroutine_threadsafe(work, self.loop)
        self._jobs.add(job)
        job.add_done_callback(self._job_done)
        return job

    def _job_done(self, job: Future[Any]) -> None:
        self._jobs.discard(job)
        if self._retiring:
            self.wake(hurry=True)

    def wake(self, *, hurry: bool = False) -> None:
        """From any thread. Only the first event of a batch pays for the system call."""
        if hurry or not self._woken:
            self._woken = True
            with suppress(RuntimeError):  # it has retired
                self.loop.call_soon_threadsafe(self._wake, hurry)

    def retire(self) -> None:
        self._retiring = True
        self.wake(hurry=True)

    def _wake(self, hurry: bool) -> None:
        self._work.set()
        if hurry:
            self._hurry.set()

    def _run(self) -> None:
        try:
            self.loop.serve(self._serve())
        finally:
            self.ended.set_result(True)

    async def _serve(self) -> None:
        ticking = asyncio.create_task(self._tick())
        # One worker at a time: each knows only its own holds, and would clear the backlog for the other.
        for ended in self._retired:
            await asyncio.shield(asyncio.wrap_future(ended))
            self._note_spools()
        self._wake(hurry=True)
        async with self._client:
            last = False
            while not last:
                await self._work.wait()
                with suppress(TimeoutError):
                    async with asyncio.timeout(RETRY_S if self._in_outage else LINGER_S):
                        await self._hurry.wait()
                self._work.clear()
                self._hurry.clear()
                self._woken, last = False, self._retiring and not self._jobs
                await self._round()
            if self._notices:
                await self._notices.close()
        ticking.cancel()

    async def _round(self) -> None:
        waiters, self._round_waiters, outage = self._round_waiters, [], None
        try:
            await self._connect()
            await self._deliver()
        except Exception as error:
            outage = error if isinstance(error, Refused) else Unreachable(f"the sender failed: {error!r}")
            self._recorder.stop_waiting_for_settings()
            self._outbox.spill(outage.message)
            self._outbox.backlog |= bool(self._outbox.spooled)
            self._settings_due, self._may_have_missed = 0.0, True  # asking for them shows when it is back
            self._resubscribe_s = self._resubscribe_at = 0.0
        self._in_outage = outage is not None
        self._warn(outage if self._outbox.spooled else None)
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(outage)

    def _warn(self, outage: Refused | None) -> None:
        until = "they are let in" if outage and outage.code in DENIALS else "the ledger is back"
        if outage and until != self._warned:
            log.warning("events go to the spool until %s: %s", until, outage)
        self._warned = until if outage else None

    async def _deliver(self) -> None:
        """Offer the ledger all that was recorded before this call. Later events may wait for the next."""
        outbox, dispatcher = self._outbox, self._dispatcher
        left = len(outbox.memory)
        while True:
            if outbox.backlog or dispatcher.due:
                await self._empty_spool()
            items, lines = outbox.next_batch(dispatcher.holds) if left > 0 else ([], [])
            if items:
                left -= len(items)
                await self._send(items, lines)
            elif not outbox.backlog:
                return

    async def _empty_spool(self) -> None:
        outbox = self._outbox
        with outbox.lock:  # before, not after: another thread may add to the spool meanwhile
            outbox.emptying, outbox.backlog = True, False
        try:
            await self._dispatcher.empty(outbox.spools, outbox.destination)
        except BaseException:
            outbox.backlog = True
            raise
        finally:
            outbox.emptying = False
        outbox.count_losses()

    async def _send(self, items: list[Item], lines: list[bytes]) -> None:
        answers = await self._dispatcher.send(items, lines)
        self._outbox.settle(items, answers.waiting, len(answers.refused))
        for item, result in zip(items, answers.results, strict=True):
            item.answer(result)
        self._dispatcher.hold_waiting(answers, {})

    async def _connect(self) -> None:
        listened_before = self._notices is not None or bool(self._resubscribe_s)
        if not self._listening:
            # Subscribe first and ask second, so that no cancel request falls between the two.
            await self._listen()
            self._settings_due, self._may_have_missed = 0.0, True
        if time.monotonic() >= self._settings_due:
            self._settings_due = time.monotonic() + SETTINGS_REFRESH_S  # first, so that a notice can undo it
            settings = await self._client.ask(self._namespace, GetSettings())
            destination = self._outbox.destination
            destination.memory.remember_settings(self._namespace, settings)
            self._recorder.learn_settings(settings)
            if await destination.identify(self._client, self._namespace):
                self._note_spools()
        if self._may_have_missed:
            self._may_have_missed = False
            self._ask_for_missed_cancels(after_outage=listened_before or self._in_outage)

    @property
    def _listening(self) -> bool:
        return bool(self._notices and not self._notices.ended) or time.monotonic() < self._resubscribe_at

    async def _listen(self) -> None:
        """Events flow without notices, as at a gateway's limit. An outage shows in the next request."""
        if self._notices:
            await self._notices.close()
        try:
            listener = Listener(self._recorder.cancel, self._on_settings)
            self._notices, self._resubscribe_s = await self._client.subscribe(self._namespace, listener), 0.0
        except Refused as refusal:
            log.debug("no notices: %s", refusal)
            self._resubscribe_s = min(MAX_RESUBSCRIBE_S, 2 * self._resubscribe_s or RETRY_S)
            self._resubscribe_at = time.monotonic() + self._resubscribe_s

    def _ask_for_missed_cancels(self, *, after_outage: bool) -> None:
        runs = self._recorder.watched()
        for run in runs if after_outage else ():
            run._keep_alive()  # its receipt says whether a cancel was requested
        if self._cancel_check:
            self._cancel_check.cancel()
        unleased = [run for run in runs if not run._lease_s]
        self._cancel_check = asyncio.create_task(self._check_cancels(unleased))

    async def _check_cancels(self, runs: list[Watched]) -> None:
        """About runs that others keep alive. The projection may come back later than the ledger."""
        for run in runs:
            while run in self._recorder.runs.get(run._id, ()):
                try:
                    view = await self._client.ask(self._namespace, GetRun(run=run._id, after=LATEST))
                    if view.cancel:
                        run._on_cancel(view.cancel)
                    break
                except Refused as refusal:
                    if not refusal.retryable:
                        break
                await asyncio.sleep(RETRY_S)

    def _on_settings(self) -> None:
        self._settings_due = 0.0
        self._wake(hurry=True)

    def _on_receipt(self, receipt: Receipt) -> None:
        run_id = receipt.subject.removeprefix("run/")
        self._recorder.note_stored(run_id)
        if receipt.cancel_requested:
            self._recorder.cancel(run_id)
        if Flag.LATE in receipt.flags:  # someone else has stopped it
            for run in self._recorder.runs.get(run_id, ()):
                run._lease_s = None

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            now, outbox = time.time(), self._outbox
            for run in self._recorder.watched():
                if run._lease_s and abs(now - run._last_event) > run._lease_s / 3:
                    run._keep_alive()
            outbox.spill_if_older(now - MAX_MEMORY_AGE_S)
            listening = self._listening and time.monotonic() < self._settings_due
            if outbox.backlog or self._dispatcher.due or (self._recorder.runs and not listening):
                self._work.set()

    def _next_round(self) -> asyncio.Future[Refused | None]:
        """Done when a round that began after this call has ended, with its outage if it met one."""
        self._round_waiters.append(self.loop.create_future())
        self._wake(hurry=True)
        return self._round_waiters[-1]

    async def flush(self, timeout_s: float, *, through_outage: bool) -> bool:
        """Whether nothing is left unsent."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while True:
                    await self._next_round()
                    if self._outbox.spooled:
                        self._outbox.count_losses()  # another process may have sent them
                    if not self._outbox.spooled or not through_outage:
                        return not self._outbox.spooled
                    await asyncio.sleep(RETRY_S)
        return not (self._outbox.memory or self._outbox.spooled)

    async def hand_over(self, timeout_s: float) -> None:
        """Leave nothing in memory. The first attempt may only find that a thawed connection is dead."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                if await self._next_round():
                    await self._next_round()
        self._outbox.spill("the ledger has not answered in time")

    async def read(self, reading: Callable[[Reader], Awaitable[AnswerT]]) -> AnswerT:
        outage = await self._next_round()
        # A token that may only read is not held up by what other processes have left in the spool.
        if outage and (outage.code not in DENIALS or self._outbox.spooled):
            raise outage
        return await reading(lambda query: read(self._client, self._namespace, replace(query, after=LATEST)))
