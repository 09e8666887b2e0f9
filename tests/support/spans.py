"""Spans as OTLP/JSON has them. A span's id is its number in hex, and by default it starts at that second."""

import json

from attestream_contracts.jsontext import encode
from attestream_services.formats.otlp.spans import span_events
from attestream_services.formats.otlp.wire import json_batches

TRACE = "0af7651916cd43dd8448eb211c80319c"
OK, ERROR = {"code": 1}, {"code": 2}

_BEGINNING_NS = 1_779_444_000 * 10**9


def run_id(agent=None):
    return f"otel-{TRACE}" if agent is None else f"otel-{TRACE}-{agent:016x}"


def _value(value):
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(_value, value))}}
    if isinstance(value, dict):
        return {"kvlistValue": {"values": pairs(value)}}
    return {
        {str: "stringValue", bool: "boolValue", int: "intValue", float: "doubleValue"}[type(value)]: value
    }


def pairs(attributes):
    return [{"key": key, "value": _value(value)} for key, value in attributes.items()]


def span(number, parent=None, attributes=None, start=None, lasts=30, **fields):
    start_ns = _BEGINNING_NS + (number if start is None else start) * 10**9
    return {
        "traceId": TRACE,
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": f"span {number}",
        "startTimeUnixNano": str(start_ns),
        "endTimeUnixNano": str(start_ns + lasts * 10**9),
        "attributes": pairs(attributes or {}),
    } | fields


def tokens(count):
    return {"gen_ai.usage.input_tokens": count} if count else {}


def agent(number, parent=None, name="planner", attributes=None, **fields):
    meaning = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
    return span(number, parent, meaning | (attributes or {}), **fields)


def chat(number, parent=None, used=0, attributes=None, **fields):
    meaning = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "small"}
    return span(number, parent, meaning | tokens(used) | (attributes or {}), **fields)


def answer(number, parent=None, finish="stop", text="Sleet.", **fields):
    said = {"gen_ai.response.finish_reasons": [finish], "output.value": text}
    return chat(number, parent, attributes=said | fields.pop("attributes", {}), **fields)


def tool(number, parent=None, attributes=None, **fields):
    meaning = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "grep"}
    return span(number, parent, meaning | (attributes or {}), **fields)


def raised(error_type, message="", status=ERROR):
    """The fields of a span that an exception left."""
    said = pairs({"exception.type": error_type, "exception.message": message})
    return {"events": [{"name": "exception", "attributes": said}], "status": status}


def request(*spans, scope=""):
    resource = {"attributes": pairs({"service.name": "checkout"})}
    return {
        "resourceSpans": [
            {"resource": resource, "scopeSpans": [{"scope": {"name": scope}, "spans": list(spans)}]}
        ]
    }


def log_record(span, name, body=None, at=1, attributes=None):
    ids = {"traceId": TRACE, "spanId": f"{span:016x}", "observedTimeUnixNano": str(_BEGINNING_NS + at)}
    return ids | {
        "eventName": name,
        "body": _value(body) if body else {},
        "attributes": pairs(attributes or {}),
    }


def logs_request(*records):
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": list(records)}]}]}


def converted(document):
    """The event, or the refusal, of each span of a request."""
    return list(span_events(json_batches(json.dumps(document).encode())))


def events(*spans, scope=""):
    return [json.loads(encode(event)) for event in converted(request(*spans, scope=scope))]
