"""Messages out of what a step or a span holds.

A span's `input` or `output` is the value of one attribute, or an object of several by their names, with the
span's events under `events`. Each function takes a field as stored or as plain values, and never raises.
"""

import re
from collections.abc import Iterator
from typing import Any, Literal

from attestream_contracts.messages.message import (
    Message,
    Speaker,
    expanded,
    may_be_json,
    plain,
    unpacked,
    unquoted,
)
from attestream_contracts.messages.providers import (
    Object,
    any_messages,
    finished,
    first,
    joined,
    known_messages,
    message_from,
    result_of,
)

Side = Literal["user", "assistant"]
"""Who speaks where a value names nobody: the user in an input, and the assistant in an output."""

# Where conventions keep each side, the most exact first. A list may be flattened: `name.0.role`.
_ATTRIBUTES: dict[Side, tuple[str, ...]] = {
    "user": (
        *("gen_ai.input.messages", "ai.prompt.messages", "llm.input_messages", "gen_ai.prompt", "ai.prompt"),
        *("gcp.vertex.agent.llm_request", "llm.prompts", "input.value", "traceloop.entity.input"),
        *("mlflow.spanInputs", "user_prompt", "gen_ai.retrieval.query.text"),
    ),
    "assistant": (
        *(
            "gen_ai.output.messages",
            "llm.output_messages",
            "gen_ai.completion",
            "gcp.vertex.agent.llm_response",
        ),
        *("llm.choices", "output.value", "traceloop.entity.output", "mlflow.spanOutputs", "gen_ai.output"),
        *("ai.response.text", "ai.response.object", "final_result", "response.model_output"),
    ),
}
_TOOL_ATTRIBUTES: dict[Side, tuple[str, ...]] = {
    "user": (
        *("gen_ai.tool.call.arguments", "gen_ai.tool.args", "ai.toolCall.args", "ai.toolCall.input"),
        *("gcp.vertex.agent.tool_call_args", "tool_arguments", "tool_input", "full_command", "input.value"),
        *("traceloop.entity.input", "mlflow.spanInputs", "file_path"),
    ),
    "assistant": (
        *("gen_ai.tool.call.result", "ai.toolCall.result", "ai.toolCall.output", "tool_response"),
        *("gcp.vertex.agent.tool_response", "output.value", "traceloop.entity.output", "mlflow.spanOutputs"),
    ),
}
_CALL_IDS = ("gen_ai.tool.call.id", "ai.toolCall.id", "tool_call.id", "tool.id", "tool_use_id")
_INSTRUCTIONS = "gen_ai.system_instructions"
_VERCEL_CALLS, _VERCEL_REASONING = "ai.response.toolCalls", "ai.response.reasoning"
_PREFIXES = (
    *("gen_ai.", "llm.", "ai.prompt", "ai.response.", "ai.toolCall.", "gcp.vertex.", "traceloop."),
    *("mlflow.", "input.value", "output.value", "retrieval.documents"),
)
_EVENT_ROLES: dict[str, Speaker] = {
    "gen_ai.system.message": "system",
    "gen_ai.user.message": "user",
    "gen_ai.assistant.message": "assistant",
    "gen_ai.tool.message": "tool",
}
_CHOICE = "gen_ai.choice"
CLAUDE_CODE_ANSWER, _CLAUDE_CODE_RESULT = "assistant_response", "tool.output"
# The events in which Strands and Claude Code record a tool's arguments and result, and the field of each.
_TOOL_EVENTS: dict[Side, tuple[tuple[str, str], ...]] = {
    "user": (("gen_ai.tool.message", "content"),),
    "assistant": ((_CHOICE, "message"), (_CLAUDE_CODE_RESULT, "content"), (_CLAUDE_CODE_RESULT, "output")),
}
_FLATTENED_WRAPPERS = {"message", "message_content", "tool_call", "prompt", "completion"}
_MAX_FLATTENED_LEVELS = 12
_STARTS = {
    "user": (*_ATTRIBUTES["user"], _INSTRUCTIONS),
    "assistant": (*_ATTRIBUTES["assistant"], _VERCEL_CALLS, _VERCEL_REASONING),
}
_FLATTENED = re.compile(r"\.\d")


def messages_in(content: object, side: Side, attributes: object = None) -> list[Message]:
    """The messages of an input or an output. A span's other `attributes` are read if it has none."""
    value = plain(content)
    if isinstance(value, str) and value and not may_be_json(value):
        return [Message(side, value)]
    if value is None:
        found = []
    elif (named := _by_name(value)) is None:
        found = any_messages(
            unquoted(value), "system" if side == "user" and _is_instructions(value) else side
        )
    else:
        found = _in_attributes(named, side)
    return found or _in_attributes(_with_events(attributes), side)


def arguments_in(content: object, attributes: object = None) -> Any:
    """What a tool was called with, or None."""
    return expanded(_tool_value(content, "user", attributes))


def result_in(content: object, attributes: object = None) -> Message | None:
    """What a tool returned."""
    value = _tool_value(content, "assistant", attributes)
    return None if value is None else result_of(value)


def call_id_in(attributes: object) -> str | None:
    """The id that the model gave to the call of a tool's span."""
    return found if isinstance(found := first(_with_events(attributes), _CALL_IDS), str) else None


def errors_in(attributes: object) -> Iterator[str]:
    """What a span says of its errors: the messages of its exceptions, its status and its attributes."""
    named = _with_events(attributes)
    said = [fields.get("exception.message") for name, fields in _events(named) if name == "exception"]
    said.append(rest.get("status_message") if isinstance(rest := named.get("otel"), dict) else None)
    said += named.get("error.message"), named.get("error")
    return (text for text in said if isinstance(text, str) and text)


def _tool_value(content: object, side: Side, attributes: object) -> Any:
    value = plain(content)
    named = _with_events(attributes) if value is None else _by_name(value)
    if named is None:
        return unquoted(value)
    in_events = (
        fields[key]
        for name, fields in _events(named)
        for event, key in _TOOL_EVENTS[side]
        if name == event and key in fields
    )
    found = first(named, _TOOL_ATTRIBUTES[side])
    return unquoted(next(in_events, None) if found is None else found)


def _is_instructions(value: Any) -> bool:
    """A span's only input is stored without its name. GenAI's parts outside any message are instructions."""
    parts = unpacked(value)
    return isinstance(parts, list) and all(
        isinstance(part, dict) and part.keys() == {"type", "content"} and part["type"] == "text"
        for part in parts
    )


def _by_name(value: Any) -> Object | None:
    """The attributes that a value is, if it is not the value of a single one."""
    if isinstance(value, list):
        value = {"events": value}
    if not isinstance(value, dict):
        return None
    events = [name for name, _ in _events(value)]
    is_claude_codes = CLAUDE_CODE_ANSWER in events or _CLAUDE_CODE_RESULT in events
    return value if is_claude_codes or any(name.startswith(_PREFIXES) for name in (*value, *events)) else None


def _with_events(attributes: object) -> Object:
    if not isinstance(named := plain(attributes), dict):
        return {}
    rest = named.get("otel")
    return named | {"events": rest.get("events")} if isinstance(rest, dict) else named


def _events(named: Object) -> Iterator[tuple[str, Object]]:
    """Span events and log records, each with its attributes and its body as one object."""
    for event in events if isinstance(events := named.get("events"), list) else ():
        if isinstance(event, dict) and isinstance(name := event.get("name"), str):
            held = (unpacked(event.get("attributes")), unpacked(event.get("body")))
            yield name, {key: value for each in held if isinstance(each, dict) for key, value in each.items()}


def _in_attributes(named: Object, side: Side) -> list[Message]:
    events = list(_events(named))
    for _, fields in events:  # the details event has the attributes that a span would have
        named = fields | named
    named = {key: value for key, value in named.items() if key.startswith(_STARTS[side])}
    if not (named or events):
        return []
    given = {_FLATTENED.split(key, 1)[0] for key in named}
    values = [
        found for name in _ATTRIBUTES[side] if name in given and (found := _value(named, name)) is not None
    ]
    # Instrumentations say the same thing twice, and a limit on attributes may have cut either short.
    versions = [_in_events(events, side), *(known_messages(value, side) or [] for value in values)]
    found = max(versions, key=lambda each: (len(each), bool(each and each[-1].finish_reason)))
    found = found or next(filter(None, (any_messages(unquoted(value), side) for value in values)), [])
    if side == "assistant":
        rest = {"tool_calls": named.get(_VERCEL_CALLS), "reasoning": named.get(_VERCEL_REASONING)}
        return joined([*found, *message_from(rest, side)])
    if _INSTRUCTIONS in named and not any(message.role == "system" for message in found):
        return message_from({"content": named[_INSTRUCTIONS]}, "system") + found
    return found


def _in_events(events: list[tuple[str, Object]], side: Side) -> list[Message]:
    found: list[Message] = []
    for name, fields in events:
        if side == "user" and name in _EVENT_ROLES:
            whole = fields.get("content")  # Google's records hold a whole message there
            message = whole if isinstance(whole, dict) and "parts" in whole else fields
            found += message_from(message, _EVENT_ROLES[name])
        elif side == "assistant" and name == _CHOICE:
            said, reason = unpacked(first(fields, ("message", "content"))), fields.get("finish_reason")
            is_message = isinstance(said, dict) and said.keys() & {"role", "content", "tool_calls"}
            reply = message_from(said if is_message else {"content": said}, side)
            found += finished(reply, reason if isinstance(reason, str) else None)
        elif side == "assistant" and name == CLAUDE_CODE_ANSWER:
            found += message_from({"content": fields.get("response")}, side)
    return found


def _value(named: Object, name: str) -> Any:
    """An attribute, or the list that was flattened under its name."""
    tree: Object = {}
    prefix = f"{name}."
    for key, value in named.items():
        if key.startswith(prefix) and key[len(prefix) : len(prefix) + 1].isdecimal():
            steps = key[len(prefix) :].split(".", _MAX_FLATTENED_LEVELS)
            *path, last = (step for step in steps if step not in _FLATTENED_WRAPPERS)
            branch = tree
            for step in path:
                if not isinstance(branch.get(step), dict):
                    branch[step] = {}
                branch = branch[step]
            branch[last] = value
    if not tree:
        return named.get(name)
    speaker = "user" if name in _ATTRIBUTES["user"] else "assistant"
    items = _with_lists(tree)
    return [{"role": speaker} | item if isinstance(item, dict) else item for item in items]


def _with_lists(tree: Any) -> Any:
    if not isinstance(tree, dict) or not tree:
        return tree
    if all(key[:1].isdecimal() for key in tree):
        return [_with_lists(tree[key]) for key in sorted(tree, key=lambda key: (len(key), key))]
    return {key: _with_lists(value) for key, value in tree.items()}
