"""Three nats-server processes, whose routes and clients all go through relays."""

import itertools
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import httpx

from attestream_services.ops.up.processes import die_with_parent
from tests.faults.network import LOOPBACK

PATIENCE_S = 120
LOG, IN_MEMORY = "ATTEST", "ATTEST_UPLOADS"
POLL_S = 0.2

# Nodes tell each other, and their clients, where the other nodes listen. Left alone, both would then
# go round the relays. So clients are told nothing, and nodes are told of a port on which nothing listens.
_CLUSTER = """
cluster {{
  name: faults
  listen: {host}:{port}
  routes: [{routes}]
  advertise: "{host}:{dead_end}"
  no_advertise: true
  ping_interval: "2s"
  ping_max: 2
  {tls}
}}
"""
_NODE = """
server_name: {name}
listen: {host}:{port}
http: {host}:{monitor}
jetstream {{ store_dir: "{store}", sync_interval: always, max_memory_store: 1GB, max_file_store: 1PB }}
{tls}
"""
_TLS = 'tls {{ cert_file: "{0}/tls.crt", key_file: "{0}/tls.key", ca_file: "{0}/ca.crt" }}'


class Security(NamedTuple):
    accounts: Path
    """As `broker config` writes it."""
    tls: Path


def wait_until(condition, timeout=PATIENCE_S):
    """Slower than the other tests' wait, since each look costs the system under test some work."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {condition!r}"
        time.sleep(POLL_S)
    return value


class Process:
    """A child of the round. Nothing else is ever signalled."""

    def __init__(self, name, command, folder, env=None):
        self.name, self.log = name, folder / f"{name}.log"
        self.command, self.env, self._process = command, env, None

    def start(self):
        with self.log.open("ab") as log:
            self._logged_before = log.tell()
            self._process = subprocess.Popen(
                list(map(str, self.command)),
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C reaches only the round, which ends them all
                preexec_fn=die_with_parent(),
            )

    def signal(self, number):
        self._process.send_signal(number)

    def kill(self):
        self._end(signal.SIGKILL)

    def stop(self):
        self._end(signal.SIGTERM)

    def _end(self, how):
        if process := self._process:
            self._process = None  # first, or another thread would take this for an exit of its own
            try:
                process.send_signal(how)
                process.wait(PATIENCE_S)
            finally:
                process.kill()

    def restart(self):
        self.stop()
        self.start()

    @property
    def has_logged(self):
        """Since it was last started."""
        return self.log.stat().st_size > self._logged_before

    @property
    def exit_code(self):
        """None unless it has ended by itself."""
        return process.poll() if (process := self._process) else None


class Node(Process):
    def __init__(self, name, program, folder, network, env=None, prefix=()):
        self.config, self._prefix = folder / f"{name}.conf", prefix
        super().__init__(name, [*prefix, program, "--config", self.config], folder, env)
        self.port, self.route_port, self.monitor = network.port(), network.port(), network.port()
        self.url = f"nats://{LOOPBACK}:{self.port}"

    def move_to(self, program):
        """From its next start on."""
        self.command, self.env = [*self._prefix, program, "--config", self.config], None

    def ask(self, path):
        """What its monitoring port says, or nothing if it does not answer."""
        with suppress(httpx.TransportError):
            url = f"http://{LOOPBACK}:{self.monitor}/{path}"
            return httpx.get(url, timeout=5, trust_env=False, verify=False).json()
        return {}

    def streams(self):
        accounts = self.ask("jsz?streams=true").get("account_details", [])
        return {each["name"]: each for account in accounts for each in account.get("stream_detail", [])}

    def states(self):
        """Of the streams on its disk."""
        return {name: each["state"] for name, each in self.streams().items() if name != IN_MEMORY}

    def log_end(self):
        return self.states().get(LOG, {}).get("last_seq", 0)

    def leads(self, stream=LOG):
        return self.streams().get(stream, {}).get("cluster", {}).get("leader") == self.name


class Cluster:
    def __init__(self, program, folder, network, size=3, env=None, security=None, disks=None):
        self._network, prefix = network, disks.prefix if disks else ()
        self.nodes = [Node(f"node{number}", program, folder, network, env, prefix) for number in range(size)]
        self._routes = {(a, b): network.wire(b.route_port) for a, b in itertools.permutations(self.nodes, 2)}
        shared = {"host": LOOPBACK, "tls": _TLS.format(security.tls) if security else ""}
        dead_end = network.port()
        for node in self.nodes:
            store = disks.add(node.name) if disks else folder / node.name
            config = _NODE.format(name=node.name, port=node.port, monitor=node.monitor, store=store, **shared)
            if routes := [wire for (a, _), wire in self._routes.items() if a is node]:
                urls = ", ".join(f'"nats://{LOOPBACK}:{wire.port}"' for wire in routes)
                config += _CLUSTER.format(port=node.route_port, routes=urls, dead_end=dead_end, **shared)
            if security:
                config += f'include "{security.accounts.relative_to(folder)}"\n'
            node.config.write_text(config)

    def start(self):
        for node in self.nodes:
            node.start()

    def close(self):
        for node in self.nodes:
            node.kill()

    def wires(self):
        """A way to each node, for one client alone."""
        return [self._network.wire(node.port) for node in self.nodes]

    def routes_of(self, node):
        return [wire for ends, wire in self._routes.items() if node in ends]

    def one_way(self, node, *, sending):
        """Hold back all that the others send to a node, or else all that it sends to them."""
        self._network.set(self.routes_of(node), "silent")
        for (caller, target), wire in self._routes.items():
            if node in (caller, target):
                self._network.set([wire], "outward" if (caller is node) == sending else "inward")

    def others(self, node):
        return [each for each in self.nodes if each is not node]

    def leader(self, among=None):
        """The node that leads the log, once there is one."""
        return wait_until(lambda: next(filter(Node.leads, among or self.nodes), None))

    def wait_whole(self):
        """Until every node knows each leader, and has each stream as far as any had it when all were up.

        The full `/healthz` will not do: a consumer that was lost in a partition can keep it failing.
        """
        wait_until(lambda: all(self._is_up(node) for node in self.nodes))
        ends = [(name, state["last_seq"]) for node in self.nodes for name, state in node.states().items()]

        def has_caught_up(states):
            return all(name in states and states[name]["last_seq"] >= end for name, end in ends)

        wait_until(lambda: all(has_caught_up(node.states()) for node in self.nodes))

    def _is_up(self, node):
        if len(self.nodes) == 1:
            return node.ask("healthz").get("status") == "ok"
        groups = [
            node.ask("jsz").get("meta_cluster"),
            *(each.get("cluster") for each in node.streams().values()),
        ]
        return all(group and group.get("leader") for group in groups)


def urls_of(wires):
    return ",".join(f"nats://{LOOPBACK}:{wire.port}" for wire in wires)
