"""Profiles: the axes, and the rule that every change gives a real reason."""

from difflib import get_close_matches

from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.events import AxisChanged

AXES = (
    "abstraction_entry",
    "asymmetry_posture",
    "automation_level",
    "decision_cadence",
    "documentation_rigor",
    "dominant_lens",
    "expertise_map",
    "explanation_depth",
    "feedback_mode",
    "fence_discipline",
    "noise_signature",
    "parallelism_preference",
    "planning_strictness",
    "risk_tolerance",
    "testing_rigor",
    "uncertainty_tolerance",
)

MIN_REASON_CHARS = 15
_LAZY_REASONS = frozenset(
    {"n/a", "na", "tbd", "todo", "none", "nothing", "nil", "null", "ack", "acked", "acknowledged"}
    | {"ok", "okay", "fine", "later", "fix later", "do later", "address later", "wip", "in progress"}
    | {"해당 없음", "없음", "없다", "추후", "나중에"}
)


def check_axis(name: str) -> None:
    if name not in AXES:
        guess = get_close_matches(name[:80].strip().lower(), AXES, 1)
        remedy = f"did you mean {guess[0]!r}?" if guess else f"use one of {', '.join(AXES)}"
        raise Refused(Code.UNKNOWN_AXIS, f"unknown axis {quoted(name)}; {remedy}")


def check_reason(reason: str) -> None:
    text = reason.strip()
    remedy = f"say what led to the change, in at least {MIN_REASON_CHARS} characters"
    if text.lower() in _LAZY_REASONS:
        raise Refused(Code.LAZY_REASON, f"{quoted(text)} is a placeholder, not a reason; {remedy}")
    if len(text) < MIN_REASON_CHARS:
        raise Refused(Code.REASON_TOO_SHORT, f"the reason {quoted(text)} is too short; {remedy}")


def check_axis_change(change: AxisChanged) -> None:
    check_axis(change.axis_name)
    if change.old_value is not None and not change.old_value.strip():
        raise Refused(Code.BLANK_VALUE, "old_value is blank; give the earlier value, or leave it out")
    if not change.new_value.strip():
        raise Refused(Code.BLANK_VALUE, "new_value is blank; give the value that the axis has now")
    check_reason(change.reason)
