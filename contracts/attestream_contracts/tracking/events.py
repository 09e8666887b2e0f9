"""The events of a tracking chain, and the evidence that the ledger stores with a resolution."""

from typing import Annotated

import msgspec
from msgspec import UNSET

from attestream_contracts.log.data import Content, Data, Json, Notes, Prose, Text
from attestream_contracts.log.kind import EventType


class TrackingObserved(Data, frozen=True):
    """A message arrived. `about` holds the ids of the items that it names."""

    obs_id: Text
    sender: Annotated[Text, Content()]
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
    reason: Prose | None = None


class Proof(msgspec.Struct, frozen=True, omit_defaults=True):
    """The message that resolved an item. `sender`, `time`, `seq` and `hash` are its observation's."""

    obs_id: str
    sender: Prose | None = None
    time: str | None = None
    seq: int | None = None
    hash: str | None = None
    via: str | None = None
    """`about` or `reply_to`: what links the observation to the item."""
    unchecked: bool = False
    """No observation stands behind it: these are the words of an imported file."""


class TrackingNotes(Notes, frozen=True):
    """What the ledger worked out about an event of a tracking chain."""

    evidence: Proof | None = None


TRACKING_EVENTS = {
    "tracking.observed": EventType(TrackingObserved, notes=TrackingNotes),
    "tracking.opened": EventType(TrackingOpened, notes=TrackingNotes),
    "tracking.resolved": EventType(TrackingResolved, notes=TrackingNotes),
    "tracking.reopened": EventType(TrackingReopened, notes=TrackingNotes),
}
