"""Recorded JSON as the types that code declares, and a recorded failure as an exception: `capture` undone."""

import ast
import builtins
import collections.abc as abc
import dataclasses
import inspect
import re
import sys
from base64 import b64decode
from contextlib import suppress
from datetime import timedelta
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

import msgspec

UNDECLARED: Any = inspect.Signature.empty

_DURATION = re.compile(r"(?:(-?\d+) days?, )?(\d+):(\d\d):([\d.]+)")
_STATUS = re.compile(r"Error code: (\d{3})\b")
_MAX_CLASSES = 8


class Fields(dict[str, Any]):
    """An object whose type is not declared. It may have been a dict or not, so both ways to read it work."""

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(f"the recorded object has no {name!r}; declare its function's return type")


def return_type(function: Any) -> Any:
    """`UNDECLARED` also where it names what exists only for a type checker."""
    with suppress(Exception):
        declared = inspect.signature(function).return_annotation
        return declared if declared is UNDECLARED else _resolved(declared, globals_of(function))
    return UNDECLARED


def globals_of(function: Any) -> dict[str, Any]:
    inner = inspect.unwrap(getattr(function, "func", function))
    module = sys.modules.get(getattr(inner, "__module__", ""))
    names: dict[str, Any] = getattr(inner, "__globals__", None) or getattr(module, "__dict__", {})
    with suppress(TypeError, ValueError):
        return names | dict(inspect.getclosurevars(inner).nonlocals)
    return names


def _resolved(annotation: object, names: dict[str, Any]) -> Any:
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    return get_type_hints(holder, names)["value"]


def restored(value: Any, hint: Any) -> Any:
    """Raises whatever the type raises for a value that is not of it."""
    if hint is UNDECLARED:
        return _loosely(value)
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any or hint is object or isinstance(hint, TypeVar):
        return value
    if origin in (Union, UnionType):
        return _as_any_of(value, arguments)
    if origin is Annotated or hasattr(hint, "__supertype__") or type(hint).__name__ == "TypeAliasType":
        inner = arguments[0] if arguments else getattr(hint, "__supertype__", None) or hint.__value__
        return restored(value, inner)
    if origin is Literal:
        return next((each for each in arguments if getattr(each, "value", each) == value), value)
    kind = origin or hint
    if value is None or not isinstance(kind, type):  # no annotation is enforced, and many forget None
        return value
    if hasattr(kind, "model_validate"):
        return _validated(kind, value)
    if dataclasses.is_dataclass(kind) or any(hasattr(kind, name) for name in _FIELD_LISTS):
        return _as_record(kind, value)
    if issubclass(kind, abc.Mapping) and isinstance(value, dict):
        return _as_mapping(kind, arguments, value)
    if issubclass(kind, abc.Iterable) and not issubclass(kind, str | bytes) and isinstance(value, list):
        return _as_collection(kind, arguments, value)
    return _as_scalar(kind, value)


_FIELD_LISTS = ("__struct_fields__", "__attrs_attrs__", "_fields")


def _loosely(value: Any) -> Any:
    if isinstance(value, dict):
        return Fields({name: _loosely(item) for name, item in value.items()})
    return list(map(_loosely, value)) if isinstance(value, list) else value


def _as_any_of(value: Any, hints: tuple[Any, ...]) -> Any:
    """The first that fits. One that is plain JSON fits only a value of its own kind."""
    plain = {hint: get_origin(hint) or hint for hint in hints if (get_origin(hint) or hint) in _JSON}
    fitting = [hint for hint in hints if hint not in plain or plain[hint] is type(value)]
    if value is None or (type(value) in hints and not isinstance(value, dict)):
        return value
    for hint in fitting[:-1]:
        with suppress(Exception):
            return restored(value, hint)
    return restored(value, fitting[-1]) if fitting else value


_JSON = (NoneType, str, int, float, bool, list, dict)


def _validated(model: Any, value: Any) -> Any:
    """Fields are recorded by their names, and not by their aliases."""
    if getattr(model, "__pydantic_root_model__", False) and isinstance(value, dict) and [*value] == ["root"]:
        value = value["root"]
    if "by_name" in inspect.signature(model.model_validate).parameters:
        return model.model_validate(value, strict=False, by_name=True)
    return model.model_validate(value, strict=False)


def _hints_of(kind: type) -> dict[str, Any]:
    with suppress(NameError):
        return get_type_hints(kind)
    own = (getattr(base, "__annotations__", {}) for base in reversed(kind.__mro__))
    return {name: hint for each in own for name, hint in each.items() if not isinstance(hint, str)}


def _as_record(kind: Any, value: Any) -> Any:
    if not isinstance(value, dict):
        raise TypeError("only its repr was recorded")
    hints = _hints_of(kind)
    fields = {name: restored(item, hints.get(name, UNDECLARED)) for name, item in value.items()}
    if not dataclasses.is_dataclass(kind):
        return kind(**fields)
    for field in dataclasses.fields(kind):
        if field.name not in fields and field.default is dataclasses.MISSING:
            if field.default_factory is dataclasses.MISSING:
                raise TypeError(f"its field {field.name} was not recorded")
            fields[field.name] = field.default_factory()
    if unknown := fields.keys() - {field.name for field in dataclasses.fields(kind)}:
        raise TypeError(f"it has no field {min(unknown)}")
    record: object = object.__new__(cast(type, kind))  # what `__post_init__` did is in the record already
    for name, item in fields.items():
        object.__setattr__(record, name, item)
    return record


def _as_mapping(kind: Any, arguments: tuple[Any, ...], value: dict[str, Any]) -> Any:
    if hasattr(kind, "__total__"):  # a TypedDict
        hints = _hints_of(kind)
        return {name: restored(item, hints.get(name, Any)) for name, item in value.items()}
    key, held = (*arguments, Any, Any)[:2]
    items = {_as_key(name, key): restored(item, held) for name, item in value.items()}
    if inspect.isabstract(kind):
        return items
    (mapping := kind()).update(items)
    return mapping


def _as_key(name: str, hint: Any) -> Any:
    return msgspec.convert(name, hint, strict=False) if hint in (int, float, bool) else restored(name, hint)


def _as_collection(kind: Any, arguments: tuple[Any, ...], value: list[Any]) -> Any:
    if kind is tuple and len(arguments) == len(value) and Ellipsis not in arguments:
        return tuple(map(restored, value, arguments))
    if kind.__module__ == "numpy":
        return sys.modules["numpy"].array(value)
    items = [restored(item, arguments[0] if arguments else Any) for item in value]
    if inspect.isabstract(kind):
        return set(items) if issubclass(kind, abc.Set) else items
    return kind(items)


def _as_scalar(kind: Any, value: Any) -> Any:
    if kind in _JSON:
        return value
    if issubclass(kind, bytes | bytearray):
        return kind(value.encode() if isinstance(value, str) else b64decode(value["base64"]))
    if issubclass(kind, timedelta) and (parts := _DURATION.fullmatch(value)):
        days, hours, minutes, seconds = (float(part or 0) for part in parts.groups())
        return kind(days=days, hours=hours, minutes=minutes, seconds=seconds)
    if issubclass(kind, Enum | PurePath | Fraction | complex | str | int | float):
        return kind(value)
    return msgspec.convert(value, kind)


def recreated(name: str, message: str, names: dict[str, Any]) -> Exception:
    """Only a name and a message are recorded. Where classes share the name, it is of each of them."""
    near = names.get(name) or getattr(builtins, name, None)
    kinds = [near] if isinstance(near, type) and issubclass(near, Exception) else _classes_named(name)
    if len(kinds) == 1:
        with suppress(Exception):
            error: Exception = kinds[0](
                ast.literal_eval(message) if issubclass(kinds[0], KeyError) else message
            )
            if str(error) == message:
                return error
    members: dict[str, object] = {
        "__init__": Exception.__init__,
        "__str__": lambda _: message,
        "__module__": __name__,
    }
    if status := _STATUS.match(message):  # handlers of a provider's errors go by it
        members["status_code"] = int(status[1])
    for bases in (kinds, kinds[:1]):
        with suppress(TypeError):
            return type(name, (*bases,) or (Exception,), members)(message)  # type: ignore[no-any-return]
    return type(name, (Exception,), members)(message)  # type: ignore[no-any-return]


def _classes_named(name: str) -> list[type[Exception]]:
    """Among those that are loaded. Nothing is imported on a record's word."""
    kinds: dict[type[Exception], None] = {}
    unseen = [Exception]
    while unseen:
        below = [kind for kind in type.__subclasses__(unseen.pop()) if kind not in kinds]
        kinds |= dict.fromkeys(below)
        unseen += below
    named = [kind for kind in kinds if kind.__name__ == name and kind.__module__ != __name__]
    return sorted(named, key=lambda kind: -len(kind.__mro__))[:_MAX_CLASSES]
