"""Doing a fault, and undoing it."""

import json
import signal
import socket
import ssl
import time
from base64 import urlsafe_b64encode
from contextlib import ExitStack, closing, contextmanager

import nkeys

from tests.faults.cluster import PATIENCE_S
from tests.faults.network import LOOPBACK
from tests.faults.round.schedule import ON_THE_NETWORK

NO_ROOM = "no space left on device"


@contextmanager
def harmed(system, kind, process, wires):
    if kind in ("kill", "wipe"):
        process.kill()
        if kind == "wipe":
            system.wipe(process)
        yield
        process.start()
    elif kind == "pause":
        process.signal(signal.SIGSTOP)
        yield
        process.signal(signal.SIGCONT)
    elif kind == "full":
        with system.disks.full(process.name):
            yield
    else:
        system.network.set(wires, {"cut": "cut", "silence": "silent"}[kind])
        yield
        system.network.set(wires, "open")


@contextmanager
def out_of_room(system, nodes):
    """Until a write has failed. Then, as the manual says, room is made and the server restarted."""

    def failures():
        return {node: node.log.read_text().count(NO_ROOM) for node in nodes}

    before = failures()
    with ExitStack() as disks:
        for node in nodes:
            disks.enter_context(system.disks.full(node.name))
        system.wait_until(lambda: failures() != before)
        yield
    for node, count in failures().items():
        if count > before[node]:
            node.restart()


@contextmanager
def partitioned(system, kind, node):
    """Messages are seen to cross before, not to cross meanwhile, and to cross again after."""
    a, b = system.cluster.others(node)
    ways = [(node, a), (node, b), (a, node), (b, node)]
    with closing(Probe(system)) as probe:

        def crossings(word):
            return [probe.crosses(word, *way) for way in ways]

        system.wait_until(lambda: all(crossings("before")))
        with harmed(system, kind, node, system.cluster.routes_of(node)):
            crossings("meanwhile")
            yield
            crossings("meanwhile")
            system.wait_until(lambda: probe.crosses("meanwhile", a, b))
            assert not any(crossings("meanwhile")), f"a message went round the partition of {node.name}"
        system.wait_until(lambda: all(crossings("after")))


def play(system, load, act):
    """Gives the faults that were played: all, unless there is no witness or no disk can be filled."""
    cluster, (kind, role, seconds) = system.cluster, act.node
    members = system.members | {"witness": system.witness}
    played = [
        fault
        for fault in (act.node, *act.members)
        if (system.disks.can_fill or fault.kind != "full") and (system.witness or fault.target != "witness")
    ]
    leader, outlast = cluster.leader(), act.outlast and act.node in played
    victims = {"leader": [leader], "follower": cluster.others(leader)[:1], "all": cluster.nodes}[role]
    with ExitStack() as node_fault:
        for each in _node_faults(system, kind, victims) if act.node in played else ():
            node_fault.enter_context(each)
        endings = [] if outlast else [(seconds, node_fault)]
        for fault in (each for each in act.members if each in played):
            member, ending = members[fault.target], ExitStack()
            ending.enter_context(harmed(system, fault.kind, member, member.wires))
            endings.append((fault.seconds, ending))
        began = time.monotonic()
        for after, ending in sorted(endings, key=lambda each: each[0]):
            time.sleep(max(0, began + after - time.monotonic()))
            ending.close()
        if outlast:
            cluster.leader(among=cluster.others(leader))
            if kind not in ON_THE_NETWORK:
                load.wait_for_progress()
    cluster.wait_whole()
    load.wait_for_progress()
    return played


def _node_faults(system, kind, nodes):
    if kind == "full":
        return [out_of_room(system, nodes)]
    if kind in ON_THE_NETWORK:
        return [partitioned(system, kind, node) for node in nodes]
    return [harmed(system, kind, node, []) for node in nodes]


class Probe:
    """A bare NATS client on each node, to see whether a message gets from one to another."""

    def __init__(self, system):
        self._sockets = {node: self._connect(system, node) for node in system.cluster.nodes}
        self._heard = dict.fromkeys(self._sockets, b"")

    @staticmethod
    def _connect(system, node):
        plain = socket.create_connection((LOOPBACK, node.port), PATIENCE_S)
        with plain.makefile("rb") as greeting:
            nonce = json.loads(greeting.readline().removeprefix(b"INFO"))["nonce"]
        key = nkeys.from_seed(bytearray((system.config / "admin/admin.nk").read_bytes().strip()))
        signature = urlsafe_b64encode(key.sign(nonce.encode())).decode().rstrip("=")
        login = json.dumps({"verbose": False, "nkey": key.public_key.decode(), "sig": signature})
        trust = ssl.create_default_context(cafile=system.tls / "ca.crt")
        secured = trust.wrap_socket(plain, server_hostname=LOOPBACK)
        secured.sendall(f"CONNECT {login}\r\nSUB probe.{node.name}.> 1\r\n".encode())
        return secured

    def crosses(self, word, sender, receiver):
        """Send a word, and tell whether it has arrived, this time or an earlier one."""
        subject = f"probe.{receiver.name}.{sender.name}.{word}".encode()
        self._sockets[sender].sendall(b"PONG\r\nPUB %b 0\r\n\r\n" % subject)
        pongs = self._heard[receiver].count(b"PONG")
        self._sockets[receiver].sendall(b"PING\r\n")
        while self._heard[receiver].count(b"PONG") == pongs:
            data = self._sockets[receiver].recv(65536)
            assert data, f"{receiver.name} closed the probe's connection"
            self._heard[receiver] += data
        return subject in self._heard[receiver]

    def close(self):
        for each in self._sockets.values():
            each.close()
