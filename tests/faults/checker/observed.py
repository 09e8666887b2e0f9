"""What the checker is given. The log and the journals stay in their files; an entry costs about 300 bytes."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from sys import intern
from typing import NamedTuple

SALT_BYTES = 32


@dataclass
class Lines:
    """A file's lines without their ends, as often as they are asked for."""

    path: Path

    def __iter__(self):
        with self.path.open("rb") as file:
            yield from (line.removesuffix(b"\n") for line in file)


class Served(NamedTuple):
    """A checkpoint, with what was known before it was asked for."""

    note: str
    key: str
    """The notary's newest."""
    covers: str | None
    """A chain that had its first entry. None stands for the whole log."""


class Replica(NamedTuple):
    """What one node's own files hold."""

    streams: dict[str, str]
    """A digest of each stream's messages, with their sequences, times and subjects."""
    lines: str
    """The SHA-256 of the log's lines."""
    key_pages: list[tuple[bytes, bytes]]
    """Each subject and message of the keys' stream, even one that the node takes for deleted."""


@dataclass
class Observed:
    journals: dict[str, Iterable[bytes]]
    """By producer, a line for each event: number, subject, type, digest of its data, and the answer."""
    authids: dict[str, str]
    """The token's id or the tenant of each producer."""
    lines: Iterable[bytes]
    """`GET /log?disclosed=true`: each stored line, and after a tab its salt and content."""
    served_log: str
    """The SHA-256 of `GET /log`."""
    attachments: dict[str, bytes]
    """Salt and content by digest, of those that are served."""
    replicas: dict[str, Replica]
    erased: dict[str, set[bytes]]
    """The ids of the keys that sealed each chain whose erasure was confirmed."""
    master_key: bytes
    files_with_erased_text: list[str]
    checkpoints: list[Served]
    """In the order in which they were served."""
    cosigned: list[Served]
    keys: list[str]
    """The notary's, newest first."""
    cosigners: list[str]
    projections: dict[str, str]
    """A digest of each table and each trace file."""
    rebuilt: dict[str, str]
    counted_steps: int
    wrong_answers: list[str]
    alarms: list[str]


class Entry(NamedTuple):
    source: str
    authid: str
    number: int
    """Its place among all that its producer sent."""
    subject: str
    type: str
    digest: int
    """Of its data, with all the content that could be read."""
    has_content: bool
    decision: str | None
    seq: int
    prev: bytes
    hash: bytes


def digest_of(data):
    return int.from_bytes(sha256(json.dumps(data, sort_keys=True).encode()).digest()[:6])


def read_entries(seen):
    return [_read(line, seen.attachments) for line in seen.lines]


def _opened(stored, digest):
    return json.loads(stored[SALT_BYTES:]) if sha256(stored).hexdigest() == digest else None


def _read(disclosed, attachments):
    line, _, salted = disclosed.partition(b"\t")
    entry = json.loads(line)
    data = entry["data"]
    notes = data.pop("$ledger", {})
    salt, text = bytes.fromhex(salted[: 2 * SALT_BYTES].decode()), salted[2 * SALT_BYTES :]
    content = _opened(salt + text, notes.get("sealed")) or {}
    for field, each in notes.get("attachments", {}).items():
        if (value := _opened(attachments.get(each["digest"], b""), each["digest"])) is not None:
            content[field] = value
    data |= content
    data.pop("$ledger", None)
    return Entry(
        source=intern(entry["source"]),
        authid=intern(entry["authid"]),
        number=data.get("number", int(entry["id"]) if entry["id"].isdigit() else -1),
        subject=intern(entry["subject"]),
        type=intern(entry["type"]),
        digest=digest_of(data),
        has_content=bool(content),
        decision=data.get("decision"),
        seq=entry["seq"],
        prev=bytes.fromhex(entry["prev"]),
        hash=sha256(b"\0" + line).digest(),
    )
