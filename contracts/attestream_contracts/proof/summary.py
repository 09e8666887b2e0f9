"""What the entries and the content that passed their checks add up to."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from attestream_contracts.claims.rules import Extent
from attestream_contracts.errors import Refused, quoted
from attestream_contracts.log.attachments import SALT_BYTES, digest_of
from attestream_contracts.log.entry import Record
from attestream_contracts.log.erasure import erasure_of
from attestream_contracts.proof.approvals import ApprovalsSeen, ProvenApproval, UnapprovedCall
from attestream_contracts.proof.evidence import Check, Content, NotProven, Place, place_of
from attestream_contracts.runs.events import Outcome, RunStarted, RunStep, RunStopped
from attestream_contracts.spans.fold import RecordedTrace, SpanRun

Fate = Literal["disclosed", "erased", "lost", "withheld"]


class Fates(msgspec.Struct, frozen=True):
    """What became of some sealed contents and attachments."""

    disclosed: int = 0
    erased: int = 0
    """Not in the file, and the chain itself records their erasure."""
    lost: int = 0
    """The ledger no longer had them, by the file's own unsigned word."""
    withheld: int = 0

    def __add__(self, other: "Fates") -> "Fates":
        return Fates(*map(sum, zip(*map(msgspec.structs.astuple, (self, other)), strict=True)))


class ProvenRun(msgspec.Struct, frozen=True):
    """A run whose entries in the file are unedited."""

    id: str
    subject: str
    entries: int
    head: str
    outcome: Outcome | None
    """None if the run had not stopped."""
    flags: tuple[str, ...]
    started: str | None = None
    """By its producer's clock."""
    parent: str | None = None
    approvals: tuple[ProvenApproval, ...] = ()
    unapproved: tuple[UnapprovedCall, ...] = ()
    rerun_of: str | None = None
    """The run from whose record its calls were answered, so that they need not have been made."""


class Named(NamedTuple):
    """Where a digest stands for content."""

    place: Place
    field: str | None
    """That of an attachment. None for the entry's sealed content."""


def digests_in(record: Record[Any]) -> Iterator[tuple[str, Named]]:
    if record.notes.sealed:
        yield record.notes.sealed, Named(place_of(record), None)
    for field, attachment in record.notes.attachments.items():
        yield attachment.digest, Named(place_of(record), field)


def read_trace(subject: str, records: Iterable[Record[Any]]) -> RecordedTrace:
    try:
        return RecordedTrace(records)
    except Refused as fault:
        raise NotProven("entry", f"a span of {quoted(subject)} cannot be read: {fault}") from None


def carries(run: SpanRun, trace: RecordedTrace, labels: Mapping[str, str]) -> bool:
    """Whether a run of a trace that a bundle holds is among those that it is about.

    The trace may have others: runs without the labels, next to one that has them.
    """
    found: dict[str, str] = {}
    at, seen = run, set()
    while at.id not in seen:
        seen.add(at.id)
        found = dict(at.labels) | found
        if at.parent not in trace.runs:
            break
        at = trace.runs[at.parent]
    inherits = at.parent is not None
    return all(found.get(key, value if inherits else None) == value for key, value in labels.items())


class Summary:
    """Of any number of chains. It grows with their spans and their digests."""

    def __init__(self) -> None:
        self.named: dict[str, Named] = {}
        self.has_content: dict[str, bool] = {}
        """The digests that the file lists."""
        self._erased_through: dict[str, int] = {}
        self._starts: dict[str, tuple[str, str | None]] = {}
        self._originals: dict[str, str] = {}
        self._outcomes: dict[str, Outcome | None] = {}
        self._flags: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._spans: defaultdict[str, list[Record[Any]]] = defaultdict(list)
        self._traces: dict[str, RecordedTrace] = {}
        self._approvals = ApprovalsSeen()

    def add(self, record: Record[Any]) -> None:
        subject, event = record.entry.subject, record.event
        for digest, named in digests_in(record):
            self.named.setdefault(digest, named)
        self._flags[subject] |= dict.fromkeys(record.notes.flags)
        self._approvals.add(record)
        if erased := erasure_of(record):
            self._erased_through[subject] = max(self._erased_through.get(subject, 0), erased.through or 0)
        elif subject.startswith("otel/"):
            self._spans[subject].append(record)
        elif isinstance(event, RunStarted):
            self._starts.setdefault(subject, (record.entry.time, event.parent.run if event.parent else None))
            if event.rerun_of and record.entry.format > 1:
                self._originals.setdefault(subject, event.rerun_of)
        elif isinstance(event, RunStopped):
            self._outcomes.setdefault(subject, record.notes.outcome)
        elif isinstance(event, RunStep) and record.notes.outcome:  # an unapproved call after the stop
            self._outcomes[subject] = record.notes.outcome

    def disclose(self, digest: str, content: Content | None, check: Check) -> None:
        if (named := self.named.get(digest)) is None or digest in self.has_content:
            raise NotProven(check, f"no entry names the {check} {quoted(digest)}, or the file has it twice")
        if content is not None:
            # With a salt of any other length, bytes could be moved between it and the content.
            if not re.fullmatch(f"[0-9a-f]{{{2 * SALT_BYTES}}}", content.salt):
                raise NotProven(check, f"a salt is not {SALT_BYTES} bytes in lowercase hex", *named.place)
            if digest_of(bytes.fromhex(content.salt) + content.json.encode(errors="surrogatepass")) != digest:
                what = f"the content of {quoted(named.field)}" if named.field else "its content"
                raise NotProven(check, f"{what} does not match the digest in the entry", *named.place)
            self._approvals.disclose(digest, content.json)
        self.has_content[digest] = content is not None

    def fate(self, digest: str) -> Fate:
        if self.has_content.get(digest):
            return "disclosed"
        subject, seq = self.named[digest].place
        if seq <= self._erased_through.get(subject, 0):
            return "erased"
        return "lost" if digest in self.has_content else "withheld"

    def fates(self, digests: Iterable[str]) -> Fates:
        return Fates(**Counter[str](map(self.fate, digests)))

    def trace(self, subject: str) -> RecordedTrace:
        """Once the chain's last entry has been added."""
        if subject not in self._traces:
            self._traces[subject] = read_trace(subject, self._spans[subject])
        return self._traces[subject]

    def runs(self, subject: str, extent: Extent, labels: Mapping[str, str] = {}) -> Iterator[ProvenRun]:
        """Those that a chain's own entries give, whatever a manifest lists."""
        kind, _, run_id = subject.partition("/")
        held = subject, extent.length, extent.head
        if kind == "run":
            started, parent = self._starts.get(subject, (None, None))
            ending = self._outcomes.get(subject), (*self._flags[subject],)
            asked = (*self._approvals.approvals(subject, self.fate),), self._approvals.unapproved(subject)
            yield ProvenRun(run_id, *held, *ending, started, parent, *asked, self._originals.get(subject))
            return
        trace = self.trace(subject)
        for run in trace.runs.values():
            if extent.shared or carries(run, trace, labels):
                started = run.own.span.start if run.own else None
                yield ProvenRun(run.id, *held, run.outcome, run.flags, started, run.parent)
