"""Keeping the trees equal to the log as it is now. Whether that log may be signed is not decided here."""

import asyncio
import logging
from contextlib import aclosing, suppress
from functools import partial
from time import time

from attestream.transport.link import Link
from attestream_contracts.log.subjects import WHOLE_LOG
from attestream_projections.notary import name_stream, stream_name, stretches
from attestream_projections.store import Store
from attestream_services.runtime.feed import Feed
from attestream_services.runtime.jetstream.api import leader_info
from attestream_services.runtime.jetstream.streams import LOG
from attestream_services.runtime.service import persist
from attestream_services.runtime.shared_log import SharedLog

log = logging.getLogger(__name__)

SCRUB_AGE_S = 3600.0
"""A stretch of the log is read again once it has gone unread for this long, restarts or not."""
SCRUB_PAUSE_S = 4.0
"""Before each stretch, which bounds the reading at 1 MiB a second."""


async def stream_identity(link: Link) -> str:
    """The same for as long as the stream is the same one and has only grown."""
    info = await leader_info(link, LOG)
    return f"created {info['created']}, {info['state']['last_seq'] - info['state']['messages']} removed"


class TreeFeed(Feed):
    """Where another projector stops at a changed stream, this one reads it again from the start."""

    def __init__(self, link: Link, store: Store) -> None:
        super().__init__(link, store, SharedLog(link))
        self._confirming = asyncio.Lock()
        self._doubt = asyncio.Event()
        self._settled = (-1, 0)
        """A reading of the stream, and an end of the log that no change of leader had cut short."""

    async def before_following(self) -> None:
        if self._store.cursor.position and await self._has_changed():
            self.start_over()
        if self._store.cursor.position:
            self._doubt.set()  # the broker may have crashed, which harms the end of its files
        else:
            name_stream(self._store.db, await stream_identity(self._link))

    async def _has_changed(self) -> bool:
        known = stream_name(self._store.db)
        return known not in ("", await stream_identity(self._link)) or not await self.holds_cursor()

    async def confirm(self) -> None:
        """Start over if the stream was replaced, has lost a commit, or ends differently."""
        async with self._confirming:
            reading = self.readings
            if await self._has_changed():
                await self.distrust(reading, "it was replaced, or has lost a commit")

    async def has_read_all(self) -> bool:
        """Whether a tree that is short now shows a loss, and not a leader that is still catching up."""
        # Not the cursor: that stays before a last commit which the broker counts and cannot read.
        reading, position = self.readings, self._reached or 0
        if reading != self._settled[0]:
            self._settled = (reading, await self._log.settled_end())
        return position >= self._settled[1]

    async def distrust(self, reading: int, cause: str) -> None:
        if reading == self.readings:
            log.warning("the stream is not the one that the notary has read (%s), so it is read again", cause)
            await self.rebuild()

    async def scrub(self) -> None:
        """Find an edit in place, which leaves the stream's identity and its last commit as they were."""
        await self.repeat("reading the log again", self._scrub_next, 0)

    async def _scrub_next(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(SCRUB_PAUSE_S):
                await self._doubt.wait()
        reading, db = self.readings, self._store.db
        if self._doubt.is_set():
            self._doubt.clear()
            for stretch in stretches.newest_stretches(db):
                await persist(partial(self._compare, reading, stretch))
        elif due := stretches.due_stretch(db, time(), SCRUB_AGE_S):
            await self._compare(reading, due)
            if reading == self.readings:
                stretches.note_read(db, due, time())

    async def _compare(self, reading: int, stretch: stretches.Stretch) -> None:
        if await self._digest(stretch) != stretch.digest:
            await self._log.settled_end()  # a leader that is behind ends a read early
            if await self._digest(stretch) != stretch.digest:
                await self.distrust(reading, "its commits differ")

    async def _digest(self, stretch: stretches.Stretch) -> bytes:
        digest = b""
        async with aclosing(self._log.read(WHOLE_LOG, stretch.after, stretch.until)) as batches:
            async for commits in batches:
                digest = stretches.digest_commits(digest, commits)
        return digest
