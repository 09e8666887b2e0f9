"""What every line of a log must satisfy. The monitor and whoever checks its proof run this same code."""

import json
from collections.abc import Sequence
from sqlite3 import Connection

import msgspec

from attestream_contracts.chains.records import skim
from attestream_contracts.claims.checking import fault_of_claim, read_claim
from attestream_contracts.errors import quoted
from attestream_contracts.jsontext import decode_fields, encode
from attestream_contracts.log.data import Pin
from attestream_contracts.log.entry import (
    GENESIS,
    Commit,
    Damage,
    Linked,
    NewerFormat,
    check_link,
    entry_hash,
)
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.proof.checkpoint import read_origin
from attestream_contracts.proof.evidence import pins_of
from attestream_projections.notary import NotaryProjection, Tree

SCHEMA = f"""{NotaryProjection.schema};
CREATE TABLE heads (subject TEXT PRIMARY KEY, seq INTEGER NOT NULL, hash TEXT NOT NULL) WITHOUT ROWID
"""


class Fault(Exception):
    """The log breaks a rule."""


class CannotCheck(Exception):
    """The log may be sound, and this version cannot tell."""


class LogChecker:
    """Indexes a namespace as the notary does, in a database that has `SCHEMA`."""

    def __init__(self, db: Connection, origin: str) -> None:
        self._db, self._origin, self._namespace = db, origin, read_origin(origin)[1]
        self.tree = Tree(db, self._namespace)
        self._lines, self._claims = list[tuple[int, bytes]](), list[tuple[int, bytes]]()

    def add(self, lines: Sequence[bytes]) -> None:
        self._lines += enumerate(lines, self.tree.size)
        self._claims += self.tree.grow([Commit(0, "", b"\n".join(lines) + b"\n")])

    def check(self) -> int:
        """The lines that were added since the last check. Gives how many claims they hold."""
        lines, claims, self._lines, self._claims = self._lines, self._claims, [], []
        heads: dict[str, tuple[int, str]] = {}
        for number, line in lines:
            try:
                self._check_line(number, line, heads)
            except NewerFormat as newer:
                raise CannotCheck(f"line {number + 1:,}: {newer}") from None
            except Damage as damage:
                raise Fault(f"line {number + 1:,} breaks the log: {damage}") from None
        self._db.executemany("REPLACE INTO heads VALUES (?, ?, ?)", ((key, *at) for key, at in heads.items()))
        for number, line in claims:
            self._check_claim(number, line)
        return len(claims)

    def _check_line(self, number: int, line: bytes, heads: dict[str, tuple[int, str]]) -> None:
        entry, notes, unreadable = skim(line)
        _refuse_repeated_keys(_refuse_repeated_keys(line)["data"])
        subject = entry.subject
        kind, _, chain_id = subject.partition("/")
        try:
            check_link(
                ChainName(self._namespace, kind, chain_id), heads.get(subject) or self._head(subject), entry
            )
            if unreadable:
                raise Damage(unreadable)
            for pin in pins_of(notes):
                self._check_pin(entry, pin, number)
        except Damage as damage:
            raise Damage(f"on {quoted(subject)}, {damage}") from None
        heads[subject] = entry.seq, entry_hash(line)

    def _head(self, subject: str) -> tuple[int, str]:
        found = self._db.execute("SELECT seq, hash FROM heads WHERE subject = ?", (subject,)).fetchone()
        return found or (0, GENESIS)

    def _check_pin(self, entry: Linked, pin: Pin, number: int) -> None:
        found = self.tree.page(pin.subject, number, (0, 0), 1, pin.seq) if pin.seq <= number else []
        if [leaf.hash.hex() for leaf in found] != [pin.hash]:
            fate = "has been changed" if found else "is missing"
            raise Damage(f"entry {entry.seq} pins entry {pin.seq} of {quoted(pin.subject)}, which {fate}")

    def _check_claim(self, number: int, line: bytes) -> None:
        try:
            read_claim(line)
        except Damage as damage:
            raise CannotCheck(f"line {number + 1:,}: {damage}") from None
        try:
            json.loads(line, object_pairs_hook=_without_repeats, parse_int=str)
        except Damage as damage:
            raise Fault(f"line {number + 1:,} breaks the log: {damage}") from None
        if fault := fault_of_claim(line, number, self._origin, self.tree):
            raise Fault(f"in line {number + 1:,}, {fault}")


def _refuse_repeated_keys(text: bytes | msgspec.Raw) -> dict[str, msgspec.Raw]:
    """Of an object that the ledger writes. Below those, a producer's JSON is stored as it was sent."""
    try:
        fields = decode_fields(text)
    except msgspec.DecodeError:
        raise Damage("its data is not an object") from None
    if encode(fields) != bytes(text):  # the ledger's own spelling needs no second parse
        _without_repeats(json.loads(bytes(text), object_pairs_hook=list, parse_int=str))
    return fields


def _without_repeats(members: list[tuple[str, object]]) -> None:
    seen = set()
    for name, _ in members:
        if name in seen:
            raise Damage(f"it has the key {quoted(name)} twice, so two programs may read it differently")
        seen.add(name)
