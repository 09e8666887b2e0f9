"""Checking stored lines, one at a time, as anyone outside the ledger can."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from attestream_contracts.chains.records import skim
from attestream_contracts.claims.checking import describe
from attestream_contracts.claims.events import Query
from attestream_contracts.claims.rules import Extent, Index, answer, chain_of_run
from attestream_contracts.errors import quoted
from attestream_contracts.log.data import Notes, Pin
from attestream_contracts.log.entry import GENESIS, Damage, Linked, check_link, entry_hash
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.proof.checkpoint import Checkpoint, shortfall, split_note, stated_in
from attestream_contracts.proof.evidence import (
    BundleHead,
    BundleLine,
    ChainLine,
    EvidenceFile,
    parse_manifest,
    pins_of,
    read_bundle_manifest,
)
from attestream_contracts.proof.merkle import EMPTY_ROOT, Frontier
from attestream_contracts.text import count

ValueT = TypeVar("ValueT")
_PAGE_ENTRIES = 32


class Break(NamedTuple):
    line: int | None
    """Counted from 1 over all the lines checked. None for what concerns the log as a whole."""
    subject: str | None
    seq: int | None
    cause: str


class LoosePin(Break):
    """A pin of a chain that no line so far is of. That breaks a whole log, and not an export."""


class Shelves(Protocol):
    """Makes a `defaultdict`, or something like it that need not fit in memory."""

    def __call__(self, kind: type[ValueT], /) -> Mapping[str, ValueT]: ...


class _End(msgspec.Struct, array_like=True, gc=False):
    """Where the audit stands in one chain."""

    seq: int = 0
    hash: str = GENESIS
    broken: bool = False
    loose: bool = False


class ChainAudit:
    """Follows every chain and pin of a namespace through its interleaved lines."""

    def __init__(self, namespace: str, shelves: Shelves = defaultdict, *, pins: bool = True) -> None:
        self.namespace = namespace
        self.lines = self.chains = self.pins = self.loose_pins = 0
        self.last: tuple[Linked, Notes] | None = None
        """What the last line held, if it could be read."""
        self._ends = shelves(_End)
        self._hashes = shelves(dict[int, str])
        """By `seq`, a page of a chain at a time."""
        self._follows_pins = pins

    def check(self, line: bytes, line_hash: str | None = None) -> Break | None:
        """Take the next line. A chain's first break is reported, and not the ones that follow from it."""
        self.lines += 1
        try:
            entry, notes, fault = skim(line)
        except Damage as damage:
            self.last = None
            return Break(self.lines, None, None, str(damage))
        self.last = entry, notes
        subject, seq = entry.subject, entry.seq
        end = self._ends[subject]
        try:
            check_link(_name(self.namespace, subject), (end.seq, end.hash), entry)
        except Damage as damage:
            fault = str(damage)
        self.chains += not end.seq
        end.seq, end.hash = seq, line_hash or entry_hash(line)
        self._page(subject, seq)[seq] = end.hash
        found = Break(self.lines, subject, seq, fault) if fault else None
        if not found and self._follows_pins and (pins := pins_of(notes)):
            found = self._check_pins(entry, pins)
        if found is None or end.broken or (isinstance(found, LoosePin) and end.loose):
            return None
        end.loose, end.broken = True, not isinstance(found, LoosePin)
        return found

    def _page(self, subject: str, seq: int) -> dict[int, str]:
        return self._hashes[f"{seq // _PAGE_ENTRIES} {subject}"]

    def _check_pins(self, entry: Linked, pins: Iterable[Pin]) -> Break | None:
        # The ledger pins only what is already stored, so a pinned entry comes earlier in the log.
        loose = None
        for pin in pins:
            self.pins += 1
            if (found := self._page(pin.subject, pin.seq).get(pin.seq)) != pin.hash:
                fate = "has been changed" if found else "is missing"
                cause = f"entry {entry.seq} pins entry {pin.seq} of {quoted(pin.subject)}, which {fate}"
                if found or self._page(pin.subject, 1):
                    return Break(self.lines, entry.subject, entry.seq, cause)
                self.loose_pins += 1
                loose = loose or LoosePin(self.lines, entry.subject, entry.seq, cause)
        return loose


@lru_cache(maxsize=4096)
def _name(namespace: str, subject: str) -> ChainName:
    kind, _, chain_id = subject.partition("/")
    return ChainName(namespace, kind, chain_id)


class RootAudit:
    """Recomputes a namespace's root at the size of each checkpoint."""

    def __init__(self, checkpoints: Iterable[Checkpoint]) -> None:
        self._frontier = Frontier()
        self._sizes = sorted({checkpoint.size for checkpoint in checkpoints})
        self._roots = {0: EMPTY_ROOT}

    def add(self, hashes: Iterable[str]) -> None:
        """Take the hashes of the next lines."""
        leaves, frontier = list(map(bytes.fromhex, hashes)), self._frontier
        while self._sizes and (missing := self._sizes[0] - frontier.size) <= len(leaves):
            frontier.extend(leaves[:missing])
            self._roots[self._sizes.pop(0)], leaves = frontier.root(), leaves[missing:]
        frontier.extend(leaves)

    def fault(self, checkpoint: Checkpoint) -> str | None:
        """After the last line: why the log does not extend the checkpoint."""
        extends = self._roots.get(checkpoint.size) == checkpoint.root
        return None if extends else shortfall(checkpoint, self._frontier.size)


class Statement(NamedTuple):
    """What an evidence file or a bundle says is the whole answer to a query."""

    checkpoint: Checkpoint
    query: Query
    chains: Mapping[str, Extent]
    runs: Mapping[str, str]
    """The subject that a manifest gives for each run."""


def read_statement(head: EvidenceFile | BundleHead, rest: Iterable[BundleLine]) -> Statement:
    """No signature is checked: only the log can say whether it is true. Raises `Invalid`."""
    checkpoint, text = stated_in(head.checkpoint), split_note(head.manifest)[0]
    if isinstance(head, EvidenceFile):
        manifest = parse_manifest(text)
        return Statement(checkpoint, manifest.query, manifest.chains, manifest.runs)
    chains = {line.subject: line.extent for line in rest if isinstance(line, ChainLine)}
    return Statement(checkpoint, read_bundle_manifest(text).query, chains, {})


def omissions(stated: Statement, index: Index) -> Iterator[tuple[str, int | None, str]]:
    """Each chain that the statement is wrong about, the first entry that it lacks, and how."""
    for run, subject in stated.runs.items():
        if subject != chain_of_run(run):
            yield subject, None, f"gives this chain as that of the run {quoted(run, 300)}"
    true = answer(stated.query, stated.checkpoint.size, index).chains
    for subject in sorted(true.keys() | stated.chains.keys()):
        given, held = stated.chains.get(subject), true.get(subject)
        if held is None:
            yield subject, None, f"has this chain, which is not part of {describe(stated.query)}"
        elif given is None:
            yield subject, 1, f"leaves out this chain, of {count(held.length, 'entry', 'entries')}"
        elif given.length < held.length and not (given.shared or held.shared):
            first, last = given.length + 1, held.length
            yield subject, first, f"leaves out {f'entries {first} to' if first < last else 'entry'} {last}"
        elif given != held:
            yield subject, None, f"has other entries than the {held.length:,} that belong in it"
