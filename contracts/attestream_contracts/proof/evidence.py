"""The notary's answers, and the evidence file that is made of them. Hashes of the tree are in base64."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from attestream_contracts.claims.rules import Extent
from attestream_contracts.errors import cause_of, quoted
from attestream_contracts.jsontext import encode
from attestream_contracts.log.data import Notes, Pin
from attestream_contracts.proof.checkpoint import Invalid
from attestream_contracts.runs.views import Lineage

Ordinal = Annotated[int, msgspec.Meta(ge=1, le=2**53)]

EVIDENCE_FORMAT: Literal["attestream-evidence/1"] = "attestream-evidence/1"
_MANIFEST_TITLE = "attestream evidence manifest 1\n"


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
    """The two signed notes of an evidence file."""

    checkpoint: str
    manifest: str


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
    run: str
    tree: bool
    runs: dict[str, str]
    """The subject of the chain that holds each run."""
    chains: dict[str, Extent]

    @property
    def text(self) -> str:
        # The second line of a checkpoint is a number, so neither note can be taken for the other.
        return f"{_MANIFEST_TITLE}{encode(self).decode()}\n"


def read_manifest(text: str) -> Manifest:
    if not text.startswith(_MANIFEST_TITLE):
        raise Invalid("it is not a manifest")
    try:
        manifest = msgspec.json.decode(text.removeprefix(_MANIFEST_TITLE), type=Manifest)
    except msgspec.DecodeError as error:
        raise Invalid(f"it is not a manifest ({cause_of(error)})") from None
    if manifest.run not in manifest.runs or set(manifest.runs.values()) != manifest.chains.keys():
        raise Invalid("its runs and its chains do not match")
    return manifest


class Content(_Closed, frozen=True):
    salt: str
    json: str


class EvidenceFile(_Closed, frozen=True):
    """One run's entries, with all that is needed to prove them offline."""

    format: Literal["attestream-evidence/1"]
    checkpoint: str
    manifest: str
    entries: list[str]
    proofs: list[Proof]
    pinned: list[Included]
    attachments: dict[str, Content | None]
    """By digest. `null` says that it was asked for, and that the ledger no longer had it."""


def read_evidence(content: bytes) -> EvidenceFile:
    try:
        document = json.loads(content, object_pairs_hook=_without_repeats)
        if isinstance(document, dict) and document.get("format", EVIDENCE_FORMAT) != EVIDENCE_FORMAT:
            raise Invalid(f"its format is {quoted(str(document['format']))}, not {EVIDENCE_FORMAT!r}")
        return msgspec.convert(document, EvidenceFile)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise Invalid(f"it is not an evidence file that this version reads: {str(error)[:300]}") from None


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
