"""What a round left behind, read from the broker and from files wherever the product can be left out."""

import asyncio
import json
import re
import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass
from hashlib import sha256

import httpx
import nats

from attestream_services.runtime.startup import PROJECTORS
from tests.faults.cluster import LOG, PATIENCE_S, wait_until

REBUILD_PATIENCE_S = 900
_ALARM = re.compile(r"^.*(?: ERROR | CRITICAL |Traceback|is not the one|refused a).*$", re.MULTILINE)
# These say when, or in which batch, a row last changed.
_NOT_FROM_THE_LOG = {("stretches", "read_at"), ("notices", "position"), ("watches", "turn")}
# Each batch makes its own documents of the search index, so that is compared by what it holds.
_OF_SEARCH = re.compile(r"shards|documents|mentions|words_.*")
_BETWEEN_PASSAGES = "\ue000"
_PASSAGES = (
    "SELECT chain, digest, documents.seq, mentions.seq, span"
    " FROM documents LEFT JOIN mentions ON document = key WHERE digest IS NOT NULL"
)


@dataclass
class Observed:
    journals: dict[str, list[str]]
    """By producer, a line for each event: number, subject, type, digest of its data, and the answer."""
    lines: list[bytes]
    """The log, as a plain NATS client reads it."""
    served_log: str
    """The SHA-256 of `GET /log`."""
    attachments: dict[str, bytes]
    """Salt and content by digest."""
    contents: dict[str, bytes]
    """The same of the entries' own content, by the digest that it has as it is served."""
    replicas: dict[str, tuple]
    checkpoints: list[str]
    """In the order in which they were served."""
    key: str
    projections: dict[str, str]
    """A digest of each table and each trace file."""
    rebuilt: dict[str, str]
    counted_steps: int
    wrong_answers: list[str]
    alarms: list[str]


def observe(system, journals, witness):
    system.cluster.wait_whole()
    _wait_for_projectors(system)
    lines = asyncio.run(_read_log(system.cluster.nodes[0].url))
    served = _get(system, "/log").content
    attachments = {digest: _attachment(system, digest) for digest in _digests(lines)}
    contents = _contents(_get(system, "/log", disclosed=True).content)
    checkpoints = [*witness.checkpoints, _get(system, "/checkpoint", after="latest").text]
    counted_steps = _count_steps(system)
    system.stop_projectors()
    projections = _projections(system)
    system.rebuild_projectors()
    _wait_for_projectors(system)
    checkpoints.append(_get(system, "/checkpoint", after="latest").text)
    key = _get(system, "/keys").text.strip()
    system.stop_projectors()
    return Observed(
        journals={name: path.read_text().splitlines() for name, path in journals.items()},
        lines=lines,
        served_log=sha256(served).hexdigest(),
        attachments=attachments,
        contents=contents,
        replicas=_replicas(system.cluster),
        checkpoints=checkpoints,
        key=key,
        projections=projections,
        rebuilt=_projections(system),
        counted_steps=counted_steps,
        wrong_answers=witness.wrong_answers,
        alarms=[
            f"{name}: {line}"
            for name, member in system.members.items()
            for line in _ALARM.findall(member.log.read_text())
        ],
    )


def _get(system, path, **params):
    def answered():
        with suppress(httpx.TransportError):
            response = system.http.get(f"/api/v1/default{path}", params=params)
            return response.status_code != 503 and response

    return system.wait_until(answered)


def _wait_for_projectors(system):
    end = max(node.log_end() for node in system.cluster.nodes)

    def all_at_the_end():
        with suppress(httpx.TransportError):
            statuses = system.http.get("/readyz").json()["services"]
            statuses = [statuses[name] for name in PROJECTORS]
            return all(each.get("needs_operator") or (each.get("reached") or 0) >= end for each in statuses)

    system.wait_until(all_at_the_end, REBUILD_PATIENCE_S)


async def _read_log(url):
    """Message by message, from the leader: the product reads through consumers."""
    async with await nats.connect(url) as connection:
        stream, lines = connection.jetstream(timeout=PATIENCE_S), []
        end = (await stream.stream_info(LOG)).state.last_seq
        for first in range(1, end + 1, 50):
            reads = (stream.get_msg(LOG, each) for each in range(first, min(first + 50, end + 1)))
            for message in await asyncio.gather(*reads):
                lines += message.data.partition(b"\0sealed\0")[0].splitlines()
        return lines


def _contents(disclosed):
    salted = (line.partition(b"\t")[2] for line in disclosed.splitlines())
    stored = (bytes.fromhex(each[:64].decode()) + each[64:] for each in salted if each)
    return {sha256(each).hexdigest(): each for each in stored}


def _digests(lines):
    notes = (json.loads(line)["data"].get("$ledger", {}) for line in lines if b'"attachments"' in line)
    return {each["digest"] for note in notes for each in note.get("attachments", {}).values()}


def _attachment(system, digest):
    response = _get(system, f"/attachments/{digest}")
    return bytes.fromhex(response.headers.get("Attestream-Salt", "")) + response.content


def _count_steps(system):
    steps, cursor = 0, ""
    while cursor is not None:
        page = _get(system, "/runs", limit=1000, cursor=cursor).json()
        steps, cursor = steps + sum(run["step_count"] for run in page["runs"]), page.get("next")
    return steps


def _replicas(cluster):
    def states():
        found = {node.name: node.streams()[LOG]["state"] for node in cluster.nodes}
        return {name: (each["last_seq"], each["messages"], each["bytes"]) for name, each in found.items()}

    with suppress(AssertionError):  # the checker says so
        wait_until(lambda: len(set(states().values())) == 1, 30)
    return states()


def _projections(system):
    digests = {}
    for member in system.projectors:
        for name in PROJECTORS:
            if (path := member.home / "projections" / f"{name}.sqlite3").exists():
                digests |= _tables(path)
        for path in (member.home / "traces").rglob("*.md"):
            digests[str(path.relative_to(member.home))] = sha256(path.read_bytes()).hexdigest()
    return digests


def _tables(path):
    with closing(sqlite3.connect(path)) as db:
        tables = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        found = {table: _digest(_rows(db, table)) for table in tables if not _OF_SEARCH.fullmatch(table)}
        if "shards" in tables:
            found |= {"words": _digest(set(_words(db))), "passages": _digest(db.execute(_PASSAGES))}
        return {f"{path.stem}.{name}": digest for name, digest in found.items()}


def _rows(db, table):
    columns = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
    chosen = ", ".join(f'"{name}"' for name in columns if (table, name) not in _NOT_FROM_THE_LOG)
    return db.execute(f"SELECT {chosen} FROM {table}")


def _words(db):
    """Each word by which a chain is found."""
    for (shard,) in db.execute("SELECT key FROM shards").fetchall():
        db.execute(f"CREATE VIRTUAL TABLE temp.terms_{shard} USING fts5vocab(main, words_{shard}, instance)")
        select = f"SELECT DISTINCT chain, term FROM terms_{shard} JOIN documents ON key = doc WHERE term != ?"
        yield from db.execute(select, [_BETWEEN_PASSAGES])


def _digest(rows):
    """The order of the rows does not change it."""
    return f"{sum(int.from_bytes(sha256(repr(row).encode()).digest()) for row in rows):x}"
