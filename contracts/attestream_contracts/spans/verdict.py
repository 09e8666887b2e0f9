"""How a run made from spans ended: one rule, whichever framework gave the spans their endings.

`completed` needs an answer, or a hand-over, that nothing takes back. A status of OK is no evidence.
"""

from typing import NamedTuple

from attestream_contracts.runs.outcome import StopReason
from attestream_contracts.spans.placed import Placed

_CUT_SHORT = ("budget_exhausted", "policy_stop")
_ANSWERED = ("completed", "handed_over")


class Verdict(NamedTuple):
    reason: StopReason
    by: Placed | None = None
    """The span that shows it, and so holds the answer or the error."""
    step: Placed | None = None
    """Where it went wrong, or paused."""
    until: str = ""
    """When the last agent that took over from it ended."""


class Signs(NamedTuple):
    """The spans of a run that bear on its outcome. Of each sort, the one that started last."""

    own: Placed | None
    turn: Placed | None
    """A model call, a sub-agent or a hand-over, outside every tool and guardrail."""
    of_sub_agent: Verdict | None
    """If that turn is a sub-agent."""
    around_turn: Placed | None
    """A span that failed while that turn ran within it."""
    whole: bool
    """Whether the trace has every span that another names."""
    tool: Placed | None
    failure: Placed | None
    pause: Placed | None
    """A step that asked for input, or a tool that has no result."""
    halt: Placed | None
    """A step that was ended by a limit, a guardrail or a cancellation, or itself ended the run unanswered."""


def sorts_of(step: Placed) -> list[str]:
    """The fields of `Signs` that a step could fill."""
    span, ending, in_view = step.span, step.ending, not step.inside.aside
    is_turn = span.kind == "model" or step.is_agent or (ending in _ANSWERED and not step.failed)
    is_halt = ending in _CUT_SHORT or ending == ("user_cancelled" if span.kind == "tool" else "unknown")
    sorts = {
        "turn": in_view and is_turn and not span.aside,
        "tool": in_view and span.kind == "tool",
        "failure": in_view and step.failed,
        "pause": ending == "awaiting_input" or (ending == "unknown" and span.kind == "tool"),
        "halt": in_view and is_halt and not is_turn,
    }
    return [sort for sort, fits in sorts.items() if fits]


def judge(signs: Signs) -> Verdict:
    turn, inner = signs.turn, signs.of_sub_agent
    until = max(turn.span.end, inner.until) if turn and inner and turn.span.takes_over else ""
    return _judge(signs)._replace(until=until)


def _judge(signs: Signs) -> Verdict:
    own, last = signs.own, _of_last_turn(signs)
    said = own.ending if own else None
    if own and own.failed:
        failure = signs.failure if signs.failure != own and _is_final(signs.failure, signs.turn) else None
        if said == "error" and last.reason in _CUT_SHORT and not failure:
            return Verdict(last.reason, own, signs.turn)  # raised because of how the last call ended
        return Verdict(_reason(own), own, failure)
    answered = said == "completed"
    if (pause := signs.pause) and (
        _is_final(pause, signs.turn) or (pause.ending == "awaiting_input" and not answered)
    ):
        return Verdict("awaiting_input", pause, pause)
    if own and said not in (None, "completed", "returned", "unknown"):
        return Verdict(_reason(own), own)
    if (halt := signs.halt) and _is_final(halt, signs.turn) and not (answered and halt.span.kind == "tool"):
        return Verdict(_reason(halt), halt, halt)
    if last.reason in _CUT_SHORT:
        return last
    if answered or (said == "returned" and signs.turn is None):
        return Verdict("completed", own)
    if signs.around_turn and last.reason in ("completed", "unknown"):
        return Verdict(_reason(signs.around_turn), signs.around_turn, signs.around_turn)
    return Verdict("unknown") if said == "unknown" and last.reason == "completed" else last


def _of_last_turn(signs: Signs) -> Verdict:
    turn, tool = signs.turn, signs.tool
    if turn is None:
        return Verdict("unknown")
    if inner := signs.of_sub_agent:
        return inner if inner.step or inner.reason in ("completed", "unknown") else inner._replace(step=turn)
    if turn.ending == "handed_over" and not signs.whole:  # the agent that took over may be what is missing
        return Verdict("unknown")
    if turn.ending == "returned" and not (tool and tool.span.start > turn.span.start):
        return Verdict("completed", turn)
    reason = _reason(turn)
    return Verdict(reason, turn, None if reason in ("completed", "unknown") else turn)


def _reason(span: Placed) -> StopReason:
    match span.ending:
        case None | "returned":
            return "unknown"
        case "handed_over":
            return "completed"
        case ending:
            return ending


def _is_final(step: Placed | None, turn: Placed | None) -> bool:
    """The run took no further turn after it."""
    return step is not None and (turn is None or turn.span.start < step.span.end or turn == step)
