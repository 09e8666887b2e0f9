"""An event as it is sent, and what a kind of chain tells the ledger about folding and deciding it."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import UNSET, Raw

from attestream_contracts.errors import Code, Refused
from attestream_contracts.jsontext import value_of
from attestream_contracts.log.data import (
    NO_NOTES,
    Attachment,
    Data,
    Json,
    NamespaceSettings,
    Notes,
    Rates,
    Role,
)
from attestream_contracts.log.entry import Head, Record
from attestream_contracts.log.subjects import NAME_RULE, ChainName, is_name
from attestream_contracts.times import Time

DEFAULT_SOURCE = "unspecified"


class Event(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What a producer sends. With an `id`, sending it again is safe."""

    type: str
    subject: str
    data: Json = UNSET
    id: str | None = None
    source: str | None = None
    time: Json = UNSET
    private: list[str] | None = None
    specversion: Literal["1.0"] | None = None
    datacontenttype: Literal["application/json"] | None = None
    traceparent: str | None = None


class Submission(msgspec.Struct, gc=False):
    """An event that has been read, on its way to becoming an entry."""

    chain: ChainName
    type: str
    id: str
    source: str
    time: Time | None
    event: Data
    inline: dict[str, Raw]
    encoded: bytes
    """`inline` as the entry will hold it. The rules read `event` from these very bytes."""
    detached: dict[str, Raw]
    """The fields that become attachments. No rule sees their content."""
    cloudevent: dict[str, Raw]
    """The attributes of a CloudEvent that an entry has no field for."""
    attachments: dict[str, Attachment] = {}
    """What stands in for `detached`, once the ledger has salted it."""
    large: frozenset[str] = frozenset()
    """The detached fields that are not private. They may travel in the commit, where folds see them."""
    private: tuple[str, ...] | None = None
    """The fields that the event names as private, or that a start inherits."""


def check_ids(type: str, fields: Mapping[str, str | None]) -> None:
    for field, name in fields.items():
        if name is not None and not is_name(name):
            raise Refused(Code.INVALID_DATA, f"{type}: data.{field} must be an id: {NAME_RULE}")


def repeats(submission: Submission, stored_type: str, stored: Mapping[str, bytes | Raw | None]) -> bool:
    """Whether a submission has a stored event's content. None stands for an erased field."""
    sent = submission.inline | submission.detached
    return (
        submission.type == stored_type
        and sent.keys() == stored.keys()
        and all(
            value is None or bytes(value) == bytes(sent[name]) or value_of(value) == value_of(sent[name])
            for name, value in stored.items()
        )
    )


class EventType(NamedTuple):
    data: type[Data]
    role: Role = "producer"
    """The least role that may send it."""
    notes: type[Notes] = Notes
    inline: frozenset[str] = frozenset()
    """Fields that a rule must read, although their names could be attachments elsewhere."""
    kind: str | None = None
    """The kind of chain that takes it, which the table fills in. None for any."""
    also_on: str | None = None
    """A second kind that takes it."""


class Need(NamedTuple):
    """Another chain that a decision must read."""

    name: ChainName
    settled: Callable[[Any], bool] | None = None
    """True of a state whose later entries cannot matter, so that a cached copy will do."""


class Found(NamedTuple):
    head: Head
    state: Any


class Facts(msgspec.Struct, frozen=True, gc=False):
    """What a decision knows beyond its own chain."""

    settings: NamespaceSettings = NamespaceSettings()
    gathered: Any = None
    """What the kind's `gather` returned, if it asked for anything."""
    listed_rates: Callable[[str, str | None, Time | None], tuple[Rates, str] | None] = lambda *_: None
    """The price table: by model, provider and time (None for now), the rates and the table's name."""
    now: str = ""
    """The `recordedtime` that the entry will have."""
    same_input: bool | None = None
    """Whether a step has the arguments of the approval that it names. None where those are gone."""


@dataclass(frozen=True, slots=True)
class Kind:
    """A row of the table of kinds. Each function is pure."""

    events: Mapping[str, EventType]
    checks: Sequence[Callable[[Submission], None]] = ()
    """Refuse what is wrong whatever the history. They see a user's own events too."""
    initial: Any = None
    """The state of a chain without entries."""
    evolve: Callable[[Any, Record[Any]], Any] = lambda state, record: state
    """Gives the state after an entry of any type. It may assign the state's fields, and never changes what
    they hold, so that a shallow copy is a snapshot."""
    gather: Callable[[Any, Submission], Generator[Need, Found, Any] | None] = lambda state, sent: None
    """Yields each other chain that the decision needs, and is sent it. The caller does the reading.

    Chains of one request are decided at once, so the ledger's `waves` must know of what is read here.
    """
    decide: Callable[[Any, Submission, Facts], Notes] = lambda state, sent, facts: NO_NOTES
    """Gives what the ledger stores beside the event, or raises `Refused`."""
    repeated: Callable[[Any, Submission], tuple[str, str] | None] = lambda state, sent: None
    """The `source` and `id` of an entry that the event may repeat, although its own id is new."""
    read_anew: Callable[[Submission, Record[Any]], bool] = lambda sent, record: False
    """Whether the event is the entry's own, though an earlier release derived other fields from it."""
