"""Telling who sent a request."""

from nats.aio.msg import Msg

from attestream_contracts.access import ANONYMOUS, Caller, read_caller
from attestream_contracts.wire import CALLER_HEADER


def caller_of(request: Msg) -> Caller:
    named = (request.headers or {}).get(CALLER_HEADER)
    return read_caller(named) if named else ANONYMOUS
