"""Content on a real broker: what it costs, what its keys guard, and what happens without them."""

import json
import random
from contextlib import suppress
from functools import partial

import pytest

from attestream_contracts.api.queries import GetPurge, GetRun, ListSteps
from attestream_contracts.errors import Refused
from attestream_services.ledger import sealer
from attestream_services.runtime.jetstream.streams import BLOBS, CONTENT, KEYS, LOG
from attestream_services.runtime.sealed.master import new_master_key, read_master
from attestream_services.runtime.startup import CannotStart
from tests.support import async_wait_until
from tests.support.erasure import content_erased, opened_with_keys_left
from tests.support.history import axis_changed, configured, started, step
from tests.support.services import codes


@pytest.fixture
def broker(process_broker):
    return process_broker


def growing_history(calls):
    rng, history = random.Random(0), []
    for _ in range(calls):
        history.append(rng.randbytes(1000).hex())
        yield list(history)


async def bytes_in(services, stream):
    return (await services.nats.jetstream().stream_info(stream)).state.bytes


async def ask(services, query, **fields):
    return await services.client.ask("default", query(after="latest", **fields))


async def until_purged(services, *subjects):
    async def is_done():
        return not (await ask(services, GetPurge, subjects=subjects)).unfinished

    await async_wait_until(is_done)


async def test_a_history_that_is_sent_again_is_stored_once_in_one_message_and_read_from_anywhere(
    services, monkeypatch
):
    monkeypatch.setattr(sealer, "MAX_COMMITS_ON_A_DICTIONARY", 32)
    await services.start("ledger", "attachments")
    await services.record(started("r"))
    inputs = list(growing_history(60))
    for each in inputs:
        await services.record(step("r", input=each))
    assert [await services.stored(stream) for stream in (LOG, BLOBS, KEYS)] == [61, 0, 2]
    assert await bytes_in(services, LOG) < 0.05 * len(json.dumps(inputs))

    await services.restart("ledger")
    entries = [json.loads(line)["data"] for line in await services.lines(content=True)][1:]
    assert [each["input"] for each in entries if "input" in each] == inputs[:32]
    for number in (59, 33, 45):
        digest = entries[number]["$ledger"]["attachments"]["input"]["digest"]
        assert json.loads((await services.client.attachment("default", digest))[1]) == inputs[number]


async def test_a_large_field_that_does_not_compress_goes_to_the_object_store_encrypted(services, tmp_path):
    await services.start("ledger", "attachments")
    noise = random.Random(0).randbytes(2**20).hex()
    await services.record(started("r", input=noise))
    digest = json.loads((await services.lines())[0])["data"]["$ledger"]["attachments"]["input"]["digest"]
    assert json.loads((await services.client.attachment("default", digest))[1]) == noise
    assert noise[:64].encode() not in (await services.nats.jetstream().get_msg(BLOBS, 2)).data


async def test_ledgers_that_take_turns_use_no_key_past_an_erasure(services, tmp_path):
    await services.start("ledger", "ledger", "attachments")
    await services.record(started("r"))
    for word in ("before", "after"):
        for each in growing_history(8):
            await services.record(step("r", input=each, output=word))
        if word == "before":
            await services.record(content_erased("run/r"))
    await until_purged(services, "run/r")
    outputs = [json.loads(line)["data"].get("output") for line in await services.lines(content=True)]
    assert outputs == [None] * 10 + ["after"] * 8
    left = opened_with_keys_left(tmp_path, services.settings.home / "content.key")
    assert ("before" in left, "after" in left) == (False, True)


async def test_an_erased_event_is_a_duplicate_by_its_clear_fields(services):
    await services.start("ledger")
    sent = partial(step, "r")
    await services.record(started("r"), sent(output="said") | {"id": "1"})
    assert codes(await services.append(sent(output="other") | {"id": "1"})) == ["id_conflict"]
    await services.record(content_erased("run/r"))
    again, renamed = await services.append(sent(output="said") | {"id": "1"}, sent("other") | {"id": "1"})
    assert (again.duplicate, renamed.error.code) == (True, "id_conflict")


async def test_erasure_by_age_frees_the_content_and_leaves_profiles_and_other_namespaces(services, tmp_path):
    await services.start("ledger", "attachments")
    noise = random.Random(0).randbytes(20_000).hex()
    await services.record(configured(erase_after_days=30), started("r", input="stays"), namespace="other")
    await services.record(configured(erase_after_days=30), axis_changed(), started("r", input=noise))
    assert await bytes_in(services, CONTENT) > 20_000 > await bytes_in(services, LOG)
    await services.record(configured(erase_after_days=1e-7))

    async def is_freed():
        return await bytes_in(services, CONTENT) < 1000

    await async_wait_until(is_freed)
    left = opened_with_keys_left(tmp_path, services.settings.home / "content.key")
    assert (noise in left, "stays" in left, "went out cleanly" in left) == (False, True, True)
    erasure = json.loads((await services.lines("run/r"))[-1])
    assert (erasure["type"], erasure["data"]["through"]) == ("content.erased", 1)


async def test_a_missing_or_wrong_master_key_is_named_and_a_lost_one_is_no_erasure(services):
    await services.start("ledger")
    await services.record(started("old", input="said"), step("old", output="said"))
    await services.stop()
    file = services.settings.home / "content.key"
    needed = read_master(file).id.hex()
    file.unlink()
    with pytest.raises(CannotStart, match=f"{file} cannot be read.*ATTESTREAM_LOST_CONTENT_KEY={needed}"):
        await services.start("ledger")
    with pytest.raises(CannotStart):
        await services.stop()
    assert not file.exists()
    file.write_text(new_master_key())
    with pytest.raises(CannotStart, match=f"this log needs {needed}"):
        await services.start("ledger")
    with pytest.raises(CannotStart):
        await services.stop()

    services.launch("lineage")

    async def problem():
        with suppress(Refused):
            return (await services.client.admin("lineage")).problem

    assert f"this log needs {needed}" in await async_wait_until(problem)

    services.settings = services.settings.changed(lost_content_key=needed)
    await services.start("ledger")
    await services.wait_ready("lineage")
    await services.record(started("new", input="said"))
    old, new = [await ask(services, GetRun, run=run) for run in ("old", "new")]
    assert (old.flags, old.contract, bool(old.erased), list(new.contract)) == (
        ("content_lost",),
        {},
        False,
        ["input"],
    )
    assert "erased" not in (await ask(services, ListSteps, run="old")).steps[0]
