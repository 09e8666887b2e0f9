"""attestream: a flight recorder for AI agents.

The names here, and those of `attestream.asgi`, `attestream.faststream` and `attestream.testing`, are
the public surface. Everything else may change.
"""

from attestream._call import Call
from attestream._context import current_run, received
from attestream._delivery.outbox import Stats
from attestream._errors import BoundExceeded, RunCancelled
from attestream._ledger import AsyncLedger, Ledger
from attestream._link import Unreachable
from attestream._options import Usage
from attestream._pending import Recorded
from attestream._records import RunRecord
from attestream._run import Run
from attestream_contracts.errors import Refused
from attestream_contracts.profile_views import PolicyChange, ProfileState
from attestream_contracts.views import AxisChange, Lineage

__all__ = [
    "AsyncLedger",
    "AxisChange",
    "BoundExceeded",
    "Call",
    "Ledger",
    "Lineage",
    "PolicyChange",
    "ProfileState",
    "Recorded",
    "Refused",
    "Run",
    "RunCancelled",
    "RunRecord",
    "Stats",
    "Unreachable",
    "Usage",
    "current_run",
    "received",
]
