"""The routes under `/api/v1`. A new query gets its route by one `view` in `ROUTES`."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from functools import reduce
from inspect import cleandoc
from operator import or_
from typing import Any

import msgspec
from litestar import Response, Router, delete, get, post
from litestar.background_tasks import BackgroundTask
from litestar.datastructures import CacheControlHeader
from litestar.di import NamedDependency
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath, SkipValidation
from litestar.response import Stream

from attestream.transport.reading import completed, read
from attestream_contracts.api import queries
from attestream_contracts.api.access import Identity, IssuedToken, NewToken, Token, Tokens
from attestream_contracts.api.monitor_reads import shown_lines
from attestream_contracts.api.producer_reads import as_asked_by
from attestream_contracts.api.queries import QUERIES, GetEvidence, Query, ReadAttachment, ReadLines
from attestream_contracts.api.wire import COMPLETE_HEADER, MORE_HEADER, NEXT_HEADER, QUERY_HEADER, Results
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.limits import MAX_MESSAGE_BYTES, MAX_PAGE_BYTES, MIB
from attestream_contracts.log.attachments import SALT_BYTES
from attestream_contracts.log.subjects import unescape
from attestream_contracts.text import shorten
from attestream_contracts.webhooks.hooks import IssuedWebhook, Webhook
from attestream_services.formats.diff import GetDiff, read_diff
from attestream_services.formats.evidence import EvidenceWriter
from attestream_services.formats.saved import as_request
from attestream_services.formats.vouching import PIECE_BYTES
from attestream_services.gateway import responses
from attestream_services.gateway.access import policy
from attestream_services.gateway.access.policy import allow
from attestream_services.gateway.cloudevents import from_binary_mode
from attestream_services.gateway.connection import break_off
from attestream_services.gateway.erasures import erase, preview_erasure
from attestream_services.gateway.openapi import gives
from attestream_services.gateway.request import (
    PARAMETERS,
    PREFIX,
    GatewayRequest,
    hold_answer,
    provide_query,
    read_body,
)
from attestream_services.gateway.responses import BYTES, EVENT_STREAM, JSON, JSON_LINES, MARKDOWN, TEXT
from attestream_services.runtime.jetstream.tokens import TokenBucket
from attestream_services.runtime.requests import read_query

SALT_HEADER = "Attestream-Salt"
SIGNING_HEADER = "Attestream-Signing"
MAX_FIRST_PAGES = 8
"""Read at once. A page's size is known only when it has come, so until then it cannot be counted."""
_UNBUFFERED = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}

_QUERIES: dict[str, type[Query[Any]]] = {query.name: query for query in QUERIES}
"""A name from a request is only ever looked up here. It is never part of a subject."""
_ANY_ANSWER = reduce(or_, (query.answer for query in QUERIES if query.answer is not bytes))

Asked = NamedDependency[SkipValidation[Any]]
"""The route's query, filled from the path and the query string."""


def reads(
    path: str, query: type[Query[Any]], media_type: str = JSON, about: str = "", withholds: str = ""
) -> Callable[[Any], HTTPRouteHandler]:
    """Like `get`, with the parameters and roles of `query`, less the one field that it `withholds`."""
    in_path, fields = re.findall(r"{(\w+):", path), msgspec.structs.fields(query)
    left_out = (*in_path, withholds, "producer")
    options = {field.name: field.default for field in fields if field.name not in left_out}
    answer = query.answer if media_type == JSON and query.answer is not bytes else Any
    return get(
        path,
        dependencies={"asked": provide_query(query, in_path, options)},
        media_type=media_type,
        summary=about or cleandoc(query.__doc__ or ""),
        responses={200: gives(answer, media_type=media_type)},
        **allow(policy.need_of_query(query.name), **{PARAMETERS: options}),
    )


def view(path: str, query: type[Query[Any]]) -> HTTPRouteHandler:
    """A route that gives the query's answer as JSON, with the content of its attachments."""

    async def answer(request: GatewayRequest, asked: Asked) -> Response[bytes]:
        asked = as_asked_by(request.caller, asked)
        return responses.json_response(await read(request.services, request.namespace, asked))

    answer.__name__ = query.name  # its operation's id in the OpenAPI document
    return reads(path, query)(answer)


@post(
    "/events",
    summary="Appends one event, an array of events, or JSON Lines.",
    status_code=200,
    responses={
        200: gives(Results, "Every event was accepted."),
        207: gives(Results, "Some events were accepted."),
        "default": gives(Results, "No event was accepted."),  # type: ignore[dict-item]
    },
    **allow(policy.WRITER),
)
async def append(request: GatewayRequest) -> Response[bytes]:
    body = as_request(from_binary_mode(request.headers, await read_body(request)))
    if not body.strip():
        raise Refused(Code.INVALID_REQUEST, "the request is empty; send an event, an array or JSON Lines")
    results = await request.services.append(request.namespace, body, request.caller)
    return responses.json_response(Results(results), responses.status_of_results(results))


@post(
    "/queries/{name:str}",
    summary="A query, as it is asked on NATS.",
    status_code=200,
    responses={200: gives(_ANY_ANSWER)},
    **allow(policy.AS_ITS_QUERY),
)
async def named_query(request: GatewayRequest, name: FromPath[str]) -> Response[bytes]:
    if name not in _QUERIES:
        raise Refused(Code.NOT_FOUND, f"there is no query {quoted(name)}; /openapi.json lists them")
    try:
        query = read_query(_QUERIES[name], await read_body(request, MAX_MESSAGE_BYTES))
        response = await _answer_as_on_nats(request, as_asked_by(request.caller, query))
    except Refused as refusal:
        response = responses.problem_response(refusal.error)
    response.set_header(QUERY_HEADER, name)
    return response


async def _answer_as_on_nats(request: GatewayRequest, query: Query[Any]) -> Response[bytes]:
    client, namespace = request.services, request.namespace
    if COMPLETE_HEADER in request.headers and query.answer is not bytes:
        return responses.json_response(await completed(client, namespace, await client.ask(namespace, query)))
    payload, headers = await client.query(namespace, query)
    paging = {name: headers[name] for name in (NEXT_HEADER, MORE_HEADER) if name in headers}
    payload = shown_lines(request.caller, payload) if isinstance(query, ReadLines) else payload
    return Response(payload, headers=paging, media_type=BYTES if query.answer is bytes else JSON)


@reads("/runs/{run:str}/trace", queries.GetTrace, MARKDOWN)
async def trace(request: GatewayRequest, asked: Asked) -> Response[str]:
    return Response((await request.services.ask(request.namespace, asked)).markdown)


@reads("/runs/{run:str}/evidence", GetEvidence)
async def evidence(request: GatewayRequest, asked: Asked) -> Stream:
    pieces = EvidenceWriter(request.services, request.namespace, asked).pieces()
    first = await anext(pieces)
    hold_answer(request, len(first) + (2 * MAX_PAGE_BYTES if len(first) >= PIECE_BYTES else 0))
    return _stream(request, first, pieces)


@reads("/runs/{run:str}/diff/{other:str}", GetDiff)
async def diff(request: GatewayRequest, asked: Asked) -> Response[bytes]:
    return responses.json_response(await read_diff(request.services, request.namespace, asked))


@reads("/checkpoint", queries.GetCheckpoint, TEXT)
async def checkpoint(request: GatewayRequest, asked: Asked) -> Response[str]:
    signed = await request.services.ask(request.namespace, asked)
    return Response(signed.checkpoint, headers={SIGNING_HEADER: "stopped"} if signed.problem else None)


@reads("/keys", queries.GetKeys, TEXT)
async def keys(request: GatewayRequest, asked: Asked) -> Response[str]:
    answer = await request.services.ask(request.namespace, asked)
    return Response("".join(f"{key}\n" for key in answer.keys))


@reads(
    "/attachments/{digest:str}",
    ReadAttachment,
    about=f"An attachment's JSON, with its salt in hex in the header {SALT_HEADER}.",
    withholds="cursor",
)
async def attachment(request: GatewayRequest, asked: Asked) -> Stream:
    pages = request.services.attachment_pages(request.namespace, asked.digest)
    first = await _first_page(request, pages)
    return _stream(request, first[SALT_BYTES:], pages, {SALT_HEADER: first[:SALT_BYTES].hex()})


@reads("/log", ReadLines, JSON_LINES, "The namespace's stored lines in stream order.", "subject")
async def log(request: GatewayRequest, asked: Asked) -> Stream:
    return await _stored_lines(request, asked)


@reads(
    "/chains/{kind:str}/{id:str}",
    ReadLines,
    JSON_LINES,
    "One chain's stored lines.",
    "subject",
)
async def chain(request: GatewayRequest, asked: Asked, kind: FromPath[str], id: FromPath[str]) -> Stream:
    subject = f"{unescape(kind)}/{unescape(id)}"
    return await _stored_lines(request, msgspec.structs.replace(asked, subject=subject))


async def _stored_lines(request: GatewayRequest, query: ReadLines) -> Stream:
    read = request.services.pages(request.namespace, as_asked_by(request.caller, query))
    pages = (shown_lines(request.caller, page) async for page, _ in read)
    first = await _first_page(request, pages)
    if not first and query.subject and not (query.cursor or query.until):
        raise Refused(Code.NOT_FOUND, f"namespace {request.namespace!r} has no chain {quoted(query.subject)}")
    return _stream(request, first, pages)


async def _first_page(request: GatewayRequest, pages: AsyncIterator[bytes]) -> bytes:
    async with request.app.state.first_pages:
        first = await anext(pages)
    hold_answer(request, 2 * len(first))  # this page, and one that follows it
    return first


@get(
    "/live", summary="Change notices as server-sent events.", media_type=EVENT_STREAM, **allow(policy.READER)
)
async def live(request: GatewayRequest) -> Stream:
    events = await request.app.state.live.stream(request.namespace, request.headers.get("last-event-id"))
    return _stream(request, await anext(events), events, _UNBUFFERED)


@get(
    "/notices",
    summary="Cancel requests and changes of settings, as they come.",
    media_type=EVENT_STREAM,
    **allow(policy.USER),
)
async def notices(request: GatewayRequest) -> Stream:
    events = request.app.state.notices.stream(request.namespace, request.caller)
    return _stream(request, await anext(events), events, _UNBUFFERED)


@post(
    "/webhooks",
    summary="Adds a webhook.",
    status_code=200,
    cache_control=CacheControlHeader(no_store=True),
    **allow(policy.ADMIN),
)
async def add_webhook(request: GatewayRequest) -> IssuedWebhook:
    wanted = read_query(queries.AddWebhook, await read_body(request, MAX_MESSAGE_BYTES))
    return await request.services.ask(request.namespace, wanted)


@delete("/webhooks/{webhook:str}", summary="Removes a webhook.", status_code=200, **allow(policy.ADMIN))
async def remove_webhook(request: GatewayRequest, webhook: FromPath[str]) -> Webhook:
    return await request.services.ask(request.namespace, queries.RemoveWebhook(webhook=webhook))


def _stream(
    request: GatewayRequest,
    first: bytes,
    rest: AsyncGenerator[bytes, None],
    headers: dict[str, str] | None = None,
) -> Stream:
    """`first` was read before the status is sent, so that an outage is a 503."""

    async def chunks(chunk: bytes) -> AsyncIterator[bytes]:
        yield chunk
        try:
            async for chunk in rest:
                yield chunk
        except Refused as refusal:
            break_off(request.scope, refusal.message)

    async def end() -> None:
        await rest.aclose()

    return Stream(chunks(first), headers=headers, background=BackgroundTask(end))


ROUTES = (
    *(append, named_query, trace, evidence, checkpoint, keys, attachment, log, chain, live, notices),
    view("/runs", queries.ListRuns),
    view("/runs/{run:str}", queries.GetRun),
    view("/runs/{run:str}/steps", queries.ListSteps),
    view("/runs/{run:str}/faults", queries.ListFaults),
    view("/runs/{run:str}/annotations", queries.ListAnnotations),
    view("/runs/{run:str}/messages", queries.ListMessages),
    view("/conversations/{conversation:str}", queries.GetConversation),
    view("/runs/{run:str}/lineage", queries.GetLineage),
    diff,
    view("/runs/{run:str}/cancellation", queries.GetCancellation),
    view("/stats", queries.GetStats),
    view("/profiles", queries.ListProfiles),
    view("/profiles/{profile:str}/axes", queries.ListAxes),
    view("/profiles/{profile:str}/axes/{axis:str}", queries.GetTrajectory),
    view("/digests", queries.ListRunDigests),
    view("/tracking", queries.ListTracking),
    view("/tracking/{tracking:str}", queries.GetTracking),
    view("/tracking/{tracking:str}/observations", queries.ListObservations),
    view("/tracking/{tracking:str}/digests", queries.ListTrackingDigests),
    view("/knowledge", queries.ListKnowledge),
    view("/knowledge/{knowledge:str}", queries.GetKnowledge),
    view("/knowledge/{knowledge:str}/proposals/{proposal:str}", queries.GetProposal),
    view("/profiles/{profile:str}/axes/{axis:str}/runs", queries.ListAxisRuns),
    view("/profiles/{profile:str}/policies", queries.ListPolicies),
    view("/profiles/{profile:str}/policies/{policy:str}", queries.GetPolicyHistory),
    view("/profiles/{profile:str}", queries.GetProfile),
    view("/approvals", queries.ListApprovals),
    *(view("/holds", queries.ListHolds), preview_erasure, erase),
    *(view("/webhooks", queries.ListWebhooks), add_webhook, remove_webhook),
    view("/settings", queries.GetSettings),
    view("/rates", queries.GetRates),
    view("/chains/{kind:str}/{id:str}/inclusion", queries.ListInclusions),
    view("/consistency/{old_size:str}", queries.GetConsistency),
    view("/cosigned", queries.GetCosigned),
    view("/witnesses", queries.GetWitnesses),
)


def _admin(request: GatewayRequest) -> Token:
    """A gateway that checks nobody must not deal out tokens that other gateways take."""
    if request.token:
        return request.token
    message = "this gateway runs without --auth; run `attestream token` where it can reach the broker"
    raise Refused(Code.FORBIDDEN, message)


@get("/api/v1/whoami", summary="Whose token this is.", **allow(policy.ANY_TOKEN))
async def whoami(request: GatewayRequest) -> Identity:
    token = request.token
    return Identity(True, token.id, token.role, token.namespace) if token else Identity(False)


@get(PREFIX + "/tokens", summary="The namespace's tokens, without their secrets.", **allow(policy.ADMIN))
async def list_tokens(request: GatewayRequest) -> Tokens:
    _admin(request)
    return Tokens(await TokenBucket(await request.services.link()).tokens(request.namespace))


@post(PREFIX + "/tokens", summary="Makes a token.", status_code=200, **allow(policy.ADMIN))
async def create_token(request: GatewayRequest) -> IssuedToken:
    admin = _admin(request)
    try:
        wanted = msgspec.json.decode(await read_body(request, MIB), type=NewToken)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        message = f'{shorten(str(error), 300)}; send an object such as {{"role": "reader"}}'
        raise Refused(Code.INVALID_REQUEST, message) from None
    return await TokenBucket(await request.services.link()).create(request.namespace, wanted, admin.id)


@delete(
    PREFIX + "/tokens/{token_id:str}",
    summary="Revokes a token.",
    status_code=200,
    **allow(policy.ADMIN),
)
async def revoke_token(request: GatewayRequest, token_id: FromPath[str]) -> Token:
    _admin(request)
    return await TokenBucket(await request.services.link()).revoke(request.namespace, token_id)


TOKEN_ROUTES = Router(
    "/",
    route_handlers=[whoami, list_tokens, create_token, revoke_token],
    cache_control=CacheControlHeader(no_store=True),
)
