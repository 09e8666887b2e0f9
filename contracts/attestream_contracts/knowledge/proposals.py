"""A proposal as readers see it, from its entries."""

from msgspec import UNSET
from msgspec.structs import asdict, replace

from attestream_contracts.entry import Record
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.events import KnowledgeDecided, KnowledgeProposed
from attestream_contracts.knowledge.parsing import plain_data
from attestream_contracts.knowledge.views import FullProposal
from attestream_contracts.text import shorten

MAX_QUESTION_CHARS = 200


def evolve_proposal(
    before: FullProposal | None, record: Record, event: KnowledgeProposed | KnowledgeDecided
) -> FullProposal:
    """Raises `ValueError` for an entry that the ledger would have refused, or that lacks its verdict."""
    entry = record.entry
    if isinstance(event, KnowledgeDecided):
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


def no_such_proposal(chain_id: str, proposal_id: str) -> Refused:
    message = (
        f"chain {quoted(chain_id)} has no proposal {quoted(proposal_id)}; list its proposals to find the id"
    )
    return Refused(Code.NOT_FOUND, message)
