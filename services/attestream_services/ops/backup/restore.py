"""Bringing an archive into an empty home, and into its broker or another empty one."""

import logging
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
import nats.errors
from msgspec.structs import replace
from nats.aio.msg import Msg

from attestream.transport.client import Client
from attestream.transport.home import Home
from attestream.transport.link import Link, Unreachable
from attestream.transport.settings import Settings
from attestream_contracts.errors import Refused
from attestream_contracts.limits import MIB
from attestream_contracts.log.entry import Commit
from attestream_contracts.log.subjects import WHOLE_LOG, admin_subject, chain_of_log_subject, content_subject
from attestream_services.notary.vault import Ending, end_epochs
from attestream_services.ops.admin import patiently
from attestream_services.ops.backup import ArchiveError, archive
from attestream_services.ops.backup.erasures import Known, erase_again, known_in_home, known_to
from attestream_services.ops.up.broker import temporary_broker
from attestream_services.ops.up.home_lock import locked_home, unfinished_restore
from attestream_services.runtime.jetstream import streams, webhooks
from attestream_services.runtime.jetstream.api import BROKER_TIMEOUT_S, call, store
from attestream_services.runtime.jetstream.blobs import Blobs
from attestream_services.runtime.jetstream.log import Conflict, Log
from attestream_services.runtime.jetstream.notary_record import name_restored_notary
from attestream_services.runtime.jetstream.tokens import TokenBucket
from attestream_services.runtime.requests import is_inbox
from attestream_services.runtime.sealed.keys import open_page, seal_page
from attestream_services.runtime.sealed.master import (
    MASTER_SUBJECT,
    Master,
    keep_master,
    master_path,
    read_master,
)
from attestream_services.runtime.startup import SERVICES

log = logging.getLogger(__name__)

MAX_UNANSWERED_COMMITS = 200
MAX_UNANSWERED_BYTES = 4 * MIB

ResultT = TypeVar("ResultT")

_RESTORE = "restore"
_EPOCH_REASON = "The log was restored from an archive of {0.created_at}, and later lines are lost."
_MARK = {"name": streams.RESTORING, "subjects": ["attest.restoring"], "storage": "file", "max_bytes": 1}


class _Target:
    """The broker that is being filled. On each new connection, the restore says again that it is running."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._answering_on: Link | None = None

    async def do(self, step: Callable[..., Awaitable[ResultT]], *arguments: object) -> ResultT:
        """A step takes a link first, and can be repeated: an outage leaves unknown how far it got."""

        async def attempt(link: Link) -> ResultT:
            if link is not self._answering_on:
                with suppress(nats.errors.Error):  # then the link is lost, which the step finds too
                    await link.connection.subscribe(admin_subject(_RESTORE, "status"), cb=_answer)
                self._answering_on = link
            return await step(link, *arguments)

        return await patiently(self.client, attempt)


class Sources(NamedTuple):
    log: archive.ArchiveReader
    keys: archive.ArchiveReader | None = None
    later: Sequence[archive.ArchiveReader] = ()
    """Archives of the same ledger, read only for their erasures."""
    looks_in_home: bool = True


async def restore(
    sources: Sources, settings: Settings, on_progress: Callable[[int, int], None], *, new_epoch: bool = False
) -> archive.Contents:
    home = settings.paths
    _require_empty_home(home)  # before a long check, and again once nobody else can fill it
    contents, known = await check(sources), _later_erasures(sources)
    if new_epoch and not contents.notary_files:
        raise ArchiveError(
            "the archive has none of the notary's files, so the restore cannot begin an epoch; leave "
            "--new-epoch out, and run `attestream epoch` before the first event"
        )
    with locked_home(home, restoring=True):
        _require_empty_home(home)
        async with AsyncExitStack() as broker:
            # A named broker is released last, so that it is emptied again if the home fails.
            with _staged(home) as staging:
                async with _target(settings, staging, broker) as target:
                    end = await _load(
                        sources.log, target, staging, lambda done: on_progress(done, contents.commits)
                    )
                    await _load_keys(sources.keys or sources.log, target, master_path(settings))
                    contents.erased_again = await target.do(erase_again, master_path(settings), known)
                    extended = await target.do(_extended_namespaces, end)
                    if contents.notary_files and (new_epoch or extended):
                        ending = Ending(_EPOCH_REASON.format(contents), None if new_epoch else extended)
                        end_epochs(staging.notary, ending)
                        contents.new_epochs = None if new_epoch else tuple(sorted(extended))
                    await target.do(name_restored_notary, staging.notary / "keys.json")
    return contents


async def _extended_namespaces(link: Link, restored: int) -> frozenset[str]:
    """Where an erasure was repeated, the original had other lines, which its notary may have signed."""
    log = Log(link)
    async with aclosing(log.read(WHOLE_LOG, restored, await log.end())) as batches:
        chains = [chain_of_log_subject(commit.subject) async for commits in batches for commit in commits]
    return frozenset(chain.namespace for chain in chains if chain)


async def check(sources: Sources) -> archive.Contents:
    contents = await sources.log.check()
    for other in filter(None, (sources.keys, *sources.later)):
        if (await other.check()).master_key != contents.master_key and contents.master_key:
            raise ArchiveError(f"{other.name} is of another ledger than {sources.log.name}; name its own")
    keys = (sources.keys or sources.log).contents
    if contents.master_key and not keys.content_keys:
        raise ArchiveError("the archive's keys were kept apart; name the newest file of them with --keys")
    if keys.created_at < contents.created_at:
        raise ArchiveError(
            f"the keys are of {keys.created_at}, before the archive; name the newest file of them"
        )
    return contents


def _later_erasures(sources: Sources) -> list[Known]:
    named = [known for each in (sources.keys, *sources.later) if each for known in known_to(each)]
    return named + known_in_home(sources.log.contents) if sources.looks_in_home else named


async def _load_keys(reader: archive.ArchiveReader, target: _Target, path: Path) -> None:
    """Where the services have a master key already, as in a new cluster, the pages are put under that."""
    for header, body in reader if reader.contents.master_key else ():
        match header:
            case archive.MasterKey():
                if not path.exists():
                    keep_master(path, body)
                theirs, ours = Master(body), read_master(path)
                await target.do(store, MASTER_SUBJECT, ours.id)
            case archive.KeyPage(subject=subject) if keys := open_page(theirs, subject, body):
                await target.do(
                    store, subject, body if ours.id == theirs.id else seal_page(ours, subject, keys)
                )


def _folders(home: Home) -> tuple[Path, ...]:
    """What a restore fills."""
    return home.notary, home.broker


def _require_empty_home(home: Home) -> None:
    own = () if unfinished_restore(home).exists() else _folders(home)
    for folder in (*own, home.projections, home.traces):
        if folder.exists() and any(folder.iterdir()):
            raise ArchiveError(
                f"the home {home.root} is in use: it has {folder.name}/; "
                "set ATTESTREAM_HOME to a new folder, and restore into that"
            )


@contextmanager
def _staged(home: Home) -> Iterator[Home]:
    """A home within the home, whose folders move up at the end. While it exists, `up` does not start."""
    staging = Home(unfinished_restore(home))
    if staging.root.exists():
        _discard(home)
    staging.root.mkdir(mode=0o700)
    try:
        yield staging
        for made, folder in zip(_folders(staging), _folders(home), strict=True):
            if made.exists():
                archive.move(made, folder)
        staging.root.rmdir()
    except BaseException:
        _discard(home)
        raise


def _discard(home: Home) -> None:
    for folder in (*_folders(home), unfinished_restore(home)):
        if folder.is_dir() and not folder.is_symlink():
            shutil.rmtree(folder)


@asynccontextmanager
async def _target(settings: Settings, staging: Home, later: AsyncExitStack) -> AsyncIterator[_Target]:
    """A broker of our own is stopped before its folder moves. A named one stays marked until `later` ends."""
    if settings.nats_url:
        target = _Target(await later.enter_async_context(Client(settings, "attestream-restore")))
        await later.enter_async_context(_emptied_on_failure(target, settings.replicas))
        yield target
        return
    async with (
        temporary_broker(settings, staging.broker) as url,
        Client(settings.changed(nats_url=url)) as client,
    ):
        await (target := _Target(client)).do(streams.ensure_streams)
        yield target


async def _load(
    reader: archive.ArchiveReader, target: _Target, staging: Home, on_progress: Callable[[int], None]
) -> int:
    """Gives the log's last position."""
    waiting: list[tuple[str, bytes]] = []
    stored = waiting_bytes = 0
    for header, body in reader:
        match header:
            case archive.NotaryFile(path=path):
                staging.notary.mkdir(mode=0o700, exist_ok=True)
                (staging.notary / path).parent.mkdir(parents=True, exist_ok=True)
                with archive.written_whole(staging.notary / path) as file:
                    file.write(body)
            case archive.Blob(namespace=namespace, digest=digest):
                await target.do(lambda link, *blob: Blobs(link).put(*blob), namespace, digest, body)
            case archive.Token(id=token_id):
                await target.do(lambda link, *token: TokenBucket(link).restore(*token), token_id, body)
            case archive.WebhookRecord(key=key):
                await target.do(store, webhooks.PREFIX + key, body)
            case archive.LogCommit(subject=subject):
                waiting.append(
                    (subject, await target.do(_put_apart, subject, body) if header.apart else body)
                )
                waiting_bytes += len(body)
        if len(waiting) >= MAX_UNANSWERED_COMMITS or waiting_bytes >= MAX_UNANSWERED_BYTES:
            on_progress(stored := await target.do(_extend, waiting, stored))
            waiting, waiting_bytes = [], 0
    return await target.do(_extend, waiting, stored)


async def _put_apart(link: Link, subject: str, message: bytes) -> bytes:
    commit = Commit.stored(0, subject, message)
    if (trailer := commit.read_trailer()) is None:
        return message
    apart = await store(link, content_subject(subject), trailer.ciphertext)
    return replace(
        commit, trailer=msgspec.msgpack.encode(replace(trailer, apart=apart, ciphertext=b""))
    ).message


async def _extend(link: Link, commits: list[tuple[str, bytes]], end: int) -> int:
    try:
        return await Log(link).extend(commits, end)
    except Conflict:
        cause = "the broker has lost a part of the restore, or something else writes to its log"
        raise ArchiveError(f"{cause}; check the broker, and run the restore again") from None


@asynccontextmanager
async def _emptied_on_failure(target: _Target, replicas: int) -> AsyncIterator[None]:
    """Mark an empty broker while it is filled, so that no ledger starts on half a log, even after a kill."""
    await patiently(target.client, _require_unused)  # before it answers as a restore itself
    if await target.do(streams.stream_info, streams.RESTORING):
        await target.do(_empty)
    await target.do(_mark, replicas)
    own_tokens = await target.do(lambda link: TokenBucket(link).records())
    try:
        yield
    except BaseException:
        try:  # not patiently: this may follow Ctrl-C, or the end of all patience
            await _empty(link := await target.client.link())
            await TokenBucket(link).forget(kept=own_tokens)
            await _unmark(link)
        except Refused as refusal:
            log.warning("the broker keeps a part of the archive (%s); run the restore again", refusal)
        raise
    await target.do(_unmark)


async def _mark(link: Link, replicas: int) -> None:
    for name in (streams.LOG, streams.BLOBS):
        if (info := await streams.stream_info(link, name)) and info["state"]["last_seq"]:
            raise ArchiveError(
                f"the broker is not empty: its stream {name} has been written to; "
                "name another in ATTESTREAM_NATS_URL, or unset that to restore into the home"
            )
    try:
        await streams.create_streams(link, replicas)
    except streams.UnsafeStream as hazard:
        raise ArchiveError(str(hazard)) from None
    await streams.create_stream(link, _MARK, replicas)


async def _unmark(link: Link) -> None:
    if await streams.stream_info(link, streams.RESTORING):
        await call(link, f"STREAM.DELETE.{streams.RESTORING}")


async def _answer(request: Msg) -> None:
    if is_inbox(request.reply):
        await request.respond(b"")


async def _require_unused(link: Link) -> None:
    for name in (*SERVICES, _RESTORE):
        try:
            await link.connection.request(admin_subject(name, "status"), timeout=BROKER_TIMEOUT_S)
        except nats.errors.NoRespondersError:
            continue
        except nats.errors.Error as error:
            message = f"cannot tell whether {name} is running on the broker ({error}); try again"
            raise Unreachable(message) from error
        raise ArchiveError(f"the broker is in use: {name} is running on it; stop that, or name another")


async def _empty(link: Link) -> None:
    """The log cannot be purged. Each stream is made again, with the settings that its operator gave it."""
    for name in (streams.LOG, streams.BLOBS, streams.KEYS, streams.CONTENT):
        if info := await streams.stream_info(link, name):
            await call(link, f"STREAM.DELETE.{name}")
            await call(link, f"STREAM.CREATE.{name}", info["config"])
