"""The log stream: guarded appends, and reads that notice a gap."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import NamedTuple
from uuid import uuid4

from nats.aio.msg import Msg

from attestream.transport.link import Link, Unreachable
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import MIB
from attestream_contracts.log.entry import Commit
from attestream_services.runtime.jetstream import api
from attestream_services.runtime.jetstream.streams import LOG

MAX_PULL_COMMITS = 1000
MAX_PULL_BYTES = 2 * MIB
MAX_PULLS_IN_A_BATCH = 3
MAX_EARLY_PULLS = 20
"""A server can hear that a consumer was made on another before it hears where to send its pulls."""
EARLY_PULL_WAIT_S = 0.02
PULL_EXPIRY_S = 2.0
CONSUMER_IDLE_S = 60
RAW_PAGE_BYTES = 4 * MIB
MAX_WALKED_COMMITS = 64
SECOND_LOOK_S = 2.0
"""Before nats-server 2.11, a new leader answers while it still applies what the last one acknowledged."""


class Batch(NamedTuple):
    commits: list[Commit]
    at_end: bool
    """Nothing else was waiting when the broker sent these."""


class Conflict(Exception):
    """Another writer has moved the chain."""


class Log:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def append(self, subject: str, payload: bytes, last_position: int) -> int:
        """Store a commit only if the subject's last one is at `last_position` (0: it has none)."""
        # No Nats-Msg-Id: a cluster can acknowledge a retry as a duplicate of a commit that lost its race.
        try:
            return await api.store(self._link, subject, payload, api.guard(last_position))
        except api.BrokerError as error:
            if error.number in api.WRONG_LAST_SEQUENCE:
                raise Conflict from None
            raise

    async def extend(self, commits: Sequence[tuple[str, bytes]], end: int) -> int:
        """Store payloads in order after `end`, as the log's only writer. Give the new end.

        It can be repeated after any failure: each commit is guarded by its position, so none is stored twice.
        """
        done = await self.end() - end
        if not 0 <= done <= len(commits):
            raise Conflict
        if done and await self.at(end + done) != Commit.stored(end + done, *commits[done - 1]):
            raise Conflict
        writes = (
            api.store(self._link, subject, payload, {"Nats-Expected-Last-Sequence": str(position)})
            for position, (subject, payload) in enumerate(commits[done:], end + done)
        )
        for outcome in await asyncio.gather(*writes, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        return end + len(commits)

    async def end(self) -> int:
        position: int = (await api.leader_info(self._link, LOG))["state"]["last_seq"]
        return position

    async def settled_end(self) -> int:
        """For a caller that would otherwise conclude that the log has lost its end."""
        if await api.is_replicated(self._link, LOG):
            await asyncio.sleep(SECOND_LOOK_S)
        return await self.end()

    async def at(self, position: int) -> Commit | None:
        """A commit that the caller has seen. None means that it is lost."""
        return await self._get(position, seq=position)

    async def last(self, subject: str, seen: int = 0) -> Commit | None:
        """If it lies before `seen`, where the caller has seen one, that one is lost."""
        return await self._get(seen, last_by_subj=subject)

    async def next(self, subject: str, after: int, *, seen: bool = False) -> Commit | None:
        return await self._get(int(seen), seq=after + 1, next_by_subj=subject)

    async def _get(self, at_least: int, **selector: str | int) -> Commit | None:
        commit = await api.get_message(self._link, LOG, **selector)
        if (commit.position if commit else 0) < at_least and await api.is_replicated(self._link, LOG):
            await self.settled_end()
            return await api.get_message(self._link, LOG, **selector)
        return commit

    async def read(self, subject: str, after: int, until: int) -> AsyncGenerator[list[Commit], None]:
        """The commits after one position and up to another, in batches."""
        # On a cluster, each consumer is agreed on and synced by all servers, and may land on a dead one.
        for _ in range(MAX_WALKED_COMMITS if await api.is_replicated(self._link, LOG) else 0):
            commit = await self.next(subject, after) if after < until else None
            if commit is None or commit.position > until:
                return
            yield [commit]
            after = commit.position
        async with aclosing(self.follow(subject, after, until, stops=True)) as batches:
            async for commits, at_end in batches:
                yield [commit for commit in commits if commit.position <= until]
                if at_end or (commits and commits[-1].position >= until):
                    return

    async def page(self, subject: str, after: int, until: int) -> tuple[list[Commit], int]:
        """The first few MiB of `read`, and the position that they reach. No consumer is left waiting."""
        page, size = [], 0
        async with aclosing(self.read(subject, after, until)) as batches:
            async for commits in batches:
                page += commits
                if (
                    size := size + sum(len(each.payload) + len(each.trailer) for each in commits)
                ) >= RAW_PAGE_BYTES:
                    return page, page[-1].position
        return page, until

    async def follow(
        self, subject: str, after: int, end: int = 0, *, stops: bool = False
    ) -> AsyncGenerator[Batch, None]:
        """Every commit after a position, in order and for ever. Raises `Unreachable` rather than skip one.

        The consumer is disposable and takes no acknowledgements. With a durable one, a redelivery
        arrives after later messages, and a reader that skips what is below its cursor loses it.
        No batch is `at_end` while a commit up to `end` is still to come. With `stops`, the caller
        wants none beyond `end`.
        """
        consumer, owed = Consumer(self._link, end if stops else sys.maxsize), False
        try:
            replicated = await api.is_replicated(self._link, LOG)
            idle = await consumer.open(subject, after) == 0
            while True:
                commits, at_end = Batch([], at_end=True) if idle else await consumer.next_batch()
                commits, idle = [commit for commit in commits if commit.position > after], False
                if commits:
                    after, owed = commits[-1].position, False
                # The consumer lives on any replica, and knows only as much of the log as that does.
                if replicated and at_end and (after < end or not commits):
                    if owed:
                        raise Unreachable("the server that the log is read from has fallen behind; try again")
                    owed = await self.next(subject, after) is not None
                yield Batch(commits, at_end and not owed)
        finally:
            await consumer.close()


def _commit_lost() -> Unreachable:
    return Unreachable("a commit was lost on its way from the broker; try again")


class Consumer:
    """A disposable pull consumer, which notices a commit that is lost on its way.

    It asks for just what waits, or else for one commit. Between batches no pull is then open, and a
    reader that pauses is not woken for each commit.
    """

    def __init__(self, link: Link, until: int) -> None:
        self._link, self._until = link, until
        self._name = uuid4().hex
        self._inbox = link.connection.new_inbox()
        self._arrived: list[Msg] = []
        self._wake = asyncio.Event()
        self._lost = False
        self._delivered = self._early_pulls = 0
        self._waiting = self._pulled = self._asked_for = 0

    async def open(self, subject: str, after: int) -> int:
        """Give the number of commits that wait."""
        self._position = after
        self._link.on_lost.add(self._on_lost)
        self._subscription = await self._link.connection.subscribe(self._inbox, cb=self._on_message)
        config = {
            "name": self._name,
            "filter_subject": subject,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": after + 1,
            "ack_policy": "none",
            "mem_storage": True,
            "num_replicas": 1,
            "inactive_threshold": CONSUMER_IDLE_S * 10**9,
        }
        info = await api.call(
            self._link, f"CONSUMER.CREATE.{LOG}.{self._name}", {"stream_name": LOG, "config": config}
        )
        self._waiting = int(info["num_pending"])
        return self._waiting

    async def close(self) -> None:
        self._link.on_lost.discard(self._on_lost)
        with suppress(Exception):  # whatever is left, the broker removes once it has been idle
            await self._subscription.unsubscribe()
            await self._link.publish(f"$JS.API.CONSUMER.DELETE.{LOG}.{self._name}", b"", reply=self._inbox)

    async def next_batch(self) -> Batch:
        commits: list[Commit] = []
        for _ in range(MAX_PULLS_IN_A_BATCH):
            more, at_end = await self._receive()
            commits += more
            if at_end or self._asked_for or self._pulled == MAX_PULL_COMMITS or self._position >= self._until:
                break
        return Batch(commits, at_end)

    async def _receive(self) -> Batch:
        if not self._asked_for:
            await self._pull()
        try:
            async with asyncio.timeout(2 * PULL_EXPIRY_S):
                await self._wake.wait()
        except TimeoutError:
            await self._explain_silence()
        if self._lost:
            raise Unreachable("the connection to the broker was lost during a read of the log; try again")
        messages, self._arrived = self._arrived, []
        self._wake.clear()
        commits, at_end = [], False
        for message in messages:
            if message.reply:
                commit, at_end = self._commit(message)
                commits.append(commit)
            else:
                at_end = self._end_pull(message) or at_end
        return Batch(commits, at_end)

    async def _pull(self) -> None:
        if self._early_pulls and not self._delivered:
            await asyncio.sleep(EARLY_PULL_WAIT_S)
        self._pulled = self._asked_for = max(
            min(self._waiting, self._until - self._position, MAX_PULL_COMMITS), 1
        )
        pull = {"batch": self._pulled, "expires": int(PULL_EXPIRY_S * 10**9)}
        if self._pulled > 1:
            pull["max_bytes"] = MAX_PULL_BYTES
        await self._link.publish(
            f"$JS.API.CONSUMER.MSG.NEXT.{LOG}.{self._name}", encode(pull), reply=self._inbox
        )

    async def _explain_silence(self) -> None:
        """A pull whose commits fill its bytes exactly ends without a word. Any other silence is a loss."""
        info = await api.call(self._link, f"CONSUMER.INFO.{LOG}.{self._name}")
        if self._arrived:
            return
        if info["delivered"]["consumer_seq"] != self._delivered:
            raise _commit_lost()
        self._asked_for = 0

    def _commit(self, message: Msg) -> tuple[Commit, bool]:
        # `message.metadata` says the same, more slowly. A longer form also names a domain and an account.
        tokens = message.reply.split(".")
        deliveries, position, number, _, waiting = map(int, tokens[4:9] if len(tokens) == 9 else tokens[6:11])
        self._delivered += 1
        self._asked_for -= 1
        if number != self._delivered or deliveries != 1:
            raise _commit_lost()
        self._waiting, self._position = waiting, position
        return Commit.stored(position, message.subject, message.data), waiting == 0

    def _end_pull(self, status: Msg) -> bool:
        """Whether the pull ended because nothing came, and not because it was full."""
        headers = status.headers or {}
        if headers.get("Status") == "503" and not self._delivered and self._early_pulls < MAX_EARLY_PULLS:
            self._early_pulls, self._asked_for = self._early_pulls + 1, 0
            return False
        unserved = headers.get("Nats-Pending-Messages")
        if unserved == "0":  # it trails the last commit of a full pull, so the next may have begun
            return False
        if unserved != str(self._asked_for):  # a commit was lost, or the consumer is gone
            raise Unreachable(f"the broker ended a read of the log ({headers.get('Description')}); try again")
        nothing_came, self._asked_for = self._asked_for == self._pulled, 0
        return nothing_came and headers.get("Status") == "408"

    async def _on_message(self, message: Msg) -> None:
        self._arrived.append(message)
        self._wake.set()

    def _on_lost(self) -> None:
        self._lost = True
        self._wake.set()
