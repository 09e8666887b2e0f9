"""What reads of knowledge chains return."""

from typing import Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from attestream_contracts.knowledge.events import Decision, Finding, Write
from attestream_contracts.log.data import Erased, Prose


class Ending(msgspec.Struct, frozen=True, kw_only=True):
    """The applied proposal that superseded or retracted an item."""

    proposal: str
    by: str
    time: str
    successor: str | None = None
    reason: Prose | None = None


class KnowledgeItem(Finding, frozen=True, kw_only=True):
    """An item that a decision let in. `applied_by` is the decision's `by`, or else its `authid`."""

    state: Literal["live", "superseded", "retracted"]
    proposal: str
    run: str | None
    applied_by: str
    applied_at: str
    authid: str
    ended: Ending | None
    erased: Erased | UnsetType = UNSET


class Proposal(msgspec.Struct, frozen=True, kw_only=True):
    """A proposal, with the verdict that the ledger stored. `decision` is null until there is one."""

    id: str
    valid: bool
    score: float
    scores: dict[str, float]
    notes: Prose | None
    citation_density_min: float
    dropped: dict[str, int]
    question: Prose | None
    run: str | None
    write_count: int
    proposed_at: str
    seq: int
    decision: Decision | None = None
    decided_by: str | None = None
    decided_at: str | None = None
    reason: Prose | None = None
    conflict: str | UnsetType = UNSET
    """In a list of proposals: why one that awaits a decision can no longer be applied."""
    erased: Erased | UnsetType = UNSET


class FullProposal(Proposal, frozen=True, kw_only=True):
    """With its task and output as they were sent, and the writes that the ledger read from them."""

    task: Any
    output: Any
    writes: tuple[Write, ...]


class KnowledgePage(msgspec.Struct, frozen=True):
    """Items and proposals, each oldest first. `limit` holds for each list, and `next` goes on with both."""

    items: list[KnowledgeItem]
    proposals: list[Proposal]
    total_items: int
    total_proposals: int
    next: str | None


class KnowledgeSummary(msgspec.Struct, frozen=True):
    """`items` counts those that are live, and `pending` the valid proposals that await a decision."""

    id: str
    items: int
    proposals: int
    pending: int
    updated_at: str


class KnowledgeChains(msgspec.Struct, frozen=True):
    chains: list[KnowledgeSummary]
    total: int
    next: str | None
