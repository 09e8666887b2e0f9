"""Following one namespace. A checkpoint is cosigned only once every line under it has been checked."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path
from time import time
from typing import NamedTuple

from msgspec.structs import replace

from attestream.transport.client import Client
from attestream_contracts.api.queries import GetConsistency, GetKeys, ReadLines
from attestream_contracts.api.wire import MORE_HEADER, NEXT_HEADER
from attestream_contracts.log.entry import entry_hash, split_lines
from attestream_contracts.proof import merkle
from attestream_contracts.proof.checkpoint import (
    Checkpoint,
    Invalid,
    VerifierKey,
    from_base64,
    open_checkpoint,
    read_keys,
    read_origin,
    stated_in,
)
from attestream_contracts.proof.cosignature import Cosigner
from attestream_contracts.proof.misconduct import Prefix, describe_fork
from attestream_services.monitor.checks import CannotCheck, Fault
from attestream_services.monitor.mirror import Mirror
from attestream_services.monitor.proof_file import write_proof

log = logging.getLogger(__name__)


class Alarm(Exception):
    """The monitor has met what it must not cosign."""

    def __init__(self, cause: str, proof: Path | None = None, remedy: str | None = None) -> None:
        super().__init__(cause)
        self.cause, self.proof, self.remedy = cause, proof, remedy


class Unsigned(Alarm):
    """What the ledger serves does not match what it signed. That proves nothing to anyone else."""


class Outdated(Exception):
    """The checkpoint is older than what has been checked."""


class Trust(NamedTuple):
    keys: Sequence[VerifierKey] = ()
    """Without any, those that the ledger serves."""
    accepted: Sequence[str] = ()
    """Origins that may begin without the lines of the one before."""


class _Lines:
    """Reads the log from a place on. A page can reach past the checkpoint that it was read for."""

    def __init__(self, client: Client, namespace: str, cursor: str | None = None, skip: int = 0) -> None:
        self._client, self._namespace = client, namespace
        self.cursor, self.skip = cursor, skip
        self._page, self._next = list[bytes](), cursor

    async def peek(self, limit: int) -> list[bytes]:
        """Empty at the log's end. The caller adds what it takes to `skip`."""
        while len(self._page) <= self.skip:
            page, headers = await self._client.query(self._namespace, ReadLines(cursor=self._next))
            self.cursor, self.skip = self._next, self.skip - len(self._page)
            self._page, self._next = split_lines(page) if page else [], headers[NEXT_HEADER]
            if MORE_HEADER not in headers:
                break
        return self._page[self.skip : self.skip + limit]


class Follower:
    def __init__(
        self, client: Client, namespace: str, folder: Path, cosigner: Cosigner, trust: Trust
    ) -> None:
        self.namespace, self._client, self._cosigner, self._trust = namespace, client, cosigner, trust
        self.proof_path = folder / f"{namespace}.proof.jsonl"
        self.mirror = Mirror(folder / f"{namespace}.sqlite3", namespace)
        self.turn = asyncio.Lock()
        """Held around `cosign`."""
        self._keys = list(trust.keys)
        self._lines = _Lines(client, namespace, self.mirror.place.cursor, self.mirror.place.skip)

    async def open(self, note: str) -> Checkpoint:
        """Raises `Invalid`."""
        try:
            signed, _ = open_checkpoint(note, self._keys)
        except Invalid:
            if self._trust.keys:
                raise
            self._keys = read_keys("\n".join((await self._client.ask(self.namespace, GetKeys())).keys))
            signed, _ = open_checkpoint(note, self._keys)
        if signed.namespace != self.namespace:
            raise Invalid(f"it is about the namespace {signed.namespace!r}")
        if not signed.size and signed.root != merkle.EMPTY_ROOT:
            raise Invalid("it has no lines, and not the root of an empty log")
        return signed

    def is_closed(self, signed: Checkpoint) -> bool:
        place = self.mirror.place
        ledger, _, epoch = read_origin(place.origin or signed.origin)
        return signed.origin in place.closed or (signed.ledger == ledger and signed.epoch < epoch)

    def cosigned_size(self, origin: str) -> int:
        note = self.mirror.place.cosigned
        return last.size if note and (last := stated_in(note)).origin == origin else 0

    async def cosign(self, note: str, signed: Checkpoint) -> str:
        """The cosignature's line. `signed` is what `open` gave for the note."""
        # The time of first sight: after a long check, the checkpoint may no longer be the newest.
        seen = int(time())
        if self.proof_path.exists():
            remedy = "To follow this log again all the same, move that file away."
            raise Alarm("the monitor has found misconduct before", self.proof_path, remedy)
        if self.is_closed(signed):
            raise Outdated(f"{signed.origin} has given way to {self.mirror.place.origin}")
        try:
            if signed.origin == self.mirror.place.origin:
                await self._extension(note, signed)
            else:
                is_accepted = signed.origin in self._trust.accepted
                self._change_origin(
                    signed.origin, None if is_accepted else await self._extension(note, signed)
                )
            await self._catch_up(note, signed)
        except CannotCheck as cause:
            raise Alarm(f"the monitor cannot check {cause}") from None
        line = self._cosigner.cosign(signed.text, seen)
        with self.mirror.changing():
            self.mirror.place = replace(self.mirror.place, cosigned=note + line)
        return line

    def compare(self, note: str, signed: Checkpoint, old_size: int, proof: Sequence[bytes]) -> None:
        """Raise the alarm if a checkpoint, or a proof that came with it, shows another history."""
        tree = self.mirror.tree
        if 0 < signed.size <= tree.size:
            self._compare_roots(Prefix(note), signed)
        elif 0 < old_size <= tree.size and (
            root := merkle.old_root_of(proof, old_size, signed.size, signed.root)
        ):
            self._compare_roots(
                Prefix(note).down_to(old_size, root, proof), signed._replace(size=old_size, root=root)
            )

    def _compare_roots(self, theirs: Prefix, stated: Checkpoint) -> None:
        tree, ours = self.mirror.tree, self.mirror.place.signed
        if ours is None or (root := tree.root_at(stated.size)) == stated.root:
            return
        held = stated_in(ours.checkpoint)._replace(size=stated.size, root=root)
        if held.ledger != stated.ledger:
            raise self._lost(stated)
        ours = ours.down_to(stated.size, root, merkle.consistency_proof(tree.nodes, stated.size, tree.size))
        # A new epoch says openly that history was lost, so its proof must not keep the monitor from going on.
        is_fork = held.epoch == stated.epoch
        path = self.proof_path if is_fork else self.proof_path.with_suffix(f".epoch-{stated.epoch}.jsonl")
        write_proof(path, [ours, theirs])
        raise Alarm(describe_fork(held, stated), path, None if is_fork else _how_to_accept(stated))

    def _lost(self, signed: Checkpoint) -> Alarm:
        cause = (
            f"{signed.origin} does not hold the {self.mirror.tree.size:,} lines of {self.mirror.place.origin}"
        )
        return Alarm(cause, remedy=_how_to_accept(signed))

    async def _extension(self, note: str, signed: Checkpoint) -> Prefix | None:
        """What binds the checkpoint to the lines that are held, if any are."""
        size, is_new = self.mirror.tree.size, signed.origin != self.mirror.place.origin
        proof = await self._proof(size, signed)
        self.compare(note, signed, size, proof)
        if signed.size < size:
            shorter = f"it has {signed.size:,} lines, and {size:,} were signed before"
            raise self._lost(signed) if is_new else Outdated(shorter)
        root = self.mirror.tree.root()
        if size and not merkle.proves_consistency(proof, size, root, signed.size, signed.root):
            # The proof for a size that is a power of two leaves the old root out.
            root = await self._served_root(size)
            if merkle.proves_consistency(proof, size, root, signed.size, signed.root):
                self._compare_roots(
                    Prefix(note).down_to(size, root, proof), signed._replace(size=size, root=root)
                )
            raise Unsigned(
                f"the ledger gives no proof that its {signed.size:,} lines extend its first {size:,}"
            )
        return Prefix(note).down_to(size, root, proof) if size else None

    async def _proof(self, old_size: int, signed: Checkpoint) -> list[bytes]:
        if not 0 < old_size < signed.size:
            return []
        found = await self._client.ask(self.namespace, GetConsistency(old_size=old_size, size=signed.size))
        return list(map(from_base64, found.hashes))

    async def _served_root(self, size: int) -> bytes:
        lines, frontier = _Lines(self._client, self.namespace), merkle.Frontier()
        while frontier.size < size and (page := await lines.peek(size - frontier.size)):
            frontier.extend([bytes.fromhex(entry_hash(line)) for line in page])
            lines.skip += len(page)
        return frontier.root()

    def _change_origin(self, origin: str, held: Prefix | None) -> None:
        """Unless the new origin is bound to the lines that are held, it begins without them."""
        mirror, former = self.mirror, self.mirror.place.origin
        if former:
            log.warning("%s takes the place of %s; a policy must pin it", origin, former)
        with mirror.changing():
            if held is None:
                mirror.forget_lines()
                self._lines = _Lines(self._client, self.namespace)
            mirror.place = replace(
                mirror.place, signed=held, closed=(*mirror.place.closed, *filter(None, [former]))
            )
            try:
                mirror.index_again(origin)
            except Fault as fault:
                raise self._proven(fault, mirror.place.signed) from None

    async def _catch_up(self, note: str, signed: Checkpoint) -> None:
        sought = False
        while (size := self.mirror.tree.size) < signed.size:
            lines = await self._lines.peek(signed.size - size)
            if lines and self._take(lines, note, signed, await self._proof(size + len(lines), signed)):
                continue
            if sought:
                raise Unsigned(f"after line {size:,}, the ledger does not serve the lines that it signed")
            # A log that was put back may hold the same lines at other positions.
            self._lines, sought = _Lines(self._client, self.namespace, skip=size), True

    def _take(self, lines: list[bytes], note: str, signed: Checkpoint, proof: list[bytes]) -> bool:
        """False, with nothing changed, if they are not the next lines under the checkpoint."""
        mirror = self.mirror
        try:
            with mirror.changing():
                checker = mirror.add(lines, signed.origin)
                size, root = checker.tree.size, checker.tree.root()
                if not merkle.proves_consistency(proof, size, root, signed.size, signed.root):
                    raise Invalid
                prefix = Prefix(note).down_to(size, root, proof)
                try:
                    claims = mirror.place.claims + checker.check()
                except Fault as fault:
                    raise self._proven(fault, prefix) from None
                cursor, skip = self._lines.cursor, self._lines.skip + len(lines)
                mirror.place = replace(mirror.place, signed=prefix, cursor=cursor, skip=skip, claims=claims)
        except Invalid:
            return False
        self._lines.skip = skip
        return True

    def _proven(self, fault: Fault, signed: Prefix | None) -> Alarm:
        """Before the change is undone, while the mirror still holds the faulty lines."""
        write_proof(self.proof_path, [signed] if signed else [], self.mirror.pages())
        return Alarm(str(fault), self.proof_path)


def _how_to_accept(signed: Checkpoint) -> str:
    return f"If you accept the loss, start the monitor with --accept {signed.origin}"
