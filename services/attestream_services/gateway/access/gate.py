"""The check in front of every route, which goes on while a request is open, and what it knows of tokens."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from math import inf
from time import monotonic
from typing import NamedTuple

from litestar.datastructures import Headers
from litestar.middleware import ASGIMiddleware
from litestar.types import ASGIApp, Message, Receive, Scope, Send

from attestream.transport.client import Client
from attestream_contracts import limits
from attestream_contracts.api.access import RECHECK_S, StoredToken, Token, authenticate, id_in
from attestream_contracts.errors import Code, Refused
from attestream_services.gateway.access import policy
from attestream_services.gateway.responses import EVENT_STREAM
from attestream_services.runtime.jetstream.tokens import TokenBucket

MAX_FIRST_LOOKUPS = 8
"""Made-up tokens wait for each other, and neither flood the broker nor hold up the tokens in use."""


class Share(NamedTuple):
    of: str
    limit: int
    code: Code


# Counted apart, so that a token whose streams are all taken can still record and read.
STREAMS = {
    "/api/v1/{namespace}/live": Share("live streams", limits.MAX_TOKEN_LIVE_STREAMS, Code.TOO_MANY_STREAMS),
    "/api/v1/{namespace}/notices": Share(
        "streams of notices", limits.MAX_TOKEN_NOTICE_STREAMS, Code.TOO_MANY_STREAMS
    ),
}
REQUESTS = Share("requests", limits.MAX_TOKEN_OPEN_REQUESTS, Code.RATE_LIMITED)


class Allowance:
    """Fills at `rate` a second, and holds one second's worth."""

    def __init__(self) -> None:
        self._left, self._at = 0.0, -inf

    def take(self, rate: int, now: float) -> bool:
        self._left, self._at = min(rate, self._left + (now - self._at) * rate), now
        if self._left < 1:
            return False
        self._left -= 1
        return True


@dataclass
class _Known:
    stored: StoredToken | None
    asked_at: float
    """Taken before the read, so that a slow answer is not trusted for longer."""
    allowance: Allowance = field(default_factory=Allowance)
    rereading: asyncio.Task[None] | None = None


class Keyring:
    """Keeps only ids that the bucket has, so no caller can make it grow."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._known: dict[str, _Known] = {}
        self._held: Counter[tuple[str, Share]] = Counter()
        self._first_lookups = asyncio.Semaphore(MAX_FIRST_LOOKUPS)

    async def authenticate(self, text: str) -> Token:
        """While the broker is away nobody gets in, and the refusal is an outage's."""
        if (token_id := id_in(text)) is None:
            message = "this is not a token; send all that `attestream token create` printed, from ats_ on"
            raise Refused(Code.UNAUTHENTICATED, message)
        return authenticate(text, await self._stored(token_id), datetime.now(UTC))

    def count_request(self, token: Token) -> None:
        rate = token.rate or limits.MAX_TOKEN_REQUESTS_PER_S
        if not self._known[token.id].allowance.take(rate, monotonic()):
            limit = "its --rate" if token.rate else "MAX_TOKEN_REQUESTS_PER_S"
            message = f"token {token.id} is over {limit} of {rate:,} requests a second; wait, and try again"
            raise Refused(Code.RATE_LIMITED, message)

    @contextmanager
    def holding(self, token_id: str, path: str) -> Iterator[None]:
        """Bounds what a token holds open, which a rate cannot. `path` is the route's template."""
        share = STREAMS.get(path, REQUESTS)
        if self._held[token_id, share] >= share.limit:
            limit = f"its limit of {share.limit:,} {share.of}"
            raise Refused(share.code, f"token {token_id} has {limit} open; end some, or use more tokens")
        self._held[token_id, share] += 1
        try:
            yield
        finally:
            self._held[token_id, share] -= 1

    async def _stored(self, token_id: str) -> StoredToken | None:
        oldest = monotonic() - RECHECK_S
        if token_id not in self._known:
            async with self._first_lookups:
                asked_at = monotonic()
                if (stored := await self._read(token_id)) is None:
                    return None
            self._known.setdefault(token_id, _Known(stored, asked_at))
        known = self._known[token_id]
        while known.asked_at < oldest:
            # One read serves all who wait, so that an outage costs each of them one timeout at most.
            if known.rereading is None or known.rereading.done():
                known.rereading = asyncio.create_task(self._reread(token_id, known))
                known.rereading.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.shield(known.rereading)
        return known.stored

    async def _reread(self, token_id: str, known: _Known) -> None:
        asked_at = monotonic()
        known.stored, known.asked_at = await self._read(token_id), asked_at

    async def _read(self, token_id: str) -> StoredToken | None:
        try:
            return await TokenBucket(await self._client.link()).find(token_id)
        except Refused as refusal:  # it names the broker's address, and nobody is authenticated yet
            message = "the gateway cannot check tokens while it cannot read from the broker; try again"
            raise Refused(Code.UNAVAILABLE, message) from refusal


class Gate(ASGIMiddleware):
    def __init__(self, client: Client) -> None:
        self._keyring = Keyring(client)
        self._open: dict[str, set[asyncio.Timeout]] = {}
        """For each token in use, a handle by which to end each of its requests."""
        self._watchers: set[asyncio.Task[None]] = set()

    async def handle(self, scope: Scope, receive: Receive, send: Send, next_app: ASGIApp) -> None:
        need = policy.need_of(scope["route_handler"].opt, scope["path_params"])
        if not need.is_open:
            return await self._guard(need, scope, receive, send, next_app)
        if need.identifies:
            with suppress(Refused):
                scope["auth"] = await self._keyring.authenticate(_bearer(Headers.from_scope(scope)))
        return await next_app(scope, receive, send)

    async def _guard(
        self, need: policy.Need, scope: Scope, receive: Receive, send: Send, app: ASGIApp
    ) -> None:
        begun = endless = False

        async def noting(message: Message) -> None:
            nonlocal begun, endless
            if message["type"] == "http.response.start":
                begun = True
                endless = Headers(message["headers"]).get("content-type", "").startswith(EVENT_STREAM)
            elif not message.get("more_body"):
                endless = False
            await send(message)

        headers, path = Headers.from_scope(scope), scope["path_template"]
        named = (
            headers.get(policy.NAMESPACE_HEADER)
            if path in (*policy.OTLP_PATHS, policy.MCP_PATH)
            else scope["path_params"].get("namespace")
        )
        text = _bearer(headers)
        token = scope["auth"] = await self._keyring.authenticate(text)
        self._keyring.count_request(token)
        policy.check_allowed(token, need, named)
        try:
            with self._keyring.holding(token.id, path):
                async with self._while_valid(text):
                    await app(scope, receive, noting)
        except Refused:
            if not begun:
                raise
            if endless:  # any other answer is left unfinished: the connection breaks, and no part looks whole
                await send({"type": "http.response.body", "body": b"", "more_body": False})

    @asynccontextmanager
    async def _while_valid(self, text: str) -> AsyncIterator[None]:
        if text not in self._open:
            self._open[text] = set()
            self._watchers.add(watcher := asyncio.create_task(self._watch(text)))
            watcher.add_done_callback(self._watchers.discard)
        requests, handle = self._open[text], asyncio.timeout(None)
        try:
            async with handle:
                requests.add(handle)
                yield
        except TimeoutError:
            if not handle.expired():
                raise
            message = "the token was revoked, or expired, during the request; ask an admin for a new one"
            raise Refused(Code.UNAUTHENTICATED, message) from None
        finally:
            requests.discard(handle)

    async def _watch(self, text: str) -> None:
        requests = self._open[text]
        try:
            while requests:
                await asyncio.sleep(RECHECK_S / 2)
                try:
                    if requests:
                        await self._keyring.authenticate(text)
                except Refused as refusal:
                    while requests and refusal.code == Code.UNAUTHENTICATED:
                        requests.pop().reschedule(0)
        finally:
            del self._open[text]


def _bearer(headers: Headers) -> str:
    scheme, _, text = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        message = "this gateway needs a token; send `Authorization: Bearer TOKEN`, or set ATTESTREAM_TOKEN"
        raise Refused(Code.UNAUTHENTICATED, message)
    return text.strip()
