"""Gathering the signed part of evidence: a checkpoint, a manifest, and with witnesses a claim."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from datetime import UTC, datetime
from typing import Any, TypeVar

from more_itertools import constrained_batches
from msgspec.structs import replace

from attestream.transport.client import Client
from attestream.transport.link import Unreachable
from attestream.transport.reading import read_pages
from attestream_contracts.api import queries
from attestream_contracts.claims.events import LabelQuery
from attestream_contracts.errors import Code, Refused
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import KIB, MAX_MESSAGE_BYTES, MIB
from attestream_contracts.proof.checkpoint import VerifierKey, read_key, stated_in
from attestream_contracts.proof.completeness import Trust
from attestream_contracts.proof.evidence import (
    MAX_EXCERPTS,
    Attested,
    ClaimProof,
    Excerpt,
    Included,
    NotProven,
    Related,
)
from attestream_contracts.proof.policy import Policy
from attestream_contracts.proof.witnessing import Cosigned
from attestream_contracts.times import format_time, to_datetime

PAGE_ENTRIES = 1000
PIECE_BYTES = MIB
"""Every piece of a file but the last is at least this large."""
WITNESS_WAIT_S = 20.0

AttestedT = TypeVar("AttestedT", bound=Attested)


async def served_keys(client: Client, namespace: str) -> list[VerifierKey]:
    return [read_key(text) for text in (await client.ask(namespace, queries.GetKeys())).keys]


class Vouching:
    """For one file. Unless it `claims`, and the namespace has witnesses, nothing is appended to the log."""

    def __init__(
        self, client: Client, namespace: str, policy: Policy | None = None, *, claims: bool = True
    ) -> None:
        self.client, self.namespace, self._policy, self._claims = client, namespace, policy, claims
        self.problem: str | None = None
        """Why the file falls short of what the namespace's witnesses could vouch for."""
        self._bounds: tuple[str | None, str | None] = None, None

    async def trust(self) -> Trust:
        return Trust(await served_keys(self.client, self.namespace), self._policy)

    async def _is_witnessed(self) -> bool:
        if self._claims:
            self._claims = bool((await self.client.ask(self.namespace, queries.GetWitnesses())).witnesses)
        return self._claims

    async def _cosigned(self, **search: Any) -> Cosigned:
        policy = str(self._policy) if self._policy else None
        query = queries.GetCosigned(policy=policy, wait=WITNESS_WAIT_S, **search)
        return await self.client.ask(self.namespace, query)

    async def _needed(self, **search: Any) -> str | None:
        found = await self._cosigned(**search)
        self.problem = self.problem or found.problem
        return found.checkpoint

    async def bounded(self, query: LabelQuery) -> LabelQuery:
        """With the sizes of the log before and after its period. A period that has not ended has no end."""
        if not await self._is_witnessed():
            return replace(query, end=0)
        if query.until and to_datetime(query.until) > datetime.now(UTC):
            query = replace(query, until=None)
        opening = (await self._cosigned(before=query.since)).checkpoint if query.since else None
        closing = await self._needed(since=query.until) if query.until else None
        self._bounds = opening, closing
        start, end = (stated_in(each).size if each else None for each in self._bounds)
        return replace(query, start=start or 0, end=0 if query.until and not closing else end)

    async def attested(self, query: queries.Attesting[AttestedT]) -> tuple[AttestedT, ClaimProof | None]:
        own = await self._newest() if await self._is_witnessed() else None
        attested = await self.client.ask(self.namespace, replace(query, checkpoint=own))
        if own is None or attested.claim is None:
            return attested, None
        covering = await self._needed(size=attested.claimed_by)
        if covering is None:
            return replace(attested, checkpoint=own), None
        (included,) = await anext(self.pages([(attested.claim, 1)], stated_in(covering).size))
        related = [each and await self._related(each, own) for each in self._bounds]
        proof = ClaimProof(included, await self._related(covering, own), *(each or None for each in related))
        return replace(attested, checkpoint=own), proof

    async def _newest(self) -> str | None:
        """A checkpoint that covers every write so far, cosigned now if the clocks agree on when that is."""
        now = format_time(datetime.now(UTC).replace(microsecond=0))
        signed = await self.client.ask(self.namespace, queries.GetCheckpoint(after=queries.LATEST))
        size = stated_in(signed.checkpoint).size
        found = await self._cosigned(size=size, since=now)
        if found.checkpoint is None:
            return await self._needed(size=size)
        self.problem = self.problem or found.problem
        return found.checkpoint

    async def _related(self, note: str, own: str) -> Related:
        old, new = sorted(stated_in(each).size for each in (note, own))
        if not old:
            return Related(note, [])
        found = await self.client.ask(self.namespace, queries.GetConsistency(old_size=old, size=new))
        return Related(note, found.hashes)

    async def pages(self, excerpts: Iterable[Excerpt], size: int) -> AsyncIterator[list[Included]]:
        """Nothing of what the log lacks: the checks then say what that breaks."""
        room = MAX_MESSAGE_BYTES - KIB
        for batch in constrained_batches(excerpts, room, MAX_EXCERPTS, lambda each: len(encode(each)) + 1):
            query = queries.ListExcerpts(excerpts=batch, size=size, limit=PAGE_ENTRIES)
            async for page in read_pages(self.client, self.namespace, query):
                if page.entries:
                    yield page.entries

    async def pieces(self, texts: AsyncIterator[bytes], what: str) -> AsyncGenerator[bytes, None]:
        """A file, cut between texts. A small one is one piece, and so is refused before any is written."""
        piece = bytearray()
        try:
            async for text in texts:
                if len(piece) >= PIECE_BYTES:
                    yield bytes(piece)
                    piece.clear()
                piece += text
        except NotProven as fault:
            if self._policy and fault.check in ("checkpoint", "claim", "period", "stale"):
                cause = f" ({self.problem})" if self.problem else ""
                raise Unreachable(f"{what} cannot be proven under the policy, as {fault}{cause}") from None
            message = f"{what} cannot be proven, as {fault}; run `attestream chain verify`"
            raise Refused(Code.CHAIN_DAMAGED, message) from None
        yield bytes(piece)
