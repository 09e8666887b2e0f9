"""Steps as CSV. Each column has one type, and no input or output makes a line long."""

import json

from attestream_contracts.jsontext import encode
from attestream_contracts.runs.views import RunView, StepView
from attestream_contracts.text import shorten
from attestream_services.formats.exporters.table import line_of, utc

MAX_ERROR_CHARS = 500

_OF_THE_STEP = ("number", "step_id", "name", "kind", "status", "model", "error_type")
_TOKENS = ("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens")
COLUMNS = (
    *("run", "role", *_OF_THE_STEP, "error", "started_at", "updated_at", "elapsed_ms"),
    *(*_TOKENS, "cost_usd", "flags", "labels"),
)
HEADER = f"{','.join(COLUMNS)}\r\n".encode()


def row(run: RunView, step: StepView) -> bytes:
    def field(name: str) -> object:
        return json.loads(bytes(step[name])) if name in step else None

    usage, error, flags = field("usage"), field("error"), field("flags")
    usage = usage if isinstance(usage, dict) else {}
    error = error.get("message") if isinstance(error, dict) else error
    cells = {
        **{name: field(name) for name in _OF_THE_STEP},
        **{name: usage.get(name) for name in _TOKENS},
        "run": run.id,
        "role": run.role,
        "error_type": stated if isinstance(stated := field("error_type"), str) else None,
        "error": shorten(error, MAX_ERROR_CHARS) if isinstance(error, str) else None,
        "started_at": utc(str(field("time"))),
        "updated_at": utc(str(field("updated_at"))),
        "elapsed_ms": _fraction(field("elapsed_ms")),
        "cost_usd": _fraction(usage.get("cost_usd")),
        "flags": " ".join(flags) if isinstance(flags, list) else None,
        "labels": encode(run.labels).decode() if run.labels else None,
    }
    return line_of(cells[column] for column in COLUMNS)


def _fraction(value: object) -> float | None:
    """A reader guesses a column's type from its first lines, and would round the rest if those were whole."""
    return float(value) if isinstance(value, int | float) else None
