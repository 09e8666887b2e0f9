"""Checking an evidence file against what the caller trusts. Nothing else is consulted."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec.structs import asdict, replace

from attestream_contracts.chains.records import read_record
from attestream_contracts.claims.events import Claimed
from attestream_contracts.claims.rules import RULE, Answer, Extent, chain_of_run, digest_of_part
from attestream_contracts.errors import quoted
from attestream_contracts.log.data import Pin
from attestream_contracts.log.entry import Damage, Head, Record, check_link
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.proof.checkpoint import Checkpoint, Invalid, open_note, split_note, stated_in
from attestream_contracts.proof.completeness import Standing, Trust, Vouched, as_of, is_included
from attestream_contracts.proof.evidence import (
    ClaimProof,
    EvidenceFile,
    Included,
    Manifest,
    NotProven,
    Place,
    Proof,
    checking,
    pins_of,
    place_of,
    read_evidence,
    read_manifest,
)
from attestream_contracts.proof.summary import Fates, ProvenRun, Summary, digests_in


class Proven(Vouched, frozen=True, kw_only=True):
    """What an evidence file proves, as of the checkpoint with this `origin`, `size` and `root`."""

    run: str
    tree: bool
    runs: list[ProvenRun]
    pinned: list[Pin]
    content: Fates
    """Of the entries' sealed content."""
    attachments: list[str]
    """The digests of the attachments whose content is in the file, and proven."""
    attachments_left_out: list[str]
    attachments_erased: list[str]
    """Those that are erased by their chain's record, or that the ledger no longer had by the file's word."""


class ChainChecks:
    """The checks of some chains' entries. They keep no entry, so a chain may be of any size."""

    def __init__(self, checkpoint: Checkpoint, chains: Mapping[str, Extent]) -> None:
        self.checkpoint, self.chains, self.entries = checkpoint, chains, 0
        self._ends = dict.fromkeys(chains, (Head(), -1))
        """Of each chain so far: its head, and the index of that in the log."""
        self._parts = defaultdict[str, list[bytes]](list)

    def entry(self, line: str, proof: Proof | None) -> Record:
        record = _read(line, f"entries[{self.entries}]")
        place = subject, seq = place_of(record)
        if subject not in self._ends:
            raise NotProven(
                "manifest", "it belongs to another chain than those that the notary listed", *place
            )
        head, index = self._ends[subject]
        if self.chains[subject].shared:
            self._parts[subject].append(bytes.fromhex(record.hash))
            if seq > head.seq + 1:  # the entries between are another's
                head = Head(seq - 1, record.entry.prev)
        with checking("link", place):
            kind, _, chain_id = subject.partition("/")
            check_link(ChainName(self.checkpoint.namespace, kind, chain_id), head, record.entry)
        if proof is None:
            raise NotProven("inclusion", "the file has no proof for it", *place)
        self.check_included(record, proof)
        if proof.index <= index:
            raise NotProven("inclusion", "the log holds it before the entry that it follows", *place)
        self._ends[subject] = record.head, proof.index
        self.entries += 1
        return record

    def check_included(self, record: Record, proof: Proof) -> None:
        with checking("inclusion", place_of(record)):
            if not is_included(record.hash, proof, self.checkpoint):
                raise Invalid("it is not in the signed log, so it or its proof was edited")

    def whole(self) -> None:
        for subject, extent in self.chains.items():
            part = self._parts.get(subject)
            found, head = (len(part), digest_of_part(part)) if part else self._ends[subject][0]
            if found != extent.length:
                fault = "it is missing" if found < extent.length else "it is one too many"
                cause = f"the notary signed a length of {extent.length:,}, and the file has {found:,}"
                raise NotProven("whole", f"{fault}: {cause}", subject, min(found, extent.length) + 1)
            if head != extent.head:
                raise NotProven("whole", "it is not the head that the notary signed", subject, found)


class Checks(ChainChecks):
    """The checks of an evidence file's parts, in their order.

    Each raises `NotProven`, and so does the constructor, which checks the signed notes and the claim.
    """

    def __init__(self, checkpoint: str, manifest: str, claim: ClaimProof | None, trust: Trust) -> None:
        self.standing = standing = Standing(checkpoint, trust)
        with checking("manifest"):
            self.manifest = read_manifest(open_note(manifest, [standing.key])[0])
            if self.manifest.checkpoint != standing.checkpoint.text:
                raise Invalid("it was made for another checkpoint")
        super().__init__(standing.checkpoint, self.manifest.chains)
        answer = Answer(dict(sorted(self.chains.items())), {})
        standing.check_claim(Claimed(RULE, self.manifest.query, as_of(self.checkpoint), answer.digest), claim)
        self._pinned = 0

    def pinned(self, included: Included, wanted: dict[Pin, Place]) -> Record:
        """`wanted` has the pins that are still to come, each with an entry that holds it. This takes one."""
        record = _read(included.entry, f"pinned[{self._pinned}]")
        self.check_included(record, included)
        if wanted.pop(pin_of(record), None) is None:
            raise NotProven("pin", "no entry needs it as a pin", *place_of(record))
        self._pinned += 1
        return record


def check_no_pin_is_missing(wanted: dict[Pin, Place]) -> None:
    for pin, place in wanted.items():
        cause = f"the file lacks what it pins, entry {pin.seq} of {quoted(pin.subject)}"
        raise NotProven("pin", cause, *place)


class RunSummary(Summary):
    """Of an evidence file."""

    def __init__(self) -> None:
        super().__init__()
        self._pinned: list[Pin] = []

    def add_pinned(self, record: Record) -> None:
        self._pinned.append(pin_of(record))
        self.named |= {digest: named for digest, named in digests_in(record) if named.field is None}

    def proven(self, checks: Checks) -> Proven:
        attached = {digest: self.fate(digest) for digest, named in self.named.items() if named.field}
        return Proven(
            **asdict(checks.standing.vouched),
            run=checks.manifest.run,
            tree=checks.manifest.tree,
            runs=list(self._runs(checks.manifest)),
            pinned=self._pinned,
            content=self.fates(digest for digest in self.named if digest not in attached),
            attachments=[digest for digest, fate in attached.items() if fate == "disclosed"],
            attachments_left_out=[digest for digest, fate in attached.items() if fate == "withheld"],
            attachments_erased=[digest for digest, fate in attached.items() if fate in ("erased", "lost")],
        )

    def _runs(self, manifest: Manifest) -> Iterator[ProvenRun]:
        """A trace can hold a run that the manifest does not list, and a tree has it all the same."""
        derived = {run.id: run for each in manifest.chains.items() for run in self.runs(*each)}
        children = defaultdict[str | None, list[str]](list)
        for run in derived.values():
            children[run.parent].append(run.id)
        below = [manifest.run] if manifest.tree else []
        for parent in below:
            below += children.pop(parent, ())
        for run_id in dict.fromkeys([*manifest.runs, *below]):
            # Older rules may have made a run of a span that is now part of another.
            now = run_id if run_id in derived else self.trace(chain_of_run(run_id)).leads_to(run_id)
            if now in derived:
                yield replace(derived[now], id=run_id)
            else:  # its own span came just after the checkpoint
                extent = manifest.chains[subject := chain_of_run(run_id)]
                yield ProvenRun(run_id, subject, extent.length, extent.head, None, ())


def verify_file(content: bytes | str, trust: Trust) -> Proven:
    """Raises `NotProven` for the first check that fails."""
    with checking("file"):
        evidence = read_evidence(content)
    checks, summary = Checks(evidence.checkpoint, evidence.manifest, evidence.claim, trust), RunSummary()
    records = _check_entries(evidence, checks, summary)
    held = set(map(pin_of, records))
    wanted = {pin: place_of(each) for each in records for pin in pins_of(each.notes) if pin not in held}
    for included in evidence.pinned:
        summary.add_pinned(checks.pinned(included, wanted))
    check_no_pin_is_missing(wanted)
    _check_content(evidence, summary)
    return summary.proven(checks)


def check_consistent(content: bytes | str) -> EvidenceFile:
    """That its entries and content are those of its own checkpoint. A forger could have made both."""
    with checking("file"):
        evidence = read_evidence(content)
        checkpoint, manifest = stated_in(evidence.checkpoint), read_manifest(split_note(evidence.manifest)[0])
    summary = RunSummary()
    _check_entries(evidence, ChainChecks(checkpoint, manifest.chains), summary)
    for place, included in enumerate(evidence.pinned):
        summary.add_pinned(_read(included.entry, f"pinned[{place}]"))
    _check_content(evidence, summary)
    return evidence


def _check_entries(evidence: EvidenceFile, checks: ChainChecks, summary: Summary) -> list[Record]:
    proofs = iter(evidence.proofs)
    records = [checks.entry(line, next(proofs, None)) for line in evidence.entries]
    checks.whole()
    if next(proofs, None):
        raise NotProven("inclusion", "the file has more proofs than entries")
    for record in records:
        summary.add(record)
    return records


def _check_content(evidence: EvidenceFile, summary: Summary) -> None:
    for digest, sealed in (evidence.content or {}).items():
        summary.disclose(digest, sealed, "content")
    for digest, attached in evidence.attachments.items():
        summary.disclose(digest, attached, "attachment")


def _read(line: str, place: str) -> Record:
    try:
        return read_record(line.encode())
    except (Damage, UnicodeEncodeError) as fault:
        raise NotProven("entry", f"{place} cannot be read: {fault}") from None


def pin_of(record: Record) -> Pin:
    return Pin(record.entry.subject, *record.head)
