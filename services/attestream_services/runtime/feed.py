"""Keeping a projection's store up with the log, and telling readers when it has got far enough."""

import asyncio
import logging
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any

import msgspec
from more_itertools import constrained_batches

from attestream.transport.link import Link, Unreachable
from attestream_contracts.api.queries import LATEST, Query
from attestream_contracts.api.wire import Namespaces, Notice, Status, read_position
from attestream_contracts.errors import Code, Refused
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import KIB, MAX_WAIT_S
from attestream_contracts.log.entry import Commit
from attestream_contracts.log.subjects import admin_subject, view_subject
from attestream_projections.store import Store, fingerprint, is_damage, is_disk_fault, is_disk_full
from attestream_services.runtime.sealed.master import NoMasterKey
from attestream_services.runtime.service import RETRY_WAIT_S, Service
from attestream_services.runtime.shared_log import SharedLog, in_thread

log = logging.getLogger(__name__)

MAX_FOLD_COMMITS = 500
"""Bounds a transaction, and so a notice: it stays well inside one message."""
MAX_FOLD_BYTES = 256 * KIB
"""Bounds how long a transaction keeps the host's other projectors from answering."""
_BREATH_S = 0.001
"""An answer takes several turns of the event loop, so one turn between two transactions is too little."""
MAX_PURGING_SHARE = 0.1
"""Of the time. A purge rewrites the whole store, so erasures gather while it rests."""
FAULT_WAIT_S = 1.0
PEER_WAIT_S = 2.0
STEP_RETRY_S = 0.5
HELD_UP_S = 30.0
_CANCEL_WAIT_S = 0.02


class Diverged(Exception):
    pass


async def _in_transactions(commits: list[Commit]) -> AsyncIterator[Sequence[Commit]]:
    parts = constrained_batches(commits, MAX_FOLD_BYTES, MAX_FOLD_COMMITS, lambda it: it.size, strict=False)
    for number, part in enumerate(parts):
        if number:
            await asyncio.sleep(_BREATH_S)
        yield part


class Feed:
    def __init__(self, link: Link, store: Store, shared: SharedLog) -> None:
        self._link, self._store, self._shared, self._log = link, store, shared, shared.log
        self._name = store.projection.name
        self._reached: int | None = None
        """None until the store has caught up, and again after a fault: the log may be another by then."""
        self._written_until: int | None = None
        """While the files of a transaction are being written: the position before it."""
        self._fault: Exception | None = None
        self._moved = asyncio.Event()
        self._following: asyncio.Task[None] | None = None
        self._doubted = False
        self._next_purge = 0.0
        self.readings = 0
        """How often the store has been emptied. What was learnt from it before holds no longer."""

    @property
    def caught_up(self) -> bool:
        return self._reached is not None

    @property
    def _problem(self) -> str | None:
        return (str(self._fault) or repr(self._fault)) if self._fault else None

    async def run(self) -> None:
        while True:
            self._following = asyncio.create_task(self._follow_through_faults())
            try:
                await asyncio.wait([self._following])
            finally:
                self._following.cancel()
            while True:
                try:
                    self.start_over()
                    break
                except (sqlite3.Error, OSError) as fault:
                    await self._report_and_pause(fault)

    def start_over(self) -> None:
        self._reached = self._fault = None
        self.readings += 1
        self._store.open()
        self._store.reset()
        log.info("%s is being rebuilt from the log", self._name)

    async def rebuild(self) -> None:
        """Return once the store is empty. It is emptied only after the follower has ended."""
        reading = self.readings
        while self._following and reading == self.readings:
            self._following.cancel()  # more than once, because nats-py can swallow a cancellation
            await asyncio.sleep(_CANCEL_WAIT_S)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around whatever uses the store. If that finds it damaged, it is rebuilt."""
        reading = self.readings
        try:
            yield
        except (sqlite3.DatabaseError, msgspec.DecodeError, UnicodeDecodeError) as fault:
            # A row that does not decode may be a fault of ours, which no second rebuild would mend.
            if not is_damage(fault) and (self._doubted or is_disk_fault(fault)):
                raise
            self._doubted |= not is_damage(fault)
            if self._following and reading == self.readings:
                log.error("the store of %s is damaged (%s)", self._name, fault)
                self._reach(None)
                self._following.cancel()
            message = f"the store of {self._name} was damaged, and is being rebuilt from the log; try again"
            raise Refused(Code.BEHIND, message) from None

    async def _follow_through_faults(self) -> None:
        """Returns if the store is damaged."""
        while True:
            try:
                await self._follow()
            except NoMasterKey as fault:
                await self._report_and_pause(fault)
            except Refused:  # the broker is away, or has no stream yet
                self._reach(None)
                await asyncio.sleep(RETRY_WAIT_S)
            except Exception as fault:  # whatever it is, the host's other projectors go on
                if is_damage(fault):
                    log.error("the store of %s is damaged (%s)", self._name, fault)
                    return
                await self._report_and_pause(fault)

    async def _report_and_pause(self, fault: Exception) -> None:
        before, self._fault = self._problem, fault
        if self._problem != before:
            expected = isinstance(fault, Diverged | NoMasterKey | sqlite3.Error | OSError)
            log.error("%s has stopped: %s", self._name, self._problem, exc_info=not expected)
        self._reach(self._reached if is_disk_fault(fault) else None)  # what it holds is still true
        await asyncio.sleep(FAULT_WAIT_S)

    async def _follow(self) -> None:
        end, reminded = await self._log.end(), False
        await self.before_following()
        async with aclosing(self._shared.follow(self._store.cursor.position, end)) as batches:
            async for commits, at_end in batches:
                async for part in _in_transactions(commits):
                    await self._announce(await self._fold(part))
                if commits:
                    self._fault = None
                else:
                    await self._store.settle()  # what could not be written before
                if at_end or self._store.cursor.position >= end:
                    self._fault = None
                    if not reminded:  # whatever ended the last following may have cost a notice
                        await self._announce(self._store.reminders())
                        reminded = True
                    self._reach(max(end, self._store.cursor.position))
                if self._store.cursor.unpurged and self.caught_up and monotonic() >= self._next_purge:
                    await self._purge()

    async def _purge(self) -> None:
        began = monotonic()
        await self._store.purge(in_thread)
        self._next_purge = began + (monotonic() - began) / MAX_PURGING_SHARE

    async def catch_up(self) -> None:
        """To the log's present end, and without notices."""
        end = await self._log.end()
        await self.before_following()
        async with aclosing(self._shared.follow(self._store.cursor.position, end)) as batches:
            async for commits, at_end in batches:
                async for part in _in_transactions(commits):
                    await self._fold(part)
                if at_end or self._store.cursor.position >= end:
                    return

    async def before_following(self) -> None:
        self._store.open()
        if not await self.holds_cursor():
            raise Diverged(
                f"the log no longer holds the commit that {self._name} read at position "
                f"{self._store.cursor.position}, so the broker has lost or changed history. Run `attestream "
                f"chain verify`; `attestream rebuild {self._name}` accepts the log as it is now"
            )

    async def holds_cursor(self) -> bool:
        cursor = self._store.cursor
        if not cursor.position:
            return True
        commit = await self._log.at(cursor.position)
        return commit is not None and fingerprint(commit) == cursor.fingerprint

    async def _fold(self, commits: Sequence[Commit]) -> dict[str, Notice]:
        self._written_until = self._store.cursor.position
        try:
            notices = self._store.fold(commits, self._store.lost_before(commits))
            await self._store.settle()
        finally:
            self._written_until = None
        return notices

    async def _announce(self, notices: dict[str, Notice]) -> None:
        for namespace, notice in notices.items():
            with suppress(Unreachable):  # the next notice names this one, so subscribers can tell
                await self._link.publish(view_subject(namespace, self._name), encode(notice))

    def _reach(self, position: int | None) -> None:
        self._reached = position
        self._moved.set()
        self._moved = asyncio.Event()

    async def wait_for(self, after: str | None) -> None:
        position = await self._log.end() if after == LATEST else read_position(after or "0")
        try:
            async with asyncio.timeout(MAX_WAIT_S):
                while self._reached is None or self._reached < position:
                    if self._fault:
                        message = f"the {self._name} projector has stopped: {self._problem}"
                        raise storage_refusal(self._fault, message)
                    self._shared.hurry()
                    await self._moved.wait()
        except TimeoutError:
            raise Refused(
                Code.BEHIND, f"{self._name} has not caught up with the log within {MAX_WAIT_S:g} s; try again"
            ) from None

    async def answer(self, namespace: str, query: Query[Any]) -> object:
        await self.wait_for(query.after)
        with self.reading():
            return await self._store.answer(namespace, query)

    async def status(self) -> Status:
        end = await self._log.end()
        cursor, problem, stuck = (
            self._store.cursor,
            self._problem,
            isinstance(self._fault, Diverged | NoMasterKey),
        )
        ready = self.caught_up and not problem
        reached = cursor.position if self._written_until is None else self._written_until
        purged = min(reached, cursor.unpurged - 1) if cursor.unpurged else reached
        return Status(ready, problem, reached, end, cursor.left_out, needs_operator=stuck, purged=purged)

    def attach(self, service: Service, namespaces_held: Callable[[], list[str]]) -> None:
        """Give a service the work and the routes that every follower of the log has."""
        service.work.append(self.run)

        @partial(service.on_admin, every_instance=True)
        async def rebuild() -> Status:
            """Empties the store, to fold it again from the log. Every instance does so."""
            await self.rebuild()
            return await service.status()

        @partial(service.on_admin, every_instance=True)
        async def purged() -> Status:
            """The status of every instance, since each has files of its own that an erasure must reach."""
            return await service.status()

        @service.on_admin
        async def namespaces() -> Namespaces:
            """The namespaces of which the store holds something."""
            await self.wait_for(LATEST)
            with self.reading():
                return Namespaces(namespaces_held())

    async def repeat(self, doing: str, step: Callable[[], Awaitable[bool | None]], pause_s: float) -> None:
        """Take a step on the store again and again, with a pause unless it says that more is waiting."""
        warn_at = monotonic() + HELD_UP_S
        while True:
            try:
                with self.reading():
                    more = self._store.is_open and await step()
                await asyncio.sleep(0 if more else pause_s)
                warn_at = monotonic() + HELD_UP_S
            except (Refused, sqlite3.DatabaseError) as fault:
                if monotonic() > warn_at:
                    log.warning("%s is held up: %s", doing, fault)
                    warn_at = monotonic() + HELD_UP_S
                await asyncio.sleep(STEP_RETRY_S)


def storage_refusal(fault: Exception, message: str) -> Refused:
    return Refused(Code.STORAGE_FULL, message) if is_disk_full(fault) else Unreachable(message)


async def catch_up_behind_peers(link: Link, store: Store, feed: Feed) -> None:
    """Sends no notice: the peers have announced all of this. Alone, it returns at once."""
    name = store.projection.name
    try:
        answer = await link.request(admin_subject(name, "status"), b"", silence_s=PEER_WAIT_S)
    except Refused:
        return
    if not msgspec.json.decode(answer.payload, type=Status).ready:
        return
    log.info("another %s is serving, so this one catches up before it takes reads", name)
    with suppress(Diverged, NoMasterKey, sqlite3.DatabaseError, OSError):  # the feed meets these again
        await feed.catch_up()
