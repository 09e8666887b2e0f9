"""A message, and the plain values that it is made from."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Raw

from attestream_contracts.jsontext import editable, nests_deeper, whole_characters
from attestream_contracts.limits import MAX_NESTING_LEVELS

Speaker = Literal["system", "user", "assistant", "tool"]

_decode = msgspec.json.Decoder(float_hook=Raw).decode  # a fraction keeps its digits


class ToolCall(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    arguments: Any = None
    id: str | None = None


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    """One turn. A tool's result is a message of its own, with the role `tool`."""

    role: Speaker
    text: str
    """Empty where the message only calls tools. Never JSON: structured content is written out as lines."""
    data: Any = None
    """The content itself, where it is an object or an array."""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    """The tool that a result is from."""
    failed: bool = False
    reasoning: str | None = None
    media: tuple[str, ...] = ()
    """The types of the parts that are not text, such as `image`."""
    finish_reason: str | None = None
    """In the provider's own word."""


def prompt_of(messages: Sequence[Message]) -> str | None:
    """What the user said last. Anything before that is the conversation's history."""
    return next((each.text for each in reversed(messages) if each.role == "user" and each.text), None)


def answer_of(messages: Sequence[Message]) -> str | None:
    """The last message, if it is the assistant's and calls no tool."""
    last = messages[-1] if messages else None
    return last.text or None if last and last.role == "assistant" and not last.tool_calls else None


def plain(value: object) -> Any:
    """A stored field as plain values; None if it is absent. Values that are plain already pass through."""
    if not isinstance(value, Raw):
        return None if value is UNSET else value
    try:
        return _decode(value)
    except msgspec.DecodeError:  # a number too long to convert, or half of a character
        return editable(whole_characters(bytes(value).decode()))


def may_be_json(text: str) -> bool:
    return text.lstrip()[:1] in ("{", "[", '"')


def unpacked(value: Any) -> Any:
    """The object or array that a string holds as JSON, however often encoded. Anything else as it is."""
    if not isinstance(value, str) or not may_be_json(value):
        return value
    text = whole_characters(value).encode(errors="replace")
    if nests_deeper(text, MAX_NESTING_LEVELS):
        return value
    try:
        inner = unpacked(_decode(text))
    except msgspec.DecodeError:
        return value
    return value if isinstance(inner, str) else inner


def unquoted(value: Any) -> Any:
    """As `unpacked`, for a value that its convention always encodes: a string too loses its quotes."""
    value = unpacked(value)
    if isinstance(value, str) and value.startswith('"'):
        try:
            return _decode(value.encode(errors="replace"))
        except msgspec.DecodeError:
            pass
    return value


def expanded(value: Any, levels: int = MAX_NESTING_LEVELS) -> Any:
    """With no JSON left inside a string, at any level."""
    value = unpacked(value)
    if not isinstance(value, dict | list):
        return value
    if not levels:  # only JSON within JSON gets this deep
        return "…"
    if isinstance(value, dict):
        return {name: expanded(member, levels - 1) for name, member in value.items()}
    return [expanded(item, levels - 1) for item in value]


def written_out(value: Any) -> str:
    """A value for people: an object's members as lines of `name: value`, and a lone text as itself."""
    if isinstance(value, dict) and len(value) == 1 and isinstance(only := next(iter(value.values())), str):
        return only
    return "\n".join(_lines(value, ""))


def _lines(value: Any, name: str) -> Iterator[str]:
    # A line has only the nearest name, once, so the text grows no faster than the value.
    if isinstance(value, dict | list):
        if name and value:
            yield f"{name}:"
        members = value.items() if isinstance(value, dict) else (("", item) for item in value)
        for inner, member in members:
            yield from _lines(member, inner)
    elif value is not None:
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        yield f"{name}: {text}" if name else text


def message_of(role: Speaker, content: Any, **fields: Any) -> Message:
    """A message whose whole content is one value, of any type."""
    content = expanded(content)
    if isinstance(content, str):
        return Message(role, content, **fields)
    return Message(
        role, written_out(content), content if isinstance(content, dict | list) else None, **fields
    )
