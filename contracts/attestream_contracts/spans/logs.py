"""How log records join the span that they name. They may come before or after it, and in any order."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, get_args

import msgspec
from msgspec import UNSET, Raw
from msgspec.structs import replace

from attestream_contracts.jsontext import raw
from attestream_contracts.limits import MAX_PAGE_BYTES
from attestream_contracts.log.data import Attachment
from attestream_contracts.log.entry import Record
from attestream_contracts.runs.views import StepView
from attestream_contracts.spans.events import Ending, OtelLog
from attestream_contracts.spans.outline import Outline
from attestream_contracts.times import parse_time

SIDES = ("input", "output")
MAX_SIDE_BYTES = MAX_PAGE_BYTES // 4
"""Of the records that a step shows. The oldest are left out, which repeat what earlier calls were sent."""

ShapeT = TypeVar("ShapeT")
_ENDINGS = get_args(Ending)


class _Side(msgspec.Struct):
    events: list[Raw]
    left_out: int | msgspec.UnsetType = UNSET


class _Placeholder(msgspec.Struct, forbid_unknown_fields=True):
    """Stands among a side's events for those that are an attachment, and names the step's field for them."""

    field: str


def log_order(record: Record[Any]) -> str:
    return f"{parse_time(record.entry.time).key}{record.entry.seq:020}"


def worst_ending(endings: Iterable[Ending | None]) -> Ending | None:
    return max(filter(None, endings), key=_ENDINGS.index, default=None)


def ended_by_logs(span: Outline, ending: Ending | None) -> Outline:
    """A call ended as the worst that it or any of its records says, unless it raised."""
    if span.kind not in ("model", "agent") or span.aside or span.error_type or span.failed:
        return span
    return replace(span, ending=worst_ending((span.ending, ending)))


def with_logs(step: StepView, logs: Sequence[Record[Any]]) -> StepView:
    """A side that the span lacks is its records', in the form that span events have."""
    attachments = msgspec.json.decode(step["attachments"], type=dict[str, Attachment])
    added: StepView = {}
    for side in (side for side in SIDES if side not in step and side not in attachments):
        events: list[Raw] = []
        for record in logs:
            assert isinstance(record.event, OtelLog)
            if attachment := record.notes.attachments.get(side):
                attachments[field := f"{side}.{record.entry.seq}"] = attachment
                events.append(raw(_Placeholder(field)))
            else:
                events += _events_in(getattr(record.event, side))
        if events:
            added[side] = raw(_newest(events))
    return step | added | {"attachments": raw(attachments)}


def _newest(events: list[Raw]) -> _Side:
    size, left_out = sum(map(len, events)), 0
    while size > MAX_SIDE_BYTES:
        size, left_out = size - len(events[left_out]), left_out + 1
    return _Side(events[left_out:], left_out or UNSET)


def _events_in(side: Raw | msgspec.UnsetType | None) -> list[Raw]:
    return found.events if (found := _read(side, _Side)) else []


def _read(text: Raw | msgspec.UnsetType | None, shape: type[ShapeT]) -> ShapeT | None:
    try:
        return msgspec.json.decode(text, type=shape) if isinstance(text, Raw) else None
    except msgspec.ValidationError:
        return None


def with_attached_logs(step: StepView) -> StepView:
    """Once a step's attachments have been read into it: with those of its records in their places."""
    for side in {name.partition(".")[0] for name in step if "." in name}.intersection(SIDES):
        events: list[Raw] = []
        for event in _events_in(step.get(side)):
            place = _read(event, _Placeholder)
            events += _events_in(step.get(place.field)) if place else [event]
        if events:
            step = step | {side: raw(_Side(events))}
    return step
