"""The notary's answers, and the evidence files and bundles made of them. A tree's hashes are in base64."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Final, Literal, TypeVar

import msgspec

from attestream_contracts.claims.events import Claimed, RunQuery
from attestream_contracts.claims.rules import Extent, chain_of_run
from attestream_contracts.errors import cause_of, quoted
from attestream_contracts.jsontext import encode
from attestream_contracts.log.data import Notes, Pin, Text
from attestream_contracts.log.entry import Damage, Record
from attestream_contracts.proof.checkpoint import Invalid
from attestream_contracts.runs.views import Lineage

Ordinal = Annotated[int, msgspec.Meta(ge=1, le=2**53)]

ShapeT = TypeVar("ShapeT")

EVIDENCE_FORMAT: Final = "attestream-evidence/2"
BUNDLE_FORMAT: Final = "attestream-bundle/1"
_FIRST_FORMAT = "attestream-evidence/1"
_MANIFEST_TITLE = "attestream evidence manifest 1\n"
_BUNDLE_TITLE = "attestream bundle manifest 1\n"

Check = Literal[
    "file",
    "checkpoint",
    "manifest",
    "claim",
    "period",
    "stale",
    "entry",
    "link",
    "inclusion",
    "backdated",
    "whole",
    "pin",
    "content",
    "attachment",
]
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


def place_of(record: Record[Any]) -> Place:
    return record.entry.subject, record.entry.seq


@contextmanager
def checking(check: Check, place: Place | None = None, about: str = "") -> Iterator[None]:
    try:
        yield
    except (Invalid, Damage) as fault:
        raise NotProven(check, f"{about}{fault}", *place or (None, None)) from None


class Keys(msgspec.Struct, frozen=True):
    """The ledger's verifier keys, newest first."""

    keys: list[str]


class Signed(msgspec.Struct, frozen=True):
    """A namespace's newest checkpoint, as a signed note."""

    checkpoint: str
    problem: str | None = None
    """Why the notary has stopped signing, if it has. The checkpoint is then the last that it signed."""


class Proof(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An RFC 6962 inclusion proof: a line's place in its namespace from 0, and the path to the root."""

    index: int
    hashes: list[str]


class Included(Proof, frozen=True):
    """A stored line, with its inclusion proof."""

    entry: str


class Inclusions(msgspec.Struct, frozen=True):
    """Entries that are proven in the tree of `size` lines. `checkpoint` is the newest."""

    checkpoint: str
    size: int
    entries: list[Included]
    next: str | None


MAX_EXCERPTS = 1000
Excerpt = tuple[str, Ordinal | None]
"""The subject of a chain, and the `seq` of one of its entries or None for all of them."""


class Consistency(msgspec.Struct, frozen=True):
    """An RFC 6962 proof that the tree of `size` lines extends that of `old_size`."""

    checkpoint: str
    old_size: int
    size: int
    hashes: list[str]


class Attested(msgspec.Struct, frozen=True):
    """The two signed notes that an evidence file or a bundle begins with."""

    checkpoint: str
    manifest: str
    claim: str | None = None
    """The subject of the claim's chain, if one was asked for."""
    claimed_by: int = 0
    """A size of the log that holds the claim."""


class Selected(Attested, frozen=True):
    """A bundle's notes, and the chains that its manifest stands for."""

    chains: dict[str, Extent] = {}
    parts: dict[str, list[int]] = {}
    """Of each trace that is shared with others: the `seq` of the entries that belong."""


class NewEpoch(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The request on `attest.admin.notary.epoch`."""

    namespace: str
    reason: str
    by: str | None = None


class _Closed(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A member that no check reads could pass for proven, so there may be none."""


class Manifest(_Closed, frozen=True):
    """What the notary says a file must hold. No proof in a Merkle tree can show where a chain ends."""

    checkpoint: str
    """The text of the checkpoint at which all of this holds."""
    run: Text
    tree: bool
    runs: dict[str, str]
    """The subject of the chain that holds each run."""
    chains: dict[str, Extent]

    @property
    def query(self) -> RunQuery:
        return RunQuery(self.run, self.tree)

    @property
    def text(self) -> str:
        # The second line of a checkpoint is a number, so neither note can be taken for the other.
        return f"{_MANIFEST_TITLE}{encode(self).decode()}\n"


def parse_manifest(text: str) -> Manifest:
    return _read_note(text, _MANIFEST_TITLE, Manifest)


def read_manifest(text: str) -> Manifest:
    """One that is true to itself."""
    manifest = parse_manifest(text)
    for run, subject in manifest.runs.items():
        if subject != chain_of_run(run):
            raise Invalid(f"it gives {quoted(subject)}, the chain of another run, as that of {quoted(run)}")
    if manifest.run not in manifest.runs or set(manifest.runs.values()) != manifest.chains.keys():
        raise Invalid("its runs and its chains do not match")
    if not manifest.tree and len(manifest.runs) > 1:
        raise Invalid("it is about one run, and lists more")
    if any(extent.shared for extent in manifest.chains.values()):
        raise Invalid("it lists only a part of a chain")
    return manifest


def bundle_manifest(claim: Claimed) -> str:
    """It has only the digest of its chains, so that no reader has to hold their list."""
    return f"{_BUNDLE_TITLE}{encode(claim).decode()}\n"


def read_bundle_manifest(text: str) -> Claimed:
    return _read_note(text, _BUNDLE_TITLE, Claimed)


def _read_note(text: str, title: str, shape: type[ShapeT]) -> ShapeT:
    if not text.startswith(title):
        raise Invalid("it is not a manifest")
    return read_json(text.removeprefix(title), shape, "a manifest")


class Content(_Closed, frozen=True):
    salt: str
    json: str


class Related(_Closed, frozen=True):
    """Another checkpoint of the same log, and the consistency proof between it and the file's own."""

    checkpoint: str
    hashes: list[str]


class ClaimProof(_Closed, frozen=True, omit_defaults=True):
    """That the log holds the manifest's claim, under the later checkpoint `covering`."""

    included: Included
    covering: Related
    opening: Related | None = None
    closing: Related | None = None
    """Of a bundle: the checkpoints that were witnessed before its period, and after it."""


class EvidenceFile(_Closed, frozen=True):
    """One run's entries, with all that is needed to prove them offline."""

    format: Literal["attestream-evidence/1", "attestream-evidence/2"]
    checkpoint: str
    manifest: str
    entries: list[str]
    proofs: list[Proof]
    pinned: list[Included]
    attachments: dict[str, Content | None]
    """By digest. `null` says that it was asked for, and that the ledger no longer had it."""
    content: dict[str, Content | None] | msgspec.UnsetType = msgspec.UNSET
    """The same, for the entries' sealed content. The first format has none."""
    claim: ClaimProof | None = None


def read_evidence(content: bytes | str) -> EvidenceFile:
    evidence = read_json(content, EvidenceFile, "an evidence file that this version reads")
    if (evidence.format == _FIRST_FORMAT) != (evidence.content is msgspec.UNSET):
        raise Invalid(f"its members are not those of the format {evidence.format}")
    return evidence


class BundleHead(_Closed, frozen=True, omit_defaults=True):
    """A bundle's first line. Then each chain has its own line, its entries, and their content."""

    format: Literal["attestream-bundle/1"]
    checkpoint: str
    manifest: str
    claim: ClaimProof | None = None


class ChainLine(_Closed, frozen=True, tag_field="is", tag="chain"):
    subject: str
    extent: Extent


class EntryLine(Included, frozen=True, tag_field="is", tag="entry"):
    pass


class ContentLine(_Closed, frozen=True, tag_field="is", tag="content"):
    digest: str
    content: Content | None


BundleLine = ChainLine | EntryLine | ContentLine


def read_json(text: bytes | str, shape: type[ShapeT], what: str) -> ShapeT:
    try:
        return msgspec.convert(json.loads(text, object_pairs_hook=_without_repeats), shape)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise Invalid(f"it is not {what}: {cause_of(error)}") from None


def _without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    # Another program might show the first of two, where this one would have verified the last.
    if len(unique := dict(members)) < len(members):
        raise Invalid("an object has two members of one name")
    return unique


def pins_of(notes: Notes) -> Sequence[Pin]:
    """The entries of other chains that an entry rests on. A pin of an empty chain names none."""
    held = notes.pins()
    return [pin for pin in held if pin and pin.seq] if any(held) else ()


def kin(tree: Lineage, run: str) -> list[str]:
    """A run with its ancestors and descendants, parents first. Siblings and cousins are unrelated."""
    parents = {node.id: node.parent for node in tree.nodes}
    below = {run}
    for node in tree.nodes:
        if node.parent in below:
            below.add(node.id)
    related, above = below, parents[run]
    while above is not None:
        related.add(above)
        above = parents[above]
    return [node.id for node in tree.nodes if node.id in related and not node.placeholder]
