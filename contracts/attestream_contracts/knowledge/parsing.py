"""Reading a model's output leniently: what is malformed is dropped and counted, and nothing raises."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec

from attestream_contracts.knowledge.findings import (
    Author,
    Finding,
    Insert,
    Retract,
    Sighting,
    Supersede,
    Write,
)

PartT = TypeVar("PartT")
LISTS = ("items", "citations", "proposedWrites")
_MAX_INTEGER_DIGITS = 300  # so that every integer fits a float


class Output(NamedTuple):
    items: list[Finding]
    citations: int
    writes: list[Write]
    gaps: int
    dropped: dict[str, int]


def plain_data(text: bytes | msgspec.Raw) -> Any:
    """Valid JSON as Python data. A number that no float holds stays its digits, as a string."""
    return json.loads(bytes(text), parse_int=_integer, parse_float=_float)


def _integer(digits: str) -> int | float | str:
    return int(digits) if len(digits) <= _MAX_INTEGER_DIGITS else _float(digits)


def _float(digits: str) -> float | str:
    return float(digits) if math.isfinite(float(digits)) else digits


def parse_output(output: object) -> Output:
    given = output if isinstance(output, dict) else {}
    items, writes = _each(given.get("items"), _finding), _each(given.get("proposedWrites"), _write)
    citations, gaps = _each(given.get("citations"), _citation), _each(given.get("gaps"), _string)
    kept = zip((*LISTS, "gaps"), (len(items), len(citations), len(writes), len(gaps)), strict=True)
    dropped = {name: lost for name, count in kept if (lost := len(_listed(given.get(name))) - count)}
    return Output(items, len(citations), writes, len(gaps), dropped)


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _each(values: object, read: Callable[[Any], PartT | None]) -> list[PartT]:
    return [part for value in _listed(values) if (part := read(value)) is not None]


def _string(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _number(value: object) -> int | float:
    return value if isinstance(value, int | float) and not isinstance(value, bool) else 0


def _others(given: Mapping[str, Any], shape: type[msgspec.Struct]) -> dict[str, Any]:
    named = shape.__struct_encode_fields__
    return {name: value for name, value in given.items() if name == "raw" or name not in named}


def _citation(value: object) -> str | None:
    match value:
        case {"url": str(url), "quote": str(quote)} if url and quote:
            return quote
    return None


def _sighting(value: Any) -> Sighting | None:
    if not isinstance(value, dict) or not _string(value.get("source")):
        return None
    return Sighting(
        source=value["source"],
        captured_at=_number(value.get("capturedAt")),
        quote=_string(value.get("quote")),
        url=_string(value.get("url")),
        raw=_others(value, Sighting),
    )


def _author(value: Any) -> Author | None:
    match value:
        case {"kind": "human" | "agent", "id": str(name)} if name:
            return Author(kind=value["kind"], id=name)
    return None


def _finding(value: Any) -> Finding | None:
    if not isinstance(value, dict) or (author := _author(value.get("authoredBy"))) is None:
        return None
    if not all(_string(value.get(name)) for name in ("id", "namespace", "claim")):
        return None
    return Finding(
        id=value["id"],
        namespace=value["namespace"],
        claim=value["claim"],
        evidence=tuple(_each(value.get("evidence"), _sighting)),
        confidence=float(min(1, max(0, _number(value.get("confidence"))))),
        authored_by=author,
        supersedes=tuple(_each(value.get("supersedes"), _string)),
        retracted_at=max(0, _number(value.get("retractedAt"))) or None,
        raw=_others(value, Finding),
    )


def _write(value: Any) -> Write | None:
    if not isinstance(value, dict) or not (namespace := _string(value.get("namespace"))):
        return None
    item = _finding(value.get("item"))
    match value:
        case {"kind": "insert"} if item:
            return Insert(namespace=namespace, item=item)
        case {"kind": "supersede", "previousId": str(previous)} if item and previous:
            return Supersede(namespace=namespace, previous_id=previous, item=item)
        case {"kind": "retract", "itemId": str(item_id), "reason": str(reason)} if item_id and reason:
            return Retract(namespace=namespace, item_id=item_id, reason=reason)
    return None
