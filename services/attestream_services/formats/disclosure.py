"""Fetching the content that evidence discloses, and keeping other runs' content out of it."""

import asyncio
import codecs
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from math import inf
from typing import Any

from more_itertools import constrained_batches

from attestream.transport.client import Client
from attestream.transport.link import ignoring
from attestream_contracts.api.queries import ReadLines
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import MIB
from attestream_contracts.log.attachments import SALT_BYTES
from attestream_contracts.log.data import Attachment
from attestream_contracts.log.entry import Damage, Record, read_entry, split_lines
from attestream_contracts.log.erasure import erasure_of
from attestream_contracts.log.sealing import NO_CONTENTS, Contents, split_disclosed
from attestream_contracts.proof.summary import read_trace
from attestream_contracts.spans.fold import RecordedTrace, SpanRun

PAGE_BYTES = MIB
MAX_PARALLEL_CHAINS = 8
MAX_PARALLEL_ATTACHMENTS = 16
MAX_PARALLEL_BYTES = 4 * MIB

Pages = AsyncIterator[bytes]


def check_can_be_withheld(record: Record[Any]) -> None:
    """For a file that is to have no content. A line cannot be proven without all of it."""
    subject = record.entry.subject
    if record.entry.format == 1 and subject.startswith(("run/", "otel/")):
        cause = f"entry {record.entry.seq} of {quoted(subject)} is of format 1, and holds its content itself"
        raise Refused(Code.INVALID_REQUEST, f"{cause}; to hand that over, ask for the file with --content")


def of_runs(records: Sequence[Record[Any]], wanted: Callable[[SpanRun, RecordedTrace], bool]) -> list[Record]:
    """The entries of a trace whose content is that of the wanted runs."""
    trace = read_trace(records[0].entry.subject, records)
    owners = {run.owner for run in trace.runs.values() if wanted(run, trace)}
    alone = len(owners) == len(trace.runs)
    # A log record whose span has not come may be that of a run which has yet to show.
    own: set[str | None] = {
        name for name, each in trace.tree.changed.items() if alone or each.owner in owners
    }
    own |= {None} if alone else set()
    return [record for record in records if getattr(record.event, "span_id", None) in own]


def note_erasure(erased: dict[str, int], record: Record[Any]) -> None:
    """`erased` has, by subject, the last entry whose content its chain has erased."""
    if found := erasure_of(record):
        erased[found.subject] = max(erased.get(found.subject, 0), found.through or 0)


class SealedContent:
    """Reads chains in a given order, a few ahead. Close it.

    A key goes a moment after its erasure is recorded, and a file that shows the erasure must not outrun that.
    """

    def __init__(
        self, client: Client, namespace: str, subjects: Iterable[str], erased: Mapping[str, int]
    ) -> None:
        self._erased = erased
        self._client, self._namespace, self._subjects = client, namespace, iter(subjects)
        self._ahead: dict[
            str, tuple[asyncio.Future[tuple[bytes, str]], AsyncIterator[tuple[bytes, str]]]
        ] = {}

    def close(self) -> None:
        for first, _ in self._ahead.values():
            if not first.cancel():
                first.exception()  # so that asyncio does not report it as unseen

    async def of(
        self, subject: str, wanted: Iterable[tuple[int, str]]
    ) -> AsyncIterator[tuple[str, bytes | None]]:
        """For entries of the next chain, by rising `seq` and digest: the salt and JSON, if they are kept."""
        for each in islice(self._subjects, MAX_PARALLEL_CHAINS - len(self._ahead)):
            pages = self._client.pages(
                self._namespace, ReadLines(subject=each, disclosed=True, page_bytes=PAGE_BYTES)
            )
            self._ahead[each] = asyncio.ensure_future(anext(pages)), pages
        first, rest = self._ahead.pop(subject)
        stored = _contents((await first)[0], rest)
        at: float = 0
        for seq, digest in wanted:
            while at < seq:
                at, contents = await anext(stored, (inf, NO_CONTENTS))
            yield digest, contents.get(digest) if seq > self._erased.get(subject, 0) else None
        await stored.aclose()


async def _contents(
    page: bytes | None, rest: AsyncIterator[tuple[bytes, str]]
) -> AsyncGenerator[tuple[float, Contents], None]:
    while page is not None:
        for text in split_lines(page):
            line, contents = split_disclosed(text)
            with suppress(Damage):  # a stray line, which is part of no chain
                yield read_entry(line).seq, contents
        page, _ = await anext(rest, (None, ""))


async def attached(
    client: Client, namespace: str, attachments: Iterable[Attachment]
) -> AsyncIterator[tuple[str, Pages | None]]:
    """Each digest, with the pages of its salt and JSON, or None if the ledger no longer has it."""
    limits = MAX_PARALLEL_BYTES, MAX_PARALLEL_ATTACHMENTS
    for batch in constrained_batches(attachments, *limits, lambda each: each.size, strict=False):
        readings = [client.attachment_pages(namespace, each.digest) for each in batch]
        firsts = await asyncio.gather(*map(_first_page, readings))
        for attachment, first, rest in zip(batch, firsts, readings, strict=True):
            yield attachment.digest, None if first is None else _joined(first, rest)


async def _first_page(pages: Pages) -> bytes | None:
    """One that goes later than this fails the file."""
    with ignoring(Code.NOT_FOUND, Code.ERASED):
        return await anext(pages)
    return None


async def _joined(first: bytes, rest: Pages | None = None) -> Pages:
    yield first
    if rest:
        async for page in rest:
            yield page


def as_pages(stored: bytes | None) -> Pages | None:
    return None if stored is None else _joined(stored)


async def content_json(digest: str, pages: Pages | None, indent: bytes = b"") -> AsyncIterator[bytes]:
    """A `Content` or null, in pieces that end between two characters."""
    if pages is None:
        yield b"null"
        return
    first, decoder = await anext(pages), codecs.getincrementaldecoder("utf-8")()
    salt, inner = first[:SALT_BYTES], indent and indent + b" "
    yield b'{%b"salt": "%b",%b"json": "' % (inner, salt.hex().encode(), inner)
    with suppress(UnicodeDecodeError):
        yield encode(decoder.decode(first[SALT_BYTES:]))[1:-1]
        async for page in pages:
            yield encode(decoder.decode(page))[1:-1]
        decoder.decode(b"", final=True)
        if len(salt) == SALT_BYTES:
            yield b'"%b}' % indent
            return
    raise Refused(Code.CHAIN_DAMAGED, f"attachment {digest} no longer matches its digest")
