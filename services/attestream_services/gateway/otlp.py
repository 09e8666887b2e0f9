"""OTLP over HTTP. Exporters try again after a 429 or a 503, and after no other error."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, NamedTuple

import msgspec
from litestar import Request, Response, post
from litestar.handlers import HTTPRouteHandler
from litestar.params import HeaderParameter

from attestream_contracts.api.access import ALL_NAMESPACES
from attestream_contracts.api.wire import Rejection
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import as_utf8, encode
from attestream_contracts.limits import MAX_OTLP_BYTES, MAX_REQUEST_BYTES, MAX_REQUEST_EVENTS, MIB
from attestream_contracts.log.kind import Event
from attestream_contracts.log.subjects import check_namespace
from attestream_services.formats.otlp.logs import OrdinaryLog, log_events, next_id
from attestream_services.formats.otlp.spans import span_events
from attestream_services.formats.otlp.wire import Signal, json_batches
from attestream_services.gateway.access.policy import LOGS_PATH, NAMESPACE_HEADER, TRACES_PATH, WRITER, allow
from attestream_services.gateway.openapi import gives
from attestream_services.gateway.request import ENCODINGS, GatewayRequest, encoding_of, read_body
from attestream_services.gateway.responses import JSON, PROTOBUF, headers_of, problem_response, status_of

log = logging.getLogger(__name__)

LARGE_REQUEST_BYTES = 2 * MIB
"""Reading takes many times a request's size in memory, so one larger and one smaller are read at a time."""
MAX_REQUESTS_OF_AN_INSTANT = 200
"""An exporter whose clock counts milliseconds may send the log records of one span and instant one by one."""


class _Kind(NamedTuple):
    signal: Signal
    items: str
    rejected: str
    events: Callable[..., Iterator[Event | Refused]]


_SPANS = _Kind("spans", "spans", "rejectedSpans", span_events)
_LOGS = _Kind("logs", "log records", "rejectedLogRecords", log_events)


def _turned_away(request: Request[Any, Any, Any], refusal: Refused) -> Response[bytes]:
    """For the gate's refusals. A sender of protobuf reads no JSON."""
    if _media_type_of(request) == PROTOBUF:
        return _failure(PROTOBUF, status_of(refusal.error), refusal.message)
    return problem_response(refusal.error)


def _route(path: str, kind: _Kind, summary: str) -> HTTPRouteHandler:
    async def export(
        request: GatewayRequest, named: Annotated[str, HeaderParameter(name=NAMESPACE_HEADER)] = "default"
    ) -> Response[bytes]:
        return await _export(kind, request, named)

    export.__name__ = f"export_{kind.signal}"  # its operation's id in the OpenAPI document
    stored = f"The {kind.items} are stored, but for those in `partialSuccess`. Protobuf gets protobuf."
    responses: Any = {
        200: gives(Any, stored),
        "default": gives(Any, "A `google.rpc.Status`. After a 503, send it again."),
    }
    handlers: Any = {Refused: _turned_away}
    return post(
        path,
        summary=summary,
        status_code=200,
        responses=responses,
        exception_handlers=handlers,
        **allow(WRITER),
    )(export)


ROUTES = (
    _route(TRACES_PATH, _SPANS, "Takes OpenTelemetry spans, as OTLP over HTTP."),
    _route(LOGS_PATH, _LOGS, "Takes the log records that hold spans' messages, as OTLP over HTTP."),
)


async def _export(kind: _Kind, request: GatewayRequest, named: str) -> Response[bytes]:
    media_type, encoding, token = _media_type_of(request), encoding_of(request), request.token
    if media_type not in (JSON, PROTOBUF):
        return _failure(JSON, 415, f"set Content-Type to {PROTOBUF} or {JSON}")
    if encoding not in ENCODINGS:
        return _failure(media_type, 415, f"cannot read {quoted(encoding)}; compress with gzip, or not at all")
    try:
        namespace = token.namespace if token and token.namespace != ALL_NAMESPACES else check_namespace(named)
        body = await read_body(request, MAX_OTLP_BYTES)
        async with request.app.state.otlp_readers[len(body) > LARGE_REQUEST_BYTES]:
            events, refusals = await asyncio.to_thread(_read, kind, media_type, body)
        sent = len(events) + len(refusals)
        refusals += await _store(request, namespace, events)
        return _answer(kind, media_type, namespace, sent, refusals)
    except Refused as refusal:
        status = 503 if refusal.retryable else 413 if refusal.code == Code.TOO_LARGE else 400
        return _failure(media_type, status, f"the request was not accepted: {refusal}")


def _media_type_of(request: Request[Any, Any, Any]) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def _store(
    request: GatewayRequest, namespace: str, events: list[bytes], attempt: int = 1
) -> list[Refused]:
    """Why the ledger refused those that it did. Raises `Refused` if a retry could store more."""
    refusals, again, sent = [], [], iter(events)
    async for result in request.services.append_events(namespace, events, request.caller):
        text = next(sent)
        if not isinstance(result, Rejection):
            continue
        if result.error.retryable:
            raise Refused(result.error.code, result.error.message, retryable=True)
        taken = result.error.code == Code.ID_CONFLICT and attempt < MAX_REQUESTS_OF_AN_INSTANT
        if taken and (event := msgspec.json.decode(text, type=Event)).type == "otel.log":
            again.append(encode(next_id(event)))
        else:
            refusals.append(Refused(result.error.code, result.error.message))
    return refusals + await _store(request, namespace, again, attempt + 1) if again else refusals


def _read(kind: _Kind, media_type: str, body: bytes) -> tuple[list[bytes], list[Refused]]:
    """The events, and why the rest gives none."""
    events, refusals, size = [], [], 0
    for number, item in enumerate(_converted(kind, media_type, body), 1):
        if isinstance(item, Refused):
            refusals.append(item)
        else:
            events.append(encode(item))
            size += len(events[-1]) + 2
        if number > MAX_REQUEST_EVENTS or size > MAX_REQUEST_BYTES:
            limits = f"{MAX_REQUEST_EVENTS:,} {kind.items}, or {MAX_REQUEST_BYTES // MIB} MiB of events"
            raise Refused(Code.TOO_LARGE, f"it holds over {limits}; export smaller batches")
    return events, refusals


def _converted(kind: _Kind, media_type: str, body: bytes) -> Iterable[Event | Refused]:
    if media_type == JSON:
        return kind.events(json_batches(as_utf8(body), kind.signal)) if body else ()
    from attestream_services.formats.otlp import protobuf

    parse = protobuf.parse_span if kind is _SPANS else protobuf.parse_log_record
    return kind.events(protobuf.protobuf_batches(body, kind.signal), parse)


def _answer(
    kind: _Kind, media_type: str, namespace: str, sent: int, refusals: list[Refused]
) -> Response[bytes]:
    if not refusals:
        return Response(b"{}" if media_type == JSON else b"", media_type=media_type)
    faults = [each for each in refusals if not isinstance(each, OrdinaryLog)]
    message = f"{len(refusals):,} of {sent:,} {kind.items} were refused. The first: {(faults or refusals)[0]}"
    if faults:
        log.warning("namespace %s: %s", namespace, message)  # many exporters never show a partial success
    if len(faults) == sent:
        return _failure(media_type, 400, message)
    if media_type == JSON:
        body = encode({"partialSuccess": {kind.rejected: str(len(refusals)), "errorMessage": message}})
    else:
        from attestream_services.formats.otlp import protobuf

        body = protobuf.partial_success(len(refusals), message)
    return Response(body, media_type=media_type)


def _failure(media_type: str, status: int, message: str) -> Response[bytes]:
    if media_type == JSON:
        body = encode({"message": message})
    else:
        from attestream_services.formats.otlp import protobuf

        body = protobuf.status(message)
    return Response(body, status_code=status, headers=headers_of(status), media_type=media_type)
