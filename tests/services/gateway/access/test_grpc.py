import socket

import pytest
from grpc import Compression
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.exporter.otlp.proto.grpc.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import SimpleLogRecordProcessor
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.trace import NonRecordingSpan, set_span_in_context

from attestream_contracts.limits import MAX_OTLP_BYTES
from tests.support.api import run_cli
from tests.support.grpc import DIRECT, export, grpc_address, model_calls, one_span


@pytest.fixture
def address(guarded):
    return grpc_address(guarded)


@pytest.mark.parametrize("compression", list(Compression))
def test_a_real_exporter_records_into_its_tokens_namespace(address, bearer, compression):
    token = bearer("operator")
    headers = {"authorization": f"Bearer {token.text}"}
    exporter = OTLPSpanExporter(
        address, True, headers=headers, compression=compression, channel_options=DIRECT
    )
    assert exporter.export(model_calls(20)) == SpanExportResult.SUCCESS
    exporter.shutdown()
    assert token.read("stats")["total"]["usage"]["input_tokens"] == 140


def test_a_call_is_held_to_its_token_as_a_request_is(address, bearer, namespace):
    reader, producer = bearer("reader"), bearer("producer", rate=1)
    assert export(address, one_span())[0] == "UNAUTHENTICATED"
    assert export(address, one_span(), reader.text)[0] == "PERMISSION_DENIED"
    status, details = export(address, one_span(), producer.text, "other")
    assert (status, "not 'other'" in details) == ("PERMISSION_DENIED", True)
    assert reader.read("runs")["total"] == 0
    assert any(export(address, b"", producer.text)[0] == "UNAVAILABLE" for _ in range(100))
    assert export(address, one_span(), bearer("producer", "*").text, namespace) == ("OK", b"")
    assert reader.read("runs")["total"] == 1


def test_a_bad_message_is_refused_with_its_cause_and_a_bad_span_costs_only_itself(address, bearer, guarded):
    token = bearer("operator")
    status, details = export(address, b"\xff\xff", token.text)
    assert (status, "not an OTLP" in details) == ("INVALID_ARGUMENT", True)
    for compression in (Compression.NoCompression, Compression.Gzip):
        too_large = export(address, bytes(MAX_OTLP_BYTES + 1), token.text, compression=compression)
        assert too_large[0] == "RESOURCE_EXHAUSTED"
    request = encode_spans(model_calls(2))
    request.resource_spans[0].scope_spans[0].spans[0].span_id = b"short"
    _, answer = export(address, request.SerializeToString(), token.text)
    assert ExportTraceServiceResponse.FromString(answer).partial_success.rejected_spans == 1
    assert token.read("runs")["total"] == 1
    assert "Traceback" not in guarded.output()


def test_up_names_the_flag_of_a_port_that_is_taken(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = "--http-port", 0, "--nats-port", 0, "--grpc-port", taken.getsockname()[1]
        refused = run_cli(capsys, "up", *ports)
    assert (refused.code, "--grpc-port" in refused.err) == (1, True)


def test_a_real_exporters_log_records_join_their_span(address, bearer):
    token, (span,) = bearer("operator"), model_calls()
    exporter = OTLPLogExporter(
        address, True, headers={"authorization": f"Bearer {token.text}"}, channel_options=DIRECT
    )
    provider = LoggerProvider(shutdown_on_exit=False)
    provider.add_log_record_processor(SimpleLogRecordProcessor(exporter))
    within = set_span_in_context(NonRecordingSpan(span.context))
    provider.get_logger("tests").emit(
        event_name="gen_ai.user.message", body={"content": "Hi"}, context=within
    )
    provider.shutdown()
    assert export(address, encode_spans([span]).SerializeToString(), token.text) == ("OK", b"")
    assert [run["contract"]["input"] for run in token.read("runs")["runs"]] == ["Hi"]
