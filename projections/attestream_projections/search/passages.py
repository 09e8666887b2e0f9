"""The texts of an entry that a search reads: prompts, answers, tools' arguments and results, and errors."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import UNSET, Raw

from attestream_contracts.log.data import Json
from attestream_contracts.log.entry import Record
from attestream_contracts.messages.message import Message, expanded, plain, written_out
from attestream_contracts.messages.providers import known_messages
from attestream_contracts.messages.reading import Side, arguments_in, errors_in, messages_in, result_in
from attestream_contracts.runs.events import RunStarted, RunStep, RunStopped
from attestream_contracts.spans.conventions.reading import as_read_now
from attestream_contracts.spans.events import OtelLog, OtelSpan

_decode_text = msgspec.json.Decoder(str).decode
_PACKED = ("{", "[", '"', " ", "\n")


class Passages(NamedTuple):
    history: list[str]
    """What a model was sent, which its next call is likely to repeat."""
    other: list[str]


class _Failure(msgspec.Struct):
    error: Json = UNSET


def passages_of(record: Record[Any]) -> Passages:
    history: list[str] = []
    other: Iterable[str] = ()
    match event := record.event:
        case RunStep() if (event.kind or record.notes.kind) == "model":
            history = _texts(event.input, "user") if event.input is not UNSET else []
            other = [*_texts(event.output, "assistant"), *_error(record)]
        case RunStep():
            other = [_as_data(event.input), _as_data(event.output), *_error(record)]
        case RunStarted():
            given = {"input": event.input, "task": event.task, "context": event.context}
            fields = (record.notes.inherited.get(name, value) for name, value in given.items())
            other = [text for value in fields if value is not UNSET for text in texts_in(value, "user")]
        case RunStopped():
            in_words = [event.reason] if " " in event.reason else []
            other = [
                _as_data(event.summary),
                *texts_in(event.result, "assistant"),
                *in_words,
                *_error(record),
            ]
        case OtelSpan():
            history = list(_of_span(as_read_now(record, event)))
        case OtelLog():
            history = _said([*messages_in(event.input, "user"), *messages_in(event.output, "assistant")])
    return Passages(history, [text for text in other if text])


def _bare_text(value: Json) -> str | None:
    """Most fields are one plain string, and that needs none of the reading that follows."""
    if isinstance(value, Raw) and memoryview(value)[0] == ord('"'):
        text = _decode_text(value)
        return None if text.startswith(_PACKED) else text
    return "" if value is UNSET else None


def _as_data(value: Json) -> str:
    text = _bare_text(value)
    return written_out(expanded(plain(value))) if text is None else text


def _texts(value: Json, side: Side) -> list[str]:
    text = _bare_text(value)
    return _said(messages_in(value, side)) if text is None else [text]


def texts_in(value: Json, side: Side) -> list[str]:
    """An agent's state can hold other things beside its messages."""
    if (text := _bare_text(value)) is not None:
        return [text]
    state = plain(value)
    texts = _said(messages_in(state, side))
    if isinstance(state, dict) and "role" not in state and known_messages(state, side):
        texts += (text for member in state.values() for text in _said(messages_in(member, side)))
    return list(dict.fromkeys(texts))


def _said(messages: Iterable[Message | None]) -> list[str]:
    texts: list[str | None] = []
    for message in filter(None, messages):
        texts += (message.text, message.reasoning, *(written_out(it.arguments) for it in message.tool_calls))
    return [text for text in texts if text]


def _error(record: Record[Any]) -> list[str]:
    data = bytes(record.entry.data)
    return [_as_data(msgspec.json.decode(data, type=_Failure).error)] if b'"error"' in data else []


def _of_span(span: OtelSpan) -> Iterator[str]:
    attributes = plain(span.attributes)
    if span.kind == "tool":
        yield written_out(arguments_in(span.input, attributes))
        yield from _said([result_in(span.output, attributes)])
    else:
        # A graph's nodes each hold its whole state. What they add is at its end.
        newest = slice(-1 if span.kind in (None, "other") and span.parent_span_id else 0, None)
        yield from _said(messages_in(span.input, "user", attributes)[newest])
        yield from _said(messages_in(span.output, "assistant", attributes)[newest])
    yield span.error_type or ""
    yield from errors_in(attributes)
