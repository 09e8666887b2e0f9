"""Checking stored lines, one at a time, as anyone outside the ledger can."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from attestream_contracts.checkpoint import Checkpoint, shortfall
from attestream_contracts.entry import Damage, Entry, Head, check_link, entry_hash, read_entry, read_record
from attestream_contracts.errors import quoted
from attestream_contracts.evidence import pins_of
from attestream_contracts.merkle import EMPTY_ROOT, Frontier
from attestream_contracts.notes import NO_NOTES, Notes
from attestream_contracts.subjects import ChainName


class Break(NamedTuple):
    line: int | None
    """Counted from 1 over all the lines checked. None for what concerns the log as a whole."""
    subject: str | None
    seq: int | None
    cause: str


class Memory(Protocol):
    """A dict, or something like it that need not fit in memory."""

    def get(self, key: str, /) -> str | None: ...

    def __setitem__(self, key: str, value: str, /) -> None: ...


class ChainAudit:
    """Follows every chain and pin of a namespace through its interleaved lines."""

    def __init__(self, namespace: str, memory: Memory | None = None, *, pins: bool = True) -> None:
        self.namespace = namespace
        self.lines = self.chains = self.pins = 0
        self.last: tuple[Entry, Notes] | None = None
        """What the last line held, if it could be read."""
        self._memory: Memory = {} if memory is None else memory
        self._follows_pins = pins

    def check(self, line: bytes) -> Break | None:
        """Take the next line. A chain's first break is reported, and not the ones that follow from it."""
        self.lines += 1
        self.last = None
        try:
            entry, notes, fault = _read(line)
        except Damage as damage:
            return Break(self.lines, None, None, str(damage))
        self.last = entry, notes
        kind, _, chain_id = entry.subject.partition("/")
        head = self._move_head(entry, entry_hash(line))
        try:
            check_link(ChainName(self.namespace, kind, chain_id), head, entry)
        except Damage as damage:
            fault = str(damage)
        fault = fault or self._check_pins(entry, notes)
        if fault is None or self._memory.get(f"broken {entry.subject}"):
            return None
        self._memory[f"broken {entry.subject}"] = "yes"
        return Break(self.lines, entry.subject, entry.seq, fault)

    def _move_head(self, entry: Entry, new_hash: str) -> Head:
        seq = self._memory.get(f"head {entry.subject}")
        head = Head(int(seq), self._memory.get(f"{seq} {entry.subject}") or "") if seq else Head()
        self.chains += seq is None
        self._memory[f"head {entry.subject}"] = str(entry.seq)
        self._memory[f"{entry.seq} {entry.subject}"] = new_hash
        return head

    def _check_pins(self, entry: Entry, notes: Notes) -> str | None:
        # The ledger pins only what is already stored, so a pinned entry comes earlier in the log.
        for pin in pins_of(notes) if self._follows_pins else ():
            self.pins += 1
            if (found := self._memory.get(f"{pin.seq} {pin.subject}")) != pin.hash:
                fate = "has been changed" if found else "is missing"
                return f"entry {entry.seq} pins entry {pin.seq} of {quoted(pin.subject)}, which {fate}"
        return None


def _read(line: bytes) -> tuple[Entry, Notes, str | None]:
    """An entry whose data cannot be read still has its place in a chain."""
    try:
        record = read_record(line)
    except Damage as damage:
        return read_entry(line), NO_NOTES, str(damage)
    return record.entry, record.notes, None


class RootAudit:
    """Recomputes a namespace's root at the size of each checkpoint."""

    def __init__(self, checkpoints: Iterable[Checkpoint]) -> None:
        self._frontier = Frontier()
        self._sizes = {checkpoint.size for checkpoint in checkpoints}
        self._roots = {0: EMPTY_ROOT}

    def add(self, line: bytes) -> None:
        self._frontier.append(bytes.fromhex(entry_hash(line)))
        if self._frontier.size in self._sizes:
            self._roots[self._frontier.size] = self._frontier.root()

    def fault(self, checkpoint: Checkpoint) -> str | None:
        """After the last line: why the log does not extend the checkpoint."""
        extends = self._roots.get(checkpoint.size) == checkpoint.root
        return None if extends else shortfall(checkpoint, self._frontier.size)
