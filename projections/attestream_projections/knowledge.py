"""The knowledge projection: proposals with their verdicts, and every item that a decision let in."""

from collections.abc import Sequence
from functools import partial
from sqlite3 import Connection
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from attestream_contracts.api.producer_reads import may_read
from attestream_contracts.api.queries import GetKnowledge, GetProposal, ListKnowledge
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import encode
from attestream_contracts.knowledge import events, views
from attestream_contracts.knowledge.decide import first_conflict
from attestream_contracts.knowledge.fold import Standing, changes_of, evolve_proposal, no_such_proposal
from attestream_contracts.log.data import Erased
from attestream_contracts.log.entry import Record
from attestream_contracts.log.sealing import erased_view
from attestream_contracts.log.subjects import ChainName
from attestream_projections import paging
from attestream_projections.paging import Rows, Serial, chain_key, first
from attestream_projections.projection import Projection

RowT = TypeVar("RowT")
_FINISHED = "end"
"""Stands in a cursor for the list that has no more pages."""


def list_knowledge(db: Connection, namespace: str, query: ListKnowledge) -> views.KnowledgeChains:
    chains = Rows(db, "chains", namespace=namespace)
    counted = Rows(db, "items", "live"), Rows(db, "proposals"), Rows(db, "proposals", "pending")
    return views.KnowledgeChains(*paging.page_of_chains(chains, query, views.KnowledgeSummary, *counted))


def get_knowledge(db: Connection, namespace: str, query: GetKnowledge) -> views.KnowledgePage:
    key = chain_key(db, namespace, "knowledge", query.knowledge)
    item_rows = Rows(db, "items", "TRUE" if query.history else "live", chain=key)
    proposal_rows = Rows(db, "proposals", "pending" if query.pending else "TRUE", chain=key)
    of_items, _, of_proposals = (query.cursor or "").partition(".")

    def page(name: str, rows: Rows, cursor: str, shape: type[RowT]) -> tuple[list[RowT], str]:
        if cursor == _FINISHED or query.only not in (None, name):
            return [], _FINISHED
        (last,) = paging.read_cursor(cursor, tuple[Serial]) if query.cursor else (0,)
        found = rows.select("view, number", "AND number > ? ORDER BY number", last)
        taken, following = paging.take_page(found, query.limit, shape)
        return taken, following or _FINISHED

    items, of_items = page("items", item_rows, of_items, views.KnowledgeItem)
    proposals, of_proposals = page("proposals", proposal_rows, of_proposals, views.Proposal)
    cursor = None if of_items == of_proposals == _FINISHED else f"{of_items}.{of_proposals}"
    proposals = [_with_conflict(db, key, proposal) for proposal in proposals]
    return views.KnowledgePage(items, proposals, item_rows.count(), proposal_rows.count(), cursor)


def _with_conflict(db: Connection, key: int, proposal: views.Proposal) -> views.Proposal:
    def standing_of(item_id: str) -> Standing | None:
        row = Rows(db, "standings", chain=key, item=item_id).select("live, seq, proposal").fetchone()
        return Standing(*row) if row else None

    if proposal.decision or not proposal.valid:
        return proposal
    stored = Rows(db, "proposals", chain=key, id=proposal.id).first("changes")
    conflict = first_conflict("it", proposal.seq, msgspec.json.decode(stored), standing_of)
    return replace(proposal, conflict=conflict[1]) if conflict else proposal


def get_proposal(db: Connection, namespace: str, query: GetProposal) -> views.FullProposal:
    key = chain_key(db, namespace, "knowledge", query.knowledge)
    if (proposal := _find_proposal(db, key, query.proposal)) is None:
        raise no_such_proposal(query.knowledge, query.proposal)
    proposed_by = first(db, "SELECT authid FROM proposals WHERE chain = ? AND id = ?", key, proposal.id)
    if not may_read(query.producer, proposed_by):
        message = f"this producer made no proposal {quoted(proposal.id)}; read it with the role reader"
        raise Refused(Code.NOT_FOUND, message)
    return proposal


def _find_proposal(db: Connection, key: int, proposal_id: str) -> views.FullProposal | None:
    whole = first(db, "SELECT whole FROM proposals WHERE chain = ? AND id = ?", key, proposal_id)
    return msgspec.json.decode(whole, type=views.FullProposal) if whole else None


def _fold(db: Connection, key: int, record: Record[Any], proposal: views.FullProposal) -> None:
    listed = views.Proposal(**{name: getattr(proposal, name) for name in views.Proposal.__struct_fields__})
    row = (key, proposal.id, proposal.seq, proposal.valid and not proposal.decision)
    changes = list(changes_of(proposal.writes))
    db.execute(
        "INSERT INTO proposals VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE"
        " SET (pending, view, whole) = (excluded.pending, excluded.view, excluded.whole)",
        (*row, record.entry.authid, encode(changes), encode(listed), encode(proposal)),
    )
    if proposal.decision == "apply" and (by := proposal.decided_by):
        standings = ((key, item_id, live, record.entry.seq, proposal.id) for item_id, live in changes)
        db.executemany("REPLACE INTO standings VALUES (?, ?, ?, ?, ?)", standings)
        for write in proposal.writes:
            _end(db, key, write, views.Ending(proposal=proposal.id, by=by, time=record.entry.time))
            if finding := events.added_by(write):
                _add(db, key, finding, proposal, by, record)


def _end(db: Connection, key: int, write: events.Write, ending: views.Ending) -> None:
    if (item_id := events.ended_by(write)) is None:
        return
    row = db.execute("SELECT view, number FROM items WHERE chain = ? AND id = ? AND live", (key, item_id))
    if (found := row.fetchone()) is None:
        raise ValueError("a write ends an item that is not live")
    item = msgspec.json.decode(found[0], type=views.KnowledgeItem)
    if isinstance(write, events.Retract):
        item = replace(item, state="retracted", ended=replace(ending, reason=write.reason))
    else:
        item = replace(item, state="superseded", ended=replace(ending, successor=write.item.id))
    db.execute("UPDATE items SET live = 0, view = ? WHERE number = ?", (encode(item), found[1]))


def _add(
    db: Connection, key: int, finding: events.Finding, proposal: views.Proposal, by: str, record: Record
) -> None:
    if Rows(db, "items", "live", chain=key, id=finding.id).count():
        raise ValueError("a write adds an item that is live")
    item = views.KnowledgeItem(
        **asdict(finding),
        state="live",
        proposal=proposal.id,
        run=proposal.run,
        applied_by=by,
        applied_at=record.entry.time,
        authid=record.entry.authid,
        ended=None,
        erased=proposal.erased,
    )
    db.execute("INSERT INTO items VALUES (NULL, ?, ?, 1, ?)", (key, item.id, encode(item)))


class KnowledgeProjection(Projection):
    name = "knowledge"
    layout = 3
    kinds = frozenset({"knowledge"})
    schema = f"""
        {paging.CHAINS_SCHEMA}
        CREATE TABLE proposals (
            chain INTEGER NOT NULL, id TEXT NOT NULL, number INTEGER NOT NULL, pending INTEGER NOT NULL,
            authid TEXT NOT NULL,  -- of whoever proposed it
            changes BLOB NOT NULL,  -- each item that it touches, and whether that leaves it live
            view BLOB NOT NULL, whole BLOB NOT NULL, UNIQUE (chain, id), UNIQUE (chain, number)
        );
        CREATE INDEX pending_proposals ON proposals (chain, number) WHERE pending;
        CREATE TABLE standings (  -- each item's last change
            chain INTEGER, item TEXT, live INTEGER NOT NULL, seq INTEGER NOT NULL, proposal TEXT NOT NULL,
            PRIMARY KEY (chain, item)
        ) WITHOUT ROWID;
        CREATE TABLE items (
            number INTEGER PRIMARY KEY, chain INTEGER NOT NULL, id TEXT NOT NULL, live INTEGER NOT NULL,
            view BLOB NOT NULL
        );
        CREATE INDEX in_order ON items (chain, number, live);
        CREATE INDEX live_items ON items (chain, id) WHERE live;
    """
    answerers = {
        ListKnowledge: list_knowledge,
        GetKnowledge: get_knowledge,
        GetProposal: get_proposal,
    }

    def apply(self, db: Connection, chain: ChainName, position: int, records: Sequence[Record[Any]]) -> None:
        key = paging.touch_chain(db, chain, records[-1])
        for record in records:
            if isinstance(event := record.event, events.KnowledgeProposed | events.KnowledgeDecided):
                before = _find_proposal(db, key, event.proposal_id)
                _fold(db, key, record, evolve_proposal(before, record, event))

    def erase(self, db: Connection, chain: ChainName, erased: Erased) -> None:
        """An item is its proposal's content, and goes with that."""
        key = chain_key(db, chain.namespace, "knowledge", chain.id)
        proposals = Rows(db, "proposals", f"number <= {erased.through:d}", chain=key)
        proposals.rewrite(views.Proposal, partial(erased_view, erased))
        proposals.rewrite(views.FullProposal, partial(erased_view, erased), "whole")
        gone = {name for (name,) in proposals.select("id")}
        Rows(db, "items", chain=key).rewrite(
            views.KnowledgeItem, lambda item: erased_view(erased, item) if item.proposal in gone else item
        )
