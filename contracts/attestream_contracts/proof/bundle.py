"""Checking a bundle, a line at a time. Memory holds what one chain needs, however many there are."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from typing import Any, cast

from msgspec.structs import asdict

from attestream_contracts.claims.events import LabelQuery
from attestream_contracts.claims.rules import RULE, node_of, record_of
from attestream_contracts.errors import Refused, quoted
from attestream_contracts.log.entry import Record
from attestream_contracts.log.subjects import is_name
from attestream_contracts.proof.checkpoint import Invalid, open_note
from attestream_contracts.proof.completeness import Standing, Trust, Vouched, as_of, shown
from attestream_contracts.proof.evidence import (
    BundleHead,
    BundleLine,
    ChainLine,
    ContentLine,
    EntryLine,
    NotProven,
    checking,
    place_of,
    read_bundle_manifest,
    read_json,
)
from attestream_contracts.proof.summary import Fates, ProvenRun, Summary
from attestream_contracts.proof.verification import ChainChecks
from attestream_contracts.times import parse_time

OPEN = "open"
"""Stands for the outcome of a run that had not stopped."""

_BUNDLE = re.compile(r'"format"\s*:\s*"attestream-bundle/')


class BundledRun(ProvenRun, frozen=True):
    content: Fates = Fates()
    """Of its chain, which for a run made from spans is the trace."""
    late: bool = False
    """Its own time is in the period, and it entered the log only after the period was witnessed."""
    outside: bool = False
    """Its own time is not in the period. It is below a run of the period, or no witness rules it out."""
    shared: bool = False
    """Its trace has spans of others too, which the file lacks."""


class ProvenBundle(Vouched, frozen=True, kw_only=True):
    """What a bundle proves, as of the checkpoint with this `origin`, `size` and `root`."""

    labels: dict[str, str]
    since: str | None
    until: str | None
    opened_at: str | None
    closed_at: str | None
    """When the checkpoints before and after the period were witnessed."""
    run_count: int
    entries: int
    outcomes: dict[str, int]
    flags: dict[str, int]
    late: int
    outside: int
    shared: int
    """These five count runs."""
    content: Fates
    """Of sealed contents and attachments alike."""
    unsealed: int
    """Entries of format 1, which hold their content themselves."""


def is_bundle(first_line: str) -> bool:
    return _BUNDLE.search(first_line) is not None


def read_bundle(lines: Iterable[str]) -> tuple[BundleHead, Iterator[BundleLine]]:
    """Nothing is verified. Both this and the iterator raise `NotProven` for a line of another shape."""

    def read(number: int, line: str, shape: Any) -> Any:
        with checking("file", about=f"of line {number:,}: "):
            return read_json(line, shape, "a line of a bundle that this version reads")

    numbered = enumerate(lines, 1)
    head = read(*next(numbered, (1, "")), BundleHead)
    return head, (read(number, line, BundleLine) for number, line in numbered if line.strip())


class BundleChecks:
    """The checks of a bundle's lines. Each raises `NotProven`, as does the constructor.

    A run goes to `on_run` once its chain has passed, and is proven only when `end` has returned.
    """

    def __init__(self, head: BundleHead, trust: Trust, on_run: Callable[[BundledRun], object]) -> None:
        self._standing = standing = Standing(head.checkpoint, trust)
        with checking("manifest"):
            claim = read_bundle_manifest(open_note(head.manifest, [standing.key])[0])
            if claim.as_of != as_of(standing.checkpoint):
                raise Invalid("it was made for another checkpoint")
            if claim.rule != RULE or not isinstance(claim.query, LabelQuery):
                raise Invalid("it answers a query that this version does not know; upgrade attestream")
            standing.check_claim(claim, head.claim)
        self._query, self._answer, self._on_run = claim.query, claim.answer, on_run
        self._digest, self._subject = sha256(), ""
        self._chain, self.summary, self._late = ChainChecks(standing.checkpoint, {}), Summary(), False
        self._outcomes, self._flags, self._counts = Counter[str](), Counter[str](), Counter[str]()
        self._content = Fates()

    def line(self, line: BundleLine) -> None:
        match line:
            case ChainLine():
                self.chain(line)
            case EntryLine():
                self.entry(line)
            case ContentLine(digest, content):
                self.summary.disclose(digest, content, "content")

    def chain(self, line: ChainLine) -> None:
        self._end_chain()
        kind, _, chain_id = (subject := line.subject).partition("/")
        if not (is_name(chain_id) and (kind == "otel" or (kind == "run" and not line.extent.shared))):
            raise NotProven("manifest", f"{quoted(subject)} is neither the chain of a run nor a trace")
        if subject <= self._subject:
            raise NotProven("file", f"the chain {quoted(subject)} is there twice, or out of order")
        self._subject, self.summary, self._late = subject, Summary(), False
        self._chain = ChainChecks(self._standing.checkpoint, {subject: line.extent})

    def entry(self, line: EntryLine) -> Record:
        record, query = self._chain.entry(line.entry, line), self._query
        self._standing.check_not_backdated(record, line.index)
        if node := node_of(record.entry, line.index):
            for key, value in query.labels.items():
                if node.labels.get(key, value) != value:
                    raise NotProven("manifest", f"its label {quoted(key)} is another's", *place_of(record))
            self._late |= self._standing.is_after_period(line.index) and node.time < cast(str, query.until)
        self.summary.add(record)
        self._counts.update(entries=1, unsealed=record.entry.format == 1)
        return record

    def _end_chain(self) -> None:
        self._chain.whole()
        content = self.summary.fates(self.summary.named)
        self._content += content
        for subject, extent in self._chain.chains.items():
            self._digest.update(record_of(subject, extent))
            for run in self.summary.runs(subject, extent, self._query.labels):
                self._outcomes[run.outcome.stop_reason if run.outcome else OPEN] += 1
                self._flags.update(run.flags)
                late, outside, shared = self._late, _is_outside(run, self._query), extent.shared
                self._counts.update(late=late, outside=outside, shared=shared)
                self._on_run(
                    BundledRun(**asdict(run), content=content, late=late, outside=outside, shared=shared)
                )

    def end(self) -> ProvenBundle:
        self._end_chain()
        if self._digest.hexdigest() != self._answer:
            cause = "its chains are not those that the notary signed: one is missing, added or cut short"
            raise NotProven("whole", cause)
        standing = self._standing
        return ProvenBundle(
            **asdict(standing.vouched),
            labels=self._query.labels,
            since=self._query.since,
            until=self._query.until,
            opened_at=shown(standing.opened_at) if standing.opened_at else None,
            closed_at=shown(standing.closed_at) if standing.closed_at else None,
            run_count=self._outcomes.total(),
            entries=self._counts["entries"],
            outcomes=dict(self._outcomes.most_common()),
            flags=dict(self._flags.most_common()),
            late=self._counts["late"],
            outside=self._counts["outside"],
            shared=self._counts["shared"],
            content=self._content,
            unsealed=self._counts["unsealed"],
        )


def _is_outside(run: ProvenRun, period: LabelQuery) -> bool:
    try:
        began = parse_time(run.started or "").key
    except Refused:
        return False
    return began < (period.since or "") or (period.until is not None and began >= period.until)


def verify_lines(lines: Iterable[str], trust: Trust, on_run: Callable[[BundledRun], object]) -> ProvenBundle:
    """Raises `NotProven` for the first check that fails."""
    head, rest = read_bundle(lines)
    checks = BundleChecks(head, trust, on_run)
    for line in rest:
        checks.line(line)
    return checks.end()
