"""A ledger has one notary: no second one beside it, and no other in its place while it is away."""

import asyncio
import secrets
import time
from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace
from nats.aio.msg import Msg

from attestream.transport.link import Link, Unreachable
from attestream_contracts.errors import Code, Refused
from attestream_contracts.log.subjects import admin_subject
from attestream_services.notary.vault import Vault
from attestream_services.runtime.jetstream.notary_record import (
    NOBODY,
    UNKNOWN,
    NotaryRecord,
    mark_if_new,
    read_record,
    write_record,
)
from attestream_services.runtime.startup import CannotStart

RIVAL_WAIT_S = 2.0
CLAIM_INTERVAL_S = 1.0

_CLAIMS = admin_subject("notary", "claim")


def _another_notary() -> CannotStart:
    return CannotStart("another notary serves this broker, and a ledger has only one; stop that one first")


def _not_the_notary(vault: Vault, holder: str) -> CannotStart:
    known = (
        "an earlier notary may have signed this log" if holder == UNKNOWN else f"this is the ledger {holder}"
    )
    has = f"the key of the ledger {vault.ledger}" if vault.ledger else "no key"
    return CannotStart(
        f"{known}, and {vault.folder} has {has}. Start the notary on its own home, or put that folder back "
        f"from a backup. If the key is lost for good, start once with ATTESTREAM_LOST_NOTARY={holder}: each "
        "namespace then begins a new epoch that records it, and auditors need the new key"
    )


class Claim:
    """Two notaries would take turns to answer, each with its own key and last checkpoint.

    Of two that missed each other at their start, the later one ends as soon as they meet.
    """

    def __init__(self, link: Link, vault: Vault, lost: str | None) -> None:
        """`lost` names the notary to replace, so that a setting which is left behind replaces no other."""
        self._link, self._vault, self._lost = link, vault, lost
        self.replaces: str | None = None
        """The ledger id of a lost notary, until every namespace's log tells of the change."""
        self._told: tuple[int, NotaryRecord] | None = None
        self._rank = f"{time.time_ns():020} {secrets.token_hex(8)}".encode()
        """Both compare the same two texts, so they agree on who is first whatever their clocks say."""
        self._outranked = False
        self._heard = asyncio.Event()

    async def make(self) -> None:
        try:
            await self._link.request(admin_subject("notary", "status"), b"", silence_s=RIVAL_WAIT_S)
        except Unreachable:
            await self._identify()
            await self._link.connection.subscribe(_CLAIMS, cb=self._hear)
        else:
            raise _another_notary()

    async def _identify(self) -> None:
        """A notary that is refused makes no key, with which it would pass for the real one next time."""
        vault = self._vault
        if not vault.ledger:
            await mark_if_new(self._link)
        found = await read_record(self._link)
        holder, self.replaces = found.record.ledger, found.record.replaces
        if holder == vault.ledger != NOBODY:
            return
        if holder == self._lost:
            self.replaces = holder
        elif holder != NOBODY and not (holder == UNKNOWN and vault.ledger):
            raise _not_the_notary(vault, holder)
        if not vault.ledger:
            vault.create()
        record = replace(found.record, ledger=vault.ledger, replaces=self.replaces)
        if holder == self._lost and holder != UNKNOWN:
            record = replace(record, earlier=(*record.earlier, holder))
        try:
            await write_record(self._link, record, found)
        except Refused as refusal:  # a full broker still serves reads, and `tell` writes it later
            if refusal.code != Code.STORAGE_FULL or self.replaces:
                raise

    async def tell(self, stopped: Collection[str]) -> None:
        """Bring the broker's record up to date. After a reconnection it may be an older one."""
        record = NotaryRecord(self._vault.ledger, self.replaces, frozenset(stopped))
        if (told := (self._link.connection.stats["reconnects"], record)) != self._told:
            found = await read_record(self._link)
            if found.record.ledger not in (NOBODY, UNKNOWN, record.ledger):
                self._outranked = True  # an operator has put another in its place
                return
            await write_record(self._link, replace(record, earlier=found.record.earlier), found)
            self._told = told

    async def keep(self) -> None:
        while not self._outranked:
            self._heard.clear()
            with suppress(Unreachable):
                await self._link.publish(_CLAIMS, self._rank)
            with suppress(TimeoutError):
                async with asyncio.timeout(CLAIM_INTERVAL_S):
                    await self._heard.wait()
        raise _another_notary()

    async def _hear(self, claim: Msg) -> None:
        if claim.data and claim.data != self._rank:
            self._outranked |= claim.data < self._rank
            self._heard.set()
