"""The RFC 6962 tree: growing it, and making and checking its proofs. Leaves are counted from 0."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from hashlib import sha256

HASH_BYTES = 32
EMPTY_ROOT = sha256().digest()

Nodes = Callable[[int, int], bytes]
"""Gives the root of a complete subtree, by its level (0 for a leaf) and its index within that level."""


def node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\1" + left + right).digest()


def root_at(nodes: Nodes, end: int, start: int = 0) -> bytes:
    """Of a range of leaves, from the complete subtrees that cover it."""
    peaks = []
    while start < end:
        level = (end - start).bit_length() - 1
        peaks.append(nodes(level, start >> level))
        start += 1 << level
    return _join(peaks)


def _join(peaks: Sequence[bytes]) -> bytes:
    return reduce(lambda right, left: node_hash(left, right), reversed(peaks)) if peaks else EMPTY_ROOT


class Frontier:
    """All that a tree needs in order to grow: one hash for each set bit of its size."""

    def __init__(self) -> None:
        self.size = 0
        self._peaks: list[bytes] = []

    def extend(self, leaves: Sequence[bytes]) -> None:
        """Add leaf hashes, a level at a time, which is quicker than one by one."""
        nodes, before, lower_peaks = list(leaves), self.size, []
        while nodes:
            if before & 1:  # this level has a peak, which is the first node's left sibling
                nodes.insert(0, self._peaks.pop())
            if len(nodes) & 1:
                lower_peaks.append(nodes.pop())
            nodes, before = list(map(node_hash, nodes[::2], nodes[1::2])), before >> 1
        self._peaks += reversed(lower_peaks)
        self.size += len(leaves)

    def root(self) -> bytes:
        return _join(self._peaks)


def _descend(nodes: Nodes, index: int, size: int) -> Iterator[tuple[int, int, bytes]]:
    """From the root to a leaf: the range of each subtree that holds it, and the root of its sibling."""
    start, end = 0, size
    while end - start > 1:
        middle = start + (1 << (end - start - 1).bit_length() - 1)
        if index < middle:
            end, sibling = middle, root_at(nodes, end, start=middle)
        else:
            start, sibling = middle, root_at(nodes, middle, start=start)
        yield start, end, sibling


def inclusion_proof(nodes: Nodes, index: int, size: int) -> list[bytes]:
    """For `0 <= index < size`. The leaf's sibling comes first."""
    return [sibling for _, _, sibling in _descend(nodes, index, size)][::-1]


def consistency_proof(nodes: Nodes, old_size: int, size: int) -> list[bytes]:
    """For `0 < old_size <= size`."""
    proof: list[bytes] = []
    for start, end, sibling in _descend(nodes, old_size - 1, size) if old_size < size else ():
        proof.insert(0, sibling)
        if end == old_size:  # with start 0 this subtree is the old tree, whose root the verifier has
            return [root_at(nodes, end, start=start), *proof] if start else proof
    return proof


def _climb(index: int, last: int, start: bytes, proof: Sequence[bytes]) -> tuple[bytes, bytes] | None:
    """The roots of the tree that ends with `start` and of the whole. None if the proof's length is wrong."""
    old = new = start
    for sibling in proof:
        if last == 0 or len(sibling) != HASH_BYTES:
            return None
        if index & 1 or index == last:
            old, new = node_hash(sibling, old), node_hash(sibling, new)
            while index and not index & 1:
                index, last = index >> 1, last >> 1
        else:
            new = node_hash(new, sibling)
        index, last = index >> 1, last >> 1
    return None if last else (old, new)


def proves_inclusion(proof: Sequence[bytes], leaf: bytes, index: int, size: int, root: bytes) -> bool:
    """A proof does not vouch for `size`: take it, with `root`, from a checkpoint that was verified."""
    if not 0 <= index < size or len(leaf) != HASH_BYTES:
        return False
    roots = _climb(index, size - 1, leaf, proof)
    return roots is not None and roots[1] == root


def proves_consistency(
    proof: Sequence[bytes], old_size: int, old_root: bytes, size: int, root: bytes
) -> bool:
    if not 0 < old_size <= size:
        return False
    if old_size == size or not proof:
        return old_size == size and not proof and old_root == root
    whole = (old_root, *proof) if old_size.bit_count() == 1 else proof
    return _roots_of(whole, old_size, size) == (old_root, root)


def old_root_of(proof: Sequence[bytes], old_size: int, size: int, root: bytes) -> bytes | None:
    """The old root for which a consistency proof holds. One from a power of two leaves that root out."""
    if not (proof and 0 < old_size < size and old_size.bit_count() > 1):
        return None
    roots = _roots_of(proof, old_size, size)
    return roots[0] if roots and roots[1] == root else None


def _roots_of(proof: Sequence[bytes], old_size: int, size: int) -> tuple[bytes, bytes] | None:
    index, last = old_size - 1, size - 1
    while index & 1:
        index, last = index >> 1, last >> 1
    return _climb(index, last, proof[0], proof[1:])
