"""Following one namespace. A checkpoint is cosigned only once every line under it has been checked."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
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
from attestream_contracts.text import count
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

    def place_after(self, taken: int) -> tuple[str | None, int]:
        """A page that is done is not asked for again: a later token may be refused it."""
        skip = self.skip + taken
        return (self._next, 0) if skip == len(self._page) else (self.cursor, skip)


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
            elif signed.origin in self._trust.accepted:
                self._change_origin(signed.origin, None)
            else:
                self._change_origin(signed.origin, await self._extension(note, signed))
            await self._catch_up(note, signed)
        except CannotCheck as cause:
            raise Alarm(f"the monitor cannot check {cause}") from None
        line = self._cosigner.cosign(signed.text, seen)
        with self.mirror.changing():
            self.mirror.place = replace(self.mirror.place, cosigned=note + line)
        return line

    def compare(self, note: str, signed: Checkpoint, old_size: int, proof: Sequence[bytes]) -> None:
        """Raise the alarm if a checkpoint, or a proof that came with it, shows another history."""
        held = self.mirror.tree.size
        if 0 < signed.size <= held:
            self._compare_at(signed.size, signed.root, note, ())
        elif old_size <= held and (root := merkle.old_root_of(proof, old_size, signed.size, signed.root)):
            self._compare_at(old_size, root, note, proof)

    def _compare_at(self, size: int, root: bytes, note: str, proof: Sequence[bytes]) -> None:
        """By `proof`, the note says that the first `size` lines have this root."""
        tree, bound = self.mirror.tree, self.mirror.place.signed
        if bound is None or tree.root_at(size) == root:
            return
        ours = stated_in(bound.checkpoint)._replace(size=size, root=tree.root_at(size))
        theirs = stated_in(note)._replace(size=size, root=root)
        if ours.ledger != theirs.ledger:
            raise self._lost(theirs)
        our_proof = merkle.consistency_proof(tree.nodes, size, tree.size)
        sides = [bound.down_to(size, ours.root, our_proof), Prefix(note).down_to(size, root, proof)]
        if ours.epoch == theirs.epoch:
            raise _proven(describe_fork(ours, theirs), self.proof_path, sides)
        # A new epoch says openly that history was lost, so its proof must not keep the monitor from going on.
        path = self.proof_path.with_suffix(f".epoch-{theirs.epoch}.jsonl")
        raise _proven(describe_fork(ours, theirs), path, sides, remedy=_how_to_accept(theirs))

    def _lost(self, signed: Checkpoint) -> Alarm:
        held = f"the {self.mirror.tree.size:,} lines of {self.mirror.place.origin}"
        return Alarm(f"{signed.origin} does not hold {held}", remedy=_how_to_accept(signed))

    async def _extension(self, note: str, signed: Checkpoint) -> Prefix | None:
        """What binds the checkpoint to the lines that are held, if any are."""
        size, root = self.mirror.tree.size, self.mirror.tree.root()
        proof = await self._proof(size, signed)
        self.compare(note, signed, size, proof)
        if signed.size < size:
            if signed.origin != self.mirror.place.origin:
                raise self._lost(signed)
            raise Outdated(f"it has {count(signed.size, 'line')}, and {size:,} were signed before")
        if size and not merkle.proves_consistency(proof, size, root, signed.size, signed.root):
            served = await self._served_root(size)  # a proof from a power of two leaves the old root out
            if merkle.proves_consistency(proof, size, served, signed.size, signed.root):
                self._compare_at(size, served, note, proof)
            raise Unsigned(f"the ledger does not prove that its {signed.size:,} lines extend its {size:,}")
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
            closed = (*mirror.place.closed, former) if former else ()
            mirror.place = replace(mirror.place, signed=held, closed=closed)
            try:
                mirror.index_again(origin)
            except Fault as fault:
                raise _proven(str(fault), self.proof_path, [held] if held else [], mirror.pages()) from None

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
                except Fault as fault:  # until the change is undone, the mirror holds the faulty lines
                    raise _proven(str(fault), self.proof_path, [prefix], mirror.pages()) from None
                cursor, skip = self._lines.place_after(len(lines))
                mirror.place = replace(mirror.place, signed=prefix, cursor=cursor, skip=skip, claims=claims)
        except Invalid:
            return False
        self._lines.skip += len(lines)
        return True


def _proven(
    cause: str, path: Path, sides: list[Prefix], pages: Iterable[list[bytes]] = (), remedy: str | None = None
) -> Alarm:
    try:
        write_proof(path, sides, pages)
    except OSError as error:
        return Alarm(cause, remedy=f"No proof could be written to {path} ({error.strerror}).")
    return Alarm(cause, path, remedy)


def _how_to_accept(signed: Checkpoint) -> str:
    return f"If you accept the loss, start the monitor with --accept {signed.origin}"
