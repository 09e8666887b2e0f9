"""One round: start the load, play the schedule, and gather what the checker needs."""

import signal
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from tests.faults import observation
from tests.faults.cluster import Probe
from tests.faults.schedule import SDK_PRODUCERS
from tests.faults.witness import Witness

PRODUCERS = (*SDK_PRODUCERS, "http-0", "http-1")


class Load:
    def __init__(self, system, seed, rate):
        self._system, self.journals, self._counted = system, {}, {}
        for name in PRODUCERS:
            self.journals[name] = journal = system.folder / f"{name}.journal"
            journal.touch()
            self._counted[name] = (0, 0)
            system.add(
                name, "tests.faults.producer", name, seed, rate / len(PRODUCERS), system.url, journal
            ).start()

    def answered(self):
        """How many events of each producer have had their answer."""
        for name, (offset, lines) in self._counted.items():
            with self.journals[name].open("rb") as journal:
                journal.seek(offset)
                news = journal.read()
            self._counted[name] = (offset + len(news), lines + news.count(b"\n"))
        return [lines for _, lines in self._counted.values()]

    def wait_for_progress(self):
        """Of every producer, and twice, since the first answers may be from before the call."""
        for _ in range(2):
            self._system.wait_until(partial(self._all_beyond, self.answered()))

    def _all_beyond(self, counts):
        return self._refused() or all(now > then for now, then in zip(self.answered(), counts, strict=True))

    def _refused(self):
        """A producer ends by itself only then. The round has failed, and need not wait for the others."""
        return any(self._system.members[name].exit_code == 0 for name in PRODUCERS)

    def finish(self, events):
        while sum(self.answered()) < events and not self._refused():
            self.wait_for_progress()
        producers = [self._system.members[name] for name in PRODUCERS]
        (self._system.folder / "enough").touch()
        self._system.wait_until(lambda: all(producer.exit_code == 0 for producer in producers))


@contextmanager
def harmed(system, kind, process, wires):
    if kind == "kill":
        process.kill()
        yield
        process.start()
    elif kind == "pause":
        process.signal(signal.SIGSTOP)
        yield
        process.signal(signal.SIGCONT)
    else:
        system.network.set(wires, {"cut": "cut", "silence": "silent"}[kind])
        yield
        system.network.set(wires, "open")


@contextmanager
def partitioned(system, kind, node):
    """Messages are seen to cross before, not to cross meanwhile, and to cross again after."""
    a, b = system.cluster.others(node)
    ways = [(node, a), (node, b), (a, node), (b, node)]
    with closing(Probe(system.cluster.nodes)) as probe:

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
    cluster, (kind, role, seconds) = system.cluster, act.node
    leader = cluster.leader()
    victims = {"leader": [leader], "follower": cluster.others(leader)[:1], "all": cluster.nodes}[role]
    is_partition = kind in ("cut", "silence")
    with ExitStack() as node_fault:
        for node in victims:
            fault = partitioned(system, kind, node) if is_partition else harmed(system, kind, node, [])
            node_fault.enter_context(fault)
        endings = [] if act.outlast else [(seconds, node_fault)]
        for fault in act.members:
            member, ending = system.members[fault.target], ExitStack()
            ending.enter_context(harmed(system, fault.kind, member, member.wires))
            endings.append((fault.seconds, ending))
        began = time.monotonic()
        for after, ending in sorted(endings, key=lambda each: each[0]):
            time.sleep(max(0, began + after - time.monotonic()))
            ending.close()
        if act.outlast:
            cluster.leader(among=cluster.others(leader))
            if not is_partition:
                load.wait_for_progress()
    cluster.wait_whole()
    load.wait_for_progress()


def run_round(system, acts, *, seed, events, rate, say=print):
    load = Load(system, seed, rate)
    with Witness(system.url) as witness:
        load.wait_for_progress()
        for number, act in enumerate(acts, 1):
            say(f"{time.strftime('%H:%M:%S')} {sum(load.answered()):>9,} events; act {number}: {act}")
            play(system, load, act)
        load.finish(events)
        system.wait_until(lambda: witness.checkpoints)
    say(f"{time.strftime('%H:%M:%S')} {sum(load.answered()):>9,} events; reading the log and rebuilding")
    return observation.observe(system, load.journals, witness)
