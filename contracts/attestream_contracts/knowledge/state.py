"""A knowledge chain, as the fold of its entries: all that the ledger must remember in order to decide."""

from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from rpds import HashTrieMap

from attestream_contracts.entry import Head, Record
from attestream_contracts.events import Decision, KnowledgeDecided, KnowledgeProposed
from attestream_contracts.knowledge.findings import Write, added_by, ended_by


class Change(NamedTuple):
    """A write, by the ids of the items that it touches."""

    ends: str | None
    adds: str | None


class Proposed(NamedTuple):
    head: Head
    faults: str | None
    """The verdict's notes: None where it is valid."""
    changes: tuple[Change, ...]
    decision: Decision | None = None


class Standing(NamedTuple):
    live: bool
    changed_seq: int
    changed_by: str
    """The proposal whose decision last touched the item."""


class Knowledge(msgspec.Struct, frozen=True):
    proposals: "HashTrieMap[str, Proposed]" = msgspec.field(default_factory=HashTrieMap)
    items: "HashTrieMap[str, Standing]" = msgspec.field(default_factory=HashTrieMap)


def evolve_knowledge(state: Knowledge, record: Record) -> Knowledge:
    match record.event:
        case KnowledgeProposed(proposal_id) if verdict := record.notes.verdict:
            proposed = Proposed(record.head, verdict.notes, tuple(map(_change, record.notes.writes)))
            return replace(state, proposals=state.proposals.insert(proposal_id, proposed))
        case KnowledgeDecided(proposal_id, decision) if before := state.proposals.get(proposal_id):
            items = state.items
            for change in before.changes if decision == "apply" else ():
                for item_id, live in ((change.ends, False), (change.adds, True)):
                    if item_id:
                        items = items.insert(item_id, Standing(live, record.entry.seq, proposal_id))
            decided = before._replace(changes=(), decision=decision)
            return Knowledge(state.proposals.insert(proposal_id, decided), items)
    return state


def _change(write: Write) -> Change:
    item = added_by(write)
    return Change(ended_by(write), item.id if item else None)
