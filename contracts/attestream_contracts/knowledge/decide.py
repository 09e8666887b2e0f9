"""What the ledger makes of a proposal, which changes nothing, and of the decision on it."""

from collections.abc import Callable, Iterable

from msgspec import UNSET

from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.knowledge.events import KnowledgeDecided, KnowledgeNotes, KnowledgeProposed
from attestream_contracts.knowledge.fold import Knowledge, Proposed, Standing
from attestream_contracts.knowledge.judging import judge, parse_output, plain_data, read_terms
from attestream_contracts.log.data import Pin
from attestream_contracts.log.kind import Facts, Submission, check_ids

DECIDED = {"apply": "applied", "reject": "rejected"}


def decide_knowledge(state: Knowledge, sent: Submission, _: Facts) -> KnowledgeNotes:
    event = sent.event
    if isinstance(event, KnowledgeProposed):
        check_ids(sent.type, {"proposal_id": event.proposal_id, "run": event.run})
        return _propose(state, event, sent.chain.namespace)
    assert isinstance(event, KnowledgeDecided)
    proposal = _undecided(state, event.proposal_id)
    if event.decision == "apply":
        _check_applies(state, f"proposal {quoted(event.proposal_id)}", proposal)
    return KnowledgeNotes(proposal=Pin(sent.chain.subject, *proposal.head))


def _propose(state: Knowledge, event: KnowledgeProposed, namespace: str) -> KnowledgeNotes:
    if event.proposal_id in state.proposals:
        message = f"proposal {quoted(event.proposal_id)} exists, and cannot change; give a new one a new id"
        raise Refused(Code.PROPOSAL_EXISTS, message)
    terms = read_terms(None if event.task is UNSET else plain_data(event.task), namespace)
    output = parse_output(plain_data(event.output))
    return KnowledgeNotes(verdict=judge(output, terms), writes=tuple(output.writes))


def _undecided(state: Knowledge, proposal_id: str) -> Proposed:
    proposal = state.proposals.get(proposal_id)
    if proposal is None:
        message = f"this chain has no proposal {quoted(proposal_id)}; list its proposals to find the id"
        raise Refused(Code.UNKNOWN_PROPOSAL, message)
    if proposal.decision:
        raise Refused(
            Code.PROPOSAL_ALREADY_DECIDED,
            f"proposal {quoted(proposal_id)} was {DECIDED[proposal.decision]}, and a decision is final; "
            "make a new proposal",
        )
    return proposal


def _check_applies(state: Knowledge, named: str, proposal: Proposed) -> None:
    if proposal.faults:
        raise Refused(
            Code.PROPOSAL_INVALID, f"{named} is invalid ({proposal.faults}), and can only be rejected"
        )
    if conflict := first_conflict(named, proposal.head.seq, proposal.changes, state.items.get):
        code, cause = conflict
        remedy = "nothing was applied; reject it, and propose again from the items as they are"
        raise Refused(code, f"{cause}, so {remedy}")


def first_conflict(
    named: str, seq: int, changes: Iterable[tuple[str, bool]], standing_of: Callable[[str], Standing | None]
) -> tuple[Code, str] | None:
    """Why the proposal of entry `seq` cannot be applied now. Its writes must all hold, in order."""
    live: dict[str, bool] = {}
    for item_id, adds in changes:
        item, standing = f"item {quoted(item_id)}", standing_of(item_id)
        if standing and standing.changed_seq > seq:
            cause = f"{item} was changed by {quoted(standing.changed_by)} after {named} was made"
            return Code.TARGET_CHANGED, cause
        if live.get(item_id, bool(standing and standing.live)) == adds:
            cause = f"adds {item}, which exists" if adds else f"ends {item}, which is not live"
            return Code.WRITE_CONFLICT, f"{named} {cause}"
        live[item_id] = adds
    return None
