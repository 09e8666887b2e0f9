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
CLAIMS: tuple[Claim, ...] = get_args(Claim)
_BEST_TO_WORST: tuple[TraceStatus, ...] = get_args(TraceStatus)

MAX_READ_CHARS = 4000
"""Bounds the ledger's time on one event. What is left unread could take anything back."""

_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_TOKEN = re.compile(r"([^\W_]+|[%/?])|[,;:.=()\n—]+| - ")


def words_of(text: str) -> str:
    """Lower-case words with one space between, and a comma for whatever ends a clause.

    So `BUDGET_EXHAUSTED` and `budgetExhausted` read alike, and a "no" reaches only to its clause's end.
    """
    if len(text) > MAX_READ_CHARS:
        text = f"{text[:MAX_READ_CHARS]} ?"
    tokens = _TOKEN.findall(_WORD_START.sub(" ", text).lower())
    return re.sub(r"(?: ,)+", " ,", " ".join(token or "," for token in tokens)).strip(" ,")


def any_of(*phrases: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{'|'.join(phrases)})\b")


_NOT = r"not|never|cannot|\w+n t|(?:ai|ca|wo|do|did|does|is|was|are|were|has|have|had|could|would|should)nt"
_NEGATION = any_of(
    _NOT,
    r"no|non|none|nothing|nobody|nowhere|neither|nor|without|unable|false|impossible",
    r"un|in ?complet\w+|un(?:finish|complet|success|verif|confirm|ground|done|met)\w*",
)
_SUCCESS = r"(?:completed?|finished|done)"
_HEDGE = any_of(
    r"almost|nearly|mostly|largely|half|halfway|somewhat|semi|in part",
    r"(\d+) (?:of|out of|/) (?!\1\b)\d+",
    rf"(?!100 )\d+ (?:%|percent) {_SUCCESS}|{_SUCCESS} (?:, )?(?!100 )\d+(?= %| percent)",
)
_PARTLY = any_of(r"partial\w*|partly")
_DOUBT = any_of(
    r"maybe|perhaps|probably|possibly|hardly|barely|might|may|will|would|should|could|unclear|far from",
    r"to be|to complete|yet|pending|in progress|still|remain\w*|waiting|awaiting|needs|missing|only|null",
    r"before|until|unless|if|but|except|however|(?:al)?though|with (?:\w+ )?(?:issues|problems)",
    r"early|prematurely|abnormal\w*|unexpected\w*|incorrect\w*|wrong\w*|badly|invalid|fatal|panic\w*",
    r"interrupted|killed|terminated|sig(?:kill|term|int|segv)|oom|stopped|halted|abandoned|gave up|stuck",
    r"skipped|refus\w+|rejected|denied|blocked|lost|violat\w+|content filter\w*",
    r"limit(?:s|ed)?|exceeded|expired|truncated|cut off|ran out|out of [a-z]+|length",
)

_TROUBLE = (
    r"(?:errors?|errored|exceptions?|fail\w*|crash\w*|timeouts?|timed? out|cancel\w*|abort\w*|blocked"
    r"|exhausted|unresolved|insufficient|awaiting input|input required|budget(?! left| remain))"
)
_TROUBLES = r"(?:errors|exceptions|failures|crashes|timeouts)"
_TOPIC = r"(?:budget|error|exception|failure|crash|timeout|cancellation)"
_SAME_CLAUSE_WORD = r"(?!(?:because|due|since|as|so|after|before|until|when|then|and|but|from) )\w+"
_NO_TROUBLE = any_of(
    rf"(?:no|without|neither) (?:{_SAME_CLAUSE_WORD} ){{0,2}}{_TROUBLE}(?: n?or (?:\w+ )?{_TROUBLE})*",
    rf"(?:budget (?:is |was )?)?(?:{_NOT}) (?:be |been |get |an? )?(?:{_TROUBLE}|exceeded)",
    rf"(?:0|zero) {_TROUBLES}|(?<=, )0 failed|(?:error|crash) free",
    rf"{_TROUBLE} , (?:0|no|none|null|false)(?=$| ,)",
    r"(?:within|under|below|inside) (?:the |its )?(?:\w+ )?(?:budget|limits?|timeout)",
    r"before (?:the )?timeout",
    rf"(?:fixed|handled) (?:the|an?|all) {_TOPIC}s?",
    rf"(?:completed|finished) (?:the|an?) {_TOPIC}(?= \w)",  # as in "completed the budget report"
)


def asserted(words: str) -> str:
    """The words without those that name a failure and say that it did not happen, as in "0 errors"."""
    return _NO_TROUBLE.sub(",", words)


def is_unqualified(words: str) -> bool:
    """Nothing takes back a word of success. A negation counts anywhere, even one that denies a failure."""
    if "?" in words or _NEGATION.search(words) or _PARTLY.search(words) or _HEDGE.search(words):
        return False
    return not _DOUBT.search(asserted(words))


def says_partly(words: str) -> bool:
    return any(
        not re.search(rf"\b(?:{_NOT}|no) (?:even )?$", words[max(0, found.start() - 24) : found.start()])
        for found in _PARTLY.finditer(words)
    )


def is_only_hedged(words: str) -> bool:
    """True of "almost complete", and not of "almost nothing is complete"."""
    return bool(_HEDGE.search(words)) and not _NEGATION.search(words)


_SPENT = r"(?:steps?|turns?|iterations?|tokens?|tool calls?)"
_FAILURES: tuple[tuple[StopReason, re.Pattern[str]], ...] = (
    (
        "budget_exhausted",
        any_of(
            rf"budget|exhausted|max(?:imum)? (?:number of |output )?{_SPENT}|{_SPENT} limit|out of {_SPENT}"
        ),
    ),
    ("tool_blocked", any_of(r"tools?\b.{0,200}\bblocked|blocked\b.{0,200}\btools?")),
    (
        "awaiting_input",
        any_of(r"(?:awaiting|waiting (?:for|on)|needs|requires) (?:user |human |more )?input|input required"),
    ),
    ("user_cancelled", any_of(r"cancel(?:l?ed|l?ing|lation)?|abort(?:ed|ing)?|stopped by (?:the )?user")),
    ("policy_stop", any_of(r"policy\b.{0,200}\bstop|stopped by policy")),
    (
        "insufficient_grounding",
        any_of(r"insufficient|unresolved|not enough|partial evidence|full proof|not fully proven?"),
    ),
    ("timed_out", any_of(r"tim(?:ed?|ing) ?out|timeouts|deadline exceeded")),
    (
        "error",
        any_of(
            r"errors?|errored|exceptions?|fail(?:s|ed|ing|ures?)?|crash(?:e[sd]|ing)?",
            r"exit(?:ed)?(?: with)?(?: code| status)?(?: ,)? [1-9]\d*",
        ),
    ),
)
_COMPLETED = any_of(
    r"completed?|finished|summary produced|as requested|found and reported|read sufficient",
    r"sufficient per contract",
)
_COMPLETE = any_of(
    r"confirmed|completed?|grounded|derived|verified|succeeded|success(?:ful)?",
    r"(?:artifact|continuation|handoff|seed)\b.{0,200}\b(?:created|prepared|ready)",
)
# Words that are too common to trust inside a sentence count only as the whole text. So does a negation.
_PLAIN_SUCCESS = re.compile(
    r"(?:(?:all|the|task|run|job|work|is|was) )*(?:(?:done|ok|finished|success(?:ful)?|succeeded)"
    rf"|(?:{_SUCCESS}|succeeded)(?: successfully)?(?: ,)? "
    r"(?:(?:with )?no|without(?: any)?) (?:error|failure)s?)"
)


def _failure_in(words: str) -> StopReason | None:
    said = asserted(words)
    return next((reason for reason, pattern in _FAILURES if pattern.search(said)), None)


def normalise_reason(reported: str) -> StopReason:
    """Failures are looked for first, so "finished: budget exhausted" is no success."""
    if reported in STOP_REASONS:
        return reported
    words = words_of(reported)
    for reason in STOP_REASONS:
        if words == reason.replace("_", " "):
            return reason
    if failure := _failure_in(words):
        return failure
    if _PLAIN_SUCCESS.fullmatch(words) or (_COMPLETED.search(words) and is_unqualified(words)):
        return "completed"
    return "unknown"


def normalise_claim(reported: str | bool | None) -> Claim:
    if not isinstance(reported, str):
        return "complete" if reported else "unresolved"
    if reported in CLAIMS:
        return reported
    words = words_of(reported)
    if says_partly(words):
        return "partial"
    if _PLAIN_SUCCESS.fullmatch(words):
        return "complete"
    if not _COMPLETE.search(words) or _failure_in(words):
        return "unresolved"
    if is_only_hedged(words):
        return "partial"
    return "complete" if is_unqualified(words) else "unresolved"


class Evidence(msgspec.Struct, frozen=True, kw_only=True):
    """What a run's own entries say about it, at its stop."""

    work_unfinished: bool = False
    """It has steps and none was completed, or it has notes and none of those was."""
    tool_failed: bool = False
    tool_not_run: bool = False
    tool_unfinished: bool = False
    tool_missing: bool = False
    tool_unapproved: bool = False
    events_dropped: bool = False
    reported_nothing: bool = False
    """The stop has no claim, summary or result."""


def reconcile(claim: Claim, reason: StopReason, evidence: Evidence) -> Claim:
    """Only `complete` is ever lowered, and it survives only beside `completed`."""
    if claim != "complete":
        return claim
    if reason == "completed":
        return "partial" if evidence.work_unfinished or evidence.tool_unapproved else "complete"
    return "partial" if reason in ("budget_exhausted", "insufficient_grounding") else "unresolved"


def trace_status(claim: Claim, reason: StopReason, evidence: Evidence) -> TraceStatus:
    """Whether the record bears out what was reported. `trace-supported` does not mean success."""
    if evidence.tool_unapproved:
        return "trace-conflicted"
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
