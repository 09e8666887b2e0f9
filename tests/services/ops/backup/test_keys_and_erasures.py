"""Content comes back from a backup, unless it has been erased and the restore can know that."""

import gzip
import json
import secrets
import shutil

import pytest

from attestream_contracts.api.queries import GetCheckpoint, GetPurge, GetRun
from attestream_contracts.errors import Refused
from attestream_contracts.proof.checkpoint import stated_in
from attestream_services.notary.vault import Vault
from attestream_services.ops.backup import ArchiveError
from attestream_services.runtime.jetstream.streams import CONTENT, LOG
from attestream_services.runtime.sealed.master import new_master_key
from tests.support import async_wait_until
from tests.support.backups import backup, restore
from tests.support.erasure import content_erased, digests_in, erased, opened_with_keys_left, private
from tests.support.history import configured, started, step
from tests.support.services import Services

LONG = "said at length " * 5000


@pytest.fixture
async def source(services):
    await services.start("ledger", "attachments")
    for run in ("kept", "gone"):
        await services.record(started(run, input=f"{run} input"), step(run, input=[run, LONG]))
        await services.record(
            step(run, input=[run, LONG, "again"]), private(step(run, output=f"{run} output"), "output")
        )
    return services


@pytest.fixture
async def target(process_broker, tmp_path):
    async with Services(process_broker.url, tmp_path / "restored") as running:
        yield running


async def erase(services, subject, **data):
    await services.record(content_erased(subject, **data))

    async def is_done():
        asked = GetPurge(subjects=(subject,), after="latest")
        return not (await services.client.ask("default", asked)).unfinished

    await async_wait_until(is_done)


async def readable(target, folder):
    """The runs of which the restored broker's files give content, before any service has run on them."""
    await target.start("ledger")
    left = opened_with_keys_left(
        folder, target.settings.home / "content.key", digests_in(await target.lines())
    )
    parts = {run: [f"{run} input", f'"{run}","said', f"{run} output"] for run in ("kept", "gone")}
    assert all(len({part in left for part in of_run}) == 1 for of_run in parts.values())
    return {run for run, of_run in parts.items() if of_run[0] in left}


async def test_all_content_comes_back_under_the_master_key_that_is_there(source, target, tmp_path):
    await source.record(configured(erase_after_days=30), started("aged", input="stored apart"))
    assert (await backup(source, tmp_path / "a")).missing_content == 0
    target.settings.home.mkdir()
    (target.settings.home / "content.key").write_text(new_master_key())
    await restore(tmp_path / "a", target.settings)
    await target.start("ledger", "attachments")
    assert await target.lines(content=True) == await source.lines(content=True)
    for digest in digests_in(await source.lines()):
        assert await target.client.attachment("default", digest) == await source.client.attachment(
            "default", digest
        )
    assert await target.stored(CONTENT) == await source.stored(CONTENT) == 1


async def test_with_the_keys_apart_an_erasure_reaches_an_old_archive(source, target, tmp_path):
    old, keys, stale = (tmp_path / name for name in ("old", "keys", "stale"))
    await backup(source, old, keys=stale)
    master = (source.settings.home / "content.key").read_bytes()
    assert [
        part in gzip.decompress(old.read_bytes()) for part in (master, b"gone input", b"gone output")
    ] == [False] * 3
    await erase(source, "run/gone")
    await backup(source, tmp_path / "new", keys=keys)
    with pytest.raises(ArchiveError, match="keys were kept apart"):
        await restore(old, target.settings)
    with pytest.raises(ArchiveError, match="before the archive"):
        await restore(tmp_path / "new", target.settings, keys=stale)
    assert (await restore(old, target.settings, keys=keys, looks_in_home=False)).erased_again == 1
    assert await readable(target, tmp_path) == {"kept"}
    await target.start("lineage")
    run = await target.client.ask("default", GetRun(run="gone", after="latest"))
    assert (run.erased.reason, run.flags) == ("Request 114", ())


@pytest.mark.parametrize(
    ("looks_in_home", "names_later", "back"),
    [(True, False, {"kept"}), (False, True, {"kept"}), (False, False, {"kept", "gone"})],
)
async def test_a_restore_repeats_the_erasures_that_it_knows_of(
    source, target, tmp_path, looks_in_home, names_later, back
):
    await backup(source, tmp_path / "old")
    await erase(source, "run/gone")
    await backup(source, tmp_path / "new")
    later = [tmp_path / "new"] * names_later
    await restore(tmp_path / "old", target.settings, later=later, looks_in_home=looks_in_home)
    assert await readable(target, tmp_path) == back
    assert (json.loads((await target.lines("run/gone"))[-1])["type"] == "content.erased") == (
        "gone" not in back
    )


async def test_a_restore_repeats_the_erasure_of_a_large_field_by_its_digest(source, target, tmp_path):
    gone, kept = digests_in(await source.lines("run/gone"))[:2]
    await backup(source, tmp_path / "old")
    await source.record(erased(gone))
    await backup(source, tmp_path / "new")
    restored = await restore(tmp_path / "old", target.settings, later=[tmp_path / "new"])
    await target.start("ledger", "attachments")
    with pytest.raises(Refused, match="was erased"):
        await target.client.attachment("default", gone)
    assert await target.client.attachment("default", kept) == await source.client.attachment("default", kept)
    assert restored.erased_again == 1


@pytest.mark.parametrize(
    ("options", "epochs"), [({}, [2, 1]), ({"new_epoch": True}, [2, 2]), ({"looks_in_home": False}, [1, 1])]
)
async def test_a_history_that_is_known_to_differ_is_signed_only_in_a_new_epoch(
    source, target, tmp_path, monkeypatch, options, epochs
):
    async def checkpoints(services):
        answers = [
            await services.client.ask(name, GetCheckpoint(after="latest")) for name in ("default", "other")
        ]
        return [stated_in(each.checkpoint) for each in answers]

    await source.start("notary")
    await source.record(started("r"), namespace="other")
    backed_up = await checkpoints(source)
    await backup(source, tmp_path / "old")
    await erase(source, "run/gone")
    await restore(tmp_path / "old", target.settings, **options)
    signed, promise = [], Vault.promise
    monkeypatch.setattr(
        Vault, "promise", lambda vault, it: (signed.append((vault.folder, it)), promise(vault, it))
    )
    await target.start("ledger", "notary")
    await target.restart("notary")
    assert [each.epoch for each in await checkpoints(target)] == epochs
    own = [each for folder, each in signed if folder == target.settings.paths.notary]
    assert [each for each in own if each.epoch == 1 and each not in backed_up] == []


async def test_a_new_epoch_is_refused_for_an_archive_without_the_notarys_files(source, target, tmp_path):
    await backup(source, tmp_path / "old")
    with pytest.raises(ArchiveError, match="none of the notary's files"):
        await restore(tmp_path / "old", target.settings, new_epoch=True)


async def test_a_backup_leaves_behind_the_room_of_what_is_erased(services, target, tmp_path):
    await services.start("ledger", "attachments")
    await services.record(*(started(run, input=secrets.token_hex(30_000)) for run in ("gone", "kept")))
    await services.record(private(step("kept", output="no content is left in this commit"), "output"))
    await services.record(step("kept", output="and yet this one opens only through it"))
    await erase(services, "run/gone")
    await backup(services, tmp_path / "a")
    await restore(tmp_path / "a", target.settings)
    await target.start("ledger")
    before, after = [(await it.nats.jetstream().stream_info(LOG)).state.bytes for it in (services, target)]
    assert before - after > 30_000
    assert await target.lines(content=True) == await services.lines(content=True)


async def test_an_index_from_before_a_restore_frees_no_content_that_stays(services, target, tmp_path):
    await services.start("ledger", "attachments")
    await services.record(configured(erase_after_days=30), started("gone", input="gone"))
    await erase(services, "run/gone")  # so that the restore gives what follows other numbers
    await services.record(started("r", input="old"))
    await services.restart("ledger")  # for another key
    await services.record(step("r", input="young"))
    await backup(services, tmp_path / "a")
    await services.client.ask("default", GetPurge(subjects=(), after="latest"))
    await services.stop()
    await restore(tmp_path / "a", target.settings)
    shutil.copytree(services.settings.paths.projections, target.settings.paths.projections)
    await target.start("ledger", "attachments")
    await erase(target, "run/r", through=1)
    lines = b"".join(await target.lines("run/r", content=True))
    assert (b'"old"' in lines, b'"young"' in lines, await target.stored(CONTENT)) == (False, True, 1)
