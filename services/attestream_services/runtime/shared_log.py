"""One consumer of the log, and one parse of each commit, for all the projectors of a process."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from attestream.transport.link import Link
from attestream_contracts.limits import MIB
from attestream_contracts.log.entry import Commit
from attestream_contracts.log.subjects import WHOLE_LOG
from attestream_projections.places import LogReader
from attestream_projections.projection import ParsedCommit
from attestream_services.runtime.jetstream.log import Batch, Log
from attestream_services.runtime.sealed.opener import Opener, new_opener

MAX_HELD_BYTES = 8 * MIB
"""A follower that is further behind the others than this goes on with a consumer of its own."""
MIN_HELD_BATCHES = 2
"""Kept although every follower has them, so that one which is catching up can join."""
MIN_PAUSE_S = 0.005
MAX_PAUSE_S = 0.2


class _Held(NamedTuple):
    after: int
    commits: list[Commit]
    at_end: bool
    size: int


class _Reading:
    """A consumer and its latest batches. It goes at the pace of its fastest follower."""

    def __init__(self, batches: AsyncGenerator[Batch, None], after: int, end: int) -> None:
        self.end, self.position = end, after
        self.cursors: dict[object, int] = {}
        """Where each of its followers is."""
        self.hurry = asyncio.Event()
        self._held: deque[_Held] = deque()
        self._wanted = asyncio.Event()
        self._next: asyncio.Future[Batch | Exception] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._read(batches))

    def covers(self, cursor: int) -> bool:
        start = self._held[0].after if self._held else self.position
        return start <= cursor <= self.position and not self.task.done()

    async def batch_after(self, cursor: int, end: int) -> Batch:
        if cursor == self.position:
            self._wanted.set()
            if isinstance(batch := await asyncio.shield(self._next), Exception):
                raise batch
            if not batch.commits:
                return batch
        for held in self._held:
            if held.after <= cursor < (last := held.commits[-1].position):
                # That the log ended here is old news to a follower that has since seen it end later.
                at_end = held.at_end and max(last, self.end) >= end
                return Batch([commit for commit in held.commits if commit.position > cursor], at_end)
        return Batch([], at_end=False)

    async def _read(self, batches: AsyncGenerator[Batch, None]) -> None:
        pause_s, gathered = MIN_PAUSE_S, 0
        try:
            async with aclosing(batches):
                await self._wanted.wait()
                async for commits, at_end in batches:
                    self._publish(Batch(list(map(ParsedCommit.of, commits)), at_end))
                    await self._wanted.wait()
                    gathered += len(commits)
                    if at_end and commits:
                        # Longer for as long as several commits gather. So a quiet log is shown at once.
                        pause_s = min(2 * pause_s, MAX_PAUSE_S) if gathered > 1 else MIN_PAUSE_S
                        gathered = 0
                        await self._pause(pause_s)
                    if not self.cursors:  # nats-py can swallow a cancellation
                        return
        except Exception as error:
            self._next.set_result(error)

    def _publish(self, batch: Batch) -> None:
        if commits := batch.commits:
            self._held.append(
                _Held(self.position, commits, batch.at_end, sum(commit.size for commit in commits))
            )
            self.position = commits[-1].position
        slowest = min(self.cursors.values(), default=self.position)
        while len(self._held) > 1 and (
            sum(held.size for held in self._held) > MAX_HELD_BYTES
            or (len(self._held) > MIN_HELD_BATCHES and self._held[1].after <= slowest)
        ):
            self._held.popleft()
        self._wanted.clear()
        self._next.set_result(batch)
        self._next = asyncio.get_running_loop().create_future()

    async def _pause(self, seconds: float) -> None:
        """A transaction has a fixed cost, so commits are left to gather. A reader that waits ends that."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.hurry.wait()
        self.hurry.clear()


class SharedLog:
    """Followers at the same place share a consumer.

    One that fails, falls behind or is rebuilt reads with its own, until it is level with the others again.
    """

    def __init__(self, link: Link, master_path: Path | None = None) -> None:
        """Without a master key, its commits come without their content."""
        self.log, self._link, self._master_path = Log(link), link, master_path
        self.reader = LogReader(partial(self._fetch, self._new_opener()))
        self._readings: list[_Reading] = []

    async def follow(self, after: int, end: int) -> AsyncGenerator[Batch, None]:
        """As `Log.follow` of the whole log."""
        follower = object()
        try:
            yield Batch([], at_end=False)  # a store that is up to date need not wait for the next commit
            while True:
                batch = await self._join(follower, after, end).batch_after(after, end)
                yield batch
                after = batch.commits[-1].position if batch.commits else after
        finally:
            self._leave(follower)

    def hurry(self) -> None:
        for reading in self._readings:
            reading.hurry.set()

    def _join(self, follower: object, after: int, end: int) -> _Reading:
        covering = (reading for reading in self._readings if reading.covers(after))
        foremost = max(covering, key=attrgetter("position"), default=None)
        if foremost is None:
            self._readings.append(foremost := _Reading(self._follow(after, end), after, end))
        self._leave(follower, but=foremost)
        foremost.cursors[follower] = after
        return foremost

    def _leave(self, follower: object, but: _Reading | None = None) -> None:
        for reading in [each for each in self._readings if each is not but and follower in each.cursors]:
            del reading.cursors[follower]
            if not reading.cursors:
                reading.task.cancel()
                self._readings.remove(reading)

    def _new_opener(self) -> Opener | None:
        return new_opener(self._link, self._master_path) if self._master_path else None

    async def _follow(self, after: int, end: int) -> AsyncGenerator[Batch, None]:
        opener = self._new_opener()
        async with aclosing(self.log.follow(WHOLE_LOG, after, end)) as batches:
            async for batch in batches:
                if not (opener and batch.commits):
                    yield batch
                    continue
                async for part in opener.in_parts(batch.commits):
                    yield Batch(part, batch.at_end and part[-1].position == batch.commits[-1].position)

    async def _fetch(self, opener: Opener | None, positions: Sequence[int]) -> list[Commit | None]:
        commits = await asyncio.gather(*map(self.log.at, positions))
        return [await opener.open(commit) if opener and commit else commit for commit in commits]


async def in_thread(work: Callable[[], Any]) -> Any:
    """A thread cannot be stopped, so a cancellation waits for it: what follows must not meet its writes."""
    done = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        return await asyncio.shield(done)
    finally:
        while not done.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([done])
