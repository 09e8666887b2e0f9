"""Refusals: a code for programs, and a message that tells a person what to do."""

from enum import StrEnum

import msgspec

from attestream_contracts.text import shorten, smart_truncate


class Code(StrEnum):
    MALFORMED_JSON = "malformed_json"
    INVALID_EVENT = "invalid_event"
    INVALID_NAMESPACE = "invalid_namespace"
    INVALID_SUBJECT = "invalid_subject"
    INVALID_TIME = "invalid_time"
    INVALID_DATA = "invalid_data"
    INVALID_REQUEST = "invalid_request"
    UNKNOWN_TYPE = "unknown_type"
    WRONG_CHAIN = "wrong_chain"
    RESERVED_FIELD = "reserved_field"
    NOT_ATTACHABLE = "not_attachable"
    TOO_LARGE = "too_large"
    TOO_DEEP = "too_deep"
    ID_CONFLICT = "id_conflict"

    RUN_NOT_STARTED = "run_not_started"
    RUN_ALREADY_STARTED = "run_already_started"
    RUN_ALREADY_STOPPED = "run_already_stopped"
    RUN_NOT_LOST = "run_not_lost"
    RUN_READ_ONLY = "run_read_only"
    PARENT_NOT_STOPPED = "parent_not_stopped"
    PARENT_CYCLE = "parent_cycle"

    UNKNOWN_AXIS = "unknown_axis"
    UNKNOWN_POLICY = "unknown_policy"
    BLANK_VALUE = "blank_value"
    LAZY_REASON = "lazy_reason"
    REASON_TOO_SHORT = "reason_too_short"

    ITEM_EXISTS = "item_exists"
    UNKNOWN_ITEM = "unknown_item"
    ITEM_ALREADY_RESOLVED = "item_already_resolved"
    ITEM_NOT_RESOLVED = "item_not_resolved"
    OBSERVATION_EXISTS = "observation_exists"
    UNKNOWN_OBSERVATION = "unknown_observation"
    EVIDENCE_TOO_EARLY = "evidence_too_early"
    EVIDENCE_UNLINKED = "evidence_unlinked"

    WRONG_NAMESPACE = "wrong_namespace"
    PROPOSAL_EXISTS = "proposal_exists"
    UNKNOWN_PROPOSAL = "unknown_proposal"
    PROPOSAL_INVALID = "proposal_invalid"
    PROPOSAL_ALREADY_DECIDED = "proposal_already_decided"
    TARGET_CHANGED = "target_changed"
    WRITE_CONFLICT = "write_conflict"

    APPROVAL_EXISTS = "approval_exists"
    APPROVAL_ALREADY_DECIDED = "approval_already_decided"
    NOT_APPROVED = "not_approved"

    HELD = "held"
    HOLD_EXISTS = "hold_exists"
    HOLD_NOT_ACTIVE = "hold_not_active"

    UNAUTHENTICATED = "unauthenticated"
    FORBIDDEN = "forbidden"
    RATE_LIMITED = "rate_limited"
    NOT_FOUND = "not_found"
    ERASED = "erased"
    EARLIER_EVENT_FAILED = "earlier_event_failed"
    CHAIN_DAMAGED = "chain_damaged"
    NEWER_FORMAT = "newer_format"
    LOG_DIVERGED = "log_diverged"
    UNAVAILABLE = "unavailable"
    OVERLOADED = "overloaded"
    TOO_MANY_STREAMS = "too_many_streams"
    STORAGE_FULL = "storage_full"
    BEHIND = "behind"
    INTERNAL = "internal"


OUTAGES = frozenset(
    {Code.UNAVAILABLE, Code.OVERLOADED, Code.STORAGE_FULL, Code.BEHIND, Code.INTERNAL, Code.RATE_LIMITED}
)
"""Nothing is wrong with the request, but the service cannot take it now."""

DENIALS = frozenset({Code.UNAUTHENTICATED, Code.FORBIDDEN})
"""The fault lies with the caller's token. With another, the same request may succeed."""

RETRYABLE = OUTAGES | {
    Code.RUN_NOT_STARTED,
    Code.PARENT_NOT_STOPPED,
    Code.EARLIER_EVENT_FAILED,
    Code.NEWER_FORMAT,
    Code.TOO_MANY_STREAMS,
}


class Error(msgspec.Struct, frozen=True):
    """Why an event or a request was not accepted."""

    code: str
    message: str
    retryable: bool


EARLIER_EVENT_FAILED = Error(
    Code.EARLIER_EVENT_FAILED,
    "an earlier event of this chain was not stored; send both again, in order",
    True,
)


class Refused(Exception):
    """The ledger did not do what was asked. If `retryable`, the same request may succeed later."""

    def __init__(self, code: str, message: str, retryable: bool | None = None) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.retryable = code in RETRYABLE if retryable is None else retryable

    def __str__(self) -> str:
        return self.message

    @property
    def error(self) -> Error:
        return Error(str(self.code), self.message, self.retryable)


def quoted(text: str, limit: int = 80) -> str:
    """A user's text as it goes into a message: escaped, and short whatever was sent."""
    return repr(text) if len(text) <= limit else f"{smart_truncate(text, limit)!r}…"


def cause_of(error: object) -> str:
    """A library's message as it goes into ours. It may quote a value of any length."""
    return shorten(str(error), 300)
