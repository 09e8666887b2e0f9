"""Which ledger a client's settings lead to, and what its home remembers of that ledger."""

import logging
from contextlib import suppress
from urllib.parse import urlsplit

from attestream.transport.broker import Misconfigured, read_url
from attestream.transport.client import Client
from attestream.transport.settings import Settings
from attestream_contracts.api.queries import GetLedgerId
from attestream_contracts.errors import Refused

log = logging.getLogger("attestream")

HOME = "home"
"""Stands for an address where there is none: the ledger is that of the home's own `up`."""


class Destination:
    """A spooled event has a label: its ledger's id, or its address while no ledger has answered there.

    An address alone would not do. A forwarded port leads to one ledger today, and to another tomorrow.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        named = settings.nats_url if not settings.over_http else None
        self.address = settings.url or (_servers(named) if named else HOME)
        self.memory = settings.paths.for_broker(self.address) if named else settings.client_paths
        self.ledger_id = None if self.address == HOME else self.memory.known_ledger_id()
        self._earlier_ids: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return self.address if self.address == HOME else self.ledger_id or self.address

    def labels_taken(self) -> list[str]:
        """Of the events that may be sent here, once `identify` has asked on this connection."""
        labels = {self.address, self.ledger_id or self.address, *self._earlier_ids}
        if (up := self._settings.paths.addresses()) and not self._settings.over_http:
            spellings = {HOME, _servers(up.nats_url)}
            labels |= spellings if self.address in spellings else set()
        return sorted(labels)

    async def identify(self, client: Client, namespace: str) -> bool:
        """Ask who answers, and give whether that is news. Raises `Refused`."""
        try:
            answer = await client.ask(namespace, GetLedgerId())
        except Refused:
            if self.ledger_id and self.address != HOME:
                raise
            return False  # no event depends on the answer
        before, found = self.ledger_id, answer.id
        self.ledger_id, self._earlier_ids = found, answer.earlier
        if found and found != before and self.address != HOME:
            self.memory.remember_ledger_id(found)
            if before and before not in answer.earlier:
                message = (
                    "%s now leads to the ledger %s; what was spooled for the ledger %s stays in the spool"
                )
                log.warning(message, self.address, found, before)
        return found != before


def _servers(nats_url: str) -> str:
    """One spelling for a list of brokers, with no login."""
    with suppress(Misconfigured):
        servers = map(urlsplit, read_url(nats_url)[0])
        places = {("127.0.0.1" if url.hostname == "localhost" else url.hostname, url.port) for url in servers}
        return ",".join(sorted(f"{host}:{port or 4222}" for host, port in places))
    return "an invalid address"
