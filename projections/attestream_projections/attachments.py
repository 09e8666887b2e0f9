"""The index of what can be erased: each chain's keys and attachments, and which are erased or due to be."""

import math
from collections.abc import Sequence
from datetime import datetime, timedelta
from sqlite3 import Connection
from typing import Any, NamedTuple

import msgspec

from attestream_contracts.api.producer_reads import may_read
from attestream_contracts.api.queries import GetHolders, GetRemoval
from attestream_contracts.errors import Code, Refused
from attestream_contracts.jsontext import encode
from attestream_contracts.log.data import Erased
from attestream_contracts.log.entry import Commit, Record
from attestream_contracts.log.erasure import ContentErased
from attestream_contracts.log.subjects import ChainName, chain_of_log_subject
from attestream_contracts.namespaces.erasure import MAX_DIGESTS, MAX_SUBJECTS, Expiring, Holders, Removal
from attestream_contracts.namespaces.events import AttachmentErased, NamespaceConfigured
from attestream_contracts.runs.events import RunStarted
from attestream_contracts.times import to_datetime
from attestream_projections.paging import first
from attestream_projections.projection import UNFOLDABLE, ParsedCommit, Projection

MAX_OVERDUE = timedelta(hours=1)
MAX_ATTACHMENT_OVERDUE = timedelta(minutes=1)

_ASKED = "namespace = ? AND digest IN (SELECT value FROM json_each(?))"
_OF_CHAINS = "namespace = ? AND subject IN (SELECT value FROM json_each(?))"
_STARTER = (
    "SELECT authid FROM holders JOIN starters USING (namespace, subject)"
    " WHERE namespace = ? AND digest = ? AND NOT inherited"
)
# A profile and the settings are state that is in force, however long ago it was set.
_OLD_KEYS = (
    "FROM keys WHERE namespace = ? AND NOT doomed AND recorded <= ?"
    " AND subject NOT GLOB 'profile/*' AND subject NOT GLOB 'settings/*'"
)


class Doomed(NamedTuple):
    """A key whose content is all erased."""

    namespace: str
    subject: str
    key: bytes
    last_apart: int
    """The position of its last commit whose content lies in the content stream. 0 if it has none."""
    first_kept: int | None
    """That of the chain's first such commit under a key that stays."""


class Due(NamedTuple):
    """What has reached a namespace's age."""

    namespace: str
    days: float
    chains: list[tuple[str, int]]
    """Each subject, with the last entry that is old enough."""
    attachments: list[tuple[str, str]]
    """Each subject and digest."""


def get_removal(db: Connection, namespace: str, query: GetRemoval) -> Removal:
    for digest in query.digests if query.producer is not None else ():
        if not may_read(query.producer, first(db, _STARTER, namespace, digest)):
            message = f"attachment {digest} is of no run that this producer started; it needs the role reader"
            raise Refused(Code.FORBIDDEN, message)
    asked = (namespace, encode(query.digests).decode())
    rows = db.execute(f"SELECT digest, view, removed FROM erased WHERE {_ASKED}", asked).fetchall()
    erased = {digest: msgspec.json.decode(view, type=Erased) for digest, view, _ in rows}
    positions = dict(db.execute(f"SELECT digest, position FROM kept WHERE {_ASKED}", asked).fetchall())
    return Removal(erased, sum(not removed for *_, removed in rows), positions)


def get_holders(db: Connection, namespace: str, query: GetHolders) -> Holders:
    rows = db.execute(
        f"SELECT digest, json_group_array(subject) FROM holders WHERE {_ASKED}"
        " GROUP BY digest HAVING count(*) > 1 OR ?",
        (namespace, encode(query.digests).decode(), query.every),
    )
    return Holders({digest: sorted(msgspec.json.decode(subjects)) for digest, subjects in rows})


def is_kept(db: Connection, namespace: str, digest: str) -> bool:
    """Whether an entry names the attachment, and none has erased it."""
    return first(db, "SELECT 1 FROM kept WHERE namespace = ? AND digest = ?", namespace, digest) is not None


def count_unfinished(db: Connection, namespace: str, subjects: Sequence[str]) -> int:
    """The erased keys and attachments of these chains that may not have been removed yet."""
    asked = (namespace, encode(subjects).decode())
    keys = f"SELECT count(*) FROM keys WHERE {_OF_CHAINS} AND doomed"
    erased = "holders JOIN erased USING (namespace, digest)"
    objects = f"SELECT count(*) FROM {erased} WHERE {_OF_CHAINS} AND NOT removed"
    return int(first(db, keys, *asked) + first(db, objects, *asked))


def last_erasure(db: Connection, namespace: str, subjects: Sequence[str]) -> int:
    """Its position, or 0."""
    select = f"SELECT max(position) FROM erasure_positions WHERE {_OF_CHAINS}"
    return first(db, select, namespace, encode(subjects).decode()) or 0


def unfinished(db: Connection) -> list[tuple[str, str]]:
    """The namespace and digest of some erased attachments that may not have been removed yet."""
    found = db.execute("SELECT namespace, digest FROM erased WHERE NOT removed LIMIT ?", (MAX_DIGESTS,))
    return found.fetchall()


def doomed_keys(db: Connection) -> list[Doomed]:
    """Where ledgers took turns on a chain, a key that stays may have begun before one that goes."""
    stays = (
        "SELECT min(first_apart) FROM keys AS kept"
        " WHERE (kept.namespace, kept.subject) = (keys.namespace, keys.subject) AND NOT doomed AND apart"
    )
    select = f"SELECT namespace, subject, key, apart, ({stays}) FROM keys WHERE doomed ORDER BY key LIMIT ?"
    return [Doomed(*row) for row in db.execute(select, (MAX_SUBJECTS,))]


# What the `note_` functions write is not in the log. A rebuild forgets it, and the work is checked again.


def note_removed(db: Connection, namespace: str, digest: str) -> None:
    with db:
        db.execute("UPDATE erased SET removed = 1 WHERE namespace = ? AND digest = ?", (namespace, digest))


def note_destroyed(db: Connection, keys: Sequence[Doomed]) -> None:
    with db:
        db.executemany(
            "DELETE FROM keys WHERE (namespace, subject, key) = (?, ?, ?)", (it[:3] for it in keys)
        )


def note_postponed(db: Connection, namespace: str, subject: str, until: datetime) -> None:
    """The ledger has refused to erase the chain by age. It must not stand in the way of younger ones."""
    with db:
        db.execute("REPLACE INTO postponed VALUES (?, ?, ?)", (namespace, subject, until.timestamp()))


def note_swept(db: Connection, stream: str, position: int) -> None:
    with db:
        db.execute("REPLACE INTO swept VALUES (?, ?)", (stream, position))


def swept(db: Connection, stream: str) -> int:
    """The sequence of that object store up to which every object has been looked at."""
    return first(db, "SELECT position FROM swept WHERE stream = ?", stream) or 0


def expiring(db: Connection, namespace: str, before: datetime) -> Expiring:
    old = (namespace, before.timestamp())
    kind = "substr(subject, 1, instr(subject, '/') - 1)"
    chains = db.execute(f"SELECT {kind}, count(DISTINCT subject) {_OLD_KEYS} GROUP BY 1", old).fetchall()
    return Expiring(
        dict(chains), first(db, "SELECT count(*) FROM kept WHERE namespace = ? AND recorded <= ?", *old)
    )


def due(db: Connection, now: datetime) -> list[Due]:
    """The oldest content gathers until its first is overdue, so that a busy namespace erases in batches."""
    rest = (
        "AND NOT EXISTS (SELECT 1 FROM postponed AS it WHERE (it.namespace, it.subject) = (?, {0}.subject)"
        " AND until > ?) ORDER BY recorded LIMIT ?"
    )
    keys = f"SELECT subject, last_seq {_OLD_KEYS} {rest.format('keys')}"
    objects = f"SELECT subject, digest FROM kept WHERE namespace = ? AND recorded <= ? {rest.format('kept')}"

    def older(select: str, namespace: str, age: timedelta, slack: timedelta) -> list[Any]:
        def rows(age: timedelta, limit: int) -> list[Any]:
            values = (namespace, (now - age).timestamp(), namespace, now.timestamp(), limit)
            return db.execute(select, values).fetchall()

        return rows(age + min(age / 100, slack), 1) and rows(age, MAX_SUBJECTS)

    found = []
    for namespace, days in db.execute("SELECT namespace, days FROM ages WHERE days > 0").fetchall():
        age = timedelta(days=days)
        chains = dict(sorted(older(keys, namespace, age, MAX_OVERDUE)))
        attachments = older(objects, namespace, age, MAX_ATTACHMENT_OVERDUE)
        if chains or attachments:
            found.append(Due(namespace, days, list(chains.items()), attachments))
    return found


def _recorded(record: Record) -> float:
    """A time that no ledger would write counts as never old."""
    try:
        return to_datetime(record.entry.recordedtime).timestamp()
    except UNFOLDABLE:
        return math.inf


def _hold(db: Connection, chain: ChainName, position: int, record: Record) -> None:
    for item in record.notes.attachments.values():
        place = (chain.namespace, item.digest)
        row = (*place, chain.subject, item.inherited, record.entry.seq)
        db.execute("INSERT OR IGNORE INTO holders VALUES (?, ?, ?, ?, ?)", row)
        # A continuation can inherit the digest of what is erased, and that stays erased.
        if not first(db, "SELECT 1 FROM erased WHERE namespace = ? AND digest = ?", *place):
            kept = (*place, chain.subject, _recorded(record), position)
            db.execute("INSERT OR IGNORE INTO kept VALUES (?, ?, ?, ?, ?)", kept)


def _erase_attachments(db: Connection, namespace: str, digests: Sequence[str], erased: Erased) -> None:
    """Of two erasures of one attachment, the first says when and why."""
    places, view = [(namespace, digest) for digest in digests], encode(erased)
    db.executemany("INSERT OR IGNORE INTO erased VALUES (?, ?, ?, 0)", [(*place, view) for place in places])
    db.executemany("DELETE FROM kept WHERE namespace = ? AND digest = ?", places)


class _EveryKind:
    def __contains__(self, _: object) -> bool:
        return True


class AttachmentsProjection(Projection):
    name = "attachments"
    layout = 4
    kinds = _EveryKind()
    keeps_content = False
    schema = """
        CREATE TABLE keys (
            namespace TEXT, subject TEXT, key BLOB,
            last_seq INTEGER NOT NULL, recorded REAL NOT NULL,  -- of its last entry with content
            apart INTEGER NOT NULL, first_apart INTEGER NOT NULL,  -- positions of commits, or 0
            doomed INTEGER NOT NULL,
            PRIMARY KEY (namespace, subject, key)
        ) WITHOUT ROWID;
        CREATE INDEX oldest_keys ON keys (namespace, recorded);
        CREATE INDEX doomed_keys ON keys (key) WHERE doomed;
        CREATE TABLE erasure_positions (
            namespace TEXT, subject TEXT, position INTEGER NOT NULL, PRIMARY KEY (namespace, subject)
        ) WITHOUT ROWID;
        CREATE TABLE holders (
            namespace TEXT, digest TEXT, subject TEXT, inherited INTEGER NOT NULL, seq INTEGER NOT NULL,
            PRIMARY KEY (namespace, digest, subject)
        ) WITHOUT ROWID;
        CREATE INDEX held_by ON holders (namespace, subject);
        CREATE TABLE starters (
            namespace TEXT, subject TEXT, authid TEXT NOT NULL, PRIMARY KEY (namespace, subject)
        ) WITHOUT ROWID;
        CREATE TABLE kept (
            namespace TEXT, digest TEXT, subject TEXT NOT NULL, recorded REAL NOT NULL,
            position INTEGER NOT NULL, PRIMARY KEY (namespace, digest)
        ) WITHOUT ROWID;
        CREATE INDEX oldest ON kept (namespace, recorded);
        CREATE TABLE erased (
            namespace TEXT, digest TEXT, view BLOB NOT NULL, removed INTEGER NOT NULL,
            PRIMARY KEY (namespace, digest)
        ) WITHOUT ROWID;
        CREATE INDEX unfinished ON erased (removed) WHERE NOT removed;
        CREATE TABLE ages (namespace TEXT PRIMARY KEY, days REAL NOT NULL) WITHOUT ROWID;
        CREATE TABLE postponed (
            namespace TEXT, subject TEXT, until REAL NOT NULL, PRIMARY KEY (namespace, subject)
        ) WITHOUT ROWID;
        CREATE TABLE swept (stream TEXT PRIMARY KEY, position INTEGER NOT NULL);
    """
    answerers = {GetRemoval: get_removal, GetHolders: get_holders}

    def witness(self, db: Connection, commits: Sequence[Commit]) -> None:
        rows = []
        for commit in map(ParsedCommit.of, commits):
            chain, trailer = chain_of_log_subject(commit.subject), commit.read_trailer()
            if chain and trailer and (records := [line for line in commit.lines if isinstance(line, Record)]):
                sealing = (it for it in reversed(records) if it.notes.sealed or it.notes.attachments)
                last, apart = next(sealing, records[-1]), commit.position if trailer.apart else 0
                # Whatever an erasure's own entry seals goes with that erasure.
                seq = last.entry.seq - isinstance(last.event, ContentErased)
                rows.append((chain.namespace, chain.subject, trailer.key, seq, _recorded(last), apart))
        db.executemany(
            "INSERT INTO keys VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?6, 0) ON CONFLICT DO UPDATE"
            " SET (last_seq, recorded, apart) = (?4, ?5, max(apart, ?6))",
            rows,
        )

    def apply(self, db: Connection, chain: ChainName, position: int, records: Sequence[Record[Any]]) -> None:
        for record in records:
            if record.notes.attachments:
                _hold(db, chain, position, record)
            match record.event:
                case RunStarted():
                    row = (chain.namespace, chain.subject, record.entry.authid)
                    db.execute("INSERT OR IGNORE INTO starters VALUES (?, ?, ?)", row)
                case ContentErased():
                    place = (chain.namespace, chain.subject, position)
                    db.execute("REPLACE INTO erasure_positions VALUES (?, ?, ?)", place)
                case AttachmentErased(digests, reason, by) if chain.kind == "erasure":
                    erased = Erased(record.entry.recordedtime, reason, chain.subject, by)
                    _erase_attachments(db, chain.namespace, digests, erased)
                    db.execute(
                        "REPLACE INTO erasure_positions"
                        f" SELECT namespace, subject, ? FROM holders WHERE {_ASKED}",
                        (position, chain.namespace, encode(digests).decode()),
                    )
                case NamespaceConfigured(changes) if changes.erase_after_days is not None:
                    db.execute("REPLACE INTO ages VALUES (?, ?)", (chain.namespace, changes.erase_after_days))

    def erase(self, db: Connection, chain: ChainName, erased: Erased) -> None:
        """A key that also seals later entries waits for the erasure of those."""
        covered = (chain.namespace, chain.subject, erased.through)
        db.execute(
            "UPDATE keys SET doomed = 1 WHERE namespace = ? AND subject = ? AND last_seq <= ?", covered
        )
        own = "SELECT digest FROM holders WHERE namespace = ? AND subject = ? AND seq <= ? AND NOT inherited"
        _erase_attachments(db, chain.namespace, [digest for (digest,) in db.execute(own, covered)], erased)
