"""The knowledge projection: proposals with their verdicts, and every item that a decision let in."""

from collections.abc import Sequence
from sqlite3 import Connection
from typing import TypeVar

import msgspec
from msgspec import UNSET
from msgspec.structs import asdict, replace

from attestream_contracts.entry import Record
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.events import KnowledgeDecided, KnowledgeProposed
from attestream_contracts.jsontext import encode
from attestream_contracts.knowledge.findings import Finding, Retract, Write, added_by, ended_by
from attestream_contracts.knowledge.parsing import plain_data
from attestream_contracts.knowledge.views import (
    Ending,
    FullProposal,
    KnowledgeChains,
    KnowledgeItem,
    KnowledgePage,
    KnowledgeSummary,
    Proposal,
)
from attestream_contracts.queries import GetKnowledge, GetProposal, ListKnowledge
from attestream_contracts.subjects import ChainName
from attestream_contracts.text import shorten
from attestream_projections import chains
from attestream_projections.paging import Serial, read_cursor, take_page
from attestream_projections.projection import Projection

MAX_QUESTION_CHARS = 200

RowT = TypeVar("RowT")
_FINISHED = "end"
"""Stands in a cursor for the list that has no more pages."""


def _key(db: Connection, namespace: str, knowledge: str) -> int:
    return chains.key_of(db, ChainName(namespace, "knowledge", knowledge))


def list_knowledge(db: Connection, namespace: str, query: ListKnowledge) -> KnowledgeChains:
    def counts(key: int) -> tuple[int, ...]:
        rows = ("items WHERE live AND", "proposals WHERE", "proposals WHERE pending AND")
        return tuple(chains.count(db, f"{each} chain = ?", key) for each in rows)

    return KnowledgeChains(*chains.page(db, namespace, query, KnowledgeSummary, counts))


def get_knowledge(db: Connection, namespace: str, query: GetKnowledge) -> KnowledgePage:
    key = _key(db, namespace, query.knowledge)
    item_rows = f"items WHERE chain = ?{'' if query.history else ' AND live'}"
    proposal_rows = f"proposals WHERE chain = ?{' AND pending' if query.pending else ''}"
    of_items, _, of_proposals = (query.cursor or "").partition(".")

    def page(name: str, rows: str, cursor: str, shape: type[RowT]) -> tuple[list[RowT], str]:
        if cursor == _FINISHED or query.only not in (None, name):
            return [], _FINISHED
        (last,) = read_cursor(cursor, tuple[Serial]) if query.cursor else (0,)
        found = db.execute(f"SELECT view, number FROM {rows} AND number > ? ORDER BY number", (key, last))
        taken, following = take_page(found, query.limit, shape)
        return taken, following or _FINISHED

    items, of_items = page("items", item_rows, of_items, KnowledgeItem)
    proposals, of_proposals = page("proposals", proposal_rows, of_proposals, Proposal)
    cursor = None if of_items == of_proposals == _FINISHED else f"{of_items}.{of_proposals}"
    totals = chains.count(db, item_rows, key), chains.count(db, proposal_rows, key)
    return KnowledgePage(items, proposals, *totals, cursor)


def get_proposal(db: Connection, namespace: str, query: GetProposal) -> FullProposal:
    if proposal := _find_proposal(db, _key(db, namespace, query.knowledge), query.proposal):
        return proposal
    raise Refused(
        Code.NOT_FOUND,
        f"chain {quoted(query.knowledge)} has no proposal {quoted(query.proposal)}; "
        "list its proposals to find the id",
    )


def _find_proposal(db: Connection, key: int, proposal_id: str) -> FullProposal | None:
    found = db.execute("SELECT view, body FROM proposals WHERE chain = ? AND id = ?", (key, proposal_id))
    if (row := found.fetchone()) is None:
        return None
    return msgspec.convert(msgspec.json.decode(row[0]) | msgspec.json.decode(row[1]), FullProposal)


def _propose(db: Connection, key: int, record: Record, event: KnowledgeProposed) -> None:
    verdict, writes = record.notes.verdict, record.notes.writes
    if verdict is None or _find_proposal(db, key, event.proposal_id):
        raise ValueError("the proposal has no verdict, or is not the first with its id")
    task = None if event.task is UNSET else plain_data(event.task)
    question = task.get("question") if isinstance(task, dict) else task
    proposal = Proposal(
        id=event.proposal_id,
        **asdict(verdict),
        question=shorten(question, MAX_QUESTION_CHARS) if isinstance(question, str) else None,
        run=event.run,
        write_count=len(writes),
        proposed_at=record.entry.time,
        seq=record.entry.seq,
    )
    body = {"task": task, "output": plain_data(event.output), "writes": writes}
    db.execute(
        "INSERT INTO proposals VALUES (?, ?, ?, ?, ?, ?)",
        (key, proposal.id, proposal.seq, verdict.valid, encode(proposal), encode(body)),
    )


def _decide(db: Connection, key: int, record: Record, event: KnowledgeDecided) -> None:
    entry, proposal = record.entry, _find_proposal(db, key, event.proposal_id)
    if proposal is None or proposal.decision or (event.decision == "apply" and not proposal.valid):
        raise ValueError("the proposal is absent, already decided, or applied although invalid")
    by = event.by or entry.authid
    decided = replace(
        proposal, decision=event.decision, decided_by=by, decided_at=entry.time, reason=event.reason
    )
    view = encode({name: getattr(decided, name) for name in Proposal.__struct_fields__})
    db.execute(
        "UPDATE proposals SET pending = 0, view = ? WHERE chain = ? AND id = ?", (view, key, proposal.id)
    )
    for write in proposal.writes if event.decision == "apply" else ():
        _end(db, key, write, Ending(proposal=proposal.id, by=by, time=entry.time))
        if finding := added_by(write):
            _add(db, key, finding, proposal, by, record)


def _end(db: Connection, key: int, write: Write, ending: Ending) -> None:
    if (item_id := ended_by(write)) is None:
        return
    row = db.execute("SELECT view, number FROM items WHERE chain = ? AND id = ? AND live", (key, item_id))
    if (found := row.fetchone()) is None:
        raise ValueError("a write ends an item that is not live")
    item = msgspec.json.decode(found[0], type=KnowledgeItem)
    if isinstance(write, Retract):
        item = replace(item, state="retracted", ended=replace(ending, reason=write.reason))
    else:
        item = replace(item, state="superseded", ended=replace(ending, successor=write.item.id))
    db.execute("UPDATE items SET live = 0, view = ? WHERE number = ?", (encode(item), found[1]))


def _add(db: Connection, key: int, finding: Finding, proposal: Proposal, by: str, record: Record) -> None:
    if chains.count(db, "items WHERE chain = ? AND id = ? AND live", key, finding.id):
        raise ValueError("a write adds an item that is live")
    item = KnowledgeItem(
        **asdict(finding),
        state="live",
        proposal=proposal.id,
        run=proposal.run,
        applied_by=by,
        applied_at=record.entry.time,
        authid=record.entry.authid,
        ended=None,
    )
    db.execute("INSERT INTO items VALUES (NULL, ?, ?, 1, ?)", (key, item.id, encode(item)))


class KnowledgeProjection(Projection):
    name = "knowledge"
    layout = 1
    kinds = frozenset({"knowledge"})
    schema = f"""
        {chains.SCHEMA}
        CREATE TABLE proposals (
            chain INTEGER NOT NULL, id TEXT NOT NULL, number INTEGER NOT NULL, pending INTEGER NOT NULL,
            view BLOB NOT NULL, body BLOB NOT NULL, UNIQUE (chain, id), UNIQUE (chain, number)
        );
        CREATE INDEX pending_proposals ON proposals (chain, number) WHERE pending;
        CREATE TABLE items (
            number INTEGER PRIMARY KEY, chain INTEGER NOT NULL, id TEXT NOT NULL, live INTEGER NOT NULL,
            view BLOB NOT NULL
        );
        CREATE INDEX in_order ON items (chain, number, live);
        CREATE INDEX live_items ON items (chain, id) WHERE live;
    """

    def __init__(self) -> None:
        self.answerers = {
            ListKnowledge: list_knowledge,
            GetKnowledge: get_knowledge,
            GetProposal: get_proposal,
        }

    def apply(self, db: Connection, chain: ChainName, records: Sequence[Record]) -> None:
        key = chains.touch(db, chain, records[-1])
        for record in records:
            match record.event:
                case KnowledgeProposed() as event:
                    _propose(db, key, record, event)
                case KnowledgeDecided() as event:
                    _decide(db, key, record, event)
