"""Which holds cover a run, and the refusal of an erasure that meets one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache

import msgspec

from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.holds.fold import Hold
from attestream_contracts.runs.labels import Labels, Link, has_labels
from attestream_contracts.spans.decide import span_run_id, trace_of_run

MAX_COVERED_CHAINS = 500
"""In one query, which then fits a message."""
_MAX_NAMED_HOLDS = 10


class Covers(msgspec.Struct, frozen=True):
    """The ids of the holds that cover each chain, by subject. Chains that none covers are left out."""

    covered: dict[str, list[str]] = {}


class Cover:
    """What some active holds cover. `find` gives a run's parent and own labels, or None for an unseen run."""

    def __init__(self, holds: Iterable[Hold], find: Callable[[str], Link | None]) -> None:
        self._find, self._by_label = cache(find), list[Hold]()
        self._by_run = defaultdict[str, dict[str, str]](dict)
        for hold in holds:
            if hold.run is None:
                self._by_label.append(hold)
            else:
                self._by_run[hold.run][hold.id] = ""
        # A hold on a run passes down just as a label does that no run overrides.
        self._labels, self._held = Labels(self._find), Labels(self._held_link)

    def of(self, run_id: str) -> set[str]:
        labels = self._labels.of(run_id) if self._by_label else {}
        return {*self._held.of(run_id), *(it.id for it in self._by_label if has_labels(labels, it.labels))}

    def _held_link(self, run_id: str) -> Link:
        link, own = self._find(run_id), self._by_run.get(run_id, {})
        if trace := trace_of_run(
            run_id
        ):  # the trace's own run can give way to its agents', after it was held
            own = own | self._by_run.get(span_run_id(trace, None), {})
        return Link(link and link.parent, own)


def held_refusal(covered: Mapping[str, Sequence[str]]) -> Refused:
    first, *others = covered
    holds = sorted({hold for holds in covered.values() for hold in holds})
    named = ", ".join(quoted(hold, 256) for hold in holds[:_MAX_NAMED_HOLDS])
    if len(holds) > _MAX_NAMED_HOLDS:
        named += f" and {len(holds) - _MAX_NAMED_HOLDS:,} more"
    what = f"{quoted(first)} and {len(others):,} more are" if others else f"{quoted(first)} is"
    return Refused(
        Code.HELD,
        f"{what} under the hold{'s' * (len(holds) > 1)} {named}; "
        "nothing that is held can be erased before `attestream hold release`",
    )
