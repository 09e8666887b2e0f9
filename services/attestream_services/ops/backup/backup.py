"""Writing one archive from a running ledger."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from attestream.transport.client import Client
from attestream.transport.link import Link
from attestream.transport.settings import Settings
from attestream_contracts.chains.records import read_record
from attestream_contracts.errors import OUTAGES, Code, Refused
from attestream_contracts.jsontext import decode_fields, encode
from attestream_contracts.log.entry import Commit, Damage, is_newer, split_lines
from attestream_contracts.log.subjects import WHOLE_LOG, chain_of_log_subject
from attestream_contracts.times import format_time
from attestream_services.ops.admin import patiently
from attestream_services.ops.backup import ArchiveError, archive
from attestream_services.ops.backup.erasures import erasing_lines
from attestream_services.runtime.jetstream import api, webhooks
from attestream_services.runtime.jetstream.blobs import Blobs
from attestream_services.runtime.jetstream.log import Log
from attestream_services.runtime.jetstream.streams import KEYS
from attestream_services.runtime.jetstream.tokens import TokenBucket
from attestream_services.runtime.sealed.keys import PAGES
from attestream_services.runtime.sealed.master import (
    Master,
    NoMasterKey,
    check_master,
    master_in_force,
    master_path,
)
from attestream_services.runtime.sealed.opener import Opener, ciphertext_of, new_opener

log = logging.getLogger(__name__)

SECRET_FIELD = "signing_key"


async def back_up(
    client: Client,
    settings: Settings,
    path: Path,
    *,
    signing_key: bool,
    keys_path: Path | None,
    on_progress: Callable[[int, int], None],
) -> archive.Contents:
    await client.link()  # Where there is no broker to begin with, there is nothing to wait for.
    master = await patiently(client, partial(_master, master_path(settings)))
    contents = archive.Contents(format_time(datetime.now(UTC)), home=str(settings.home))
    contents.master_key, contents.content_keys = master.id.hex() if master else None, keys_path is None
    with ExitStack() as files:  # the keys take their place first, since they also open older archives
        writer = _new_archive(files, path)
        of_keys = _new_archive(files, keys_path) if keys_path else writer
        # Before the log's end is fixed: a checkpoint ahead of the archive would look like lost history.
        _add_notary(writer, settings.paths.notary, contents, signing_key=signing_key)
        # Before the log and the keys too, so that the archive has what a cursor has passed and a key seals.
        for key, record in await patiently(client, _webhook_records):
            writer.add(archive.WebhookRecord(len(record), key), record)
            contents.webhooks += key.startswith("hook.")
        copy = _LogCopy(client, master_path(settings), writer, contents)
        await copy.run(on_progress)
        if master:
            of_keys.add(archive.MasterKey(len(master.text)), master.text)
        for subject, page in copy.pages.items():
            of_keys.add(archive.KeyPage(len(page), subject), page)
        # Last, so that a token which was revoked meanwhile stays revoked.
        for token_id, record in (await patiently(client, lambda link: TokenBucket(link).records())).items():
            writer.add(archive.Token(len(record), token_id), record)
            contents.tokens += 1
        writer.finish(contents)
        if keys_path:
            for line in copy.erasures:
                of_keys.add(archive.Erasure(len(line)), line)
            of_keys.finish(
                archive.Contents(contents.created_at, master_key=contents.master_key, content_keys=True)
            )
    return contents


async def _webhook_records(link: Link) -> list[tuple[str, bytes]]:
    latest = {key: value async for key, value, _ in webhooks.records(link)}
    return [(key, value) for key, value in latest.items() if value]


def _new_archive(files: ExitStack, path: Path) -> archive.ArchiveWriter:
    return files.enter_context(
        closing(archive.ArchiveWriter(files.enter_context(archive.written_whole(path))))
    )


async def _master(path: Path, link: Link) -> Master | None:
    try:
        return await check_master(link, path) if (await master_in_force(link))[0] else None
    except NoMasterKey as fault:
        raise ArchiveError(fault.message) from None


class _LogCopy:
    """The log, with the attachments, content and keys that its commits need."""

    def __init__(
        self, client: Client, master: Path, writer: archive.ArchiveWriter, contents: archive.Contents
    ) -> None:
        self._client, self._master, self._writer, self._contents = client, master, writer, contents
        self.pages: dict[str, bytes] = {}
        self.erasures: list[bytes] = []
        self._last_page = 0
        self._openers: dict[Link, Opener] = {}

    async def run(self, on_progress: Callable[[int, int], None]) -> None:
        done, end = 0, await patiently(self._client, lambda link: Log(link).end())
        while True:
            while done < end:
                commits, done = await patiently(self._client, partial(_page, done, end))
                for commit in commits:
                    await self._add(commit)
                on_progress(done, end)
            await patiently(self._client, self._read_pages)
            # What was erased before it was copied is not in the archive, so the entry that says so must be.
            if (end := await patiently(self._client, partial(_last_erasure, done))) == done:
                return

    async def _add(self, commit: Commit) -> None:
        lines, contents = split_lines(commit.payload), self._contents
        if chain := chain_of_log_subject(commit.subject):
            for digest in _own_attachments(lines):
                await self._add_attachment(chain.namespace, digest)
        whole, apart = await patiently(self._client, partial(self._with_content, commit))
        self._writer.add(archive.LogCommit(len(whole.message), commit.subject, apart), whole.message)
        self.erasures += erasing_lines(commit)
        contents.commits += 1
        contents.entries += len(lines)
        contents.newer_entries += sum(map(is_newer, lines))

    async def _with_content(self, commit: Commit, link: Link) -> tuple[Commit, bool]:
        """It is opened, so that no archive is called whole whose content cannot be."""
        if link not in self._openers:
            self._openers = {link: new_opener(link, self._master)}
        content, trailer = (await self._openers[link].open(commit)).content, commit.read_trailer()
        self._contents.missing_content += bool(commit.trailer) and content is None
        if trailer is None:
            return commit, False
        # What is erased is left behind, which is the only way to free its room in the log.
        is_erased = await self._openers[link].is_erased(trailer)
        ciphertext = b"" if is_erased else await ciphertext_of(link, commit.subject, trailer) or b""
        inline = msgspec.msgpack.encode(replace(trailer, apart=0, ciphertext=ciphertext))
        return replace(commit, trailer=inline), bool(trailer.apart and ciphertext)

    async def _add_attachment(self, namespace: str, digest: str) -> None:
        try:
            await patiently(self._client, lambda _: self._client.attachment(namespace, digest))
        except Refused as refusal:
            if refusal.code in OUTAGES:
                raise
            if refusal.code != Code.ERASED:
                log.warning("left out of the archive: %s", refusal)
                self._contents.missing_attachments += 1
            return
        self._contents.attachments += 1
        # As it is stored, and so sealed. One that has no object is carried by its commit.
        if stored := await patiently(self._client, lambda link: Blobs(link).get(namespace, digest)):
            self._writer.add(archive.Blob(len(stored), namespace, digest), stored)

    async def _read_pages(self, link: Link) -> None:
        while page := await api.get_message(link, KEYS, seq=self._last_page + 1, next_by_subj=f"{PAGES}.*"):
            self.pages[page.subject], self._last_page = page.payload, page.position


async def _page(after: int, until: int, link: Link) -> tuple[list[Commit], int]:
    return await Log(link).page(WHOLE_LOG, after, until)


async def _last_erasure(after: int, link: Link) -> int:
    """Its position, or `after` if none has come since."""
    last, end = after, await Log(link).end()
    while after < end:
        commits, after = await _page(after, end, link)
        last = max([last, *(commit.position for commit in commits if any(erasing_lines(commit)))])
    return last


def _add_notary(
    writer: archive.ArchiveWriter, folder: Path, contents: archive.Contents, *, signing_key: bool
) -> None:
    """By name, so checkpoints come before the keys: none is signed by a key that the archive lacks."""
    for source, content in _files_in(folder):
        if f'"{SECRET_FIELD}"'.encode() in content:
            content = content if signing_key else _without_key(source, content)
            contents.signing_key = signing_key
        writer.add(archive.NotaryFile(len(content), source.relative_to(folder).as_posix()), content)
        contents.notary_files += 1


def _without_key(path: Path, content: bytes) -> bytes:
    """The file keeps the ledger's id and the verifier keys, which old checkpoints need."""
    try:
        fields = decode_fields(content)
    except (msgspec.DecodeError, UnicodeError):
        fields = {}
    if fields.pop(SECRET_FIELD, None) is None:
        raise ArchiveError(f"cannot take the signing key out of {path}; repair the file, or move it away")
    return encode(fields)


def _files_in(folder: Path) -> Iterator[tuple[Path, bytes]]:
    for path in sorted(folder.iterdir()) if folder.exists() else ():
        if path.suffix == ".tmp":  # a draft, which the notary is about to rename
            continue
        if path.is_dir():
            yield from _files_in(path)
        elif path.stat().st_size > archive.MAX_BODY_BYTES:
            raise ArchiveError(f"{path} is too large to be one of the notary's files; move it elsewhere")
        else:
            yield path, path.read_bytes()


def _own_attachments(lines: list[bytes]) -> Iterator[str]:
    for line in lines:
        with suppress(Damage):  # the line is kept as it is, for `chain verify` to find
            attachments = read_record(line).notes.attachments.values()
            yield from (item.digest for item in attachments if not item.inherited)
