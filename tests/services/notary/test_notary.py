import asyncio
import json
import shutil
from base64 import b64encode

import pytest

from attestream import NotProven, verify_evidence
from attestream.transport.settings import Settings
from attestream_contracts.api.queries import ReadLines
from attestream_contracts.errors import Refused
from attestream_services.notary import service
from attestream_services.notary.vault import Vault
from attestream_services.runtime.startup import CannotStart
from tests.support import async_wait_until
from tests.support.backups import backup, restore
from tests.support.forging import root_of
from tests.support.history import step


def on_disk(scene):
    return json.loads((scene.home / "notary/checkpoints/default.json").read_bytes())


async def test_the_tree_covers_every_line_that_the_log_gives_junk_included(scene):
    await scene.services.start("lineage")
    junk = {"run.r": b"\xff\n\n{}", "no-chain": b"", "a.b.c": b"x\r\n"}
    for subject, payload in junk.items():
        await scene.jetstream.publish(f"attest.log.default.{subject}", payload)
    for elsewhere in ("attest.log.default", "attest.log.Default.run.r", "attest.log.other.run.r"):
        await scene.jetstream.publish(elsewhere, b"not ours")
    pages = scene.services.client.pages("default", ReadLines())
    lines = b"".join([page async for page, _ in pages]).split(b"\n")[:-1]
    assert (await scene.checkpoint()).split("\n")[1:3] == ["11", b64encode(root_of(lines)).decode()]
    assert len((await scene.cli("evidence", "r")).json()["entries"]) == 4
    breaks = (await scene.cli("chain", "verify", "--json")).json()["breaks"]
    assert [each["line"] for each in breaks] == [7, 8, 9, 10, 11]


async def test_a_write_is_signed_unasked_and_the_files_are_the_owners_alone(scene):
    await scene.services.record(step("r"))
    await async_wait_until(lambda: on_disk(scene)["checkpoint"].split("\n")[1] == "7")
    assert (await scene.checkpoint("unused")).split("\n")[1] == "0"
    modes = {path.name: path.stat().st_mode & 0o777 for path in (scene.home / "notary").rglob("*")}
    assert modes == {"keys.json": 0o600, "checkpoints": 0o700, "default.json": 0o600}


async def test_a_checkpoint_that_cannot_be_kept_is_not_served(scene):
    obstacle = scene.home / "notary/checkpoints/default.tmp"
    obstacle.mkdir()
    await scene.services.record(step("r"))
    with pytest.raises(Refused, match="cannot keep what it signs"):
        await scene.checkpoint()
    with pytest.raises(Refused) as to_another:
        await scene.checkpoint("another")
    assert "default" not in to_another.value.message
    assert not (await scene.status()).ready
    obstacle.rmdir()
    assert await scene.checkpoint() == on_disk(scene)["checkpoint"] != scene.signed


async def test_signing_goes_on_after_a_restore_that_changes_positions_and_a_rebuild(scene, tmp_path):
    await scene.services.stop()
    shutil.rmtree(scene.home / "projections")
    await scene.replace_log(("attest.log.default.run.r", b"\n".join(scene.lines[:4])), *scene.lines[4:])
    await scene.services.start("notary", "ledger")
    assert await scene.checkpoint() == scene.signed
    await scene.services.record(step("r"))
    assert (await scene.cli("rebuild", "notary")).code == 0
    (tmp_path / "kept").write_text(scene.signed)
    code, out, _ = await scene.cli("chain", "verify", "--checkpoint", tmp_path / "kept")
    assert (code, f"The log extends the checkpoint in {tmp_path}/kept, of 6 lines." in out) == (0, True)


async def test_signing_goes_on_after_the_broker_is_killed(scene, broker):
    broker.kill()
    await asyncio.to_thread(broker.start)
    for name in ("ledger", "notary"):
        await scene.services.wait_ready(name)
    await scene.services.record(step("r"))
    assert (await scene.checkpoint()).split("\n")[1] == "7"


async def test_a_rotated_key_signs_no_more_and_what_it_signed_still_verifies(scene):
    await scene.services.start("lineage")
    secret = json.loads((scene.home / "notary/keys.json").read_bytes())["signing_key"]
    old_key, before = (await scene.cli("keys")).out, (await scene.cli("evidence", "r")).out.encode()
    keys = (await scene.cli("keys", "--rotate")).out
    await scene.services.restart("notary")
    after = (await scene.cli("evidence", "r")).out.encode()
    assert (await scene.cli("keys")).out == keys
    assert [verify_evidence(each, keys).key for each in (after, before)] == keys.split()
    with pytest.raises(NotProven, match="another key"):
        verify_evidence(after, old_key)
    assert secret not in (scene.home / "notary/keys.json").read_text()


async def test_only_a_recorded_epoch_accepts_a_loss_and_a_kept_checkpoint_still_shows_it(scene, tmp_path):
    await scene.replace_log(*scene.lines[:5])
    assert (await scene.cli("epoch", "--reason", " ")).code == 2
    begun = (await scene.cli("epoch", "--reason", "A disk failed.", "--json")).json()
    assert (begun["epoch"], begun["size"], (await scene.status()).ready) == (2, 6, True)
    (record,) = map(json.loads, await scene.services.lines("epoch/2"))
    assert (record["data"]["reason"], record["data"]["last_checkpoint"]) == ("A disk failed.", scene.signed)
    assert "entry 2 of 'run/s'" in record["data"]["problem"]
    assert record["authid"] == "attestream-notary"
    await scene.services.restart("notary")
    assert await scene.checkpoint() == begun["checkpoint"]
    assert on_disk(scene)["closed_epochs"] == [scene.signed]

    code, out, _ = await scene.cli("chain", "verify")
    assert (code, out.startswith("This is epoch 2")) == (0, True)
    (tmp_path / "kept").write_text(scene.signed)
    assert (await scene.cli("chain", "verify", "--checkpoint", tmp_path / "kept")).code == 1


async def test_no_epoch_begins_that_cannot_be_recorded(scene):
    await scene.services.stop("ledger")
    assert (await scene.cli("epoch", "--reason", "A disk failed.")).code == 3
    assert await scene.checkpoint() == scene.signed


async def test_without_the_notary_an_audit_is_incomplete_and_never_intact(scene, monkeypatch):
    monkeypatch.setattr(
        "attestream_services.ops.audit.MAX_HELD_ITEMS", 1
    )  # so that every head comes back from the file
    await scene.services.stop("notary")
    code, out, _ = await scene.cli("chain", "verify")
    assert (code, out.splitlines()[-1]) == (3, "INCOMPLETE: no break among 6 entries in 2 chains.")


async def test_a_second_notary_is_refused(scene, tmp_path):
    with pytest.raises(CannotStart, match="another notary"):
        await service.serve(scene.services.settings.changed(home=tmp_path / "second"))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("keys.json", lambda path: path.unlink()),
        ("keys.json", lambda path: path.write_text("")),
        (
            "checkpoints/default.json",
            lambda path: path.write_text(path.read_text().replace("\\n6\\n", "\\n5\\n")),
        ),
    ],
    ids=["no keys", "empty keys", "edited checkpoint"],
)
def test_a_notary_that_cannot_know_what_it_signed_does_not_start(tmp_path, name, damage):
    vault = Vault(tmp_path)
    vault.create()
    vault.promise(vault.signed("default")._replace(size=6))
    assert Vault(tmp_path).signed("default").size == 6
    damage(tmp_path / name)
    with pytest.raises(CannotStart, match=f"{name} is (missing|damaged)"):
        Vault(tmp_path)


async def test_a_backup_without_the_signing_key_restores_a_notary_that_goes_on_with_a_new_one(
    scene, tmp_path
):
    ledger, restored = scene.services, tmp_path / "restored"
    await ledger.start("attachments")
    await backup(ledger, tmp_path / "a", signing_key=False)
    await restore(tmp_path / "a", Settings(home=restored, nats_url=None))
    before, after = Vault(scene.home / "notary"), Vault(restored / "notary")
    assert after.signed("default") == before.signed("default")
    assert (after.keys[0], after.keys[1:]) == (after.signer.key, before.keys)
    assert Vault(restored / "notary").keys == after.keys
