"""Arize Phoenix, kept from every network: its gRPC port listens on all addresses, whatever it is told.

This module is also the keeper, which runs in a network namespace that has only loopback. It starts Phoenix,
and is its client. Each pickled order on its standard input gets a pickled answer on its standard output.
"""

import fcntl
import json
import os
import pickle
import signal
import socket
import sqlite3
import struct
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tests.benchmarks import Skipped, Unsound, require
from tests.benchmarks.machine import family, memory
from tests.benchmarks.web import Web
from tests.support import REPOSITORY

ISOLATED = ("unshare", "--map-root-user", "--net")
URL = "http://127.0.0.1:6006"
PATIENCE_S = 900
POLL_S = 0.05
STOP_TIMEOUT_S = 30

_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def require_phoenix(peers):
    peers.require()
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", "").strip() or error
        raise Skipped(f"Phoenix runs only in a network namespace, and none can be made ({cause}).") from None


@contextmanager
def phoenix(peers, folder):
    """Gives a function that calls a method of the `Keeper`. Phoenix ends with the block."""
    command = [*ISOLATED, sys.executable, "-m", __name__, peers.python, folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=REPOSITORY, start_new_session=True, **pipes) as keeper:

        def order(*call):
            try:
                pickle.dump(call, keeper.stdin)
                keeper.stdin.flush()
                return pickle.load(keeper.stdout)
            except (EOFError, BrokenPipeError):
                raise Unsound("Phoenix could not be measured; the cause is above") from None

        try:
            yield order
        except BaseException:
            keeper.terminate()  # it may be in the middle of an order
            keeper.wait()
            raise


class Keeper:
    def __init__(self, python, folder):
        self._python, self._folder = python, folder
        self._web = Web(URL)
        self._server = None

    def launch(self):
        """Seconds until it is healthy."""
        env = {
            "PATH": os.defpath,
            "HOME": str(self._folder),
            "PHOENIX_WORKING_DIR": str(self._folder),
            "PHOENIX_HOST": "127.0.0.1",
            "PHOENIX_TELEMETRY_ENABLED": "false",
            "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
        }
        command = [self._python, "-I", "-m", "phoenix.server.main", "serve"]
        began = time.perf_counter()
        with (self._folder / "phoenix.log").open("wb") as log:
            self._server = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._wait_until(self._is_healthy)
        return time.perf_counter() - began

    def memory(self):
        return memory(family(self._server.pid))

    def export(self, bodies, spans):
        """Seconds until the spans are acknowledged, and until they are stored."""
        wanted = self._stored() + spans
        began = time.perf_counter()
        self._web.export(bodies)
        acknowledged = time.perf_counter()
        # Its database is watched, and not its API, whose answers would take time from the work.
        self._wait_until(lambda: self._stored() >= wanted)
        stored = time.perf_counter()
        self._wait_until(lambda: self._counted() == wanted)
        return acknowledged - began, stored - began

    def close(self):
        if self._server:
            self._server.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._server.wait(STOP_TIMEOUT_S)
            self._server.kill()

    def _is_healthy(self):
        with suppress(OSError):
            return self._web.ask("/healthz")[0] == 200

    def _stored(self):
        with closing(sqlite3.connect(f"{(self._folder / 'phoenix.db').as_uri()}?mode=ro", uri=True)) as db:
            return db.execute("SELECT count(*) FROM spans").fetchone()[0]

    def _counted(self):
        query = json.dumps({"query": "{ projects { edges { node { recordCount } } } }"})
        projects = json.loads(self._web.ask("/graphql", query, "application/json")[1])["data"]["projects"]
        return sum(edge["node"]["recordCount"] for edge in projects["edges"])

    def _wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            if self._server.poll() is not None or time.monotonic() > deadline:
                said = (self._folder / "phoenix.log").read_text(errors="replace")[-2000:]
                raise Unsound(f"Phoenix has exited or is stuck. It said:\n{said}")
            time.sleep(POLL_S)


def _keep(python, folder):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    interfaces = [name for _, name in socket.if_nameindex()]
    require(interfaces == ["lo"], f"Phoenix may have only loopback, and would have {interfaces}")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    with closing(Keeper(python, Path(folder))) as keeper, suppress(EOFError, BrokenPipeError):
        while True:
            method, *arguments = pickle.load(sys.stdin.buffer)
            pickle.dump(getattr(keeper, method)(*arguments), sys.stdout.buffer)
            sys.stdout.flush()


if __name__ == "__main__":
    _keep(*sys.argv[1:])
