"""Proof that a ledger signed what no honest one does: two histories, or a log that breaks a rule."""

from collections.abc import Collection, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from attestream_contracts.proof import merkle
from attestream_contracts.proof.checkpoint import (
    Checkpoint,
    Invalid,
    VerifierKey,
    from_base64,
    open_checkpoint,
    to_base64,
)
from attestream_contracts.proof.evidence import Ordinal

MISCONDUCT_FORMAT: Literal["attestream-misconduct/1"] = "attestream-misconduct/1"


class Step(Struct, frozen=True, forbid_unknown_fields=True):
    """A smaller tree, and the RFC 6962 proof that the tree before this step extends it."""

    size: Ordinal
    root: str
    hashes: list[str]


class Prefix(Struct, frozen=True, forbid_unknown_fields=True):
    """What a signed checkpoint says of the log's first lines, by steps down from its own size."""

    checkpoint: str
    steps: tuple[Step, ...] = ()

    def down_to(self, size: int, root: bytes, proof: Sequence[bytes]) -> "Prefix":
        step = Step(size, to_base64(root), list(map(to_base64, proof)))
        return Prefix(self.checkpoint, (*self.steps, step)) if proof else self

    def open(self, trusted: Collection[VerifierKey]) -> Checkpoint:
        """The checkpoint that the ledger is bound to at the last step's size."""
        tree, _ = open_checkpoint(self.checkpoint, trusted)
        for step in self.steps:
            root, proof = from_base64(step.root), list(map(from_base64, step.hashes))
            if not merkle.proves_consistency(proof, step.size, root, tree.size, tree.root):
                raise Invalid(
                    f"its checkpoint does not lead to the root that it gives for {step.size:,} lines"
                )
            tree = tree._replace(size=step.size, root=root)
        return tree


class Misconduct(Struct, frozen=True, forbid_unknown_fields=True):
    """The first line of a proof file. A fork has two sides. After a single one come its lines."""

    format: Literal["attestream-misconduct/1"]
    sides: Annotated[list[Prefix], Meta(min_length=1, max_length=2)]


def describe_fork(one: Checkpoint, other: Checkpoint) -> str:
    """Raises `Invalid` if an honest ledger may have signed both."""
    if (one.ledger, one.namespace, one.size) != (other.ledger, other.namespace, other.size):
        raise Invalid("its two sides are not of one namespace and size")
    if one.root == other.root:
        raise Invalid("its two sides agree")
    if one.epoch == other.epoch:
        return f"the ledger signed two histories of the first {one.size:,} lines of {one.origin}"
    first, second = sorted((one, other), key=lambda each: each.epoch)
    return f"{second.origin} has lost or changed some of the first {one.size:,} lines of epoch {first.epoch}"
