"""What reads of tracking chains return."""

from typing import Literal

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from attestream_contracts.log.data import Attachment, Erased, Prose
from attestream_contracts.times import parse_time
from attestream_contracts.tracking.events import Proof

ItemState = Literal["open", "resolved"]
ItemAction = Literal["opened", "resolved", "reopened"]


class ItemChange(msgspec.Struct, frozen=True):
    action: ItemAction
    time: str
    seq: int
    authid: str
    evidence: Proof | None = None
    reason: Prose | None = None
    flags: tuple[str, ...] = ()


class TrackedItem(msgspec.Struct, frozen=True, kw_only=True):
    """A note, and the message that resolved it. Where it has no `text`, `display` begins with its id."""

    id: str
    text: Prose | None
    state: ItemState = "open"
    evidence: Proof | None = None
    display: str = ""
    origin: str | None
    attachments: dict[str, Attachment] = {}
    history: tuple[ItemChange, ...] = ()
    erased: Erased | UnsetType = UNSET


class TrackedItems(msgspec.Struct, frozen=True):
    """Items in the order in which they were first opened."""

    items: list[TrackedItem]
    total: int
    next: str | None


class ObservedMessage(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    sender: Prose
    text: Prose | None
    about: list[str]
    reply_to: str | None
    time: str
    seq: int
    attachments: dict[str, Attachment] = {}
    erased: Erased | UnsetType = UNSET


class ObservedMessages(msgspec.Struct, frozen=True):
    """Observations, newest first."""

    observations: list[ObservedMessage]
    total: int
    next: str | None


class TrackingSummary(msgspec.Struct, frozen=True):
    id: str
    open: int
    resolved: int
    observations: int
    updated_at: str


class TrackingChains(msgspec.Struct, frozen=True):
    chains: list[TrackingSummary]
    total: int
    next: str | None


def shown_text(view: TrackedItem | ObservedMessage) -> str | None:
    attached = view.attachments.get("text")
    erased = view.erased or (attached and attached.erased)
    return erased.stand_in if erased else view.text


def displayed(item: TrackedItem) -> TrackedItem:
    """The item with the `display` that goes with its text and evidence. Unknown parts are left out."""
    text, proof = shown_text(item) or item.id, item.evidence
    if proof is None:
        return replace(item, display=text)
    sender = f" from {proof.sender}" if proof.sender else ""
    time = f" at {parse_time(proof.time).key[:19]}Z" if proof.time else ""
    return replace(item, display=f"{text} (evidence: msg {proof.obs_id}{sender}{time})")
