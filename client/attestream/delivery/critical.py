"""Critical sections, which a signal handler can neither break into nor wait on for ever."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOCK_WAIT_S = 6.0
"""Longer than any one write to the spool takes, even one that has to wait for another process."""


class _Sections(threading.local):
    depth = 0
    postponed: Callable[[], None] | None = None


_sections = _Sections()


def is_safe() -> bool:
    """Whether this thread is outside every critical section."""
    return not _sections.depth


def when_safe(action: Callable[[], None]) -> None:
    """For a signal handler: act now, or as soon as the interrupted code has left its critical section."""
    if _sections.depth:
        _sections.postponed = action
    else:
        action()


@contextmanager
def uninterrupted() -> Iterator[None]:
    _sections.depth += 1
    try:
        yield
    finally:
        _sections.depth -= 1
        if not _sections.depth and (action := _sections.postponed):
            _sections.postponed = None
            action()


@contextmanager
def holding(lock: "threading.RLock") -> Iterator[None]:
    """Raises `TimeoutError`: the holder may wait for the code that a signal or a finalizer interrupted."""
    with uninterrupted():
        if not lock.acquire(timeout=LOCK_WAIT_S):
            raise TimeoutError(f"another thread has been busy with it for {LOCK_WAIT_S:g} s")
        try:
            yield
        finally:
            lock.release()
