"""What the broker's administrator can do to the stream while the notary runs, and who notices."""

import json
import shutil
from contextlib import suppress

import pytest

from attestream_contracts.api.queries import GetCheckpoint
from attestream_contracts.errors import Refused
from attestream_services.notary import feed
from attestream_services.runtime.jetstream.blobs import Blobs
from attestream_services.runtime.jetstream.notary_record import RECORD_SUBJECT
from attestream_services.runtime.jetstream.streams import LOG
from tests.support import async_wait_until
from tests.support.forging import rewritten
from tests.support.history import History, started, step, stopped

STRANGER = History(started("r", role="another"), step("r"), step("r"), stopped("r")).lines
SHORTER, REWRITTEN = "the log is shorter: 6 lines were signed", "the log was rewritten"

# What is done to the lines; what the notary then says; what the audit finds in the links alone.
FORGERIES = {
    "an edited entry": (
        lambda log: [line.replace(b'"pay"', b'"nap"') for line in log],
        (REWRITTEN, "changed: entry 2 of 'run/r'."),
        [("run/r", 3)],
    ),
    "two swapped": (lambda log: [log[0], log[2], log[1], *log[3:]], (REWRITTEN,), [("run/r", 3)]),
    "one removed": (
        lambda log: [log[0], *log[2:]],
        (SHORTER, "changed: entry 2 of 'run/r'."),
        [("run/r", 3)],
    ),
    "the tail removed": (lambda log: log[:5], (SHORTER, "changed: entry 2 of 'run/s'."), []),
    "a whole chain removed": (lambda log: log[4:], (SHORTER, "changed: entries 1 to 4 of 'run/r'."), []),
    "rewritten with correct hashes": (
        lambda log: rewritten(log, b'"check"', b'"skip"'),
        (REWRITTEN, "changed: entries 3 to 4 of 'run/r'."),
        [],
    ),
    "another run's entries": (
        lambda log: [*STRANGER, *log[4:]],
        (REWRITTEN, "changed: entries 1 to 4 of 'run/r'."),
        [],
    ),
}


async def problem_of(scene):
    async def stopped_signing():
        with suppress(Refused):  # it may still be starting
            status = await scene.status()
            return status.needs_operator and not status.ready and status.problem

    return await async_wait_until(stopped_signing)


@pytest.mark.parametrize("name", FORGERIES)
async def test_a_forged_stream_is_caught_and_named(scene, name, tmp_path):
    forge, said, broken_links = FORGERIES[name]
    (tmp_path / "kept").write_text(scene.signed)
    await scene.services.stop("notary")
    await scene.replace_log(*forge(scene.lines))
    scene.services.launch("notary")
    problem = await problem_of(scene)
    assert [text for text in said if text not in problem] == []

    audit = await scene.cli("chain", "verify", "--checkpoint", tmp_path / "kept", "--json")
    breaks = audit.json()["breaks"]
    assert audit.code == 1
    assert [(each["subject"], each["seq"]) for each in breaks if each["line"]] == broken_links
    assert any(f"kept, of epoch 1, {said[0]}" in each["cause"] for each in breaks)
    assert (await scene.services.client.ask("default", GetCheckpoint())).checkpoint == scene.signed


async def test_a_stream_replaced_under_a_running_notary_is_not_signed_until_it_is_put_back(scene, caplog):
    # The same length and the same last commit, so nothing at the notary's cursor has changed.
    await scene.replace_log(*rewritten(scene.lines, b'"pay"', b'"nap"'))
    await async_wait_until(lambda: "stopped signing" in caplog.text)
    assert "'default'" in await problem_of(scene)
    for command in (["checkpoint"], ["evidence", "r"]):
        code, out, err = await scene.cli(*command)
        assert (code, out, err.endswith("[log_diverged]\n")) == (1, "", True)
    await scene.replace_log(*scene.lines)
    await scene.services.wait_ready("notary")
    assert await scene.checkpoint() == scene.signed
    assert not list(scene.home.glob("projections/*former*"))


async def test_a_log_that_came_back_in_part_is_said_to_lack_only_the_rest(scene):
    await scene.replace_log(*scene.lines[:1])
    assert "entries 2 to 4 of 'run/r'" in await problem_of(scene)
    for line in scene.lines[1:4]:
        await scene.jetstream.publish("attest.log.default.run.r", line + b"\n")
    assert (await scene.cli("epoch", "--reason", "A disk failed.")).code == 0
    assert b"it has 4. Lost or changed: entries 1 to 2 of 'run/s'." in (await scene.services.lines())[-1]


async def test_commits_dropped_by_a_limit_stop_only_the_namespace_that_lost_them(scene):
    await scene.services.record(started("r"), namespace="other")
    await scene.jetstream.update_stream(
        (await scene.jetstream.stream_info(LOG)).config, max_msgs=6, discard="old"
    )
    assert await scene.services.stored(LOG) == 6
    assert "changed: entry 1 of 'run/r'." in await problem_of(scene)
    await scene.jetstream.update_stream((await scene.jetstream.stream_info(LOG)).config, max_msgs=-1)
    await scene.services.record(step("r"), namespace="other")
    assert (await scene.checkpoint("other")).split("\n")[1] == "2"


async def test_an_edit_that_leaves_the_streams_identity_is_found_by_reading_it_again(scene, monkeypatch):
    identity = await feed.stream_identity(await scene.services.client.link())

    async def unchanged(
        _,
    ):  # as after an edit of the broker's files, which their checksums make hard to stage
        return identity

    monkeypatch.setattr(feed, "stream_identity", unchanged)
    await scene.services.stop("notary")
    await scene.replace_log(*rewritten(scene.lines, b'"pay"', b'"nap"'))
    scene.services.launch("notary")
    assert "entries 2 to 4 of 'run/r'" in await problem_of(scene)


async def test_a_deleted_stream_is_reported_as_a_loss(scene):
    await scene.jetstream.delete_stream(LOG)
    status = await scene.status()
    assert (status.ready, "has lost the 6 lines that were signed" in status.problem) == (False, True)


async def test_neither_a_rebuild_nor_a_deleted_store_makes_the_notary_accept_a_loss(scene):
    await scene.replace_log(*scene.lines[:5])
    await problem_of(scene)
    rebuilt = await scene.cli("rebuild", "notary")
    assert (rebuilt.code, SHORTER in rebuilt.err) == (3, True)
    await scene.services.stop()
    shutil.rmtree(scene.home / "projections")
    await scene.jetstream.publish("attest.log.default.run.r", b"\n".join(STRANGER[:2]))
    scene.services.launch("notary")
    assert REWRITTEN in await problem_of(scene)


async def test_a_new_key_hides_a_loss_only_from_whoever_kept_nothing(scene, tmp_path):
    (tmp_path / "kept").write_text(scene.signed)
    key = (await scene.cli("keys")).out.strip()
    await scene.services.stop("notary")
    shutil.rmtree(scene.home / "notary")
    await scene.replace_log(*scene.lines[:5])
    await scene.jetstream.publish(RECORD_SUBJECT, b'{"ledger": ""}')
    await scene.services.start("notary")
    assert (await scene.cli("chain", "verify")).code == 0
    for kept in (("--key", key), ("--checkpoint", tmp_path / "kept")):
        code, out, _ = await scene.cli("chain", "verify", *kept)
        assert (code, "signed by another key" in out) == (1, True)


async def test_a_changed_attachment_is_caught_and_a_removed_one_is_only_absent(scene, tmp_path):
    await scene.services.start("lineage", "attachments")
    digest = json.loads(scene.lines[1])["data"]["$ledger"]["attachments"]["output"]["digest"]
    blobs = Blobs(await scene.services.client.link())
    await scene.cli("keys", "-o", tmp_path / "keys")
    await scene.cli("evidence", "r", "--attachments", "-o", tmp_path / "before")

    await blobs.put("default", digest, bytes(32) + b'"90 euros"')
    code, out, _ = await scene.cli("chain", "verify", "--attachments")
    assert (code, out.split("\n")[0]) == (
        1,
        "run/r, line 2: the attachment 'output' of entry 2 does not match its digest",
    )
    code, _, err = await scene.cli("evidence", "r", "--attachments")
    assert (code, f"attachment {digest} no longer matches" in err) == (1, True)

    await blobs.remove("default", digest)
    assert "0 intact, 1 erased or lost" in (await scene.cli("chain", "verify", "--attachments")).out
    assert "erased" in (await scene.cli("evidence", "r", "--attachments", "-o", tmp_path / "after")).out
    for name, said in (("before", "1 attachment is unedited"), ("after", "1 attachment, erased")):
        code, out, _ = await scene.cli("verify", tmp_path / name, "--key", tmp_path / "keys")
        assert (code, said in out) == (0, True)


async def test_a_stop_moved_to_another_subject_stays_in_the_evidence(scene):
    await scene.services.stop("notary")
    await scene.replace_log(*scene.lines[:3], ("attest.log.default.run.x", scene.lines[3]), *scene.lines[4:])
    await scene.services.start("notary", "lineage")
    assert (await scene.cli("evidence", "r")).json()["entries"] == [line.decode() for line in scene.lines[:4]]


async def test_a_chain_with_a_forged_entry_gets_no_evidence(scene):
    await scene.services.start("lineage")
    await scene.jetstream.publish("attest.log.default.run.r", scene.lines[3].replace(b"completed", b"error"))
    code, out, err = await scene.cli("evidence", "r")
    assert (code, out, "link check failed at entry 4 of 'run/r'" in err) == (1, "", True)
