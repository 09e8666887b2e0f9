"""What reads return."""

from typing import Literal

import msgspec
from msgspec import Raw

from attestream_contracts.log.data import Attachment, Erased, Pin, Prose, Rates
from attestream_contracts.runs.events import (
    Bounds,
    CancelRequest,
    Carried,
    ContractFields,
    Missing,
    Relation,
    ReportedClaim,
    ReportedReason,
    StepKind,
)
from attestream_contracts.runs.outcome import Claim, StopReason, TraceStatus

RunState = Literal["running", "waiting", "cancelling", "lost", "stopped", "open"]
NULL = Raw(b"null")
_COST_UNITS_PER_USD = 2**80
_COST_DECIMALS = 10


class UsageTotals(msgspec.Struct, frozen=True, gc=False):
    """`cost_usd` leaves out the `unpriced_calls`, so it is the whole cost only if there are none."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    cost_usd: float = 0.0
    unpriced_calls: int = 0


def to_cost_units(dollars: float) -> int:
    """Costs are summed in whole numbers, so that one can be taken out again and leave no rounding behind."""
    return round(dollars * _COST_UNITS_PER_USD)


def to_dollars(cost_units: int) -> float:
    return round(cost_units / _COST_UNITS_PER_USD, _COST_DECIMALS)


class Reported(msgspec.Struct, frozen=True):
    """The stop in the producer's own words."""

    reason: ReportedReason
    claim: ReportedClaim = None


class VerdictStep(msgspec.Struct, frozen=True, omit_defaults=True):
    """A step that a verdict rests on. `why` is its status at the stop, or its flag. A span has an id."""

    name: str
    kind: StepKind
    why: str
    number: int | None = None
    step_id: str | None = None


class Faults(msgspec.Struct, frozen=True):
    """The first of a run's `total` steps that went wrong. Each has its number."""

    steps: list[VerdictStep]
    total: int


class Annotation(msgspec.Struct, frozen=True):
    """`by` is a name that its sender gave, and `authid` is who that was."""

    seq: int
    time: str
    authid: str
    by: str | None
    note: Prose | None
    name: str | None
    score: float | None
    labels: dict[str, str]
    erased: Erased | msgspec.UnsetType = msgspec.UNSET


class Annotations(msgspec.Struct, frozen=True):
    """Oldest first."""

    annotations: list[Annotation]
    total: int
    next: str | None


class RunView(msgspec.Struct, kw_only=True):
    """One run. `usage` leaves out its children's."""

    id: str
    chain: str
    """The subject that holds its entries: `run/<id>`, or `otel/<trace id>`, which a trace's runs share."""
    state: RunState
    unattended: bool | msgspec.UnsetType = msgspec.UNSET
    """True of a continuation that has shown no sign of life since its start, until it is lost or stopped."""
    started_at: str
    stopped_at: str | None = None
    updated_at: str
    role: str | None = None
    model: str | None = None
    profile: str | None = None
    labels: dict[str, str] = {}
    added_labels: dict[str, str] | msgspec.UnsetType = msgspec.UNSET
    """By annotations. Lists and statistics go by these too; holds, erasure and evidence do not."""
    annotations: tuple[Annotation, ...] | msgspec.UnsetType = msgspec.UNSET
    """The last ones. A list of runs leaves them out."""
    stop_reason: StopReason | None = None
    completion_claim: Claim | None = None
    trace_status: TraceStatus | None = None
    verdict_steps: tuple[VerdictStep, ...] | msgspec.UnsetType = msgspec.UNSET
    """The first steps that stand against a stopped run. Left out where only its chain was read."""
    error_type: str | None = None
    closing_note: Prose | None = None
    """What whoever closed it as lost has said."""
    reported: Reported | None = None
    summary: Prose | None = None
    result: Raw = msgspec.field(default_factory=lambda: NULL)
    missing: tuple[Missing, ...] = ()
    cancel: CancelRequest | None = None
    parent: str | None = None
    relation: Relation | None = None
    rerun_of: str | None = None
    went_live: bool = False
    """It is a rerun, and has made a real call."""
    label: str | None = None
    trace_file: str | None = None
    """Relative to the home of the traces service."""
    contract: ContractFields = {}
    inherited: tuple[str, ...] = ()
    overridden: tuple[str, ...] = ()
    carried: tuple[Carried, ...] = ()
    depth_left: int | None = None
    imposed: Bounds | None = None
    """What the runs that spawned it allow, beside its own contract."""
    profile_at_start: Pin | None = None
    profile_at_stop: Pin | None = None
    attachments: dict[str, Attachment] = {}
    step_count: int = 0
    has_failed_step: bool | msgspec.UnsetType = msgspec.UNSET
    """True while a step of any kind stands as failed. Only a tool's failure changes the verdict."""
    events_dropped: int = 0
    usage: UsageTotals = UsageTotals()
    usage_by_model: dict[str, UsageTotals] = {}
    """The part of `usage` whose steps name a model."""
    tree_usage: UsageTotals | None = None
    """Of the run and all below it, continuations too. None where only its own chain was read."""
    flags: tuple[str, ...] = ()
    erased: Erased | msgspec.UnsetType = msgspec.UNSET
    """When and why its content was erased. What it recorded after entry `through` stays."""
    withheld: tuple[str, ...] | msgspec.UnsetType = msgspec.UNSET
    """Only for a producer: the parts that are left empty, because they are of runs that others started."""

    @property
    def is_dry(self) -> bool:
        """A rerun that has made no real call is no part of statistics, and no news."""
        return self.rerun_of is not None and not self.went_live


class RunPage(msgspec.Struct, frozen=True):
    """Runs, newest first. `total` counts all that match, and `next` is the cursor of the next page."""

    runs: list[RunView]
    total: int
    next: str | None
    newer: int | msgspec.UnsetType = msgspec.UNSET
    """How many of the `total` come before this page."""
    previous: str | msgspec.UnsetType | None = msgspec.UNSET
    """The cursor of the page before. The first page has none."""


StepView = dict[str, Raw]
"""A step's fields as sent, updates merged in, with `number`, `seq`, `time`, `kind`, `status`, `flags`
and `attachments`, and `erased` once it is. It is no fixed structure, since a producer's own keys are kept."""


class StepPage(msgspec.Struct, frozen=True):
    """A run's steps, oldest first."""

    steps: list[StepView]
    total: int
    next: str | None


class Node(msgspec.Struct, frozen=True, kw_only=True):
    """A run in a tree. A placeholder stands for a parent that was named and has not been seen."""

    id: str
    parent: str | None = None
    relation: Relation | None = None
    label: str | None = None
    depth: int
    placeholder: bool = False
    state: RunState | None = None
    unattended: bool | msgspec.UnsetType = msgspec.UNSET
    role: str | None = None
    started_at: str | None = None
    stop_reason: StopReason | None = None
    completion_claim: Claim | None = None
    trace_status: TraceStatus | None = None
    has_failed_step: bool | msgspec.UnsetType = msgspec.UNSET
    flags: tuple[str, ...] = ()


class Lineage(msgspec.Struct, frozen=True):
    """A whole tree, depth first: each node comes after its parent. The root has depth 1."""

    root: str
    depth: int
    nodes: list[Node]


class TraceText(msgspec.Struct, frozen=True):
    markdown: str


class Cancellation(msgspec.Struct, frozen=True):
    """Whether a run, or a run that spawned it, was asked to stop."""

    cancel_requested: bool
    cancel: CancelRequest | None
    stopped: bool


class Tally(msgspec.Struct, frozen=True, kw_only=True):
    """A group of runs. `outcomes` counts stop reasons, and the states of runs that have not stopped.

    By tool it is a group of calls, which has no `runs` or `usage`.
    """

    start: str | None
    role: str | None
    model: str | None
    error: str | msgspec.UnsetType = msgspec.UNSET
    labels: dict[str, str | None] | msgspec.UnsetType = msgspec.UNSET
    tool: str | msgspec.UnsetType = msgspec.UNSET
    runs: int | None
    outcomes: dict[str, int]
    standings: dict[str, int] | msgspec.UnsetType = msgspec.UNSET
    """`outcomes`, with qualified completions and runs that were closed as lost counted apart."""
    usage: UsageTotals | None
    duration_ms: int
    mean_duration_ms: int | float | None
    """Whole for runs. For tool calls it is to the microsecond, like the percentiles."""
    calls: int | msgspec.UnsetType = msgspec.UNSET
    failed: int | msgspec.UnsetType = msgspec.UNSET
    unended: int | msgspec.UnsetType = msgspec.UNSET
    """Of `calls`, those that began and have no end on record. They count in no duration."""
    p50_ms: float | msgspec.UnsetType | None = msgspec.UNSET
    p95_ms: float | msgspec.UnsetType | None = msgspec.UNSET


class Stats(msgspec.Struct, frozen=True):
    tallies: list[Tally]
    total: Tally


class ModelRates(msgspec.Struct, frozen=True):
    """`by` is `namespace`, or the price table with its version. Both are None for a model with no price."""

    rates: Rates | None = None
    by: str | None = None
