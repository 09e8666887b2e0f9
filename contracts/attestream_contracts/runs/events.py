"""The events of a run, and what the ledger notes beside them."""

from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, Meta, Raw

from attestream_contracts.limits import MAX_EXPECTED_NAMES
from attestream_contracts.log.data import Amount, Content, Count, Data, Json, Note, Notes, Pin, Prose, Text
from attestream_contracts.log.kind import EventType
from attestream_contracts.runs.outcome import CLAIMS, STOP_REASONS, Claim, StopReason, TraceStatus

Expected = Annotated[list[str], Meta(max_length=MAX_EXPECTED_NAMES)]

Relation = Literal["continues", "spawned"]
StepKind = Literal["note", "tool", "model"]
StepStatus = Literal["completed", "planned", "attempted", "failed", "skipped"]
InputMode = Literal["OPERATIVE", "EPISTEMIC", "NON_LEADING_EPISTEMIC", "DIRECT", "RESUME"]
ValidationMode = Literal["NONE", "WARN", "ERROR"]
ApprovalFault = Literal[
    "no_approval", "rejected", "other_tool", "other_arguments", "arguments_erased", "used_twice"
]
Seconds = Annotated[float, Meta(gt=0, le=10**9)]
SpanId = Annotated[str, Meta(pattern="^[0-9a-f]{16}$", max_length=16)]
Word = Annotated[str, Meta(min_length=1, max_length=256)]
ReportedReason = Annotated[str, Content(but=STOP_REASONS)]
ReportedClaim = Annotated[str | bool | None, Content(but=CLAIMS)]


DEFAULT_LEASE_S = 900.0
DEFAULT_APPROVAL_TIMEOUT_S = 7 * 24 * 3600.0
MAX_NOTE_CHARS = 10_000
MAX_ADDED_LABELS = 32


class Budget(Data, frozen=True):
    max_steps: Count | None = None
    max_tool_calls: Count | None = None
    max_depth: Count | None = None
    max_tokens: Count | None = None
    """Input and output tokens. This and `max_cost_usd` count over the run and all that it spawns."""
    max_cost_usd: Amount | None = None


class Access(Data, frozen=True):
    """Names that a run may use. Blocking wins, and an empty `allow` allows nothing."""

    allow: list[str] | None = None
    block: list[str] | None = None


class Tools(Access, frozen=True):
    """Each call of a tool in `approve` needs a person, who has `approval_timeout_s` to decide."""

    approve: list[str] | None = None
    approval_timeout_s: Seconds | None = None


class Expects(Data, frozen=True):
    """Names of steps and tools that are listed as missing if they never come."""

    steps: Expected | None = None
    tools: Expected | None = None


class Export(Data, frozen=True):
    """Asks for a trace file."""

    folder: str | None = None
    label: str | None = None


class Parent(Data, frozen=True):
    run: str
    relation: Relation | None = None


class Usage(Data, frozen=True):
    """`cached_tokens` are part of `input_tokens`, and `reasoning_tokens` of `output_tokens`.

    The last four are further parts, which have prices of their own. A provider's own names are read too.
    """

    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    cost_usd: Amount | None = None
    cache_write_tokens: Count | None = None
    cache_write_1h_tokens: Count | None = None
    input_audio_tokens: Count | None = None
    output_audio_tokens: Count | None = None


class Missing(Data, frozen=True):
    """Something that the run should have done and did not."""

    label: str
    kind: Literal["step", "tool", "toolCall"] | None = "step"
    reason: str | None = None

    def __post_init__(self) -> None:
        if self.kind is None:
            msgspec.structs.force_setattr(self, "kind", "step")


class RunStarted(Data, frozen=True):
    """A run began. These fields are its contract."""

    input: Json = UNSET
    task: Json = UNSET
    context: Json = UNSET
    role: str | None = None
    model: str | None = None
    budget: Budget | None = None
    tools: Tools | None = None
    models: Access | None = None
    read_only: bool | None = None
    expects: Expects | None = None
    input_mode: InputMode | None = None
    validation_mode: ValidationMode | None = None
    export: Export | None = None
    parent: Parent | None = None
    profile: str | None = None
    lease_s: Seconds | None = None
    labels: dict[str, str] | None = None
    rerun_of: Text | None = None
    """The run from whose record this one's calls are answered. A step that was says `replayed`."""


ContractFields = Annotated[dict[str, Raw], Content(like=RunStarted)]


class RunStep(Data, frozen=True):
    """A run did something. A later entry with the same `step_id` updates the step."""

    name: Text
    step_id: Text | None = None
    kind: StepKind | None = None
    status: StepStatus | None = None
    input: Json = UNSET
    output: Json = UNSET
    model: str | None = None
    usage: Usage | None = None
    elapsed_ms: Amount | None = None
    mutates: bool | None = None
    provider: str | None = None
    """Who served the model, such as `openai` or `groq`. It picks the price."""
    approval: Json = UNSET
    """The `approval_id` of the request on which the tool ran."""
    only_if_approved: bool | None = None
    """The call has yet to begin, and will not if this event is refused, as it is in place of a flag."""


class RunApprovalRequested(Data, frozen=True):
    """A run asks a person whether it may call a tool with exactly this input, and waits."""

    approval_id: Text
    tool: Text
    input: Json = UNSET
    timeout_s: Seconds | None = None
    call_id: str | None = None
    """A framework's own id of the call or the interrupt."""


class RunApprovalDecided(Data, frozen=True):
    """A person approved or rejected a request, or it `expired`. A request is decided once."""

    approval_id: Text
    decision: Literal["approve", "reject"]
    by: Annotated[str, Meta(max_length=256)] | None = None
    reason: Prose | None = None
    expired: bool | None = None


class RunApprovalWithdrawn(Data, frozen=True):
    """A run no longer waits for a request's decision."""

    approval_id: Text
    reason: Prose | None = None


class RunAnnotated(Data, frozen=True):
    """Someone added a note, a score or labels to a run, also one that has stopped or is made from spans."""

    note: Annotated[Prose, Meta(max_length=MAX_NOTE_CHARS)] | None = None
    score: Annotated[float, Meta(ge=-(2**53), le=2**53)] | None = None
    name: Word | None = None
    """What the note or the score is about."""
    labels: Annotated[dict[Word, Word], Meta(max_length=MAX_ADDED_LABELS)] | None = None
    by: Annotated[str, Meta(max_length=256)] | None = None
    span_id: SpanId | None = None
    """The ledger sets it as it moves the event to the chain of the run's trace."""


class RunCancelRequested(Data, frozen=True):
    """Someone asked a run to stop. Only its own stop says that it did."""

    by: str | None = None
    via: str | None = None
    reason: Prose | None = None
    origin: str | None = None
    """The ancestor that was asked, where the request has been passed down."""


class RunStopped(Data, frozen=True):
    """A run ended, as its producer reports it. The ledger stores its own verdict beside this."""

    reason: ReportedReason
    claim: ReportedClaim = None
    summary: Json = UNSET
    missing: Annotated[list[str | Missing] | None, Content()] = None
    result: Json = UNSET
    trace_status: TraceStatus | None = None


class RunAlive(Data, frozen=True):
    """A quiet run is still going."""


class RunGap(Data, frozen=True):
    """The producer had to drop some of the run's events."""

    count: Annotated[int, Meta(ge=1, le=2**53)]


class RunLost(Data, frozen=True):
    """The run's lease ran out while its chain ended at `last_seq`. A later sign of life revives it."""

    last_seq: Count


class Outcome(Note, frozen=True):
    stop_reason: StopReason
    completion_claim: Claim
    trace_status: TraceStatus


class Carried(Note, frozen=True):
    """How an earlier run of the same line of continuations ended."""

    run: str
    stop_reason: StopReason
    completion_claim: Claim
    task: Prose | None = None
    summary: Prose | None = None


class CancelRequest(Note, frozen=True):
    seq: int
    requested_at: str
    by: str | None = None
    via: str | None = None
    reason: Prose | None = None
    origin: str | None = None
    """The ancestor that was asked, if it was not this run."""


class Price(Note, frozen=True):
    """The cost of a call that reported none. `by` is `namespace`, or the price table with its version."""

    cost_usd: float
    by: str


class ApprovalUse(Note, frozen=True):
    """How a step stands to the approval that it needs or names."""

    id: str | None = None
    ran: bool = False
    fault: ApprovalFault | None = None
    """Why the step is flagged `unapproved_tool`."""
    spends: bool = False
    """With this entry the approved call begins, with the approved arguments, and no other can."""


class Bounds(Note, frozen=True):
    """The part of a contract that also holds for every run below it, which can only narrow it."""

    tools: Tools | None = None
    models: Access | None = None
    read_only: bool = False
    max_tokens: Count | None = None
    max_cost_usd: Amount | None = None


class RunNotes(Notes, frozen=True):
    """What the ledger worked out about an event of a run."""

    # run.started
    parent: Pin | None = None
    inherited: ContractFields = {}
    overridden: tuple[str, ...] = ()
    carried: tuple[Carried, ...] = ()
    depth_left: int | None = None
    """Levels of spawned runs that `max_depth`, its own or an ancestor's, still allows below this run."""
    unseen_ancestor: str | None = None
    """The run above this one that had not started yet. Only that run could still close a cycle."""
    imposed: Bounds | None = None
    """By the runs above. If one of them had not started, the first call after its start has this too."""
    private: tuple[str, ...] | None = None
    """The fields that are private in every event of this run, and below it until a start names others."""

    # run.step
    step: int | None = None
    """The step's number in its run, which an update repeats."""
    kind: StepKind | None = None
    status: StepStatus | None = None
    """`kind` and `status` are here only where an update takes them from the step's earlier entry."""
    usage: Usage | None = None
    """The usage as it counts, where the step gave it in a provider's own shape."""
    price: Price | None = None
    error_type: str | None = None
    """Of a step or a stop that failed. It is a name, and so outlasts an erasure."""
    approval: ApprovalUse | None = None
    replayed: bool = False
    """In a rerun, the call was answered from the record. It needs no approval, and is no cost."""

    # run.approval_requested
    timeout_s: float | None = None
    """It expires this long after its `recordedtime`."""
    withdraws: tuple[str, ...] = ()
    """On any event: the requests that it ends undecided."""

    # run.stopped
    outcome: Outcome | None = None
    """Also on a step after the stop that lowers it."""
    summary: Prose | None = None
    """A structured summary, flattened."""
    missing: tuple[Missing, ...] = ()
    """What the contract expected and never came."""
    cancel: CancelRequest | None = None

    def pins(self) -> tuple[Pin | None, ...]:
        return self.profile, self.parent


RUN_EVENTS = {
    "run.started": EventType(RunStarted, notes=RunNotes),
    "run.step": EventType(RunStep, notes=RunNotes),
    "run.approval_requested": EventType(RunApprovalRequested, notes=RunNotes),
    "run.approval_decided": EventType(RunApprovalDecided, "operator", RunNotes),
    "run.approval_withdrawn": EventType(RunApprovalWithdrawn, notes=RunNotes),
    "run.annotated": EventType(RunAnnotated, also_on="otel"),
    "run.cancel_requested": EventType(RunCancelRequested, "operator", RunNotes),
    "run.stopped": EventType(RunStopped, notes=RunNotes),
    "run.alive": EventType(RunAlive, notes=RunNotes),
    "run.gap": EventType(RunGap, notes=RunNotes),
    "run.lost": EventType(RunLost, "service", RunNotes),
}
