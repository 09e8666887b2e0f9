"""OTLP's spans as events, from its JSON as specified and as real files bend that.

Every encoding of one span gives the same event, so the second is a duplicate.
"""

import json
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta

from attestream_contracts.capture import capture, text
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import encode, has_more_values, raw
from attestream_contracts.limits import MAX_OTLP_RECORDS, MAX_OTLP_VALUES, MAX_REQUEST_BYTES, MIB
from attestream_contracts.log.kind import Event
from attestream_contracts.masking import mask, mask_if_secret
from attestream_contracts.spans.conventions.content import take_content
from attestream_contracts.spans.conventions.reading import is_entry_point, read_conventions
from attestream_contracts.spans.conventions.seen import MAX_FIELD_CHARS
from attestream_contracts.spans.decide import SPAN_SOURCE

TRACE_ID_BYTES, SPAN_ID_BYTES = 16, 8
_DECIMAL_TRACE_ID = re.compile("[0-9]{33,39}")

Nanoseconds = Annotated[int, Meta(ge=0, le=2**63 - 1)]
MessageT = TypeVar("MessageT")
Object = dict[str, Any]
_SPAN_KINDS = ("", "internal", "server", "client", "producer", "consumer")
_STATUSES = ("unset", "ok", "error")
_KNOWS_IF_PARENT_IS_REMOTE, _PARENT_IS_REMOTE = 0x100, 0x200
_TOO_DEEP = "its attributes nest too deeply"
RECORDS = "resources, scopes, spans, events and links"
_RECORD_LISTS = {"resourceSpans", "batches", "scopeSpans", "instrumentationLibrarySpans"}
_RECORD_LISTS |= {"spans", "events", "links"}


class Message(msgspec.Struct, frozen=True, rename="camel"):
    pass


class Value(Message, frozen=True):
    string_value: str | None = None
    bool_value: bool | None = None
    int_value: int | None = None
    double_value: float | None = None
    bytes_value: bytes | None = None
    array_value: "Array | None" = None
    kvlist_value: "Pairs | None" = None

    def plain(self) -> object:
        if self.array_value is not None:
            return [item.plain() for item in self.array_value.values]
        if self.kvlist_value is not None:
            return {pair.key: pair.value.plain() for pair in self.kvlist_value.values}
        if self.bytes_value is not None:
            return {"base64": b64encode(self.bytes_value).decode()}
        for scalar in (self.string_value, self.bool_value, self.int_value):
            if scalar is not None:
                return scalar
        return self.double_value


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


class Scope(Attributed, frozen=True):
    name: str = ""
    version: str = ""


class SpanEvent(Attributed, frozen=True):
    name: str = ""
    time_unix_nano: Nanoseconds = 0


class Link(Attributed, frozen=True):
    trace_id: Any = ""
    span_id: Any = ""

    def ids(self) -> Object:
        trace_id = self.read_id("traceId", self.trace_id, TRACE_ID_BYTES)
        return _given(trace_id=trace_id, span_id=self.read_id("spanId", self.span_id, SPAN_ID_BYTES))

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
        return bytes.fromhex(digits) if len(digits) == 2 * size else b64decode(written, validate=True)


class Status(Message, frozen=True):
    code: int | str = 0
    message: str = ""


class Span(Link, frozen=True):
    parent_span_id: Any = ""
    trace_state: str = ""
    flags: int = 0
    name: str = ""
    kind: int | str = 0
    start_time_unix_nano: Nanoseconds = 0
    end_time_unix_nano: Nanoseconds = 0
    events: list[SpanEvent] = []
    links: list[Link] = []
    status: Status = Status()
    dropped_attributes_count: int = 0
    dropped_events_count: int = 0
    dropped_links_count: int = 0


class Batch(NamedTuple):
    """One resource's spans, by scope. None of it has been checked, so that a bad span costs only itself."""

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


class _Request(Message, frozen=True):
    resource_spans: list[_ResourceSpans] = []
    batches: list[_ResourceSpans] = []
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


def json_batches(body: bytes) -> Iterator[Batch]:
    """The spans of one request. The standard parser is used because it lets half a character through."""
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
    for resource in request.resource_spans + request.batches:
        scopes = resource.scope_spans + resource.instrumentation_library_spans
        yield Batch(
            resource.resource or {},
            [(each.scope or each.instrumentation_library or {}, each.spans) for each in scopes],
        )


def _camel_case(name: str) -> str:
    return re.sub("_([a-z])", lambda match: match[1].upper(), name)


def span_events(
    batches: Iterable[Batch], parse: Callable[[Any], object] = lambda span: span
) -> Iterator[Event | Refused]:
    """Each span's event, or why it has none. Raises `Refused` if the request itself cannot be read."""
    for number, (origin, given) in enumerate(_with_origins(batches), 1):
        name = ""
        try:
            if isinstance(origin, str):
                raise invalid(origin)
            span = convert(parse(given), Span)
            name = f" ({quoted(span.name)})"
            yield _event(span, origin)
        except Refused as refusal:
            yield invalid(f"span {number}{name}: {refusal}")
        except RecursionError:
            yield invalid(f"span {number}{name}: {_TOO_DEEP}")


def _with_origins(batches: Iterable[Batch]) -> Iterator[tuple[Object | str, Any]]:
    """Each span with its resource and scope, or with why they cannot be read. Each of those is read once."""
    repeated_bytes = 0
    for batch in batches:
        scopes = [(scope, spans) for scope, spans in batch.scopes if spans]
        resource = _origin(_resource, batch.resource, {}) if scopes else {}
        for scope, spans in scopes:
            origin = resource if isinstance(resource, str) else _origin(_scope, scope, resource)
            # Each event repeats its origin, so a small request can stand for very many bytes.
            if (repeated_bytes := repeated_bytes + len(encode(origin)) * len(spans)) > MAX_REQUEST_BYTES:
                raise too_many(MAX_REQUEST_BYTES // MIB, "MiB of events, as each repeats its resource")
            yield from ((origin, span) for span in spans)


def _origin(read: Callable[[object], Object], given: object, known: Object) -> Object | str:
    try:
        return known | _safe(read(given))
    except Refused as refusal:
        return text(refusal)
    except RecursionError:
        return _TOO_DEEP


def _resource(given: object) -> Object:
    return _given(resource=convert(given, Attributed).masked())


def _scope(given: object) -> Object:
    scope = convert(given, Scope)
    return _given(scope=_given(name=scope.name, version=scope.version, attributes=scope.masked()))


def _event(span: Span, origin: Object) -> Event:
    ids = span.ids()
    if len(ids) < 2:
        raise invalid("it lacks its traceId or its spanId")
    if not span.start_time_unix_nano or not span.end_time_unix_nano:
        raise invalid("it lacks its startTimeUnixNano or its endTimeUnixNano; send a span once it has ended")
    parent = span.read_id("parentSpanId", span.parent_span_id, SPAN_ID_BYTES)
    attributes, rest = _safe(span.masked()), _safe(_rest(span)) | origin
    name, events = rest.pop("name", "unnamed"), rest.pop("events", [])
    if (status := _enum(span.status.code, "status_code_", _STATUSES)) not in _STATUSES:
        written = quoted(str(span.status.code))
        raise invalid(f"its status code {written} is none of 0 (unset), 1 (ok) and 2 (error)")
    data = ids | _given(
        parent_span_id=parent,
        name=name[:MAX_FIELD_CHARS],
        start_time=_time(span.start_time_unix_nano),
        end_time=_time(span.end_time_unix_nano),
        status=status,
        remote_parent=parent and _has_remote_parent(span.flags, rest.get("kind")),
    )
    content = take_content(attributes, events)
    long_name = name if len(name) > MAX_FIELD_CHARS else None
    rest |= _given(events=events, name=long_name, attribute=attributes.pop("otel", None))
    data |= content | _given(attributes=attributes | _given(otel=rest))
    read_conventions(data)
    subject = f"otel/{ids['trace_id']}"
    return Event("otel.span", subject, raw(data), ids["span_id"], SPAN_SOURCE, raw(data["end_time"]))


def _has_remote_parent(flags: int, span_kind: object) -> bool:
    return (
        bool(flags & _PARENT_IS_REMOTE) if flags & _KNOWS_IF_PARENT_IS_REMOTE else is_entry_point(span_kind)
    )


def _given(**fields: object) -> Object:
    """An encoder may write a default or leave it out, so a default is never kept."""
    return {name: value for name, value in fields.items() if value}


def _safe(fields: Object) -> Object:
    """As the SDK would record it: valid JSON, with its secrets masked."""
    safe: Object = mask(capture(fields))
    return safe


def _rest(span: Span) -> Object:
    events = [
        _given(name=event.name, time=_time(event.time_unix_nano), attributes=event.masked())
        for event in span.events
    ]
    return _given(
        name=span.name,
        kind=_enum(span.kind, "span_kind_", _SPAN_KINDS),
        status_message=span.status.message,
        trace_state=span.trace_state,
        events=events,
        links=[link.ids() | _given(attributes=link.masked()) for link in span.links],
        dropped=_given(
            attributes=span.dropped_attributes_count,
            events=span.dropped_events_count,
            links=span.dropped_links_count,
        ),
    )


def _enum(written: int | str, prefix: str, names: tuple[str, ...]) -> str:
    word = str(written).lower().removeprefix(prefix).replace("unspecified", "0")
    return names[int(word)] if len(word) == 1 and "0" <= word < str(len(names)) else word


def _time(nanoseconds: int) -> str:
    seconds, fraction = divmod(nanoseconds, 10**9)
    return f"{_second(seconds)}.{fraction:09}Z"


@lru_cache(maxsize=256)
def _second(unix_seconds: int) -> str:
    return f"{datetime.fromtimestamp(unix_seconds, UTC):%Y-%m-%dT%H:%M:%S}"
