"""Sealing a commit's content: under which key, against which dictionary, and where it is put."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import msgspec
from cachetools import LRUCache

from attestream.transport.link import Link
from attestream_contracts.chains.chain import Chain
from attestream_contracts.errors import Refused
from attestream_contracts.limits import KIB, MIB
from attestream_contracts.log.data import NamespaceSettings
from attestream_contracts.log.entry import TRAILER_MARK, Trailer
from attestream_contracts.log.subjects import ChainName, content_subject
from attestream_services.runtime.jetstream import api
from attestream_services.runtime.jetstream.streams import CONTENT
from attestream_services.runtime.sealed.cipher import Cipher, compress, new_nonce, next_dictionary
from attestream_services.runtime.sealed.keys import Keys
from attestream_services.runtime.sealed.opener import place_of

log = logging.getLogger(__name__)

MAX_COMMITS_ON_A_DICTIONARY = 64
"""Bounds how many commits a reader must fetch to open one."""
MAX_SERIES_BYTES = 32 * MIB
_TO_THE_DAY, _TO_THE_HOUR = len("YYYY-MM-DD"), len("YYYY-MM-DDThh")
_SERIES_BYTES = 4 * KIB
"""What a series counts for without its dictionary."""


class Series(NamedTuple):
    """The commits that this ledger seals under one key, each compressed against the one before."""

    key_id: bytes
    cipher: Cipher
    period: str
    first_seq: int
    nonce: bytes = b""
    position: int = 0
    depth: int = 0
    dictionary: bytes = b""


class Seal:
    """Of one attempt at a commit."""

    def __init__(self, name: ChainName, series: Series, *, apart: bool) -> None:
        self.name, self.series, self.apart, self.nonce = name, series, apart, new_nonce()
        self.items: Sequence[bytes] = ()
        self.salt = partial(series.cipher.salt, self.nonce)
        self._ciphertext, self._stored_at = b"", 0

    def close(self, items: Sequence[bytes]) -> int:
        """Gives their size once they are sealed. It may be called again, with others."""
        series, self.items = self.series, items
        place = place_of(self.name.log_subject, series.nonce)
        self._ciphertext = series.cipher.encrypt(self.nonce, compress(items, series.dictionary), place)
        return len(self._ciphertext)

    async def trailer(self, link: Link) -> bytes:
        """Content that will be erased by age is stored apart, and first, since the log frees no room."""
        series, ciphertext = self.series, self._ciphertext
        if self.apart:
            self._stored_at = await api.store(link, content_subject(self.name.log_subject), ciphertext)
            ciphertext = b""
        trailer = Trailer(
            series.key_id, self.nonce, series.nonce, series.position, self._stored_at, ciphertext
        )
        return TRAILER_MARK + msgspec.msgpack.encode(trailer)

    async def withdraw(self, link: Link) -> None:
        """Of a commit that the guard refused. No erasure would find its key, unless another commit has it."""
        if self._stored_at:
            try:
                await api.call(link, f"STREAM.MSG.DELETE.{CONTENT}", {"seq": self._stored_at})
            except Refused as refusal:
                log.warning("message %d of %s belongs to no entry: %s", self._stored_at, CONTENT, refusal)


class Sealer:
    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._series = LRUCache[ChainName, Series](
            MAX_SERIES_BYTES, lambda series: _SERIES_BYTES + len(series.dictionary)
        )

    def forget(self) -> None:
        """The broker that comes back may lack a key, or the commit that gave a dictionary."""
        self._series.clear()
        self._keys.forget()

    async def begin(self, chain: Chain, now: str, settings: NamespaceSettings) -> Seal:
        """A key lasts a day in UTC, or an hour where content goes by age, and never past an erasure."""
        by_age = bool(settings.erase_after_days)
        period, series = now[: _TO_THE_HOUR if by_age else _TO_THE_DAY], self._series.get(chain.name)
        if series is None or series.period != period or series.first_seq <= chain.erased_at:
            series = self._series[chain.name] = Series(*await self._keys.take(), period, chain.head.seq + 1)
        return Seal(chain.name, series, apart=by_age)

    def note_stored(self, seal: Seal, position: int) -> None:
        series = seal.series
        if self._series.get(seal.name) is not series:
            return
        dictionary, depth = next_dictionary(series.dictionary, seal.items), series.depth + 1
        is_base = dictionary and depth < MAX_COMMITS_ON_A_DICTIONARY
        self._series[seal.name] = Series(
            *series[:4], *((seal.nonce, position, depth, dictionary) if is_base else ())
        )
