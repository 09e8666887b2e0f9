"""OpenTelemetry spans and logs in JSON: one request, an array of them, or the collector's JSON Lines."""

import re

from attestream_contracts.errors import Refused
from attestream_contracts.log.kind import Event
from attestream_contracts.text import count
from attestream_services.formats.importers.reading import Problem, Reading, Source
from attestream_services.formats.otlp.logs import OrdinaryLog, log_events, next_id
from attestream_services.formats.otlp.spans import span_events
from attestream_services.formats.otlp.wire import json_batches
from attestream_services.formats.saved import numbered_values

_RESOURCES = re.compile(rb'"resource_?(?:[sS]pans|[lL]ogs)"\s*:\s*\[')
_SCOPES = re.compile(rb'"(?:scope|instrumentationLibrary)Spans"\s*:\s*\[')
_LOGS = re.compile(rb'"resource_?[lL]ogs"\s*:')


def recognises(source: Source) -> bool:
    return bool(_RESOURCES.search(source.content) or _SCOPES.search(source.content))


def read(source: Source) -> Reading:
    """A span, a log record or a line that cannot be read costs only itself."""
    events: list[Event] = []
    lines: dict[str | None, int] = {}
    problems: list[Problem] = []
    logged: dict[tuple[str, str | None], Event] = {}
    empty = ordinary = 0
    for line, request in numbered_values(source.content):
        items = _converted(request)
        empty += not items
        for item in items:
            if isinstance(item, OrdinaryLog):
                ordinary += 1
            elif isinstance(item, Refused):
                problems.append(Problem(f"the request at line {line}: {item}", line))
            else:
                while item.type == "otel.log" and logged.setdefault((item.subject, item.id), item) != item:
                    item = next_id(item)
                events.append(item)
                lines[item.id] = line
    notes = [f"skipped {empty} with no span or log record, such as metrics"] if empty else []
    notes += [f"skipped {count(ordinary, 'log record')} of other kinds than GenAI's"] if ordinary else []
    return Reading(events=events, masked=True, lines=lines, notes=notes, left_out=problems)


def _converted(request: bytes) -> list[Event | Refused]:
    try:
        if _LOGS.search(request):
            return list(log_events(json_batches(request, "logs")))
        return list(span_events(json_batches(request)))
    except Refused as refusal:
        return [refusal]
