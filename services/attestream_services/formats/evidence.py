"""Writing an evidence file while it is gathered. Memory holds the manifest and a page, and no more."""

import asyncio
import codecs
import sqlite3
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from contextlib import closing, suppress
from typing import TypeVar

import msgspec
from more_itertools import chunked, constrained_batches

from attestream.transport.client import Client
from attestream.transport.link import ignoring
from attestream.transport.reading import read_pages
from attestream_contracts.api.queries import GetEvidence, GetKeys, GetManifest, ListExcerpts
from attestream_contracts.claims.rules import Extent
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import KIB, MAX_MESSAGE_BYTES, MIB
from attestream_contracts.log.attachments import SALT_BYTES
from attestream_contracts.log.data import Attachment, Pin
from attestream_contracts.log.entry import Record
from attestream_contracts.proof.checkpoint import VerifierKey, read_key
from attestream_contracts.proof.evidence import (
    EVIDENCE_FORMAT,
    MAX_EXCERPTS,
    Excerpt,
    Included,
    Proof,
    pins_of,
)
from attestream_contracts.proof.verification import (
    Checks,
    NotProven,
    Place,
    Summary,
    check_no_pin_is_missing,
    place_of,
)

PAGE_ENTRIES = 1000
PIECE_BYTES = MIB
"""Every piece but the last is at least this large."""
MAX_PARALLEL_ATTACHMENTS = 16
MAX_PARALLEL_BYTES = 4 * MIB

ValueT = TypeVar("ValueT")
Pages = AsyncIterator[bytes]


async def served_keys(client: Client, namespace: str) -> list[VerifierKey]:
    return [read_key(text) for text in (await client.ask(namespace, GetKeys())).keys]


class _Backlog:
    """What the entries leave for the later members of the file. It has hashes and names, and no content.

    SQLite keeps it in a cache of 2 MB, and beyond that in a temporary file that has no name.
    """

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        for table in ("proofs", "pins", "attachments"):
            self._db.execute(f"CREATE TABLE {table} (key BLOB UNIQUE, value BLOB NOT NULL)")

    def add(self, table: str, items: Iterable[tuple[object, object]]) -> None:
        """Of the values with one key, the first is kept."""
        rows = ((encode(key), msgspec.msgpack.encode(value)) for key, value in items)
        self._db.executemany(f"INSERT OR IGNORE INTO {table} VALUES (?, ?)", rows)

    def read(self, table: str, shape: type[ValueT]) -> Iterator[ValueT]:
        decode = msgspec.msgpack.Decoder(shape).decode
        return (decode(value) for (value,) in self._db.execute(f"SELECT value FROM {table} ORDER BY rowid"))

    def close(self) -> None:
        self._db.close()


class EvidenceWriter:
    """One run's evidence. What would not verify is refused here, and not in an auditor's hands."""

    checks: Checks

    def __init__(
        self, client: Client, namespace: str, query: GetEvidence, summary: Summary | None = None
    ) -> None:
        self._client, self._namespace, self._query, self._summary = client, namespace, query, summary
        self.left_out = 0
        """The attachments whose content the file lacks."""

    async def pieces(self) -> AsyncGenerator[bytes, None]:
        """The file, cut between characters. Raises `Refused`.

        The brace that ends it comes after the last check, so what a failure leaves is never JSON.
        A small file is one piece, and so is refused before any of it is written.
        """
        piece = bytearray()
        try:
            with closing(_Backlog()) as backlog:
                async for text in self._members(backlog):
                    piece += text
                    if len(piece) >= PIECE_BYTES:
                        yield bytes(piece)
                        piece.clear()
        except NotProven as fault:
            message = f"run {quoted(self._query.run)} cannot be proven, as {fault}"
            raise Refused(Code.CHAIN_DAMAGED, f"{message}; run `attestream chain verify`") from None
        except sqlite3.OperationalError as error:
            message = f"cannot write a temporary file ({error}); set TMPDIR to a folder with room"
            raise Refused(Code.STORAGE_FULL, message) from None
        yield bytes(piece + b"\n}\n")

    async def _members(self, backlog: _Backlog) -> AsyncIterator[bytes]:
        asked = GetManifest(run=self._query.run, tree=self._query.tree, after=self._query.after)
        attested = await self._client.ask(self._namespace, asked)
        keys = await served_keys(self._client, self._namespace)
        self.checks = Checks(attested.checkpoint, attested.manifest, keys)
        head = {"format": EVIDENCE_FORMAT, "checkpoint": attested.checkpoint, "manifest": attested.manifest}
        yield msgspec.json.format(encode(head), indent=1).removesuffix(b"\n}")
        for opening, texts, ending in (
            (b'"entries": [', self._entries(backlog), b"]"),
            (b'"proofs": [', _proofs(backlog), b"]"),
            (b'"pinned": [', self._pinned(backlog), b"]"),
            (b'"attachments": {', self._attachments(backlog), b"}"),
        ):
            yield b",\n " + opening
            empty = True
            async for text in texts:  # each item begins with a comma, which the first must not have
                yield text.removeprefix(b",") if empty else text
                empty = False
            yield ending if empty else b"\n " + ending

    async def _pages(self, excerpts: Iterable[Excerpt]) -> AsyncIterator[list[Included]]:
        """Nothing of what the log lacks: the checks then say what that breaks."""
        room, size = MAX_MESSAGE_BYTES - KIB, self.checks.checkpoint.size
        for batch in constrained_batches(excerpts, room, MAX_EXCERPTS, lambda each: len(encode(each)) + 1):
            query = ListExcerpts(excerpts=batch, size=size, limit=PAGE_ENTRIES)
            async for page in read_pages(self._client, self._namespace, query):
                if page.entries:
                    yield page.entries

    async def _entries(self, backlog: _Backlog) -> AsyncIterator[bytes]:
        async for page in self._pages((subject, None) for subject in self.checks.manifest.chains):
            for each in page:
                self._note(self.checks.entry(each.entry, each), backlog)
                yield b",\n  " + encode(each.entry)
            # Neighbours share most of their proofs, which so shrink to a tenth.
            proofs = b"".join(_item(Proof(each.index, each.hashes)) for each in page)
            backlog.add("proofs", [(self.checks.entries, zlib.compress(proofs, 1))])
        self.checks.whole()

    def _note(self, record: Record, backlog: _Backlog) -> None:
        if pins := pins_of(record.notes):
            chains = self.checks.manifest.chains
            no_heads = (pin for pin in pins if chains.get(pin.subject) != Extent(pin.seq, pin.hash))
            backlog.add("pins", ((pin, (pin, place_of(record))) for pin in no_heads))
        if attached := record.notes.attachments:
            backlog.add("attachments", ((each.digest, each) for each in attached.values()))
        if self._summary:
            self._summary.add(record)

    async def _pinned(self, backlog: _Backlog) -> AsyncIterator[bytes]:
        for batch in chunked(backlog.read("pins", tuple[Pin, Place]), MAX_EXCERPTS):
            wanted = dict(batch)
            async for page in self._pages((pin.subject, pin.seq) for pin, _ in batch):
                for each in page:
                    pin = self.checks.pinned(each, wanted)
                    if pin.subject not in self.checks.manifest.chains:  # or `entries` has it
                        yield _item(each)
                        if self._summary:
                            self._summary.pinned.append(pin)
            check_no_pin_is_missing(wanted)

    async def _attachments(self, backlog: _Backlog) -> AsyncIterator[bytes]:
        named = backlog.read("attachments", Attachment)
        if not self._query.attachments:
            self.left_out = sum(1 for _ in named)
            return
        limits = MAX_PARALLEL_BYTES, MAX_PARALLEL_ATTACHMENTS
        for batch in constrained_batches(named, *limits, lambda each: each.size, strict=False):
            readings = [self._client.attachment_pages(self._namespace, each.digest) for each in batch]
            firsts = await asyncio.gather(*map(_first_page, readings))
            for attachment, first, rest in zip(batch, firsts, readings, strict=True):
                yield b",\n  %b: " % encode(attachment.digest)
                if first is None:
                    self.left_out += 1
                    yield b"null"
                else:
                    async for text in _content(attachment.digest, first, rest):
                        yield text
                if self._summary:
                    self._summary.has_content[attachment.digest] = first is not None


def _item(value: object) -> bytes:
    return b",\n  " + msgspec.json.format(encode(value), indent=1).replace(b"\n", b"\n  ")


async def _proofs(backlog: _Backlog) -> AsyncIterator[bytes]:
    for packed in backlog.read("proofs", bytes):
        yield zlib.decompress(packed)
        await asyncio.sleep(0)  # nothing here waits, so other requests would


async def _first_page(pages: Pages) -> bytes | None:
    """None if the ledger no longer has the attachment. One that goes later than this fails the file."""
    with ignoring(Code.NOT_FOUND, Code.ERASED):
        return await anext(pages)
    return None


async def _content(digest: str, first: bytes, rest: Pages) -> AsyncIterator[bytes]:
    salt, decoder = first[:SALT_BYTES], codecs.getincrementaldecoder("utf-8")()
    yield b'{\n   "salt": "%b",\n   "json": "' % salt.hex().encode()
    with suppress(UnicodeDecodeError):
        yield encode(decoder.decode(first[SALT_BYTES:]))[1:-1]
        async for page in rest:
            yield encode(decoder.decode(page))[1:-1]
        decoder.decode(b"", final=True)
        if len(salt) == SALT_BYTES:
            yield b'"\n  }'
            return
    raise Refused(Code.CHAIN_DAMAGED, f"attachment {digest} no longer matches its digest")
