import asyncio
import gzip
import json
import signal
import stat

import pytest

from attestream.transport import link as link_module
from attestream.transport.client import Client
from attestream.transport.settings import Settings
from attestream_contracts.api import access
from attestream_contracts.errors import Refused
from attestream_contracts.log.subjects import WHOLE_LOG
from attestream_services.ops import admin
from attestream_services.ops.backup import ArchiveError
from attestream_services.ops.backup import restore as restoring
from attestream_services.ops.backup.archive import ArchiveReader, LogCommit
from attestream_services.ops.up import broker as local_broker
from attestream_services.ops.up.home_lock import locked_home
from attestream_services.runtime.jetstream import api
from attestream_services.runtime.jetstream.blobs import Blobs
from attestream_services.runtime.jetstream.log import Log
from attestream_services.runtime.jetstream.streams import BLOBS, LOG, create_streams, stream_info
from attestream_services.runtime.jetstream.tokens import TokenBucket
from attestream_services.runtime.startup import CannotStart
from tests.support.backups import backup, restore
from tests.support.erasure import digests_in, erased, private
from tests.support.history import started, step
from tests.support.services import Services

KEYS = {"ledger": "1f", "signing_key": "c2VjcmV0", "verifier_keys": ["public"]}


@pytest.fixture
async def source(services):
    """A ledger with two namespaces, an attachment, and a notary's folder."""
    await services.start("ledger", "attachments")
    await services.record(private(started("r", input="the secret"), "input"), step("r"))
    await services.record(started("r"), namespace="other")
    await services.record(step("r"))
    notary = services.settings.paths.notary
    (notary / "checkpoints").mkdir(parents=True)
    (notary / "checkpoints/default.json").write_text("{}")
    for name in ("keys.json", "keys.tmp"):
        (notary / name).write_text(json.dumps(KEYS))
    return services


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger.backup"


@pytest.fixture
def empty_broker(process_broker):
    return process_broker


@pytest.fixture
async def named(empty_broker, tmp_path):
    """An empty broker and an empty home."""
    async with Services(empty_broker.url, tmp_path / "restored") as running:
        yield running


async def commits(services):
    log = Log(await services.client.link())
    return (await log.page(WHOLE_LOG, 0, await log.end()))[0]


def left_in(home):
    return {path.name for path in home.iterdir()} - {"logs", "up.lock"}


def break_off(monkeypatch, error):
    """Fail a restore once it has written everything."""
    extend = Log.extend

    async def failing(*args):
        await extend(*args)
        raise error

    monkeypatch.setattr(Log, "extend", failing)


async def test_a_named_broker_gets_the_same_commits_and_attachments(source, named, path):
    await source.record(*(started(f"many-{number}") for number in range(450)))
    contents = await backup(source, path)
    assert (contents.entries, contents.attachments, contents.signing_key) == (454, 1, True)
    assert await restore(path, named.settings) == contents
    assert await commits(named) == await commits(source)
    keys = named.settings.paths.notary / "keys.json"
    assert json.loads(keys.read_text()) == KEYS
    assert {stat.S_IMODE(each.stat().st_mode) for each in (path, keys)} == {0o600}
    assert left_in(named.settings.home) == {"notary", "content.key"}

    await named.start("ledger", "attachments")
    (digest,) = digests_in(await named.lines())
    assert await named.client.attachment("default", digest) == await source.client.attachment(
        "default", digest
    )
    assert (await named.record(step("r")))[0].seq == 4


async def test_without_the_signing_key_the_rest_of_the_notarys_files_is_kept(source, path):
    contents = await backup(source, path, signing_key=False)
    plain = gzip.decompress(path.read_bytes())
    assert (contents.signing_key, contents.notary_files) == (False, 2)
    assert KEYS["signing_key"].encode() not in plain
    assert b'{"ledger":"1f","verifier_keys":["public"]}' in plain


async def test_the_notarys_files_are_never_ahead_of_the_log(source, path, monkeypatch):
    end = Log.end

    async def signing_meanwhile(log):
        position = await end(log)
        (source.settings.paths.notary / "checkpoints/default.json").write_text("ahead")
        return position

    monkeypatch.setattr(Log, "end", signing_meanwhile)
    await backup(source, path)
    assert b"ahead" not in gzip.decompress(path.read_bytes())


async def test_an_erasure_during_the_backup_is_in_it_with_all_before_it(source, path, monkeypatch):
    attachment = Client.attachment

    async def erased_first(client, namespace, digest):
        await source.record(step("r"))
        await source.record(erased(digest))
        await source.record(step("r", "after the end"))
        return await attachment(client, namespace, digest)

    monkeypatch.setattr(Client, "attachment", erased_first)
    contents = await backup(source, path)
    assert (contents.attachments, contents.missing_attachments) == (0, 0)
    with path.open("rb") as file:
        archived = [body for header, body in ArchiveReader(file) if isinstance(header, LogCommit)]
    assert archived == [commit.message for commit in await commits(source)][:-1]


async def test_a_lost_attachment_is_counted_and_a_failed_backup_leaves_the_last_one(
    source, path, monkeypatch
):
    monkeypatch.setattr(admin, "RECONNECT_GRACE_S", 0.1)
    await Blobs(await source.client.link()).remove("default", *digests_in(await source.lines()))
    assert (await backup(source, path)).missing_attachments == 1
    last = path.read_bytes()
    await source.stop("ledger")
    with pytest.raises(Refused, match="no service answers"):
        await backup(source, path)
    assert [each.read_bytes() for each in path.parent.glob("ledger.backup*")] == [last]


async def test_a_damaged_archive_touches_neither_home_nor_broker(source, named, path):
    await backup(source, path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ArchiveError, match="cut off"):
        await restore(path, named.settings)
    assert not named.settings.home.exists()
    assert await stream_info(await named.client.link(), LOG) is None


async def test_a_home_or_a_broker_in_use_is_refused_and_left_alone(source, path, tmp_path):
    await backup(source, path)
    before, elsewhere = await commits(source), source.settings.changed(home=tmp_path / "new")
    with pytest.raises(ArchiveError, match="is in use: it has notary/"):
        await restore(path, source.settings)
    with locked_home(elsewhere.paths), pytest.raises(CannotStart, match="already running"):
        await restore(path, elsewhere)
    with pytest.raises(ArchiveError, match="ledger is running on it"):
        await restore(path, elsewhere)
    await source.stop()
    with pytest.raises(ArchiveError, match="is not empty"):
        await restore(path, elsewhere)
    assert (await commits(source), left_in(elsewhere.home)) == (before, set())
    assert (source.settings.paths.notary / "keys.json").exists()


async def test_a_restore_that_fails_empties_the_broker_and_keeps_its_settings(source, named, path):
    await backup(source, path)
    await create_streams(await named.client.link())
    streams = named.nats.jetstream()
    await streams.update_stream((await streams.stream_info(LOG)).config, max_bytes=700)
    with pytest.raises(Refused, match="no room"):
        await restore(path, named.settings)
    assert [await named.stored(LOG), await named.stored(BLOBS), left_in(named.settings.home)] == [0, 0, set()]
    assert (await streams.stream_info(LOG)).config.max_bytes == 700
    await named.start("ledger")


async def test_an_interrupted_restore_into_a_home_leaves_it_empty(source, path, tmp_path, monkeypatch):
    await backup(source, path)
    break_off(monkeypatch, asyncio.CancelledError)
    with pytest.raises(asyncio.CancelledError):
        await restore(path, Settings(home=tmp_path / "new"))
    assert left_in(tmp_path / "new") == set()


async def test_nothing_starts_on_what_a_killed_restore_left_and_a_second_one_finishes(
    source, named, path, monkeypatch
):
    class Killed(BaseException):
        pass

    async def killed(_):
        raise Killed

    await backup(source, path)
    with monkeypatch.context() as patch:
        break_off(patch, Killed)
        patch.setattr(restoring, "_empty", killed)
        patch.setattr(restoring, "_discard", lambda _: None)
        with pytest.raises(Killed):
            await restore(path, named.settings)
    with pytest.raises(CannotStart, match="did not finish"), locked_home(named.settings.paths):
        pass
    named.launch("ledger")
    with pytest.raises(CannotStart, match="has not finished"):
        await named.wait_ready("ledger")
    with pytest.raises(CannotStart):
        await named.stop()

    await restore(path, named.settings)
    await named.start("ledger")
    assert (await commits(named), left_in(named.settings.home)) == (
        await commits(source),
        {"notary", "content.key"},
    )


async def bucket_of(services):
    await create_streams(link := await services.client.link())
    return TokenBucket(link)


@pytest.fixture
async def issued(source, monkeypatch):
    """Three tokens of the source, of which the last is revoked."""
    monkeypatch.setattr(access, "RECHECK_S", 0)
    bucket = await bucket_of(source)
    tokens = [
        await bucket.create(name, access.NewToken("reader")) for name in ("default", "other", "default")
    ]
    await bucket.revoke("default", tokens[-1].id)
    return tokens


async def test_tokens_come_back_with_their_revocations_and_the_archive_has_no_secret(
    source, issued, named, path
):
    assert (await backup(source, path)).tokens == 3
    assert not any(token.token[-32:].encode() in gzip.decompress(path.read_bytes()) for token in issued)
    await restore(path, named.settings)
    found = [await (await bucket_of(named)).find(token.id) for token in issued]
    assert [each.sha256 for each in found] == [access.hash_token(token.token) for token in issued]
    assert [bool(each.token.revoked_at) for each in found] == [False, False, True]


async def test_a_revocation_wins_whether_the_archive_or_the_broker_has_it(source, issued, named, path):
    theirs, ours = await bucket_of(source), await bucket_of(named)
    for token in issued[:2]:
        await ours.restore(token.id, (await theirs.records())[token.id])
    await ours.revoke("default", issued[0].id)
    await theirs.revoke("other", issued[1].id)
    deleted, own = [await bucket.create("default", access.NewToken("admin")) for bucket in (theirs, ours)]
    await (await named.nats.jetstream().key_value("ATTEST_TOKENS")).delete(deleted.id)
    await backup(source, path)
    await restore(path, named.settings)
    assert [token.id for token in await ours.tokens("*") if not token.revoked_at] == [own.id]


async def test_a_restore_that_fails_leaves_no_token_of_the_archive_working(
    source, issued, named, path, monkeypatch
):
    bucket = await bucket_of(named)
    own = await bucket.create("default", access.NewToken("admin"))
    await backup(source, path)
    with monkeypatch.context() as patch:
        break_off(patch, asyncio.CancelledError)
        with pytest.raises(asyncio.CancelledError):
            await restore(path, named.settings)
    assert set(await bucket.records()) == {own.id, issued[-1].id}
    await restore(path, named.settings)
    assert len(await bucket.tokens("*")) == 4


def pause_at(monkeypatch, server, prefix, count):
    """Stop a server as it is sent a request, until the sender has given the connection up."""
    publish, seen = link_module.Link.publish, []

    async def pausing(link, subject, *arguments, **options):
        if subject.startswith(prefix) and link.connection.options["name"] in (
            "attestream",
            "attestream-restore",
        ):
            seen.append(subject)
            if len(seen) == count:
                server.signal(signal.SIGSTOP)
                link.on_lost.add(lambda: server.signal(signal.SIGCONT))
        await publish(link, subject, *arguments, **options)

    monkeypatch.setattr(link_module.Link, "publish", pausing)
    monkeypatch.setattr(link_module, "PING_INTERVAL_S", 0.3)
    monkeypatch.setattr(api, "BROKER_TIMEOUT_S", 0.5)
    return seen


@pytest.mark.parametrize(
    ("prefix", "count"),
    [
        ("$JS.API.STREAM.CREATE", 2),
        ("$O.ATTEST_BLOBS.C", 1),
        ("attest.log", 100),
        ("$KV", 2),
        ("$JS.API.STREAM.DELETE", 1),
    ],
)
async def test_a_restore_waits_for_a_paused_broker_and_stores_nothing_twice(
    source, issued, named, empty_broker, path, monkeypatch, prefix, count
):
    await source.record(*(started(f"many-{number}") for number in range(250)))
    await backup(source, path)
    with monkeypatch.context() as patch:
        seen = pause_at(patch, empty_broker, prefix, count)
        await restore(path, named.settings)
    assert len(seen) >= count
    assert await commits(named) == await commits(source)
    assert await named.stored(BLOBS) == await source.stored(BLOBS)
    assert await (await bucket_of(named)).records() == await (await bucket_of(source)).records()
    await named.start("ledger")


@pytest.mark.parametrize("prefix", ["$JS.API.CONSUMER.MSG.NEXT", "attest.query", "$JS.API.STREAM.MSG.GET.KV"])
async def test_a_backup_waits_for_a_paused_broker(
    source, issued, named, empty_broker, path, monkeypatch, prefix
):
    await backup(source, path)
    await restore(path, named.settings)
    await named.start("ledger", "attachments")
    await named.client.close()  # so that the next connection pings sooner
    seen, again = pause_at(monkeypatch, empty_broker, prefix, 1), path.with_name("again")
    await backup(named, again)
    with path.open("rb") as first, again.open("rb") as second:
        assert list(ArchiveReader(second)) == list(ArchiveReader(first))
    assert seen


async def test_a_restore_does_not_take_anothers_write_for_its_own(source, named, path, monkeypatch):
    extend = Log.extend

    async def after_another(log, *arguments):
        await log.append("attest.log.default.run.r", b"another", 0)
        return await extend(log, *arguments)

    await backup(source, path)
    monkeypatch.setattr(Log, "extend", after_another)
    with pytest.raises(ArchiveError, match="something else writes"):
        await restore(path, named.settings)


async def test_a_restore_does_not_wait_for_its_own_broker_once_that_has_died(
    source, path, tmp_path, monkeypatch
):
    run_once, died = local_broker.run_once, asyncio.Event()

    async def dying(*arguments):
        running = asyncio.create_task(run_once(*arguments))
        await died.wait()
        running.cancel()
        await asyncio.wait([running])
        return "was killed", []

    async def unanswered(*_):
        died.set()
        raise link_module.Unreachable("no answer")

    await backup(source, path)
    monkeypatch.setattr(local_broker, "run_once", dying)
    monkeypatch.setattr(Log, "extend", unanswered)
    with pytest.raises(CannotStart, match="the broker was killed"):
        await restore(path, Settings(home=tmp_path / "new"))
    assert left_in(tmp_path / "new") == set()
