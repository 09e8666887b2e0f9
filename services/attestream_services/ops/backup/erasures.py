"""Erasures that came after an archive was made: where a restore learns of them, and doing them again."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import aclosing, closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import msgspec
from more_itertools import map_reduce

from attestream.transport.home import Home
from attestream.transport.link import Link
from attestream_contracts.api.access import ATTACHMENTS
from attestream_contracts.chains.chain import Chain, Draft
from attestream_contracts.chains.intake import read_submission
from attestream_contracts.chains.records import read_record
from attestream_contracts.jsontext import encode
from attestream_contracts.log.data import Erased
from attestream_contracts.log.entry import Commit, Damage, Record, read_entry, split_lines
from attestream_contracts.log.erasure import CONTENT_ERASED, ContentErased, covers, erasure_of
from attestream_contracts.log.kind import Event, Facts
from attestream_contracts.log.subjects import WHOLE_LOG, ChainName, chain_name
from attestream_contracts.namespaces.erasure import attachment_erasures, erasure_event
from attestream_contracts.namespaces.events import AttachmentErased
from attestream_contracts.times import format_time
from attestream_services.ledger.chains import Chains
from attestream_services.ops.backup import archive
from attestream_services.runtime.jetstream.blobs import Blobs
from attestream_services.runtime.jetstream.log import Log
from attestream_services.runtime.sealed.keys import Keys
from attestream_services.runtime.sealed.master import MASTER_KEY_FILE, NoMasterKey, read_master
from attestream_services.runtime.sealed.opener import Opener

_SOURCE = "attestream-restore"
_TYPES = (encode(CONTENT_ERASED), encode("attachment.erased"))


class Known(NamedTuple):
    namespace: str
    erased: Erased
    digest: str | None = None
    """Of the one attachment that went. Without it, the content of the chain `erased.subject` did."""


def erasing_lines(commit: Commit) -> Iterator[bytes]:
    for line in split_lines(commit.payload) if any(name in commit.payload for name in _TYPES) else ():
        with suppress(Damage):
            if encode(read_entry(line).type) in _TYPES:
                yield line


def known_to(reader: archive.ArchiveReader) -> Iterator[Known]:
    """A later archive, or a file of keys."""
    for header, body in reader:
        if isinstance(header, archive.LogCommit | archive.Erasure):
            for line in erasing_lines(Commit.stored(0, "", body)):
                with suppress(Damage):
                    yield from _stated_by(read_record(line))


def _stated_by(record: Record) -> Iterator[Known]:
    entry, event = record.entry, record.event
    if erased := erasure_of(record):
        yield Known(entry.namespace, erased)
    elif isinstance(event, AttachmentErased):
        erased = Erased(entry.recordedtime, event.reason, entry.subject, event.by)
        yield from (Known(entry.namespace, erased, digest) for digest in event.digests)


def known_in_home(contents: archive.Contents) -> list[Known]:
    """From the index in the home where the archive was made, if that is here and holds the same ledger."""
    if contents.home is None:
        return []
    index = Home(Path(contents.home)).projections / "attachments.sqlite3"
    select = (
        "SELECT namespace, view, NULL FROM erased_chains UNION ALL SELECT namespace, view, digest FROM erased"
    )
    with suppress(NoMasterKey, sqlite3.Error):
        if read_master(Path(contents.home, MASTER_KEY_FILE)).id.hex() == contents.master_key:
            with closing(sqlite3.connect(f"{index.as_uri()}?mode=ro", uri=True)) as db:
                rows = db.execute(select)
                return [
                    Known(name, msgspec.json.decode(view, type=Erased), digest) for name, view, digest in rows
                ]
    return []


async def erase_again(link: Link, master_path: Path, known: Iterable[Known]) -> int:
    """On a restored log that no ledger writes to yet. Gives how many it lacked. It can be repeated."""
    keys, done = Keys(link, master_path), 0
    chains = Chains(Log(link), Opener(link, keys))
    of_chains, of_attachments = (list[Known](), list[Known]())
    for each in known:
        (of_attachments if each.digest else of_chains).append(each)
    for namespace, erased, _ in of_chains:
        chain = await chains.fresh(chain_name(namespace, erased.subject))
        through = min(erased.through or 0, chain.head.seq)
        if through and not covers(chain.erased, through):
            again = ContentErased(erased.reason, erased.by, through)
            await _append(link, chain, erasure_event(erased.subject, again, f"restored-{through}", _SOURCE))
            await keys.destroy(await _keys_up_to(Log(link), chain.name, through))
            done += 1
    # A large field may have no object. Erased by its digest, it went with no key, so the entry must say so.
    carried = await _large_fields(Log(link)) if any(map(_by_digest, of_attachments)) else set()
    kept = [
        each
        for each in dict.fromkeys(of_attachments)
        if (_by_digest(each) and (each.namespace, each.digest) in carried)
        or await Blobs(link).find(each.namespace, each.digest or "")
    ]
    for (namespace, erased), digests in map_reduce(
        kept, lambda it: it[:2], lambda it: it.digest or ""
    ).items():
        name = ChainName(namespace, "erasure", "restored")
        for event in attachment_erasures(
            name.subject, digests, by=erased.by, reason=erased.reason, source=_SOURCE
        ):
            await _append(link, await chains.fresh(name), event)
        for digest in digests:
            await Blobs(link).remove(namespace, digest)
        done += len(digests)
    return done


def _by_digest(known: Known) -> bool:
    return known.erased.subject.startswith("erasure/")


async def _large_fields(log: Log) -> set[tuple[str, str | None]]:
    """The namespace and digest of each that no entry has erased by its digest."""
    named, erased = set[tuple[str, str | None]](), set[tuple[str, str | None]]()
    async with aclosing(log.read(WHOLE_LOG, 0, await log.end())) as batches:
        async for commits in batches:
            for line in (line for commit in commits for line in split_lines(commit.payload)):
                with suppress(Damage):
                    record = read_record(line)
                    items = record.notes.attachments.values()
                    named.update((record.entry.namespace, item.digest) for item in items if item.large)
                    erased.update((each.namespace, each.digest) for each in _stated_by(record))
    return named - erased


async def _append(link: Link, chain: Chain, event: Event) -> None:
    draft = Draft(chain, format_time(datetime.now(UTC)), lambda _: b"")  # an erasure has no content to salt
    sent = read_submission(chain.name.namespace, encode(event), "")
    if not chain.earlier(sent):
        draft.admit(sent, Facts(), ATTACHMENTS.authid)
        await Log(link).append(chain.name.log_subject, bytes(draft.payload), chain.position)


async def _keys_up_to(log: Log, name: ChainName, through: int) -> list[bytes]:
    last_seq: dict[bytes, int] = {}
    async with aclosing(log.read(name.log_subject, 0, await log.end())) as batches:
        async for commits in batches:
            for commit in commits:
                if trailer := commit.read_trailer():
                    last_seq[trailer.key] = read_entry(split_lines(commit.payload)[-1]).seq
    return [key for key, seq in last_seq.items() if seq <= through]
