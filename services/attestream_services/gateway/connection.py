"""A client's connection, with what uvicorn lacks: two limits, and a way to break an answer off."""

import asyncio
import logging
import socket
from contextlib import suppress
from functools import partial
from typing import Any, cast

from litestar.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from attestream_contracts.limits import MAX_HEAD_BYTES, MAX_READER_SILENCE_S, MIB

log = logging.getLogger(__name__)

_EXTENSION = "attestream.break_off"


def break_off(scope: Scope, cause: str) -> None:
    """End an answer that has begun and cannot be finished, so that no part of it looks whole."""
    log.warning("an answer was broken off: %s", cause)
    cast(dict[str, Any], scope)["extensions"][_EXTENSION]["call"]()


class BoundedConnection(HttpToolsProtocol):
    """Drops a client that has stopped reading, whatever it asked for, and refuses a head with no end."""

    _resumed = False
    _head_bytes: int | None = None
    """None unless a request's head is arriving."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket = transport.get_extra_info("socket")
        self._check = self.loop.call_later(MAX_READER_SILENCE_S, self._drop_if_stuck, 0)

    def connection_lost(self, exc: Exception | None) -> None:
        self._check.cancel()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        """Closing TLS waits for the client's farewell, which one that lies idle in a pool never sends."""
        if self.cycle is None or self.cycle.response_complete:
            with suppress(OSError), self._socket.dup() as connection:  # a transport's own cannot be shut down
                connection.shutdown(socket.SHUT_RD)
        super().shutdown()

    def resume_writing(self) -> None:
        self._resumed = True
        super().resume_writing()

    def _drop_if_stuck(self, unsent_before: int) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent and unsent == unsent_before and not self._resumed:
            self.transport.abort()  # `close` would wait until all is sent
        else:
            self._resumed = False
            self._check = self.loop.call_later(MAX_READER_SILENCE_S, self._drop_if_stuck, unsent)

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()
        # By then `self.cycle` may be that of a later request, which was sent without waiting.
        self.scope["extensions"] = {_EXTENSION: {"call": partial(self._break_off, self.cycle)}}

    def _break_off(self, cycle: RequestResponseCycle) -> None:
        cycle.disconnected = True  # so uvicorn sends no more of it, and logs no fault of the application
        self.transport.close()

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > MAX_HEAD_BYTES:
            self.send_400_response(
                f"a request's address and headers are limited to {MAX_HEAD_BYTES // MIB} MiB"
            )
