"""Playing the log back. It only reads: nothing that an entry describes happens again."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypedDict

import msgspec
from msgspec.structs import replace

from attestream.transport.link import ignoring
from attestream.transport.reading import NextLines, Reader, as_python, readable
from attestream_contracts.api.queries import GetRun, ReadLines
from attestream_contracts.errors import OUTAGES, Code, Refused, quoted
from attestream_contracts.log.entry import Record
from attestream_contracts.log.sealing import split_disclosed
from attestream_contracts.times import absolute, parse_time, to_datetime

POLL_S = 0.2

_AS_STORED = ("subject", "seq", "type", "id", "source", "authid", "time", "recordedtime")
_POSITION = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,9}))?")


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    """A stored entry. `data` has its fields that are not erased, and the ledger's notes in `$ledger`."""

    subject: str
    seq: int
    type: str
    id: str
    source: str
    authid: str
    time: str
    recordedtime: str
    data: dict[str, Any]
    attachments: dict[str, str]
    """The digest of each field that is an attachment."""
    hash: str
    line: bytes
    """As it is stored, with a digest in place of its content."""
    content: bytes | None
    """What that digest covers: a 32-byte salt, and then JSON."""
    position: str
    """Pass it as `after` to go on behind this entry."""


class ReplayOptions(TypedDict, total=False):
    after: str | None
    until: int | str | datetime | None
    speed: float | None
    follow: bool


@dataclass
class Replay:
    """One replay's place in the log."""

    run: str | None
    after: str | None = None
    until: int | str | datetime | None = None
    speed: float | None = None
    follow: bool = False

    def __post_init__(self) -> None:
        until = self.until.isoformat() if isinstance(self.until, datetime) else self.until
        if isinstance(until, int) and (self.run is None or until < 1):
            raise _invalid("until can be an entry's seq, from 1 on, only in the replay of a run; give a time")
        if self.speed is not None and not self.speed > 0:
            raise _invalid("speed must be above 0; 1 is the pace at which it happened")
        self._last = (
            until
            if until is None or isinstance(until, int)
            else parse_time(absolute(until, datetime.now(UTC))).key
        )
        """The last entry's seq, or the key of its time."""
        if not (position := _POSITION.fullmatch(after := self.after or "0")):
            raise _invalid(f"{quoted(after)} is not a position; pass that of a replayed entry or a receipt")
        self._cursor, self._skip = position[1], int(position[2] or 0)
        self._page: ReadLines | None = None
        """What to ask for, once the ledger has been reached."""
        self._origin: tuple[datetime, float] | None = None
        self._ended = False

    def play(self, advance: Callable[[], list[Entry]]) -> Iterator[Entry]:
        """`advance` runs the method of that name, wherever the caller's connection lives."""
        while not self._ended:
            entries: list[Entry] = []
            with self._through_outages():
                entries = advance()
            for entry in entries:
                if wait_s := self._wait_before(entry):
                    time.sleep(wait_s)
                yield entry
            if not entries and not self._ended:
                time.sleep(POLL_S)

    async def play_async(self, advance: Callable[[], Awaitable[list[Entry]]]) -> AsyncIterator[Entry]:
        while not self._ended:
            entries: list[Entry] = []
            with self._through_outages():
                entries = await advance()
            for entry in entries:
                if wait_s := self._wait_before(entry):
                    await asyncio.sleep(wait_s)
                yield entry
            if not entries and not self._ended:
                await asyncio.sleep(POLL_S)

    async def advance(self, ask: Reader) -> list[Entry]:
        """The next entries. An empty list before the end means that the caller should wait a moment."""
        self._page = self._page or await self._begin(ask)
        lines, cursor = await ask(NextLines(page=replace(self._page, cursor=self._cursor)))
        entries = self._take(lines, cursor)
        self._ended |= cursor == self._page.until
        self._cursor, self._skip = cursor, max(0, self._skip - len(lines))
        return entries

    def _through_outages(self) -> AbstractContextManager[None]:
        """A replay that follows the log waits for a ledger that it has reached before."""
        return ignoring(*OUTAGES) if self.follow and self._page else nullcontext()

    def _wait_before(self, entry: Entry) -> float:
        """Seconds until the entry is due. Measured from the first entry, so that delays do not add up."""
        if self.speed is None:
            return 0
        moment, now = to_datetime(self._time_of(entry)), time.monotonic()
        first, began = self._origin = self._origin or (moment, now)
        return max(0, began + (moment - first).total_seconds() / self.speed - now)

    async def _begin(self, ask: Reader) -> ReadLines:
        subject = None if self.run is None else (await ask(GetRun(run=self.run))).chain
        # The last page of any chain is followed by the log's end.
        _, end = await ask(NextLines(page=ReadLines(subject="settings/namespace", last=1)))
        if int(self._cursor) > int(end):
            raise _invalid("after lies beyond the log's end; it is a position of another or a longer log")
        return ReadLines(subject=subject, until=None if self.follow else end, disclosed=True)

    def _take(self, lines: list[bytes], cursor: str) -> list[Entry]:
        entries = []
        for number, line in enumerate(lines, 1):
            if number <= self._skip or (record := readable(line)) is None:
                continue
            # Only a page ends at a position of the broker's. Within one, lines are counted.
            entry = _entry(record, line, cursor if number == len(lines) else f"{self._cursor}-{number}")
            if not (beyond := self._is_beyond(entry)):
                entries.append(entry)
            if beyond or entry.seq == self._last:
                self._ended = True
                break
        return entries

    def _is_beyond(self, entry: Entry) -> bool:
        if isinstance(self._last, str):
            return parse_time(self._time_of(entry)).key > self._last
        return self._last is not None and entry.seq > self._last

    def _time_of(self, entry: Entry) -> str:
        """Imports and backfills make a namespace's own times jump about, so there the ledger's count."""
        return entry.recordedtime if self.run is None else entry.time


def _invalid(message: str) -> Refused:
    return Refused(Code.INVALID_REQUEST, message)


def _entry(record: Record, disclosed: bytes, position: str) -> Entry:
    line, content = split_disclosed(disclosed)
    return Entry(
        **{name: getattr(record.entry, name) for name in _AS_STORED},
        data=as_python(record.entry.data, dict[str, Any]),
        attachments={name: item.digest for name, item in record.notes.attachments.items()},
        hash=record.hash,
        line=line,
        content=content.get(record.notes.sealed or ""),
        position=position,
    )
