"""Writing to chains: decide, append under the guard, and on a conflict catch up and decide again."""

import asyncio
import logging
import random
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import islice, takewhile

from attestream.transport.link import Link, Unreachable
from attestream_contracts.api.producer_reads import without_reason
from attestream_contracts.api.wire import Receipt, Rejection, Result
from attestream_contracts.chains.chain import Draft
from attestream_contracts.errors import Code, Refused
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import KIB, MAX_CARRIED_BYTES
from attestream_contracts.log.entry import Record
from attestream_contracts.log.kind import Facts
from attestream_contracts.log.sealing import salted
from attestream_contracts.log.subjects import (
    ChainName,
    cancel_subject,
    escape,
    producers_cancel_subject,
    settings_subject,
)
from attestream_contracts.namespaces.events import NamespaceConfigured
from attestream_contracts.runs.events import RunCancelRequested
from attestream_contracts.runs.fold import cancel_request
from attestream_contracts.runs.price_table import listed_rates
from attestream_contracts.times import format_time
from attestream_services.ledger.append_gate import AppendGate
from attestream_services.ledger.cache import Forgotten
from attestream_services.ledger.chains import Chains
from attestream_services.ledger.decisions import Decisions
from attestream_services.ledger.hold_guard import HoldGuard, needs_a_turn
from attestream_services.ledger.reads import Contents
from attestream_services.ledger.sealer import Seal, Sealer
from attestream_services.ledger.waiting import WaitingEvent
from attestream_services.runtime.jetstream.batches import Appender
from attestream_services.runtime.jetstream.blobs import ORPHAN_AGE_S, Blobs
from attestream_services.runtime.jetstream.log import Conflict, Log
from attestream_services.runtime.sealed.cipher import seal_object
from attestream_services.runtime.sealed.keys import Keys
from attestream_services.runtime.sealed.opener import Opener

log = logging.getLogger(__name__)

MAX_COMMITS_IN_FLIGHT = 256
MAX_COMMIT_EVENTS = 2000
LONG_DRAFT_EVENTS = 8
MAX_ATTEMPTS = 50
MAX_UNCONFIRMED_ATTEMPTS = 2
MAX_BACKOFF_S = 0.02
MAX_COMMIT_BYTES = 700 * KIB
"""With large fields. In Base64, as the broker gives a single message, that is still under 1 MiB."""


def _check_blobs_are_recent(decided: Decisions) -> None:
    """An object that waits too long for its entry goes as an orphan. Half the time is left for clock skew."""
    earliest = time.time() - ORPHAN_AGE_S / 2
    if any(begun < earliest for event, _ in decided.admitted for begun in event.uploaded.values()):
        raise Refused(Code.OVERLOADED, "storing the attachments took too long; try again")


def _notices_of(name: ChainName, record: Record) -> Iterator[tuple[str, bytes]]:
    """A lost one is made up for: by a run's next receipt, and by the SDK asking for settings again."""
    match record.event:
        case RunCancelRequested() as event:
            request = cancel_request(record, event)
            yield cancel_subject(name.namespace, name.id), encode(request)
            yield producers_cancel_subject(name.namespace, escape(name.id)), encode(without_reason(request))
        case NamespaceConfigured() as change:
            yield settings_subject(name.namespace), encode(change)


class Writer:
    """One task for each chain with waiting events. The broker syncs once for each message, so
    whatever gathers while a commit is under way goes into the next one together."""

    def __init__(self, link: Link, keys: Keys, contents: Contents, *, notary_nearby: bool) -> None:
        self._link, self._log, self._blobs, self._contents = link, Log(link), Blobs(link), contents
        self._opener, self._sealer = Opener(link, keys), Sealer(keys)
        self.chains = Chains(self._log, self._opener)
        link.on_lost.add(self._sealer.forget)
        self.gate = AppendGate(link, self._forget_chains, notary_nearby=notary_nearby)
        self._holds, self._appender = HoldGuard(link), Appender(link)
        self._waiting: dict[ChainName, deque[WaitingEvent]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._in_flight = asyncio.Semaphore(MAX_COMMITS_IN_FLIGHT)
        self._sending_order = asyncio.Lock()

    def _forget_chains(self) -> None:
        """An operator has put a log back or accepted its loss, so what was known of it holds no longer."""
        self.chains = Chains(self._log, self._opener)
        self._sealer.forget()

    def submit(self, name: ChainName, events: Sequence[WaitingEvent]) -> asyncio.Future[None]:
        """Queue events of one chain. The future is done when each has its result."""
        if name not in self._waiting:
            self._waiting[name] = deque()
            task = asyncio.create_task(self._write(name))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._waiting[name].extend(events)
        done = events[-1].settled = asyncio.get_running_loop().create_future()
        return done

    async def _write(self, name: ChainName) -> None:
        waiting = self._waiting[name]
        while waiting:
            if len(waiting) >= LONG_DRAFT_EVENTS:
                await self._let_others_send()
            if needs_a_turn(waiting[0].sent):
                results = await self._answer_in_turn(name, waiting[0])
            else:
                async with self._in_flight:
                    others = takewhile(lambda event: not needs_a_turn(event.sent), waiting)
                    results = await self._answer(name, list(islice(others, MAX_COMMIT_EVENTS)))
            for result in results:
                event = waiting.popleft()
                if event.uploaded:
                    await self._remove_unused_blobs(event, result)
                event.settle(result)
        del self._waiting[name]

    async def _let_others_send(self) -> None:
        """Let the last chain's commit leave first, so that the broker syncs it while this one is decided."""
        async with self._sending_order:
            await asyncio.sleep(0)

    async def _answer_in_turn(self, name: ChainName, event: WaitingEvent) -> Sequence[Result]:
        try:
            async with self._holds.turn(event.sent) as event.turn:
                return await self._answer(name, [event])
        except Refused as refusal:
            return [Rejection(refusal.error)]

    async def _answer(self, name: ChainName, events: list[WaitingEvent]) -> Sequence[Result]:
        try:
            with suppress(Forgotten):  # the second time, the chain is read from the broker
                return await self._transact(name, events)
            return await self._transact(name, events)
        except Refused as refusal:
            return [Rejection(refusal.error)] * len(events)
        except Exception:
            log.exception("failed to write to %r", name)
            failure = Refused(Code.INTERNAL, "the ledger failed; its log says why")
            return [Rejection(failure.error)] * len(events)

    async def _transact(self, name: ChainName, events: list[WaitingEvent]) -> list[Result]:
        chains = await self._chains_for(name)
        chain, fresh, unconfirmed = chains.cache.get(name), False, 0
        refused: list[Seal] = []
        for attempt in range(MAX_ATTEMPTS):
            settings, now = await chains.settings(name.namespace), format_time(datetime.now(UTC))
            seal = await self._sealer.begin(chain, now, settings)
            decided = Decisions(Draft(chain, now, seal.salt), chains, self._log, self._contents, self._holds)
            await decided.take(events, Facts(settings, listed_rates=partial(listed_rates, now), now=now))
            # A commit that passes the guard proves that the cache was current. Refusing, or storing
            # an attachment, on the word of the cache alone could be wrong.
            if not fresh and (not decided.admitted or decided.attachments):
                chain, fresh = await chains.fresh(name), True
                if chain.position != decided.draft.base.position:
                    continue
                if not (decided.admitted or chain.position):
                    await chains.check_unbegun(name)
            try:
                position = await self._commit(decided, seal)
                for earlier in refused:  # a secure delete is dear, and what shares this key goes with it
                    if not (seal.items and seal.series.key_id == earlier.series.key_id):
                        await earlier.withdraw(self._link)
                return decided.results(position)
            except Conflict:
                refused.append(seal)
                if attempt > 1:
                    await asyncio.sleep(random.uniform(0, MAX_BACKOFF_S))
            except Unreachable:  # a timeout means unknown: the next draft finds the ids if they landed
                if (unconfirmed := unconfirmed + 1) == MAX_UNCONFIRMED_ATTEMPTS:
                    raise
            chains = await self._chains_for(name)
            chain, fresh = await chains.fresh(name), True
        raise Refused(Code.OVERLOADED, "other writers kept moving this chain; try again")

    async def _chains_for(self, name: ChainName) -> Chains:
        if name.kind == "epoch":  # its entry opens the gate, and must not trip over what the cache has seen
            return Chains(self._log, self._opener)
        await self.gate.check(name.namespace)
        return self.chains

    async def _commit(self, decided: Decisions, seal: Seal) -> int:
        draft, name = decided.draft, decided.draft.base.name
        if not decided.admitted:
            return draft.base.position
        message, has_content = bytes(draft.payload), bool(draft.contents or decided.attachments)
        if has_content:
            await self._seal(decided, seal)
            message += await seal.trailer(self._link)
        if turn := decided.admitted[0][0].turn:
            turn.check()
        try:
            append = (self._log if turn else self._appender).append  # a turn must not run out in a queue
            position = await append(name.log_subject, message, draft.base.position)
        except Unreachable:
            if turn:
                turn.in_doubt = True
            for event, record in decided.admitted:
                event.unconfirmed += (record.hash,)
            raise
        if has_content:
            self._sealer.note_stored(seal, position)
        draft.chain.position = position
        decided.chains.cache.remember(draft.chain)
        for _, record in decided.admitted:
            for notice in _notices_of(name, record):
                with suppress(Unreachable):
                    await self._link.publish(*notice)
        return position

    async def _seal(self, decided: Decisions, seal: Seal) -> None:
        """Large fields travel in the commit if they fit once compressed, as a repeated history does."""
        draft, events = decided.draft, [event for event, _ in decided.admitted if event.sent.attachments]
        carries = 0 < decided.large_bytes <= MAX_CARRIED_BYTES
        if carries:
            large = (event.stored(field) for event in events for field in sorted(event.sent.large))
            carries = (
                seal.close([*draft.contents, *map(salted, large)]) + len(draft.payload) <= MAX_COMMIT_BYTES
            )
        if not carries:
            seal.close(draft.contents)
        for event in events:
            await self._store_blobs(event, seal, event.sent.large if carries else frozenset())
        if events:
            _check_blobs_are_recent(decided)

    async def _store_blobs(self, event: WaitingEvent, seal: Seal, carried: frozenset[str]) -> None:
        # Before the entry, so that no entry ever names an attachment that is not there.
        key_id, cipher = seal.series[:2]
        is_under_this_key = event.uploaded_under == key_id  # an earlier attempt's key may be doomed
        for field, attachment in event.sent.attachments.items():
            if not is_under_this_key if field in event.uploaded else field not in carried:
                begun, sealed = (
                    time.time(),
                    seal_object(key_id, cipher, attachment.digest, event.stored(field)),
                )
                await self._blobs.put(event.sent.chain.namespace, attachment.digest, sealed)
                event.uploaded[field] = begun
        event.uploaded_under = key_id

    async def _remove_unused_blobs(self, event: WaitingEvent, result: Result) -> None:
        """An event that failed, or lost a race to its twin, leaves no copy that an erasure could not find."""
        unused = result.duplicate if isinstance(result, Receipt) else not event.unconfirmed
        for attachment in event.sent.attachments.values() if unused else ():
            try:
                await self._blobs.remove(event.sent.chain.namespace, attachment.digest)
            except Refused as refusal:
                log.warning(
                    "attachment %s belongs to no entry, and goes later: %s", attachment.digest, refusal
                )
