"""An event that waits for its result."""

import asyncio
import secrets

import msgspec

from attestream_contracts.api.access import Caller
from attestream_contracts.api.wire import Rejection, Result
from attestream_contracts.chains.privacy import Private, make_private
from attestream_contracts.errors import Code, Refused
from attestream_contracts.log.attachments import SALT_BYTES, attachment_of
from attestream_contracts.log.data import NamespaceSettings
from attestream_contracts.log.kind import Submission
from attestream_services.runtime.jetstream.turns import Turn

_UNANSWERED = Rejection(Refused(Code.INTERNAL, "the ledger left this event unanswered; send it again").error)


class Sender(msgspec.Struct, eq=False, gc=False):
    """One request's part in one chain. After a retryable error its later events fail, to keep their order."""

    caller: Caller
    blocked: bool = False


class WaitingEvent(msgspec.Struct, eq=False, gc=False):
    sent: Submission
    sender: Sender
    salts: dict[str, bytes] = {}
    uploaded: dict[str, float] = {}
    """When each attachment that is in the object store was begun, by field."""
    uploaded_under: bytes = b""
    """The id of their key."""
    unconfirmed: tuple[str, ...] = ()
    """Hashes that it had in commits whose fate is unknown."""
    turn: Turn | None = None
    """Of a hold or an erasure, while it is decided and written."""
    settled: asyncio.Future[None] | None = None
    result: Result = _UNANSWERED

    def salt_attachments(self, settings: NamespaceSettings, of_run: Private) -> None:
        """A retry reuses the first attempt's salt, so the digest stays the same."""
        sent = self.sent = make_private(self.sent, settings, of_run)
        for name, value in sent.detached.items():
            if name not in self.salts or sent.attachments[name].large != (name in sent.large):
                salt = self.salts.setdefault(name, secrets.token_bytes(SALT_BYTES))
                sent.attachments[name] = attachment_of(salt, bytes(value), large=name in sent.large)

    def stored(self, field: str) -> bytes:
        return self.salts[field] + bytes(self.sent.detached[field])

    def settle(self, result: Result) -> None:
        self.result = result
        if isinstance(result, Rejection) and result.error.retryable:
            self.sender.blocked = True
        if self.settled and not self.settled.done():
            self.settled.set_result(None)
