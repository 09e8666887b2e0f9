"""Reading chains from the broker, as far as the cache does not have them."""

import logging
from collections.abc import Generator
from contextlib import aclosing
from time import monotonic

from attestream_contracts.chains.chain import Chain
from attestream_contracts.chains.records import read_record
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.log.data import NamespaceSettings
from attestream_contracts.log.entry import (
    Commit,
    Damage,
    NewerFormat,
    NotAnEntry,
    check_link,
    read_entry,
    split_lines,
)
from attestream_contracts.log.kind import Found, Need
from attestream_contracts.log.subjects import ChainName, settings_chain
from attestream_services.ledger.cache import ChainCache, lighten
from attestream_services.runtime.jetstream.log import Log
from attestream_services.runtime.sealed.opener import Opener

log = logging.getLogger(__name__)

SETTINGS_TRUST_S = 5.0


def damaged(name: ChainName, cause: str) -> Refused:
    message = f"the stored chain {quoted(name.subject)} is damaged: {cause}; run `attestream chain verify`"
    log.error("namespace %s: %s", name.namespace, message)
    return Refused(Code.CHAIN_DAMAGED, message)


def _fold_commit(chain: Chain, commit: Commit) -> None:
    for line in split_lines(commit.payload):
        try:
            record = read_record(line, commit.content)
            check_link(chain.name, chain.head, record.entry)
        except NotAnEntry as stray:
            log.error("passed over a line at position %d on %s: %s", commit.position, commit.subject, stray)
        except NewerFormat as newer:
            raise Refused(Code.NEWER_FORMAT, f"cannot extend {quoted(chain.name.subject)}: {newer}") from None
        except Damage as damage:
            # Appending after the last good entry would give one seq to two entries.
            raise damaged(chain.name, str(damage)) from None
        else:
            chain.evolve(record)
    chain.position = commit.position


def _follows(chain: Chain, commit: Commit) -> bool:
    try:
        return read_entry(commit.payload.partition(b"\n")[0]).prev == chain.head.hash
    except Damage:
        return False


class Chains:
    def __init__(self, log: Log, opener: Opener) -> None:
        self._log, self.opener = log, opener
        self.cache = ChainCache()
        self._trusted: dict[str, NamespaceSettings] = {}
        self._trusted_until = 0.0
        self._unsettled_until = 0.0

    async def fresh(self, name: ChainName) -> Chain:
        """The chain with every commit that was acknowledged before this call."""
        chain = self.cache.get(name)
        last = await self._log.last(name.log_subject, chain.position)
        position = last.position if last else 0
        if position < chain.position:
            raise damaged(name, f"the broker no longer has its commit at position {chain.position}")
        if last is None or position == chain.position:
            return chain
        chain = chain.fork()
        # One commit behind is the usual case, and needs no consumer. That it links up proves too little:
        # so does a copy of the chain's first commit, to a ledger that has not seen the rest.
        if _follows(chain, last) and await self._log.next(name.log_subject, chain.position) == last:
            _fold_commit(chain, await self.opener.open(last))
        else:
            async with aclosing(self._log.read(name.log_subject, chain.position, position)) as batches:
                async for commits in batches:
                    for commit in commits:
                        _fold_commit(chain, await self.opener.open(commit))
                    lighten(chain)
        self.cache.remember(chain)
        return chain

    async def check_unbegun(self, name: ChainName) -> None:
        """Of a chain whose last commit it cannot read, the broker says that it has none."""
        if await self._log.next(name.log_subject, 0) and not await self._log.last(name.log_subject):
            raise damaged(name, "the broker cannot read its last commit")

    async def gather(self, needs: Generator[Need, Found, object]) -> object:
        """Send a kind's `gather` each chain that it asks for, and give what it returns."""
        try:
            need = next(needs)
            while True:
                chain = self.cache.get(need.name)
                if not (need.settled and need.settled(chain.state)):
                    chain = await self.fresh(need.name)
                need = needs.send(Found(chain.head, chain.state))
        except StopIteration as done:
            return done.value

    async def settings(self, namespace: str) -> NamespaceSettings:
        """Settings are needed all the time and change rarely, so they are not fetched for each event."""
        began = monotonic()
        if began > self._trusted_until:
            self._trusted, self._trusted_until = {}, began + SETTINGS_TRUST_S
        if namespace in self._trusted:
            return self._trusted[namespace]
        settings: NamespaceSettings = (await self.fresh(settings_chain(namespace))).state
        if began > self._unsettled_until:
            self._trusted[namespace] = settings
        return settings

    def distrust_settings(self) -> None:
        """Some ledger is about to change settings. Until its commit has surely landed, always look."""
        self._trusted.clear()
        self._unsettled_until = monotonic() + SETTINGS_TRUST_S
