"""The fold of a hold, which the ledger decides on and reads show."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from attestream_contracts.holds.events import HoldPlaced, HoldReleased
from attestream_contracts.log.data import Prose
from attestream_contracts.log.entry import Record
from attestream_contracts.log.erasure import ContentErased
from attestream_contracts.log.sealing import without_content


class Act(msgspec.Struct, frozen=True):
    at: str
    """By the ledger's clock."""
    by: str | None = None
    reason: Prose | None = None


class Hold(msgspec.Struct, frozen=True, kw_only=True):
    """A hold, as it was last placed. It names a `run`, or else `labels`."""

    id: str
    state: Literal["active", "released"]
    run: str | None
    labels: list[str]
    placed: Act
    released: Act | None = None


class Holds(msgspec.Struct, frozen=True):
    """Holds, by id."""

    holds: list[Hold]
    total: int
    next: str | None


def evolve_hold(hold: Hold | None, record: Record) -> Hold | None:
    entry = record.entry
    match record.event:
        case HoldPlaced(run, labels, reason, by) if not is_active(hold):
            placed = Act(entry.recordedtime, by, reason)
            hold_id = entry.subject.partition("/")[2]
            return Hold(id=hold_id, state="active", run=run, labels=labels or [], placed=placed)
        case HoldReleased(reason, by) if hold and is_active(hold):
            return replace(hold, state="released", released=Act(entry.recordedtime, by, reason))
        case ContentErased():
            return without_content(hold)
    return hold


def is_active(hold: Hold | None) -> bool:
    return hold is not None and hold.state == "active"
