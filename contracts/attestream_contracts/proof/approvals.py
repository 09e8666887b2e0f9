"""What evidence shows of approvals: who decided on which arguments, and which calls ran without one."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from attestream_contracts.errors import quoted
from attestream_contracts.jsontext import decode_fields
from attestream_contracts.log.entry import Record
from attestream_contracts.runs import events
from attestream_contracts.runs.approvals import (
    Approval,
    ApprovalState,
    Decision,
    described,
    evolve_approvals,
    exact_json,
)
from attestream_contracts.runs.views import NULL

_FAULTS: dict[events.ApprovalFault, str] = {
    "no_approval": "with no approval",
    "rejected": "after a rejection",
    "other_tool": "on the approval of another tool",
    "other_arguments": "with other arguments than were approved",
    "arguments_erased": "on an approval whose arguments were erased",
    "used_twice": "on an approval that was already used",
}


class ProvenApproval(msgspec.Struct, frozen=True):
    approval_id: str
    tool: str
    state: ApprovalState
    decision: Decision | None
    step: int | None
    """The step that ran on it, with the same arguments by the ledger's comparison."""
    arguments: str | None
    """As JSON. None unless `content` is `disclosed`."""
    content: str


class UnapprovedCall(msgspec.Struct, frozen=True):
    step: int
    tool: str
    fault: events.ApprovalFault
    approval_id: str | None


class ApprovalsSeen:
    """In the entries of any number of chains, which come before their contents."""

    def __init__(self) -> None:
        self._approvals = defaultdict[str, dict[str, Approval]](dict)
        self._unapproved = defaultdict[str, dict[int, UnapprovedCall]](dict)
        self._digests: dict[tuple[str, str], str] = {}
        """What stands for the arguments of each chain's each request."""
        self._is_attachment: dict[str, bool] = {}
        self._arguments: dict[str, str] = {}

    def add(self, record: Record[Any]) -> None:
        subject, event, notes = record.entry.subject, record.event, record.notes
        for approval in list(evolve_approvals(self._approvals.get(subject, {}).get, record)):
            self._approvals[subject][approval.approval_id] = approval
        if isinstance(event, events.RunApprovalRequested):
            attached = notes.attachments.get("input")
            if digest := attached.digest if attached else notes.sealed:
                self._digests[subject, event.approval_id], self._is_attachment[digest] = (
                    digest,
                    bool(attached),
                )
        elif isinstance(event, events.RunStep) and (use := notes.approval) and use.fault:
            self._unapproved[subject].setdefault(
                notes.step, UnapprovedCall(notes.step, event.name, use.fault, use.id)
            )

    def disclose(self, digest: str, json: str) -> None:
        if digest in self._is_attachment:
            given = json.encode(errors="replace")
            try:
                value = (
                    msgspec.Raw(given)
                    if self._is_attachment[digest]
                    else decode_fields(given).get("input", NULL)
                )
            except (msgspec.DecodeError, RecursionError):  # no ledger seals that, so it is shown as it is
                value = msgspec.Raw(given)
            self._arguments[digest] = exact_json(value)

    def approvals(self, subject: str, fate: Callable[[str], str]) -> Iterator[ProvenApproval]:
        for each in self._approvals.get(subject, {}).values():
            digest = self._digests.get((subject, each.approval_id))
            content = (self._arguments.get(digest), fate(digest)) if digest else ("null", "disclosed")
            yield ProvenApproval(each.approval_id, each.tool, each.state, each.decision, each.step, *content)

    def unapproved(self, subject: str) -> tuple[UnapprovedCall, ...]:
        return tuple(self._unapproved.get(subject, {}).values())


def describe_approval(approval: ProvenApproval) -> str:
    arguments = approval.arguments or f"(arguments {approval.content})"
    used = f"; step {approval.step} ran on it" if approval.step else ""
    fate = described(approval.state, approval.decision)
    return f"approval {quoted(approval.approval_id)}: {approval.tool} {arguments}, {fate}{used}"


def describe_unapproved(call: UnapprovedCall) -> str:
    return f"UNAPPROVED: step {call.step} ran {call.tool} {_FAULTS[call.fault]}"
