"""The public surface, one fact a line. Run as a module, this adds the new facts to the snapshot."""

import importlib
import inspect
import json
from pathlib import Path

from attestream._settings import Settings
from attestream_contracts.errors import Code
from attestream_contracts.notes import Flag
from attestream_contracts.schemas import generated_files
from attestream_services.cli import build_app
from attestream_services.gateway.openapi import openapi
from attestream_services.registry import SERVICES

SNAPSHOT = Path(__file__).with_name("surface.txt")
MODULES = ("", ".asgi", ".faststream", ".research", ".testing")
PROTOCOLS = ("__enter__", "__aenter__", "__iter__", "__aiter__", "__await__", "__call__")


def surface():
    app = build_app()
    return {
        *(fact for name in MODULES for fact in _module(importlib.import_module(f"attestream{name}"))),
        *_commands("command", app, app.default_parameter),
        *_routes(openapi()),
        *_schemas(),
        *(f"setting ATTESTREAM_{name.upper()}" for name in Settings.model_fields),
        *(f"service {name}" for name in SERVICES),
        *(f"code {code}" for code in Code),
        *(f"flag {flag}" for flag in Flag),
    }


def snapshot():
    return set(SNAPSHOT.read_text().splitlines()) if SNAPSHOT.exists() else set()


def _module(module):
    for name in module.__all__:
        yield from python_facts(f"sdk {module.__name__}.{name}", getattr(module, name))


def python_facts(place, value):
    yield place
    if inspect.isfunction(value):
        yield from _parameters(place, value)
    elif inspect.isclass(value):
        ours = [base for base in value.__mro__ if base.__module__.startswith("attestream")] or [value]
        yield from (f"{place} is {base.__name__}" for base in value.__mro__[1:-1] if _is_exception(base))
        for base in reversed(ours):
            yield from (f"{place}.{name}" for name in inspect.get_annotations(base) if name[0] != "_")
        for name in {name for base in ours for name in vars(base)}:
            member = inspect.getattr_static(value, name)
            if name[0] != "_" or name in PROTOCOLS or (name == "__init__" and _users_make(value)):
                yield from python_facts(f"{place}.{name}", getattr(member, "__func__", member))


def _users_make(cls):
    """Others are handed out by the SDK, which may change how it makes them."""
    return cls.__name__.endswith(("Ledger", "Middleware", "Task"))


def _is_exception(base):
    return issubclass(base, BaseException) and base.__module__ == "builtins"


def _parameters(place, function):
    """Each way of calling it. So a renamed, moved or newly required argument takes a fact away."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    variable = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [each.name for each in parameters if each.default is each.empty and each.kind not in variable]
    awaited = "async " * inspect.iscoroutinefunction(function)
    yield f"{place} {awaited}needs ({', '.join(required)})"
    for number, each in enumerate(parameters):
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{place}({number}: {each.name})"
        if each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{place}({each.name}=)"
        if each.kind in variable:
            yield f"{place}({'*' if each.kind is each.VAR_POSITIONAL else '**'})"


def _commands(place, app, defaults):
    for name in (name for name in app if not name.startswith("-")):
        command, here = app[name], f"{place} {name}"
        yield here
        yield from _commands(here, command, defaults)
        if command.default_command:
            arguments = command.assemble_argument_collection(default_parameter=defaults)
            yield from (f"{here} {word}" for each in arguments for word in each.names if word != "*")
            yield f"{here} needs ({', '.join(each.name for each in arguments if each.required)})"


def _routes(document):
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield (route := f"route {method.upper()} {path}")
            parameters = operation.get("parameters", ())
            yield from (f"{route} ?{each['name']}" for each in parameters if each["in"] != "path")
            for status, response in operation["responses"].items():
                for media_type, body in response.get("content", {}).items():
                    named = body.get("schema", {}).get("$ref", "").rpartition("/")[2]
                    yield f"{route} {status} {media_type} {named}".rstrip()
    yield from _definitions(document["components"]["schemas"])


def _schemas():
    for name, text in generated_files().items():
        yield f"file contracts/{name}"
        document = json.loads(text)
        channels = document.get("channels", {}).values()
        yield from _definitions(document.get("$defs") or document.get("components", {}).get("schemas", {}))
        yield from (f"subject {each['address']}" for each in channels if each["address"])


def _definitions(definitions):
    for name, schema in definitions.items():
        for field, shape in schema.get("properties", {}).items():
            yield f"schema {name}.{field}"
            for option in (shape, *shape.get("anyOf", ())):
                yield from (f"schema {name}.{field} = {value}" for value in option.get("enum", ()))


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{fact}\n" for fact in sorted(snapshot() | surface())))
