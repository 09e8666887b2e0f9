"""A request as the handlers see it: its parameters, and its body, which is held within limits."""

import asyncio
import gzip
import inspect
import io
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Annotated, Any, Union, cast, get_args, get_origin
from urllib.parse import parse_qsl, urlencode

import msgspec
from litestar import Request
from litestar.connection import ASGIConnection
from litestar.datastructures import State
from litestar.di import Provide
from litestar.exceptions import InternalServerException, NotFoundException
from litestar.handlers import BaseRouteHandler
from litestar.params import PathParameter, QueryParameter
from litestar.types import ASGIApp, HTTPResponseBodyEvent, Message, Receive, Scope, Send
from msgspec.structs import FieldInfo

from attestream.transport.client import Client
from attestream_contracts.api.access import Caller, Token
from attestream_contracts.api.queries import TIMES, Query
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.limits import KIB, MAX_BODY_SILENCE_S, MAX_HELD_BYTES, MAX_REQUEST_BYTES, MIB
from attestream_contracts.log.subjects import check_namespace, unescape
from attestream_services.gateway.responses import problem_response

PREFIX = "/api/v1/{namespace:str}"
PARAMETERS = "parameters"
"""The key, in a handler's `opt`, of the parameters that its query string may hold, with their defaults."""

ENCODINGS = ("identity", "gzip", "deflate")
ENCODING_UNSTATED = "attestream.encoding_unstated"
"""The key, in a request's state, that says that its body is protobuf which may be compressed."""
_BY_FIRST_BYTE = {b"\x1f": "gzip", b"\x78": "deflate"}
"""No OTLP request begins with either."""
_UNCOUNTED_BYTES = 64 * KIB
"""Any connection's buffers hold as much, so small requests get through however busy the gateway is."""
_PIECE_BYTES = 256 * KIB
_SHARE = "attestream.share"
_BOUNDS = ("gt", "ge", "lt", "le", "pattern", "min_length", "max_length")
_OF_WORDS = ("state", "stop_reason", "claim", "trace_status", "flag")
"""No value of these filters has a comma, so one can part several."""
# In a query string a plus stands for a space, so `10:00+02:00` as people type it arrives without its sign.
_UNSIGNED_OFFSET = re.compile(r"(:\d\d(?:[.,]\d+)?) (\d\d(?::?\d\d)?)$")


class GatewayRequest(Request[None, Token | None, State]):
    @property
    def services(self) -> Client:
        return cast(Client, self.app.state.client)

    @property
    def namespace(self) -> str:
        return check_namespace(self.path_params["namespace"])

    @property
    def token(self) -> Token | None:
        """None without `--auth`, and on an open route that was asked with no valid token."""
        return cast(Token | None, self.scope.get("auth"))

    @property
    def caller(self) -> Caller | None:
        return self.token.caller if self.token else None


def provide_query(query: type[Query[Any]], in_path: Collection[str], options: Collection[str]) -> Provide:
    """A dependency whose parameters are fields of `query`, so that Litestar parses and documents them."""

    async def provide(**given: Any) -> Query[Any]:
        values = {name.removesuffix("_"): value for name, value in given.items()}
        ids = {name: unescape(values[name]) for name in in_path if isinstance(values.get(name), str)}
        return query(**values | ids)

    fields = [each for each in msgspec.structs.fields(query) if each.name in (*in_path, *options)]
    parameters = [_parameter(each, each.name in in_path) for each in fields]
    provide.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    provide.__annotations__ = {each.name: each.annotation for each in parameters}
    return Provide(provide)


def _parameter(field: FieldInfo, in_path: bool) -> inspect.Parameter:
    # Of a filter that takes one value or several, the several.
    hint = get_args(field.type)[0] if field.default == () and get_origin(field.type) is Union else field.type
    shape = msgspec.inspect.type_info(hint)
    shape = shape.types[0] if isinstance(shape, msgspec.inspect.UnionType) else shape
    bounds: dict[str, Any] = {name: getattr(shape, name, None) for name in _BOUNDS}
    if in_path:
        name, source = field.name, PathParameter(**bounds)
    else:  # the underscore keeps a field such as `state` apart from the arguments that Litestar reserves
        name, source = f"{field.name}_", QueryParameter(name=field.name, **bounds)  # type: ignore[assignment]
    default = inspect.Parameter.empty if in_path or field.required else field.default
    annotation = Annotated[hint, source]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


async def check_parameters(connection: ASGIConnection[Any, Any, Any, Any], handler: BaseRouteHandler) -> None:
    """A guard. Litestar ignores a misspelt or repeated filter, and so would answer another question."""
    if b"//" in connection.scope["raw_path"]:  # it skips an empty id too: `/profiles//axes` is no profile
        raise NotFoundException
    check_namespace(connection.path_params["namespace"])
    takes: dict[str, object] = handler.opt.get(PARAMETERS, {})
    given: dict[str, list[str]] = {}
    for name, value in parse_qsl(connection.scope["query_string"].decode("latin-1"), keep_blank_values=True):
        if name not in takes:
            message = f"unknown parameter {quoted(name)}; this route takes {', '.join(takes) or 'none'}"
            raise Refused(Code.INVALID_REQUEST, message)
        if not value:  # a form sends its empty fields too
            continue
        if name in given and takes[name] != ():
            raise Refused(Code.INVALID_REQUEST, f"parameter {name} is given twice; give it once")
        value = _UNSIGNED_OFFSET.sub(r"\1+\2", value) if name in TIMES else value
        given.setdefault(name, []).extend(
            value.split(",") if name in _OF_WORDS and takes[name] == () else [value]
        )
    connection.scope["query_string"] = urlencode(given, doseq=True).encode()


class _Share:
    """What one request holds until its answer has been sent, of "requests" and of "answers".

    They are counted apart, so that slow readers cannot keep producers out.
    """

    def __init__(self, pool: Counter[str]) -> None:
        self._pool, self._size, self.counted = pool, Counter[str](), Counter[str]()

    def grow(self, of: str, size: int) -> None:
        self._size[of] += size
        more = max(0, self._size[of] - _UNCOUNTED_BYTES) - self.counted[of]
        if self._pool[of] + more > MAX_HELD_BYTES:
            limit = f"its limit of {MAX_HELD_BYTES // MIB} MiB of {of}"
            raise Refused(Code.OVERLOADED, f"the gateway holds {limit}; wait a moment and try again")
        self._pool[of] += more
        self.counted[of] += more


def bound_held_bodies(app: ASGIApp) -> ASGIApp:
    pool: Counter[str] = Counter()

    async def bounded(scope: Scope, receive: Receive, send: Send) -> None:
        share = scope["state"][_SHARE] = _Share(pool)
        try:
            await app(scope, receive, _counting(share, scope, receive, send))
        finally:
            pool.subtract(share.counted)

    return bounded


def _counting(share: _Share, scope: Scope, receive: Receive, send: Send) -> Send:
    """Counts an answer that states its length, and sends a refusal in its place if there is no room."""
    refused = False

    async def counting(message: Message) -> None:
        nonlocal refused
        if message["type"] == "http.response.body":
            return None if refused else await _send_in_pieces(message, send)
        if message["type"] == "http.response.start":
            size = int(dict(message["headers"]).get(b"content-length", 0))
            try:
                if size > _UNCOUNTED_BYTES:
                    share.grow("requests" if scope["path"].endswith("/events") else "answers", size)
            except Refused as refusal:
                refused, answer = True, problem_response(refusal.error)
                return await answer.to_asgi_response(None, Request(scope))(scope, receive, send)
        return await send(message)

    return counting


async def _send_in_pieces(message: HTTPResponseBodyEvent, send: Send) -> None:
    """The server would take it whole, and hold it uncounted. This way it waits for the reader."""
    body = message["body"]
    if len(body) <= _PIECE_BYTES:
        return await send(message)
    for start in range(0, len(body), _PIECE_BYTES):
        more = start + _PIECE_BYTES < len(body) or message.get("more_body", False)
        await send({"type": message["type"], "body": body[start : start + _PIECE_BYTES], "more_body": more})
    return None


def hold_answer(request: GatewayRequest, size: int) -> None:
    """What a streamed answer holds at a time. Its reader may take long over it. Raises `Refused`."""
    request.scope["state"][_SHARE].grow("answers", size)


def encoding_of(request: GatewayRequest) -> str:
    return request.headers.get("content-encoding", "identity").lower()


async def read_body(request: GatewayRequest, limit: int = MAX_REQUEST_BYTES) -> bytes:
    """The body, inflated. Never holds more than a chunk past the limit. Raises `Refused`."""
    if (encoding := encoding_of(request)) not in ENCODINGS:
        raise Refused(
            Code.INVALID_REQUEST, f"cannot read {quoted(encoding)}; compress with gzip, or not at all"
        )
    _check_size(int(request.headers.get("content-length", 0)), limit)
    body, share, chunks = io.BytesIO(), request.scope["state"][_SHARE], request.stream()
    try:
        async with asyncio.timeout(MAX_BODY_SILENCE_S) as silence:
            async for chunk in chunks:
                _keep(chunk, body, share, limit)
                silence.reschedule(asyncio.get_running_loop().time() + MAX_BODY_SILENCE_S)
    except TimeoutError:
        message = f"the request's body stalled for {MAX_BODY_SILENCE_S:g} s; send it again"
        raise Refused(Code.UNAVAILABLE, message) from None  # after a 400, senders would drop the events
    except InternalServerException:  # Litestar's word for a client that has hung up
        raise Refused(Code.INVALID_REQUEST, "the request's body ends early; send it again") from None
    if ENCODING_UNSTATED in request.scope["state"]:
        encoding = _BY_FIRST_BYTE.get(body.getvalue()[:1], "identity")
    if encoding != "identity":
        packed, body = body.getvalue(), io.BytesIO()
        for chunk in _inflated(encoding, packed):
            _keep(chunk, body, share, limit)
            await asyncio.sleep(0)
    return body.getvalue()


def _keep(chunk: bytes, body: io.BytesIO, share: _Share, limit: int) -> None:
    _check_size(body.tell() + len(chunk), limit)
    share.grow("requests", len(chunk))
    body.write(chunk)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        most = f"{limit // MIB} MiB" if limit >= MIB else f"{limit // KIB} KiB"
        raise Refused(Code.TOO_LARGE, f"a request is limited to {most} uncompressed; split it")


def _inflated(encoding: str, packed: bytes) -> Iterator[bytes]:
    source = io.BytesIO(packed)
    try:
        if encoding == "gzip":
            with gzip.GzipFile(fileobj=source) as file:
                yield from iter(lambda: file.read(MIB), b"")
            return
        inflater = zlib.decompressobj()
        while not inflater.eof:
            given = inflater.unconsumed_tail or source.read(MIB)
            chunk = inflater.decompress(given, MIB)
            if not (given or chunk or inflater.eof):
                raise EOFError("it ends early")
            yield chunk
    except (OSError, EOFError, zlib.error) as error:
        message = f"it is not {encoding} ({error}); check Content-Encoding"
        raise Refused(Code.INVALID_REQUEST, message) from None
