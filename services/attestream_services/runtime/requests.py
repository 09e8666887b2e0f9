"""What holds for every request on NATS, whether FastStream routes it or not.

FastStream's own replies go to any subject that the requester names, in one message, and its workers queue
what they cannot take. A service answers only into an inbox, in parts, and refuses what is beyond its bounds.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from time import perf_counter
from typing import Any, TypeVar

import msgspec
from nats.aio.msg import Msg

from attestream.transport.link import Answer, Link, Unreachable
from attestream_contracts.api.access import ANONYMOUS, LOCAL_ACCOUNT, Caller, read_caller
from attestream_contracts.api.queries import TIMES, Query
from attestream_contracts.api.wire import CALLER_HEADER, ERROR_HEADER, PART_HEADER, PULSE_HEADER, Rejection
from attestream_contracts.errors import Code, Refused
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import MAX_MESSAGE_BYTES, MAX_OPEN_BYTES, MAX_OPEN_REQUESTS, MIB
from attestream_contracts.text import shorten
from attestream_contracts.times import absolute
from attestream_services.runtime.metrics import Meter

log = logging.getLogger(__name__)

PULSE_INTERVAL_S = 1.0
DRAIN_TIMEOUT_S = 5.0
_FROM_ANOTHER_ACCOUNT = "Nats-Request-Info"
"""The broker adds this header to a request that crosses accounts."""

BodyT = TypeVar("BodyT")
QueryT = TypeVar("QueryT", bound=Query[Any])
Handler = Callable[[Msg], Awaitable[object]]
"""Gives an `Answer`, or a value to send as JSON. Raises `Refused`."""


def read_body(shape: type[BodyT], body: bytes, what: str) -> BodyT:
    try:
        return msgspec.json.decode(body or b"{}", type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refused(Code.INVALID_REQUEST, f"not {what}: {shorten(str(error), 300)}") from None


def read_query(shape: type[QueryT], body: bytes) -> QueryT:
    """A time such as `24h` is settled here, since no projection reads the clock."""
    query = read_body(shape, body, f"a {shape.name} query")
    times = {
        name: absolute(time, datetime.now(UTC)) for name in TIMES if (time := getattr(query, name, None))
    }
    return msgspec.structs.replace(query, **times) if times else query


def is_inbox(subject: str) -> bool:
    # A requester chooses its reply subject. If that were a subject of the log, our answer would be
    # stored there, past the guard. `_R_.` is the broker's stand-in for an inbox in another account.
    return subject.startswith(("_INBOX", "_R_."))


def _kind_of(subject: str) -> str:
    """`append`, `blob`, or the name of a query or an action: never a namespace."""
    tokens = subject.split(".")
    return tokens[1] if subject.startswith(("attest.append.", "attest.blob.")) else tokens[:4][-1]


def caller_of(request: Msg) -> Caller:
    """Only those in the services' own account may name a caller. For a tenant, the broker does."""
    is_query, headers = request.subject.startswith("attest.query."), request.headers or {}
    if tenant := request.subject.split(".")[4 if is_query else 3 :]:
        return read_caller(" ".join(tenant))
    if (origin := headers.get(_FROM_ANOTHER_ACCOUNT)) and (
        account := msgspec.json.decode(origin)["acc"]
    ) != LOCAL_ACCOUNT:
        if is_query:  # an import that names no role reads the least, and a tenant's account has its name
            return Caller("producer", account)
        raise Refused(
            Code.FORBIDDEN,
            "this account's import names no role; import attest.append.NAMESPACE.ROLE.TENANT",
        )
    named = headers.get(CALLER_HEADER)
    return read_caller(named) if named else ANONYMOUS


class Responder:
    """The open requests of one service."""

    def __init__(self, link: Link, meter: Meter | None = None) -> None:
        self._link, self._meter = link, meter
        self._open: dict[int, tuple[asyncio.Task[None], Msg]] = {}
        """By the `id` of the request, which is not hashable."""
        self._open_bytes = 0

    async def accept(self, handler: Handler, request: Msg) -> None:
        """Start on a request and return. Handlers begin in the order in which their requests came."""
        if request.reply and not is_inbox(request.reply):
            log.warning("dropped a request on %r, whose reply subject is not an inbox", request.subject)
        elif len(self._open) >= MAX_OPEN_REQUESTS or self._open_bytes >= MAX_OPEN_BYTES:
            limit = f"{MAX_OPEN_REQUESTS:,} requests or {MAX_OPEN_BYTES // MIB} MiB"
            busy = Refused(Code.OVERLOADED, f"the service has its limit of {limit} under way; try again soon")
            await self._send(request, self._rejection(busy))
        else:
            self._open[id(request)] = asyncio.create_task(self._answer(handler, request)), request
            self._open_bytes += len(request.data)

    def _close(self, request: Msg) -> None:
        if self._open.pop(id(request), None):
            self._open_bytes -= len(request.data)

    async def _answer(self, handler: Handler, request: Msg) -> None:
        began = perf_counter()
        try:
            try:
                result = await handler(request)
                answer = result if isinstance(result, Answer) else Answer(encode(result), {})
            except Refused as refusal:
                answer = self._rejection(refusal)
            except Exception:
                log.exception("failed to answer a request on %r", request.subject)
                answer = self._rejection(Refused(Code.INTERNAL, "the service failed; its log says why"))
            await self._send(request, answer)
        finally:  # a callback on the task would cost each append another turn of the loop
            self._close(request)
        if self._meter:
            self._meter.answered(_kind_of(request.subject), perf_counter() - began)

    def _rejection(self, refusal: Refused) -> Answer:
        if self._meter:
            self._meter.refused(refusal.code)
        return Answer(encode(Rejection(refusal.error)), {ERROR_HEADER: str(refusal.code)})

    async def _send(self, request: Msg, answer: Answer) -> None:
        starts = range(0, len(answer.payload) or 1, MAX_MESSAGE_BYTES) if request.reply else ()
        with suppress(Unreachable):  # the requester finds out by its own timeout
            for number, start in enumerate(starts, 1):
                headers = dict(answer.headers)
                if len(starts) > 1:
                    headers[PART_HEADER] = f"{number}/{len(starts)}"
                part = answer.payload[start : start + MAX_MESSAGE_BYTES]
                await self._link.publish(request.reply, part, headers or None)

    async def pulse(self) -> None:
        """Let those who asked for it tell a slow answer from a dead service."""
        while True:
            await asyncio.sleep(PULSE_INTERVAL_S)
            for _, request in list(self._open.values()):
                if PULSE_HEADER in (request.headers or ()):
                    await self._send(request, Answer(b"", {PULSE_HEADER: "1"}))

    async def drain(self) -> None:
        """Answer all that is open. What takes too long, such as a long poll, is told to ask again."""
        if self._open:
            await asyncio.wait([task for task, _ in self._open.values()], timeout=DRAIN_TIMEOUT_S)
        stopping = Refused(Code.UNAVAILABLE, "the service stopped before it had the answer; try again")
        for task, request in list(self._open.values()):
            self._close(request)
            if task.cancel():
                await self._send(request, self._rejection(stopping))
