"""Writing an evidence file while it is gathered. Memory holds the manifest, a page and one trace's lines."""

import asyncio
import sqlite3
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from operator import itemgetter
from typing import TypeVar

import msgspec
from more_itertools import chunked

from attestream.transport.client import Client
from attestream_contracts.api.queries import GetEvidence, GetManifest
from attestream_contracts.claims.rules import Extent
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import encode
from attestream_contracts.log.data import Attachment, Pin
from attestream_contracts.log.entry import Record
from attestream_contracts.proof.evidence import (
    EVIDENCE_FORMAT,
    MAX_EXCERPTS,
    Place,
    Proof,
    pins_of,
    place_of,
)
from attestream_contracts.proof.verification import Checks, RunSummary, check_no_pin_is_missing
from attestream_services.formats import disclosure
from attestream_services.formats.vouching import Vouching

ValueT = TypeVar("ValueT")


class _Backlog:
    """What the entries leave for the later members of the file. It has hashes and names, and no content.

    SQLite keeps it in a cache of 2 MB, and beyond that in a temporary file that has no name.
    """

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        for table in ("proofs", "pins", "sealed", "attachments"):
            self._db.execute(f"CREATE TABLE {table} (key BLOB UNIQUE, value BLOB NOT NULL)")

    def add(self, table: str, items: Iterable[tuple[object, object]]) -> None:
        """Of the values with one key, the first is kept."""
        rows = ((encode(key), msgspec.msgpack.encode(value)) for key, value in items)
        self._db.executemany(f"INSERT OR IGNORE INTO {table} VALUES (?, ?)", rows)

    def read(self, table: str, shape: type[ValueT], order: str = "rowid") -> Iterator[ValueT]:
        decode = msgspec.msgpack.Decoder(shape).decode
        return (decode(value) for (value,) in self._db.execute(f"SELECT value FROM {table} ORDER BY {order}"))

    def close(self) -> None:
        self._db.close()


class EvidenceWriter:
    """One run's evidence. What would not verify is refused here, and not in an auditor's hands."""

    checks: Checks

    def __init__(
        self,
        client: Client,
        namespace: str,
        query: GetEvidence,
        summary: RunSummary | None = None,
        vouching: Vouching | None = None,
    ) -> None:
        self._client, self._namespace, self._query, self._summary = client, namespace, query, summary
        self._vouching = vouching or Vouching(client, namespace, claims=query.claim)
        self._trace: list[Record] = []
        self._erased: dict[str, int] = {}
        self.left_out = 0
        """The attachments whose content the file lacks."""

    def pieces(self) -> AsyncGenerator[bytes, None]:
        """The file, cut between characters. Raises `Refused`.

        The brace that ends it comes after the last check, so what a failure leaves is never JSON.
        """
        return self._vouching.pieces(self._texts(), f"run {quoted(self._query.run)}")

    async def _texts(self) -> AsyncIterator[bytes]:
        try:
            with closing(_Backlog()) as backlog:
                async for text in self._members(backlog):
                    yield text
        except sqlite3.OperationalError as error:
            message = f"cannot write a temporary file ({error}); set TMPDIR to a folder with room"
            raise Refused(Code.STORAGE_FULL, message) from None
        yield b"\n}\n"

    async def _members(self, backlog: _Backlog) -> AsyncIterator[bytes]:
        asked = GetManifest(run=self._query.run, tree=self._query.tree, after=self._query.after)
        attested, claim = await self._vouching.attested(asked)
        self.checks = Checks(attested.checkpoint, attested.manifest, claim, await self._vouching.trust())
        head = {"format": EVIDENCE_FORMAT, "checkpoint": attested.checkpoint, "manifest": attested.manifest}
        head_text = encode({**head, "claim": claim} if claim else head)
        yield msgspec.json.format(head_text, indent=1).removesuffix(b"\n}")
        for opening, texts, ending in (
            (b'"entries": [', self._entries(backlog), b"]"),
            (b'"proofs": [', _proofs(backlog), b"]"),
            (b'"pinned": [', self._pinned(backlog), b"]"),
            (b'"content": {', self._sealed(backlog), b"}"),
            (b'"attachments": {', self._attachments(backlog), b"}"),
        ):
            yield b",\n " + opening
            empty = True
            async for text in texts:  # each item begins with a comma, which the first must not have
                yield text.removeprefix(b",") if empty else text
                empty = False
            yield ending if empty else b"\n " + ending

    async def _entries(self, backlog: _Backlog) -> AsyncIterator[bytes]:
        chains = ((subject, None) for subject in dict.fromkeys(self.checks.manifest.runs.values()))
        async for page in self._vouching.pages(chains, self.checks.checkpoint.size):
            for each in page:
                self._note(self.checks.entry(each.entry, each), backlog)
                yield b",\n  " + encode(each.entry)
            # Neighbours share most of their proofs, which so shrink to a tenth.
            proofs = b"".join(_item(Proof(each.index, each.hashes)) for each in page)
            backlog.add("proofs", [(self.checks.entries, zlib.compress(proofs, 1))])
        self.checks.whole()

    def _note(self, record: Record, backlog: _Backlog) -> None:
        manifest, subject = self.checks.manifest, record.entry.subject
        if not self._query.content:
            disclosure.check_can_be_withheld(record)
        disclosure.note_erasure(self._erased, record)
        if pins := pins_of(record.notes):
            no_heads = (pin for pin in pins if manifest.chains.get(pin.subject) != Extent(pin.seq, pin.hash))
            backlog.add("pins", ((pin, (pin, place_of(record))) for pin in no_heads))
        if self._summary:
            self._summary.add(record)
        if not subject.startswith("otel/"):
            self._disclose(record, backlog)
            return
        self._trace.append(record)
        if record.entry.seq == manifest.chains[subject].length:
            own = disclosure.of_runs(self._trace, lambda run, _: run.id in manifest.runs)
            for each in own:
                self._disclose(each, backlog)
            self.left_out += _attachments_in(self._trace) - _attachments_in(own)
            self._trace = []

    def _disclose(self, record: Record, backlog: _Backlog, *, attachments: bool = True) -> None:
        subject, seq = place_of(record)
        if (digest := record.notes.sealed) and self._query.content:
            backlog.add("sealed", [((subject, f"{seq:016}"), (subject, seq, digest))])
        if attachments and (attached := record.notes.attachments):
            backlog.add("attachments", ((each.digest, each) for each in attached.values()))

    async def _pinned(self, backlog: _Backlog) -> AsyncIterator[bytes]:
        for batch in chunked(backlog.read("pins", tuple[Pin, Place]), MAX_EXCERPTS):
            wanted, places = dict(batch), ((pin.subject, pin.seq) for pin, _ in batch)
            async for page in self._vouching.pages(places, self.checks.checkpoint.size):
                for each in page:
                    record = self.checks.pinned(each, wanted)
                    if record.entry.subject not in self.checks.manifest.chains:  # or `entries` has it
                        if not self._query.content:
                            disclosure.check_can_be_withheld(record)
                        yield _item(each)
                        self._disclose(record, backlog, attachments=False)
                        if self._summary:
                            self._summary.add_pinned(record)
            check_no_pin_is_missing(wanted)

    async def _sealed(self, backlog: _Backlog) -> AsyncIterator[bytes]:
        def by_chain() -> Iterator[tuple[str, Iterator[tuple[str, int, str]]]]:
            return groupby(backlog.read("sealed", tuple[str, int, str], "key"), itemgetter(0))

        subjects = (subject for subject, _ in by_chain())
        with closing(
            disclosure.SealedContent(self._client, self._namespace, subjects, self._erased)
        ) as sealed:
            for subject, rows in by_chain():
                async for digest, stored in sealed.of(subject, (row[1:] for row in rows)):
                    async for text in self._content(digest, disclosure.as_pages(stored)):
                        yield text

    async def _attachments(self, backlog: _Backlog) -> AsyncIterator[bytes]:
        named = backlog.read("attachments", Attachment)
        if not self._query.attachments:
            self.left_out += sum(1 for _ in named)
            return
        async for digest, pages in disclosure.attached(self._client, self._namespace, named):
            self.left_out += pages is None
            async for text in self._content(digest, pages):
                yield text

    async def _content(self, digest: str, pages: disclosure.Pages | None) -> AsyncIterator[bytes]:
        yield b",\n  %b: " % encode(digest)
        async for text in disclosure.content_json(digest, pages, b"\n  "):
            yield text
        if self._summary:
            self._summary.has_content[digest] = pages is not None


def _attachments_in(records: Iterable[Record]) -> int:
    return sum(len(record.notes.attachments) for record in records)


def _item(value: object) -> bytes:
    return b",\n  " + msgspec.json.format(encode(value), indent=1).replace(b"\n", b"\n  ")


async def _proofs(backlog: _Backlog) -> AsyncIterator[bytes]:
    for packed in backlog.read("proofs", bytes):
        yield zlib.decompress(packed)
        await asyncio.sleep(0)  # nothing here waits, so other requests would
