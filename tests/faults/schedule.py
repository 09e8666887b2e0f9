"""What goes wrong in a round, and in which order. It depends on the seed alone."""

import itertools
import random
from typing import NamedTuple

from tests.faults.system import LEDGERS, SERVICES

SDK_PRODUCERS = ("sdk-0", "sdk-1")
NODE_FAULTS = ("kill", "pause", "cut", "silence")
"""On a node, the last two are partitions: its routes are reset, or carry nothing."""
SERVICE_FAULTS_IN_ACT = 4


class Fault(NamedTuple):
    kind: str
    target: str
    """A member's name. For a node: `leader` (of the log), `follower` or `all`."""
    seconds: float

    def __str__(self):
        return f"{self.kind} {self.target} {self.seconds:g}s"


class Act(NamedTuple):
    """One fault of the cluster, and the faults of services and producers that begin with it."""

    node: Fault
    members: tuple[Fault, ...]
    outlast: bool
    """The node's fault goes on until the other two have shown that they can do without it."""

    def __str__(self):
        return f"{self.node}{' and until failover' * self.outlast}: {', '.join(map(str, self.members))}"


def _deck(rng, cards):
    """Every card comes up before any comes up again."""
    while True:
        yield from rng.sample(cards, len(cards))


def acts(seed):
    """Acts for ever. The first two take the leader away for good, by its process and by the network."""
    rng = random.Random(seed)
    opening = [(rng.choice(kinds), "leader", True) for kinds in (NODE_FAULTS[:2], NODE_FAULTS[2:])]
    cards = [(kind, "leader", outlast) for kind in NODE_FAULTS for outlast in (True, False)]
    cards += [(kind, "follower", False) for kind in NODE_FAULTS] + [("kill", "all", False)]
    targets, kinds = _deck(rng, [*SERVICES, *LEDGERS, *SDK_PRODUCERS]), _deck(rng, NODE_FAULTS)
    for kind, node, outlast in itertools.chain(opening, _deck(rng, cards)):
        members = {}
        while len(members) < SERVICE_FAULTS_IN_ACT:
            target = next(targets)
            # A producer that is killed forgets what it was told, and so proves nothing.
            harm = rng.choice(NODE_FAULTS[1:]) if target in SDK_PRODUCERS else next(kinds)
            members[target] = Fault(harm, target, round(rng.uniform(0.2, 3), 1))
        yield Act(Fault(kind, node, round(rng.uniform(0.5, 6), 1)), tuple(members.values()), outlast)


def schedule(seed, faults):
    return list(itertools.islice(acts(seed), -(-faults // (1 + SERVICE_FAULTS_IN_ACT))))
