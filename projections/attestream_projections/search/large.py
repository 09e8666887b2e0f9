"""Fields that left their entry for their size. Most travel in its commit, and the largest must be fetched."""

import sqlite3
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from sqlite3 import Connection
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from attestream_contracts.errors import OUTAGES, Refused
from attestream_contracts.jsontext import encode
from attestream_contracts.log.entry import Record
from attestream_contracts.log.subjects import ChainName
from attestream_projections.paging import first
from attestream_projections.places import LogReader, Place, place_of
from attestream_projections.projection import Offload
from attestream_projections.search import index

SCHEMA = """
CREATE TABLE large_fields (
    namespace TEXT, digest BLOB, kind TEXT NOT NULL, id TEXT NOT NULL, seq INTEGER NOT NULL,
    PRIMARY KEY (namespace, digest)
) WITHOUT ROWID;
CREATE TABLE unfetched (namespace TEXT NOT NULL, kind TEXT NOT NULL, id TEXT NOT NULL, place BLOB NOT NULL);
"""
_SEARCHED = ("input", "task", "context", "output", "summary", "result", "error", "attributes")


class Attachments(NamedTuple):
    fetch: Callable[[str, str], Awaitable[tuple[bytes, bytes] | None]]
    """From a namespace and a digest, the salt and the JSON, unless they are erased."""
    offload: Offload


def _digests(record: Record[Any]) -> dict[str, str]:
    attachments = record.notes.attachments.items()
    return {
        name: it.digest for name, it in attachments if it.large and not it.inherited and name in _SEARCHED
    }


def note(db: Connection, chain: ChainName, position: int, records: Sequence[Record[Any]]) -> None:
    for record in records:
        if record.notes.attachments and (digests := _digests(record)):
            rows = ((bytes.fromhex(digest), *chain, record.entry.seq) for digest in digests.values())
            db.executemany("REPLACE INTO large_fields VALUES (?2, ?1, ?3, ?4, ?5)", rows)
            if not record.attached:
                place = encode(place_of(position, [record]))
                db.execute("INSERT INTO unfetched VALUES (?, ?, ?, ?)", (*chain, place))


def erase(db: Connection, namespace: str, digests: Iterable[str]) -> None:
    """An attachment can be erased by its digest alone."""
    select = "SELECT kind, id, seq FROM large_fields WHERE namespace = ? AND digest = ?"
    for digest in digests:
        for kind, chain_id, seq in db.execute(select, (namespace, bytes.fromhex(digest))).fetchall():
            index.erase_entry(db, ChainName(namespace, kind, chain_id), seq)


async def fetch(db: Connection, log: LogReader, attachments: Attachments) -> None:
    """While the ledger is away they wait, and the projection goes on without them."""
    while row := db.execute("SELECT rowid, * FROM unfetched").fetchone():
        key, *name, place = row
        chain, records = ChainName(*name), []
        try:
            async for (record,) in log.read(db, [msgspec.json.decode(place, type=Place)]):
                digests = {} if record.erased else _digests(record)
                found = {field: await attachments.fetch(chain.namespace, digests[field]) for field in digests}
                if attached := {field: Raw(stored[1]) for field, stored in found.items() if stored}:
                    records.append(replace(record, attached=attached))
        except Refused as refusal:
            if refusal.code in OUTAGES:
                return
        path = first(db, "SELECT file FROM pragma_database_list")
        await attachments.offload(partial(_add, path, key, chain, records))


def _add(path: str, key: int, chain: ChainName, records: list[Record[Any]]) -> None:
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("DELETE FROM unfetched WHERE rowid = ?", (key,))
        index.add(db, [(chain, records)])
