"""Waiting for a condition, in place of sleeping for a guess."""

import asyncio
import inspect
import time

TIMEOUT_S = 30
POLL_INTERVAL_S = 0.02


def wait_until(condition, timeout=TIMEOUT_S):
    """Call `condition` until it gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        _check(deadline, condition, value)
        time.sleep(POLL_INTERVAL_S)
    if inspect.isawaitable(value):
        raise TypeError("an awaitable is always true; use `await async_wait_until(...)`")
    return value


async def async_wait_until(condition, timeout=TIMEOUT_S):
    """The same inside an event loop. `condition` may return an awaitable."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        _check(deadline, condition, value)
        await asyncio.sleep(POLL_INTERVAL_S)


def _check(deadline, condition, value):
    if time.monotonic() > deadline:
        raise AssertionError(f"timed out waiting for {condition!r}, which last gave {value!r}")
