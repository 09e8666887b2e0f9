"""The JSON Schemas, generated from the types that the services use."""

from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any

import msgspec

from attestream_contracts.api.wire import Notice, Receipt, Rejection, Results
from attestream_contracts.chains.kinds import EVENT_TYPES, EXTENSION
from attestream_contracts.log.data import NOTES_KEY, Notes
from attestream_contracts.log.entry import FORMAT, Entry
from attestream_contracts.log.kind import Event, EventType

Schema = dict[str, Any]
_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_ALL_TYPES = {**EVENT_TYPES, "x.*": EXTENSION}
NOTES_TYPES = tuple(dict.fromkeys(known.notes for known in _ALL_TYPES.values()))


def schemas_of(types: Iterable[Any], prefix: str) -> tuple[dict[Any, Schema], dict[str, Schema]]:
    """A schema for each type, and the definitions that they refer to under `prefix`."""
    wanted = list(types)
    # msgspec describes no union of untagged structs, so `Results` is put together from its parts.
    listed = [part for shape in wanted for part in ((Receipt, Rejection) if shape is Results else (shape,))]
    described, definitions = msgspec.json.schema_components(listed, ref_template=prefix + "{name}")
    schemas = dict(zip(listed, described, strict=True))
    if Results in wanted:
        items = {"type": "array", "items": {"oneOf": [schemas[Receipt], schemas[Rejection]]}}
        schemas[Results] = {"type": "object", "properties": {"results": items}, "required": ["results"]}
    return schemas, definitions


def event_types() -> list[Any]:
    return [Event, *(known.data for known in _ALL_TYPES.values())]


def entry_types() -> list[Any]:
    return [Entry, *NOTES_TYPES, *event_types()[1:]]


def _when(name: str, known: EventType, data: Schema, *, stored: bool) -> Schema:
    then: Schema = {"properties": {"data": data}}
    if known.kind:
        kinds = f"({known.kind}|{known.also_on})" if known.also_on else known.kind
        then["properties"]["subject"] = {"pattern": f"^{kinds}/."}
    if not stored and any(field.required for field in msgspec.structs.fields(known.data)):
        then["required"] = ["data"]
    return {"if": {"properties": {"type": _type_named(name)}}, "then": then}


def _type_named(name: str) -> Schema:
    return {"pattern": r"^x\.."} if name == "x.*" else {"const": name}


def event_schema(schemas: dict[Any, Schema]) -> Schema:
    """An event as a producer sends it: the envelope, and the `data` that goes with each type."""
    rules = [_when(name, known, schemas[known.data], stored=False) for name, known in _ALL_TYPES.items()]
    properties = {
        "type": {"anyOf": list(map(_type_named, _ALL_TYPES))},
        "data": {"properties": {NOTES_KEY: False}},
    }
    return {"allOf": [schemas[Event], {"properties": properties}, *rules]}


def entry_schema(schemas: dict[Any, Schema]) -> Schema:
    def noted(known: EventType) -> Schema:
        return {"allOf": [schemas[known.data], {"properties": {NOTES_KEY: schemas[known.notes]}}]}

    rules = [_when(name, known, noted(known), stored=True) for name, known in _ALL_TYPES.items()]
    data = {"type": "object", "properties": {NOTES_KEY: schemas[Notes]}}
    return {
        "allOf": [schemas[Entry], {"properties": {"format": {"enum": [1, FORMAT]}, "data": data}}, *rules]
    }


def _standalone(title: str, types: list[Any], build: Callable[[dict[Any, Schema]], Schema]) -> Schema:
    schemas, definitions = schemas_of(types, "#/$defs/")
    return {"$schema": _DIALECT, "title": title, **build(schemas), "$defs": definitions}


def json_schemas() -> dict[str, Schema]:
    alone = {f"data/{name}": known.data for name, known in EVENT_TYPES.items()}
    return {
        "event": _standalone("An event, as it is sent", event_types(), event_schema),
        "entry": _standalone("An entry, as it is stored", entry_types(), entry_schema),
        "results": _standalone("The answer to an append", [Results], itemgetter(Results)),
        "notice": _standalone("A change notice", [Notice], itemgetter(Notice)),
        **{name: {"$schema": _DIALECT, **msgspec.json.schema(shape)} for name, shape in alone.items()},
    }
