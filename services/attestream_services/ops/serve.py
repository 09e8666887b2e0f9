"""A process that runs services: its hosts, its log and its signals.

A service is imported only by a process that runs it.
"""

import asyncio
import gc
import json
import logging
import signal
import sys
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime
from pkgutil import resolve_name
from typing import Any

import uvloop

from attestream.transport.broker import without_secrets
from attestream.transport.settings import Settings
from attestream_contracts.errors import Refused
from attestream_services.runtime.startup import GROUPS, PROJECTORS, SERVICES, CannotStart, members

log = logging.getLogger("attestream_services")

_STOPPING_ORDER = (("gateway",), PROJECTORS, ("ledger",))
"""Each needs the next to finish what it has under way."""

YOUNG_OBJECTS = 20_000
"""Allocations between collections. At Python's 700, one request's objects are walked again and again."""


def run(given: Sequence[str], settings: Settings) -> bool:
    """Whether the services ended because they were asked to."""
    gc.set_threshold(YOUNG_OBJECTS)
    start_logging(given, as_json=settings.log_format == "json")
    try:
        uvloop.run(_serve(given, settings))
    except Exception as error:  # through the log, so that its last line has the form of the others
        log.critical("%s", error, exc_info=not isinstance(error, CannotStart | Refused))
        return False
    return True


async def _serve(given: Sequence[str], settings: Settings) -> None:
    """Run services until SIGINT or SIGTERM, or until a host fails."""
    from attestream_services.runtime.metrics import count_process

    names = members(given)
    count_process(names[0], ",".join(given))
    async with AsyncExitStack() as running:
        if settings.probe_port is not None:
            from attestream_services.runtime.probes import answering_probes

            await running.enter_async_context(
                answering_probes(names, settings.probe_host, settings.probe_port)
            )
        await _run_until_stopped(names, settings)


def run_host(names: Sequence[str], settings: Settings) -> Coroutine[Any, Any, None]:
    """Takes any set of projectors, or one other service."""
    run: Callable[..., Coroutine[Any, Any, None]] = resolve_name(SERVICES[names[0]])
    return run(settings, names) if names[0] in GROUPS["projectors"] else run(settings)


async def _run_until_stopped(names: Sequence[str], settings: Settings) -> None:
    hosts: dict[str, list[str]] = {}
    for name in names:
        hosts.setdefault(SERVICES[name], []).append(name)
    tasks = [asyncio.create_task(run_host(each, settings), name=each[0]) for each in hosts.values()]
    gc.freeze()
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    for task in tasks:
        task.add_done_callback(lambda _: stop.set())
    await stop.wait()
    for wave in _STOPPING_ORDER:
        stopping = [task for task in tasks if task.get_name() in wave]
        for task in stopping:
            task.cancel()
        await asyncio.gather(*stopping, return_exceptions=True)
    for task in tasks:
        with suppress(asyncio.CancelledError):
            task.result()


class _Formatter(logging.Formatter):
    def __init__(self, services: Sequence[str], as_json: bool) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        self._service, self._as_json = ",".join(services), as_json

    def format(self, record: logging.LogRecord) -> str:
        if not self._as_json:
            return without_secrets(super().format(record))
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "logger": record.name,
            "message": without_secrets(record.getMessage()),
        }
        if record.exc_info:
            line["exception"] = without_secrets(self.formatException(record.exc_info))
        return json.dumps(line)


def start_logging(services: Sequence[str], *, as_json: bool) -> None:
    """Warnings and errors go to standard error, which `up` shows. Neither form lets a secret through."""
    info, errors = logging.StreamHandler(sys.stdout), logging.StreamHandler(sys.stderr)
    info.addFilter(lambda record: record.levelno < logging.WARNING)
    errors.setLevel(logging.WARNING)
    for handler in (info, errors):
        handler.setFormatter(_Formatter(services, as_json))
    logging.basicConfig(level=logging.INFO, handlers=[info, errors], force=True)
    logging.captureWarnings(True)


if __name__ == "__main__":  # as `up` starts its children, which so need not load the command line
    sys.exit(not run(sys.argv[1:], Settings()))
