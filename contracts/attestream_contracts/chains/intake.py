"""Reading a request's events, and checking each for everything that needs no history."""

import re
from base64 import b64decode
from difflib import get_close_matches
from functools import lru_cache

import msgspec
from msgspec import UNSET, Raw

from attestream_contracts import jsontext
from attestream_contracts.chains.kinds import EVENT_TYPES, EXTENSION, event_type, kind_of
from attestream_contracts.chains.privacy import check_private_fields
from attestream_contracts.errors import Code, Refused, cause_of, quoted
from attestream_contracts.limits import KIB, MAX_EVENT_FIELDS, MAX_INLINE_FIELD_BYTES, MAX_MESSAGE_BYTES
from attestream_contracts.log.attachments import fields_to_attach
from attestream_contracts.log.data import NOTES_KEY
from attestream_contracts.log.kind import DEFAULT_SOURCE, Event, EventType, Kind, Submission
from attestream_contracts.log.subjects import NAME_RULE, ChainName, chain_name, is_name
from attestream_contracts.namespaces.events import NamespaceConfigured
from attestream_contracts.times import parse_time

_EXTENSION_NAME = re.compile("[a-z0-9]+")
_EXTENSION_VALUE = re.compile(rb'"|true|false|-?[0-9]+\Z')


class _Payload(msgspec.Struct):
    data: Raw = Raw()
    data_base64: Raw = Raw()


class _Envelope(Event, frozen=True, gc=False):
    data: dict[str, Raw] | None = None  # type: ignore[assignment]


_ENVELOPE = msgspec.json.Decoder(_Envelope)


def read_submission(namespace: str, text: bytes, fallback_id: str) -> Submission:
    envelope, cloudevent = _read_envelope(jsontext.compact(text))
    if envelope.traceparent is not None:
        cloudevent["traceparent"] = jsontext.raw(envelope.traceparent)
    chain, known, kind = _destination(namespace, envelope.subject, envelope.type)
    if "data" in cloudevent and known is not EXTENSION:  # wrapped, it would pass for an event with no fields
        message = f"the data of {envelope.type} must be a JSON object; send it as application/json"
        raise Refused(Code.INVALID_DATA, message)
    inline, detached = envelope.data or {}, {}
    if NOTES_KEY in inline:
        raise Refused(Code.RESERVED_FIELD, f"only the ledger writes data.{NOTES_KEY}; leave it out")
    if envelope.private or len(text) > MAX_INLINE_FIELD_BYTES:
        leaving = fields_to_attach(inline, envelope.private or (), known)
        detached = {name: inline.pop(name) for name in sorted(leaving)}
    encoded = jsontext.encode(inline)
    try:
        event = jsontext.decode_typed(encoded, known.data)
    except msgspec.ValidationError as error:
        cause = cause_of(str(error).replace("`$.", "`data."))
        raise Refused(Code.INVALID_DATA, f"{envelope.type}: {cause}; correct it and send it again") from None
    time = (
        None
        if envelope.time is UNSET or jsontext.is_null(envelope.time)
        else parse_time(jsontext.text_of(envelope.time))
    )
    event_id, source = envelope.id or "", envelope.source or ""
    sent = Submission(
        chain, envelope.type, event_id, source, time, event, inline, encoded, detached, cloudevent
    )
    if envelope.private is not None:
        sent.private = tuple(dict.fromkeys(envelope.private))
    if detached:
        sent.large = frozenset(detached).difference(envelope.private or ())
    for check in kind.checks:
        check(sent)
    if isinstance(event, NamespaceConfigured):  # it names fields of every kind, so no one kind can check it
        check_private_fields(event.changes.private_fields or ())
    sent.id, sent.source = sent.id or fallback_id, sent.source or DEFAULT_SOURCE
    return sent


def _read_envelope(text: bytes) -> tuple[_Envelope, dict[str, Raw]]:
    """Only a CloudEvent may have further keys: in a plain event, one is a misspelling."""
    if len(text) > MAX_EVENT_FIELDS and text.startswith(b"{"):
        _check_size(text)
    try:
        envelope = _ENVELOPE.decode(text)
    except msgspec.ValidationError as error:
        if _is_cloudevent(text) and (unwrapped := _unwrap(text))[0] != text:
            return _read_envelope(unwrapped[0])[0], unwrapped[1]
        raise _malformed(error) from None
    if not (envelope.id is None or is_name(envelope.id)):
        raise _no_name("id")
    if not (envelope.source is None or is_name(envelope.source)):
        raise _no_name("source")
    return envelope, {}


def _no_name(field: str) -> Refused:
    return Refused(Code.INVALID_EVENT, f"the event's {field} must be {NAME_RULE}")


def _malformed(error: msgspec.ValidationError) -> Refused:
    if str(error).endswith("at `$.data`"):
        return Refused(Code.INVALID_DATA, 'data must be an object; wrap the value as {"value": …}')
    return Refused(
        Code.INVALID_EVENT,
        f"{cause_of(error)}; an event is an object with type, subject and data, "
        "and may have id, source, time and private",
    )


def _check_size(text: bytes) -> None:
    """Before it is decoded, which for millions of small keys or names would take gigabytes."""
    payload = msgspec.json.decode(text, type=_Payload)
    if len(text) - len(payload.data) - len(payload.data_base64) > MAX_MESSAGE_BYTES:
        raise Refused(
            Code.TOO_LARGE,
            f"an event is limited to {MAX_MESSAGE_BYTES // KIB} KiB outside its data; move the rest there",
        )
    if (data := bytes(payload.data)).startswith(b"{") and jsontext.has_more_members(data, MAX_EVENT_FIELDS):
        raise Refused(
            Code.TOO_LARGE, f"data is limited to {MAX_EVENT_FIELDS:,} fields; gather them under one key"
        )


@lru_cache(maxsize=4096)
def _destination(namespace: str, subject: str, name: str) -> tuple[ChainName, EventType, Kind]:
    """The chain that an event of this type is for, if that chain takes it."""
    if not is_name(name):
        raise _no_name("type")
    chain, known = chain_name(namespace, subject), event_type(name)
    if known is None:
        guess = "".join(f"did you mean {match!r}? " for match in get_close_matches(name, EVENT_TYPES, 1))
        raise Refused(
            Code.UNKNOWN_TYPE, f"unknown type {quoted(name)}; {guess}a type of your own begins with 'x.'"
        )
    if known.kind and chain.kind not in (known.kind, known.also_on):
        raise Refused(
            Code.WRONG_CHAIN, f"{name} belongs on a subject {known.kind}/<id>, not on {quoted(chain.subject)}"
        )
    return chain, known, kind_of(chain)


def _is_cloudevent(event: bytes) -> bool:
    """`event` is valid JSON on one line."""
    may_be = b'"specversion"' in event and event.startswith(b"{")
    return may_be and "specversion" in jsontext.without_nulls(jsontext.decode_fields(event))


def is_json_type(content_type: str) -> bool:
    return content_type.partition(";")[0].strip().lower().endswith(("/json", "+json"))


def _unwrap(event: bytes) -> tuple[bytes, dict[str, Raw]]:
    """The plain event, and the other attributes. Where `data` had to be wrapped, they say in which key."""
    fields = jsontext.without_nulls(jsontext.decode_fields(event))
    attributes, plain_names = {}, Event.__struct_fields__
    content_type = fields.pop("datacontenttype", None)
    if content_type is not None and jsontext.text_of(content_type) != "application/json":
        attributes["datacontenttype"] = _checked("datacontenttype", content_type)
    if key := _settle_data(fields, content_type is not None and is_json_type(jsontext.text_of(content_type))):
        attributes["data"] = jsontext.raw(key)
    if "private" in fields and bytes(fields["private"]).startswith(b'"'):  # an attribute cannot be a list
        fields["private"] = jsontext.raw(jsontext.text_of(fields["private"]).replace(",", " ").split())
    attributes |= {name: _checked(name, value) for name, value in fields.items() if name not in plain_names}
    return jsontext.encode({name: value for name, value in fields.items() if name in plain_names}), attributes


def _checked(name: str, value: Raw) -> Raw:
    if not (_EXTENSION_NAME.fullmatch(name) and _EXTENSION_VALUE.match(bytes(value))):
        raise Refused(
            Code.INVALID_EVENT,
            f"{quoted(name)} is no CloudEvents attribute, whose name has only a-z and 0-9 and whose value "
            "is a string, a boolean or an integer; check its spelling, or move it into data",
        )
    return value


def _settle_data(fields: dict[str, Raw], is_json: bool) -> str | None:
    """Make `data` an object. Gives the key under which it had to be put."""
    key = "value"
    if "data_base64" in fields:
        if "data" in fields:
            raise Refused(Code.INVALID_EVENT, "the event has both data and data_base64; send one of them")
        encoded = fields.pop("data_base64")
        content = _decoded(encoded)
        key, fields["data"] = (key, Raw(jsontext.compact(content))) if is_json else ("data_base64", encoded)
    if "data" not in fields or bytes(fields["data"]).startswith(b"{"):
        return None
    fields["data"] = jsontext.raw({key: fields["data"]})
    return key


def _decoded(encoded: Raw) -> bytes:
    try:
        return b64decode(msgspec.json.decode(encoded, type=str), validate=True)
    except ValueError:
        raise Refused(Code.INVALID_EVENT, "data_base64 is not Base64; correct it, or send data") from None
