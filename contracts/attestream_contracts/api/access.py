"""Who is calling, which events that caller may send, and the tokens that say so."""

import hmac
import re
from datetime import datetime
from functools import lru_cache
from hashlib import sha256
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

from attestream_contracts.chains.kinds import EXTENSION, event_type
from attestream_contracts.claims.events import CLAIMED
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.limits import MAX_TOKEN_REQUESTS_PER_S
from attestream_contracts.log.subjects import is_name
from attestream_contracts.runs.events import RunCancelRequested
from attestream_contracts.runs.fold import Run
from attestream_contracts.times import to_datetime

_RANKS = {"monitor": 0, "reader": 0, "producer": 1, "operator": 2, "admin": 3, "service": 4}
_CANCEL = "run.cancel_requested"

TokenRole = Literal["producer", "reader", "operator", "admin", "monitor"]
TokenState = Literal["active", "expired", "revoked"]

ALL_NAMESPACES = "*"
ID_BYTES, SECRET_BYTES = 8, 32
RECHECK_S = 1.0
"""A gateway trusts what it has read of a token for this long."""

_ID = f"[0-9a-f]{{{2 * ID_BYTES}}}"
_TEXT = re.compile(f"ats_({_ID})_[0-9a-f]{{{2 * SECRET_BYTES}}}")


class Caller(NamedTuple):
    role: str
    authid: str

    def __str__(self) -> str:
        return f"{self.role} {self.authid}"


ANONYMOUS = Caller("service", "anonymous")
"""Nobody was authenticated, because whoever reaches this broker's account may do anything."""

LOCAL_ACCOUNT = "ATTESTREAM_LOCAL"
"""On the broker of `up`, the NATS account of every client. They are no tenants, and may send any event."""

SUPERVISOR = Caller("service", "attestream-supervisor")
ATTACHMENTS = Caller("service", "attestream-attachments")
NOTARY = Caller("service", "attestream-notary")
_SERVICE_SOURCES = frozenset({SUPERVISOR.authid, ATTACHMENTS.authid, NOTARY.authid})


def read_caller(text: str) -> Caller:
    role, _, authid = text.partition(" ")
    if role not in _RANKS or not is_name(authid):
        raise Refused(Code.INVALID_REQUEST, f"{quoted(text)} names no caller; write a role and an id")
    return Caller(role, authid)


@lru_cache(maxsize=1024)
def check_may_send(caller: Caller, type_name: str, source: str) -> None:
    # A producer's cancel request passes, because `check_may_cancel` needs the run to judge it.
    if (caller.role, type_name) != ("producer", _CANCEL):
        _check_rank(caller, type_name)
    # One false claim stops every monitor, so not even a caller that may send all else may send it.
    if type_name == CLAIMED and caller != NOTARY:
        raise Refused(Code.FORBIDDEN, f"only the notary sends {CLAIMED}; ask it for evidence instead")
    # A service's ids can be foreseen. Whoever took one first would keep out a cancel, or an erasure.
    if source in _SERVICE_SOURCES and caller.role != "service":
        raise Refused(Code.FORBIDDEN, f"the source {quoted(source)} is the ledger's own; choose another")


def check_may_cancel(caller: Caller, request: RunCancelRequested, run: Run | None) -> None:
    """A producer may record a request in an import, or pass one down to a sub-run that it started."""
    if run is None:
        allowed = request.origin is not None  # it is told to try again after the start
    else:
        own_sub_run = run.spawned_by is not None and run.started_by == caller.authid
        allowed = run.imported or (own_sub_run and request.origin is not None)
    if not allowed:
        _check_rank(caller, _CANCEL)


def _check_rank(caller: Caller, type_name: str) -> None:
    needed = (event_type(type_name) or EXTENSION).role
    if _RANKS[caller.role] < _RANKS[needed]:
        raise Refused(
            Code.FORBIDDEN, f"{type_name} needs the role {needed}, and the caller's is {caller.role}"
        )


class NewToken(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a new token shall be. Without `days` it never expires."""

    role: TokenRole
    name: Annotated[str, Meta(max_length=100)] | None = None
    days: Annotated[float, Meta(gt=0, le=36500)] | None = None
    rate: Annotated[int, Meta(ge=1, le=MAX_TOKEN_REQUESTS_PER_S)] | None = None


class Token(msgspec.Struct, frozen=True, kw_only=True):
    """All of a token but its secret. Its `id` is the `authid` of the entries that it sends."""

    id: str
    namespace: str
    role: TokenRole
    name: str | None = None
    rate: int | None = None
    """Requests a second, where that is below the limit for every token."""
    created_at: str
    created_by: str | None = None
    """The id of the token that made it, if one did."""
    expires_at: str | None = None
    revoked_at: str | None = None

    @property
    def caller(self) -> Caller:
        return Caller(self.role, self.id)

    def reaches(self, namespace: str) -> bool:
        return self.namespace in (namespace, ALL_NAMESPACES)

    def state(self, now: datetime) -> TokenState:
        if self.revoked_at:
            return "revoked"
        return "expired" if self.expires_at and to_datetime(self.expires_at) <= now else "active"


class IssuedToken(Token, frozen=True, kw_only=True):
    """A new token. Nothing will show `token` again."""

    token: str

    def __repr__(self) -> str:
        return f"IssuedToken(id={self.id!r})"


class Tokens(msgspec.Struct, frozen=True):
    """Tokens, oldest first. Revoked ones stay, because entries name them."""

    tokens: list[Token]


class StoredToken(msgspec.Struct, frozen=True):
    token: Token
    sha256: str


class Identity(msgspec.Struct, frozen=True, omit_defaults=True):
    """Whether the gateway checks tokens, and if so whose this one is. The namespace `*` stands for all."""

    auth: bool
    id: str | None = None
    role: TokenRole | None = None
    namespace: str | None = None


def write_token(token_id: bytes, secret: bytes) -> str:
    return f"ats_{token_id.hex()}_{secret.hex()}"


def is_token_id(text: str) -> bool:
    return re.fullmatch(_ID, text) is not None


def id_in(text: str) -> str | None:
    found = _TEXT.fullmatch(text)
    return found[1] if found else None


def hash_token(text: str) -> str:
    # 256 random bits cannot be guessed, so neither a salt nor a slow hash would add anything.
    return sha256(text.encode()).hexdigest()


def authenticate(text: str, stored: StoredToken | None, now: datetime) -> Token:
    """An id is no secret, so only who has the whole token learns that it was revoked or has expired."""
    if stored is None or not hmac.compare_digest(hash_token(text), stored.sha256):
        raise Refused(Code.UNAUTHENTICATED, "this ledger does not know the token; ask an admin for one")
    token = stored.token
    if (state := token.state(now)) != "active":
        fate = "was revoked" if state == "revoked" else "has expired"
        raise Refused(Code.UNAUTHENTICATED, f"token {token.id} {fate}; ask an admin for a new one")
    return token
