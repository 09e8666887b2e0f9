"""Entries with all their content put back: what is sealed, private or large. What is erased says so.

An opened entry does not have the hash of its stored line, so it carries that line as the string `stored`.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress

import msgspec
from more_itertools import chunked
from msgspec import Raw
from msgspec.structs import asdict, replace

from attestream.transport.client import Client
from attestream.transport.reading import attachment_if_kept, erasures_of
from attestream_contracts.chains.records import as_erased, read_record
from attestream_contracts.jsontext import decode_fields, encode, raw
from attestream_contracts.limits import MIB
from attestream_contracts.log.data import NOTES_KEY, Erased, Flag
from attestream_contracts.log.entry import Damage, Record, split_lines
from attestream_contracts.log.erasure import covers, erasure_of, furthest
from attestream_contracts.log.sealing import split_disclosed
from attestream_services.formats.exporters.scope import SHARED_CHAINS, Scope
from attestream_services.formats.pages import Reader

MAX_PARALLEL_CHAINS = 8
MAX_KEPT_BYTES = 8 * MIB
"""An erasure follows what it erases, so lines are gone through twice. More than this are also read twice."""


class _Opened(msgspec.Struct):
    stored: str


def stored_line(line: bytes) -> bytes:
    """The line that an opened entry carries, or else the very line given."""
    if line.rstrip().endswith(b'"}'):  # a stored line ends with its data
        with suppress(msgspec.DecodeError, UnicodeError):
            return msgspec.json.decode(line, type=_Opened).stored.encode()
    return line


class _Survey:
    """What only the whole of a chain, or of the log, can tell."""

    def __init__(self, *, keeps_records: bool) -> None:
        self.erasures: dict[str, Erased] = {}
        self.records: list[Record] | None = [] if keeps_records else None
        self.pages: list[bytes] | None = []
        self._size = 0

    def add(self, page: bytes) -> None:
        self._size += len(page)
        self.pages = None if self.pages is None or self._size > MAX_KEPT_BYTES else [*self.pages, page]
        for text in split_lines(page):
            with suppress(Damage):  # the second pass reports it
                record = read_record(split_disclosed(text)[0])
                if erased := erasure_of(record):
                    self.erasures[erased.subject] = furthest(self.erasures.get(erased.subject), erased)
                if self.records is not None:
                    self.records.append(record)


class Opening:
    def __init__(self, client: Client, reader: Reader, scope: Scope | None) -> None:
        self._client, self._reader, self._scope = client, reader, scope
        self.lacking = 0
        """Lines that cannot be read, or lack content that is not erased."""
        self.withheld = 0
        """Entries that are another run's, or held some of its content."""

    async def lines(self, subjects: Iterable[str | None]) -> AsyncIterator[bytes]:
        """Of each chain in turn. None stands for the namespace."""
        for batch in chunked(subjects, MAX_PARALLEL_CHAINS):
            for subject, survey in zip(batch, await asyncio.gather(*map(self._survey, batch)), strict=True):
                async for line in self._lines(subject, survey):
                    yield line

    async def _survey(self, subject: str | None) -> _Survey:
        survey = _Survey(keeps_records=bool(self._scope and subject and subject.startswith(SHARED_CHAINS)))
        async for page in self._reader.stored(subject, disclosed=True):
            survey.add(page)
        return survey

    async def _lines(self, subject: str | None, survey: _Survey) -> AsyncIterator[bytes]:
        wanted = self._scope.own_entries(survey.records) if self._scope and survey.records else None
        async for page in self._again(subject, survey.pages):
            for text in split_lines(page):
                line, contents = split_disclosed(text)
                try:
                    record = read_record(line, contents)
                except Damage as damage:
                    self._reader.leave_out(damage)
                    self.lacking += 1
                    continue
                if wanted is None or record.entry.seq in wanted:
                    erased = survey.erasures.get(record.entry.subject)
                    yield await self._open(line, record, erased, record.notes.sealed in contents) + b"\n"
                else:
                    self.withheld += 1

    async def _again(self, subject: str | None, pages: list[bytes] | None) -> AsyncIterator[bytes]:
        if pages is None:
            async for page in self._reader.stored(subject, disclosed=True):
                yield page
        for page in pages or ():
            yield page

    async def _open(self, line: bytes, given: Record, erased: Erased | None, is_opened: bool) -> bytes:
        record, marks = given, dict[str, object]()
        if erased and covers(erased, record.entry.seq):
            record, marks["erased"] = as_erased(record, erased), erased
        if self._scope and (own := self._scope.own_record(record)) is not record:
            record, marks["withheld"] = own, True
            self.withheld += 1
        if not (marks or record.notes.sealed or record.notes.attachments):
            return line
        fields = decode_fields(record.entry.data)
        notes = decode_fields(fields.pop(NOTES_KEY, Raw(b"{}"))) | {
            name: raw(it) for name, it in marks.items()
        }
        is_whole = await self._attach(record, fields, notes)
        if not is_whole or (record.notes.sealed and not (is_opened or "erased" in marks)):
            notes["flags"] = raw((*record.notes.flags, Flag.CONTENT_LOST))
            self.lacking += 1
        entry = asdict(replace(record.entry, data=raw({**fields, NOTES_KEY: notes})))
        # A line of format 1 holds its content, so it would give away what has just been taken out.
        return encode(entry | {"stored": None if marks and record.entry.format == 1 else line.decode()})

    async def _attach(self, record: Record, fields: dict[str, Raw], notes: dict[str, Raw]) -> bool:
        """Put each attachment where its field would be. Gives False if one is neither there nor erased."""
        if not record.notes.attachments:
            return True
        attachments, inherited, is_whole = dict(record.notes.attachments), dict[str, Raw](), True
        for name, item in record.notes.attachments.items():
            if stored := await attachment_if_kept(self._client, self._reader.namespace, item.digest):
                (inherited if item.inherited else fields)[name] = Raw(stored[1])
            else:
                erased = await erasures_of(self._client, self._reader.namespace, [item.digest])
                attachments[name], is_whole = (
                    replace(item, erased=erased.get(item.digest)),
                    is_whole and bool(erased),
                )
        notes["attachments"] = raw(attachments)
        if inherited:
            notes["inherited"] = raw(decode_fields(notes.get("inherited", Raw(b"{}"))) | inherited)
        return is_whole
