"""The events of a chain `hold/<id>`."""

from typing import Annotated

from msgspec import Meta

from attestream_contracts.limits import MAX_LABEL_FILTERS
from attestream_contracts.log.data import Data, Prose, Text
from attestream_contracts.log.kind import EventType

MAX_HOLD_REASON_CHARS = 1000


class HoldPlaced(Data, frozen=True):
    """Nothing may be erased of a run and those below it, or of any run that has all the labels."""

    run: str | None = None
    labels: Annotated[list[Text], Meta(max_length=MAX_LABEL_FILTERS)] | None = None
    """Each is `key=value`, or a key alone."""
    reason: Prose | None = None
    by: str | None = None


class HoldReleased(Data, frozen=True):
    """The hold has ended."""

    reason: Prose | None = None
    by: str | None = None


HOLD_EVENTS = {
    "hold.placed": EventType(HoldPlaced, "operator"),
    "hold.released": EventType(HoldReleased, "operator"),
}
