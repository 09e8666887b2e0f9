"""What an entry's `data` holds: an event's own fields, and in `$ledger` what the ledger worked out.

Keys that an event's type does not name are kept as they were sent, and `null` is the same as leaving a field
out. No reader recomputes the ledger's notes.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Raw, UnsetType

from attestream_contracts.times import parse_time

Json = Raw | UnsetType
Text = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=0, le=2**53)]
Amount = Annotated[float, Meta(ge=0, le=2**53)]

Role = Literal["producer", "operator", "admin", "service"]

NOTES_KEY = "$ledger"


class Data(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    pass


class Rates(Data, frozen=True):
    """A model's prices, in dollars for a million tokens. A part with no rate costs as `input` or `output`."""

    input: Amount
    output: Amount
    cached: Amount | None = None
    cache_write: Amount | None = None
    cache_write_1h: Amount | None = None
    input_audio: Amount | None = None
    reasoning: Amount | None = None
    output_audio: Amount | None = None
    call: Amount = 0
    """Dollars for each call, beside its tokens."""
    tiers: tuple["Tier", ...] = ()
    """In rising order."""


class Tier(Rates, frozen=True, kw_only=True):
    """The rates for the whole of a call that has more than `above` input tokens."""

    above: Count


@dataclass(frozen=True)
class Content:
    """Marks a field that can hold what a person said. It is sealed, and can be erased."""

    but: tuple[str, ...] = ()
    """Words of ours, which stay clear."""
    like: type[Data] | None = None
    """For fields of another event: those that are clear there are clear here, and the others null."""


Prose = Annotated[str, Content()]


class NamespaceSettings(Data, frozen=True):
    """A namespace's settings. In a change, a setting that is left out stays as it is."""

    blocked_models: list[str] | None = None
    private_fields: list[Text] | None = None
    """Fields that stay out of indexes and trace files; `*` for all that can. Empty turns it off."""
    erase_after_days: Annotated[float, Meta(ge=0, le=36500)] | None = None
    """The age at which content is erased. 0 turns it off."""
    own_axes: list[str] | None = None
    prices: dict[Text, Rates] | None = None
    """By model. They come before those of the price table, for calls recorded from then on."""


class Extension(Data, frozen=True):
    """An event of your own, whose type begins with `x.`. It is stored and shown, never interpreted."""


class Flag(StrEnum):
    """Something that did happen, and that a reader should know about."""

    LATE = "late"
    OVER_MAX_STEPS = "over_max_steps"
    OVER_MAX_TOOL_CALLS = "over_max_tool_calls"
    OVER_MAX_DEPTH = "over_max_depth"
    OVER_MAX_TOKENS = "over_max_tokens"
    OVER_MAX_COST = "over_max_cost"
    TOOL_BLOCKED = "tool_blocked"
    UNAPPROVED_TOOL = "unapproved_tool"
    MODEL_BLOCKED = "model_blocked"
    READ_ONLY_VIOLATED = "read_only_violated"
    INPUT_MODE_VIOLATED = "input_mode_violated"
    LEADING_TASK = "leading_task"
    CLAIM_LOWERED = "claim_lowered"
    EVENTS_DROPPED = "events_dropped"
    ID_REUSED = "id_reused"
    NO_CURRENT_RUN = "no_current_run"
    SETTINGS_UNKNOWN = "settings_unknown"
    PARENT_ABSENT = "parent_absent"
    PARENT_CYCLE = "parent_cycle"
    TIME_ZONE_ASSUMED = "time_zone_assumed"
    EVIDENCE_UNCHECKED = "evidence_unchecked"
    EVIDENCE_BACKDATED = "evidence_backdated"
    CONTENT_LOST = "content_lost"


class Note(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    pass


class Erased(Note, frozen=True):
    """When and why content was erased, and the chain that records it."""

    at: str
    reason: str
    subject: str
    by: str | None = None
    through: int | None = None
    """The last entry of that chain whose content went. None where only attachments were named."""

    @property
    def stand_in(self) -> str:
        """What people are shown in the content's place."""
        return f"[erased {parse_time(self.at).key[:19].replace('T', ' ')}: {self.reason}]"


class Attachment(Note, frozen=True):
    """Stands for a field that left `data`. `digest` is SHA-256 of a 32-byte salt and the field's JSON."""

    digest: str
    size: int
    inherited: bool = False
    large: bool = False
    """It left for its size alone, and is not private. Format 1 does not say."""
    erased: Erased | None = None
    """Only in a view, as it is read. No entry or trace file has it."""


class Pin(Note, frozen=True):
    """An entry of another chain. `seq` 0 says that the chain had no entry yet."""

    subject: str
    seq: int
    hash: str


class Notes(Note, frozen=True):
    """What the ledger worked out about one event. A kind of chain adds its own fields in a subclass."""

    flags: tuple[str, ...] = ()
    attachments: dict[str, Attachment] = {}
    settings: NamespaceSettings | None = None
    """The namespace's settings, where a flag or a verdict rests on them."""
    profile: Pin | None = None
    cloudevent: dict[str, Raw] = {}
    """The attributes of a CloudEvent that an entry has no field for."""
    trace_id: str | None = None
    """From the event's `traceparent`."""
    sealed: str | None = None
    """Stands for the entry's content: SHA-256 of a 32-byte salt and the content's JSON."""

    def pins(self) -> tuple[Pin | None, ...]:
        return (self.profile,)


NO_NOTES = Notes()
