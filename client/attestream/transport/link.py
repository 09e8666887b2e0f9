"""Requests over one NATS connection: answers in parts, and failure as soon as it is certain."""

import asyncio
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Protocol

import msgspec
import nats.errors
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg

from attestream_contracts.api.wire import ERROR_HEADER, PART_HEADER, PULSE_HEADER, Rejection
from attestream_contracts.errors import Code, Error, Refused
from attestream_contracts.runs.events import CancelRequest

log = logging.getLogger("attestream")

SILENCE_S = 10.0
"""How long a request waits for its answer, or for a pulse that says that the answer is coming."""
WANTS_PULSE = {PULSE_HEADER: "1"}
PING_INTERVAL_S = 2
MAX_UNANSWERED_PINGS = 2
"""A server that hangs, or a network that drops all, closes no connection. nats-py would wait 6 minutes."""

_DENIED = re.compile(r'permissions violation for publish to "(.*)"', re.IGNORECASE)


class Unreachable(Refused):
    """The ledger cannot be reached. A write that was under way may or may not have been stored."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.UNAVAILABLE, message)
        self.args = (message,)


class Denied(Refused):
    """The broker does not let this user publish on a subject."""

    def __init__(self, subject: str) -> None:
        cause = f"the broker does not let these credentials use {subject}"
        super().__init__(Code.FORBIDDEN, f"{cause}; check the namespace, or use credentials that may")


def is_refusal(error: BaseException) -> bool:
    """Whether the ledger has said no, so that the event is certainly not stored."""
    return isinstance(error, Refused) and not isinstance(error, Unreachable)


@contextmanager
def ignoring(*codes: str) -> Iterator[None]:
    """`contextlib.suppress`, for the refusals that have one of these codes."""
    try:
        yield
    except Refused as refusal:
        if refusal.code not in codes:
            raise


def as_exception(error: Error) -> Refused:
    if error.code == Code.UNAVAILABLE:
        return Unreachable(error.message)
    return Refused(error.code, error.message, error.retryable)


class Answer(NamedTuple):
    payload: bytes
    headers: Mapping[str, str]


class Listener(NamedTuple):
    on_cancel: Callable[[str, CancelRequest], None]
    """Takes the run's id, and the request."""
    on_settings: Callable[[], None]


class Subscription(Protocol):
    @property
    def ended(self) -> bool:
        """Notices may have been missed: subscribe again, and then ask for what they would have said."""

    async def close(self) -> None: ...


class _Pending:
    def __init__(self, subject: str, silence_s: float) -> None:
        self.subject = subject
        self.answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._silence_s = silence_s
        self._parts: list[bytes] = []
        self.timer = self._start_timer()

    def _start_timer(self) -> asyncio.TimerHandle:
        message = f"no answer on {self.subject} within {self._silence_s:g} s; try again"
        return self.answer.get_loop().call_later(self._silence_s, self.fail, message)

    def fail(self, message: str, kind: type[Unreachable | Denied] = Unreachable) -> None:
        if not self.answer.done():
            self.answer.set_exception(kind(message))

    def take(self, message: Msg) -> None:
        headers = message.headers or {}
        if headers.get("Status") == "503":
            return self.fail(f"no service answers on {self.subject}; start it, or wait until it is back")
        if PULSE_HEADER not in headers:
            self._parts.append(message.data)
            number, _, count = headers.get(PART_HEADER, "1/1").partition("/")
            if number != str(len(self._parts)):
                return self.fail(f"a part of the answer on {self.subject} was lost; try again")
            if number == count and not self.answer.done():
                return self.answer.set_result(Answer(b"".join(self._parts), headers))
        self.timer.cancel()
        self.timer = self._start_timer()
        return None


def _cancellations() -> int:
    task = asyncio.current_task()
    return task.cancelling() if task else 0


class Link:
    """Pass `callbacks()` to whatever opens the connection, and then `attach` it."""

    connection: Connection

    def __init__(self) -> None:
        self.on_lost: set[Callable[[], None]] = set()
        self.failed = asyncio.Event()
        """Set when a request finds the ledger unreachable, and when the connection is lost."""
        self._attached = False
        self._pending: dict[str, _Pending] = {}
        self._serials = itertools.count()

    def callbacks(self) -> dict[str, Any]:
        return {
            "disconnected_cb": self._lost,
            "closed_cb": self._lost,
            "error_cb": self._note_error,
            "ping_interval": PING_INTERVAL_S,
            "max_outstanding_pings": MAX_UNANSWERED_PINGS,
            # Or a socket that is full holds up the pings, and its publishers wait for ever.
            "flusher_queue_size": 0,
            "flush_timeout": (MAX_UNANSWERED_PINGS + 1) * PING_INTERVAL_S,
        }

    async def attach(self, connection: Connection) -> None:
        self.connection, self._inbox = connection, connection.new_inbox()
        await connection.subscribe(f"{self._inbox}.*", cb=self._take)
        self._attached = True
        self._abandon_dead_socket()

    async def close(self) -> None:
        if self.connected:
            with suppress(nats.errors.Error, OSError):
                await self.connection.close()

    def _abandon_dead_socket(self) -> None:
        """Before nats-py leaves a server it waits to send what is buffered, which a dead one never takes."""
        writer = getattr(self.connection._transport, "_io_writer", None)
        given_up = self.connection.is_closed or self.connection.is_reconnecting
        if given_up and writer and writer.transport.get_write_buffer_size():
            writer.transport.abort()
            self._fail_pending()
        if not self.connection.is_closed:
            asyncio.get_running_loop().call_later(PING_INTERVAL_S, self._abandon_dead_socket)
            return
        # If that last write fails, nats-py stops closing there, and leaves each subscription's task waiting.
        for subscription in self.connection._subs.values():
            subscription._stop_processing()

    @property
    def connected(self) -> bool:
        # A connection that drains still takes answers, so that work under way can finish.
        return self._attached and (self.connection.is_connected or self.connection.is_draining)

    @property
    def server(self) -> str | None:
        return url.geturl() if (url := self.connection.connected_url) else None

    async def publish(
        self, subject: str, payload: bytes, headers: dict[str, str] | None = None, reply: str = ""
    ) -> None:
        # Never buffered across an outage: a request must not arrive after its sender was told that it failed.
        if not self.connected:
            raise Unreachable("the broker is away; try again when it is back")
        cancellations = _cancellations()
        try:
            await self.connection.publish(subject, payload, reply, headers)
        except (nats.errors.Error, OSError) as error:
            raise Unreachable(f"cannot send to the broker ({error}); try again") from error
        if _cancellations() > cancellations:  # nats-py swallows one that comes while its buffer is full
            raise asyncio.CancelledError

    async def request(
        self,
        subject: str,
        payload: bytes,
        headers: dict[str, str] | None = None,
        silence_s: float = SILENCE_S,
    ) -> Answer:
        """Raises `Unreachable`, or `Refused` if that is the service's answer."""
        reply = f"{self._inbox}.{next(self._serials)}" if self._attached else ""
        pending = self._pending[reply] = _Pending(subject, silence_s)
        try:
            await self.publish(subject, payload, headers, reply)
            answer = await pending.answer
            if ERROR_HEADER in answer.headers:
                raise as_exception(msgspec.json.decode(answer.payload, type=Rejection).error)
        except Unreachable:
            self.failed.set()
            raise
        finally:
            pending.timer.cancel()
            self._pending.pop(reply, None)
        return answer

    async def _take(self, message: Msg) -> None:
        if pending := self._pending.get(message.subject):
            pending.take(message)

    async def _lost(self) -> None:
        self._fail_pending()

    def _fail_pending(self) -> None:
        self.failed.set()
        for pending in self._pending.values():
            pending.fail("the connection to the broker was lost; try again")
        for callback in tuple(self.on_lost):
            callback()

    async def _note_error(self, error: Exception) -> None:
        log.debug("NATS: %r", error)
        # No answer will come, and the wait would look like an outage.
        if denied := _DENIED.search(str(error)):
            for pending in self._pending.values():
                if pending.subject.lower() == denied[1].lower():
                    pending.fail(pending.subject, Denied)
        # On Python 3.11 a cancellation that meets a failed attempt to connect is swallowed, and nats-py
        # would go on trying for ever. It calls this after each attempt, in the task that made it.
        if _cancellations():
            raise asyncio.CancelledError
