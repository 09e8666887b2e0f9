"""A run, from the SDK, from spans or imported, as the messages of a conversation."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from attestream_contracts.jsontext import encode, is_null
from attestream_contracts.limits import MAX_PAGE_BYTES
from attestream_contracts.messages.message import Message, ToolCall, message_of, plain
from attestream_contracts.messages.reading import arguments_in, call_id_in, errors_in, messages_in, result_in
from attestream_contracts.messages.transcript import ModelCall, ToolUse, Transcript
from attestream_contracts.runs.fold import NOT_RUN
from attestream_contracts.runs.views import RunView, StepView
from attestream_contracts.spans.decide import trace_of_run
from attestream_contracts.text import smart_truncate


class Turn(Message, frozen=True, kw_only=True):
    """A message, with where it was first recorded. One that is a run's own input or result has no `step`."""

    run: str
    step: int | None = None
    time: str
    truncated: bool = False
    """It was larger than a page. Its step, or its run, has the whole."""


class MessagePage(msgspec.Struct, frozen=True):
    """Messages, oldest first. There are more for as long as there is a `next`, even after an empty page."""

    messages: list[Turn]
    next: str | None


def _turns(messages: Iterable[Message], run: RunView, step: StepView | None, time: str) -> Iterator[Turn]:
    number = plain(step["number"]) if step else None
    return (_within_a_page(Turn(**asdict(each), run=run.id, step=number, time=time)) for each in messages)


def _within_a_page(turn: Turn) -> Turn:
    if len(encode(turn)) <= MAX_PAGE_BYTES:
        return turn
    text = smart_truncate(turn.text, MAX_PAGE_BYTES // 8)  # a character takes up to six bytes
    calls = tuple(replace(call, arguments=None) for call in turn.tool_calls)
    return replace(turn, text=text, data=None, reasoning=None, tool_calls=calls, truncated=True)


def _call_of(run: RunView, step: StepView) -> ModelCall | ToolUse | None:
    kind, given, output = plain(step["kind"]), step.get("input"), step.get("output")
    # An Amplifier session holds each prompt and its answer in a step for the iteration.
    is_iteration = "imported" in step and str(plain(step.get("name"))).startswith("iteration")
    if plain(step["status"]) in NOT_RUN or (kind == "note" and not is_iteration):
        return None
    is_span = trace_of_run(run.id) is not None
    attributes = plain(step.get("attributes")) if is_span else None
    if kind != "tool":
        return ModelCall(messages_in(given, "user", attributes), messages_in(output, "assistant", attributes))
    result = result_in(output, attributes)
    if plain(step["status"]) == "failed":
        error = next(errors_in(attributes), None) or plain(step.get("error")) or plain(step.get("error_type"))
        result = replace(result or message_of("tool", _in_words(error)), failed=True)
    call_id = call_id_in(attributes) if is_span else plain(step.get("step_id"))
    call_id = (result and result.tool_call_id) or call_id
    return ToolUse(ToolCall(plain(step["name"]), arguments_in(given, attributes), call_id), result)


def _in_words(error: Any) -> Any:
    """The SDK describes an exception by its type and its message."""
    return error["message"] if isinstance(error, dict) and error.get("message") else error


def opening(transcript: Transcript, run: RunView, steps: Sequence[StepView]) -> Iterator[Turn]:
    """The run's prompt and its first steps.

    The first call to a model says it better than what came before: it has the instructions and the earlier
    turns ahead of the prompt, and, in a resumed run, the reply that asked for the tools that ran first.
    """
    calls = [(step, call) for step in steps if (call := _call_of(run, step))]
    place = next((place for place, (_, call) in enumerate(calls) if isinstance(call, ModelCall)), 0)
    sent = first.sent if calls and isinstance(first := calls[place][1], ModelCall) else ()
    given = [run.contract[name] for name in ("input", "task") if name in run.contract]
    if transcript.count and "input" in run.inherited:
        given = [run.contract["task"]] if "task" in run.contract and "task" not in run.inherited else []
    prompt = [message for value in given for message in messages_in(value, "user")]
    texts = {message.text for message in sent}
    ahead: Sequence[Message]
    if any(message.text not in texts for message in prompt):
        ahead = [*(message for message in sent if message.role == "system"), *prompt]
    else:
        ahead = _before_results(sent) if place else ()
    yield from _turns(transcript.prompt(ahead), run, None, run.started_at)
    for step, call in calls:
        yield from _take(transcript, run, step, call)


def _before_results(sent: Sequence[Message]) -> Sequence[Message]:
    end = len(sent)
    while end and sent[end - 1].role == "tool":
        end -= 1
    return sent[:end]


def following(transcript: Transcript, run: RunView, steps: Iterable[StepView]) -> Iterator[Turn]:
    for step in steps:
        if call := _call_of(run, step):
            yield from _take(transcript, run, step, call)


def _take(transcript: Transcript, run: RunView, step: StepView, call: ModelCall | ToolUse) -> Iterator[Turn]:
    began, ended = plain(step["time"]), plain(step["updated_at"])
    if isinstance(call, ModelCall):
        yield from _turns(transcript.prompt(call.sent), run, step, began)
        yield from _turns(transcript.reply(call.reply), run, step, ended)
    else:
        for message in transcript.tool(call):
            yield from _turns([message], run, step, ended if message.role == "tool" else began)


def closing(transcript: Transcript, run: RunView) -> Iterator[Turn]:
    """The run's result, or the summary of a run that completed and has answered in no other way."""
    if run.stopped_at is None:
        return
    answer: Message | None = None
    if not is_null(run.result):
        result = plain(run.result)
        if not (isinstance(result, dict) and "error" in result and run.stop_reason != "completed"):
            answer = next(reversed(messages_in(result, "assistant")), None)
    elif run.summary and run.stop_reason == "completed" and not transcript.is_answered:
        answer = message_of("assistant", run.summary)
    if answer and answer.role == "assistant" and answer.text:
        yield from _turns(transcript.ending(answer), run, None, run.stopped_at)
