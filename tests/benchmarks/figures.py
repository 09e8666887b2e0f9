"""Samples, taken by turns, and what they say about a target."""

import sys
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from tests.benchmarks import Skipped


class Target(NamedTuple):
    """A bound on the ratio to the baseline or, where there is none, on the figure itself."""

    bound: float
    at_most: bool = False
    of_ratio: bool = True

    def holds(self, value):
        return value <= self.bound if self.at_most else value >= self.bound


@dataclass
class Figure:
    name: str
    what: str
    unit: str
    ours: list[float]
    beside: str = ""
    theirs: list[float] = field(default_factory=list)
    """Round by round, like `ours`. Empty where the baseline was skipped."""
    target: Target | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def ratios(self):
        """Each round against its neighbour in time, so that a drift of the machine cancels out."""
        return [a / b for a, b in zip(self.ours, self.theirs, strict=True)] if self.theirs else []

    @property
    def reached(self):
        """None where there is no target, or nothing to hold against it."""
        judged = self.target and (self.ratios if self.target.of_ratio else self.ours)
        return self.target.holds(median(judged)) if judged else None


async def by_turns(rounds, *sides, warm_up=True):
    """A list of samples for each side. Who goes first alternates. A side that is None gives no samples.

    A side takes the share of a round's work that it is to do. The warm-up is a tenth, and is not counted.
    """
    samples = [[] for _ in sides]
    turns = [(side, taken) for side, taken in zip(sides, samples, strict=True) if side]
    for side, _ in turns if warm_up else ():
        await side(0.1)
    for number in range(rounds):
        for side, taken in reversed(turns) if number % 2 else turns:
            taken.append(await side(1))
    return samples


def column(samples, name):
    return [getattr(sample, name) for sample in samples]


def middle(samples, name):
    return median(column(samples, name))


def obstacles(check):
    """As a list of notes: why a baseline cannot run, if it cannot."""
    try:
        check()
    except Skipped as reason:
        return [str(reason)]
    return []


def tell(news):
    print(news, file=sys.stderr, flush=True)
