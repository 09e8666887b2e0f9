"""The recorder that sends to a real ledger, and its last events at an exit, a signal or a fork."""

import atexit
import math
import operator
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any, NoReturn, TypeVar
from weakref import WeakValueDictionary

from attestream.delivery.critical import is_safe, uninterrupted, when_safe
from attestream.delivery.outbox import Outbox
from attestream.delivery.recorder import (
    TAKEN,
    Item,
    Recorded,
    Recorder,
    Stats,
    on_sender_thread,
    settled,
    uncancellable,
)
from attestream.delivery.worker import Worker
from attestream.transport.link import Unreachable
from attestream.transport.reading import Reader

EXIT_WAIT_S = 2.0
"""How long the end of a process waits for the ledger before it turns to the spool."""
MAX_MEMORY_EVENTS = 50_000
"""A caller that gets this far ahead of the sender writes to the spool itself."""

_FREEZING_HOSTS = (
    "AWS_LAMBDA_FUNCTION_NAME",  # Netlify too
    "FUNCTION_TARGET",  # Google Cloud Functions
    "K_SERVICE",  # Cloud Run and Knative
    "FUNCTIONS_WORKER_RUNTIME",  # Azure Functions
    "VERCEL",
    "__OW_ACTION_NAME",  # OpenWhisk and DigitalOcean
    "FC_FUNCTION_NAME",  # Alibaba
    "SCF_FUNCTIONNAME",  # Tencent
    "FN_FN_ID",  # Oracle
)
"""Variables of hosts that give a process no CPU between one request and the next."""

AnswerT = TypeVar("AnswerT")
_inherited: list[Worker] = []
_senders: "WeakValueDictionary[int, Sender]" = WeakValueDictionary()
_hooked_pid = _exiting_pid = 0


class Sender(Recorder):
    _worker: Worker | None = None
    _retired: Sequence[Worker] = ()
    """They may still be in their last round."""

    def __post_init__(self) -> None:
        if self.handle_sigterm:
            _watch_sigterm()
        super().__post_init__()
        self._may_freeze = any(map(os.environ.get, _FREEZING_HOSTS))
        if known := self._outbox.destination.memory.known_settings(self.settings.namespace):
            self.namespace_settings, self.knows_settings = known, True
        self._start()

    def _begin_process(self) -> None:
        super()._begin_process()
        # Their sockets are the parent's: closing one, even by collecting it, would speak on it.
        _inherited.extend(filter(None, [self._worker, *self._retired]))
        self._worker, self._retired = None, []
        self._outbox = Outbox(self.settings, self.encoder)

    def _start(self) -> Worker | None:
        with self.lock:
            if self._worker and self._worker.lock_type is not threading.Lock:
                self.retire()
            if self._worker is None and _exiting_pid != os.getpid():
                _register(self)
                with suppress(RuntimeError):  # Python is exiting, and starts no thread
                    self._worker = Worker(self, self._outbox, [each.ended for each in self._retired])
            return self._worker

    def is_sending(self) -> bool:
        return bool(self._outbox.memory)

    def listen(self) -> None:
        if self._worker is None:
            self._start()

    def _take(self, item: Item) -> None:
        self._outbox.memory.append(item)
        worker = self._start() if item.waiter or not self._worker else self._worker
        if worker is None or len(self._outbox.memory) > MAX_MEMORY_EVENTS:
            self._outbox.spill("the ledger has not answered in time")
        if worker:
            worker.wake(hurry=item.waiter is not None)

    def _on_worker(self, work: Callable[[Worker], Coroutine[Any, Any, AnswerT]]) -> Future[AnswerT]:
        if on_sender_thread():
            raise Unreachable("a redact hook or a log handler cannot wait for the ledger")
        with self.lock:  # it must not retire before it has the work
            worker = self._start()
            if worker is None:
                raise Unreachable("the process is exiting")
            return worker.submit(work(worker))

    def read(self, reading: Callable[[Reader], Awaitable[AnswerT]]) -> Future[AnswerT]:
        return self._on_worker(lambda worker: worker.read(reading))

    def flush(self, timeout_s: float) -> Future[bool]:
        async def all_stored(worker: Worker) -> bool:
            sent = await worker.flush(timeout_s, through_outage=True)
            return self._none_lost() and sent

        self.flushed_at = self._recorded
        try:
            return self._on_worker(all_stored)
        except Unreachable:
            return settled(self.stats() == (self._recorded, 0, 0, 0))

    def hand_over_if_due(self) -> Recorded:
        # Code that flushed as its last line wants its run's stop to be stored too.
        if not (self._may_freeze or self._recorded == self.flushed_at + 1):
            return TAKEN
        handed_over = uncancellable()
        try:
            job = self._on_worker(lambda worker: worker.hand_over(EXIT_WAIT_S))
        except Unreachable:
            return TAKEN
        job.add_done_callback(lambda _: handed_over.set_result(None))
        return Recorded(handed_over)

    def stats(self) -> Stats:
        box = self._outbox
        return Stats(self._recorded, len(box.memory) + box.spooled, box.refused, box.dropped)

    def last_round(self) -> Future[bool] | None:
        box = self._outbox
        if not (box.memory or box.backlog or box.spooled or box.emptying):
            return None
        with self.lock:
            if worker := self._worker:
                return worker.submit(worker.flush(EXIT_WAIT_S, through_outage=False))
            return self._retired[-1].ended if self._retired else None

    def retire(self) -> None:
        """Let the thread end after one more round. Recording again starts a new one."""
        with self.lock:
            if worker := self._worker:
                self._retired = [*(each for each in self._retired if not each.ended.done()), worker]
                self._worker = None
                worker.retire()

    def close(self) -> None:
        _drain([self])


def _register(sender: Sender) -> None:
    global _hooked_pid
    _senders[id(sender)] = sender
    if not _hooked_pid:
        atexit.register(_at_exit)
        os._exit = partial(_drain_and_exit, os._exit)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_after_fork)
    if _hooked_pid != os.getpid() and (pool := sys.modules.get("multiprocessing.util")):
        _hook_multiprocessing(pool)
        # A child of its fork server imports the main module first, and then forgets every finalizer.
        pool.register_after_fork(pool, _hook_multiprocessing)
    _hooked_pid = os.getpid()


def _hook_multiprocessing(pool: Any) -> None:
    pool.Finalize(None, _at_exit, exitpriority=-100)  # its children leave by os._exit, past atexit


def _registered() -> list[Sender]:
    """A copy made in one step, since another thread may be making a ledger."""
    return [sender for reference in _senders.valuerefs() if (sender := reference())]


def _drain(senders: Sequence[Sender], *, last: bool = False) -> None:
    """Give the ledger a moment to take what is unsent, put the rest in the spool, and retire."""
    global _exiting_pid
    try:
        wait([each for sender in senders if (each := sender.last_round())], EXIT_WAIT_S)
    finally:  # also at a second Ctrl-C
        if last:
            _exiting_pid = os.getpid()  # from here on, an event goes straight to the spool
        for sender in senders:
            sender.retire()
            sender._outbox.save()


def _end(reason: str, summary: str) -> None:
    if _exiting_pid == os.getpid():
        return
    with uninterrupted():  # a SIGTERM now must not begin the wait again
        senders = _registered()
        for sender in senders:
            for run in reversed(sender.watched()):  # children before their parents
                run._abandon(reason, summary)
        _drain(senders, last=True)


def _at_exit() -> None:
    crash = getattr(sys, "last_value", None) if not hasattr(sys, "ps1") else None
    if isinstance(crash, KeyboardInterrupt):
        _end("user_cancelled", "The process was interrupted while the run was open.")
    elif crash:
        _end("error", f"The process ended with {type(crash).__name__} while the run was open.")
    else:
        _end("unknown", "The process exited while the run was open.")


def _drain_and_exit(exit: Callable[[int], NoReturn], status: int) -> NoReturn:
    """In place of `os._exit`, by which workers of Celery, RQ and forking servers leave, past all hooks."""
    status = operator.index(status)
    try:
        if is_safe() and not on_sender_thread():
            _drain(_registered(), last=True)
    finally:
        exit(status)


def _after_fork() -> None:
    """The parent sends what was unsent, keeps its runs alive, and ends them."""
    for sender in _registered():
        sender._begin_process()
        for run in sender.watched():
            run._after_fork()


def _watch_sigterm() -> None:
    """SIGTERM would end the process at once. A handler that is already there still decides what follows."""
    previous = signal.getsignal(signal.SIGTERM)
    is_ours = isinstance(previous, partial) and previous.func is _on_sigterm
    on_main_thread = threading.current_thread() is threading.main_thread()
    if on_main_thread and not is_ours and previous not in (signal.SIG_IGN, None):
        signal.signal(signal.SIGTERM, partial(_on_sigterm, previous))


def _on_sigterm(previous: Any, number: int, frame: FrameType | None) -> None:
    installed = signal.getsignal(number)
    # A later handler that passes the signal on to this one did not mean to end the process by that.
    in_charge = (
        isinstance(installed, partial) and installed.func is _on_sigterm and installed.args == (previous,)
    )
    if callable(previous) or not in_charge or os.getpid() == 1:  # by default, process 1 ignores the signal
        when_safe(_spill_early)
        if callable(previous):
            previous(number, frame)
    else:
        signal.signal(number, lambda *_: None)  # it often comes twice: to the process, and to its group
        when_safe(_terminate)


def _spill_early() -> None:
    for sender in _registered():
        sender._outbox.spill_if_older(math.inf)


def _terminate() -> None:
    try:
        _end("unknown", "The process received SIGTERM.")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
