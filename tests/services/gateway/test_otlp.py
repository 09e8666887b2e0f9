import gzip
import json
import random
import zlib

import httpx
import pytest
from google.protobuf.json_format import MessageToDict
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from attestream_contracts.limits import MAX_OTLP_BYTES
from attestream_services.gateway import otlp
from attestream_services.gateway.app import create_app
from tests.support import wait_until
from tests.support.spans import OK, TRACE, agent, chat, events, request, run_id, span

PROTOBUF = {"Content-Type": "application/x-protobuf"}
SAMPLES = {
    "adk_kagent_tempo": (86, 2, 1, 4648, 129),
    "smolagents_openinference": (8, 6, 0, 17952, 7122),
    "any_agent_genai": (6, 3, 2, 1020, 76),
}


@pytest.fixture
def export(stack, namespace):
    def post(body, headers=None):
        given = {"Content-Type": "application/json", "Attestream-Namespace": namespace} | (headers or {})
        content = body if isinstance(body, bytes) else json.dumps(body)
        return stack.http.post("/v1/traces", content=content, headers=given)

    return post


@pytest.fixture(scope="module")
def recorded():
    """What the real SDK makes of an agent whose sub-agent fails."""
    provider, memory = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(memory))
    start = provider.get_tracer("tests").start_as_current_span
    invoke = {"gen_ai.operation.name": "invoke_agent"}
    call = {
        "gen_ai.request.model": "small",
        "gen_ai.usage.input_tokens": 7,
        "input.value": "password=hunter22",
    }
    with start("invoke_agent planner", attributes=invoke) as planner:
        with start("chat small", attributes=call | {"ratio": 0.5, "stops": ["a"], "stream": False}):
            pass
        with pytest.raises(KeyError), start("invoke_agent critic", attributes=invoke):
            raise KeyError("draft")
        planner.set_attribute("output.value", "A plan without a review.")
        planner.set_status(StatusCode.OK)
    return memory.get_finished_spans()


def stored(api):
    return api.get("/log", content=True).text.splitlines()


def test_the_real_exporter_records_runs_and_a_retry_adds_nothing(stack, api, recorded):
    for compression in (Compression.Gzip, Compression.Deflate, Compression.NoCompression):
        exporter = OTLPSpanExporter(
            f"{stack.http_url}/v1/traces",
            headers={"Attestream-Namespace": api.namespace},
            compression=compression,
        )
        assert exporter.export(recorded) == SpanExportResult.SUCCESS
        exporter.shutdown()
    assert len(stored(api)) == 3
    critic, planner = api.read("/runs")["runs"]
    assert (planner["role"], planner["completion_claim"]) == ("planner", "complete")
    assert (critic["parent"], critic["stop_reason"], critic["summary"]) == (
        planner["id"],
        "error",
        "KeyError: 'draft'",
    )
    (step,) = api.read(f"/runs/{planner['id']}/steps")["steps"]
    assert (step["usage"], step["input"]) == ({"input_tokens": 7}, "password=[masked]")


def test_a_span_is_the_same_in_protobuf_in_json_and_in_a_file(export, api, cli, recorded, tmp_path):
    message = encode_spans(recorded)
    answer = export(message.SerializeToString(), PROTOBUF)
    assert (answer.status_code, answer.content) == (200, b"")
    answer = export(MessageToDict(message))
    assert (answer.status_code, answer.json()) == (200, {})
    (tmp_path / "trace.json").write_text(json.dumps(MessageToDict(message), indent=1))
    assert cli("import", tmp_path, "--json").json()["unchanged"] == 1
    assert len(stored(api)) == 3


def test_a_bad_span_does_not_cost_the_batch(export, api, recorded):
    answer = export(request(span(1), span(2, spanId="?"), span(1, name="other"), span(3)))
    assert (answer.status_code, answer.json()["partialSuccess"]["rejectedSpans"]) == (200, "2")

    answer = export(
        encode_spans(recorded).SerializeToString().replace(b"chat small", b"chat \xffmall"), PROTOBUF
    )
    partial = ExportTraceServiceResponse.FromString(answer.content).partial_success
    assert (answer.status_code, partial.rejected_spans) == (200, 1)
    assert "not UTF-8" in partial.error_message
    assert len(stored(api)) == 4


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b"{", {}, 400, "not valid JSON"),
        ({"resourceSpans": 1}, {}, 400, "not OTLP"),
        (request(span(1, spanId="")), {}, 400, "1 of 1 spans were refused"),
        ({}, {"Attestream-Namespace": "a.b"}, 400, "is not a namespace"),
        ({}, {"Content-Type": "text/plain"}, 415, "set Content-Type"),
        ({}, {"Content-Encoding": "zstd"}, 415, "compress with gzip"),
        (gzip.compress(b"{}")[:-4], {"Content-Encoding": "gzip"}, 400, "it is not gzip"),
        (zlib.compress(b"{}")[:-4], {"Content-Encoding": "deflate"}, 400, "it is not deflate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(export, body, headers, status, cause):
    answer = export(body, headers)
    assert answer.status_code == status
    assert cause in answer.json()["message"]


def test_the_limit_holds_after_inflating_and_the_refusal_is_in_protobuf(export):
    answer = export(
        gzip.compress(bytes(MAX_OTLP_BYTES // 64 + 1)) * 64, PROTOBUF | {"Content-Encoding": "gzip"}
    )
    assert answer.status_code == 413
    assert "uncompressed" in Status.FromString(answer.content).message


def test_an_empty_request_succeeds(export):
    assert [export(*each).status_code for each in ([{}], [b""], [b"", PROTOBUF])] == [200] * 3


def test_a_large_prompt_becomes_an_attachment_and_is_shown(export, api):
    document = request(agent(1, attributes={"input.value": "word " * 200_000}))
    assert [export(document).json() for _ in range(2)] == [{}, {}]
    assert api.read(f"/runs/{run_id(1)}")["contract"]["input"] == "word " * 200_000
    assert [len(line) < 2000 for line in stored(api)] == [True]


async def test_with_the_broker_away_the_answer_is_one_that_exporters_retry(services, broker, monkeypatch):
    await services.start("ledger")
    transport = httpx.ASGITransport(create_app(services.client))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
        assert (await http.post("/v1/traces", json=request(span(1)))).status_code == 200
        assert len(await services.lines(f"otel/{TRACE}", "default")) == 1
        broker.kill()
        answer = await http.post("/v1/traces", json=request(span(2)))
        assert (answer.status_code, answer.headers["retry-after"]) == (503, "1")
        monkeypatch.setattr(otlp, "MAX_REQUEST_EVENTS", 1)
        assert (await http.post("/v1/traces", json=request(span(2), span(3)))).status_code == 413


def test_the_collectors_lines_are_imported_around_a_torn_one(api, cli, tmp_path):
    lines = [request(chat(2, 1, 7)), {"resourceMetrics": []}, request(span(3)), request(agent(1, status=OK))]
    texts = list(map(json.dumps, lines))
    texts[2] = texts[2][:90]
    (tmp_path / "traces.jsonl").write_text("\r\n".join(texts), encoding="utf-16")
    outcome = cli("import", tmp_path)
    assert outcome.code == 1
    assert "traces.jsonl: the request at line 3: it is not valid JSON" in outcome.err
    assert api.read(f"/runs/{run_id(1)}")["usage"]["input_tokens"] == 7


def test_a_runs_trace_file_imports_as_an_ordinary_run_elsewhere(export, api, cli, tmp_path):
    export(request(agent(1, attributes={"output.value": "A plan."}, status=OK), chat(2, 1, 7)))
    file, elsewhere = tmp_path / "01-planner.trace.md", ("--namespace", f"{api.namespace}-2")
    assert cli("trace", run_id(1), "-o", file).code == 0
    assert "1 unchanged" in cli("import", file).out
    assert cli("import", file, *elsewhere).code == 0
    (copy,) = cli("runs", "--json", *elsewhere).json()["runs"]
    assert (copy["role"], copy["completion_claim"], copy["usage"]["input_tokens"]) == (
        "planner",
        "complete",
        7,
    )


def test_cancelling_or_continuing_a_run_says_that_it_is_read_only(export, api, cli):
    export(request(chat(2, 1)))
    for outcome in (cli("cancel", run_id()), cli("continue", run_id(), "--input", "more")):
        assert (outcome.code, "is made from OpenTelemetry spans" in outcome.err) == (1, True)
    assert api.get(f"/runs/{run_id()}/cancellation").json()["code"] == "run_read_only"


def totals(api):
    runs = api.read("/runs")["runs"]
    kinds = [step["kind"] for run in runs for step in api.read(f"/runs/{run['id']}/steps")["steps"]]
    used = (sum(run["usage"][name] for run in runs) for name in ("input_tokens", "output_tokens"))
    return len(stored(api)), kinds.count("model"), kinds.count("tool"), *used


@pytest.mark.parametrize("name", SAMPLES)
def test_recorded_traces_from_files_and_then_over_http(samples, name, export, api, cli):
    assert cli("import", samples / f"otlp/{name}.json").code == 0
    assert totals(api) == SAMPLES[name]
    assert export((samples / f"otlp/conformant/{name}.otlp.json").read_bytes()).json() == {}
    assert totals(api) == SAMPLES[name]


@pytest.mark.parametrize("name", SAMPLES)
def test_recorded_traces_shuffled_and_sent_twice(samples, name, export, api):
    document = json.loads((samples / f"otlp/conformant/{name}.otlp.json").read_text())
    singles = 2 * [
        resource | {"scopeSpans": [scope | {"spans": [one]}]}
        for resource in document["resourceSpans"]
        for scope in resource["scopeSpans"]
        for one in scope["spans"]
    ]
    random.Random(6).shuffle(singles)
    for start in range(0, len(singles), 5):
        assert export({"resourceSpans": singles[start : start + 5]}).json() == {}
    assert totals(api) == SAMPLES[name]


def test_a_span_that_older_conventions_read_is_a_duplicate_when_it_comes_again(export, api):
    (sent,) = events(chat(1, used=7))
    api.record(sent | {"data": sent["data"] | {"conventions": 1}})
    assert export(request(chat(1, used=7))).json() == {}
    assert export(request(chat(1, used=7, name="another"))).status_code == 400
    assert len(stored(api)) == 1


def test_a_killed_agent_is_marked_lost_and_its_own_span_revives_it(export, api):
    export(request(chat(2, 1, 7, {"attestream.lease_s": 0.1})))
    wait_until(lambda: api.read(f"/runs/{run_id()}")["state"] == "lost")
    export(request(agent(1, attributes={"output.value": "Late."})))
    assert [(run["id"], run["stop_reason"]) for run in api.read("/runs")["runs"]] == [
        (run_id(1), "completed")
    ]


def test_an_id_that_is_no_longer_a_runs_still_gives_its_evidence_and_its_messages(export, api):
    export(request(agent(1, attributes={"output.value": "A plan."}), span(2, 1)))
    for path in ("", "/messages"):
        assert api.read(f"/runs/{run_id(2)}{path}") == api.read(f"/runs/{run_id(1)}{path}")
    assert run_id(1) in json.dumps(api.read(f"/runs/{run_id(2)}/evidence")["manifest"])
