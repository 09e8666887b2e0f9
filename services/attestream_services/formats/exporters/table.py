"""Runs as CSV, in which a producer's text stays text."""

import csv
import io
import re
from collections.abc import Iterable

from msgspec.structs import asdict

from attestream_contracts.jsontext import encode, text_of
from attestream_contracts.runs.cost import known_cost
from attestream_contracts.runs.failures import duration_ms
from attestream_contracts.runs.views import RunView
from attestream_contracts.text import plain
from attestream_contracts.times import parse_time

COLUMNS = (
    *("id", "state", "started_at", "stopped_at", "duration_ms", "role", "model", "profile", "profile_seq"),
    *("parent", "relation", "label", "stop_reason", "completion_claim", "trace_status", "step_count"),
    *("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens", "cost_usd"),
    *("flags", "labels", "task", "input", "summary", "unpriced_calls", "error_type"),
)

# An apostrophe gets one too, so that a reader can always drop a cell's first.
_COULD_BE_A_FORMULA = re.compile(r"['\t\n]|[\s\ufeff\u200b]*[=+\-@＝＋－＠]")

HEADER = f"{','.join(COLUMNS)}\r\n".encode()


def row(run: RunView) -> bytes:
    cells = _cells(run)
    return line_of(cells[column] for column in COLUMNS)


def line_of(cells: Iterable[object]) -> bytes:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(map(_as_text, cells))
    return line.getvalue().encode()


def _as_text(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    text = plain(cell.replace("\r\n", "\n"), keep="\n\t")
    return f"'{text}" if _COULD_BE_A_FORMULA.match(text) else text


def _cells(run: RunView) -> dict[str, object]:
    return {
        **asdict(run),
        **asdict(run.usage),
        "cost_usd": known_cost(run.usage),
        **{name: text_of(run.contract[name]) if name in run.contract else None for name in ("task", "input")},
        "started_at": utc(run.started_at),
        "stopped_at": run.stopped_at and utc(run.stopped_at),
        "duration_ms": duration_ms(run),
        "profile_seq": run.profile_at_start.seq if run.profile_at_start else None,
        "flags": " ".join(run.flags),
        "labels": encode(run.labels).decode() if run.labels else None,
    }


def utc(time: str) -> str:
    """To the microsecond and always as long, so that a column sorts as text."""
    return f"{parse_time(time).key[:26]}Z"
