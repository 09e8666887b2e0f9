"""The runs that a request about some runs, or about a customer, concerns."""

import msgspec

from attestream_contracts.runs.views import RunState


class Selected(msgspec.Struct, frozen=True, gc=False):
    id: str
    chain: str
    state: RunState
    parent: str | None


class Selection(msgspec.Struct, frozen=True):
    """Runs, each after its parent, and the others that share content with them."""

    runs: list[Selected]
    same_trace: list[str]
    """Other runs whose spans are on one of the chains."""
    with_copies: list[str]
    """Other runs that may hold copies of the task, context, summary or cancel reason of one of these."""
    shared: list[str] = []
    """The chains of traces that have spans with the labels, and also runs without them."""
    mixed: list[str] = []
    """The chains of traces that also hold what is another's: a run or span with another value for a label
    that was asked for or that the named runs have, or any other run where one was named alone."""

    @property
    def chains(self) -> list[str]:
        return list(dict.fromkeys((*(run.chain for run in self.runs), *self.shared)))
