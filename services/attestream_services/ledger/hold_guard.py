"""Refusing an erasure of what is held.

A hold and an erasure are on different chains, so no guard of the broker's orders them. They take turns
instead: an erasure that the log has after a hold was decided in sight of it, whichever ledgers took the two.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from attestream.transport.link import WANTS_PULSE, Link
from attestream_contracts.api.queries import LATEST, GetCovers, GetHolders, GetKnowledge, Query
from attestream_contracts.holds.cover import MAX_COVERED_CHAINS, held_refusal
from attestream_contracts.holds.events import HoldPlaced
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import MAX_PAGE_ITEMS
from attestream_contracts.log.erasure import ContentErased
from attestream_contracts.log.kind import Submission
from attestream_contracts.log.subjects import holds_log, query_subject
from attestream_contracts.namespaces.erasure import in_batches
from attestream_contracts.namespaces.events import AttachmentErased
from attestream_contracts.spans.decide import chain_of_run
from attestream_services.runtime.jetstream.log import Log
from attestream_services.runtime.jetstream.turns import Turn, take_turn

MAX_TURNS = 64
"""Of each side at once. They are counted apart, so that waiting for a projector holds up no other event."""

AnswerT = TypeVar("AnswerT")
_Covered = dict[str, list[str]]


def needs_a_turn(sent: Submission) -> bool:
    return type(sent.event) in (HoldPlaced, ContentErased, AttachmentErased)


class HoldGuard:
    def __init__(self, link: Link) -> None:
        self._link, self._log = link, Log(link)
        self._turns = {side: asyncio.Semaphore(MAX_TURNS) for side in ("hold", "erase")}
        self._asking = asyncio.Lock()
        self._next_question: dict[str, tuple[set[str], asyncio.Task[_Covered]]] = {}

    @asynccontextmanager
    async def turn(self, sent: Submission) -> AsyncIterator[Turn]:
        side, other = ("hold", "erase") if isinstance(sent.event, HoldPlaced) else ("erase", "hold")
        async with self._turns[side], take_turn(self._link, sent.chain.namespace, side, other) as turn:
            yield turn

    async def check(self, sent: Submission) -> None:
        """In its turn. Once a namespace has had a hold, nothing is erased while the projectors are away."""
        namespace = sent.chain.namespace
        if isinstance(sent.event, HoldPlaced) or not await self._log.last(holds_log(namespace)):
            return
        subjects = [sent.chain.subject]
        if isinstance(sent.event, AttachmentErased):
            subjects = await self._holders(namespace, sent.event.digests)
        through = sent.event.through if isinstance(sent.event, ContentErased) else None
        for subject in [each for each in subjects if each.startswith("knowledge/")]:
            subjects += await self._proposers(namespace, subject, through)
        covered = await self._covered(namespace, subjects)
        if held := {subject: covered[subject] for subject in subjects if subject in covered}:
            raise held_refusal(held)

    async def _holders(self, namespace: str, digests: Iterable[str]) -> list[str]:
        subjects: set[str] = set()
        for batch in in_batches(digests):
            holders = await self._ask(namespace, GetHolders(digests=batch, every=True, after=LATEST))
            subjects.update(*holders.shared.values())
        return sorted(subjects)

    async def _proposers(self, namespace: str, subject: str, through: int | None) -> list[str]:
        """The chains of the runs whose proposals an erasure of this knowledge chain would take."""
        knowledge, runs = subject.partition("/")[2], set[str]()
        query = GetKnowledge(knowledge=knowledge, only="proposals", limit=MAX_PAGE_ITEMS, after=LATEST)
        while True:
            page = await self._ask(namespace, query)
            going = (it for it in page.proposals if not it.erased and it.seq <= (through or it.seq))
            runs.update(each.run for each in going if each.run)
            if page.next is None:
                return sorted(map(chain_of_run, runs))
            query = replace(query, cursor=page.next)

    async def _covered(self, namespace: str, subjects: Iterable[str]) -> _Covered:
        """Whatever gathers during one question shares the next, so a deep tree is walked once for many."""
        if namespace not in self._next_question:
            self._next_question[namespace] = set(), asyncio.create_task(self._ask_next(namespace))
        gathered, answer = self._next_question[namespace]
        gathered.update(subjects)
        return await answer

    async def _ask_next(self, namespace: str) -> _Covered:
        async with self._asking:
            covered: _Covered = {}
            for batch in in_batches(self._next_question.pop(namespace)[0], MAX_COVERED_CHAINS):
                covered |= (await self._ask(namespace, GetCovers(subjects=batch, after=LATEST))).covered
            return covered

    async def _ask(self, namespace: str, query: Query[AnswerT]) -> AnswerT:
        answer = await self._link.request(query_subject(namespace, query.name), encode(query), WANTS_PULSE)
        return msgspec.json.decode(answer.payload, type=query.answer)
