"""The events of a knowledge chain, and what the ledger reads from a researcher's output.

The names in JSON are those of Tangle's profile.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Raw, field

from attestream_contracts.log.data import Content, Data, Json, Notes, Pin, Prose, Text
from attestream_contracts.log.kind import EventType


class _Shape(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    pass


class Sighting(_Shape, frozen=True, kw_only=True):
    """One piece of an item's evidence. `capturedAt` is in Unix milliseconds."""

    source: str
    captured_at: int | float = field(name="capturedAt")
    quote: str | None = None
    url: str | None = None
    raw: dict[str, Any] = {}


class Author(_Shape, frozen=True, kw_only=True):
    kind: Literal["human", "agent"]
    id: str


class Finding(_Shape, frozen=True, kw_only=True):
    """An item as it was proposed. `raw` holds the keys that have no name here."""

    id: str
    namespace: str
    claim: Prose
    evidence: Annotated[tuple[Sighting, ...], Content()]
    confidence: float
    authored_by: Author = field(name="authoredBy")
    supersedes: tuple[str, ...] = ()
    retracted_at: int | float | None = field(name="retractedAt", default=None)
    raw: dict[str, Any] = {}


class Insert(_Shape, frozen=True, kw_only=True, tag="insert", tag_field="kind"):
    namespace: str
    item: Finding


class Supersede(_Shape, frozen=True, kw_only=True, tag="supersede", tag_field="kind"):
    namespace: str
    previous_id: str = field(name="previousId")
    item: Finding


class Retract(_Shape, frozen=True, kw_only=True, tag="retract", tag_field="kind"):
    namespace: str
    item_id: str = field(name="itemId")
    reason: Prose


Write = Insert | Supersede | Retract


def ended_by(write: Write) -> str | None:
    """The id of the live item that a write needs, and ends."""
    if isinstance(write, Insert):
        return None
    return write.previous_id if isinstance(write, Supersede) else write.item_id


def added_by(write: Write) -> Finding | None:
    return None if isinstance(write, Retract) else write.item


class Verdict(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`scores` has the four that make up `score`, and 0 or 1 for `items`, `provenance` and `namespace`."""

    valid: bool
    score: float
    scores: dict[str, float]
    notes: Prose | None = None
    """Why it is not valid."""
    citation_density_min: float
    dropped: dict[str, int] = {}
    """How many entries of each of the output's lists were malformed, and so were not read."""


Decision = Literal["apply", "reject"]


class KnowledgeProposed(Data, frozen=True):
    """A researcher's output for a task. The ledger stores its verdict beside it, and changes no item."""

    proposal_id: Text
    output: Raw
    run: str | None = None
    task: Json = UNSET


class KnowledgeDecided(Data, frozen=True):
    """A proposal was applied, whole, or rejected."""

    proposal_id: Text
    decision: Decision
    by: str | None = None
    reason: Prose | None = None


class KnowledgeNotes(Notes, frozen=True):
    """What the ledger worked out about a proposal, or about the decision on one."""

    verdict: Verdict | None = None
    writes: tuple[Write, ...] = ()
    """The output's writes as they were read: what applying the proposal does."""
    proposal: Pin | None = None
    """The entry that was decided on."""

    def pins(self) -> tuple[Pin | None, ...]:
        return self.profile, self.proposal


KNOWLEDGE_EVENTS = {
    "knowledge.proposed": EventType(
        KnowledgeProposed, "producer", KnowledgeNotes, frozenset({"task", "output"})
    ),
    "knowledge.decided": EventType(KnowledgeDecided, "operator", KnowledgeNotes),
}
