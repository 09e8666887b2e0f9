"""When each lease runs out, by this process's own clock: no other machine's clock is trusted."""

import heapq
from collections.abc import Iterable

from attestream_contracts.subjects import ChainName
from attestream_projections.supervision import Watched


class Leases:
    """A lease counts from the moment at which its sign of life was first seen here.

    Made anew after every outage, it therefore gives each run a whole lease in which to be heard from.
    """

    def __init__(self) -> None:
        self.turn: int | None = None
        self._held: dict[ChainName, tuple[int, float]] = {}
        """Each run's last sign of life, and when its lease runs out."""
        self._checks: list[tuple[float, ChainName]] = []
        """One for each run, at or before its deadline."""

    def observe(self, changes: Iterable[Watched], now: float) -> None:
        for chain, watch, turn in changes:
            self.turn = max(self.turn or 0, turn)
            held = self._held.get(chain)
            if not (watch.leased and watch.lease_s):
                self._held.pop(chain, None)
            elif held is None or held[0] != watch.alive_seq:
                self._held[chain] = watch.alive_seq, now + watch.lease_s
                if held is None:
                    heapq.heappush(self._checks, (now + watch.lease_s, chain))
        if len(self._checks) > 2 * len(self._held) + 1000:  # most runs stop long before their first check
            self._checks = sorted((deadline, chain) for chain, (_, deadline) in self._held.items())

    def expired(self, now: float, ask_again_s: float) -> list[ChainName]:
        """The runs whose lease has run out. One that is not marked comes up again."""
        found: dict[ChainName, None] = {}
        while self._checks and self._checks[0][0] <= now:
            _, chain = heapq.heappop(self._checks)
            if chain in self._held and chain not in found:
                deadline = self._held[chain][1]
                if deadline <= now:
                    found[chain] = None
                heapq.heappush(self._checks, (deadline if deadline > now else now + ask_again_s, chain))
        return list(found)
