"""How a run stands, in one word. Only a completion that nothing qualifies is `completed`."""

from collections import Counter
from collections.abc import Mapping

from attestream_contracts.log.data import Flag
from attestream_contracts.runs.views import RunView

BREACHES = frozenset(
    {
        *(Flag.OVER_MAX_STEPS, Flag.OVER_MAX_TOOL_CALLS, Flag.OVER_MAX_DEPTH),
        *(Flag.OVER_MAX_TOKENS, Flag.OVER_MAX_COST),
        *(Flag.TOOL_BLOCKED, Flag.UNAPPROVED_TOOL, Flag.MODEL_BLOCKED),
        *(Flag.READ_ONLY_VIOLATED, Flag.INPUT_MODE_VIOLATED, Flag.LEADING_TASK),
    }
)
"""The flags that say that a contract was broken."""

_QUALIFIED = ("conflicted", "out_of_bounds", "partial", "unresolved", "incomplete", "failed_step")
_OUTCOMES = dict.fromkeys(_QUALIFIED, "completed") | {"closed": "lost"}


def standing_of(run: RunView) -> str:
    """Its stop reason or state, unless that alone would misstate it. The dashboard has the same rule."""
    if run.stop_reason != "completed":
        return "closed" if run.stop_reason == "lost" else run.stop_reason or run.state
    if run.trace_status == "trace-conflicted":
        return "conflicted"
    if not BREACHES.isdisjoint(run.flags):
        return "out_of_bounds"
    if run.completion_claim != "complete":
        return run.completion_claim or "unresolved"
    if run.trace_status != "trace-supported":
        return "incomplete"
    return "failed_step" if run.has_failed_step else "completed"


def by_outcome(standings: Mapping[str, int]) -> Counter[str]:
    """Counts by standing, summed by stop reason or state."""
    outcomes = Counter[str]()
    for standing, runs in standings.items():
        outcomes[_OUTCOMES.get(standing, standing)] += runs
    return outcomes
