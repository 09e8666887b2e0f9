import asyncio
import json
import threading
from hashlib import sha256

import pytest

from attestream_contracts.errors import Refused
from attestream_services.ledger import intake
from attestream_services.runtime.jetstream.blobs import Blobs
from attestream_services.runtime.jetstream.streams import BLOBS, BUCKET, LOG, UPLOADS
from tests.support import async_wait_until
from tests.support.docs import code_block
from tests.support.history import started, step
from tests.support.services import codes

PART_BYTES = 512 * 1024
PRIVATE_START = started("r", input="the secret") | {"id": "1", "private": ["input"]}


def documented_upload():
    example = {}
    exec(code_block("docs/reference/protocol.md", "python", "Uploads"), example)
    return example["upload"]


async def attachment_of(ledger, field):
    (line,) = await ledger.lines()
    data = json.loads(line)["data"]
    assert field not in data
    return data["$ledger"]["attachments"][field]


async def test_a_plain_nats_client_sends_a_field_of_over_32_mib(ledger):
    await ledger.start("attachments")
    value = "0123456789abcdef" * (33 * 2**16)
    answer = await documented_upload()(ledger.nats, "default", json.dumps(started("r", input=value)).encode())
    assert json.loads(answer.data)["results"][0]["seq"] == 1
    attachment = await attachment_of(ledger, "input")
    salt, content = await ledger.client.attachment("default", attachment["digest"])
    assert sha256(salt + json.dumps(value).encode()).hexdigest() == attachment["digest"]
    assert len(content) == attachment["size"] > 32 * 2**20
    assert await ledger.stored(UPLOADS) == 0


async def test_an_upload_that_lacks_a_part_stores_nothing(ledger):
    headers = {"Attestream-Upload": "a" * 16, "Attestream-Part": "1/2"}
    await ledger.nats.request("attest.blob.default", json.dumps(started("r")).encode(), 30, headers=headers)
    answer = await ledger.nats.request("attest.append.default", b"", 30, headers=headers)
    error = json.loads(answer.data)["error"]
    assert answer.headers["Attestream-Error"] == "unavailable"
    assert "part 2 of the upload is missing" in error["message"]
    assert [await ledger.stored(stream) for stream in (LOG, BLOBS, UPLOADS)] == [0, 0, 0]


async def test_a_part_needs_sound_headers_and_a_size_that_fits(ledger):
    for name, part, size, code in (
        ("short", "1/1", 1, "invalid_request"),
        ("a.b" * 8, "1/1", 1, "invalid_request"),
        ("a" * 16, "2/1", 1, "invalid_request"),
        ("a" * 16, "1/1", PART_BYTES + 1, "too_large"),
    ):
        headers = {"Attestream-Upload": name, "Attestream-Part": part}
        answer = await ledger.nats.request("attest.blob.default", b"x" * size, 30, headers=headers)
        assert answer.headers["Attestream-Error"] == code


async def test_others_are_answered_while_a_large_request_is_being_read(ledger, monkeypatch):
    reading, go_on = threading.Event(), threading.Event()
    split_request = intake.split_request

    def slowly(body):
        if len(body) > PART_BYTES:
            reading.set()
            assert go_on.wait(30), "the ledger answered nobody else"
        return split_request(body)

    monkeypatch.setattr(intake, "split_request", slowly)
    large = asyncio.create_task(ledger.record(started("large", input="x" * 2**20)))
    await async_wait_until(reading.is_set)
    await ledger.record(started("small"))
    go_on.set()
    await large


async def test_a_duplicate_compares_attachments_and_stores_none(ledger):
    (first,) = await ledger.record(PRIVATE_START)
    blobs = await ledger.stored(BLOBS)
    await ledger.restart("ledger")
    again, other = await ledger.append(PRIVATE_START, PRIVATE_START | {"data": {"input": "another"}})
    assert (again.hash, again.duplicate, other.error.code) == (first.hash, True, "id_conflict")
    assert (await ledger.stored(LOG), await ledger.stored(BLOBS)) == (1, blobs)


async def test_an_erased_attachment_matches_anything_and_does_not_come_back(ledger):
    await ledger.record(PRIVATE_START)
    digest = (await attachment_of(ledger, "input"))["digest"]
    await Blobs(await ledger.client.link()).remove("default", digest)
    (again,) = await ledger.record(PRIVATE_START | {"data": {"input": "another"}})
    assert again.duplicate
    assert await ledger.stored(BLOBS) == 0


async def test_a_refused_event_leaves_no_attachment(ledger):
    results = await ledger.append(step("r", output="the secret") | {"private": ["output"]})
    assert codes(results) == ["run_not_started"]
    assert await ledger.stored(BLOBS) == 0


async def test_an_event_that_fills_the_store_halfway_leaves_no_attachment(ledger):
    jetstream = ledger.nats.jetstream()
    await jetstream.update_stream((await jetstream.stream_info(BLOBS)).config, max_bytes=50_000)
    results = await ledger.append(
        started("r", input="the secret", task="x" * 100_000) | {"private": ["input", "task"]}
    )
    assert codes(results) == ["storage_full"]
    assert (await ledger.stored(LOG), await ledger.stored(BLOBS)) == (0, 0)


async def test_an_attachment_is_given_only_in_its_namespace_and_only_unchanged(ledger):
    await ledger.start("attachments")
    await ledger.record(PRIVATE_START)
    digest = (await attachment_of(ledger, "input"))["digest"]
    with pytest.raises(Refused, match="has no attachment"):
        await ledger.client.attachment("other", digest)
    bucket = await ledger.nats.jetstream().object_store(BUCKET)
    await bucket.put(f"default/{digest}", bytes(32) + b'"edited"')
    with pytest.raises(Refused, match="no longer matches its digest"):
        await ledger.client.attachment("default", digest)
