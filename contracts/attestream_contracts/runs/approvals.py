"""A request for a person's approval as readers see it, and its fold."""

import json
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Raw
from msgspec.structs import replace

from attestream_contracts.log.data import Attachment, Erased, Prose
from attestream_contracts.log.entry import Record
from attestream_contracts.log.erasure import covers, erasure_of
from attestream_contracts.runs import events
from attestream_contracts.runs.views import NULL
from attestream_contracts.times import format_time, to_datetime

ApprovalState = Literal["pending", "approved", "rejected", "withdrawn"]

EXPIRY = {"decision": "reject", "expired": True, "reason": "Nobody decided in time."}
"""With an `approval_id`, the data of the decision that an expiry is."""


class Decision(msgspec.Struct, frozen=True, kw_only=True):
    """What ended the wait. `by` is the name that the sender gave, and `authid` who the sender was."""

    seq: int
    at: str
    authid: str
    by: str | None = None
    reason: Prose | None = None
    expired: bool = False


class Approval(msgspec.Struct, frozen=True, kw_only=True):
    """A call that needs a person, with its exact arguments, and what became of it."""

    run: str
    approval_id: str
    tool: str
    call_id: str | None = None
    input: Raw = msgspec.field(default_factory=lambda: NULL)
    attachments: dict[str, Attachment] = {}
    state: ApprovalState = "pending"
    seq: int
    requested_at: str
    requested_by: str
    """An `authid`."""
    expires_at: str
    decision: Decision | None = None
    step: int | None = None
    """The number of the step that ran on it."""
    erased: Erased | msgspec.UnsetType = UNSET
    """Its arguments are gone, so no call can be shown to have them."""


class Approvals(msgspec.Struct, frozen=True):
    """Requests for approval, oldest first."""

    approvals: list[Approval]
    total: int
    next: str | None
    for_producer: bool = False
    """It was asked for by a producer, who may decide none of them."""


def evolve_approvals(find: Callable[[str], Approval | None], record: Record[Any]) -> Iterator[Approval]:
    """Each approval that an entry of a run makes or changes."""
    event, notes = record.event, record.notes
    if not isinstance(notes, events.RunNotes):
        return
    if isinstance(event, events.RunApprovalRequested):
        yield _requested(record, event)
    elif isinstance(event, events.RunApprovalDecided) and (asked := find(event.approval_id)):
        state: ApprovalState = "approved" if event.decision == "approve" else "rejected"
        said = replace(_decision(record), by=event.by, reason=event.reason, expired=bool(event.expired))
        yield replace(asked, state=state, decision=said)
    elif (use := notes.approval) and use.id and use.spends and (asked := find(use.id)):
        yield replace(asked, step=notes.step)
    for asked in filter(None, map(find, notes.withdraws)):
        reason = event.reason if isinstance(event, events.RunApprovalWithdrawn) else None
        yield replace(asked, state="withdrawn", decision=replace(_decision(record), reason=reason))


def _requested(record: Record[events.RunNotes], event: events.RunApprovalRequested) -> Approval:
    entry = record.entry
    timeout = timedelta(seconds=record.notes.timeout_s or events.DEFAULT_APPROVAL_TIMEOUT_S)
    return Approval(
        run=entry.subject.partition("/")[2],
        approval_id=event.approval_id,
        tool=event.tool,
        call_id=event.call_id,
        input=NULL if event.input is UNSET else event.input.copy(),
        attachments={name: item for name, item in record.notes.attachments.items() if name == "input"},
        seq=entry.seq,
        requested_at=entry.recordedtime,
        requested_by=entry.authid,
        expires_at=format_time(to_datetime(entry.recordedtime) + timeout),
    )


def _decision(record: Record[Any]) -> Decision:
    return Decision(seq=record.entry.seq, at=record.entry.recordedtime, authid=record.entry.authid)


def erased_approval(erased: Erased, approval: Approval) -> Approval:
    """The result is the same whether or not the fold had the content."""
    if (decision := approval.decision) and covers(erased, decision.seq):
        approval = replace(approval, decision=replace(decision, reason=None))
    return replace(approval, input=NULL, erased=erased) if covers(erased, approval.seq) else approval


def approvals_in(records: Iterable[Record[Any]]) -> list[Approval]:
    """Of one run's whole chain."""
    found: dict[str, Approval] = {}
    for record in records:
        for approval in evolve_approvals(found.get, record):
            found[approval.approval_id] = approval
        if erased := erasure_of(record):
            found = {name: erased_approval(erased, approval) for name, approval in found.items()}
    return list(found.values())


def described(state: ApprovalState, decision: Decision | None) -> str:
    """What became of a request, by whom and when. It has no content."""
    if decision is None:
        return state
    if decision.expired:
        return f"rejected by its expiry at {decision.at}"
    who = f"{decision.by!r} (authid {decision.authid})" if decision.by else f"authid {decision.authid}"
    return f"{state} by {who} at {decision.at}"


def exact_json(value: Raw) -> str:
    """With an escape for each character that is unseen or reorders the text, so that it reads as it is."""
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in bytes(value).decode())
