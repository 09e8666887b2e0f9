"""Which attributes and events hold a prompt or a result."""

import re
from functools import lru_cache

from attestream_contracts.spans.conventions.seen import DETAILS_EVENT, MAX_FIELD_CHARS, Object, as_object

_CONTENT = {
    "input": re.compile(
        r"gen_ai\.(?:input\.messages|system_instructions|prompt(?:\.\d.*)?|tool\.(?:call\.arguments|args)"
        r"|retrieval\.query\.text|content\.prompt|(?:system|user|assistant|tool)\.message)"
        r"|input\.value|llm\.(?:input_messages|prompts|prompt_template\.variables)(?:\..*)?"
        r"|gcp\.vertex\.agent\.(?:llm_request|tool_call_args)|traceloop\.entity\.input|mlflow\.spanInputs"
        r"|ai\.(?:prompt(?:\.messages)?|toolCall\.(?:args|input))|user_prompt|tool_(?:arguments|input)"
        r"|full_command"
    ),
    "output": re.compile(
        r"gen_ai\.(?:output(?:\.messages)?|completion(?:\.\d.*)?|tool\.call\.result|retrieval\.documents"
        r"|content\.completion|choice)"
        r"|output\.value|(?:llm\.(?:output_messages|choices)|retrieval\.documents)(?:\..*)?"
        r"|gcp\.vertex\.agent\.(?:llm_response|tool_response)|traceloop\.entity\.output|mlflow\.spanOutputs"
        r"|ai\.(?:response\.(?:text|object|toolCalls|reasoning)|toolCall\.(?:result|output))"
        r"|final_result|tool_response|response\.model_output|tool\.output|assistant_response"
    ),
}
_NEED_THEIR_NAMES = {"ai.response.toolCalls", "ai.response.reasoning"}
"""Alone and unnamed, these would read as an answer."""


def field_of(name: object) -> str | None:
    return _field_of_name(name[:MAX_FIELD_CHARS]) if isinstance(name, str) else None


@lru_cache(maxsize=1024)
def _field_of_name(name: str) -> str | None:
    return next((field for field, names in _CONTENT.items() if names.fullmatch(name)), None)


def take_content(attributes: Object, events: list[Object]) -> Object:
    """Move prompts and results out, so that keeping `input` and `output` private covers them."""
    found: dict[str, Object] = {field: {} for field in _CONTENT}
    details = (as_object(event.get("attributes")) for event in events if event.get("name") == DETAILS_EVENT)
    for holder in (attributes, *details):
        for key in list(holder):
            if (field := field_of(key)) and key not in found[field]:
                found[field][key] = holder.pop(key)
    given, events[:] = list(events), []
    for event in given:
        field = field_of(event.get("name"))
        (found[field].setdefault("events", []) if field else events).append(event)
    return {field: _unwrapped(held) for field, held in found.items() if held}


def _unwrapped(held: Object) -> object:
    return next(iter(held.values())) if len(held) == 1 and _NEED_THEIR_NAMES.isdisjoint(held) else held
