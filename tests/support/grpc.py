"""OTLP over gRPC, sent as exporters send it."""

import re

import grpc
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

TRACES = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
LOGS = "/opentelemetry.proto.collector.logs.v1.LogsService/Export"
DIRECT = (("grpc.enable_http_proxy", 0),)


def grpc_address(stack):
    return re.search(r"OTLP gRPC https?://(\S+)", stack.output())[1]


def model_calls(count=1):
    """Finished spans, each a trace of its own."""
    provider, memory = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(memory))
    call = {"gen_ai.request.model": "small", "gen_ai.usage.input_tokens": 7}
    for _ in range(count):
        provider.get_tracer("tests").start_span("chat small", attributes=call).end()
    return memory.get_finished_spans()


def one_span():
    return encode_spans(model_calls()).SerializeToString()


def export(address, message, token=None, namespace=None, method=TRACES, authority=None, **options):
    """The name of the call's status, with the answer or else the details."""
    given = {"authorization": token and f"Bearer {token}", "attestream-namespace": namespace}
    metadata = [(name, value) for name, value in given.items() if value]
    if authority:
        channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(authority.read_bytes()), DIRECT)
    else:
        channel = grpc.insecure_channel(address, DIRECT)
    with channel:
        try:
            return "OK", channel.unary_unary(method)(message, metadata=metadata, timeout=60, **options)
        except grpc.RpcError as error:
            return error.code().name, error.details()
