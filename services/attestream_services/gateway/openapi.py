"""The OpenAPI document. Litestar writes it, and this adds the bodies that handlers read as bytes."""

from collections.abc import Sequence
from typing import Any

from litestar import Litestar
from litestar.openapi import OpenAPIConfig, ResponseSpec, spec
from litestar.plugins import OpenAPISchemaPlugin
from litestar.types import ControllerRouterHandler
from litestar.typing import FieldDefinition
from msgspec import Struct

from attestream_contracts.api.access import NewToken
from attestream_contracts.api.queries import QUERIES
from attestream_contracts.api.schemas import Schema, event_schema, event_types, schemas_of
from attestream_contracts.log.subjects import NAMESPACE_PATTERN
from attestream_services.formats.erasing import Scope
from attestream_services.gateway.erasures import NewErasure
from attestream_services.gateway.request import GatewayRequest
from attestream_services.gateway.responses import BYTES, JSON, JSON_LINES, PROBLEM, PROTOBUF, Problem

_ABOUT = (
    f"A namespace matches `{NAMESPACE_PATTERN}`. "
    "In a path, write each byte of an id outside `A-Za-z0-9_-` as `~XX`, in hex."
)
_TOKEN = "Needed where the gateway runs with `--auth`, with one of the roles that the route names."


class _MsgspecSchemas(OpenAPISchemaPlugin):
    """Leaves structs and tuples to msgspec: no value fits Litestar's own schema of `tuple[T, ...]`."""

    def __init__(self) -> None:
        self.to_fill: dict[Any, spec.Schema] = {}

    def is_plugin_supported_field(self, field_definition: FieldDefinition) -> bool:
        return not field_definition.is_union and field_definition.is_subclass_of((Struct, tuple))

    def to_openapi_schema(self, field_definition: FieldDefinition, schema_creator: object) -> spec.Schema:
        return self.to_fill.setdefault(field_definition.annotation, spec.Schema())


def gives(answer: Any, description: str = "The answer.", media_type: str = JSON) -> ResponseSpec:
    return ResponseSpec(answer, generate_examples=False, description=description, media_type=media_type)


def describe(routes: Sequence[ControllerRouterHandler]) -> Schema:
    token = spec.SecurityScheme("http", scheme="bearer", description=_TOKEN)
    components = spec.Components(security_schemes={"token": token})
    config = OpenAPIConfig(
        "attestream",
        "1",
        description=_ABOUT,
        components=components,
        operation_id_creator=lambda handler, *_: handler.handler_name,
    )
    plugin = _MsgspecSchemas()
    app = Litestar(
        routes, openapi_config=config, plugins=[plugin], request_class=GatewayRequest, logging_config=None
    )
    described = app.openapi_schema
    types = [*plugin.to_fill, *event_types(), *QUERIES, NewToken, Scope, NewErasure, Problem]
    schemas, definitions = schemas_of(types, "#/components/schemas/")
    for shape, schema in plugin.to_fill.items():
        schema.all_of = [schemas[shape]]  # type: ignore[list-item]
    document = described.to_schema()
    document["components"]["schemas"] = definitions

    operations = {each["operationId"]: each for path in document["paths"].values() for each in path.values()}
    for name, content in _request_bodies(schemas).items():
        operations[name]["requestBody"] = {"content": content}
    for operation in operations.values():
        operation["responses"].pop("400", None)  # Litestar's own form of an error, which is never sent
        refused = operation["responses"].setdefault("default", {"description": "The request was refused."})
        refused.setdefault("content", {})[PROBLEM] = {"schema": schemas[Problem]}

    query = operations["named_query"]
    next(each for each in query["parameters"] if each["name"] == "name")["schema"] = {
        "enum": [each.name for each in QUERIES]
    }
    answers = query["responses"]["200"]["content"]  # some of them look alike, which `oneOf` forbids
    answers |= {JSON: {"schema": {"anyOf": answers[JSON]["schema"]["oneOf"]}}, BYTES: {}}
    return document


def _request_bodies(schemas: dict[Any, Schema]) -> dict[str, Schema]:
    """By the name of the handler."""
    event = event_schema(schemas)
    return {
        "append": {
            JSON: {"schema": {"anyOf": [event, {"type": "array", "items": event}]}},
            JSON_LINES: {},
            "application/cloudevents+json": {"schema": {"type": "object", "required": ["specversion"]}},
            "application/cloudevents-batch+json": {"schema": {"type": "array", "items": {"type": "object"}}},
        },
        "named_query": {JSON: {"schema": {"anyOf": [schemas[query] for query in QUERIES]}}},
        "create_token": {JSON: {"schema": schemas[NewToken]}},
        "preview_erasure": {JSON: {"schema": schemas[Scope]}},
        "erase": {JSON: {"schema": schemas[NewErasure]}},
        "export_spans": {JSON: {}, PROTOBUF: {}},
    }
