"""`data.$ledger`: what the ledger worked out when it accepted an event. No reader recomputes it."""

from enum import StrEnum

import msgspec
from msgspec import Raw

from attestream_contracts.events import Missing, NamespaceSettings, StepKind, StepStatus
from attestream_contracts.knowledge.findings import Verdict, Write
from attestream_contracts.outcome import Claim, StopReason, TraceStatus
from attestream_contracts.times import parse_time
from attestream_contracts.tracking.proof import Proof

NOTES_KEY = "$ledger"


class Flag(StrEnum):
    """Something that did happen, and that a reader should know about."""

    LATE = "late"
    OVER_MAX_STEPS = "over_max_steps"
    OVER_MAX_TOOL_CALLS = "over_max_tool_calls"
    OVER_MAX_DEPTH = "over_max_depth"
    TOOL_BLOCKED = "tool_blocked"
    MODEL_BLOCKED = "model_blocked"
    READ_ONLY_VIOLATED = "read_only_violated"
    INPUT_MODE_VIOLATED = "input_mode_violated"
    LEADING_TASK = "leading_task"
    CLAIM_LOWERED = "claim_lowered"
    EVENTS_DROPPED = "events_dropped"
    PARENT_ABSENT = "parent_absent"
    PARENT_CYCLE = "parent_cycle"
    TIME_ZONE_ASSUMED = "time_zone_assumed"
    EVIDENCE_UNCHECKED = "evidence_unchecked"
    EVIDENCE_BACKDATED = "evidence_backdated"


class Note(msgspec.Struct, frozen=True, omit_defaults=True):
    pass


class Erased(Note, frozen=True):
    """When and why an attachment was erased, and the chain that records it."""

    at: str
    reason: str
    subject: str
    by: str | None = None

    @property
    def stand_in(self) -> str:
        """What people are shown in the content's place."""
        return f"[erased {parse_time(self.at).key[:19].replace('T', ' ')}: {self.reason}]"


class Attachment(Note, frozen=True):
    """Stands for a field that left `data`. `digest` is SHA-256 of a 32-byte salt and the field's JSON."""

    digest: str
    size: int
    inherited: bool = False
    erased: Erased | None = None
    """Only in a view, as it is read. No entry or trace file has it."""


class Pin(Note, frozen=True):
    """An entry of another chain. `seq` 0 says that the chain had no entry yet."""

    subject: str
    seq: int
    hash: str


class Outcome(Note, frozen=True):
    stop_reason: StopReason
    completion_claim: Claim
    trace_status: TraceStatus


class Carried(Note, frozen=True):
    """How an earlier run of the same line of continuations ended."""

    run: str
    stop_reason: StopReason
    completion_claim: Claim
    task: str | None = None
    summary: str | None = None


class CancelRequest(Note, frozen=True):
    seq: int
    requested_at: str
    by: str | None = None
    via: str | None = None
    reason: str | None = None
    origin: str | None = None
    """The ancestor that was asked, if it was not this run."""


class Notes(Note, frozen=True):
    """What the ledger worked out about one event."""

    flags: tuple[str, ...] = ()
    attachments: dict[str, Attachment] = {}
    settings: NamespaceSettings | None = None
    """The namespace's settings, where a flag or a verdict rests on them."""
    profile: Pin | None = None
    cloudevent: dict[str, Raw] = {}
    """The attributes of a CloudEvent that an entry has no field for."""

    # run.started
    parent: Pin | None = None
    inherited: dict[str, Raw] = {}
    overridden: tuple[str, ...] = ()
    carried: tuple[Carried, ...] = ()
    depth_left: int | None = None
    """Levels of spawned runs that `max_depth`, its own or an ancestor's, still allows below this run."""
    unseen_ancestor: str | None = None
    """The run above this one that had not started yet. Only that run could still close a cycle."""

    # run.step
    step: int | None = None
    """The step's number in its run, which an update repeats."""
    kind: StepKind | None = None
    status: StepStatus | None = None
    """`kind` and `status` are here only where an update takes them from the step's earlier entry."""

    # run.stopped
    outcome: Outcome | None = None
    summary: str | None = None
    """A structured summary, flattened."""
    missing: tuple[Missing, ...] = ()
    """What the contract expected and never came."""
    cancel: CancelRequest | None = None

    # tracking.resolved
    evidence: Proof | None = None

    # knowledge.proposed
    verdict: Verdict | None = None
    writes: tuple[Write, ...] = ()
    """The output's writes as they were read: what applying the proposal does."""

    # knowledge.decided
    proposal: Pin | None = None


NO_NOTES = Notes()
