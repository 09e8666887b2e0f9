"""OTLP in protobuf. Each span or log record is parsed by itself, so a bad one costs only itself."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord, ResourceLogs, ScopeLogs
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span

from attestream_contracts.errors import Code, Refused
from attestream_contracts.limits import MAX_OTLP_RECORDS, MAX_OTLP_VALUES
from attestream_services.formats.otlp.wire import RECORDS, Batch, Signal, invalid, too_many

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
"""By wire type."""
_MAX_VARINT_BITS = 70
_MAX_LEVELS = 200
_RECORD_TYPES = {kind.DESCRIPTOR for kind in (ResourceSpans, ScopeSpans, Span, Span.Event, Span.Link)}
_RECORD_TYPES |= {kind.DESCRIPTOR for kind in (ResourceLogs, ScopeLogs, LogRecord)}


def protobuf_batches(body: bytes, signal: Signal = "spans") -> Iterator[Batch]:
    """Above the spans or records themselves, both signals' requests and answers number their fields alike."""
    request = service.ExportTraceServiceRequest
    if len(body) > 2 * min(MAX_OTLP_RECORDS, MAX_OTLP_VALUES):
        _check_counts(body, (request if signal == "spans" else ExportLogsServiceRequest).DESCRIPTOR)
    for part in _parts(body, request.RESOURCE_SPANS_FIELD_NUMBER):
        resource = _parse(Resource, *_parts(part, ResourceSpans.RESOURCE_FIELD_NUMBER))
        yield Batch(resource, list(map(_scope_spans, _parts(part, ResourceSpans.SCOPE_SPANS_FIELD_NUMBER))))


def _scope_spans(part: bytes) -> tuple[object, list[bytes]]:
    scope = _parse(InstrumentationScope, *_parts(part, ScopeSpans.SCOPE_FIELD_NUMBER))
    return scope, _parts(part, ScopeSpans.SPANS_FIELD_NUMBER)


def parse_span(part: bytes) -> dict[str, Any]:
    return _parse(Span, part)


def parse_log_record(part: bytes) -> dict[str, Any]:
    return _parse(LogRecord, part)


def _parts(message: bytes, number: int) -> list[bytes]:
    """The values of one field, unparsed: to `Empty`, every field is unknown."""
    try:
        fields: Any = UnknownFieldSet(Empty.FromString(message))
    except DecodeError:
        raise Refused(Code.INVALID_REQUEST, "it is not an OTLP request in protobuf") from None
    return [field.data for field in fields if field.field_number == number and isinstance(field.data, bytes)]


def _parse(kind: type[Message], *parts: bytes) -> dict[str, Any]:
    try:
        return _fields(kind.FromString(b"".join(parts)))
    except DecodeError:
        raise invalid("it is not valid protobuf, or holds text that is not UTF-8") from None


def _fields(message: Message) -> dict[str, Any]:
    """Under their names in JSON. Protobuf's own `MessageToDict` takes three times as long."""
    fields = {}
    for field, value in message.ListFields():
        if field.message_type is not None:
            value = _fields(value) if isinstance(value, Message) else [_fields(item) for item in value]
        fields[field.json_name] = value
    return fields


def partial_success(rejected: int, message: str) -> bytes:
    partial = service.ExportTracePartialSuccess(rejected_spans=rejected, error_message=message)
    return service.ExportTraceServiceResponse(partial_success=partial).SerializeToString()


def status(message: str) -> bytes:
    """A `google.rpc.Status`. On the wire this message is the same, so it needs no further package."""
    return service.ExportTracePartialSuccess(error_message=message).SerializeToString()


def message_of_status(body: bytes) -> str:
    return service.ExportTracePartialSuccess.FromString(body).error_message


def _check_counts(body: bytes, descriptor: Any) -> None:
    """Without building anything, since two bytes can stand for an object.

    What is malformed ends the count of its own message alone: the parser goes on after that, too.
    """
    outer: list[tuple[int, dict[int, tuple[Any, bool]]]] = []
    at, end, messages, records = 0, len(body), _messages_in(descriptor), 0
    for _ in range(MAX_OTLP_VALUES + 1):
        while at >= end:
            if not outer:
                return
            at, (end, messages) = end, outer.pop()
        tag, at = (body[at], at + 1) if body[at] < 0x80 else _varint(body, at, end)
        if tag & 7 == _SIZED:
            size, at = (body[at], at + 1) if at < end and body[at] < 0x80 else _varint(body, at, end)
            inner, is_record = messages.get(tag >> 3, (None, False))
            if (records := records + is_record) > MAX_OTLP_RECORDS:
                raise too_many(MAX_OTLP_RECORDS, RECORDS)
            if size and inner and at + size <= end and len(outer) < _MAX_LEVELS:
                outer.append((end, messages))
                end, messages = at + size, _messages_in(inner)
            else:
                at += size
        elif tag & 7 == _VARINT:
            at = _varint(body, at, end)[1]
        else:  # the marks of a group have no payload
            at += _FIXED_BYTES.get(tag & 7, 0)
    raise too_many(MAX_OTLP_VALUES, "values")


@cache
def _messages_in(descriptor: Any) -> dict[int, tuple[Any, bool]]:
    """By field number: the field's type if it is a message, and whether that is a record."""
    return {
        each.number: (each.message_type, each.message_type in _RECORD_TYPES) for each in descriptor.fields
    }


def _varint(body: bytes, at: int, end: int) -> tuple[int, int]:
    value, shift = 0, 0
    while at < end and shift < _MAX_VARINT_BITS:
        byte, at = body[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
        shift += 7
    return 0, end
