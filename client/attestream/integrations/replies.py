"""Recorded replies and results, ready for a framework to make its own objects of."""

import json
import re
from bisect import bisect_right
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from attestream.integrations.activity import as_data
from attestream.rerunning.answers import Answer, Obstacle
from attestream.rerunning.record import RecordedCall
from attestream.rerunning.restoring import restored, return_type
from attestream_contracts.masking import mask
from attestream_contracts.messages.message import Message, ToolCall, expanded, may_be_json

MAX_CALLS_SEARCHED = 1000
"""After a call, for what became of its output."""

_VERBATIM = "verbatim"
_PIECE = re.compile(r"\s*\S+|\s+")


class Reply(NamedTuple):
    text: str
    data: Any
    reasoning: str | None
    tool_calls: list[ToolCall]
    finish_reason: str | None
    input_tokens: int
    output_tokens: int

    @property
    def pieces(self) -> list[str]:
        """A stream's own pieces are not recorded, so it is streamed word by word."""
        return _PIECE.findall(self.text)


def with_verbatim(messages: list[dict[str, Any]], said: str | None) -> list[dict[str, Any]]:
    """A message shows JSON as its value, from which the text that the code was given cannot be made again."""
    [message, *others] = messages or [{"role": "assistant", "text": ""}]
    if others or not said or said == message["text"] or not may_be_json(said):
        return messages
    if mask(message) != message:  # a secret is known by its key, which escapes in the text could hide
        return messages
    return [message | {_VERBATIM: said}]


def reply_of(answer: Answer) -> Reply:
    """Raises the recorded failure, if there is one."""
    answer.raise_if_failed()
    answer.check_whole()
    try:
        [message] = msgspec.convert(answer.output or [{"role": "assistant", "text": ""}], list[Message])
    except (msgspec.ValidationError, ValueError):
        raise answer.refuse(Obstacle("wrong_type", "its output is not one message")) from None
    if message.media:
        raise answer.refuse(Obstacle("cut_short", f"the {message.media[0]} in its reply was not recorded"))
    text = message.text if message.data is None else json.dumps(message.data, ensure_ascii=False)
    text = answer.output[0].get(_VERBATIM, text) if answer.output else text
    inputs = {
        call.fields.get("tool_call_id"): call.fields.get("input") for call in _calls_after(answer, message)
    }
    calls = [
        ToolCall(
            call.name,
            _unexpanded(call.arguments or {}, inputs.get(call.id or "")),
            call.id or f"call_{place}",
        )
        for place, call in enumerate(message.tool_calls)
    ]
    tokens = (answer.usage.get(name) or 0 for name in ("input_tokens", "output_tokens"))
    return Reply(text, message.data, message.reasoning, calls, message.finish_reason, *tokens)


def arguments_as_text(call: ToolCall) -> str:
    return call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments)


def _calls_after(answer: Answer, message: Message | None = None) -> list[RecordedCall]:
    if message and not message.tool_calls:
        return []
    start = bisect_right(answer.run.calls, answer.call.number, key=lambda call: call.number)
    return answer.run.calls[start : start + MAX_CALLS_SEARCHED]


def _unexpanded(value: Any, exact: Any) -> Any:
    """A message shows JSON inside a string as its value. `exact` may still have the string."""
    if isinstance(exact, str) and isinstance(value, dict | list):
        return exact if as_data(expanded(exact)) == value else value
    if isinstance(value, dict) and isinstance(exact, dict):
        return {name: _unexpanded(item, exact.get(name)) for name, item in value.items()}
    if isinstance(value, list) and isinstance(exact, list) and len(value) == len(exact):
        return list(map(_unexpanded, value, exact))
    return value


def result_of(answer: Answer, function: object) -> Any:
    """A tool's result: of its declared type if it can be, and else as plain data."""
    answer.raise_if_failed(function)
    with suppress(Exception):
        return restored(answer.output, return_type(function))
    return answer.output


def as_the_model_saw(answer: Answer, result: object) -> Any:
    """A framework that gives the model `str(result)` must get a result whose text is the same."""
    if isinstance(result, str) or not (call_id := answer.call.fields.get("tool_call_id")):
        return result
    requests = (call.fields.get("input") for call in _calls_after(answer) if call.kind == "model")
    for request in islice(requests, 8):
        for message in reversed(request) if isinstance(request, list) else ():
            if isinstance(message, dict) and message.get("tool_call_id") == call_id:
                is_same = "data" in message or "media" in message or message.get("text") == str(result)
                return result if is_same else message.get("text")
    return result
