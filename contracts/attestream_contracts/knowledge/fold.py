"""A knowledge chain, as the fold of its entries: all that the ledger must remember in order to decide."""

from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import UNSET
from msgspec.structs import asdict, replace
from rpds import HashTrieMap

from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.knowledge import events
from attestream_contracts.knowledge.judging import plain_data
from attestream_contracts.knowledge.views import FullProposal
from attestream_contracts.log.entry import Head, Record
from attestream_contracts.log.erasure import ContentErased, covers, erasure_of
from attestream_contracts.log.sealing import BLANK
from attestream_contracts.text import shorten

MAX_QUESTION_CHARS = 200


class Proposed(NamedTuple):
    head: Head
    faults: str | None
    """The verdict's notes: None where it is valid."""
    changes: tuple[tuple[str, bool], ...]
    """In order: each item that its writes touch, and whether that leaves it live."""
    decision: events.Decision | None = None


class Standing(NamedTuple):
    live: bool
    changed_seq: int
    changed_by: str
    """The proposal whose decision last touched the item."""


class Knowledge(msgspec.Struct, frozen=True):
    proposals: "HashTrieMap[str, Proposed]" = msgspec.field(default_factory=HashTrieMap)
    items: "HashTrieMap[str, Standing]" = msgspec.field(default_factory=HashTrieMap)


def evolve_knowledge(state: Knowledge, record: Record[events.KnowledgeNotes]) -> Knowledge:
    match record.event:
        case events.KnowledgeProposed(proposal_id) if verdict := record.notes.verdict:
            faults = None if verdict.valid else verdict.notes or BLANK
            proposed = Proposed(record.head, faults, tuple(changes_of(record.notes.writes)))
            return replace(state, proposals=state.proposals.insert(proposal_id, proposed))
        case events.KnowledgeDecided(proposal_id, decision) if before := state.proposals.get(proposal_id):
            items = state.items
            for item_id, live in before.changes if decision == "apply" else ():
                items = items.insert(item_id, Standing(live, record.entry.seq, proposal_id))
            decided = before._replace(changes=(), decision=decision)
            return Knowledge(state.proposals.insert(proposal_id, decided), items)
        case ContentErased() if erased := erasure_of(record):
            kept = {
                name: each._replace(faults=each.faults and BLANK) if covers(erased, each.head.seq) else each
                for name, each in state.proposals.items()
            }
            return replace(state, proposals=HashTrieMap(kept))
    return state


def changes_of(writes: Iterable[events.Write]) -> Iterator[tuple[str, bool]]:
    for write in writes:
        if item_id := events.ended_by(write):
            yield item_id, False
        if item := events.added_by(write):
            yield item.id, True


def evolve_proposal(
    before: FullProposal | None,
    record: Record[events.KnowledgeNotes],
    event: events.KnowledgeProposed | events.KnowledgeDecided,
) -> FullProposal:
    """Raises `ValueError` for an entry that the ledger would have refused, or that lacks its verdict."""
    entry = record.entry
    if isinstance(event, events.KnowledgeDecided):
        if before is None or before.decision or (event.decision == "apply" and not before.valid):
            raise ValueError("the proposal is absent, already decided, or applied although invalid")
        by = event.by or entry.authid
        return replace(
            before, decision=event.decision, decided_by=by, decided_at=entry.time, reason=event.reason
        )
    if before or record.notes.verdict is None:
        raise ValueError("the proposal is not the first with its id, or has no verdict")
    task = None if event.task is UNSET else plain_data(event.task)
    question = task.get("question") if isinstance(task, dict) else task
    return FullProposal(
        id=event.proposal_id,
        **asdict(record.notes.verdict),
        question=shorten(question, MAX_QUESTION_CHARS) if isinstance(question, str) else None,
        run=event.run,
        write_count=len(record.notes.writes),
        proposed_at=entry.time,
        seq=entry.seq,
        task=task,
        output=plain_data(event.output),
        writes=record.notes.writes,
    )


def entries_of_runs(records: Iterable[Record[Any]], runs: Container[str]) -> set[int]:
    """The `seq` of each proposal that one of the runs made, and of its decision."""
    proposals, found = set[str](), set[int]()
    for record in records:
        if isinstance(event := record.event, events.KnowledgeProposed) and event.run and event.run in runs:
            proposals.add(event.proposal_id)
        if (
            isinstance(event, events.KnowledgeProposed | events.KnowledgeDecided)
            and event.proposal_id in proposals
        ):
            found.add(record.entry.seq)
    return found


def no_such_proposal(chain_id: str, proposal_id: str) -> Refused:
    cause = f"chain {quoted(chain_id)} has no proposal {quoted(proposal_id)}"
    return Refused(Code.NOT_FOUND, f"{cause}; list its proposals to find the id")
