"""The event that puts a claim in the log, and the queries that a claim can answer."""

from typing import Annotated

from msgspec import Meta

from attestream_contracts.log.data import Count, Data, Text
from attestream_contracts.log.kind import EventType

CLAIMED = "notary.claimed"

TimeKey = Annotated[str, Meta(pattern="^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:]{8}[.][0-9]{9}Z$", max_length=30)]
"""In UTC with nine decimals, since the rules compare times as text."""


class RunQuery(Data, frozen=True, forbid_unknown_fields=True, tag_field="kind", tag="run"):
    """A run; with `tree`, its ancestors and descendants too."""

    run: Text
    tree: bool = False


class LabelQuery(Data, frozen=True, forbid_unknown_fields=True, tag_field="kind", tag="label"):
    """The runs that have all of some labels and began in a period, and those below them that have the labels.

    A run began in the period if the log puts it there or its own time does, so neither clock can hide one.
    """

    labels: Annotated[dict[str, str], Meta(min_length=1)]
    since: TimeKey | None = None
    until: TimeKey | None = None
    """Exclusive."""
    start: Count = 0
    end: Count | None = None
    """The sizes of the log before the period began and after it ended."""


Query = RunQuery | LabelQuery


class AsOf(Data, frozen=True, forbid_unknown_fields=True):
    """A checkpoint. `root` is in base64."""

    origin: str
    size: Count
    root: str


class Claimed(Data, frozen=True):
    """The notary states that, by version `rule` of the rules, `answer` is the digest of all that answers."""

    rule: Count
    query: Query
    as_of: AsOf
    answer: Annotated[str, Meta(pattern="^[0-9a-f]{64}$", max_length=64)]


CLAIM_EVENTS = {CLAIMED: EventType(Claimed, "service")}
