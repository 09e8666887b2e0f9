"""OTLP's spans as events. Every encoding of one span gives the same event, so the second is a duplicate."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from attestream_contracts.capture import text
from attestream_contracts.errors import Refused, quoted
from attestream_contracts.jsontext import encode, raw
from attestream_contracts.limits import MAX_REQUEST_BYTES, MIB
from attestream_contracts.log.kind import Event
from attestream_contracts.spans.conventions.content import take_content
from attestream_contracts.spans.conventions.reading import is_entry_point, read_conventions
from attestream_contracts.spans.conventions.seen import MAX_FIELD_CHARS
from attestream_contracts.spans.decide import SPAN_SOURCE
from attestream_services.formats.otlp.wire import (
    SPAN_ID_BYTES,
    TOO_DEEP,
    Attributed,
    Batch,
    Link,
    Message,
    Nanoseconds,
    Object,
    convert,
    invalid,
    present,
    safe,
    time_of,
    too_many,
)

_SPAN_KINDS = ("", "internal", "server", "client", "producer", "consumer")
_STATUSES = ("unset", "ok", "error")
_KNOWS_IF_PARENT_IS_REMOTE, _PARENT_IS_REMOTE = 0x100, 0x200


class Scope(Attributed, frozen=True):
    name: str = ""
    version: str = ""


class SpanEvent(Attributed, frozen=True):
    name: str = ""
    time_unix_nano: Nanoseconds = 0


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
            yield invalid(f"span {number}{name}: {TOO_DEEP}")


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
        return known | safe(read(given))
    except Refused as refusal:
        return text(refusal)
    except RecursionError:
        return TOO_DEEP


def _resource(given: object) -> Object:
    return present(resource=convert(given, Attributed).masked())


def _scope(given: object) -> Object:
    scope = convert(given, Scope)
    return present(scope=present(name=scope.name, version=scope.version, attributes=scope.masked()))


def _event(span: Span, origin: Object) -> Event:
    ids = span.ids()
    if len(ids) < 2:
        raise invalid("it lacks its traceId or its spanId")
    if not span.start_time_unix_nano or not span.end_time_unix_nano:
        raise invalid("it lacks its startTimeUnixNano or its endTimeUnixNano; send a span once it has ended")
    parent = span.read_id("parentSpanId", span.parent_span_id, SPAN_ID_BYTES)
    attributes, rest = safe(span.masked()), safe(_rest(span)) | origin
    name, events = rest.pop("name", "unnamed"), rest.pop("events", [])
    if (status := _enum(span.status.code, "status_code_", _STATUSES)) not in _STATUSES:
        written = quoted(str(span.status.code))
        raise invalid(f"its status code {written} is none of 0 (unset), 1 (ok) and 2 (error)")
    data = ids | present(
        parent_span_id=parent,
        name=name[:MAX_FIELD_CHARS],
        start_time=time_of(span.start_time_unix_nano),
        end_time=time_of(span.end_time_unix_nano),
        status=status,
        remote_parent=parent and _has_remote_parent(span.flags, rest.get("kind")),
    )
    content = take_content(attributes, events)
    long_name = name if len(name) > MAX_FIELD_CHARS else None
    rest |= present(events=events, name=long_name, attribute=attributes.pop("otel", None))
    data |= content | present(attributes=attributes | present(otel=rest))
    read_conventions(data)
    subject = f"otel/{ids['trace_id']}"
    return Event("otel.span", subject, raw(data), ids["span_id"], SPAN_SOURCE, raw(data["end_time"]))


def _has_remote_parent(flags: int, span_kind: object) -> bool:
    return (
        bool(flags & _PARENT_IS_REMOTE) if flags & _KNOWS_IF_PARENT_IS_REMOTE else is_entry_point(span_kind)
    )


def _rest(span: Span) -> Object:
    events = [
        present(name=event.name, time=time_of(event.time_unix_nano), attributes=event.masked())
        for event in span.events
    ]
    return present(
        name=span.name,
        kind=_enum(span.kind, "span_kind_", _SPAN_KINDS),
        status_message=span.status.message,
        trace_state=span.trace_state,
        events=events,
        links=[link.ids() | present(attributes=link.masked()) for link in span.links],
        dropped=present(
            attributes=span.dropped_attributes_count,
            events=span.dropped_events_count,
            links=span.dropped_links_count,
        ),
    )


def _enum(written: int | str, prefix: str, names: tuple[str, ...]) -> str:
    word = str(written).lower().removeprefix(prefix).replace("unspecified", "0")
    return names[int(word)] if len(word) == 1 and "0" <= word < str(len(names)) else word
