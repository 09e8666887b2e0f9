"""A lock with two sides, shared by all ledgers: any number of one side may hold it, and never both sides.

Each takes a ticket, which is a message in the stream of uploads, and waits for the other side's earlier ones.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic
from uuid import uuid4

from attestream.transport.link import Link
from attestream_contracts.errors import Code, Refused
from attestream_services.runtime.jetstream.api import call, get_message, store
from attestream_services.runtime.jetstream.streams import UPLOADS

TURN_S = 15.0
"""A write is sent within this long of asking for its ticket, or not at all."""
ABANDONED_S = 30.0
"""An older ticket is a dead ledger's. The difference is the time that a write may take to arrive."""
POLL_S = 0.02


class Turn:
    def __init__(self, link: Link) -> None:
        self._link, self._reconnects = link, link.connection.stats["reconnects"]
        self.began = monotonic()
        self.in_doubt = False
        """A write may still be on its way, so the ticket is left until it counts as abandoned."""

    def check(self) -> None:
        """Call it with no pause before a write. A broker that restarts forgets its tickets."""
        if monotonic() > self.began + TURN_S or self._link.connection.stats["reconnects"] != self._reconnects:
            raise Refused(Code.OVERLOADED, "holds and erasures take turns, and this one's ran out; try again")


@asynccontextmanager
async def take_turn(link: Link, namespace: str, side: str, other_side: str) -> AsyncIterator[Turn]:
    tickets = f"attest.upload.{namespace}.turn"
    for is_last_try in (False, True):  # a long wait uses a ticket up, and the next finds the way clear
        turn, ticket = Turn(link), f"{tickets}.{side}.{uuid4().hex}"
        try:
            await _wait_for(link, f"{tickets}.{other_side}.*", before=await store(link, ticket, b""))
            if is_last_try or monotonic() < turn.began + TURN_S / 2:
                yield turn
                return
        finally:
            if not turn.in_doubt:
                with suppress(Refused):  # it is then abandoned
                    await call(link, f"STREAM.PURGE.{UPLOADS}", {"filter": ticket})


async def _wait_for(link: Link, tickets: str, before: int) -> None:
    abandoned_at = monotonic() + ABANDONED_S
    while (
        oldest := await get_message(link, UPLOADS, seq=1, next_by_subj=tickets)
    ) and oldest.position < before:
        if monotonic() > abandoned_at:
            await call(link, f"STREAM.PURGE.{UPLOADS}", {"filter": tickets, "seq": before})
        await asyncio.sleep(POLL_S)
