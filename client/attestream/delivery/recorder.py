"""A recorded event, the one way in which it becomes bytes, and what a run needs from whatever takes it."""

import asyncio
import itertools
import json
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Generator, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from time import time as now
from typing import Any, NamedTuple, Protocol, TypeVar
from uuid import uuid4
from weakref import WeakValueDictionary

from attestream.transport.link import as_exception
from attestream.transport.reading import Reader
from attestream.transport.settings import Settings
from attestream_contracts.api.wire import Receipt, Result
from attestream_contracts.capture import capture
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import MAX_ATTACHMENT_BYTES, MIB
from attestream_contracts.log.attachments import ATTACHABLE
from attestream_contracts.log.data import NamespaceSettings
from attestream_contracts.log.subjects import NAME_RULE, is_name
from attestream_contracts.masking import mask_fields
from attestream_contracts.runs.events import CancelRequest
from attestream_contracts.runs.reuse import MARK_CHARS
from attestream_contracts.times import format_time

log = logging.getLogger("attestream")

Redact = Callable[[dict[str, Any]], dict[str, Any] | None]
"""Takes an event with `type`, `subject` and `data`. Changes its `data` in place, or returns a new event."""

WITHHELD = "[withheld: the redact hook failed]"
_REFERENCES = ("parent", "profile", "step_id", "approval", "approval_id", "call_id")
_FREE_TEXT = frozenset({*ATTACHABLE, "name", "error", "old_value", "new_value"})

SENDER_THREAD = "attestream-sender"
SETTINGS_WAIT_S = 2.0
"""How long the first model call of a process waits to learn which models are blocked."""

AnswerT = TypeVar("AnswerT")


@dataclass(slots=True, eq=False)
class Item:
    type: str
    subject: str
    data: dict[str, Any]
    """Already captured: nothing else refers to it."""
    id: str
    at: float
    private: Sequence[str] | None = None
    time: str | None = None
    """When it happened, if that is not `at`, when it was recorded."""
    waiter: Future[Receipt] | None = None
    line: bytes | None = None

    def answer(self, result: Result) -> None:
        if self.waiter is None or self.waiter.done():
            return
        if isinstance(result, Receipt):
            self.waiter.set_result(result)
        else:
            self.waiter.set_exception(as_exception(result.error))


@dataclass(frozen=True)
class Encoder:
    """Runs off the caller's thread, and before a byte reaches the network or the spool."""

    source: str
    mask: bool
    redact: Redact | None

    def __post_init__(self) -> None:
        if not isinstance(self.source, str) or not is_name(self.source):
            raise ValueError(f"source must be {NAME_RULE}")

    def line(self, item: Item) -> bytes:
        if item.line is None:
            item.line, item.data = self._encode(item), {}
        return item.line

    def as_stored(self, type: str, subject: str, data: dict[str, Any]) -> dict[str, Any]:
        """Masked and redacted, to be compared with what has been recorded."""
        return dict(json.loads(self._encode(Item(type, subject, capture(data), "", now())))["data"])

    def _encode(self, item: Item) -> bytes:
        data = item.data
        if self.mask:
            data, touched = mask_fields(data, _REFERENCES)
            if touched and item.type.startswith("run."):
                data["masked"] = touched
        if self.redact and data:
            data = _redacted(self.redact, item, data)
        time = item.time or format_time(datetime.fromtimestamp(item.at, UTC))
        event = {"type": item.type, "subject": item.subject, "id": item.id, "source": self.source}
        head = {**event, "time": time, **({} if item.private is None else {"private": item.private})}
        line = encode({**head, "data": data})
        return line if len(line) <= MAX_ATTACHMENT_BYTES else encode({**head, "data": _fitted(data)})


def _redacted(redact: Redact, item: Item, data: dict[str, Any]) -> dict[str, Any]:
    event = {"type": item.type, "subject": item.subject, "data": capture(data)}
    try:
        return dict(capture(dict((redact(event) or event)["data"])))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # even `sys.exit` in the hook must not end the sender
        # Fail closed: the event stays, so that the run is whole, and what the hook might have removed goes.
        raised = type(error).__name__
        log.error("the redact hook raised %s on a %s, whose content is withheld", raised, item.type)
        return {name: _withheld(item.type, name, value) for name, value in data.items()}


def _withheld(event_type: str, name: str, value: Any) -> Any:
    if name in ("labels", "missing", "evidence_refs"):
        return None
    is_free_text = name in _FREE_TEXT or (name == "reason" and event_type != "run.stopped")
    return WITHHELD if is_free_text or event_type.startswith("x.") else value


def _fitted(data: dict[str, Any]) -> dict[str, Any]:
    """A value that the ledger would refuse must not take its event, which may be a stop, along."""
    note = f"<not captured: over {MAX_ATTACHMENT_BYTES // MIB} MiB>"
    return data | {name: note for name, value in data.items() if len(encode(value)) > MAX_ATTACHMENT_BYTES}


class Stats(NamedTuple):
    """What became of the events that this `Ledger` recorded in this process."""

    recorded: int
    unsent: int
    """In memory or in the spool."""
    refused: int
    dropped: int


class Watched(Protocol):
    """An open run, as the sender sees it."""

    _id: str
    _lease_s: float | None
    """None where another process keeps the run alive."""
    _last_event: float

    def _on_cancel(self, request: CancelRequest | None = None) -> None: ...
    def _after_fork(self) -> None: ...
    def _rename(self, run_id: str) -> None: ...
    def _keep_alive(self) -> None: ...
    def _abandon(self, reason: str, summary: str) -> None: ...


def settled(answer: AnswerT) -> Future[AnswerT]:
    future: Future[AnswerT] = Future()
    future.set_result(answer)
    return future


def uncancellable() -> Future[Any]:
    """Its work goes on even if one who waits for it gives up."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def on_sender_thread() -> bool:
    """Users' code runs there too: hooks, log handlers and finalizers. It must not wait for itself."""
    return threading.current_thread().name == SENDER_THREAD


class Recorded:
    """An event has been taken. Awaiting it is optional, and on a strict ledger waits for its receipt."""

    __slots__ = ("_receipt", "_seen")

    def __init__(self, receipt: Future[Any] | None) -> None:
        self._receipt = receipt
        self._seen = False

    def __await__(self) -> Generator[Any, None, None]:
        if self._receipt is None or self._receipt.done():
            self._wait()
        elif not self._seen:
            waiting = asyncio.wrap_future(self._receipt)
            try:
                yield from waiting
            finally:
                self._seen = not waiting.cancelled()

    def _wait(self) -> None:
        if self._receipt is not None and not self._seen:
            self._seen = True
            if self._receipt.done() or not on_sender_thread():
                self._receipt.result()

    @property
    def _is_settled(self) -> bool:
        receipt = self._receipt
        return receipt is None or self._seen or (receipt.done() and receipt.exception() is None)


TAKEN = Recorded(None)


@dataclass(eq=False)
class Recorder:
    settings: Settings
    encoder: Encoder
    strict: bool
    blocking: bool
    """Its callers wait for a strict ledger's receipts at once, and await nothing."""
    handle_sigterm: bool

    start_wait_s = 3.0
    """How long `attach` waits for a start that another process has recorded and may not have sent yet."""

    def __post_init__(self) -> None:
        self.namespace_settings = NamespaceSettings()
        self.knows_settings = False
        self.runs: dict[str, list[Watched]] = {}
        self.marked: WeakValueDictionary[str, Watched] = WeakValueDictionary()
        """By their marks, the runs whose ids may turn out to be taken."""
        self.expected_refusals: set[tuple[str, str]] = set()
        """The chain and the code of each that is no fault, and so is not logged."""
        self._begin_process()

    def _begin_process(self) -> None:
        """What a forked child must not share with its parent."""
        self.pid = os.getpid()
        self.lock = threading.RLock()
        """Makes a run's check of its bounds and the event that follows one step."""
        self._prefix, self._serials = uuid4().hex[:16], itertools.count(1)
        self._recorded = self._lost_before = 0
        self.flushed_at = -1
        """How many events had been recorded at the last flush."""
        self._settings_asked, self._awaits_settings = uncancellable(), True

    def learn_settings(self, settings: NamespaceSettings) -> None:
        self.namespace_settings, self.knows_settings = settings, True
        self.stop_waiting_for_settings()

    def stop_waiting_for_settings(self) -> None:
        self._awaits_settings = False
        with suppress(InvalidStateError):
            self._settings_asked.set_result(None)

    def wait_for_settings(self) -> None:
        """Until the ledger has first answered or failed to. Only one wait of a process takes any time."""
        if self._awaits_settings and not on_sender_thread():
            self.listen()
            wait([self._settings_asked], SETTINGS_WAIT_S)
            self.stop_waiting_for_settings()

    async def await_settings(self) -> None:
        if self._awaits_settings:
            self.listen()
            await asyncio.wait([asyncio.wrap_future(self._settings_asked)], timeout=SETTINGS_WAIT_S)
            self.stop_waiting_for_settings()

    def next_id(self) -> str:
        return f"{self._prefix}-{next(self._serials)}"

    def watch(self, run: Watched) -> None:
        with self.lock:
            self.runs[run._id] = [*self.runs.get(run._id, ()), run]

    def unwatch(self, run: Watched) -> None:
        with self.lock:
            self.runs[run._id] = [other for other in self.runs.get(run._id, ()) if other is not run]
            if not self.runs[run._id]:
                del self.runs[run._id]

    def note_stored(self, run_id: str) -> None:
        """An id that ends with a run's mark is the one under which that run is being recorded."""
        if run := self.marked.get(run_id[-MARK_CHARS:]):
            with self.lock:
                del self.marked[run_id[-MARK_CHARS:]]
                is_open = run in self.runs.get(run._id, ())
                self.unwatch(run)
                run._rename(run_id)
                if is_open:
                    self.watch(run)

    def watched(self) -> list[Watched]:
        return [run for runs in list(self.runs.values()) for run in runs]

    def cancel(self, run_id: str, request: CancelRequest | None = None) -> None:
        for run in self.runs.get(run_id, ()):
            run._on_cancel(request)

    def is_sending(self) -> bool:
        """Whether some event is neither answered nor spooled."""
        return False

    def listen(self) -> None:
        """Make sure that a cancel request can arrive, although nothing is being recorded."""

    def put(
        self,
        type: str,
        subject: str,
        data: dict[str, Any],
        private: Sequence[str] | None = None,
        *,
        wait: bool = False,
        time: str | None = None,
        marks: str = "",
    ) -> Recorded:
        """Take an event, whose data has been captured. With `wait`, its receipt can be waited for."""
        item = Item(type, subject, data, self.next_id() + marks, now(), private, time)
        if wait:
            item.waiter = uncancellable()
        self._recorded += 1
        self._take(item)
        return Recorded(item.waiter) if wait else TAKEN

    def waited(self, recorded: Recorded) -> Recorded:
        if recorded is not TAKEN and self.blocking:
            recorded._wait()
        return recorded

    def hand_over_if_due(self) -> Recorded:
        """After the last event of an outermost run: what to wait for, if this process may not run on."""
        return TAKEN

    def _none_lost(self) -> bool:
        """Since it was last asked."""
        stats = self.stats()
        before, self._lost_before = self._lost_before, stats.refused + stats.dropped
        return before == self._lost_before

    def _take(self, item: Item) -> None:
        raise NotImplementedError

    def read(self, reading: Callable[[Reader], Awaitable[AnswerT]]) -> Future[AnswerT]:
        """Run `reading` once the events recorded so far have been offered to the ledger."""
        raise NotImplementedError

    def flush(self, timeout_s: float) -> Future[bool]:
        raise NotImplementedError

    def stats(self) -> Stats:
        raise NotImplementedError

    def close(self) -> None:
        """Hand over what is unsent, then retire."""

    def retire(self) -> None:
        """Nothing refers to the ledger any more."""
