"""Why a task was cancelled. A timeout around a run reaches it as a bare `CancelledError`.

asyncio has no public way to ask, so this looks at the coroutines and callbacks of the tasks concerned.
Where another version has other internals it finds nothing, and the run's reason is `unknown`.
"""

import asyncio
import gc
import signal
from collections.abc import Iterator
from contextlib import suppress
from types import MethodType
from typing import Any


def timeouts_around(task: asyncio.Task[Any]) -> list[asyncio.Timeout]:
    """The blocks of `asyncio.timeout` that a task is in. Only a suspended task shows them."""
    held = (each for coroutine in _coroutines(task) for each in gc.get_referents(coroutine))
    owners = (each.__self__ if type(each) is MethodType else each for each in held)  # of `__aexit__`
    return [owner for owner in owners if type(owner) is asyncio.Timeout]


def is_timing_out(task: asyncio.Task[Any], own_timeouts: list[asyncio.Timeout]) -> bool:
    """Whether a timeout is cancelling this running task, or a task that waits for it."""
    with suppress(AttributeError, KeyError, ValueError):
        waiting = list(_tasks_waiting_for(task))
        timeouts: list[Any] = own_timeouts + [each for other in waiting for each in timeouts_around(other)]
        return any(each._state.name == "EXPIRING" for each in timeouts) or any(map(_has_given_up, waiting))
    return False


def is_interrupted() -> bool:
    """Whether `asyncio.run` has turned a Ctrl-C into a cancellation."""
    runner = getattr(getattr(signal.getsignal(signal.SIGINT), "func", None), "__self__", None)
    return bool(getattr(runner, "_interrupt_count", 0))


def _coroutines(task: asyncio.Task[Any]) -> Iterator[Any]:
    awaited: Any = task.get_coro()
    while awaited is not None:
        if type(awaited).__name__ == "async_generator_asend":
            awaited = gc.get_referents(awaited)[0]
        yield awaited
        awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "ag_await", None)


def _has_given_up(task: asyncio.Task[Any]) -> bool:
    """In Python 3.11, `wait_for` has a timer of its own, which settles the future `waiter`."""
    for coroutine in _coroutines(task):
        if getattr(coroutine, "cr_code", None) is asyncio.wait_for.__code__:
            names = coroutine.cr_frame.f_locals
            if (waiter := names.get("waiter")) and waiter.done() and not waiter.cancelled():
                return not names["fut"].done()
    return False


def _tasks_waiting_for(task: asyncio.Task[Any]) -> Iterator[asyncio.Task[Any]]:
    """Directly, or through `gather`, `wait_for` or a `TaskGroup`."""
    seen: set[Any] = {task}
    futures: list[Any] = [task]
    while futures:
        for callback, _ in futures.pop()._callbacks or ():
            for future in _futures_in(callback) - seen:
                seen.add(future)
                futures.append(future)
                if isinstance(future, asyncio.Task):
                    yield future


def _futures_in(callback: Any) -> set[Any]:
    owner = getattr(callback, "__self__", None)
    closed_over = (cell.cell_contents for cell in getattr(callback, "__closure__", None) or ())
    given = (*getattr(callback, "args", ()), *(getattr(callback, "__defaults__", None) or ()))
    return set(filter(asyncio.isfuture, (owner, getattr(owner, "_parent_task", None), *given, *closed_over)))
