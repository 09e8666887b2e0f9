"""A tracking chain, as the fold of its entries: all that the ledger must remember in order to decide."""

from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from rpds import HashTrieMap

from attestream_contracts.log.entry import Head, Record
from attestream_contracts.log.erasure import ContentErased, covers, erasure_of
from attestream_contracts.runs.contract import is_import
from attestream_contracts.tracking import events


class Observation(NamedTuple):
    head: Head
    sender: str | None
    time: str
    about: frozenset[str]
    reply_to: str | None


class Item(NamedTuple):
    origin: str | None
    opened_seq: int
    opened_at: str
    """Both are of its last reopening, if it has had one."""
    imported: bool
    """All that is known of it came from imports, so another import may say more."""
    proof: events.Proof | None = None


class Tracking(msgspec.Struct, frozen=True):
    items: "HashTrieMap[str, Item]" = msgspec.field(default_factory=HashTrieMap)
    observations: "HashTrieMap[str, Observation]" = msgspec.field(default_factory=HashTrieMap)


def evolve_tracking(state: Tracking, record: Record[events.TrackingNotes]) -> Tracking:
    entry = record.entry
    match record.event:
        case events.TrackingObserved() as event:
            about = frozenset(event.about or ())
            seen = Observation(record.head, event.sender, entry.time, about, event.reply_to)
            return replace(state, observations=state.observations.insert(event.obs_id, seen))
        case events.TrackingOpened(item_id) as event:
            imported = is_import(record.fields(), record.notes.attachments)
            item = Item(event.origin, entry.seq, entry.time, imported)
        case events.TrackingResolved(item_id) if (proof := record.notes.evidence) and item_id in state.items:
            item = state.items[item_id]._replace(proof=proof, imported=proof.unchecked)
        case events.TrackingReopened(item_id) if before := state.items.get(item_id):
            item = Item(before.origin, entry.seq, entry.time, imported=False)
        case ContentErased() if erased := erasure_of(record):  # or a later resolution would copy a sender
            kept = {
                obs_id: seen._replace(sender=None) if covers(erased, seen.head.seq) else seen
                for obs_id, seen in state.observations.items()
            }
            return replace(state, observations=HashTrieMap(kept))
        case _:
            return state
    return replace(state, items=state.items.insert(item_id, item))
