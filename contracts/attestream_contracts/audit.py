"""Checking stored lines, one at a time, as anyone outside the ledger can."""

from typing import NamedTuple

from attestream_contracts.entry import Damage, Head, check_link, entry_hash, read_entry
from attestream_contracts.subjects import ChainName


class Break(NamedTuple):
    line: int
    """Counted from 1 over all the lines checked."""
    subject: str | None
    seq: int | None
    cause: str


class ChainAudit:
    """Follows every chain of a namespace through its interleaved lines. Holds one head per chain."""

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.lines = 0
        self.heads: dict[str, Head] = {}
        self._broken: set[str] = set()

    def check(self, line: bytes) -> Break | None:
        """Take the next line. A chain's first break is reported, and not the ones that follow from it."""
        self.lines += 1
        try:
            entry = read_entry(line)
        except Damage as damage:
            return Break(self.lines, None, None, str(damage))
        kind, _, chain_id = entry.subject.partition("/")
        head = self.heads.get(entry.subject, Head())
        self.heads[entry.subject] = Head(entry.seq, entry_hash(line))
        try:
            check_link(ChainName(self.namespace, kind, chain_id), head, entry)
        except Damage as damage:
            if entry.subject not in self._broken:
                self._broken.add(entry.subject)
                return Break(self.lines, entry.subject, entry.seq, str(damage))
        return None
