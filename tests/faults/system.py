"""The product on a cluster: two ledgers and every other service, each a process with a home of its own."""

import os
import shutil
import sys
from contextlib import ExitStack, closing, suppress

import httpx

from attestream_services.runtime.startup import PROJECTORS
from tests.faults.cluster import PATIENCE_S, Cluster, Process, urls_of, wait_until
from tests.faults.network import LOOPBACK, Network
from tests.support import REPOSITORY

LEDGERS = ("ledger-a", "ledger-b")
SERVICES = (*LEDGERS, *PROJECTORS, "gateway")
PRODUCT = "attestream_services"


class Member(Process):
    """A Python process that reaches the nodes through wires of its own."""

    def __init__(self, name, arguments, folder, cluster):
        self.home, self.wires = folder / name, cluster.wires()
        env = {name: value for name, value in os.environ.items() if not name.startswith("ATTESTREAM_")} | {
            "ATTESTREAM_HOME": str(self.home),
            "ATTESTREAM_NATS_URL": urls_of(self.wires),
            "ATTESTREAM_CONTENT_KEY": str(folder / "content.key"),
            "ATTESTREAM_REPLICAS": str(len(cluster.nodes)),
            "PYTHONPATH": str(REPOSITORY),
        }
        super().__init__(name, [sys.executable, "-m", *arguments], folder, env)


class System:
    """A context manager. With `together`, all services but the ledgers share one process."""

    def __init__(self, program, folder, *, nodes=3, ledger=PRODUCT, together=False):
        self.folder, self.members, self._exits = folder, {}, ExitStack()
        self.network = self._exits.enter_context(closing(Network()))
        self.cluster = self._exits.enter_context(closing(Cluster(program, folder, self.network, nodes)))
        port = self.network.port()
        self.url = f"http://{LOOPBACK}:{port}"
        self.http = self._exits.enter_context(httpx.Client(base_url=self.url, timeout=30, trust_env=False))
        for name in LEDGERS:
            self.add(name, ledger, "serve", "ledger")
        if together:
            self.projectors = [
                self.add("rest", PRODUCT, "serve", *PROJECTORS, "gateway", "--http-port", port)
            ]
        else:
            self.projectors = [self.add(name, PRODUCT, "serve", name) for name in PROJECTORS]
            self.add("gateway", PRODUCT, "serve", "gateway", "--http-port", port)

    def add(self, name, *arguments):
        self.members[name] = member = Member(name, arguments, self.folder, self.cluster)
        self._exits.callback(member.kill)
        return member

    def __enter__(self):
        with self._exits as exits:
            self.cluster.start()
            for member in self.members.values():  # at once: they must wait for the cluster by themselves
                member.start()
            self.wait_ready()
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *_):
        self._exits.close()

    def wait_until(self, condition, timeout=PATIENCE_S):
        """Fails at once if a process gives up."""

        def holds():
            for each in (*self.cluster.nodes, *self.members.values()):
                assert not each.exit_code, f"{each.name} exited:\n{each.log.read_text()[-3000:]}"
            return condition()

        try:
            return wait_until(holds, timeout)
        except AssertionError as failure:
            failure.add_note(f"waited for {condition!r}; not ready: {self._unready()}")
            raise

    def wait_ready(self, timeout=PATIENCE_S):
        self.wait_until(lambda: not self._unready(), timeout)

    def _unready(self):
        with suppress(httpx.TransportError):
            statuses = self.http.get("/readyz").json()["services"]
            return {name: status for name, status in statuses.items() if not status["ready"]}
        return {"gateway": "no answer"}

    def stop_projectors(self):
        for member in self.projectors:
            member.kill()

    def rebuild_projectors(self):
        """Start them on nothing. The notary keeps its key and what it has signed."""
        for member in self.projectors:
            for folder in ("projections", "traces"):
                shutil.rmtree(member.home / folder, ignore_errors=True)
            member.start()
