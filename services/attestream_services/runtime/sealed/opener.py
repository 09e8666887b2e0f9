"""Opening the content of commits and of attachments."""

import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing
from pathlib import Path

from cachetools import LRUCache
from msgspec.structs import replace

from attestream.transport.link import Link
from attestream_contracts.errors import quoted
from attestream_contracts.limits import MIB
from attestream_contracts.log.entry import Commit, Trailer
from attestream_contracts.log.subjects import content_subject
from attestream_services.runtime.jetstream import api
from attestream_services.runtime.jetstream.log import Log
from attestream_services.runtime.jetstream.streams import CONTENT
from attestream_services.runtime.sealed.cipher import Cipher, decompress, next_dictionary, read_piece
from attestream_services.runtime.sealed.keys import Keys

log = logging.getLogger(__name__)

MAX_DICTIONARIES_BYTES = 32 * MIB
MAX_OPENED_BYTES = 2 * MIB
"""Of commits that are opened together. Content can be a thousand times the size that it is stored in."""


def place_of(subject: str, base: bytes) -> bytes:
    """What a ciphertext is bound to, so that it opens on no other chain and with no other dictionary."""
    return subject.encode() + b" " + base


async def ciphertext_of(link: Link, subject: str, trailer: Trailer) -> bytes | None:
    if not trailer.apart:
        return trailer.ciphertext
    found = await api.get_message(link, CONTENT, seq=trailer.apart)
    return found.payload if found and found.subject == content_subject(subject) else None


class Opener:
    """It remembers each key's last dictionary, so commits that are read in order are each opened once."""

    def __init__(self, link: Link, keys: Keys) -> None:
        self._link, self._log, self._keys = link, Log(link), keys
        self._last = LRUCache[bytes, tuple[bytes, bytes]](MAX_DICTIONARIES_BYTES, lambda it: len(it[1]))

    async def open(self, commit: Commit) -> Commit:
        """Raises `NoMasterKey`. Content that is lost for another cause is reported, and left out."""
        if not commit.trailer:
            return commit
        trailer = commit.read_trailer()
        for _ in range(2 if trailer else 0):
            assert trailer
            if (cipher := await self._keys.find(trailer.key)) == "erased":
                return replace(commit, content={})
            if (
                isinstance(cipher, Cipher)
                and (items := await self._items(cipher, commit, trailer)) is not None
            ):
                content = cipher.contents_of(trailer.nonce, items)
                return replace(commit, content=content)
            self._keys.forget()  # an erasure since the key was fetched may have removed what is missing
        cause = "its key is lost, or it is damaged"
        log.error(
            "cannot open the content at position %d on %s: %s", commit.position, quoted(commit.subject), cause
        )
        return commit

    async def is_erased(self, trailer: Trailer) -> bool:
        """Empty content does not show it: a commit may carry none, and still be the base of the next."""
        return await self._keys.find(trailer.key) == "erased"

    async def in_parts(self, commits: Iterable[Commit]) -> AsyncIterator[list[Commit]]:
        part, size = [], 0
        for commit in commits:
            part.append(opened := await self.open(commit))
            if (size := size + opened.size) >= MAX_OPENED_BYTES:
                yield part
                part, size = [], 0
        if part:
            yield part

    async def open_chunk(self, digest: str, chunk: bytes) -> bytes | None:
        if (piece := read_piece(chunk)) is None:
            return chunk
        cipher = await self._keys.find(piece[0])
        return cipher.unwrap(piece[1], digest.encode()) if isinstance(cipher, Cipher) else None

    async def _items(self, cipher: Cipher, commit: Commit, trailer: Trailer) -> list[bytes] | None:
        """Back to a commit whose dictionary is known or empty, and then forward."""
        nonce, dictionary = self._last.get(trailer.key, (b"", b""))
        line, items = [trailer], []
        while line[-1].base not in (b"", nonce):
            base = await self._base_of(commit, line[-1])
            if base is None or base in line:
                return None
            line.append(base)
        for each in reversed(line):
            ciphertext = await ciphertext_of(self._link, commit.subject, each) or b""
            if (
                packed := cipher.decrypt(each.nonce, ciphertext, place_of(commit.subject, each.base))
            ) is None:
                return None
            dictionary = dictionary if each.base else b""
            items = decompress(packed, dictionary)
            dictionary = next_dictionary(dictionary, items)
        if dictionary:
            self._last[trailer.key] = trailer.nonce, dictionary
        return items

    async def _base_of(self, commit: Commit, trailer: Trailer) -> Trailer | None:
        found = await self._log.at(trailer.base_position) if trailer.base_position < commit.position else None
        if (base := found and found.read_trailer()) and base.nonce == trailer.base:
            return base
        # A restore closes the gaps of a log that had lost commits, which moves those behind them.
        async with aclosing(self._log.read(commit.subject, 0, commit.position)) as batches:
            async for commits in batches:
                for base in map(Commit.read_trailer, commits):
                    if base and base.nonce == trailer.base:
                        return base
        return None


def new_opener(link: Link, master_path: Path) -> Opener:
    return Opener(link, Keys(link, master_path))
