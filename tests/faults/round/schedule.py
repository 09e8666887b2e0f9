"""What goes wrong in a round, and in which order. It depends on the seed alone."""

import itertools
import random
from typing import NamedTuple

from tests.faults.round.system import LEDGERS, PROJECTORS

ON_THE_NETWORK = ("cut", "silence")
"""Connections are reset, or carry nothing. On a node these are partitions."""
ON_THE_DISK = ("wipe", "full")
KINDS = ("kill", "pause", *ON_THE_NETWORK, *ON_THE_DISK)
MEMBER_FAULTS_IN_ACT = 4

HARMS = {
    **dict.fromkeys([*LEDGERS, *PROJECTORS], KINDS),
    **dict.fromkeys(["gateway", "monitor"], ("kill", "pause", *ON_THE_NETWORK)),
    "witness": ("kill", "pause"),
    # A producer that is killed forgets what it was told, and so proves nothing.
    **dict.fromkeys(["sdk-nats", "sdk-http"], ("pause", *ON_THE_NETWORK)),
}
"""What can happen to each member."""
ROTATIONS = ("nats_keys", "certificates", None, None, None, None)


class Fault(NamedTuple):
    kind: str
    target: str
    """A member's name. For a node: `leader` (of the log), `follower` or `all`."""
    seconds: float

    def __str__(self):
        return f"{self.kind} {self.target} {self.seconds:g}s"


class Act(NamedTuple):
    """One fault of the cluster, and the faults of members that begin with it."""

    node: Fault
    members: tuple[Fault, ...]
    outlast: bool
    """The node's fault goes on until the other two have shown that they can do without it."""
    rotation: str | None
    """What is replaced afterwards, still under load."""

    def __str__(self):
        members, then = ", ".join(map(str, self.members)), f"; then new {self.rotation}" * bool(self.rotation)
        return f"{self.node}{' and until failover' * self.outlast}: {members}{then}"


def _deck(rng, cards):
    """Every card comes up before any comes up again."""
    while True:
        yield from rng.sample(cards, len(cards))


def acts(seed):
    """Acts for ever. The first two take the leader away for good: by its disk, and by another way."""
    rng = random.Random(seed)
    opening = [(rng.choice(kinds), "leader", True) for kinds in (ON_THE_DISK, KINDS[:4])]
    cards = [(kind, "leader", outlast) for kind in KINDS for outlast in (True, False)]
    cards += [(kind, "follower", False) for kind in KINDS] + [("kill", "all", False), ("full", "all", False)]
    targets, kinds = _deck(rng, list(HARMS)), {each: _deck(rng, each) for each in HARMS.values()}
    rotations = itertools.chain([None] * len(opening), _deck(rng, ROTATIONS))
    for kind, node, outlast in itertools.chain(opening, _deck(rng, cards)):
        members = {}
        while len(members) < MEMBER_FAULTS_IN_ACT:
            target = next(targets)
            members[target] = Fault(next(kinds[HARMS[target]]), target, round(rng.uniform(0.2, 3), 1))
        on_a_node = Fault(kind, node, round(rng.uniform(0.5, 6), 1))
        yield Act(on_a_node, tuple(members.values()), outlast, next(rotations))


def schedule(seed, faults):
    return list(itertools.islice(acts(seed), -(-faults // (1 + MEMBER_FAULTS_IN_ACT))))
