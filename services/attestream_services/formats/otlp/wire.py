"""What OTLP's spans and log records share, in its JSON as specified and as real files bend that."""

import json
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta

from attestream_contracts.capture import capture
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import has_more_values
from attestream_contracts.limits import MAX_OTLP_RECORDS, MAX_OTLP_VALUES
from attestream_contracts.masking import mask, mask_if_secret

TRACE_ID_BYTES, SPAN_ID_BYTES = 16, 8
_DECIMAL_TRACE_ID = re.compile("[0-9]{33,39}")

Nanoseconds = Annotated[int, Meta(ge=0, le=2**63 - 1)]
MessageT = TypeVar("MessageT")
Object = dict[str, Any]
Signal = Literal["spans", "logs"]

TOO_DEEP = "its attributes nest too deeply"
RECORDS = "resources, scopes, log records, spans, events and links"
_RECORD_LISTS = {"resourceSpans", "batches", "scopeSpans", "instrumentationLibrarySpans"}
_RECORD_LISTS |= {"spans", "events", "links", "resourceLogs", "scopeLogs", "logRecords"}


class Message(msgspec.Struct, frozen=True, rename="camel"):
    pass


class Value(Message, frozen=True):
    string_value: str | None = None
    bool_value: bool | None = None
    int_value: int | None = None
    double_value: float | None = None
    bytes_value: Any = None
    array_value: "Array | None" = None
    kvlist_value: "Pairs | None" = None

    def plain(self) -> object:
        if self.array_value is not None:
            return [item.plain() for item in self.array_value.values]
        if self.kvlist_value is not None:
            return {pair.key: pair.value.plain() for pair in self.kvlist_value.values}
        if self.bytes_value is not None:
            return {"base64": b64encode(_bytes_of(self.bytes_value)).decode()}
        for scalar in (self.string_value, self.bool_value, self.int_value):
            if scalar is not None:
                return scalar
        return self.double_value


def _bytes_of(given: object) -> bytes:
    try:
        return given if isinstance(given, bytes) else _from_base64(convert(given, str))
    except ValueError:
        raise invalid("a bytesValue is not Base64") from None


def _from_base64(written: str) -> bytes:
    """Protobuf's JSON takes either alphabet, with or without padding."""
    return b64decode(written.replace("-", "+").replace("_", "/") + "=" * (-len(written) % 4), validate=True)


class Pair(Message, frozen=True):
    key: str = ""
    value: Value = Value()


class Array(Message, frozen=True):
    values: list[Value] = []


class Pairs(Message, frozen=True):
    values: list[Pair] = []


class Attributed(Message, frozen=True):
    attributes: list[Pair] = []

    def masked(self) -> Object:
        """A dotted key is a path, and its last part says what the value is: `http.request.header.cookie`."""
        return {a.key: mask_if_secret(a.key.rpartition(".")[2], a.value.plain()) for a in self.attributes}


class Link(Attributed, frozen=True):
    trace_id: Any = ""
    span_id: Any = ""

    def ids(self) -> Object:
        trace_id = self.read_id("traceId", self.trace_id, TRACE_ID_BYTES)
        return present(trace_id=trace_id, span_id=self.read_id("spanId", self.span_id, SPAN_ID_BYTES))

    def read_id(self, field: str, written: object, size: int) -> str | None:
        """An id in lowercase hex. None for one that is empty or all zeros, as OTLP writes an absent one."""
        if not written:
            return None
        try:
            value = written if isinstance(written, bytes) else self._id_bytes(written, size)
        except (ValueError, OverflowError):
            value = b""
        if len(value) == size:
            return value.hex() if any(value) else None
        shown = written.hex() if isinstance(written, bytes) else str(written)
        raise invalid(f"its {field} {quoted(shown)} is not {2 * size} hex digits")

    def _id_bytes(self, written: object, size: int) -> bytes:
        # A span id of 16 digits could be hex or decimal. Its trace id, too long for hex, tells which.
        trace = self.trace_id
        decimal = type(trace) is int or (isinstance(trace, str) and _DECIMAL_TRACE_ID.fullmatch(trace))
        if decimal and isinstance(written, int | str):
            return int(written).to_bytes(size)
        if not isinstance(written, str):
            return b""
        digits = written.removeprefix("0x")
        return bytes.fromhex(digits) if len(digits) == 2 * size else _from_base64(written)


class Batch(NamedTuple):
    """One resource's spans or log records, by scope. None is checked yet, so a bad one costs only itself."""

    resource: object
    scopes: list[tuple[object, list[Any]]]


class _ScopeSpans(Message, frozen=True):
    scope: Any = None
    instrumentation_library: Any = None
    spans: list[Any] = []


class _ResourceSpans(Message, frozen=True):
    resource: Any = None
    scope_spans: list[_ScopeSpans] = []
    instrumentation_library_spans: list[_ScopeSpans] = []


class _ScopeLogs(Message, frozen=True):
    log_records: list[Any] = []


class _ResourceLogs(Message, frozen=True):
    scope_logs: list[_ScopeLogs] = []


class _Request(Message, frozen=True):
    resource_spans: list[_ResourceSpans] = []
    batches: list[_ResourceSpans] = []
    resource_logs: list[_ResourceLogs] = []
    trace: "_Request | None" = None


def invalid(cause: str) -> Refused:
    return Refused(Code.INVALID_DATA, cause)


def too_many(limit: int, of: str) -> Refused:
    return Refused(Code.TOO_LARGE, f"it holds over {limit:,} {of}; export smaller batches")


def convert(value: object, shape: type[MessageT]) -> MessageT:
    try:
        return msgspec.convert(value, shape, strict=False)
    except (ValueError, RecursionError) as error:
        raise invalid(f"it is not OTLP ({str(error).replace('`$.', '`')[:300]})") from None


def json_batches(body: bytes, signal: Signal = "spans") -> Iterator[Batch]:
    """Of one request. The standard parser is used because it lets half a character through."""
    if has_more_values(body, MAX_OTLP_VALUES):
        raise too_many(MAX_OTLP_VALUES, "values")
    camel_case, records = cache(_camel_case), 0

    def as_specified(fields: Object) -> Object:
        # Users' own names are never keys in OTLP, so this cannot change one, nor count it.
        nonlocal records
        if fields:
            fields = {camel_case(name): value for name, value in fields.items() if value is not None}
            for name in _RECORD_LISTS.intersection(fields):
                records += len(fields[name]) if isinstance(fields[name], list) else 0
            if records > MAX_OTLP_RECORDS:
                raise too_many(MAX_OTLP_RECORDS, RECORDS)
        return fields

    try:
        document = json.loads(body.decode(errors="surrogateescape"), object_hook=as_specified, strict=False)
    except (ValueError, RecursionError) as error:
        raise Refused(Code.MALFORMED_JSON, f"it is not valid JSON ({error})") from None
    request = convert(document, _Request)
    request = request.trace or request
    spans, logs = request.resource_spans + request.batches, request.resource_logs
    if spans if signal == "logs" else logs:
        raise invalid("spans go to /v1/traces, and log records to /v1/logs")
    for logged in logs:
        yield Batch({}, [({}, scope.log_records) for scope in logged.scope_logs])
    for resource in spans:
        scopes = resource.scope_spans + resource.instrumentation_library_spans
        yield Batch(
            resource.resource or {},
            [(each.scope or each.instrumentation_library or {}, each.spans) for each in scopes],
        )


def _camel_case(name: str) -> str:
    return re.sub("_([a-z])", lambda match: match[1].upper(), name)


def present(**fields: object) -> Object:
    """An encoder may write a default or leave it out, so a default is never kept."""
    return {name: value for name, value in fields.items() if value}


def safe(fields: Object) -> Object:
    """As the SDK would record it: valid JSON, with its secrets masked."""
    safe: Object = mask(capture(fields))
    return safe


def time_of(nanoseconds: int) -> str:
    seconds, fraction = divmod(nanoseconds, 10**9)
    return f"{_second(seconds)}.{fraction:09}Z"


@lru_cache(maxsize=256)
def _second(unix_seconds: int) -> str:
    return f"{datetime.fromtimestamp(unix_seconds, UTC):%Y-%m-%dT%H:%M:%S}"
