"""The table of the kinds of chain. A new kind is a folder beside `runs`, and a row here."""

from attestream_contracts.annotations import check_annotation
from attestream_contracts.claims.events import CLAIM_EVENTS
from attestream_contracts.holds.decide import check_hold, decide_hold
from attestream_contracts.holds.events import HOLD_EVENTS
from attestream_contracts.holds.fold import evolve_hold
from attestream_contracts.knowledge.decide import decide_knowledge
from attestream_contracts.knowledge.events import KNOWLEDGE_EVENTS
from attestream_contracts.knowledge.fold import Knowledge, evolve_knowledge
from attestream_contracts.log.data import Extension, NamespaceSettings
from attestream_contracts.log.erasure import CONTENT_ERASED, ContentErased
from attestream_contracts.log.kind import EventType, Kind
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.namespaces import events
from attestream_contracts.namespaces.erasure import check_attachment_erasure
from attestream_contracts.profiles.decide import decide_profile
from attestream_contracts.profiles.events import PROFILE_EVENTS
from attestream_contracts.runs.decide import check_run_ids, decide_run, gather_relatives, repeated_ending
from attestream_contracts.runs.events import RUN_EVENTS
from attestream_contracts.runs.fold import evolve_run
from attestream_contracts.spans.decide import (
    check_not_read_only,
    decide_span,
    gather_terms,
    identify_span,
    is_read_anew,
    last_seq,
)
from attestream_contracts.spans.events import SPAN_EVENTS
from attestream_contracts.tracking.decide import decide_tracking
from attestream_contracts.tracking.events import TRACKING_EVENTS
from attestream_contracts.tracking.fold import Tracking, evolve_tracking

KINDS = {
    "run": Kind(
        RUN_EVENTS,
        [check_run_ids, check_annotation, check_not_read_only],
        evolve=evolve_run,
        gather=gather_relatives,
        decide=decide_run,
        repeated=repeated_ending,
    ),
    "otel": Kind(
        SPAN_EVENTS,
        [identify_span, check_annotation],
        0,
        last_seq,
        gather_terms,
        decide_span,
        read_anew=is_read_anew,
    ),
    "profile": Kind(PROFILE_EVENTS, decide=decide_profile),
    "tracking": Kind(TRACKING_EVENTS, initial=Tracking(), evolve=evolve_tracking, decide=decide_tracking),
    "knowledge": Kind(
        KNOWLEDGE_EVENTS, initial=Knowledge(), evolve=evolve_knowledge, decide=decide_knowledge
    ),
    "settings": Kind(
        events.SETTINGS_EVENTS, [events.check_settings], NamespaceSettings(), events.evolve_settings
    ),
    "hold": Kind(HOLD_EVENTS, [check_hold], evolve=evolve_hold, decide=decide_hold),
    "erasure": Kind(events.ERASURE_EVENTS, [check_attachment_erasure]),
    "epoch": Kind(events.EPOCH_EVENTS),
    "claim": Kind(CLAIM_EVENTS),
}
EVENT_TYPES = {
    name: known._replace(kind=kind) for kind, row in KINDS.items() for name, known in row.events.items()
} | {CONTENT_ERASED: EventType(ContentErased, "operator")}

EXTENSION = EventType(Extension)
_USERS_OWN = Kind({})


def kind_of(chain: ChainName) -> Kind:
    """A kind that is not in the table is a user's own, and takes only `x.` events and erasures."""
    return KINDS.get(chain.kind, _USERS_OWN)


def event_type(name: str) -> EventType | None:
    return EVENT_TYPES.get(name) or (EXTENSION if name.startswith("x.") and name != "x." else None)
