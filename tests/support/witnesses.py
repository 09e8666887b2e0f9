"""Debian's litewitness, and our own monitor inside a test's event loop."""

import asyncio
import socketserver
import subprocess
import threading
from base64 import b64encode
from contextlib import asynccontextmanager, suppress
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from platformdirs import user_cache_path

from attestream_contracts.api.queries import GetWitnesses
from attestream_contracts.proof.checkpoint import WITNESS_KEY, VerifierKey
from attestream_services.monitor.follower import Trust
from attestream_services.monitor.monitor import load_key, open_monitor
from attestream_services.ops.up.download import unpack_debian_package
from tests.support.secured import node_port, probe
from tests.support.waiting import async_wait_until, wait_until


def litewitness_programs():
    """Their folder, fetched on first use. Raises `Unavailable` or `OSError`."""
    cache = user_cache_path("attestream", appauthor=False)
    if not (cache / "torchwood").exists():
        cache.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=cache, prefix="fetch-") as scratch:
            programs = unpack_debian_package("torchwood", Path(scratch)) / "usr/bin"
            with suppress(OSError):  # another process was first
                programs.rename(cache / "torchwood")
    return cache / "torchwood"


def _strings(*parts):
    return b"".join(len(part).to_bytes(4) + part for part in parts)


class _Agent(socketserver.StreamRequestHandler):
    """litewitness signs through ssh-agent. These are the two requests that it makes of one."""

    def handle(self):
        while request := self.rfile.read(int.from_bytes(self.rfile.read(4))):
            if request[0] == 11:
                answer = b"\x0c" + (1).to_bytes(4) + _strings(self.server.public, b"")
            else:
                data = request[1 + len(_strings(self.server.public)) + 4 : -4]
                answer = b"\x0e" + _strings(_strings(b"ssh-ed25519", self.server.private.sign(data)))
            self.wfile.write(_strings(answer))


class Litewitness:
    """A context manager. `line` names it in a policy file. It knows no log until it is told to `register`."""

    def __init__(self, folder, name="witness.test/w1"):
        self._programs, self._db, self._log = (
            litewitness_programs(),
            folder / "witness.db",
            folder / "witness.log",
        )
        self._private, self._port, self._origins = Ed25519PrivateKey.generate(), node_port(), set()
        self.key = VerifierKey(name, self._private.public_key().public_bytes_raw(), WITNESS_KEY)
        self.line = f"witness {name} {self.key} http://127.0.0.1:{self._port}"

    def __enter__(self):
        self._sockets = TemporaryDirectory()  # a socket's path must be short
        self._agent = socketserver.ThreadingUnixStreamServer(f"{self._sockets.name}/agent", _Agent)
        self._agent.private, self._agent.public = self._private, _strings(b"ssh-ed25519", self.key.public)
        self._agent.daemon_threads = True
        threading.Thread(target=self._agent.serve_forever, args=[0.02], daemon=True).start()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._agent.shutdown()
        self._agent.server_close()
        self._sockets.cleanup()

    def start(self):
        fingerprint = b64encode(sha256(self._agent.public).digest()).decode().rstrip("=")
        command = [self._programs / "litewitness", "-db", self._db, "-name", self.key.name]
        command += ["-ssh-agent", self._agent.server_address, "-key", f"SHA256:{fingerprint}"]
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [*command, "-listen", f"127.0.0.1:{self._port}"], stdout=log, stderr=log
            )
        wait_until(lambda: self._process.poll() is not None or probe(self._port, "/"))
        assert self._process.poll() is None, self._log.read_text()

    def stop(self):
        self._process.kill()
        self._process.wait()

    def register(self, origin, key):
        steps = [["add-log"]] * (origin not in self._origins) + [["add-key", "-key", str(key)]]
        for action, *more in steps:
            command = [self._programs / "witnessctl", action, "-db", self._db, "-origin", origin, *more]
            subprocess.run(command, check=True, capture_output=True)
        self._origins.add(origin)


@asynccontextmanager
async def monitoring(client, folder, namespace="default"):
    """Gives the task of a monitor that has enrolled itself. If it ends by itself, it raises its `Alarm`."""
    cosigner = load_key(folder, None)
    with open_monitor(client, folder, cosigner, [namespace], Trust()) as monitor:
        task = asyncio.create_task(monitor.run(None))

        async def has_cosigned():
            states = (await client.ask(namespace, GetWitnesses())).witnesses
            return task.done() or any(each.key == str(cosigner.key) and each.time for each in states)

        try:
            await async_wait_until(has_cosigned)
            yield task
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
