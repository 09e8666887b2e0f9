"""Which namespaces take no events, because a chain of theirs may have lost a `seq` that has a receipt."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

import msgspec
from nats.aio.msg import Msg

from attestream.transport.link import Link, Unreachable
from attestream_contracts.api.wire import Unproven
from attestream_contracts.errors import Refused
from attestream_contracts.log.subjects import admin_subject
from attestream_services.runtime.jetstream.api import NO_STREAM, BrokerError
from attestream_services.runtime.jetstream.notary_record import (
    NOBODY,
    RECORD_SUBJECT,
    NotaryRecord,
    read_record,
)
from attestream_services.runtime.service import persist

log = logging.getLogger(__name__)

NOTARY_WAIT_S = 5.0
"""The notary starts or reconnects when the ledger does. After this long it counts as away."""
ASK_AGAIN_S = 0.1
RECHECK_S = 0.5


class AppendGate:
    """A broker loses commits while it is down, so each new connection waits for the notary's word.

    While the notary is away appends go on, except in the namespaces that it had stopped signing.
    """

    def __init__(self, link: Link, on_release: Callable[[], None], *, notary_nearby: bool) -> None:
        """`notary_nearby` says that there is one, even if the broker has lost its record with all else."""
        self._link, self._on_release, self._notary_nearby = link, on_release, notary_nearby
        self.held = self._stopped = frozenset[str]()
        """`held` also has those of which the notary has not yet read all that it signed."""
        self._known, self._doubted = asyncio.Event(), asyncio.Event()

    @property
    def is_waiting(self) -> bool:
        """For the notary's word on some namespace. One that it has stopped signing has had it."""
        return not (self._known.is_set() and self.held <= self._stopped)

    async def check(self, namespace: str) -> None:
        """Refuses as in an outage, so that every sender keeps its events."""
        if not self._known.is_set():
            await self._wait()
        if namespace not in self.held:
            return
        if namespace not in self._stopped:
            raise Unreachable(f"the notary is still checking the log of {namespace!r}; try again")
        raise Unreachable(
            f"the log of {namespace!r} has lost or changed signed entries, and takes no more; put it back, "
            f"or accept it as it is with `attestream epoch --namespace {namespace} --reason TEXT`"
        )

    async def _wait(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(2 * NOTARY_WAIT_S if self._link.connected else 0):
                await self._known.wait()
                return
        raise Unreachable("the broker is away; try again when it is back")

    async def follow(self) -> None:
        self._link.on_lost.add(self._doubt)
        await self._link.connection.subscribe(RECORD_SUBJECT, cb=self._record_changes)
        while True:
            await persist(self._learn)
            with suppress(TimeoutError):
                async with asyncio.timeout(RECHECK_S if self.held else None):
                    await self._doubted.wait()

    def _doubt(self) -> None:
        self._known.clear()
        self._doubted.set()

    async def _record_changes(self, change: Msg) -> None:
        with suppress(msgspec.DecodeError):  # an epoch may end the stop before the record is read
            self._stopped |= msgspec.json.decode(change.data, type=NotaryRecord).stopped
        self._doubt()

    async def _learn(self) -> None:
        self._doubted.clear()
        record, unproven = await self._record(), None
        if record.ledger != NOBODY or self._notary_nearby:
            unproven = await self._ask_notary()
            record = await self._record()  # the answer may be newer than the first reading
        if self._doubted.is_set():
            return
        held = record.stopped if unproven is None else frozenset(unproven.namespaces)
        # A broker that is full does not take the notary's record.
        stopped = held & record.stopped.union(self._stopped, unproven.stopped if unproven else ())
        if self._stopped - held:
            self._on_release()
        self.held, self._stopped = held, stopped
        self._known.set()

    async def _record(self) -> NotaryRecord:
        try:
            return (await read_record(self._link)).record
        except BrokerError as error:
            if error.number != NO_STREAM:
                raise
            return NotaryRecord()

    async def _ask_notary(self) -> Unproven | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(NOTARY_WAIT_S):
                while True:
                    with suppress(Refused):
                        answer = await self._link.request(admin_subject("notary", "unproven"), b"")
                        return msgspec.json.decode(answer.payload, type=Unproven)
                    await asyncio.sleep(ASK_AGAIN_S)
        if self._link.connected and not self._known.is_set():
            log.warning("the notary does not answer, so appends go on without its check of the log")
        return None
