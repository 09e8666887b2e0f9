"""What an operator asks of a running system, and waits for: its streams set up, a projection rebuilt."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from attestream.transport.broker import Misconfigured
from attestream.transport.client import Client
from attestream.transport.link import Link, Unreachable
from attestream.transport.majority import reaches_log
from attestream.transport.settings import Settings
from attestream_contracts.api.wire import Status
from attestream_contracts.errors import Code, Refused
from attestream_services.runtime.jetstream.streams import Prepared, UnsafeStream, set_up
from attestream_services.runtime.startup import CannotStart

log = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")

POLL_S = 0.1
RETRY_WAIT_S = 0.2
QUIET_S = 5.0
"""A broker that is just starting is not worth a word."""
MAX_OUTAGE_S = 300.0
RECONNECT_GRACE_S = 15.0
"""For a service to find the broker again, or to leave a server that is cut off."""


async def set_up_streams(settings: Settings, wait_s: float, on_wait: Callable[[str], None]) -> list[Prepared]:
    """Try for `wait_s` seconds. `on_wait` is told each reason for waiting once."""
    # A forgotten variable must not take a replicated log down to one server.
    replicas = settings.replicas if settings.is_set("replicas") else None
    clock = asyncio.get_running_loop().time
    deadline, quiet_until = clock() + wait_s, clock() + QUIET_S
    told: set[str] = set()
    async with Client(settings, "attestream-setup") as client:
        while True:
            try:
                return await set_up(await client.link(), replicas)
            except UnsafeStream as hazard:
                raise CannotStart(str(hazard)) from None
            except Refused as refusal:
                if not refusal.retryable or isinstance(refusal, Misconfigured) or clock() > deadline:
                    raise
                if clock() > quiet_until and refusal.message not in told:
                    told.add(refusal.message)
                    on_wait(refusal.message)
            await asyncio.sleep(RETRY_WAIT_S)


async def rebuild_projection(client: Client, name: str, on_progress: Callable[[Status], None]) -> Status:
    """Have a projector start again from the log's beginning. Gives its status once it has caught up."""
    await client.link()  # Where there is no broker to begin with, there is nothing to wait for.
    status = await _ask_patiently(client, name, "rebuild")
    while not status.ready:
        on_progress(status)
        await asyncio.sleep(POLL_S)
        status = await _ask_patiently(client, name, "status")
    return status


async def _ask_patiently(client: Client, name: str, action: str) -> Status:
    """A status without a problem."""

    async def ask(_: Link) -> Status:
        nonlocal action
        status = await client.admin(name, action)
        if status.problem:
            action = "status"  # The rebuild has begun.
            raise Unreachable(f"{name} cannot be rebuilt: {status.problem}")
        return status

    return await patiently(client, ask)


async def patiently(client: Client, attempt: Callable[[Link], Awaitable[ResultT]]) -> ResultT:
    """Repeat an attempt while the broker is away or has no leader, and until the services have found it."""
    clock = asyncio.get_running_loop().time
    began, failing_since, told = clock(), None, False
    while True:
        try:
            return await attempt(await client.link())
        except Refused as refusal:
            if (
                not refusal.retryable
                or refusal.code == Code.STORAGE_FULL
                or isinstance(refusal, Misconfigured)
            ):
                raise
            failing_since = (failing_since or clock()) if await _broker_answers(client) else None
            is_own_fault = failing_since and clock() - failing_since > RECONNECT_GRACE_S
            if is_own_fault or clock() - began > MAX_OUTAGE_S:
                raise
            if not told and not failing_since:
                told = True
                log.warning("waiting up to %g s for the broker: %s", MAX_OUTAGE_S, refusal)
        await asyncio.sleep(RETRY_WAIT_S)


async def _broker_answers(client: Client) -> bool:
    try:
        return await reaches_log(await client.link())
    except Refused:
        return False
