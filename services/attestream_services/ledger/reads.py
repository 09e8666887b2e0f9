"""Reads that come straight from the broker: stored lines, their content, and attachments."""

import sys
from collections.abc import Callable
from contextlib import aclosing, suppress

import msgspec
from msgspec import Raw

from attestream.transport.link import Answer, Link
from attestream_contracts.api.queries import LATEST, GetErasures, GetRemoval, ReadAttachment, ReadLines
from attestream_contracts.api.wire import MORE_HEADER, NEXT_HEADER, PULSE_HEADER, read_position
from attestream_contracts.chains.records import opened_line, read_record, skim
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import encode
from attestream_contracts.log.attachments import SALT_BYTES
from attestream_contracts.log.entry import Commit, Damage, split_lines
from attestream_contracts.log.sealing import disclosed
from attestream_contracts.log.subjects import chain_name, erasures_log, namespace_log, query_subject
from attestream_contracts.namespaces.erasure import Erasures, Removal, erased_refusal
from attestream_services.runtime.jetstream.blobs import Blobs
from attestream_services.runtime.jetstream.log import RAW_PAGE_BYTES, Log
from attestream_services.runtime.sealed.keys import Keys
from attestream_services.runtime.sealed.opener import Opener


async def read_lines(log: Log, opener: Callable[[], Opener], namespace: str, query: ReadLines) -> Answer:
    """Each read has an opener of its own, so that none gives content under a key that is destroyed."""
    subject = namespace_log(namespace)
    if query.subject is not None:
        subject = chain_name(namespace, query.subject).log_subject
    if query.after not in (None, LATEST):  # the log is never behind itself, but a wrong position is a mistake
        read_position(query.after)
    until = await log.end() if query.until is None else read_position(query.until)
    after, skip = 0 if query.cursor is None else read_position(query.cursor), 0
    if query.last:
        after, skip = await _find_last(log, subject, query.last, after, until)
    commits, reached = await log.page(subject, after, until) if after < until else ([], after)
    page, open_commit = bytearray(), opener().open
    for commit in commits:
        if commit.trailer and (query.content or query.disclosed):
            page += _with_content(await open_commit(commit), merged=not query.disclosed)
        else:
            page += commit.payload.removesuffix(b"\n") + b"\n"
        if len(page) >= min(RAW_PAGE_BYTES, query.page_bytes or RAW_PAGE_BYTES) and commit is not commits[-1]:
            reached = commit.position
            break
    more = {MORE_HEADER: str(until)} if reached < until else {}
    return Answer(bytes(page).split(b"\n", skip)[-1], {NEXT_HEADER: str(reached), **more})


def _with_content(commit: Commit, *, merged: bool) -> bytes:
    content, lines = commit.content or {}, split_lines(commit.payload)
    for number, line in enumerate(lines):
        with suppress(Damage):  # it is given as it is stored
            if stored := content.get(skim(line)[1].sealed or ""):
                lines[number] = opened_line(read_record(line, content)) if merged else disclosed(line, stored)
    return b"\n".join(lines) + b"\n"


async def _find_last(log: Log, subject: str, lines: int, earliest: int, until: int) -> tuple[int, int]:
    """Where the last lines begin: after which position, and how many lines of that commit to skip."""
    span = lines
    while until > earliest:
        after = max(earliest, until - span)
        async with aclosing(log.read(subject, after, until)) as batches:
            sizes = [
                (each.position, len(split_lines(each.payload))) async for batch in batches for each in batch
            ]
        for position, size in reversed(sizes):
            if size >= lines:
                return position - 1, size - lines
            lines -= size
        until, span = after, span * 4
    return earliest, 0


class Contents:
    """The content of attachments. The log decides what is erased, however far its removal has got.

    It reads first and asks about erasure second: a removal that cut the read short then has its entry.
    """

    def __init__(self, link: Link, keys: Keys) -> None:
        self._link, self._log, self._blobs, self._opener = link, Log(link), Blobs(link), Opener(link, keys)

    async def erasures(self, namespace: str, query: GetErasures) -> Erasures:
        return Erasures((await self._ask(namespace, query.digests, query.producer)).erased)

    async def read(self, namespace: str, query: ReadAttachment) -> Answer:
        digest, page = query.digest, await self._page(namespace, query, RAW_PAGE_BYTES)
        known = await self._ask(namespace, (digest,), query.producer)
        if erased := known.erased.get(digest):
            raise erased_refusal(digest, erased)
        if (
            page is None
            and digest in known.positions
            and (commit := await self._log.at(known.positions[digest]))
        ):
            stored = ((await self._opener.open(commit)).content or {}).get(digest)
            page = Answer(stored, {NEXT_HEADER: "0"}) if stored else None
        if page is None:
            raise Refused(Code.NOT_FOUND, f"namespace {namespace!r} has no attachment {quoted(digest)}")
        return page

    async def to_compare(self, namespace: str, digest: str, offered: Raw | None) -> bytes | None:
        """The JSON with which a repeat is compared. None, which matches anything, once it is erased."""
        if (page := await self._page(namespace, ReadAttachment(digest=digest), sys.maxsize)) is None:
            return None
        content = page.payload[SALT_BYTES:]
        # A true repeat is a duplicate either way, so a retry never waits for the attachments service.
        same = offered is not None and bytes(offered) == content
        if same or not await self._log.last(erasures_log(namespace)):
            return content
        return None if (await self._ask(namespace, (digest,))).erased else content

    async def _ask(self, namespace: str, digests: tuple[str, ...], producer: str | None = None) -> Removal:
        """The attachments service also refuses a producer the attachments of others."""
        asked = GetRemoval(digests=digests, producer=producer, after=LATEST)
        subject = query_subject(namespace, asked.name)
        answer = await self._link.request(subject, encode(asked), {PULSE_HEADER: "1"})
        return msgspec.json.decode(answer.payload, type=Removal)

    async def _page(self, namespace: str, query: ReadAttachment, size: int) -> Answer | None:
        page, position = bytearray(), 0 if query.cursor is None else read_position(query.cursor)
        found = await self._blobs.find(namespace, query.digest)
        if found is None:
            return None
        async for chunk in self._blobs.chunks(found, position):
            if (piece := await self._opener.open_chunk(query.digest, chunk.payload)) is None:
                return None
            if page and len(page) + len(piece) > size:  # so the last page, which is checked, is never empty
                return Answer(bytes(page), {NEXT_HEADER: str(position), MORE_HEADER: "1"})
            page += piece
            position = chunk.position
        return Answer(bytes(page), {NEXT_HEADER: str(position)})
