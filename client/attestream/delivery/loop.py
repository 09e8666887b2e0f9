"""The sender's event loop, which leaves the application's alone, also across forks and among greenlets."""

import asyncio
import logging
import os
import selectors
import socket
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

log = logging.getLogger("attestream")


class SenderLoop(asyncio.SelectorEventLoop):
    """Under gevent or eventlet its thread is a greenlet, which shares the application's real thread.

    asyncio keeps one running loop for each real thread. So wherever this loop waits, and other greenlets
    run, it puts back the one that it found. In a thread of its own that changes nothing.
    """

    def __init__(self) -> None:
        # An epoll set is shared with forked children, whose exit would empty it. `poll` keeps no such state.
        selector: Any = getattr(selectors, "PollSelector", selectors.SelectSelector)()
        if (poll := _before_gevent("select", "poll")) and not _before_gevent("_thread", "start_new_thread"):
            selector._selector = poll()  # gevent's works only in the real thread that made it
        selector.select = self._aside(selector.select)
        super().__init__(selector)
        self.set_exception_handler(lambda _, context: log.debug("%s", context))
        self._pid = os.getpid()
        self._set_aside: tuple[asyncio.AbstractEventLoop | None, Any] = None, (None, None)

    def serve(self, work: Coroutine[Any, Any, None]) -> None:
        with self._exchanged(), asyncio.Runner(loop_factory=lambda: self) as runner:
            runner.run(work)

    async def getaddrinfo(self, host: Any, port: Any, **hints: Any) -> Any:
        # Not in an executor: Python starts no helper thread once it is exiting.
        return self._aside(socket.getaddrinfo)(host, port, **hints)

    def _aside(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        def waiting(*args: Any, **kwargs: Any) -> Any:
            with self._exchanged():
                try:
                    return wait(*args, **kwargs)
                finally:
                    if os.getpid() != self._pid:  # a greenlet outlives a fork, with its parent's sockets
                        threading.Event().wait()

        return waiting

    @contextmanager
    def _exchanged(self) -> Iterator[None]:
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _exchange(self) -> None:
        (loop, hooks), self._set_aside = (
            self._set_aside,
            (asyncio._get_running_loop(), sys.get_asyncgen_hooks()),
        )
        asyncio._set_running_loop(loop)
        sys.set_asyncgen_hooks(*hooks)


def _before_gevent(module: str, name: str) -> Any:
    """What gevent has replaced under this name, or None."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module, name) if monkey and monkey.is_object_patched(module, name) else None
