"""A run's steps as readers see them. They are folded from the log as they are read."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from attestream_contracts.jsontext import decode_fields, raw, without_nulls
from attestream_contracts.limits import MAX_STEP_BYTES
from attestream_contracts.log.data import Attachment
from attestream_contracts.log.entry import Record
from attestream_contracts.runs import events
from attestream_contracts.runs.fold import changes_price, kind_and_status, union
from attestream_contracts.runs.views import (
    StepView,
)

_STEP_FIELDS = {
    *events.RunStep.__struct_fields__,
    *("number", "seq", "time", "updated_at", "flags", "attachments", "fields_left_out", "erased"),
    *("approval_fault", "error_type"),
}


def show_steps(steps: dict[int, StepView], records: Iterable[Record[Any]]) -> None:
    """Fold entries into the steps that readers see, by number.

    An update replaces the fields that it gives, and keeps the step's place and first time.
    """
    for record in records:
        if not isinstance(event := record.event, events.RunStep):
            continue
        notes, given = record.notes, without_nulls(record.fields())
        kind, status = kind_and_status(event, notes)
        time, flags, attachments = raw(record.entry.time), notes.flags, notes.attachments
        if notes.usage:
            given["usage"] = raw(notes.usage)
        if notes.error_type:
            given["error_type"] = raw(notes.error_type)
        if notes.replayed:
            given["replayed"] = raw(True)
        if use := notes.approval:
            given |= without_nulls({"approval": raw(use.id), "approval_fault": raw(use.fault)})
        if before := event.step_id and steps.get(notes.step):
            earlier = msgspec.json.decode(before["attachments"], type=dict[str, Attachment])
            attachments = {name: item for name, item in earlier.items() if name not in given} | attachments
            flags = union(msgspec.json.decode(before["flags"], type=tuple[str, ...]), flags)
            kept = {name: value for name, value in before.items() if name not in attachments}
            given = _within_limit(kept | given | _masked_in_both(kept, given))
        if "usage" in given and (notes.price or (before and not event.usage and changes_price(event))):
            given["usage"] = with_price(given["usage"], notes.price)
        steps[notes.step] = given | {
            "number": raw(notes.step),
            "kind": raw(kind),
            "status": raw(status),
            "seq": raw(record.entry.seq),
            "time": before["time"] if before else time,
            "updated_at": time,
            "flags": raw(flags),
            "attachments": raw(attachments),
        }
        if record.erased:
            steps[notes.step]["erased"] = raw(record.erased)


def with_price(usage: Raw, price: events.Price | None) -> Raw:
    figures = decode_fields(usage)
    if figures.pop("priced_by", None) is not None:
        figures.pop("cost_usd", None)
    return raw(figures | ({"cost_usd": raw(price.cost_usd), "priced_by": raw(price.by)} if price else {}))


def _masked_in_both(before: StepView, update: StepView) -> StepView:
    """`masked` names the fields in which the producer hid a secret. Those that an update leaves count too."""
    if "masked" in before and "masked" in update:
        with suppress(msgspec.ValidationError):
            earlier, later = (
                msgspec.json.decode(each["masked"], type=list[str]) for each in (before, update)
            )
            return {"masked": raw([name for name in earlier if name not in update] + later)}
    return {}


def _within_limit(step: StepView) -> StepView:
    """Updates can add keys for ever. The oldest of a producer's own go, and `fields_left_out` counts them."""
    size, left_out = sum(map(len, step)) + sum(map(len, step.values())), 0
    for name in [name for name in step if name not in _STEP_FIELDS] if size > MAX_STEP_BYTES else ():
        size, left_out = size - len(name) - len(step.pop(name)), left_out + 1
        if size <= MAX_STEP_BYTES:
            break
    if left_out:
        earlier = bytes(step.get("fields_left_out", b""))
        step["fields_left_out"] = raw(left_out + (int(earlier) if earlier.isdigit() else 0))
    return step
