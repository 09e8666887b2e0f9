"""Content keys. Each is random, so that it can be destroyed alone, and seals a stretch of one chain.

They are stored ahead of use in pages, so a new chain costs no sync of its own. A destroyed key leaves zeros
in its page, which tells content that was erased from content that was lost.
"""

import asyncio
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from cachetools import TTLCache
from more_itertools import map_reduce

from attestream.transport.link import Link
from attestream_contracts.log.entry import Commit
from attestream_services.runtime.jetstream import api
from attestream_services.runtime.jetstream.streams import KEYS
from attestream_services.runtime.sealed.cipher import KEY_BYTES, KEY_ID_BYTES, Cipher
from attestream_services.runtime.sealed.master import MASTER_ID_BYTES, Master, check_master

PAGE_KEYS = 256
PAGES = "attest.keys.page"
MAX_CACHED_PAGES = 128
CACHED_S = 30.0
MAX_WRITE_ATTEMPTS = 20
WRITE_RETRY_S = 0.05

_DESTROYED = bytes(KEY_BYTES)

Gone = Literal["erased", "lost"]


def page_subject(key_id: bytes) -> str:
    """A key's id is its page's, and then one byte for its slot."""
    return f"{PAGES}.{key_id[: KEY_ID_BYTES - 1].hex()}"


def _slot(key_id: bytes) -> slice:
    return slice(key_id[-1] * KEY_BYTES, (key_id[-1] + 1) * KEY_BYTES)


def seal_page(master: Master, subject: str, keys: bytes) -> bytes:
    return master.id + master.wrap(keys, subject.encode())


def open_page(master: Master, subject: str, message: bytes) -> bytes | None:
    return master.unwrap(message[MASTER_ID_BYTES:], subject.encode())


async def delete_message(link: Link, message: Commit, *, overwrite: bool) -> None:
    """Another may have been first. The broker has one number for that and for a failure, so this looks."""
    try:
        await api.call(
            link, f"STREAM.MSG.DELETE.{KEYS}", {"seq": message.position, "no_erase": not overwrite}
        )
    except api.BrokerError:
        if await api.get_message(link, KEYS, seq=message.position):
            raise


class Keys:
    def __init__(self, link: Link, master_path: Path) -> None:
        self._link, self._master_path = link, master_path
        self._master: Master | None = None
        self._pages: TTLCache[str, bytes] = TTLCache(MAX_CACHED_PAGES, CACHED_S)
        self._unused: list[tuple[bytes, bytes]] = []
        self._refilling = asyncio.Lock()

    async def master(self) -> Master:
        """Raises `NoMasterKey`."""
        self._master = self._master or await check_master(self._link, self._master_path)
        return self._master

    def forget(self) -> None:
        """The broker may have changed, or a key may have been destroyed."""
        self._pages.clear()
        self._unused, self._master = [], None

    async def find(self, key_id: bytes) -> Cipher | Gone:
        if (keys := self._pages.get(subject := page_subject(key_id))) is None:
            if (keys := (await self._read(subject))[1]) is None:
                return "lost"
            self._pages[subject] = keys
        return "erased" if (secret := keys[_slot(key_id)]) == _DESTROYED else Cipher(secret)

    async def take(self) -> tuple[bytes, Cipher]:
        """A key that has sealed nothing, and its id. It is stored already."""
        async with self._refilling:
            if not self._unused:
                page, keys = secrets.token_bytes(KEY_ID_BYTES - 1), secrets.token_bytes(PAGE_KEYS * KEY_BYTES)
                await self._write(page_subject(page), keys, 0)
                ids = (page + bytes([slot]) for slot in reversed(range(PAGE_KEYS)))
                self._unused = [(key_id, keys[_slot(key_id)]) for key_id in ids]
        key_id, secret = self._unused.pop()
        return key_id, Cipher(secret)

    async def destroy(self, key_ids: Iterable[bytes]) -> None:
        """It can be interrupted and repeated, and several may do it at once."""
        for subject, doomed in map_reduce(key_ids, page_subject).items():
            newest = await self._blank(subject, doomed)
            while (old := await self._first(subject)) and old.position < newest:
                await delete_message(self._link, old, overwrite=True)

    async def _blank(self, subject: str, doomed: list[bytes]) -> int:
        """Gives the position of a page that lacks these keys, or 0 if the page is lost."""
        attempts_left = MAX_WRITE_ATTEMPTS
        while True:
            self._pages.pop(subject, None)
            page, keys = await self._read(subject)
            if page is None or keys is None:
                return 0
            rest = bytearray(keys)
            for key_id in doomed:
                rest[_slot(key_id)] = _DESTROYED
            if rest == keys:
                return page.position
            try:
                return await self._write(subject, bytes(rest), page.position)
            except api.BrokerError as error:  # a renewal or another erasure may have written the page first
                attempts_left -= 1
                if error.number not in api.WRONG_LAST_SEQUENCE or not attempts_left:
                    raise
            await asyncio.sleep(WRITE_RETRY_S)

    async def _first(self, subject: str) -> Commit | None:
        return await api.get_message(self._link, KEYS, seq=1, next_by_subj=subject)

    async def _read(self, subject: str) -> tuple[Commit | None, bytes | None]:
        page = await api.get_message(self._link, KEYS, last_by_subj=subject)
        if page is None or not page.payload.startswith((await self.master()).id):
            self._master = None  # only a master key that is in force may call a key lost
        master = await self.master()
        return page, open_page(master, subject, page.payload) if page else None

    async def _write(self, subject: str, keys: bytes, last: int) -> int:
        message = seal_page(await self.master(), subject, keys)
        return await api.store(self._link, subject, message, api.guard(last))
