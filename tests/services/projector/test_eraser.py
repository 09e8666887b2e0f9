import json

import pytest

from attestream.transport.link import Unreachable
from attestream_contracts.api.queries import LATEST, GetPurge, GetRemoval
from attestream_contracts.errors import Refused
from attestream_contracts.limits import MAX_MESSAGE_BYTES
from attestream_projections.store import Store
from attestream_services.projector import eraser
from attestream_services.runtime.jetstream import blobs as blob_store
from attestream_services.runtime.jetstream.blobs import Blobs
from attestream_services.runtime.jetstream.streams import BLOBS, BUCKET
from tests.support import async_wait_until
from tests.support.erasure import (
    content_erased,
    digests_in,
    erased,
    files_holding,
    opened_with_keys_left,
    private,
)
from tests.support.history import configured, started, step
from tests.support.services import Services

SECRET = "marker-5d1c"
LONG = SECRET * (MAX_MESSAGE_BYTES // 5)
"""Takes three chunks."""
DIGEST = "d" * 64


@pytest.fixture
def broker(process_broker):
    """One whose files the test can search."""
    return process_broker


@pytest.fixture
async def blobs(services):
    await services.start("ledger")
    return Blobs(await services.client.link())


async def record_private(services, run, value):
    await services.record(private(started(run, input=value), "input") | {"id": "1"})
    return digests_in(await services.lines(f"run/{run}"))[0]


async def content(services, digest):
    try:
        return json.loads((await services.client.attachment("default", digest))[1])
    except Refused as refusal:
        return refusal.code


async def until_removed(services, digest):
    async def is_removed():
        removal = await services.client.ask("default", GetRemoval(digests=(digest,), after=LATEST))
        return removal.erased and not removal.unfinished

    await async_wait_until(is_removed)


def fail_after(monkeypatch, name, calls):
    """Cut the object store off from the broker after some calls of one of its functions."""
    real, left = getattr(blob_store, name), iter(range(calls))

    async def failing(*args):
        if next(left, None) is None:
            raise Unreachable("cut off")
        return await real(*args)

    monkeypatch.setattr(blob_store, name, failing)


async def test_a_removal_overwrites_what_the_object_stores_own_delete_leaves(services, blobs, tmp_path):
    bucket = await services.nats.jetstream().object_store(BUCKET)
    for digest, stored in (("a" * 64, b"neighbour"), ("b" * 64, b"only-purged"), (DIGEST, LONG.encode())):
        await blobs.put("default", digest, stored)
    assert (await bucket.get(f"default/{DIGEST}")).data == LONG.encode()
    await blobs.remove("default", DIGEST)
    assert files_holding(tmp_path, SECRET) == []
    await bucket.delete(f"default/{'b' * 64}")
    assert [path.suffix for path in files_holding(tmp_path, "only-purged")] == [".blk"]
    assert await blobs.get("default", "a" * 64) == b"neighbour"


def opened(services, folder, *digests):
    return opened_with_keys_left(folder, services.settings.home / "content.key", digests)


async def test_the_entry_withholds_the_content_and_an_interrupted_removal_is_finished(
    services, blobs, broker, tmp_path, monkeypatch
):
    kept, digest = await record_private(services, "kept", "stays"), await record_private(services, "r", LONG)
    await services.record(erased(digest))
    assert await content(services, digest) == "unavailable"

    stored = await services.stored(BLOBS)
    with monkeypatch.context() as patch:
        fail_after(patch, "call", 1)
        await services.start("attachments")

        async def has_begun():
            return await services.stored(BLOBS) == stored - 1

        await async_wait_until(has_begun)
        assert SECRET in opened(services, tmp_path, digest)
        assert await content(services, digest) == "erased"
        (again,) = await services.record(private(started("r", input=LONG), "input") | {"id": "1"})
        assert again.duplicate
        await services.stop("attachments")

    broker.kill()
    broker.start()
    await services.start("attachments")
    await services.wait_ready("ledger")
    await until_removed(services, digest)
    assert SECRET not in opened(services, tmp_path, digest)
    assert (await content(services, digest), await content(services, kept)) == ("erased", "stays")


async def test_an_erasure_in_another_namespace_has_no_effect(services, blobs):
    digest = await record_private(services, "r", "stays")
    await services.start("attachments")
    await services.record(erased(digest), namespace="other")
    await services.record(erased(DIGEST))
    await until_removed(services, DIGEST)
    assert await content(services, digest) == "stays"


async def test_attachments_are_erased_at_their_age(services, blobs, tmp_path):
    await services.start("attachments")
    digest = await record_private(services, "r", SECRET)
    await services.record(
        configured(erase_after_days=30), private(started("r", input=1), "input"), namespace="b"
    )
    await services.record(configured(erase_after_days=1e-7))
    await until_removed(services, digest)
    assert SECRET not in opened(services, tmp_path, digest)
    (erasure,) = (entry for entry in map(json.loads, await services.lines()) if "digests" in entry["data"])
    assert erasure["data"]["reason"] == "older than the namespace's erase_after_days of 1e-07"
    assert erasure["authid"] == "attestream-attachments"
    assert len(await services.lines(namespace="b")) == 2


async def test_old_orphans_go_whole_or_half_written_and_nothing_else(services, blobs, tmp_path, monkeypatch):
    kept = await record_private(services, "r", "stays")
    await blobs.put("default", "a" * 64, SECRET.encode())
    with monkeypatch.context() as patch:
        fail_after(patch, "store", 2)
        with pytest.raises(Unreachable):
            await blobs.put("default", DIGEST, LONG.encode())
    looks = count_looks(monkeypatch)
    await services.start("attachments")
    await async_wait_until(lambda: len(looks) > 2)
    assert await services.stored(BLOBS) == 6, "an object may still be waiting for its entry"
    monkeypatch.setattr(eraser, "ORPHAN_AGE_S", 0)

    async def swept():
        return await services.stored(BLOBS) == 2

    await async_wait_until(swept)
    assert (files_holding(tmp_path, SECRET), await content(services, kept)) == ([], "stays")


async def test_nothing_is_an_orphan_while_the_log_has_an_unreadable_line(services, blobs, monkeypatch):
    await blobs.put("default", DIGEST, b"maybe named")
    await services.nats.jetstream().publish("attest.log.default.run.r", b"{torn\n")
    monkeypatch.setattr(eraser, "ORPHAN_AGE_S", 0)
    looks = count_looks(monkeypatch)
    await services.start("attachments")
    await async_wait_until(lambda: len(looks) > 2)
    assert await blobs.get("default", DIGEST) == b"maybe named"


async def test_a_restart_looks_only_at_new_objects_unless_the_store_is_another(services, blobs, monkeypatch):
    await record_private(services, "r", "stays")
    monkeypatch.setattr(eraser, "ORPHAN_AGE_S", 0)
    looks = count_looks(monkeypatch)
    await services.start("attachments")
    await async_wait_until(lambda: len(looks) > 1)
    await services.stop("attachments")
    looks.clear()
    await services.start("attachments")
    await async_wait_until(lambda: looks)
    assert looks[0][2] == 1

    await services.stop("attachments")
    jetstream = services.nats.jetstream()
    config = (await jetstream.stream_info(BLOBS)).config
    await jetstream.delete_stream(BLOBS)
    await jetstream.add_stream(config)
    await blobs.put("default", DIGEST, b"an orphan")
    await services.start("attachments")

    async def is_swept():
        return not await services.stored(BLOBS)

    await async_wait_until(is_swept)


async def test_a_second_try_at_an_object_leaves_nothing_of_the_first(services, blobs, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        fail_after(patch, "store", 2)
        with pytest.raises(Unreachable):
            await blobs.put("default", DIGEST, LONG.encode())
    await blobs.put("default", DIGEST, LONG.encode())
    assert await blobs.get("default", DIGEST) == LONG.encode()
    await blobs.remove("default", DIGEST)
    assert files_holding(tmp_path, SECRET) == []


async def purge_of(services, subject):
    return await services.client.ask("default", GetPurge(subjects=(subject,), after=LATEST))


async def test_an_erasure_waits_for_every_instance_of_a_projector(services, blobs, tmp_path, monkeypatch):
    slow, purge = [tmp_path / "second"], Store.purge

    async def purge_unless_slow(self, offload):
        if not any(self._path.is_relative_to(home) for home in slow):
            await purge(self, offload)

    async def waiting_for():
        left = await purge_of(services, "run/r")
        return left.unfinished or left.waiting_for

    async def is_done():
        return not await waiting_for()

    async def has_one_left():
        return await waiting_for() == ["lineage"]

    monkeypatch.setattr(Store, "purge", purge_unless_slow)
    await services.start("attachments", "traces", "axes", "supervisor")
    async with Services(services.settings.nats_url, slow[0]) as second:
        second.settings = second.settings.changed(content_key=services.settings.home / "content.key")
        await second.start("lineage")
        await services.record(started("r", input=SECRET))
        await async_wait_until(lambda: files_holding(second.settings.home, SECRET))
        await services.start("lineage")
        await services.record(content_erased("run/r"))
        await async_wait_until(has_one_left)
        await async_wait_until(lambda: not files_holding(services.settings.home, SECRET))
        assert [await waiting_for() for _ in range(4)] == [["lineage"]] * 4
        slow.clear()
        await async_wait_until(is_done)
        assert files_holding(tmp_path, SECRET) == []


async def test_a_key_goes_once_its_content_is_erased_whatever_else_its_commit_holds(
    services, blobs, tmp_path
):
    await services.start("attachments")
    await services.record(started("r", input=SECRET), step("r"))
    assert SECRET in opened(services, tmp_path)
    await services.record(content_erased("run/r", through=1))
    await async_wait_until(lambda: SECRET not in opened(services, tmp_path))


def count_looks(monkeypatch):
    """Sweep without a pause, and give a list that grows with each look for orphans."""
    looks, older_than = [], Blobs.older_than

    def counted(*args):
        looks.append(args)
        return older_than(*args)

    monkeypatch.setattr(eraser, "SWEEP_PAUSE_S", 0.01)
    monkeypatch.setattr(Blobs, "older_than", counted)
    return looks
