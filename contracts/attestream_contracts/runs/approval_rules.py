"""Who may decide a request and when, and whether a call that ran is the one that was approved.

No digest of any arguments is kept, since a short value could be guessed from one long after its erasure.
The ledger reads the request's own entry again, compares, and notes only the result.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from msgspec import UNSET, Raw
from msgspec.structs import replace
from rpds import HashTrieMap

from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import given_text, is_null, value_of
from attestream_contracts.log.data import Erased
from attestream_contracts.log.entry import Record
from attestream_contracts.log.erasure import covers
from attestream_contracts.log.kind import Submission
from attestream_contracts.log.sealing import without_content
from attestream_contracts.log.subjects import is_name
from attestream_contracts.runs import events
from attestream_contracts.runs.approvals import Approval, described, evolve_approvals
from attestream_contracts.runs.events import ApprovalFault, ApprovalUse, RunNotes, StepStatus
from attestream_contracts.runs.views import NULL

MAX_PENDING_APPROVALS = 1000
"""Of one run."""

EntryKey = tuple[str, str]
"""An entry's `source` and `id`."""


class Request(NamedTuple):
    approval: Approval
    """Without content."""
    asked_in: EntryKey
    decided_in: EntryKey | None = None


class GatedStep(NamedTuple):
    """A step that needs an approval, or names one."""

    use: ApprovalUse = ApprovalUse()
    input_in: EntryKey | None = None
    """Its last entry that gave an input."""


if TYPE_CHECKING:
    Requests = HashTrieMap[str, Request]
    GatedSteps = HashTrieMap[str, GatedStep]
else:
    Requests = GatedSteps = Any  # the class takes no subscript at run time


class Gate(msgspec.Struct, frozen=True):
    """What the ledger remembers of a run's approvals."""

    requests: Requests = HashTrieMap()
    steps: GatedSteps = HashTrieMap()
    """By `step_id`."""
    asked_tools: frozenset[str] = frozenset()
    approved_tools: frozenset[str] = frozenset()
    judged_tools: frozenset[str] = frozenset()
    """Those of which the run has recorded a step."""

    def find(self, approval_id: str | None) -> Approval | None:
        request = self.requests.get(approval_id) if approval_id else None
        return request.approval if request else None

    def step(self, event: events.RunStep) -> GatedStep | None:
        return self.steps.get(event.step_id) if event.step_id else None

    def accounts_for(self, tool: str, *, has_failed: bool) -> bool:
        """Whether a span of this tool, which names no approval, can be of a call that the run tells of.

        A span may also lie around a call that was asked for and did not run, and has then failed.
        """
        is_told = tool in self.approved_tools or tool in self.judged_tools
        return is_told or (has_failed and tool in self.asked_tools)


def evolve_gate(gate: Gate, record: Record[RunNotes]) -> Gate:
    event, key = record.event, (record.entry.source, record.entry.id)
    for approval in evolve_approvals(gate.find, record):
        bare = without_content(approval)
        request = (gate.requests.get(bare.approval_id) or Request(bare, key))._replace(approval=bare)
        if isinstance(event, events.RunApprovalDecided):
            request = request._replace(decided_in=key)
        requests, asked = gate.requests.insert(bare.approval_id, request), _with(gate.asked_tools, bare.tool)
        approved = _with(gate.approved_tools, bare.tool) if bare.state == "approved" else gate.approved_tools
        gate = replace(gate, requests=requests, asked_tools=asked, approved_tools=approved)
    if not ((use := record.notes.approval) and isinstance(event, events.RunStep)):
        return gate
    gate = replace(gate, judged_tools=_with(gate.judged_tools, event.name))
    if event.step_id:
        gives_input = _is_given(event.input) or "input" in record.notes.attachments
        input_in = key if gives_input else (gate.step(event) or GatedStep()).input_in
        gate = replace(gate, steps=gate.steps.insert(event.step_id, GatedStep(use, input_in)))
    return gate


def _with(tools: frozenset[str], tool: str) -> frozenset[str]:
    return tools if tool in tools else tools | {tool}


def pending_after(pending: tuple[str, ...], record: Record[RunNotes]) -> tuple[str, ...]:
    event, ended = record.event, set(record.notes.withdraws)
    if isinstance(event, events.RunApprovalRequested):
        pending += (event.approval_id,)
    elif isinstance(event, events.RunApprovalDecided):
        ended.add(event.approval_id)
    return tuple(each for each in pending if each not in ended) if ended else pending


def _is_given(value: Raw | msgspec.UnsetType) -> bool:
    return value is not UNSET and not is_null(value)


def decide_request(
    gate: Gate, event: events.RunApprovalRequested, tools: events.Tools | None, pending: int, is_over: bool
) -> RunNotes:
    """A run that `is_over` has stopped or was asked to, so nobody is asked."""
    if gate.find(event.approval_id):
        message = (
            f"this run already has the approval {quoted(event.approval_id)}; give a new request a new id"
        )
        raise Refused(Code.APPROVAL_EXISTS, message)
    if pending >= MAX_PENDING_APPROVALS:
        message = f"{MAX_PENDING_APPROVALS:,} approvals of this run are pending; wait for their decisions"
        raise Refused(Code.TOO_LARGE, message)
    limits = filter(None, (event.timeout_s, tools.approval_timeout_s if tools else None))
    return RunNotes(
        timeout_s=min(limits, default=events.DEFAULT_APPROVAL_TIMEOUT_S),
        withdraws=(event.approval_id,) if is_over else (),
    )


def check_decision(gate: Gate, event: events.RunApprovalDecided, erased: Erased | None, now: str) -> None:
    """`now` is as the ledger writes it, so it compares with a deadline as text."""
    asked = _asked(gate, event.approval_id)
    named = f"approval {quoted(asked.approval_id)} of run {quoted(asked.run)}"
    if asked.state != "pending":
        raise Refused(
            Code.APPROVAL_ALREADY_DECIDED,
            f"{named} was {described(asked.state, asked.decision)}, and that is final",
        )
    is_due = now >= asked.expires_at
    if is_due and not (event.expired and event.decision == "reject"):
        message = f"{named} was rejected by its expiry at {asked.expires_at}, and that is final"
        raise Refused(Code.APPROVAL_ALREADY_DECIDED, message)
    if event.expired and not is_due:
        raise Refused(
            Code.INVALID_DATA, f"{named} does not expire until {asked.expires_at}; leave expired out"
        )
    if event.decision == "approve" and covers(erased, asked.seq):
        raise Refused(Code.ERASED, f"the arguments of {named} were erased, so it can only be rejected")


def decide_withdrawal(gate: Gate, event: events.RunApprovalWithdrawn) -> RunNotes:
    """A decision that came first stands."""
    is_pending = _asked(gate, event.approval_id).state == "pending"
    return RunNotes(withdraws=(event.approval_id,) if is_pending else ())


def _asked(gate: Gate, approval_id: str) -> Approval:
    if asked := gate.find(approval_id):
        return asked
    message = f"this run has no approval {quoted(approval_id)}; `attestream approvals` lists those that wait"
    raise Refused(Code.NOT_FOUND, message)


def _named(gate: Gate, event: events.RunStep) -> str | None:
    """What an update leaves out still holds."""
    return given_text(event.approval) or (gate.step(event) or GatedStep()).use.id


def entries_to_compare(gate: Gate, sent: Submission) -> list[EntryKey]:
    """The request that a step names, and the step's own earlier entry if that has its input."""
    if not isinstance(event := sent.event, events.RunStep):
        return []
    request, earlier = gate.requests.get(_named(gate, event) or ""), gate.step(event) or GatedStep()
    if request is None or request.approval.state != "approved":
        return []
    if _gives_input(sent, event) or earlier.input_in is None:
        return [request.asked_in]
    return [request.asked_in, earlier.input_in]


def _gives_input(sent: Submission, event: events.RunStep) -> bool:
    return _is_given(event.input) or _is_given(sent.detached.get("input", UNSET))


def are_same_inputs(sent: Submission, stored: Sequence[bytes | None]) -> bool | None:
    """`stored` has the JSON for each of `entries_to_compare`. None stands for one that is gone."""
    approved, given, *_ = *stored, bytes((sent.inline | sent.detached).get("input", NULL))
    if approved is None or given is None:
        return None
    return approved == given or value_of(approved) == value_of(given)


class Move(NamedTuple):
    """What an entry does to its step."""

    is_tool: bool
    before: StepStatus
    after: StepStatus

    @property
    def runs(self) -> bool:
        return self.after not in ("planned", "skipped")

    @property
    def runs_again(self) -> bool:
        """An update may end an attempt, add to a step, or correct a success. Any other is a new attempt."""
        return self.before not in ("attempted", self.after) and self[1:] != ("completed", "failed")


def judge_step(
    gate: Gate,
    sent: Submission,
    event: events.RunStep,
    move: Move,
    tools: events.Tools | None,
    same_input: bool | None,
) -> ApprovalUse | None:
    """None for a step that neither needs an approval nor names one."""
    earlier, named = gate.step(event), _named(gate, event)
    asked = gate.find(named)
    if not (earlier or asked or (move.is_tool and tools and event.name in (tools.approve or ()))):
        return None
    before = earlier.use if earlier else ApprovalUse()
    use = ApprovalUse(named if named and is_name(named) else None, before.ran or move.runs, before.fault)
    if before.fault or not move.runs:
        return use
    if before.ran and not move.runs_again and use.id == before.id:
        is_changed = _gives_input(sent, event) or (asked and asked.tool != event.name)
        return replace(use, fault=_difference(asked, event, same_input)) if asked and is_changed else use
    fault = _fault(asked, event, same_input)
    return replace(use, fault=fault, spends=fault is None)


def _fault(asked: Approval | None, event: events.RunStep, same_input: bool | None) -> ApprovalFault | None:
    if asked is None or asked.state in ("pending", "withdrawn"):
        return "no_approval"
    if asked.state == "rejected":
        return "rejected"
    return _difference(asked, event, same_input) or ("used_twice" if asked.step else None)


def _difference(asked: Approval, event: events.RunStep, same_input: bool | None) -> ApprovalFault | None:
    if asked.tool != event.name:
        return "other_tool"
    if same_input is None:
        return "arguments_erased"
    return None if same_input else "other_arguments"
