"""The state block: a run in the words that Tiinex's reader and panel know."""

from collections.abc import Callable, Iterator
from pathlib import PurePosixPath

from msgspec import UNSET, Raw

from attestream_contracts.jsontext import decode_typed, encode
from attestream_contracts.runs.events import Budget, Expects, RunStarted, StepStatus, Tools
from attestream_contracts.runs.views import RunView, UsageTotals
from attestream_contracts.text import shorten
from attestream_contracts.times import elapsed_ms, parse_time
from attestream_projections.tracefile.trace import (
    STATE_SCHEMA,
    Step,
    Trace,
    contract_text,
    summary_text,
)

MAX_PREVIEW_CHARS = 400
OUTPUT_MODE = "summary-with-evidence-path"

Object = dict[str, object]
Steps = Callable[[], Iterator[Step]]
"""Each call goes through them again, so that no list of them is ever held."""

_FAILURES = frozenset({"tool_blocked", "policy_stop", "error", "timed_out", "lost"})
_TOOL_RESULTS_AND_PHASES: dict[StepStatus, tuple[str, str]] = {
    "completed": ("success", "success"),
    "failed": ("failure", "failure"),
    "attempted": ("inputNeeded", "running"),  # the only result that says that the call has not ended
    "planned": ("notRun", "deferred"),
    "skipped": ("notRun", "deferred"),
}


def state_of(trace: Trace, steps: Steps) -> Object:
    """A run that has not stopped has no `result`, so Tiinex shows no outcome and cannot continue it."""
    terms = decode_typed(encode(trace.run.contract), RunStarted)
    return _given(
        schema=STATE_SCHEMA,
        snapshot=_snapshot(trace, terms, steps),
        result=_result(trace, terms, steps) if trace.run.stopped_at else None,
    )


def agent_name(run: RunView) -> str:
    return run.role or run.model or "Run"


def preview(text: str) -> str:
    return shorten(text, MAX_PREVIEW_CHARS)


def instant(time: str) -> str:
    """UTC to the millisecond, as JavaScript writes it."""
    return f"{parse_time(time).key[:23]}Z"


def request_summary(trace: Trace) -> list[tuple[str, str]]:
    run = trace.run
    items = {
        "Parent Trace": trace.parent and trace.parent.path,
        "Parent Run": run.parent and f"{run.parent} ({run.relation})",
        "User Input": contract_text(run, "input"),
        "Task": contract_text(run, "task"),
        "Context": contract_text(run, "context"),
        "Mode": contract_text(run, "input_mode"),
        "Budget": contract_text(run, "budget"),
        "Tools": contract_text(run, "tools"),
        "Inherited": ", ".join(run.inherited),
    }
    return [(label, preview(text)) for label, text in items.items() if text]


def _given(**fields: object) -> Object:
    return {name: value for name, value in fields.items() if value is not None}


def _snapshot(trace: Trace, terms: RunStarted, steps: Steps) -> Object:
    run = trace.run
    return {
        "header": {
            "agentName": agent_name(run),
            "displayTitle": f"{agent_name(run)} Evidence",
            "roleDisplay": run.role or "-",
            "modelLabel": run.model or "-",
            "toolsetNames": [],
            "selectedToolNames": _allowed_tools(terms),
        },
        "status": _status(run),
        "requestSummary": [
            {"label": label, "value": text, "title": text} for label, text in request_summary(trace)
        ],
        "statusHistory": _status_history(run),
        "recentTools": (_recent_tool(step) for step in steps() if step.kind == "tool"),
        "startedAt": instant(run.started_at),
        "updatedAt": instant(run.updated_at),
        "evidenceFile": _evidence_file(run),
    }


def _allowed_tools(terms: RunStarted) -> list[str]:
    tools = terms.tools or Tools()
    blocked = set(tools.block or ())
    return [name for name in tools.allow or () if name not in blocked]


def _status(run: RunView) -> Object:
    if run.stop_reason is None:
        return {"phase": "warning" if run.state == "lost" else "running", "message": run.state}
    if run.stop_reason == "completed":
        phase, message = "completed", "completed"
    else:
        phase, message = ("error", "failed") if run.stop_reason in _FAILURES else ("warning", "incomplete")
    return _given(phase=phase, message=message, detail=preview(summary_text(run)) or None)


def _status_history(run: RunView) -> list[Object]:
    moments: list[tuple[str, Object]] = [(run.started_at, {"phase": "running", "message": "starting"})]
    if run.cancel:
        moments.append((run.cancel.requested_at, {"phase": "running", "message": "cancel requested"}))
    if run.state in ("stopped", "lost"):
        moments.append((run.updated_at, _status(run)))
    return [
        {"id": f"status-{number}", **status, "occurredAt": instant(time)}
        for number, (time, status) in enumerate(moments, 1)
    ]


def _evidence_file(run: RunView) -> Object:
    if run.trace_file is None:
        return {"status": "idle"}
    return {
        "status": "ready" if run.stopped_at else "writing",
        "fileName": PurePosixPath(run.trace_file).name,
        "requestedBy": "tool-input",
        "outputMode": OUTPUT_MODE,
    }


def _recent_tool(step: Step) -> Object:
    return _given(
        callId=f"step-{step.number}",
        toolName=step.name,
        phase=_TOOL_RESULTS_AND_PHASES[step.status][1],
        input=_arguments(step),
        elapsedMs=step.elapsed_ms,
        occurredAt=instant(step.time),
    )


def _arguments(step: Step) -> Raw | Object | None:
    """The panel takes an object of named arguments."""
    text = step.text("input")
    if step.input is not UNSET and len(step.input) <= MAX_PREVIEW_CHARS and bytes(step.input)[:1] == b"{":
        return step.input
    return None if text is None else {"input": preview(text)}


def _result(trace: Trace, terms: RunStarted, steps: Steps) -> Object:
    run = trace.run
    return _given(
        request=_request(trace, terms),
        outputMode=OUTPUT_MODE if run.trace_file else None,
        stopReason=run.stop_reason,
        completionClaim=run.completion_claim,
        traceStatus=run.trace_status,
        finalSummary=summary_text(run),
        allowedToolNames=_allowed_tools(terms),
        steps=(_step(step) for step in steps() if step.kind != "tool"),
        toolCalls=(_tool_call(step) for step in steps() if step.kind == "tool"),
        expectedButMissing=[
            {"kind": "step" if item.kind == "step" else "toolCall", "label": item.label}
            | {"reason": item.reason or ""}
            for item in run.missing
        ],
        validationIssues=[],
        opaqueDelegations=[],
        usage=_usage(run.usage),
        elapsedMs=elapsed_ms(run.started_at, run.updated_at),
        evidenceFile=_evidence_file(run),
        **_lineage(trace),
        **_cancellation(run),
    ) | {"model": _model(run.model)}


def _model(name: str | None) -> Object | None:
    return {"vendor": "", "family": name, "id": name, "version": ""} if name else None


def _request(trace: Trace, terms: RunStarted) -> Object:
    run, task = trace.run, contract_text(trace.run, "task")
    budget, tools, expects = terms.budget or Budget(), terms.tools or Tools(), terms.expects or Expects()
    return _given(
        userInput=contract_text(run, "input"),
        parentTask=task,
        parentFrame=task,
        parentTracePath=trace.parent and trace.parent.path,
        inputMode=terms.input_mode,
        validationMode=terms.validation_mode,
        agentRole={"name": run.role} if run.role else None,
        modelSelector={"id": run.model} if run.model else None,
        budgetPolicy=_given(maxIterations=budget.max_steps or None, maxToolCalls=budget.max_tool_calls)
        or None,
        allowedToolNames=tools.allow,
        blockedToolNames=tools.block,
        parentExpectations=_given(expectedSteps=expects.steps, expectedToolFamilies=expects.tools) or None,
        carriedContext=_given(priorTurnsSummary=contract_text(run, "context")) or None,
        wrapperPolicy={"name": "attestream", "closureMode": "bounded-summary"},
    )


def _step(step: Step) -> Object:
    output = step.text("output")
    return _given(
        id=f"step-{step.number}", intent=step.name, status=step.status, note=output and preview(output)
    )


def _tool_call(step: Step) -> Object:
    output = step.text("output")
    return _given(
        callId=f"step-{step.number}",
        toolName=step.name,
        argsSummary=preview(step.text("input") or ""),
        result=_TOOL_RESULTS_AND_PHASES[step.status][0],
        note="The run stopped before this call had a result." if step.status == "attempted" else None,
        output=None if output is None else {"kind": "text", "summary": preview(output)},
    )


def _usage(usage: UsageTotals) -> Object:
    if not (usage.input_tokens or usage.output_tokens):
        return {"provenance": "unavailable", "note": "No step reported its tokens."}
    return {
        "provenance": "exact",
        "promptTokens": usage.input_tokens,
        "completionTokens": usage.output_tokens,
        "totalTokens": usage.input_tokens + usage.output_tokens,
    }


def _lineage(trace: Trace) -> Object:
    run, link = trace.run, trace.parent
    own = _given(lineageLabel=run.label, lineageDepth=run.label and run.label.count("-") + 1)
    if link is None or link.path is None:
        return own
    return own | _given(
        continuedFromParent=run.relation == "continues",
        parentTracePath=link.path,
        parentTraceChecksumSha256=link.checksum,
    )


def _cancellation(run: RunView) -> Object:
    if run.cancel is None or run.stop_reason != "user_cancelled":
        return {}
    return {
        "stoppedBy": "host" if run.cancel.by == "host" else "user",
        "stopSource": run.cancel.via if run.cancel.via in ("traceable-panel", "host-cancel") else "unknown",
        "stopRequestedAt": instant(run.cancel.requested_at),
    }
