"""The runs and steps of an OpenTelemetry trace, as readers see them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import msgspec
from msgspec import UNSET, Raw
from msgspec.structs import astuple, replace

from attestream_contracts.errors import quoted
from attestream_contracts.jsontext import raw, text_of, without_nulls
from attestream_contracts.log.data import Attachment
from attestream_contracts.log.entry import Record
from attestream_contracts.messages.message import Message, answer_of, plain
from attestream_contracts.messages.reading import messages_in
from attestream_contracts.runs.failures import FAILURES
from attestream_contracts.runs.fold import MAX_MODELS_OF_A_RUN
from attestream_contracts.runs.outcome import StopReason
from attestream_contracts.runs.shown_steps import with_price
from attestream_contracts.runs.views import NULL, Reported, RunView, StepView
from attestream_contracts.spans.conventions.endings import error_message
from attestream_contracts.spans.conventions.langgraph import given_answer
from attestream_contracts.spans.conventions.reading import as_read_now
from attestream_contracts.spans.conventions.seen import Seen, real
from attestream_contracts.spans.events import OtelLog, OtelSpan
from attestream_contracts.spans.fold import RecordedTrace, SpanRun, Trace
from attestream_contracts.spans.logs import with_logs
from attestream_contracts.spans.outline import Outline
from attestream_contracts.spans.placed import NO_AGENT, Placed
from attestream_contracts.spans.verdict import Verdict
from attestream_contracts.text import shorten, smart_truncate
from attestream_contracts.times import elapsed_ms

MAX_SUMMARY_CHARS = 700
MAX_ERROR_CHARS = 500
MAX_PROMPT_LEVELS = 8
"""Of sub-agents, through which a run that has no prompt of its own looks for one."""

_STEP_FIELDS = ("input", "output", "attributes", "parent_span_id")
_CONTENT = ("input", "output", "attributes")
_WITH_A_RESULT = ("completed", "budget_exhausted", "unknown")


class Content(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a run may show of a span beyond its outline. A prompt or an answer is text or a structure."""

    prompt: Raw = NULL
    answer: Raw = NULL
    error: str | None = None
    attachments: dict[str, Attachment] = {}
    """Under the names that `RunView` has for the span's input and output."""


def content_of(record: Record, span: OtelSpan, outline: Outline) -> Content:
    error = _error_of(span) if outline.failed else None
    begins_a_run = outline.parent is None or outline.remote_parent or outline.kind == "agent"
    may_be_a_graph = outline.kind == "other" and outline.ending is not None
    if not (begins_a_run or may_be_a_graph or outline.kind == "model"):
        return Content(error=error)
    span, attachments = as_read_now(record, span), record.notes.attachments
    span = replace(
        span, **{name: value for name, value in (record.attached or {}).items() if name in _CONTENT}
    )
    attached = {"input": attachments.get("input"), "result": attachments.get("output")}
    asked = [each for each in real(messages_in(span.input, "user", span.attributes)) if each.role == "user"]
    said = real(messages_in(span.output, "assistant", span.attributes))
    answer = given_answer(plain(span.output)) if outline.ending == "completed" else None
    return Content(
        next((_as_said(each) for each in reversed(asked) if each.text), NULL),
        raw(answer) if answer is not None else _as_said(said[-1]) if answer_of(said) else NULL,
        error,
        {name: attachment for name, attachment in attached.items() if attachment},
    )


def content_of_log(record: Record, log: OtelLog) -> Content:
    sides = {"input": log.input, "output": log.output, **(record.attached or {})}
    asked = [each for each in real(messages_in(sides["input"], "user")) if each.role == "user" and each.text]
    said = real(messages_in(sides["output"], "assistant"))
    return Content(_as_said(asked[-1]) if asked else NULL, _as_said(said[-1]) if answer_of(said) else NULL)


def with_logged(own: Content, logged: Sequence[Content]) -> Content:
    """What a span does not say itself, the last of its log records that says it does."""
    latest = (own, *reversed(logged))
    prompt = next((each.prompt for each in latest if each.prompt != NULL), NULL)
    return replace(
        own, prompt=prompt, answer=next((each.answer for each in latest if each.answer != NULL), NULL)
    )


def _as_said(message: Message) -> Raw:
    return raw(message.text if message.data is None else message.data)


def _error_of(span: OtelSpan) -> str | None:
    message = error_message(Seen({"name": span.name, "attributes": plain(span.attributes)}))
    return message and shorten(message, MAX_ERROR_CHARS)


def run_view(trace: Trace, run: SpanRun, content: Callable[[Placed], Content]) -> RunView:
    first, last = (run.own or trace.first(NO_AGENT, "start"), run.own or trace.last(NO_AGENT, "end"))
    assert first
    assert last
    own, counts = run.own.span if run.own else None, run.counts
    callers = filter(None, (trace.first(run.owner, f"model {model}") for model in counts.models))
    first_calls = sorted(callers, key=lambda each: each.span.order)
    models = [each.span.model or "" for each in first_calls]
    trace_id = {"trace_id": run.trace_id}  # it comes first, and no span's label replaces it
    labels = trace_id | {"service": first.span.service} | run.labels | trace_id
    view = RunView(
        id=run.id,
        chain=f"otel/{run.trace_id}",
        state="lost" if run.lost else "open",
        started_at=first.span.start,
        updated_at=last.span.end,
        role=own.name if own else None,
        model=(own and own.model) or next(iter(models), None),
        labels={key: value for key, value in labels.items() if value},
        parent=run.parent,
        relation="spawned" if run.parent else None,
        attachments=content(run.own).attachments if run.own else {},
        step_count=run.step_count,
        has_failed_step=run.failed_steps > 0 or UNSET,
        usage=counts.spent.totals(),
        usage_by_model={name: counts.spent_by_model[name].totals() for name in models[:MAX_MODELS_OF_A_RUN]},
        flags=run.flags,
    )
    # A turn may be a wrapper, whose messages are on the call within it.
    call = next((each for each in first_calls if not (each.span.aside or each.inside.aside)), None)
    turn, *inner = islice(_first_turns(trace, run.owner), MAX_PROMPT_LEVELS)
    prompt = _prompt([content(each).prompt for each in (run.own, turn, call) if each])
    if prompt == NULL:
        prompt = _prompt([content(each).prompt for each in inner if each])
    named = {"input": prompt, "role": raw(view.role), "model": raw(view.model)}
    view.contract = without_nulls(named)
    if run.verdict and (outcome := run.outcome):
        view.updated_at = max(view.updated_at, run.verdict.until)
        view.state, view.stopped_at = "stopped", view.updated_at
        view.stop_reason, view.completion_claim, view.trace_status = astuple(outcome)
        view.reported = Reported(
            _in_words(own, outcome.stop_reason), "complete" if run.claim == "complete" else None
        )
        failed = (each.span.error_type for each in (run.verdict.by, run.verdict.step) if each and each.failed)
        view.error_type = next(filter(None, failed), None) if outcome.stop_reason in FAILURES else None
        view.result = _result(trace, run.own, run.verdict, content)
        view.summary = _explanation(run.verdict, content) or _beginning(view.result)
    return view


def _first_turns(trace: Trace, owner: str) -> Iterator[Placed | None]:
    """A run's first turn, and while that is a sub-agent, the first turn of that."""
    yield (turn := trace.first(owner, "turn"))
    while turn and turn.is_agent:
        yield (turn := trace.first(turn.span.id, "turn"))


def _in_words(own: Outline | None, reason: StopReason) -> str:
    """From which the ledger reads the same reason, should the run's trace file be imported."""
    if own and own.failed and reason == "error":
        return f"span failed with status {own.status}"
    if own and own.status != "error" and reason == "completed":
        return f"span finished with status {own.status}"
    return reason


def _is_text(value: Raw) -> bool:
    return bytes(value).startswith(b'"')


def _prompt(prompts: list[Raw]) -> Raw:
    """The run's own if it is a text, or an object of one text. Else its first turn's, before a state."""
    for prompt in prompts:
        value = plain(prompt)
        if isinstance(value, dict) and len(value) == 1:
            (value,) = value.values()
        if isinstance(value, str):
            return raw(value)
    return next((prompt for prompt in prompts if prompt != NULL), NULL)


def _result(trace: Trace, own: Placed | None, verdict: Verdict, content: Callable[[Placed], Content]) -> Raw:
    """A run's own answer comes first, since it may have reworked what the model said."""
    by, own_answer = verdict.by, content(own).answer if own else NULL
    if verdict.reason not in _WITH_A_RESULT or (own and own.failed) or (by and by.failed):
        return NULL
    said = content(by).answer if by else NULL
    if (
        said == NULL
        and by
        and (wrapper := trace.tree.get(by.above))
        and wrapper.span.kind == by.span.kind == "model"
    ):
        said = content(wrapper).answer
    if verdict.reason != "completed":
        is_cut_off = verdict.reason == "budget_exhausted" and by and (by.is_agent or by.span.kind == "model")
        return said if is_cut_off else NULL
    answers = [own_answer, said]
    return next((each for each in (*filter(_is_text, answers), *reversed(answers)) if each != NULL), NULL)


def _explanation(verdict: Verdict, content: Callable[[Placed], Content]) -> str | None:
    """The error, in its own words if they are kept, and the step at which the run ended."""
    failed = [each for each in (verdict.by, verdict.step) if each and each.failed]
    failed.sort(key=lambda each: content(each).error is None)
    described = (_describe(each.span.error_type, content(each).error) for each in failed)
    error = next(filter(None, described), None)
    return f"{error or verdict.reason} (at step {quoted(verdict.step.span.name)})" if verdict.step else error


def _describe(error_type: str | None, message: str | None) -> str | None:
    if error_type and message and not message.startswith(error_type.rpartition(".")[2]):
        return f"{error_type}: {message}"
    return message or error_type


def _beginning(result: Raw) -> str | None:
    return smart_truncate(text_of(result), MAX_SUMMARY_CHARS) if _is_text(result) else None


def step_view(number: int, step: Placed, last_turn: str, record: Record, logs: Sequence[Record]) -> StepView:
    span, fields, event = step.span, without_nulls(record.fields()), record.event
    assert isinstance(event, OtelSpan)
    event = as_read_now(record, event)
    error = {"error_type": span.error_type, "error": _error_of(event)} if span.failed else {}
    usage = with_price(raw(step.usage), step.price) if step.price else step.usage
    given = {"model": span.model, "usage": usage, "ending": span.ending, **error}
    derived = {
        "name": span.name,
        "step_id": span.id,
        **{name: value for name, value in given.items() if value is not None},
        "elapsed_ms": elapsed_ms(span.start, span.end),
        "number": number,
        "kind": step.kind,
        "status": step.status(last_turn),
        "seq": record.entry.seq,
        "time": span.start,
        "updated_at": span.end,
        "flags": step.flags,
        "attachments": record.notes.attachments,
        **({"erased": record.erased} if record.erased else {}),
    }
    fields |= {name: value for name in ("input", "output") if (value := getattr(event, name)) is not UNSET}
    kept = {name: fields[name] for name in _STEP_FIELDS if name in fields}
    view = {name: raw(value) for name, value in derived.items()} | kept
    return with_logs(view, logs) if logs else view


class RecordedRun:
    """One run, with its steps, from the entries of its trace's chain."""

    def __init__(self, trace: RecordedTrace, run: SpanRun) -> None:
        self._trace, self._run = trace, run
        self.view = run_view(trace, run, self._content)

    def _content(self, placed: Placed) -> Content:
        record = self._trace.records[placed.span.id]
        assert isinstance(record.event, OtelSpan)
        logs = self._trace.logs.get(placed.span.id, ())
        logged = [content_of_log(each, each.event) for each in logs if isinstance(each.event, OtelLog)]
        return with_logged(content_of(record, record.event, placed.span), logged)

    @property
    def parent_started_at(self) -> str | None:
        parent = self._trace.runs.get(self._run.parent or "")
        return RecordedRun(self._trace, parent).view.started_at if parent else None

    def steps(self, after: int = 0) -> Iterator[StepView]:
        left_out, last_turn = self._run.not_a_step, self._trace.last_turn(self._run.owner)
        steps = enumerate((each for each in self._trace.spans(self._run) if each.span is not left_out), 1)
        for number, step in islice(steps, after, None):
            yield step_view(
                number,
                step,
                last_turn,
                self._trace.records[step.span.id],
                self._trace.logs.get(step.span.id, ()),
            )


def recorded_run(records: Iterable[Record], run_id: str) -> RecordedRun | None:
    trace = RecordedTrace(records)
    run = trace.runs.get(trace.leads_to(run_id) or "")
    return RecordedRun(trace, run) if run else None
