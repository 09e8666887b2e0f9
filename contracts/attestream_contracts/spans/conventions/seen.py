"""A span as the conventions see it."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from attestream_contracts.messages.message import Message
from attestream_contracts.messages.reading import messages_in

Object = dict[str, Any]

MAX_FIELD_CHARS = 1000
"""Of a name that becomes a field. A field cannot be an attachment, so a long one could cost the span."""
DETAILS_EVENT = "gen_ai.client.inference.operation.details"
_PLACEHOLDERS = ("__REDACTED__", "<REDACTED>", "<elided>", "StopEvent(")
"""For hidden content, and LlamaIndex's for a workflow's result."""


def real(messages: list[Message]) -> list[Message]:
    return [each for each in messages if each.tool_calls or not each.text.startswith(_PLACEHOLDERS)]


def as_object(value: object) -> Object:
    return value if isinstance(value, dict) else {}


def text_in(attributes: Object, *keys: str) -> str | None:
    for key in keys:
        if key in attributes and type(value := attributes[key]) in (str, int) and value != "":
            return str(value)[:MAX_FIELD_CHARS]
    return None


class Seen:
    """`fields` are an `otel.span`'s, as plain values. Each convention adds to them, or corrects them."""

    def __init__(self, fields: Object) -> None:
        self.fields, self.name, self.output = fields, fields["name"], fields.get("output")
        self.attributes = as_object(fields.get("attributes"))
        self.otel = as_object(self.attributes.get("otel"))
        self.scope = text_in(as_object(self.otel.get("scope")), "name") or ""
        for details in self.events(DETAILS_EVENT):
            self.attributes = details | self.attributes
        self.families = {key.partition(".")[0] for key in self.attributes}
        """The first part of each attribute's name. A convention that has none here reads no further."""

    @property
    def kind(self) -> str:
        return self.fields.get("kind") or "other"

    @cached_property
    def said(self) -> list[Message]:
        return real(messages_in(self.output, "assistant", self.attributes))

    def text(self, *keys: str) -> str | None:
        return text_in(self.attributes, *keys)

    def events(self, name: str) -> Iterator[Object]:
        """The attributes of each."""
        for event in events if isinstance(events := self.otel.get("events"), list) else ():
            if as_object(event).get("name") == name:
                yield as_object(event.get("attributes"))

    def note(self, **fields: object) -> None:
        """What is None says nothing, so an earlier convention's value stays."""
        for name, value in fields.items():
            if value is not None:
                self.fields[name] = value

    def label(self, name: str, value: str | None) -> None:
        if value:
            self.fields["labels"] = {name: value} | self.fields.get("labels", {})
