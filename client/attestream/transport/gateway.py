"""The transport over HTTP. Only a client that has a gateway imports it."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from attestream.transport.http import FAILURES, Connection, Origin, Reply, Request, proxy_for
from attestream.transport.link import Answer, Listener, Subscription, Unreachable, as_exception
from attestream.transport.settings import Settings
from attestream_contracts.api import wire
from attestream_contracts.api.access import Caller
from attestream_contracts.api.queries import Query
from attestream_contracts.errors import Code, Error, Refused, quoted
from attestream_contracts.limits import MIB

DEFAULT_PAUSE_S = 1.0
MIN_PAUSE_S = 0.1
MAX_PAUSE_S = 300.0
SILENCE_S = 30.0
"""HTTP has no pulse, so this covers the gateway's own waits, after which it answers 503."""
SILENCE_PER_MIB_S = 2.0
THROTTLED_PATIENCE_S = 30.0
OUTAGE_PATIENCE_S = 3.0
MAX_OPEN_QUERIES = 16
FIRST_STREAM_WAIT_S, MAX_STREAM_WAIT_S = 1.0, 4.0
"""Events wait while a stream of notices opens, and behind a proxy that buffers answers it never does."""

_HEADERS = {"User-Agent": "attestream", "Content-Type": "application/json"}
_FOREIGN = {
    401: (Code.UNAUTHENTICATED, "check ATTESTREAM_TOKEN"),
    403: (Code.FORBIDDEN, "check ATTESTREAM_TOKEN"),
    407: (Code.UNAVAILABLE, "check the login in HTTP_PROXY, or name the gateway in NO_PROXY"),
    413: (Code.UNAVAILABLE, "let the proxy in front of the gateway take larger requests"),
    429: (Code.OVERLOADED, "try again later"),
    500: (Code.UNAVAILABLE, "try again when the gateway is back"),
}
"""By the status of an answer that is not the ledger's. 500 stands for every higher one too."""


class _Problem(msgspec.Struct):
    code: str
    detail: str
    retryable: bool


def results_of(reply: Reply) -> list[wire.Result] | None:
    with suppress(ValueError, KeyError):
        return wire.decode_results(reply.body)
    return None


def refusal_of(reply: Reply, url: str) -> Refused:
    """For a reply that is not the one asked for. Only the ledger may refuse: all else is an outage."""
    no_route = reply.status in (404, 405) and wire.QUERY_HEADER not in reply.headers
    if not no_route:
        with suppress(ValueError):
            problem = msgspec.json.decode(reply.body, type=_Problem)
            return as_exception(Error(problem.code, problem.detail, problem.retryable))
    # A proxy's answer, or that of a server which is no gateway. Its body may quote the request's token.
    said = f"{url} answers with the status {reply.status}"
    if 300 <= reply.status < 400:
        target = quoted(reply.headers.get("Location", "").partition("?")[0], 200)
        return Unreachable(f"{said}, a redirect to {target}, which is not followed; check ATTESTREAM_URL")
    if reply.status in _FOREIGN or reply.status >= 500:
        code, remedy = _FOREIGN[min(reply.status, 500)]
        return as_exception(Refused(code, f"{said}; {remedy}").error)
    return Unreachable(f"{said}, and not as a gateway of this version would; check ATTESTREAM_URL")


def failure_of(error: Exception, url: str, proxied: bool) -> Unreachable:
    """A proxy is named by its variable alone, which may hold a password."""
    cause, remedy = "its answer was cut off, or is not HTTP", "check that it runs, and ATTESTREAM_URL"
    match error:
        case ssl.SSLCertVerificationError():
            cause, remedy = error.verify_message, "check its name, or name its CA in ATTESTREAM_CA_FILE"
        case ssl.SSLError():
            cause, remedy = f"TLS failed: {error.reason}", "check ATTESTREAM_URL and ATTESTREAM_CA_FILE"
        case TimeoutError():
            cause = "timed out"
        case OSError() | UnicodeError():
            cause = str(error) or "the connection was lost"
    if proxied:
        url += f" through the proxy in {url.partition(':')[0].upper()}_PROXY"
        remedy += ", or name the gateway in NO_PROXY"
    return Unreachable(f"cannot reach the gateway at {url} ({cause}); {remedy}")


def pause_of(reply: Reply) -> float:
    """The seconds that Retry-After asks for, as a number or as a date."""
    asked = reply.headers.get("Retry-After", "")
    try:
        if asked.isdecimal():
            seconds = float(asked)
        else:
            seconds = (parsedate_to_datetime(asked) - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError, OverflowError):
        return DEFAULT_PAUSE_S
    return min(max(seconds, MIN_PAUSE_S), MAX_PAUSE_S)


class _Notices:
    """The notices that `GET /notices` streams. It has ended once its task has."""

    def __init__(self, chunks: AsyncIterator[bytes], exchange: AsyncExitStack, listener: Listener) -> None:
        self._exchange, self._listener = exchange, listener
        self._task = asyncio.create_task(self._follow(chunks))

    @property
    def ended(self) -> bool:
        return self._task.done()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        await self._exchange.aclose()

    async def _follow(self, chunks: AsyncIterator[bytes]) -> None:
        rest = b""
        with suppress(*FAILURES, msgspec.DecodeError):
            async for chunk in chunks:
                *events, rest = (rest + chunk).split(b"\n\n")
                for event in events:
                    name, _, data = event.removeprefix(b"event: ").partition(b"\ndata: ")
                    if name == b"cancel":
                        notice = msgspec.json.decode(data, type=wire.CancelNotice)
                        self._listener.on_cancel(notice.run, notice.cancel)
                    elif name == b"settings":
                        self._listener.on_settings()


class _Pause(NamedTuple):
    """The gateway's last word, which stands in for its answers until it may be asked again."""

    until: float
    reply: Reply


class Gateway:
    completes = True
    """Its far end can put attachments into an answer, which `query` does if told to `complete` it."""

    def __init__(self, settings: Settings, *, patient: bool) -> None:
        """A `patient` one waits out a short outage. The others' callers have a spool to turn to."""
        self._settings = settings
        self._outage_patience_s = OUTAGE_PATIENCE_S if patient else 0.0
        self._url, self._origin = "", Origin("", None, None, None)
        self._pinned: str | None = None
        self._proxy = proxy_for(urlsplit(settings.url)) if settings.url else None
        self._stream_wait_s = FIRST_STREAM_WAIT_S
        self._pauses: dict[str, _Pause] = {}
        self._queries = asyncio.Semaphore(MAX_OPEN_QUERIES)

    async def close(self) -> None:
        self._origin.close()

    async def reach(self) -> None:
        reply = await self.request("GET", "/healthz")
        if reply.status != 200:
            raise refusal_of(reply, self._url)

    async def request(self, method: str, path: str, body: bytes = b"") -> Reply:
        return await self._send_with_retries(Request(method, path, {}, body, SILENCE_S))

    async def append(self, namespace: str, body: bytes, caller: Caller | None) -> list[wire.Result]:
        silence_s = SILENCE_S + SILENCE_PER_MIB_S * len(body) / MIB
        request = Request("POST", f"/api/v1/{namespace}/events", {}, body, silence_s)
        # Not again after a 503: the events may be stored, and only their sender knows if they have ids.
        reply = await self._send_with_retries(request)
        if (results := results_of(reply)) is None:
            raise refusal_of(reply, self._url)
        return results

    async def query(self, namespace: str, query: Query[Any], body: bytes, complete: bool) -> Answer:
        path = f"/api/v1/{namespace}/queries/{query.name}"
        headers = {wire.COMPLETE_HEADER: "1"} if complete else {}
        request = Request("POST", path, headers, body, SILENCE_S + getattr(query, "wait", 0))
        async with self._queries:
            reply = await self._send_with_retries(request, self._outage_patience_s)
        if reply.status != 200 or wire.QUERY_HEADER not in reply.headers:
            raise refusal_of(reply, self._url)
        return Answer(reply.body, reply.headers)

    async def subscribe(self, namespace: str, listener: Listener) -> Subscription:
        request = Request("GET", f"/api/v1/{namespace}/notices", {}, b"", 3 * wire.NOTICE_PING_S)
        if pause := self._pause(request):
            raise refusal_of(pause.reply, self._url)
        async with AsyncExitStack() as exchange:
            try:
                async with asyncio.timeout(self._stream_wait_s):
                    connection = await exchange.enter_async_context(self._exchange(request))
            except TimeoutError as error:
                self._stream_wait_s = min(MAX_STREAM_WAIT_S, 2 * self._stream_wait_s)
                raise failure_of(error, self._url, bool(self._proxy)) from None
            if connection.head.headers.get("Content-Type", "").startswith("text/event-stream"):
                return _Notices(connection.chunks(), exchange.pop_all(), listener)
            raise refusal_of(await self._reply(request, connection), self._url)

    async def _send_with_retries(self, request: Request, outage_patience_s: float = 0.0) -> Reply:
        """Ask again when told to, for as long as the caller's patience lasts."""
        began, patience_s = monotonic(), {429: THROTTLED_PATIENCE_S, 503: outage_patience_s}
        while True:
            if pause := self._pause(request):
                if pause.until - began > patience_s.get(pause.reply.status, 0.0):
                    return pause.reply
                await asyncio.sleep(pause.until - monotonic())
                continue
            async with self._exchange(request) as connection:
                reply = await self._reply(request, connection)
            if not patience_s.get(reply.status):
                return reply

    @asynccontextmanager
    async def _exchange(self, request: Request) -> AsyncIterator[Connection]:
        headers = {**_HEADERS, **request.headers}
        if token := self._settings.token:
            headers["Authorization"] = f"Bearer {token}"
        try:
            async with self._current_origin().exchange(request._replace(headers=headers)) as connection:
                yield connection
        except FAILURES as error:
            raise failure_of(error, self._url, bool(self._proxy)) from None

    def _current_origin(self) -> Origin:
        """An `up` that starts again may take another port, or another certificate."""
        url, pinned = self._settings.url, None
        if not url and (up := self._settings.paths.addresses()):
            url, pinned = up.http_url, up.certificate
        if url is None:
            raise Unreachable(self._settings.paths.no_ledger("ATTESTREAM_URL"))
        if (url, pinned) != (self._url, self._pinned):
            self._origin.close()
            self._url, self._pinned = url, pinned
            self._origin = Origin(url, self._settings.ca_file, self._proxy, pinned)
        return self._origin

    async def _reply(self, request: Request, connection: Connection) -> Reply:
        reply = connection.head._replace(body=b"".join([chunk async for chunk in connection.chunks()]))
        if reply.status in (429, 503) or (reply.status in (401, 403) and results_of(reply) is None):
            # Results are about one request's events, and must never stand in for those of another.
            standing = reply if results_of(reply) is None else reply._replace(body=b"")
            self._pauses[request.path] = _Pause(monotonic() + pause_of(reply), standing)
        return reply

    def _pause(self, request: Request) -> _Pause | None:
        pause = self._pauses.get(request.path)
        return pause if pause and pause.until > monotonic() else None
