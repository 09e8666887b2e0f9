"""The product as `deploy/` lays it out, with a second ledger: accounts, TLS, tokens and a disk for each."""

import json
import os
import re
import shutil
import ssl
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

import httpx

from attestream.transport.client import Client
from attestream.transport.settings import Settings
from attestream_services.ops.up.download import Unavailable
from tests.faults.cluster import PATIENCE_S, Cluster, Process, Security, urls_of, wait_until
from tests.faults.network import LOOPBACK, Network
from tests.faults.round.disks import Disks
from tests.support import REPOSITORY
from tests.support.secured import write_certificates
from tests.support.witnesses import Litewitness

PRODUCT = "attestream_services"
LEDGERS = ("ledger-a", "ledger-b")
PROJECTORS = {
    **{name: [name] for name in ("traces", "lineage", "axes", "notary")},
    "shared-projectors": ["tracking", "knowledge", "supervisor", "attachments"],
}
"""The services of each process."""
TENANT = "agents"
API = "/api/v1/default"
WHOLE_LOG_PATIENCE_S = 900


class Release(NamedTuple):
    nats_server: os.PathLike
    code: str = ""
    """A `PYTHONPATH`, unless it is the code that is installed."""


class Member(Process):
    """A Python process, with a home on its own disk, and wires of its own to the nodes or the gateway."""

    def __init__(self, system, name, arguments, wires, env):
        self.wires, home = wires, system.disks.add(name)
        command = [*system.disks.prefix, sys.executable, "-m", *arguments]
        super().__init__(name, command, system.folder, system.env(HOME=home, **env))


class Witness(Litewitness):
    """Another maker's, which can be harmed like a member."""

    name, wires, kill = "witness", (), Litewitness.stop

    def signal(self, number):
        self._process.send_signal(number)


class System:
    """A context manager. With `together`, the projectors and the notary share one process."""

    def __init__(self, release, folder, *, nodes=3, ledger=PRODUCT, together=False, mounted=True):
        self.release, self.folder, self.members, self.witness = release, folder, {}, None
        self.config, self._exits = folder / "config", ExitStack()
        self.network = self._exits.enter_context(closing(Network()))
        self.disks = self._exits.enter_context(closing(Disks(folder / "disks", mounted=mounted)))
        self._exits.push(lambda failure, *_: failure and self.disks.keep())
        self.tls = self._write_certificates()
        security = Security(self.config / "servers/accounts.conf", self.tls)
        # On several threads and a busy machine, 2.10.27 sometimes starts mute in its Raft groups.
        env = os.environ | {"GOMAXPROCS": "1"} if release.code else None
        self.cluster = Cluster(release.nats_server, folder, self.network, nodes, env, security, self.disks)
        self._exits.callback(self.cluster.close)
        self._port = self.network.port()
        # The first release's gateway has no TLS of its own, and an upgrade keeps the clients' address.
        self._scheme = "http" if release.code else "https"
        self.url = f"{self._scheme}://{LOOPBACK}:{self._port}"
        self._add_services(ledger, together)

    def _write_certificates(self):
        """Two sets, each of its own authority. Everyone trusts both, and the first is in use."""
        sets = [write_certificates(self.folder / "certificates" / name) for name in "ab"]
        tls = shutil.copytree(sets[0], self.folder / "tls")
        (tls / "ca.crt").write_text("".join((each / "ca.crt").read_text() for each in sets))
        return tls

    def _add_services(self, ledger, together):
        hosts = (
            {"rest": [name for names in PROJECTORS.values() for name in names]} if together else PROJECTORS
        )
        key = "services/services.nk"
        self.projectors = [self.add_on_nats(name, key, PRODUCT, "serve", *hosts[name]) for name in hosts]
        self.ledgers = [self.add_on_nats(name, key, ledger, "serve", "ledger") for name in LEDGERS]
        flags = ["--auth", "--http-port", self._port]
        if self._scheme == "https":
            flags += ["--tls-cert", self.tls / "tls.crt", "--tls-key", self.tls / "tls.key"]
        self.gateway = self.add_on_nats("gateway", key, PRODUCT, "serve", "gateway", *flags)
        self.services = [*self.projectors, *self.ledgers, self.gateway]

    def env(self, **settings):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("ATTESTREAM_")}
        path = os.pathsep.join(filter(None, [self.release.code, str(REPOSITORY)]))
        return (
            inherited
            | {"PYTHONPATH": path}
            | {f"ATTESTREAM_{name}": str(it) for name, it in settings.items()}
        )

    def _on_nats(self, urls, key):
        access = {"NATS_URL": urls, "NATS_CREDENTIALS": self.config / key, "NATS_CA": self.tls / "ca.crt"}
        return access | {"REPLICAS": len(self.cluster.nodes)}

    def add_on_nats(self, name, key, *arguments):
        wires = self.cluster.wires()
        return self._add(Member(self, name, arguments, wires, self._on_nats(urls_of(wires), key)))

    def add_on_http(self, name, token, *arguments):
        wire = self.network.wire(self._port)
        env = {
            "URL": f"{self._scheme}://{LOOPBACK}:{wire.port}",
            "TOKEN": token,
            "CA_FILE": self.tls / "ca.crt",
        }
        return self._add(Member(self, name, arguments, [wire], env))

    def _add(self, member):
        self.members[member.name] = member
        self._exits.callback(member.kill)
        return member

    def cli(self, *arguments, key="services/services.nk"):
        urls = ",".join(node.url for node in self.cluster.nodes)
        env = self.env(HOME=self.folder / "operator", **self._on_nats(urls, key))
        return self._run([sys.executable, "-m", PRODUCT, *map(str, arguments)], env)

    @staticmethod
    def _run(command, env, patience_s=PATIENCE_S):
        """Gives what it prints. After an outage it is run again, as its message tells a user to."""

        def has_run():
            ran = subprocess.run(
                command, env=env, capture_output=True, text=True, timeout=patience_s, check=False
            )
            assert ran.returncode in (0, 3), (
                f"{command} exited with {ran.returncode}: {ran.stdout}{ran.stderr}"
            )
            return ran.returncode == 0 and ran

        return wait_until(has_run, patience_s).stdout

    def write_config(self):
        """Of what it writes, the nodes take the accounts. Their own files must name the relays."""
        self.cli("broker", "config", self.config, "--tenant", f"{TENANT}:producer:default")

    def set_up_streams(self):
        self.cli("broker", "setup", "--wait", PATIENCE_S, key="admin/admin.nk")

    def client(self, token, timeout=30):
        trust = ssl.create_default_context(cafile=self.tls / "ca.crt")
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.Client(
            base_url=self.url, headers=headers, timeout=timeout, verify=trust, trust_env=False
        )

    def admin_on_nats(self):
        access = {"nats_credentials": self.config / "admin/admin.nk", "nats_ca": self.tls / "ca.crt"}
        return Client(Settings(nats_url=self.cluster.nodes[0].url, **access))

    def new_token(self, role):
        return self.ask("POST", f"{API}/tokens", json={"role": role}).raise_for_status().json()

    def ask(self, method, path, **options):
        """As the admin, until the answer is no outage."""

        def answered():
            with suppress(httpx.TransportError):
                response = self.http.request(method, path, **options)
                return response.status_code != 503 and response

        return self.wait_until(answered)

    def __enter__(self):
        with self._exits as exits:
            self.write_config()
            self.cluster.start()
            for (
                member
            ) in self.services:  # at once: they must wait for the cluster and its streams by themselves
                member.start()
            self.set_up_streams()
            self.admin = self.cli("token", "create", "--role", "admin", "--all-namespaces").strip()
            self.http = exits.enter_context(self.client(self.admin))
            self.wait_ready()
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *failure):
        self._exits.__exit__(*failure)

    def start_witness(self):
        """Gives its key, if one can be had."""
        try:
            self.witness = self._exits.enter_context(Witness(self.folder))
        except (Unavailable, OSError):
            return None
        self.tell_witness(self.ask("GET", f"{API}/keys").text.split()[0])
        policy = self.folder / "witnesses.policy"
        policy.write_text(f"{self.witness.line}\nquorum {self.witness.key.name}\n")
        self.cli("witness", "set", policy)
        return str(self.witness.key)

    def start_monitor(self, *, has_format_1):
        """Gives its key. Its own token is refused lines of format 1, so it checks those with a reader's."""
        monitor = self.add_on_http("monitor", self.new_token("monitor")["token"], PRODUCT, "monitor")
        if has_format_1:
            self._run(
                [*monitor.command, "--once"],
                monitor.env | {"ATTESTREAM_TOKEN": self.new_token("reader")["token"]},
                WHOLE_LOG_PATIENCE_S,
            )
        monitor.start()
        return self.wait_until(lambda: re.search(r"(?m)^monitor \S+ (\S+)\n", monitor.log.read_text()))[1]

    def tell_witness(self, key):
        if self.witness:
            self.witness.register(f"{key.partition('+')[0]}/default/1", key)

    def wait_until(self, condition, timeout=PATIENCE_S):
        """Fails at once if a process gives up."""

        def holds():
            for each in (*self.cluster.nodes, *self.members.values()):
                assert not each.exit_code, f"{each.name} exited:\n{each.log.read_text()[-3000:]}"
            return condition()

        try:
            return wait_until(holds, timeout)
        except AssertionError as failure:
            unready = {name: status for name, status in self.statuses().items() if not status["ready"]}
            failure.add_note(f"waited for {condition!r}; not ready: {unready}")
            raise

    def statuses(self):
        with suppress(httpx.TransportError, json.JSONDecodeError, KeyError):
            return self.http.get("/readyz").json()["services"]
        return {"gateway": {"ready": False}}

    def wait_ready(self, timeout=PATIENCE_S):
        self.wait_until(lambda: all(status["ready"] for status in self.statuses().values()), timeout)

    def wipe(self, member):
        """The notary keeps its key and what it has signed, which cannot be rebuilt."""
        self.disks.wipe(member.name, keep=["notary"])
