"""Answers, notices and headers on NATS. The gateway passes the same bodies over HTTP."""

import re
from typing import Literal

import msgspec

from attestream_contracts.errors import Code, Error, Refused, quoted
from attestream_contracts.runs.events import CancelRequest

ERROR_HEADER = "Attestream-Error"
"""On an answer that refuses a whole request: the code. The body is a `Rejection`."""
PART_HEADER = "Attestream-Part"
"""`3/7`: the third of seven parts of an answer or an upload."""
UPLOAD_HEADER = "Attestream-Upload"
"""Names an upload. On an append, it says that the upload is the request's body."""
PULSE_HEADER = "Attestream-Pulse"
"""On a request: send an empty message with this header every second until the answer is ready."""
CALLER_HEADER = "Attestream-Caller"
"""On an append from a service: the role and the id of whoever it has authenticated, or its own."""
NEXT_HEADER = "Attestream-Next"
"""On an answer of raw bytes: the cursor that follows it."""
MORE_HEADER = "Attestream-More"
"""On an answer of raw bytes that is not the last: the position at which the whole ends."""
QUERY_HEADER = "Attestream-Query"
"""On the gateway's answer to a typed query: its name. Without it, a 404 is about the route, not the query."""
COMPLETE_HEADER = "Attestream-Complete"
"""On a typed query to the gateway: put attachments into the answer, as the other routes do."""

NOTICE_PING_S = 5.0
"""The longest silence on a stream of `GET /notices`."""

Period = Literal["day", "week"]


class Receipt(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The broker has stored the event."""

    subject: str
    seq: int
    hash: str
    position: str
    duplicate: bool
    cancel_requested: bool | None = None
    flags: tuple[str, ...] = ()


class Rejection(msgspec.Struct, frozen=True, gc=False):
    error: Error


Result = Receipt | Rejection


class Results(msgspec.Struct, frozen=True):
    """One answer for each event of the request, in order."""

    results: list[Result]


class _EitherResult(msgspec.Struct, gc=False):
    error: Error | None = None
    subject: str = ""
    seq: int = 0
    hash: str = ""
    position: str = ""
    duplicate: bool = False
    cancel_requested: bool | None = None
    flags: tuple[str, ...] = ()


_RESULTS = msgspec.json.Decoder(dict[str, list[_EitherResult]])


def decode_results(body: bytes) -> list[Result]:
    return [
        Rejection(item.error) if item.error else Receipt(*msgspec.structs.astuple(item)[1:])
        for item in _RESULTS.decode(body)["results"]
    ]


class Notice(msgspec.Struct, frozen=True):
    """A projection changed. If `previous` is beyond every position that you saw, you missed a notice."""

    subjects: list[str]
    position: str
    previous: str | None


class CancelNotice(msgspec.Struct, frozen=True):
    """A run was asked to stop."""

    run: str
    cancel: CancelRequest


class Status(msgspec.Struct, frozen=True, omit_defaults=True):
    """A service's answer to `attest.admin.<service>.status`."""

    ready: bool
    problem: str | None = None
    reached: int | None = None
    """Projectors: the last commit folded in, of `target` in the stream."""
    target: int | None = None
    left_out: int | None = None
    """Projectors: stored lines that did not parse or extend their chain, and commits that are gone."""
    home: str | None = None
    """The folder under which it writes, on `machine`."""
    machine: str | None = None
    needs_operator: bool = False
    """Waiting will not make it ready: `problem` names the command that will."""
    held: list[str] = []
    """The ledger: namespaces that take no events, since their log may lack what was signed."""
    purged: int | None = None
    """Projectors: their files hold nothing of what was erased up to this position."""


class LedgerId(msgspec.Struct, frozen=True):
    """`id` is the one in the notary's key names. It is null until a notary has served the ledger."""

    id: str | None
    earlier: tuple[str, ...] = ()
    """The ids that it had under notaries that were lost."""


class Namespaces(msgspec.Struct, frozen=True):
    namespaces: list[str]


class Unproven(Namespaces, frozen=True):
    stopped: list[str]
    """Those that the notary has stopped signing. It is still reading the others."""


class Digest(msgspec.Struct, frozen=True):
    """`start` is the day in UTC, or the week's Monday. `counts` covers all of it, however `text` was cut."""

    start: str
    text: str
    counts: dict[str, int]


class Digests(msgspec.Struct, frozen=True):
    """Newest first. A day or a week in which nothing happened has none."""

    digests: list[Digest]
    total: int
    next: str | None


def read_position(position: str) -> int:
    """Positions are opaque to users. Inside the services they are stream sequences."""
    if not re.fullmatch(r"[0-9]{1,18}", position):
        raise Refused(
            Code.INVALID_REQUEST, f"{quoted(position)} is not a position; pass one from a receipt or a notice"
        )
    return int(position)
