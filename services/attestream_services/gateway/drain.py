"""How open requests end when the gateway stops. The server would cancel them, and answer with a bare 500."""

import asyncio

from litestar import Request
from litestar.types import ASGIApp, Message, Receive, Scope, Send

from attestream_contracts.errors import Code, Error
from attestream_services.gateway.connection import break_off
from attestream_services.gateway.responses import problem_response

DRAIN_TIMEOUT_S = 5

_STOPPED = Error(Code.UNAVAILABLE, "the gateway stopped before it had the answer; try again", True)


class Drain:
    def __init__(self) -> None:
        self._open: set[asyncio.Timeout] = set()
        self._deadline: float | None = None

    def begin(self) -> None:
        self._deadline = asyncio.get_running_loop().time() + DRAIN_TIMEOUT_S
        for timeout in self._open:
            timeout.reschedule(self._deadline)

    def around(self, app: ASGIApp) -> ASGIApp:
        async def drained(scope: Scope, receive: Receive, send: Send) -> None:
            timeout, begun = asyncio.timeout_at(self._deadline), False

            async def noting(message: Message) -> None:
                nonlocal begun
                begun = True
                await send(message)

            self._open.add(timeout)
            try:
                async with timeout:
                    await app(scope, receive, noting)
            except TimeoutError:
                if not timeout.expired():
                    raise
                if begun:
                    break_off(scope, "the gateway is stopping")
                else:
                    await problem_response(_STOPPED).to_asgi_response(None, Request(scope))(
                        scope, receive, send
                    )
            finally:
                self._open.remove(timeout)

        return drained
