"""One event on its way through the ledger."""

import asyncio
import secrets
from dataclasses import dataclass, field

from attestream_contracts.access import Caller
from attestream_contracts.attachments import SALT_BYTES, attachment_of
from attestream_contracts.events import NamespaceSettings
from attestream_contracts.notes import Attachment
from attestream_contracts.privacy import make_private
from attestream_contracts.submission import Submission
from attestream_contracts.wire import Rejection, Result


@dataclass(slots=True, eq=False)
class Turn:
    """One request's events on one chain. After a retryable error the rest fail, to keep their order."""

    caller: Caller
    blocked: bool = False


@dataclass(slots=True, eq=False)
class Slot:
    sent: Submission
    turn: Turn
    salts: dict[str, bytes] = field(default_factory=dict)
    attachments: dict[str, Attachment] = field(default_factory=dict)
    uploaded: dict[str, float] = field(default_factory=dict)
    """When each attachment that is in the object store was begun, by field."""
    unconfirmed: tuple[str, ...] = ()
    """Hashes that it had in commits whose fate is unknown."""
    settled: asyncio.Future[None] | None = None
    result: Result = field(init=False)

    def __post_init__(self) -> None:
        self._salt()

    def keep_private(self, settings: NamespaceSettings) -> None:
        """Each draft asks again. What has left the entry stays out, under the salt that it was given."""
        self.sent = make_private(self.sent, settings)
        self._salt()

    def _salt(self) -> None:
        for name, value in self.sent.detached.items():
            if name not in self.salts:
                self.salts[name] = secrets.token_bytes(SALT_BYTES)
                self.attachments[name] = attachment_of(self.salts[name], bytes(value))

    def settle(self, result: Result) -> None:
        self.result = result
        if isinstance(result, Rejection) and result.error.retryable:
            self.turn.blocked = True
        if self.settled and not self.settled.done():
            self.settled.set_result(None)
