"""Works out the fields of an `otel.span` from its content, once, when it is recorded."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import islice

import msgspec

from attestream_contracts.jsontext import decode_typed, encode, raw, without_nulls
from attestream_contracts.log.entry import Record
from attestream_contracts.log.kind import Submission
from attestream_contracts.log.subjects import is_name
from attestream_contracts.messages.message import plain
from attestream_contracts.runs.usage import usage_of_span
from attestream_contracts.spans.conventions import endings, frameworks, langgraph, standard
from attestream_contracts.spans.conventions.content import take_content
from attestream_contracts.spans.conventions.seen import MAX_FIELD_CHARS, Object, Seen, as_object, text_in
from attestream_contracts.spans.events import OtelSpan

CONVENTIONS = 2
"""The first release wrote no version."""
MAX_LABELS = 100
"""Of one span. Further ones stay among its attributes."""

_LABEL = "attestream.label."
_CONTENT_FIELDS = ("input", "output", "attributes")


def read_conventions(fields: Object) -> None:
    """Adds to the fields of a span, which are plain values, all that its content says of it."""
    span = Seen(fields)
    resource = as_object(span.otel.get("resource"))
    usage = usage_of_span(span.attributes)
    span.note(usage=usage and msgspec.to_builtins(usage), error_type=endings.error_type(span))
    span.note(service=text_in(resource, "service.name"), conventions=CONVENTIONS)
    for read in (standard.read, *frameworks.READERS, langgraph.read):
        read(span)
    _read_own(span, resource | span.attributes)
    if not fields.get("ending") and span.kind in ("model", "agent") and not fields.get("aside"):
        span.note(ending=endings.ending_of_output(span))
    span.note(kind=span.kind, ending=endings.ending_of_exception(span))


def _read_own(span: Seen, attributes: Object) -> None:
    """attestream's own attributes, on the span or its resource, and those that become labels."""
    span.label("user", text_in(attributes, "user.id", "enduser.id"))
    span.label("conversation", span.fields.get("conversation") or text_in(attributes, "session.id"))
    if not any(key.startswith("attestream.") for key in attributes):
        return
    keys = islice((key for key in attributes if key.startswith(_LABEL) and key != _LABEL), MAX_LABELS)
    given = {key.removeprefix(_LABEL)[:MAX_FIELD_CHARS]: _label_text(attributes[key]) for key in keys}
    labels = span.fields.get("labels", {}) | {name: value for name, value in given.items() if value}
    span.note(labels=labels or None, recorded=attributes.get("attestream.recorded") is True or None)
    if (run := text_in(attributes, "attestream.run")) and is_name(run):
        span.note(run=run)
    with suppress(ValueError, TypeError, OverflowError):
        if 0 < (lease_s := float(attributes.get("attestream.lease_s", 0))) <= 10**9:
            span.note(lease_s=lease_s)


def _label_text(value: object) -> str | None:
    if isinstance(value, bool | int | float):
        return encode(value).decode()
    return value[:MAX_FIELD_CHARS] if isinstance(value, str) else None


def as_read_now(record: Record, span: OtelSpan) -> OtelSpan:
    """A span of the first release is read again. Its content is in its entry, where no erasure changes it."""
    if span.conventions or record.entry.format > 1:
        return span
    content = {name: getattr(span, name) for name in _CONTENT_FIELDS}
    return msgspec.json.decode(encode(_read_again(span, content)), type=OtelSpan)


def read_if_unread(sent: Submission) -> None:
    """A span that is sent as a plain event gets the fields that it lacks. Those that it gives stand."""
    if isinstance(span := sent.event, OtelSpan) and not span.conventions:
        fields = _read_again(span, sent.inline | sent.detached)
        derived = {
            name: raw(value) for name, value in fields.items() if value and name not in _CONTENT_FIELDS
        }
        sent.inline = sent.inline | derived | without_nulls(sent.inline)
        sent.encoded = encode(sent.inline)
        sent.event = decode_typed(sent.encoded, OtelSpan)


def _read_again(span: OtelSpan, stored: Mapping[str, object]) -> Object:
    content = {name: value for name in _CONTENT_FIELDS if (value := plain(stored.get(name))) is not None}
    bare = msgspec.structs.replace(span, **dict.fromkeys(_CONTENT_FIELDS, msgspec.UNSET))
    attributes = dict(as_object(content.get("attributes")))
    fields: Object = take_content(attributes, []) | content | msgspec.to_builtins(bare)
    fields["remote_parent"] = is_entry_point(as_object(attributes.get("otel")).get("kind"))
    read_conventions(fields)
    return fields


def is_entry_point(span_kind: object) -> bool:
    """Stands in for the flag that says that a parent is remote, which older exporters do not set."""
    return span_kind in ("server", "consumer")
