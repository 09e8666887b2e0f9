"""The events of a profile."""

import re
from typing import Literal, get_args

from attestream_contracts.log.data import Data, Prose
from attestream_contracts.log.kind import EventType

AxisField = Literal["value", "confidence", "last_observed", "evidence_refs"]
AXIS_FIELDS: tuple[AxisField, ...] = get_args(AxisField)
ABSENT = "(absent)"

_NAMES_A_FIELD = re.compile(f"(?:{'|'.join(AXIS_FIELDS)})=")


class AxisChanged(Data, frozen=True):
    """One axis of a profile took a new value."""

    axis_name: str
    new_value: Prose
    reason: Prose
    old_value: Prose | None = None
    recorder: str | None = None
    evidence_refs: list[Prose] | None = None


class PolicyChanged(Data, frozen=True):
    """One section of a profile's policy took a new text. An empty or absent `new_content` deletes it."""

    file_name: str
    section: str
    reason: Prose
    old_content: Prose | None = None
    new_content: Prose | None = None
    recorder: str | None = None
    evidence_refs: list[Prose] | None = None


def field_of(new_value: str) -> AxisField:
    return next((field for field in AXIS_FIELDS if new_value.strip().startswith(f"{field}=")), "value")


def read_field(field: AxisField, written: str) -> str | None:
    """What one side of a change says that the field holds. None says that it holds nothing."""
    held = written.strip().removeprefix(f"{field}=").strip()
    return None if held in ("", ABSENT) else held


def write_field(field: AxisField, held: str | None) -> str:
    """The reverse of `read_field`. A value goes without its prefix wherever that cannot be misread."""
    if field == "value" and held and not _NAMES_A_FIELD.match(held):
        return held
    return f"{field}={held or ABSENT}"


PROFILE_EVENTS = {
    "profile.axis_changed": EventType(AxisChanged),
    "profile.policy_changed": EventType(PolicyChanged),
}
