"""Checking an evidence file against keys that the caller trusts. Nothing else is consulted."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import msgspec

from attestream_contracts.chains.records import read_record
from attestream_contracts.errors import Refused, quoted
from attestream_contracts.log.attachments import SALT_BYTES, attachment_of
from attestream_contracts.log.data import Pin
from attestream_contracts.log.entry import Damage, Head, Record, check_link
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.proof.checkpoint import (
    Invalid,
    VerifierKey,
    from_base64,
    open_checkpoint,
    open_note,
    to_base64,
)
from attestream_contracts.proof.evidence import (
    Content,
    EvidenceFile,
    Included,
    Manifest,
    Proof,
    pins_of,
    read_evidence,
    read_manifest,
)
from attestream_contracts.proof.merkle import proves_inclusion
from attestream_contracts.runs.events import Outcome, RunStopped
from attestream_contracts.spans.events import OtelSpan
from attestream_contracts.spans.fold import Earlier, SpanRun, Trace
from attestream_contracts.spans.outline import Outline, outline_of

Check = Literal["file", "checkpoint", "manifest", "entry", "link", "inclusion", "whole", "pin", "attachment"]
Place = tuple[str, int]
"""The subject and the `seq` of an entry."""


class NotProven(Exception):
    """The evidence failed `check`. `subject` and `seq` name the first entry that failed, if one did."""

    def __init__(self, check: Check, cause: str, subject: str | None = None, seq: int | None = None) -> None:
        super().__init__(check, cause, subject, seq)
        self.check, self.cause, self.subject, self.seq = check, cause, subject, seq

    def __str__(self) -> str:
        where = f" at entry {self.seq} of {quoted(self.subject, 300)}" if self.subject else ""
        return f"the {self.check} check failed{where}: {self.cause}"


class ProvenRun(msgspec.Struct, frozen=True):
    """A run whose chain is whole and unedited."""

    id: str
    subject: str
    entries: int
    head: str
    outcome: Outcome | None
    """None if the run had not stopped."""
    flags: tuple[str, ...]


class Proven(msgspec.Struct, frozen=True, kw_only=True):
    """What an evidence file proves, as of the checkpoint with this `origin`, `size` and `root`."""

    run: str
    tree: bool
    runs: list[ProvenRun]
    namespace: str
    origin: str
    epoch: int
    size: int
    root: str
    key: str
    pinned: list[Pin]
    attachments: list[str]
    """The digests of the attachments whose content is in the file, and proven."""
    attachments_left_out: list[str]
    attachments_erased: list[str]
    """Those that the ledger no longer had, by the file's own unsigned word."""


class Checks:
    """The checks of a file's parts, in their order. They keep no entry, so a file may be of any size.

    Each raises `NotProven`, and so does the constructor, which checks the two signed notes.
    """

    def __init__(self, checkpoint: str, manifest: str, trusted: Collection[VerifierKey]) -> None:
        with _checking("checkpoint"):
            self.checkpoint, self.key = open_checkpoint(checkpoint, trusted)
        with _checking("manifest"):
            self.manifest = read_manifest(open_note(manifest, [self.key])[0])
            if self.manifest.checkpoint != self.checkpoint.text:
                raise Invalid("it was made for another checkpoint")
        self.entries = self._pinned = 0
        self._ends = dict.fromkeys(self.manifest.chains, (Head(), -1))
        """Of each chain so far: its head, and the index of that in the log."""

    def entry(self, line: str, proof: Proof | None) -> Record:
        record = _read(line, f"entries[{self.entries}]")
        subject, seq = place_of(record)
        if subject not in self._ends:
            cause = "it belongs to another chain than those that the notary listed"
            raise NotProven("manifest", cause, subject, seq)
        head, index = self._ends[subject]
        with _checking("link", record):
            kind, _, chain_id = subject.partition("/")
            check_link(ChainName(self.checkpoint.namespace, kind, chain_id), head, record.entry)
        if proof is None:
            raise NotProven("inclusion", "the file has no proof for it", subject, seq)
        self._check_included(record, proof)
        if proof.index <= index:
            raise NotProven("inclusion", "the log holds it before the entry that it follows", subject, seq)
        _outline(record)
        self._ends[subject] = record.head, proof.index
        self.entries += 1
        return record

    def _check_included(self, record: Record, proof: Proof) -> None:
        with _checking("inclusion", record):
            path, leaf = [from_base64(each) for each in proof.hashes], bytes.fromhex(record.hash)
            if not proves_inclusion(path, leaf, proof.index, self.checkpoint.size, self.checkpoint.root):
                raise Invalid("it is not in the signed log, so it or its proof was edited")

    def whole(self) -> None:
        for subject, extent in self.manifest.chains.items():
            (found, head), _ = self._ends[subject]
            if found != extent.length:
                fault = "it is missing" if found < extent.length else "it is one too many"
                cause = f"the notary signed a length of {extent.length:,}, and the file has {found:,}"
                raise NotProven("whole", f"{fault}: {cause}", subject, min(found, extent.length) + 1)
            if head != extent.head:
                raise NotProven("whole", "it is not the head that the notary signed", subject, found)

    def pinned(self, included: Included, wanted: dict[Pin, Place]) -> Pin:
        """`wanted` has the pins that are still to come, each with an entry that holds it. This takes one."""
        record = _read(included.entry, f"pinned[{self._pinned}]")
        self._check_included(record, included)
        if wanted.pop(_pin_of(record), None) is None:
            raise NotProven("pin", "no entry needs it as a pin", *place_of(record))
        self._pinned += 1
        return _pin_of(record)


def check_no_pin_is_missing(wanted: dict[Pin, Place]) -> None:
    for pin, place in wanted.items():
        cause = f"the file lacks what it pins, entry {pin.seq} of {quoted(pin.subject)}"
        raise NotProven("pin", cause, *place)


class Summary:
    """What the parts that passed their checks add up to. It grows with the spans, pins and attachments."""

    def __init__(self) -> None:
        self.pinned: list[Pin] = []
        self.has_content: dict[str, bool] = {}
        """The attachments that the file lists, by digest."""
        self._digests: dict[str, None] = {}
        self._outcomes: dict[str, Outcome | None] = {}
        self._flags: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._spans: defaultdict[str, dict[str, Outline]] = defaultdict(dict)

    def add(self, record: Record[Any]) -> None:
        subject = record.entry.subject
        self._digests |= {each.digest: None for each in record.notes.attachments.values()}
        self._flags[subject] |= dict.fromkeys(record.notes.flags)
        if isinstance(record.event, RunStopped):
            self._outcomes.setdefault(subject, record.notes.outcome)
        elif outline := _outline(record):
            self._spans[subject].setdefault(outline.id, outline)

    def proven(self, checks: Checks) -> Proven:
        checkpoint = checks.checkpoint
        return Proven(
            run=checks.manifest.run,
            tree=checks.manifest.tree,
            runs=list(self._runs(checks.manifest)),
            namespace=checkpoint.namespace,
            origin=checkpoint.origin,
            epoch=checkpoint.epoch,
            size=checkpoint.size,
            root=to_base64(checkpoint.root),
            key=str(checks.key),
            pinned=self.pinned,
            attachments=[digest for digest in self._digests if self.has_content.get(digest)],
            attachments_left_out=[digest for digest in self._digests if digest not in self.has_content],
            attachments_erased=[digest for digest, kept in self.has_content.items() if not kept],
        )

    def _runs(self, manifest: Manifest) -> Iterator[ProvenRun]:
        of_spans: dict[str, SpanRun] = {}
        for subject, spans in self._spans.items():
            trace = Trace(subject.partition("/")[2], Earlier(), spans.values())
            of_spans |= {each.id: each for each in map(trace.run, trace.touched) if each}
        for run, subject in manifest.runs.items():
            outcome, flags = self._outcomes.get(subject), tuple(self._flags[subject])
            if subject.startswith("otel/"):
                derived = of_spans.get(run)  # None if its own span came just after the checkpoint
                outcome, flags = (derived.outcome, derived.flags) if derived else (None, ())
            extent = manifest.chains[subject]
            yield ProvenRun(run, subject, extent.length, extent.head, outcome, flags)


def verify_file(content: bytes, trusted: Collection[VerifierKey]) -> Proven:
    """Raises `NotProven` for the first check that fails."""
    with _checking("file"):
        evidence = read_evidence(content)
    checks, summary = Checks(evidence.checkpoint, evidence.manifest, trusted), Summary()
    proofs = iter(evidence.proofs)
    records = [checks.entry(line, next(proofs, None)) for line in evidence.entries]
    checks.whole()
    if next(proofs, None):
        raise NotProven("inclusion", "the file has more proofs than entries")
    held = set(map(_pin_of, records))
    wanted = {pin: place_of(each) for each in records for pin in pins_of(each.notes) if pin not in held}
    summary.pinned = [checks.pinned(included, wanted) for included in evidence.pinned]
    check_no_pin_is_missing(wanted)
    _check_attachments(evidence, records)
    summary.has_content = {digest: content is not None for digest, content in evidence.attachments.items()}
    for record in records:
        summary.add(record)
    return summary.proven(checks)


@contextmanager
def _checking(check: Check, record: Record | None = None) -> Iterator[None]:
    try:
        yield
    except (Invalid, Damage) as fault:
        raise NotProven(check, str(fault), *place_of(record) if record else (None, None)) from None


def _read(line: str, place: str) -> Record:
    try:
        return read_record(line.encode())
    except (Damage, UnicodeEncodeError) as fault:
        raise NotProven("entry", f"{place} cannot be read: {fault}") from None


def _outline(record: Record) -> Outline | None:
    subject = record.entry.subject
    if not (isinstance(record.event, OtelSpan) and subject.startswith("otel/")):
        return None
    try:
        return outline_of(record, record.event)
    except Refused as fault:
        raise NotProven("entry", f"a span of {quoted(subject)} cannot be read: {fault}") from None


def place_of(record: Record) -> Place:
    return record.entry.subject, record.entry.seq


def _pin_of(record: Record) -> Pin:
    return Pin(record.entry.subject, *record.head)


def _check_attachments(evidence: EvidenceFile, records: list[Record]) -> None:
    unchecked = dict(evidence.attachments)
    for record in records:
        for field, attachment in record.notes.attachments.items():
            content = unchecked.pop(attachment.digest, None)
            with _checking("attachment", record):
                if content and _digest_of(content) != attachment.digest:
                    raise Invalid(f"the content of {quoted(field)} does not match the digest in the entry")
    for digest in unchecked:
        raise NotProven("attachment", f"no entry names the attachment {quoted(digest)}")


def _digest_of(content: Content) -> str:
    # With a salt of any other length, bytes could be moved between it and the content.
    if not re.fullmatch(f"[0-9a-f]{{{2 * SALT_BYTES}}}", content.salt):
        raise Invalid(f"a salt is not {SALT_BYTES} bytes in lowercase hex")
    return attachment_of(bytes.fromhex(content.salt), content.json.encode(errors="surrogatepass")).digest
