"""A few bytes of OTLP can stand for very much work. It is refused before it is done."""

import gzip
import json
import tracemalloc

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from attestream_contracts.errors import Refused
from attestream_contracts.limits import MAX_OTLP_RECORDS, MIB
from attestream_services.formats.importers.files import Found, read_file
from attestream_services.formats.importers.reading import Options
from attestream_services.formats.otlp import protobuf, spans, wire

PLACES = {
    "resources": [("resourceSpans", 1)],
    "scopes": [("resourceSpans", 1), ("scopeSpans", 2)],
    "spans": [("resourceSpans", 1), ("scopeSpans", 2), ("spans", 2)],
    "events": [("resourceSpans", 1), ("scopeSpans", 2), ("spans", 2), ("events", 11)],
    "links": [("resourceSpans", 1), ("scopeSpans", 2), ("spans", 2), ("links", 13)],
}
"""The fields that lead to each, by name and by number."""
SPAN = {"traceId": "a" * 32, "spanId": "b" * 16, "startTimeUnixNano": 1, "endTimeUnixNano": 2}


def empty_in_json(path, count):
    inner = ",".join(["{}"] * count)
    for name, _ in reversed(path):
        inner = f'{{"{name}":[{inner}]}}'
    return inner.encode()


def empty_in_protobuf(path, count):
    inner = bytes([path[-1][1] << 3 | 2, 0]) * count
    for _, number in reversed(path[:-1]):
        size = [len(inner) >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)]
        inner = bytes([number << 3 | 2, *size, 0]) + inner
    return inner


@pytest.fixture
def converted(monkeypatch):
    """The name of each shape into which something was converted."""
    shapes, convert = [], spans.convert
    monkeypatch.setattr(spans, "convert", lambda *given: shapes.append(given[1].__name__) or convert(*given))
    return shapes


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("write", "media_type"), [(empty_in_json, "json"), (empty_in_protobuf, "x-protobuf")]
)
def test_too_many_empty_records_get_413(stack, namespace, place, write, media_type):
    headers = {"Content-Type": f"application/{media_type}", "Content-Encoding": "gzip"}
    body = gzip.compress(write(PLACES[place], MAX_OTLP_RECORDS + 1))
    answer = stack.http.post(
        "/v1/traces", content=body, headers=headers | {"Attestream-Namespace": namespace}
    )
    assert (answer.status_code, f"over {MAX_OTLP_RECORDS:,} resources".encode() in answer.content) == (
        413,
        True,
    )


def test_protobuf_is_refused_before_any_of_it_is_built():
    body = empty_in_protobuf(PLACES["events"], 4_900_000)
    tracemalloc.start()
    with pytest.raises(Refused, match="events and links"):
        next(protobuf.protobuf_batches(body))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < MIB


def test_records_count_together_however_they_are_spread(monkeypatch):
    for module in (wire, protobuf):
        monkeypatch.setattr(module, "MAX_OTLP_RECORDS", 2 + 10 * 10)

    def batches(events):
        request = ExportTraceServiceRequest()
        scope = request.resource_spans.add().scope_spans.add()
        for _ in range(10):
            scope.spans.add(name="x" * 200, events=[{}] * events, attributes=[{"key": "events"}] * 20)
        document = {"resource_spans": [{"scope_spans": [{"spans": [{"events": [{}] * events}] * 10}]}]}
        in_json = wire.json_batches(json.dumps(document).encode())
        return protobuf.protobuf_batches(request.SerializeToString()), in_json

    for enough, too_many in zip(batches(9), batches(10), strict=True):
        assert len(list(enough)) == 1
        with pytest.raises(Refused, match="over 102 resources"):
            list(too_many)


@pytest.mark.parametrize("form", [b"%b", b"[\n%b\n]"])
def test_a_file_with_too_many_is_one_problem_and_no_span_of_it_is_read(tmp_path, converted, form):
    file = tmp_path / "traces.json.gz"
    file.write_bytes(gzip.compress(form % empty_in_json(PLACES["spans"], MAX_OTLP_RECORDS)))
    name, reading = read_file(Found(file, named=True), Options())
    assert (name, reading.events, len(reading.left_out), converted) == ("otlp", [], 1, [])
    assert "export smaller batches" in str(reading.left_out[0])


@pytest.mark.parametrize("attributes", [[{"key": "a"}], "not a list"])
def test_a_resource_is_read_once_for_all_its_scopes_and_spans(converted, attributes):
    resource = {"resource": {"attributes": attributes}, "scopeSpans": [{"spans": [SPAN] * 3}] * 3}
    found = list(spans.span_events(wire.json_batches(json.dumps({"resourceSpans": [resource]}).encode())))
    assert [isinstance(each, Refused) for each in found] == [attributes == "not a list"] * 9
    assert converted.count("Attributed") == 1


def test_a_resource_that_its_spans_would_repeat_too_often_is_refused_before_they_are_read(converted):
    large = {"attributes": [{"key": "a", "value": {"stringValue": "x " * (MIB // 2)}}]}
    request = {"resourceSpans": [{"resource": large, "scopeSpans": [{"spans": [SPAN] * 200}]}]}
    with pytest.raises(Refused, match="each repeats its resource"):
        list(spans.span_events(wire.json_batches(json.dumps(request).encode())))
    assert "Span" not in converted
