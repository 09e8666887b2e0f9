"""From what a run reported to what the ledger records. No rule here ever rounds an outcome up."""

import re
from typing import Literal, get_args

import msgspec

StopReason = Literal[
    "completed",
    "budget_exhausted",
    "insufficient_grounding",
    "tool_blocked",
    "awaiting_input",
    "user_cancelled",
    "policy_stop",
    "error",
    "timed_out",
    "lost",
    "unknown",
]
Claim = Literal["complete", "partial", "unresolved"]
TraceStatus = Literal["trace-supported", "trace-incomplete", "trace-conflicted"]

STOP_REASONS: tuple[StopReason, ...] = get_args(StopReason)
_BEST_TO_WORST: tuple[TraceStatus, ...] = get_args(TraceStatus)


def _any_of(phrases: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{phrases})\b")


_NEGATIONS = (
    r"no|not|non|never|none|nothing|neither|nor|without|cannot|unable|false|\w+n t"
    r"|(?:ca|wo|do|did|does|is|was|are|were|has|have|had|could|would|should)nt"
)
_NEGATION = _any_of(
    rf"{_NEGATIONS}|un|incomplet\w+|impossible|un(?:finish|complet|success|verif|confirm|ground|done|met)\w*"
)
_PARTLY = _any_of(r"partial\w*|partly|almost|nearly|mostly|half|halfway|somewhat")
_DOUBT = _any_of(
    r"maybe|perhaps|probably|possibly|hardly|barely|might|may|will|would|should|could|to be|to complete"
    r"|yet|pending|before|until|unless|if|but|except|early|prematurely|interrupted|killed|terminated"
    r"|stopped|halted|abandoned|skipped|refused|rejected|denied|blocked|lost|gave up|missing|unclear"
)
_FAILURES: tuple[tuple[StopReason, re.Pattern[str]], ...] = (
    ("budget_exhausted", _any_of(r"(?<!within )(?<!within the )(?<!under )budget|exhausted")),
    ("tool_blocked", _any_of(r"tools?\b.{0,200}\bblocked|blocked\b.{0,200}\btools?")),
    ("awaiting_input", _any_of(r"awaiting input|needs input|input required")),
    ("user_cancelled", _any_of(r"cancel(?:l?ed|lation)?|abort(?:ed)?|stopped by user")),
    ("policy_stop", _any_of(r"policy\b.{0,200}\bstop|stopped by policy")),
    (
        "insufficient_grounding",
        _any_of(r"insufficient|unresolved|not enough|partial evidence|full proof|not fully proven?"),
    ),
    ("timed_out", _any_of(r"timed out|time out|timeout|deadline exceeded")),
    ("error", _any_of(r"errors?|errored|exception|fail(?:s|ed|ure)?|crash(?:ed)?")),
)
_NEGATED_BEFORE = re.compile(rf"\b(?:{_NEGATIONS}) (?:any |an? |the |been )?$")
_COMPLETED = _any_of(
    r"completed?|finished|summary produced|as requested|found and reported|read sufficient"
    r"|sufficient per contract"
)
_COMPLETE = _any_of(
    r"confirmed|completed?|grounded|derived|verified|succeeded|success(?:ful)?"
    r"|(?:artifact|continuation|handoff|seed)\b.{0,200}\b(?:created|prepared|ready)"
)


def _words(text: str) -> str:
    """Lower-case words with one space between: `BUDGET_EXHAUSTED` and `budgetExhausted` read alike."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()))


def _failure_in(words: str) -> StopReason | None:
    for reason, pattern in _FAILURES:
        for found in pattern.finditer(words):
            if not _NEGATED_BEFORE.search(words[max(0, found.start() - 24) : found.start()]):
                return reason
    return None


def _is_unqualified(words: str) -> bool:
    return not (_NEGATION.search(words) or _PARTLY.search(words) or _DOUBT.search(words))


def normalise_reason(reported: str) -> StopReason:
    """Failures are looked for first, so "finished: budget exhausted" is no success."""
    words = _words(reported)
    for reason in STOP_REASONS:
        if words == reason.replace("_", " "):
            return reason
    if failure := _failure_in(words):
        return failure
    return "completed" if _COMPLETED.search(words) and _is_unqualified(words) else "unknown"


def normalise_claim(reported: str | bool | None) -> Claim:
    if not isinstance(reported, str):
        return "complete" if reported else "unresolved"
    words = _words(reported)
    if _PARTLY.search(words):
        return "partial"
    if _COMPLETE.search(words) and _is_unqualified(words) and not _failure_in(words):
        return "complete"
    return "unresolved"


class Evidence(msgspec.Struct, frozen=True, kw_only=True):
    """What a run's own entries say about it, at its stop."""

    work_unfinished: bool = False
    """It has steps and none was completed, or it has notes and none of those was."""
    tool_failed: bool = False
    tool_not_run: bool = False
    tool_unfinished: bool = False
    tool_missing: bool = False
    events_dropped: bool = False
    reported_nothing: bool = False
    """The stop has no claim, summary or result."""


def reconcile(claim: Claim, reason: StopReason, evidence: Evidence) -> Claim:
    """Only `complete` is ever lowered, and it survives only beside `completed`."""
    if claim != "complete":
        return claim
    if reason == "completed":
        return "partial" if evidence.work_unfinished else "complete"
    return "partial" if reason in ("budget_exhausted", "insufficient_grounding") else "unresolved"


def trace_status(claim: Claim, reason: StopReason, evidence: Evidence) -> TraceStatus:
    """Whether the record bears out what was reported. `trace-supported` does not mean success."""
    if reason in ("user_cancelled", "error", "timed_out", "lost", "unknown"):
        return "trace-incomplete"
    if reason == "budget_exhausted" and evidence.reported_nothing:
        return "trace-conflicted" if evidence.tool_not_run else "trace-incomplete"
    if evidence.tool_missing:
        return "trace-conflicted"
    if (claim, reason) == ("complete", "completed") and (evidence.tool_failed or evidence.tool_not_run):
        return "trace-conflicted"
    if evidence.tool_failed or evidence.tool_unfinished or evidence.events_dropped:
        return "trace-incomplete"
    return "trace-supported"


def worse_status(status: TraceStatus, other: TraceStatus | None) -> TraceStatus:
    return max(status, other or status, key=_BEST_TO_WORST.index)


def flatten_summary(summary: object) -> str:
    """A structured summary as plain lines. Numbers, booleans and nulls vanish with their keys."""
    match summary:
        case str():
            return summary.strip()
        case list():
            return "\n".join(f"- {text}" for text in map(flatten_summary, summary) if text)
        case dict():
            return "\n".join(filter(None, (_labelled(key, value) for key, value in summary.items())))
    return ""


def _labelled(key: str, value: object) -> str:
    label, text = re.sub(r"[_-]+", " ", key).upper(), flatten_summary(value)
    if not text:
        return ""
    return f"{label}: {text}" if isinstance(value, str) else f"{label}\n{text}"
