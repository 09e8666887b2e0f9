"""Reads that come straight from the broker, byte for byte: stored lines and attachments."""

from contextlib import aclosing

from attestream._link import Answer
from attestream_contracts.entry import split_lines
from attestream_contracts.limits import MIB
from attestream_contracts.queries import LATEST, ReadAttachment, ReadLines
from attestream_contracts.subjects import chain_name, namespace_log
from attestream_contracts.wire import MORE_HEADER, NEXT_HEADER, read_position
from attestream_services.broker.blobs import Blobs
from attestream_services.broker.log import Log

RAW_PAGE_BYTES = 4 * MIB


async def read_lines(log: Log, namespace: str, query: ReadLines) -> Answer:
    subject = namespace_log(namespace)
    if query.subject is not None:
        subject = chain_name(namespace, query.subject).log_subject
    if query.after not in (None, LATEST):  # the log is never behind itself, but a wrong position is a mistake
        read_position(query.after)
    until = await log.end() if query.until is None else read_position(query.until)
    after, skip = 0 if query.cursor is None else read_position(query.cursor), 0
    if query.last:
        after, skip = await _find_last(log, subject, query.last, after, until)
    page, headers = bytearray(), {NEXT_HEADER: str(max(after, until))}
    if after < until:
        async with aclosing(log.read(subject, after, until)) as batches:
            async for commits in batches:
                page += b"".join(commit.payload.removesuffix(b"\n") + b"\n" for commit in commits)
                if commits and len(page) >= RAW_PAGE_BYTES:
                    headers = {NEXT_HEADER: str(commits[-1].position), MORE_HEADER: str(until)}
                    break
    return Answer(bytes(page.split(b"\n", skip)[-1]), headers)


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


async def read_attachment(blobs: Blobs, namespace: str, query: ReadAttachment) -> Answer:
    page, position = bytearray(), 0 if query.cursor is None else read_position(query.cursor)
    async for chunk in blobs.chunks(namespace, query.digest, position):
        page += chunk.payload
        position = chunk.position
        if len(page) >= RAW_PAGE_BYTES:
            return Answer(bytes(page), {NEXT_HEADER: str(position), MORE_HEADER: "1"})
    return Answer(bytes(page), {NEXT_HEADER: str(position)})
