"""Answers that rest on a checkpoint: the checkpoint itself, and proofs."""

import asyncio
from typing import NamedTuple

from more_itertools import chunked, unique_everseen

from attestream_contracts.api import queries
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.limits import MAX_PAGE_BYTES
from attestream_contracts.log.entry import entry_hash, split_lines
from attestream_contracts.log.subjects import chain_name
from attestream_contracts.proof import evidence, merkle
from attestream_contracts.proof.checkpoint import Checkpoint, to_base64
from attestream_projections.notary.tree import Leaf
from attestream_projections.paging import Serial, read_cursor, write_cursor
from attestream_services.notary.notary import Notary
from attestream_services.runtime.jetstream.log import Log

MAX_PARALLEL_READS = 16


class _Found(NamedTuple):
    subject: str
    leaf: Leaf
    cursor: tuple[int, ...]
    """Of the page that would begin after it."""


class Prover:
    def __init__(self, notary: Notary, log: Log) -> None:
        self._notary, self._log = notary, log

    async def checkpoint(self, namespace: str, query: queries.GetCheckpoint) -> evidence.Signed:
        if query.after:
            return evidence.Signed(self._notary.note(await self._notary.covering(namespace, query.after)))
        try:
            checkpoint, problem = await self._notary.newest(namespace)
        except Refused as refusal:
            if refusal.code != Code.STORAGE_FULL:
                raise
            checkpoint, problem = self._notary.last(namespace)
        return evidence.Signed(self._notary.note(checkpoint), problem)

    async def _at_size(self, namespace: str, after: str | None, size: int | None) -> tuple[Checkpoint, int]:
        """A size that is asked for comes from a checkpoint, so it needs no newer one to be signed."""
        checkpoint = await self._notary.covering(namespace, after or (None if size else queries.LATEST))
        if size and size > checkpoint.size:
            raise _beyond(size, checkpoint.size)
        return checkpoint, size or checkpoint.size

    async def consistency(self, namespace: str, query: queries.GetConsistency) -> evidence.Consistency:
        checkpoint, size = await self._at_size(namespace, query.after, query.size)
        if query.old_size > size:
            raise _beyond(query.old_size, size)
        proof = merkle.consistency_proof(self._notary.tree(checkpoint).nodes, query.old_size, size)
        note = self._notary.note(checkpoint)
        return evidence.Consistency(note, query.old_size, size, list(map(to_base64, proof)))

    async def inclusions(self, namespace: str, query: queries.ListInclusions) -> evidence.Inclusions:
        subject = chain_name(namespace, f"{query.kind}/{query.id}").subject
        after = read_cursor(query.cursor, tuple[Serial, Serial]) if query.cursor else (0, 0)
        checkpoint, size = await self._at_size(namespace, query.after, query.size)
        leaves = self._notary.tree(checkpoint).page(subject, size, after, query.limit + 1, query.seq)
        if not leaves:
            what = f"entry {query.seq} of" if query.seq else "chain"
            raise Refused(Code.NOT_FOUND, f"namespace {namespace!r} has no {what} {quoted(subject)}")
        found = [_Found(subject, leaf, leaf[:2]) for leaf in leaves]
        return await self._page(checkpoint, size, found, query.limit)

    async def excerpts(self, namespace: str, query: queries.ListExcerpts) -> evidence.Inclusions:
        cursor = read_cursor(query.cursor, tuple[Serial, Serial, Serial]) if query.cursor else (0, 0, 0)
        checkpoint, size = await self._at_size(namespace, query.after, query.size)
        tree, found = self._notary.tree(checkpoint), list[_Found]()
        first, after = cursor[0], cursor[1:]
        for number, (subject, seq) in enumerate(query.excerpts[first:], first):
            leaves = tree.page(subject, size, after, query.limit + 1 - len(found), seq)
            found += (_Found(subject, leaf, (number, *leaf[:2])) for leaf in leaves)
            after = (0, 0)
        return await self._page(checkpoint, size, found, query.limit)

    async def _page(
        self, checkpoint: Checkpoint, size: int, found: list[_Found], limit: int
    ) -> evidence.Inclusions:
        lines = await self._lines(found[:limit])
        nodes = self._notary.tree(checkpoint).nodes
        entries = []
        for (_, leaf, _), line in zip(found, lines, strict=False):
            proof = merkle.inclusion_proof(nodes, leaf.number, size)
            entries.append(evidence.Included(leaf.number, list(map(to_base64, proof)), line))
        cursor = write_cursor(found[len(lines) - 1].cursor) if len(lines) < len(found) else None
        return evidence.Inclusions(self._notary.note(checkpoint), size, entries, cursor)

    async def _lines(self, found: list[_Found]) -> list[str]:
        """The lines of the first leaves, as many as fit a page. A commit's other lines are not kept."""
        reading, positions = self._notary.feed.readings, unique_everseen(each.leaf.position for each in found)
        groups, fetched = chunked(positions, MAX_PARALLEL_READS), set[int]()
        stored: dict[str, bytes | None] = {each.leaf.hash.hex(): None for each in found}
        lines, room = list[str](), MAX_PAGE_BYTES
        for subject, leaf, _ in found:
            if leaf.position not in fetched:
                fetched.update(group := next(groups))
                commits = filter(None, await asyncio.gather(*map(self._log.at, group)))
                read = (line for each in commits for line in split_lines(each.payload))
                stored |= {digest: line for line in read if (digest := entry_hash(line)) in stored}
            if (line := stored[leaf.hash.hex()]) is None:
                await self._notary.feed.distrust(reading, "a signed line is missing")
                raise _damaged(subject, leaf, "is no longer in the log as it was signed")
            try:
                lines.append(line.decode())
            except UnicodeDecodeError:
                raise _damaged(subject, leaf, "is not UTF-8") from None
            if (room := room - len(line)) <= 0:
                break
        return lines


def _beyond(size: int, limit: int) -> Refused:
    message = f"the tree has {limit:,} lines, not {size:,}; take sizes from checkpoints of this epoch"
    return Refused(Code.INVALID_REQUEST, message)


def _damaged(subject: str, leaf: Leaf, fault: str) -> Refused:
    return Refused(
        Code.CHAIN_DAMAGED, f"entry {leaf.seq} of {quoted(subject)} {fault}; run `attestream chain verify`"
    )
