"""Each way in holds the limits, and a busy service pushes back without dropping anything."""

import asyncio
import gzip
import json
import zlib

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from attestream_contracts.errors import Refused
from attestream_contracts.limits import MAX_NESTING_LEVELS, MAX_PAGE_ITEMS, MAX_REQUEST_BYTES, MIB
from attestream_services.formats.otlp import protobuf
from attestream_services.formats.otlp import wire as from_json
from attestream_services.gateway import live, request
from attestream_services.gateway.app import create_app
from attestream_services.ledger import service as ledger
from attestream_services.runtime.jetstream import uploads
from attestream_services.runtime.jetstream.log import Log
from attestream_services.runtime.jetstream.streams import UPLOADS
from tests.support import async_wait_until, spans, tiinex
from tests.support.api import verified
from tests.support.history import event, started, step, stopped

EVENTS = "/api/v1/default/events"
DEEP = "[" * MAX_NESTING_LEVELS + "]" * MAX_NESTING_LEVELS


@pytest.fixture
async def http(services):
    await services.start("ledger")
    app = create_app(services.client)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as client:
        client.app = app
        yield client


def post(stack, api, body, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return stack.http.post(f"/api/v1/{api.namespace}/events", content=body, headers=headers)


def note(size):
    return json.dumps(event("x.note", "a/b", {"text": "x" * size})).encode()


@pytest.mark.parametrize(("encoding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_events_may_come_compressed(stack, api, encoding, pack):
    assert post(stack, api, pack(note(3 * MIB)), content_encoding=encoding).status_code == 200
    cut = post(stack, api, pack(note(10))[:-6], content_encoding=encoding)
    assert (cut.status_code, f"it is not {encoding}" in cut.json()["detail"]) == (400, True)


def test_a_request_is_limited_once_it_is_inflated(stack, api):
    answer = post(stack, api, gzip.compress(bytes(MIB)) * 4000, content_encoding="gzip")
    assert (answer.status_code, f"{MAX_REQUEST_BYTES // MIB} MiB" in answer.json()["detail"]) == (413, True)


def test_nesting_is_limited_in_every_mode_of_cloudevents(stack, api):
    attributes = {"specversion": "1.0", "type": "x.a", "subject": "a/b", "id": "1", "source": "s"}
    binary = {f"ce_{name}": value for name, value in attributes.items()}
    structured = json.dumps(attributes | {"data": {"a": json.loads(DEEP)}})
    for answer in (
        post(stack, api, structured, content_type="application/cloudevents+json"),
        post(stack, api, f"[{structured}]", content_type="application/cloudevents-batch+json"),
        post(stack, api, f"[{DEEP}]", content_type="application/json", **binary),
    ):
        assert (answer.status_code, f"{MAX_NESTING_LEVELS} levels" in answer.text) == (400, True)


@pytest.mark.parametrize(
    "path",
    [
        "/runs?limit=",
        "/runs/r/steps?limit=",
        "/log?last=",
        "/chains/a/b/inclusion?limit=",
        "/tracking?limit=",
    ],
)
def test_a_page_is_limited(api, path):
    answer = api.get(f"{path}{MAX_PAGE_ITEMS + 1}")
    assert (answer.status_code, f"<= {MAX_PAGE_ITEMS}" in answer.json()["detail"]) == (400, True)


def test_integers_that_are_written_as_fractions_are_counted_in_every_view(api):
    api.record(
        started("r", budget={"max_steps": 5.0}, export={}),
        step("r", step_id="1", usage={"input_tokens": 5.0}),
        step("r", step_id="1", usage={"input_tokens": 7.0}, output="x") | {"private": ["output"]},
        stopped("r"),
    )
    assert repr(api.read("/runs/r")["usage"]["input_tokens"]) == "7"
    assert tiinex.state(api.get("/runs/r/trace", after="latest").text)["result"]["request"][
        "budgetPolicy"
    ] == {"maxIterations": 5}


def test_the_values_of_an_otlp_request_are_counted_before_they_are_built(monkeypatch):
    for module in (from_json, protobuf):
        monkeypatch.setattr(module, "MAX_OTLP_VALUES", 100)

    def batches(attributes):
        request = ExportTraceServiceRequest()
        span = request.resource_spans.add().scope_spans.add().spans.add(name="{,[" * 200, kind=1, flags=1)
        for _ in range(attributes):
            span.attributes.add()
        document = spans.request({"name": span.name, "attributes": [{}] * attributes})
        return protobuf.protobuf_batches(request.SerializeToString()), from_json.json_batches(
            json.dumps(document).encode()
        )

    for few, many in zip(batches(30), batches(100), strict=True):
        assert len(list(few)) == 1
        with pytest.raises(Refused, match="over 100 values"):
            list(many)


async def test_a_gateway_that_holds_too_much_pushes_back_on_large_requests_alone(http, monkeypatch):
    monkeypatch.setattr(request, "MAX_HELD_BYTES", MIB)
    body, is_held, may_end = note(MIB), asyncio.Event(), asyncio.Event()

    async def slowly():
        yield body[:-1]
        is_held.set()
        await may_end.wait()
        yield body[-1:]

    slow = asyncio.create_task(http.post(EVENTS, content=slowly()))
    await is_held.wait()
    refused = await http.post(EVENTS, content=body)
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert "limit of 1 MiB of requests" in refused.json()["detail"]
    assert (await http.post(EVENTS, content=note(10))).status_code == 200
    may_end.set()
    assert [(await each).status_code for each in (slow, http.post(EVENTS, content=body))] == [200, 200]


async def test_a_body_that_stalls_is_given_up_and_may_be_sent_again(http, monkeypatch):
    async def stalling():
        yield b"{"
        await asyncio.Event().wait()

    monkeypatch.setattr(request, "MAX_BODY_SILENCE_S", 0.01)
    answer = await http.post(EVENTS, content=stalling())
    problem = answer.json()
    assert (answer.status_code, problem["retryable"], "stalled" in problem["detail"]) == (503, True, True)


async def test_live_streams_are_limited(http, monkeypatch):
    monkeypatch.setattr(live, "MAX_LIVE_STREAMS", 1)
    await anext(first := await http.app.state.live.stream("default", None))
    answer = await http.get("/api/v1/default/live")
    assert (answer.status_code, answer.headers["retry-after"]) == (429, "1")
    assert "limit of 1 live streams" in answer.json()["detail"]
    await first.aclose()


async def test_an_upload_past_the_limit_is_refused_and_leaves_no_part(services, http, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_REQUEST_BYTES", MIB)
    with pytest.raises(Refused, match="a request is limited") as refusal:
        await services.client.append("default", note(MIB))
    assert (refusal.value.code, await services.stored(UPLOADS)) == ("too_large", 0)


async def test_an_overloaded_ledger_pushes_back_and_a_retry_stores_each_event_once(
    services, http, monkeypatch
):
    monkeypatch.setattr(ledger, "MAX_WAITING_EVENTS", 20)
    may_write, append, refusals = asyncio.Event(), Log.append, []

    async def slow_append(*args):
        await may_write.wait()
        return await append(*args)

    async def produce(number):
        events = [event("x.tick", f"clock/{number % 3}", id=f"{number}-{each}") for each in range(10)]
        while (answer := await http.post(EVENTS, json=events)).status_code == 503:
            refusals.append((answer.json()["code"], answer.json()["retryable"]))
        return answer.json()["results"]

    monkeypatch.setattr(Log, "append", slow_append)
    producers = asyncio.gather(*map(produce, range(12)))
    await async_wait_until(lambda: len(refusals) >= 10)
    may_write.set()
    receipts = [receipt for results in await producers for receipt in results]
    assert set(refusals) == {("overloaded", True)}
    assert not any(receipt["duplicate"] for receipt in receipts)
    assert sorted(receipt["hash"] for receipt in receipts) == sorted(verified(await services.lines()))
    assert len(receipts) == 120
