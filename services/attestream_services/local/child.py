"""One process under `up`: its start, its log and its end."""

import asyncio
import ctypes
import logging
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from logging.handlers import RotatingFileHandler
from pathlib import Path

from attestream_services.local.terminal import warn

LOG_FILE_LIMIT_BYTES = 5 * 2**20
LINE_LIMIT_BYTES = 2**16
LAST_LINES = 15
STOP_GRACE_S = 10.0

PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Child:
    name: str
    command: Sequence[str]
    env: Mapping[str, str]
    is_trouble: Callable[[str], bool] = lambda line: True
    """Which lines of its stderr also belong in the terminal."""
    stop_grace_s: float = STOP_GRACE_S


@dataclass(frozen=True)
class Exit:
    how: str
    last_lines: Sequence[str] = ()


class Log:
    """A child's output: the file, one older file beside it, and the last lines for an error message."""

    def __init__(self, path: Path) -> None:
        self.last_lines: deque[str] = deque(maxlen=LAST_LINES)
        self._file = RotatingFileHandler(path, maxBytes=LOG_FILE_LIMIT_BYTES, backupCount=1, encoding="utf-8")

    def write(self, line: str) -> None:
        self.last_lines.append(line)
        self._file.emit(logging.makeLogRecord({"msg": line}))

    def close(self) -> None:
        self._file.close()


async def run_once(child: Child, log_file: Path, on_start: Callable[[int], None]) -> Exit:
    """Run the child until it ends. However this returns, cancelled too, the process is gone."""
    with closing(Log(log_file)) as log:

        def log_and_show(line: str) -> None:
            log.write(line)
            if child.is_trouble(line):
                warn(f"{child.name}: {line}")

        process = await _spawn(child)
        # Reading goes on while the process stops: it must never block on a full pipe.
        output = asyncio.gather(_relay(process.stdout, log.write), _relay(process.stderr, log_and_show))
        try:
            on_start(process.pid)
            code = await process.wait()
        finally:
            await _stop(process, child.stop_grace_s)
            await output
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        return Exit(how, tuple(log.last_lines))


async def _spawn(child: Child) -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        *child.command,
        env=child.env,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        limit=LINE_LIMIT_BYTES,
        start_new_session=True,  # Ctrl-C reaches only `up`, which stops the children in order.
        preexec_fn=_tie_to_this_process(),
    )


def _tie_to_this_process() -> Callable[[], None] | None:
    """What a child runs first so that Linux kills it when this process dies, even by `kill -9`."""
    if sys.platform != "linux":
        return None
    # Looked up before the fork: the dynamic loader's lock may be held by a thread that the child lacks.
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def tie() -> None:
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:  # It died before the tie held.
            os._exit(1)

    return tie


async def _relay(stream: asyncio.StreamReader | None, write: Callable[[str], None]) -> None:
    assert stream is not None
    while not stream.at_eof():
        try:
            line = await stream.readline()
        except ValueError:
            write(f"[left out part of a line of over {LINE_LIMIT_BYTES} bytes]")
        else:
            if line:
                write(line.decode(errors="replace").rstrip())


async def _stop(process: asyncio.subprocess.Process, grace_s: float) -> None:
    with suppress(ProcessLookupError):
        process.terminate()
        try:
            async with asyncio.timeout(grace_s):
                await process.wait()
        except TimeoutError:
            process.kill()
    await process.wait()
