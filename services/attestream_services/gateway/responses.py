"""Answers as JSON, and refusals as HTTP statuses and RFC 9457 problem documents."""

import logging
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

import msgspec
from litestar import Request, Response
from litestar.exceptions import HTTPException, ValidationException

from attestream_contracts.api.wire import Rejection, Result
from attestream_contracts.errors import OUTAGES, Code, Error, Refused
from attestream_contracts.jsontext import encode
from attestream_contracts.text import shorten

log = logging.getLogger(__name__)

JSON, JSON_LINES, PROBLEM = "application/json", "application/jsonl", "application/problem+json"
TEXT, MARKDOWN, EVENT_STREAM = "text/plain", "text/markdown", "text/event-stream"
BYTES, PROTOBUF = "application/octet-stream", "application/x-protobuf"

_STATUSES: dict[str, int] = {
    **dict.fromkeys(OUTAGES, 503),
    **dict.fromkeys((Code.MALFORMED_JSON, Code.INVALID_REQUEST, Code.INVALID_NAMESPACE, Code.TOO_DEEP), 400),
    **dict.fromkeys((Code.RUN_NOT_STARTED, Code.RUN_ALREADY_STARTED, Code.RUN_ALREADY_STOPPED), 409),
    **dict.fromkeys((Code.PARENT_NOT_STOPPED, Code.PARENT_CYCLE, Code.RUN_NOT_LOST, Code.RUN_READ_ONLY), 409),
    **dict.fromkeys((Code.ID_CONFLICT, Code.CHAIN_DAMAGED, Code.LOG_DIVERGED, Code.NEWER_FORMAT), 409),
    **dict.fromkeys((Code.ITEM_EXISTS, Code.ITEM_ALREADY_RESOLVED, Code.ITEM_NOT_RESOLVED), 409),
    **dict.fromkeys((Code.OBSERVATION_EXISTS, Code.PROPOSAL_EXISTS, Code.PROPOSAL_ALREADY_DECIDED), 409),
    **dict.fromkeys((Code.TARGET_CHANGED, Code.WRITE_CONFLICT), 409),
    **dict.fromkeys((Code.APPROVAL_EXISTS, Code.APPROVAL_ALREADY_DECIDED, Code.NOT_APPROVED), 409),
    **dict.fromkeys((Code.HELD, Code.HOLD_EXISTS, Code.HOLD_NOT_ACTIVE), 409),
    Code.UNAUTHENTICATED: 401,
    Code.FORBIDDEN: 403,
    Code.NOT_FOUND: 404,
    Code.ERASED: 410,
    Code.TOO_LARGE: 413,
    **dict.fromkeys((Code.RATE_LIMITED, Code.TOO_MANY_STREAMS), 429),
}


class Problem(msgspec.Struct, frozen=True):
    """An RFC 9457 problem document."""

    type: str
    title: str
    status: int
    detail: str
    code: str
    retryable: bool


def status_of(error: Error) -> int:
    return _STATUSES.get(error.code, 422)


def status_of_results(results: Sequence[Result]) -> int:
    refused = [status_of(result.error) for result in results if isinstance(result, Rejection)]
    if len(refused) < len(results) or not results:
        return 207 if refused else 200
    return 503 if 503 in refused else refused[0]


def headers_of(status: int) -> dict[str, str] | None:
    if status == 401:
        return {"WWW-Authenticate": 'Bearer realm="attestream"'}
    return {"Retry-After": "1"} if status in (429, 503) else None


def json_response(value: object, status: int = 200, media_type: str = JSON) -> Response[bytes]:
    return Response(encode(value), status_code=status, headers=headers_of(status), media_type=media_type)


def problem_response(error: Error, status: int | None = None) -> Response[bytes]:
    status = status or status_of(error)
    title = HTTPStatus(status).phrase
    problem = Problem("about:blank", title, status, error.message, error.code, error.retryable)
    return json_response(problem, status, PROBLEM)


def error_response(request: Request[Any, Any, Any], error: Exception) -> Response[bytes]:
    """The application's exception handler."""
    match error:
        case Refused():
            return problem_response(error.error)
        case ValidationException(extra=[{"message": cause, "key": key}, *_]):
            cause = shorten(f"{cause} for parameter `{key.partition('.')[0].removesuffix('_')}`", 300)
            return problem_response(
                Error(Code.INVALID_REQUEST, f"{cause}; /openapi.json lists what it takes", False)
            )
        case HTTPException(status_code=404 | 405 as status):
            code = Code.NOT_FOUND if status == 404 else Code.INVALID_REQUEST
            message = f"no route takes {request.method} on this path; /openapi.json lists the routes"
            response = problem_response(Error(code, message, False), status)
            response.headers.update(error.headers or {})
            return response
        case HTTPException(status_code=400):
            return problem_response(Error(Code.INVALID_REQUEST, error.detail, False))
    log.error("a request to %s failed", request.scope.get("path_template"), exc_info=error)
    return problem_response(Error(Code.INTERNAL, "the gateway failed; its log says why", True), 500)
