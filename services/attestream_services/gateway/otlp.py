"""`POST /v1/traces`: OTLP over HTTP. Exporters try again after a 429 or a 503, and after no other error."""

import asyncio
import logging
from collections.abc import Iterable
from typing import Annotated, Any

from litestar import Request, Response, post
from litestar.params import HeaderParameter

from attestream_contracts.api.access import ALL_NAMESPACES
from attestream_contracts.api.wire import Rejection
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import as_utf8, encode
from attestream_contracts.limits import MAX_OTLP_BYTES, MAX_REQUEST_BYTES, MAX_REQUEST_EVENTS, MIB
from attestream_contracts.log.kind import Event
from attestream_contracts.log.subjects import check_namespace
from attestream_services.formats.otlp.spans import json_batches, span_events
from attestream_services.gateway.access.policy import NAMESPACE_HEADER, TRACES_PATH, WRITER, allow
from attestream_services.gateway.openapi import gives
from attestream_services.gateway.request import ENCODINGS, GatewayRequest, encoding_of, read_body
from attestream_services.gateway.responses import JSON, PROTOBUF, headers_of, problem_response, status_of

log = logging.getLogger(__name__)

LARGE_REQUEST_BYTES = 2 * MIB
"""Reading takes many times a request's size in memory, so one larger and one smaller are read at a time."""


def _turned_away(request: Request[Any, Any, Any], refusal: Refused) -> Response[bytes]:
    """For the gate's refusals. A sender of protobuf reads no JSON."""
    if _media_type_of(request) == PROTOBUF:
        return _failure(PROTOBUF, status_of(refusal.error), refusal.message)
    return problem_response(refusal.error)


@post(
    TRACES_PATH,
    summary="Takes OpenTelemetry spans, as OTLP over HTTP.",
    status_code=200,
    responses={
        200: gives(Any, "The spans are stored, but for those in `partialSuccess`. Protobuf gets protobuf."),
        "default": gives(Any, "A `google.rpc.Status`. After a 503, send it again."),  # type: ignore[dict-item]
    },
    exception_handlers={Refused: _turned_away},
    **allow(WRITER),
)
async def export_spans(
    request: GatewayRequest, named: Annotated[str, HeaderParameter(name=NAMESPACE_HEADER)] = "default"
) -> Response[bytes]:
    media_type, encoding, token = _media_type_of(request), encoding_of(request), request.token
    if media_type not in (JSON, PROTOBUF):
        return _failure(JSON, 415, f"set Content-Type to {PROTOBUF} or {JSON}")
    if encoding not in ENCODINGS:
        return _failure(media_type, 415, f"cannot read {quoted(encoding)}; compress with gzip, or not at all")
    try:
        namespace = token.namespace if token and token.namespace != ALL_NAMESPACES else check_namespace(named)
        body = await read_body(request, MAX_OTLP_BYTES)
        async with request.app.state.otlp_readers[len(body) > LARGE_REQUEST_BYTES]:
            events, causes = await asyncio.to_thread(_read, media_type, body)
        sent = len(events) + len(causes)
        causes += await _store(request, namespace, events)
        return _answer(media_type, namespace, sent, causes)
    except Refused as refusal:
        status = 503 if refusal.retryable else 413 if refusal.code == Code.TOO_LARGE else 400
        return _failure(media_type, status, f"the request was not accepted: {refusal}")


def _media_type_of(request: Request[Any, Any, Any]) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def _store(request: GatewayRequest, namespace: str, events: list[bytes]) -> list[str]:
    """Why the ledger refused those that it did. Raises `Refused` if a retry could store more."""
    causes = []
    async for result in request.services.append_events(namespace, events, request.caller):
        if isinstance(result, Rejection):
            if result.error.retryable:
                raise Refused(result.error.code, result.error.message, retryable=True)
            causes.append(result.error.message)
    return causes


def _read(media_type: str, body: bytes) -> tuple[list[bytes], list[str]]:
    """The events, and for each span that gives none the cause."""
    events, causes, size = [], [], 0
    for number, span in enumerate(_spans(media_type, body), 1):
        if isinstance(span, Refused):
            causes.append(span.message)
        else:
            events.append(encode(span))
            size += len(events[-1]) + 2
        if number > MAX_REQUEST_EVENTS or size > MAX_REQUEST_BYTES:
            limits = f"{MAX_REQUEST_EVENTS:,} spans, or {MAX_REQUEST_BYTES // MIB} MiB of events"
            raise Refused(Code.TOO_LARGE, f"it holds over {limits}; export smaller batches")
    return events, causes


def _spans(media_type: str, body: bytes) -> Iterable[Event | Refused]:
    if media_type == JSON:
        return span_events(json_batches(as_utf8(body))) if body else ()
    from attestream_services.formats.otlp import protobuf

    return span_events(protobuf.protobuf_batches(body), protobuf.parse_span)


def _answer(media_type: str, namespace: str, sent: int, causes: list[str]) -> Response[bytes]:
    if not causes:
        return Response(b"{}" if media_type == JSON else b"", media_type=media_type)
    message = f"{len(causes):,} of {sent:,} spans were refused. The first: {causes[0]}"
    log.warning("namespace %s: %s", namespace, message)  # many exporters never show a partial success
    if len(causes) == sent:
        return _failure(media_type, 400, message)
    if media_type == JSON:
        body = encode({"partialSuccess": {"rejectedSpans": str(len(causes)), "errorMessage": message}})
    else:
        from attestream_services.formats.otlp import protobuf

        body = protobuf.partial_success(len(causes), message)
    return Response(body, media_type=media_type)


def _failure(media_type: str, status: int, message: str) -> Response[bytes]:
    if media_type == JSON:
        body = encode({"message": message})
    else:
        from attestream_services.formats.otlp import protobuf

        body = protobuf.status(message)
    return Response(body, status_code=status, headers=headers_of(status), media_type=media_type)
