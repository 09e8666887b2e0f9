"""Why a run failed, what its verdict rests on, and how long it took. None of it depends on content."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeGuard

from msgspec.structs import replace

from attestream_contracts.jsontext import Fields, value_of
from attestream_contracts.log.data import Flag
from attestream_contracts.log.entry import Record
from attestream_contracts.runs.events import Outcome, RunStep, RunStopped, StepKind
from attestream_contracts.runs.fold import Run, kind_and_status
from attestream_contracts.runs.outcome import StopReason
from attestream_contracts.runs.views import RunView, VerdictStep
from attestream_contracts.times import elapsed_ms

FAILURES: tuple[StopReason, ...] = (
    *("error", "timed_out", "budget_exhausted"),
    *("tool_blocked", "policy_stop", "insufficient_grounding"),
)
MAX_VERDICT_STEPS = 20
FACETS = ("state", "stop_reason", "role", "model", "profile", "parent", "claim", "trace_status", "error")
"""The filters of a list for which a run has one value."""

_TYPE = re.compile(r"[\w.:$-]{1,100}")
"""A type stays in the log for ever, so what could be a sentence or an address is none."""
_AS_A_TRACEBACK_ENDS = re.compile(r"((?:\w+\.)*[A-Z]\w*(?:Error|Exception|Timeout))(?::|$)")


def error_type_in(fields: Fields) -> str | None:
    """In the data of a stop or a step that failed."""
    return next(filter(is_error_type, _stated_types(fields)), None)


def is_error_type(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and bool(_TYPE.fullmatch(value))


def error_type_of_stop(outcome: Outcome | None, fields: Fields) -> str | None:
    return error_type_in(fields) if outcome and outcome.stop_reason in FAILURES else None


def with_error_type(record: Record[Any]) -> Record[Any]:
    """For an entry of format 1, whose ledger noted none and whose line keeps its content."""
    found = None
    if isinstance(event := record.event, RunStopped):
        found = error_type_of_stop(record.notes.outcome, record.fields())
    elif isinstance(event, RunStep) and kind_and_status(event, record.notes)[1] == "failed":
        found = error_type_in(record.fields())
    return replace(record, notes=replace(record.notes, error_type=found)) if found else record


def _stated_types(fields: Fields) -> Iterator[object]:
    for name in ("error_type", "error", "result", "summary", "reason"):
        match name, value_of(fields[name]) if name in fields else None:
            case (
                ("error_type", stated) | ("error", {"type": stated}) | ("result", {"error": {"type": stated}})
            ):
                yield stated
            case ("error" | "summary" | "reason", str(text)) if found := _AS_A_TRACEBACK_ENDS.match(
                text[:200]
            ):
                yield found[1]


def cause_of(run: RunView) -> str | None:
    """The type of its error, else how it failed or that it is lost. None for any other run."""
    ending = run.stop_reason or run.state
    return run.error_type or (ending if ending in (*FAILURES, "lost") else None)


def failed_at(run: RunView) -> str | None:
    """When it stopped so, or was found to be lost. None for a run that has no cause."""
    if cause_of(run) is None:
        return None
    found_lost = run.lost_at if isinstance(run, Run) and run.stop_reason in (None, "lost") else None
    return found_lost or run.stopped_at or run.updated_at


def facets_of(run: RunView) -> tuple[str | None, ...]:
    named = run.state, run.stop_reason, run.role, run.model, run.profile, run.parent
    return *named, run.completion_claim, run.trace_status, cause_of(run)


def duration_ms(run: RunView) -> int | None:
    """A lost run has no known end, whenever it was closed."""
    return (
        elapsed_ms(run.started_at, run.stopped_at) if run.stopped_at and run.stop_reason != "lost" else None
    )


def kinds_in_verdict(verdict: RunView | Outcome) -> tuple[StepKind, ...]:
    """The kinds of step that bear on it if they did not complete."""
    if verdict.stop_reason is None:
        return ()
    if verdict.stop_reason != "completed" or verdict.completion_claim == "partial":
        return "tool", "model", "note"
    return () if verdict.trace_status == "trace-supported" else ("tool",)


def verdict_steps_in(records: Iterable[Record[Any]], kinds: Sequence[StepKind]) -> tuple[VerdictStep, ...]:
    """From a run's whole chain. The lineage store finds the same in its tables."""
    at_stop, flagged, has_stopped = dict[int, VerdictStep](), dict[int, VerdictStep](), False
    for record in records:
        has_stopped |= isinstance(record.event, RunStopped)
        if isinstance(step := record.event, RunStep):
            number = record.notes.step
            if not has_stopped:
                at_stop[number] = VerdictStep(step.name, *kind_and_status(step, record.notes), number)
            if Flag.UNAPPROVED_TOOL in record.notes.flags:
                flagged[number] = VerdictStep(step.name, "tool", Flag.UNAPPROVED_TOOL.value, number)
    against = [each for each in at_stop.items() if each[1].kind in kinds and each[1].why != "completed"]
    named = dict(sorted(against, key=lambda each: each[1].kind != "tool")[:MAX_VERDICT_STEPS]) | flagged
    return tuple(named[number] for number in sorted(named)[:MAX_VERDICT_STEPS])
