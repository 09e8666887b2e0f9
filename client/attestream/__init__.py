"""attestream: a flight recorder for AI agents.

The names here, and those of `attestream.asgi`, `attestream.faststream`, `attestream.integrations`,
`attestream.research` and `attestream.testing`, are the public surface. Everything else may change.
"""

from attestream.approvals import ApprovalRecord
from attestream.arguments import Usage
from attestream.context import received
from attestream.delivery.recorder import Recorded, Stats
from attestream.endings import ApprovalPending, ApprovalRejected, BoundExceeded, RunCancelled
from attestream.handles import AsyncKnowledge, AsyncTracking, Knowledge, Tracking
from attestream.ledger import AsyncLedger, Ledger
from attestream.rerun import Rerun
from attestream.rerunning.answers import Diverged
from attestream.run import Run, current_run
from attestream.steps import Call
from attestream.transport.link import Unreachable
from attestream.transport.reading import RunRecord
from attestream.transport.replay import Entry
from attestream.verifying import verify_bundle, verify_evidence
from attestream_contracts.api.wire import Digest
from attestream_contracts.errors import Refused
from attestream_contracts.knowledge.views import FullProposal, KnowledgeItem, Proposal
from attestream_contracts.profiles.views import AxisChange, PolicyChange, ProfileState
from attestream_contracts.proof.bundle import BundledRun, ProvenBundle
from attestream_contracts.proof.evidence import NotProven
from attestream_contracts.proof.summary import ProvenRun
from attestream_contracts.proof.verification import Proven
from attestream_contracts.runs.views import Lineage
from attestream_contracts.tracking.views import ObservedMessage, TrackedItem

__all__ = [
    "ApprovalPending",
    "ApprovalRecord",
    "ApprovalRejected",
    "AsyncKnowledge",
    "AsyncLedger",
    "AsyncTracking",
    "AxisChange",
    "BoundExceeded",
    "BundledRun",
    "Call",
    "Digest",
    "Diverged",
    "Entry",
    "FullProposal",
    "Knowledge",
    "KnowledgeItem",
    "Ledger",
    "Lineage",
    "NotProven",
    "ObservedMessage",
    "PolicyChange",
    "ProfileState",
    "Proposal",
    "Proven",
    "ProvenBundle",
    "ProvenRun",
    "Recorded",
    "Refused",
    "Rerun",
    "Run",
    "RunCancelled",
    "RunRecord",
    "Stats",
    "TrackedItem",
    "Tracking",
    "Unreachable",
    "Usage",
    "current_run",
    "received",
    "verify_bundle",
    "verify_evidence",
]
