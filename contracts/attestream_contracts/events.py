"""The `data` of each event, defined once: the ledger's checks and the JSON Schemas both come from here.

Keys that are not named here are kept as they were sent. `null` is the same as leaving a field out.
"""

from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import UNSET, Meta, Raw, UnsetType

from attestream_contracts.limits import MAX_EXPECTED_NAMES
from attestream_contracts.outcome import TraceStatus

Json = Raw | UnsetType
Text = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=0, le=2**53)]
Amount = Annotated[float, Meta(ge=0, le=2**53)]
Expected = Annotated[list[str], Meta(max_length=MAX_EXPECTED_NAMES)]

Relation = Literal["continues", "spawned"]
StepKind = Literal["note", "tool", "model"]
StepStatus = Literal["completed", "planned", "attempted", "failed", "skipped"]
InputMode = Literal["OPERATIVE", "EPISTEMIC", "NON_LEADING_EPISTEMIC", "DIRECT", "RESUME"]
ValidationMode = Literal["NONE", "WARN", "ERROR"]
SpanKind = Literal["other", "agent", "model", "tool"]
SpanStatus = Literal["unset", "ok", "error"]
TraceId = Annotated[str, Meta(pattern="^[0-9a-f]{32}$", max_length=32)]
SpanId = Annotated[str, Meta(pattern="^[0-9a-f]{16}$", max_length=16)]
Role = Literal["producer", "operator", "admin", "service"]
Decision = Literal["apply", "reject"]

DEFAULT_LEASE_S = 900.0
MAX_ERASURE_REASON_CHARS = 1000


class Data(msgspec.Struct, frozen=True, omit_defaults=True):
    pass


class Budget(Data, frozen=True):
    max_steps: Count | None = None
    max_tool_calls: Count | None = None
    max_depth: Count | None = None


class Access(Data, frozen=True):
    """Names that a run may use. Blocking wins, and an empty `allow` allows nothing."""

    allow: list[str] | None = None
    block: list[str] | None = None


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
    """`cached_tokens` are part of `input_tokens`, and `reasoning_tokens` of `output_tokens`."""

    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    cost_usd: Amount | None = None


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
    tools: Access | None = None
    models: Access | None = None
    read_only: bool | None = None
    expects: Expects | None = None
    input_mode: InputMode | None = None
    validation_mode: ValidationMode | None = None
    export: Export | None = None
    parent: Parent | None = None
    profile: str | None = None
    lease_s: Annotated[float, Meta(gt=0, le=10**9)] | None = None
    labels: dict[str, str] | None = None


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


class RunCancelRequested(Data, frozen=True):
    """Someone asked a run to stop. Only its own stop says that it did."""

    by: str | None = None
    via: str | None = None
    reason: str | None = None
    origin: str | None = None
    """The ancestor that was asked, where the request has been passed down."""


class RunStopped(Data, frozen=True):
    """A run ended, as its producer reports it. The ledger stores its own verdict beside this."""

    reason: str
    claim: str | bool | None = None
    summary: Json = UNSET
    missing: list[str | Missing] | None = None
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


class AxisChanged(Data, frozen=True):
    """One axis of a profile took a new value."""

    axis_name: str
    new_value: str
    reason: str
    old_value: str | None = None
    recorder: str | None = None
    evidence_refs: list[str] | None = None


class TrackingObserved(Data, frozen=True):
    """A message arrived. `about` holds the ids of the items that it names."""

    obs_id: Text
    sender: Text
    text: Json = UNSET
    about: list[str] | None = None
    reply_to: str | None = None


class TrackingOpened(Data, frozen=True):
    """Something is waited for. `origin` is the message that asked for it."""

    item_id: Text
    text: Json = UNSET
    origin: str | None = None


class ClaimedEvidence(Data, frozen=True):
    """The message that is said to resolve an item. Only an import's `sender` and `time` are read."""

    obs_id: Text
    sender: Json = UNSET
    time: Json = UNSET


class TrackingResolved(Data, frozen=True):
    """An observed message answered an item."""

    item_id: Text
    evidence: ClaimedEvidence


class TrackingReopened(Data, frozen=True):
    """A resolved item is waited for again."""

    item_id: Text
    reason: str | None = None


class KnowledgeProposed(Data, frozen=True):
    """A researcher's output for a task. The ledger stores its verdict beside it, and changes no item."""

    proposal_id: Text
    output: Raw
    run: str | None = None
    task: Json = UNSET


class KnowledgeDecided(Data, frozen=True):
    """A proposal was applied, whole, or rejected."""

    proposal_id: Text
    decision: Decision
    by: str | None = None
    reason: str | None = None


class PolicyChanged(Data, frozen=True):
    """One section of a profile's policy took a new text. An empty or absent `new_content` deletes it."""

    file_name: str
    section: str
    reason: str
    old_content: str | None = None
    new_content: str | None = None
    recorder: str | None = None
    evidence_refs: list[str] | None = None


class NamespaceSettings(Data, frozen=True):
    """A namespace's settings. In a change, a setting that is left out stays as it is."""

    blocked_models: list[str] | None = None
    private_fields: list[Text] | None = None
    """Fields that become attachments in every event; `*` for all that can. Empty turns it off."""
    erase_after_days: Annotated[float, Meta(ge=0, le=36500)] | None = None
    """The age at which attachments are erased. 0 turns it off."""
    own_axes: list[str] | None = None


class NamespaceConfigured(Data, frozen=True):
    """Some of a namespace's settings changed."""

    changes: NamespaceSettings
    by: str | None = None
    reason: str | None = None


class EpochStarted(Data, frozen=True):
    """An operator told the notary to sign the log as it is, under a new origin."""

    epoch: Count
    reason: str
    last_checkpoint: str
    by: str | None = None
    problem: str | None = None
    """Why the notary had stopped signing, if it had."""


class AttachmentErased(Data, frozen=True):
    """From this entry on, no read gives the content of these attachments, and the broker's copy goes."""

    digests: Annotated[
        list[Annotated[str, Meta(pattern="^[0-9a-f]{64}$", max_length=64)]], Meta(min_length=1)
    ]
    reason: Annotated[str, Meta(max_length=MAX_ERASURE_REASON_CHARS)]
    by: Annotated[str, Meta(max_length=256)] | None = None


class OtelSpan(Data, frozen=True):
    """One OpenTelemetry span. Runs are derived from its own fields, never from the last three."""

    trace_id: TraceId
    span_id: SpanId
    name: Text
    start_time: str
    end_time: str
    parent_span_id: SpanId | None = None
    kind: SpanKind | None = None
    status: SpanStatus | None = None
    error_type: str | None = None
    agent: str | None = None
    tool: str | None = None
    model: str | None = None
    usage: Usage | None = None
    service: str | None = None
    conversation: str | None = None
    input: Json = UNSET
    output: Json = UNSET
    attributes: Json = UNSET


class Extension(Data, frozen=True):
    """An event of your own, whose type begins with `x.`. It is stored and shown, never interpreted."""


class EventType(NamedTuple):
    data: type[Data]
    kind: str | None
    """The kind of chain that takes it; None for any."""
    role: Role
    """The least role that may send it."""
    inline: frozenset[str] = frozenset()
    """Fields that a rule must read, although their names could be attachments elsewhere."""


EXTENSION = EventType(Extension, None, "producer")
EVENT_TYPES = {
    "run.started": EventType(RunStarted, "run", "producer"),
    "run.step": EventType(RunStep, "run", "producer"),
    "run.cancel_requested": EventType(RunCancelRequested, "run", "operator"),
    "run.stopped": EventType(RunStopped, "run", "producer"),
    "run.alive": EventType(RunAlive, "run", "producer"),
    "run.gap": EventType(RunGap, "run", "producer"),
    "run.lost": EventType(RunLost, "run", "service"),
    "profile.axis_changed": EventType(AxisChanged, "profile", "producer"),
    "tracking.observed": EventType(TrackingObserved, "tracking", "producer"),
    "tracking.opened": EventType(TrackingOpened, "tracking", "producer"),
    "tracking.resolved": EventType(TrackingResolved, "tracking", "producer"),
    "tracking.reopened": EventType(TrackingReopened, "tracking", "producer"),
    "knowledge.proposed": EventType(
        KnowledgeProposed, "knowledge", "producer", frozenset({"task", "output"})
    ),
    "knowledge.decided": EventType(KnowledgeDecided, "knowledge", "operator"),
    "profile.policy_changed": EventType(PolicyChanged, "profile", "producer"),
    "namespace.configured": EventType(NamespaceConfigured, "settings", "admin"),
    "notary.epoch_started": EventType(EpochStarted, "epoch", "service"),
    "attachment.erased": EventType(AttachmentErased, "erasure", "operator"),
    "otel.span": EventType(OtelSpan, "otel", "producer"),
}


def event_type(name: str) -> EventType | None:
    return EVENT_TYPES.get(name) or (EXTENSION if name.startswith("x.") and name != "x." else None)
