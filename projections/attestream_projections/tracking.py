"""The tracking projection: items with their evidence and history, and the messages that were observed."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from sqlite3 import Connection
from typing import Any

import msgspec
from msgspec.structs import replace

from attestream_contracts.api.queries import GetTracking, ListObservations, ListTracking, ListTrackingDigests
from attestream_contracts.api.wire import Digests
from attestream_contracts.jsontext import encode, given_text
from attestream_contracts.log.data import Erased
from attestream_contracts.log.entry import Record
from attestream_contracts.log.sealing import erased_view, without_content
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.times import parse_time
from attestream_contracts.tracking import events, views
from attestream_projections import paging
from attestream_projections.paging import Rows, Serial, chain_key
from attestream_projections.projection import Projection

_ITEM = msgspec.json.Decoder(views.TrackedItem)
_CHANGE = msgspec.json.Decoder(views.ItemChange)


def list_tracking(db: Connection, namespace: str, query: ListTracking) -> views.TrackingChains:
    chains = Rows(db, "chains", namespace=namespace)
    counted = Rows(db, "items", state="open"), Rows(db, "items", state="resolved"), Rows(db, "observations")
    return views.TrackingChains(*paging.page_of_chains(chains, query, views.TrackingSummary, *counted))


def get_tracking(db: Connection, namespace: str, query: GetTracking) -> views.TrackedItems:
    key = chain_key(db, namespace, "tracking", query.tracking)

    def with_history(item: views.TrackedItem) -> bytes:
        changes = Rows(db, "changes", chain=key, item=item.id).select("view", "ORDER BY seq")
        return encode(replace(item, history=tuple(_CHANGE.decode(view) for (view,) in changes)))

    rows = Rows(db, "items", chain=key, state=query.state, id=query.item)
    whole = ((with_history(_ITEM.decode(view)), seq) for view, seq in rows.after(query.cursor, seq=Serial))
    items, cursor = paging.take_page(whole, query.limit, views.TrackedItem)
    return views.TrackedItems(items, rows.count(), cursor)


def list_observations(db: Connection, namespace: str, query: ListObservations) -> views.ObservedMessages:
    rows = Rows(db, "observations", chain=chain_key(db, namespace, "tracking", query.tracking), seq=query.seq)
    return views.ObservedMessages(*rows.page(query, views.ObservedMessage, back=True, seq=Serial))


def list_digests(db: Connection, namespace: str, query: ListTrackingDigests) -> Digests:
    key = chain_key(db, namespace, "tracking", query.tracking)
    counts = defaultdict[str, dict[str, int]](dict)
    for day, action, number in db.execute(
        "SELECT * FROM (SELECT day, action, count(*) FROM changes WHERE chain = :key GROUP BY 1, 2"
        " ORDER BY 1, 2) UNION ALL SELECT day, 'observed', count(*) FROM observations WHERE chain = :key"
        " GROUP BY 1",
        {"key": key},
    ):
        counts[day][action] = number
    return paging.page_of_digests(query, counts, partial(_happenings, db, key))


def _happenings(db: Connection, key: int, day: str) -> list[str]:
    """The last thing that happened to each item that day, newest first."""
    rows = db.execute(
        "SELECT action, items.view, max(changes.seq) FROM changes"
        " CROSS JOIN items ON items.chain = changes.chain AND id = item"
        " WHERE changes.chain = ? AND day = ? GROUP BY item ORDER BY 3 DESC LIMIT ?",
        (key, day, paging.MAX_DETAILS),
    )
    items = ((action, _ITEM.decode(view)) for action, view, _ in rows)
    return [f"{action.capitalize()}: {item.text or item.id}" for action, item in items]


def _day(record: Record) -> str:
    return parse_time(record.entry.time).key[:10]


def _observe(db: Connection, key: int, record: Record, event: events.TrackingObserved) -> None:
    message = views.ObservedMessage(
        id=event.obs_id,
        sender=event.sender,
        text=given_text(event.text),
        about=event.about or [],
        reply_to=event.reply_to,
        time=record.entry.time,
        seq=record.entry.seq,
        attachments=record.notes.attachments,
    )
    row = (key, message.seq, _day(record), encode(message))
    db.execute("INSERT INTO observations VALUES (?, ?, ?, ?)", row)


def _change(db: Connection, key: int, record: Record[events.TrackingNotes], item_id: str) -> None:
    entry, notes = record.entry, record.notes
    row = Rows(db, "items", chain=key, id=item_id).select("view, seq").fetchone()
    item, opened = (_ITEM.decode(row[0]), row[1]) if row else (None, entry.seq)
    change = views.ItemChange("opened", entry.time, entry.seq, entry.authid, flags=notes.flags)
    match record.event:
        case events.TrackingOpened(_, text, origin) if item is None:
            item = views.TrackedItem(
                id=item_id, text=given_text(text), origin=origin, attachments=notes.attachments
            )
        case events.TrackingResolved() if item and notes.evidence:
            change = replace(change, action="resolved", evidence=notes.evidence)
        case events.TrackingReopened(_, reason) if item:
            change = replace(change, action="reopened", reason=reason)
        case _:
            raise ValueError("the item is opened twice or never, or the resolution has no evidence")
    proof = change.evidence
    item = views.displayed(replace(item, state="resolved" if proof else "open", evidence=proof))
    db.execute("REPLACE INTO items VALUES (?, ?, ?, ?, ?)", (key, item_id, opened, item.state, encode(item)))
    counted = "resolved unchecked" if proof and proof.unchecked else change.action
    row = (key, item_id, entry.seq, _day(record), counted, encode(change))
    db.execute("INSERT INTO changes VALUES (?, ?, ?, ?, ?, ?)", row)


class TrackingProjection(Projection):
    name = "tracking"
    layout = 1
    kinds = frozenset({"tracking"})
    schema = f"""
        {paging.CHAINS_SCHEMA}
        CREATE TABLE items (
            chain INTEGER NOT NULL, id TEXT NOT NULL, seq INTEGER NOT NULL, state TEXT NOT NULL,
            view BLOB NOT NULL, UNIQUE (chain, id), UNIQUE (chain, seq)
        );
        CREATE INDEX by_state ON items (chain, state, seq);
        CREATE TABLE changes (
            chain INTEGER NOT NULL, item TEXT NOT NULL, seq INTEGER NOT NULL,
            day TEXT NOT NULL, action TEXT NOT NULL, view BLOB NOT NULL, UNIQUE (chain, item, seq)
        );
        CREATE INDEX changes_by_day ON changes (chain, day, action);
        CREATE TABLE observations (
            chain INTEGER NOT NULL, seq INTEGER NOT NULL, day TEXT NOT NULL, view BLOB NOT NULL,
            UNIQUE (chain, seq)
        );
        CREATE INDEX observations_by_day ON observations (chain, day);
    """
    answerers = {
        ListTracking: list_tracking,
        GetTracking: get_tracking,
        ListObservations: list_observations,
        ListTrackingDigests: list_digests,
    }

    def apply(self, db: Connection, chain: ChainName, position: int, records: Sequence[Record[Any]]) -> None:
        key = paging.touch_chain(db, chain, records[-1])
        for record in records:
            match record.event:
                case events.TrackingObserved() as event:
                    _observe(db, key, record, event)
                case events.TrackingOpened() | events.TrackingResolved() | events.TrackingReopened() as event:
                    _change(db, key, record, event.item_id)

    def erase(self, db: Connection, chain: ChainName, erased: Erased) -> None:
        key = chain_key(db, chain.namespace, "tracking", chain.id)

        def erased_item(item: views.TrackedItem) -> views.TrackedItem:
            last = Rows(db, "changes", chain=key, item=item.id).select("view", "ORDER BY seq DESC").fetchone()
            proof = _CHANGE.decode(last[0]).evidence
            return views.displayed(replace(item, text=None, evidence=proof, erased=erased))

        def up_to(table: str) -> Rows:
            return Rows(db, table, f"seq <= {erased.through:d}", chain=key)

        up_to("observations").rewrite(views.ObservedMessage, partial(erased_view, erased))
        up_to("changes").rewrite(views.ItemChange, without_content)
        up_to("items").rewrite(views.TrackedItem, erased_item)
