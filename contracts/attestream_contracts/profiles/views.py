"""What reads of a profile's state, of its policies and of the runs under it return."""

import msgspec
from msgspec import UNSET, UnsetType

from attestream_contracts.log.data import Erased, Prose
from attestream_contracts.profiles.events import AxisField
from attestream_contracts.runs.outcome import Claim, StopReason, TraceStatus
from attestream_contracts.runs.views import RunState


class AxisState(msgspec.Struct, frozen=True, kw_only=True):
    """`changed_at` and `seq` are those of its latest change, to whichever field."""

    name: str
    value: str | None = None
    confidence: str | None = None
    last_observed: str | None = None
    evidence_refs: str | None = None
    changed_at: str
    seq: int


class PolicySection(msgspec.Struct, frozen=True, kw_only=True):
    """A section that was deleted has no `content`."""

    file_name: str
    section: str
    content: str | None
    changed_at: str
    seq: int


class ProfileState(msgspec.Struct, frozen=True, kw_only=True):
    """A profile as its entries up to `seq` describe it; with `at`, only those whose time is no later."""

    id: str
    seq: int
    at: str | None
    axes: list[AxisState]
    policies: list[PolicySection]


class PolicyView(msgspec.Struct, frozen=True):
    file_name: str
    changes: int
    changed_at: str


class Policies(msgspec.Struct, frozen=True):
    """The policies of a profile that have history, by name."""

    policies: list[PolicyView]


class PolicyChange(msgspec.Struct, frozen=True, kw_only=True):
    file_name: str
    section: str
    old_content: Prose | None
    new_content: Prose
    reason: Prose
    recorder: str | None
    evidence_refs: list[Prose]
    time: str
    recordedtime: str
    seq: int
    hash: str
    previous: str | None = None
    """What the section's change before this one left there."""
    mismatch: bool = False
    """`old_content` is not `previous`: some change was never recorded, or this one was misreported."""
    diff: str = ""
    """Unified, without file headers: from `old_content`, or where that was not given from `previous`."""
    erased: Erased | UnsetType = UNSET


class PolicyHistory(msgspec.Struct, frozen=True):
    """Changes by the time of the change, oldest first."""

    changes: list[PolicyChange]
    total: int
    next: str | None


class AxisRun(msgspec.Struct, frozen=True, kw_only=True):
    """A run, and what an axis held when it started."""

    id: str
    under: int
    """The `seq` of the change whose value it saw; 0 if it saw none."""
    value: str | None
    state: RunState
    started_at: str
    stopped_at: str | None
    role: str | None
    stop_reason: StopReason | None
    completion_claim: Claim | None
    trace_status: TraceStatus | None
    flags: tuple[str, ...]
    unattended: bool | UnsetType = UNSET
    has_failed_step: bool | UnsetType = UNSET


class AxisRunPage(msgspec.Struct, frozen=True):
    """Runs, newest first."""

    runs: list[AxisRun]
    total: int
    next: str | None


class ProfileView(msgspec.Struct, frozen=True):
    id: str
    axes: int
    changes: int
    changed_at: str


class ProfilePage(msgspec.Struct, frozen=True):
    profiles: list[ProfileView]
    total: int
    next: str | None


class AxisView(msgspec.Struct, frozen=True):
    name: str
    changes: int
    value: str | None
    """As its latest change of value left it. A change such as `confidence=elicited` is none."""
    changed_at: str


class Axes(msgspec.Struct, frozen=True):
    """The axes of a profile that have history, by name."""

    axes: list[AxisView]


class RunOutcomes(msgspec.Struct, frozen=True):
    """`outcomes` counts stop reasons, and the states of runs that have not stopped."""

    total: int = 0
    outcomes: dict[str, int] = {}
    claims: dict[str, int] = {}
    standings: dict[str, int] = {}
    """As in the statistics of runs."""


class AxisChange(msgspec.Struct, frozen=True, kw_only=True):
    axis_name: str
    old_value: Prose | None
    new_value: Prose
    reason: Prose
    recorder: str | None
    evidence_refs: list[Prose]
    time: str
    recordedtime: str
    seq: int
    hash: str
    field: AxisField
    value: str | None
    """What `field` holds after the change: `new_value` without a prefix such as `confidence=`."""
    previous: str | None = None
    """What the field's change before this one left there."""
    mismatch: bool = False
    """`old_value` is not `previous`: some change was never recorded, or this one was misreported."""
    runs: RunOutcomes | None = None
    """Those that started under this value. None for a change of another field."""
    erased: Erased | UnsetType = UNSET


class Trajectory(msgspec.Struct, frozen=True):
    """Changes by the time of the change, oldest first, whatever the order in which they were recorded."""

    changes: list[AxisChange]
    total: int
    next: str | None
    runs_before: RunOutcomes | None = None
    """Of one axis: the profile's runs that started before it had a value."""
