"""OTLP's log records as events. Only GenAI's are taken: they hold the messages of the span that they name."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import raw
from attestream_contracts.log.kind import Event
from attestream_contracts.messages.reading import CLAUDE_CODE_ANSWER
from attestream_contracts.spans.conventions.content import field_of
from attestream_contracts.spans.conventions.endings import ending_of_output
from attestream_contracts.spans.conventions.seen import DETAILS_EVENT, Seen, as_object, text_in
from attestream_contracts.spans.decide import SPAN_SOURCE
from attestream_services.formats.otlp.wire import (
    TOO_DEEP,
    Batch,
    Link,
    Nanoseconds,
    Object,
    Value,
    convert,
    invalid,
    present,
    safe,
    time_of,
)


class LogRecord(Link, frozen=True):
    time_unix_nano: Nanoseconds = 0
    observed_time_unix_nano: Nanoseconds = 0
    event_name: str = ""
    body: Value = Value()


class OrdinaryLog(Refused):
    """No fault of its sender's, whose one exporter may send all that it logs."""


def log_events(
    batches: Iterable[Batch], parse: Callable[[Any], object] = lambda record: record
) -> Iterator[Event | Refused]:
    """Why records have no event, and then an event for each span and instant that the others have.

    An event's id outlives an erasure, so it is not made of content, which alone tells such records apart.
    """
    instants: dict[tuple[str, str, int], Object] = {}
    records = (record for batch in batches for _, records in batch.scopes for record in records)
    for number, given in enumerate(records, 1):
        try:
            key, parts = _read(convert(parse(given), LogRecord))
        except Refused as refusal:
            yield type(refusal)(refusal.code, f"log record {number}: {refusal}")
        except RecursionError:
            yield invalid(f"log record {number}: {TOO_DEEP}")
        else:
            fields = instants.setdefault(key, {})
            for field, part in parts.items():
                fields.setdefault(field, {"events": []})["events"].append(part)
    yield from (_event(*key, fields) for key, fields in instants.items())


def _read(record: LogRecord) -> tuple[tuple[str, str, int], Object]:
    """Its span and its instant, and what it adds to `input`, `output` and `attributes`."""
    attributes = record.masked()
    name = record.event_name or text_in(attributes, "event.name") or ""
    if not _is_genai(name, attributes):
        raise OrdinaryLog(Code.INVALID_DATA, "it is no GenAI event, and other logs are not kept")
    if len(ids := record.ids()) < 2:
        raise invalid(
            f"{quoted(name)} lacks its traceId or its spanId; record the call in a span, and export both"
        )
    whole = safe(present(name=name or DETAILS_EVENT, attributes=attributes, body=record.body.plain()))
    key = ids["trace_id"], ids["span_id"], record.time_unix_nano or record.observed_time_unix_nano
    return key, {side: whole} if (side := field_of(name)) else _by_side(whole)


def _is_genai(name: str, attributes: Object) -> bool:
    if name == CLAUDE_CODE_ANSWER:  # it also asks models for titles and the like, which answer no prompt
        return (text_in(attributes, "query_source") or "").startswith(("sdk", "repl_main_thread", "agent:"))
    return name.startswith("gen_ai.") or any(
        key.startswith("gen_ai.") and field_of(key) for key in attributes
    )


def _by_side(whole: Object) -> Object:
    """The details event holds both sides, among its attributes or in its body."""
    sides: Object = {}
    for holder in (as_object(whole.get("attributes")), as_object(whole.get("body"))):
        for key in list(holder):
            if side := field_of(key):
                sides.setdefault(side, {"name": whole["name"], "attributes": {}})["attributes"][key] = (
                    holder.pop(key)
                )
    return sides | {"attributes": whole}


def _event(trace_id: str, span_id: str, nanoseconds: int, fields: Object) -> Event:
    others = fields.get("attributes", {"events": ()})["events"]
    attributes = {key: value for each in others for key, value in as_object(each.get("attributes")).items()}
    ending = ending_of_output(Seen({"name": "", "output": fields.get("output"), "attributes": attributes}))
    data = {"trace_id": trace_id, "span_id": span_id} | present(ending=ending) | fields
    time = raw(time_of(nanoseconds)) if nanoseconds else UNSET
    return Event("otel.log", f"otel/{trace_id}", raw(data), f"{span_id}-{nanoseconds}", SPAN_SOURCE, time)


def next_id(event: Event) -> Event:
    """For log records whose id others of the same instant have taken, in an earlier request."""
    instant, _, number = str(event.id).partition(".")
    return replace(event, id=f"{instant}.{int(number or 0) + 1}")
