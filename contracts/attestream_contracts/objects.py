"""What other libraries' objects hold, less what they hide. No library is imported to find that out."""

import dataclasses
import math
from base64 import b64encode
from collections.abc import Callable, Iterable
from functools import lru_cache
from io import BytesIO
from typing import Any, NamedTuple

_TELLING_CHARS = 40
"""A `repr` that shows this much of a text has only shortened it."""


class _Layout(NamedTuple):
    shown: tuple[str, ...]
    hidden: frozenset[str] = frozenset()
    dump_mode: str | None = None
    """A pydantic class that has serializers of its own is asked for its values, in this mode."""
    disguises: dict[str, Callable[[Any], str]] = {}
    """An attrs field can have a `repr` of its own."""


def shown_fields(value: Any) -> Any:
    """A record's fields by name, without those that it keeps out of its `repr` or its dump. Else None."""
    layout = _layout(value.__class__)
    if layout is None:
        return None
    fields = {name: getattr(value, name, None) for name in layout.shown}
    if (disguised := repr_that_hides(value, fields.values())) is not None:
        return disguised
    if layout.dump_mode:
        return _dumped(value, layout.dump_mode)
    fields |= {name: disguise(fields[name]) for name, disguise in layout.disguises.items()}
    return fields | (getattr(value, "__pydantic_extra__", None) or {})


def repr_that_hides(value: Any, held: Iterable[Any]) -> str | None:
    """Its `repr`, if that was written for its class and leaves out something that it holds."""
    if not _has_own_repr(value.__class__):
        return None
    written = repr(value)
    return None if all(_shows(written, each) for each in held) else written


@lru_cache(maxsize=1024)
def _has_own_repr(kind: type) -> bool:
    """Not one that is generated, or that a library's base class writes for all its models."""
    for base in kind.__mro__:
        for name in ("__repr__", "__repr_args__"):
            code = getattr(vars(base).get(name), "__code__", None)
            if code and code.co_qualname.endswith(f"{base.__name__}.{name}"):
                layout = _layout(base)
                return issubclass(base, str) or bool(layout and layout.shown)
    return False


def _shows(written: str, value: Any) -> bool:
    if isinstance(value, str) and value:
        start = str.__str__(value)[:_TELLING_CHARS]
        return start in written or repr(start)[1:-1] in written or repr(value) in written
    is_empty = value is None or (isinstance(value, str | int | list | tuple | dict) and not value)
    return is_empty or repr(value) in written or str(value) in written


@lru_cache(maxsize=1024)
def _layout(kind: Any) -> _Layout | None:
    if (declared := getattr(kind, "__pydantic_fields__", None)) is None and hasattr(kind, "model_dump"):
        declared = getattr(kind, "model_fields", None)  # before pydantic 2.10
    if isinstance(declared, dict):
        is_shown = {name: field.repr and not field.exclude for name, field in declared.items()}
        return _parted(is_shown)._replace(dump_mode=_dump_mode(kind, declared))
    if hasattr(kind, "__exclude_fields__"):  # pydantic 1
        declared = {name: field.field_info for name, field in kind.__fields__.items()}
        return _parted({name: field.repr and not field.exclude for name, field in declared.items()})
    if dataclasses.is_dataclass(kind):
        return _parted({field.name: field.repr for field in dataclasses.fields(kind)})
    if attributes := getattr(kind, "__attrs_attrs__", None):
        disguises = {each.name: each.repr for each in attributes if callable(each.repr)}
        return _parted({each.name: each.repr for each in attributes})._replace(disguises=disguises)
    names = getattr(kind, "__struct_fields__", None) or getattr(kind, "_fields", None)
    return _Layout(tuple(names)) if isinstance(names, tuple) else None


def _parted(is_shown: dict[str, Any]) -> _Layout:
    shown = tuple(name for name in is_shown if is_shown[name])
    return _Layout(shown, frozenset(is_shown).difference(shown))


def _dump_mode(kind: Any, fields: dict[str, Any]) -> str | None:
    decorators = kind.__pydantic_decorators__
    # A serializer can lie at any depth of an annotation, and only the text shows every depth.
    annotations = [(field, field.annotation) for field in fields.values()]
    described = repr([annotations, decorators.field_serializers, decorators.model_serializers])
    if "when_used='json" in described:
        return "json"
    return "python" if "Serializer" in described or "exclude_if" in described else None


def _dumped(value: Any, mode: str) -> Any:
    try:
        return _without_hidden(
            value.__pydantic_serializer__.to_python(value, mode=mode, warnings=False), value
        )
    except Exception as error:  # its `repr` would show what the serializer is there to hide
        return f"<{type(value).__name__} whose serializer raised {type(error).__name__}>"


def _without_hidden(dumped: Any, value: Any) -> Any:
    """A dump takes no notice of `repr=False`."""
    if isinstance(dumped, list | tuple) and isinstance(value, list | tuple) and len(dumped) == len(value):
        return list(map(_without_hidden, dumped, value))
    if not isinstance(dumped, dict):
        return dumped
    if isinstance(value, dict):
        return {key: _without_hidden(item, value.get(key)) for key, item in dumped.items()}
    if (layout := _layout(value.__class__)) is None:
        return dumped
    if (
        disguised := repr_that_hides(value, (getattr(value, name, None) for name in layout.shown))
    ) is not None:
        return disguised
    return {
        name: _without_hidden(item, getattr(value, name, None) if name in layout.shown else None)
        for name, item in dumped.items()
        if name not in layout.hidden
    }


def content_of(value: Any, max_values: int) -> Any:
    """An image, table or array as simpler values, since its `repr` is only an outline. Else None."""
    read = _reader(value.__class__)
    if read is None:
        return None
    shape = getattr(value, "shape", ())
    if isinstance(shape, tuple) and (count := math.prod(shape)) > max_values:
        return f"<not captured: {type(value).__name__} of {count:,} values>"
    return read(value)


@lru_cache(maxsize=1024)
def _reader(kind: type) -> Callable[[Any], Any] | None:
    for base in kind.__mro__:
        if read := _READERS.get(f"{base.__module__.partition('.')[0]}.{base.__name__}"):
            return read
    return next((read for method, read in _BY_METHOD.items() if hasattr(kind, method)), None)


def _data_url(save: Callable[..., object], image_format: str, **options: object) -> str:
    save(file := BytesIO(), format=image_format, **options)
    return f"data:image/{image_format};base64,{b64encode(file.getvalue()).decode()}"


def _image(image: Any) -> str:
    if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
        return _data_url(image.save, "png", compress_level=1)
    return _data_url(image.save, "tiff")


_READERS: dict[str, Callable[[Any], Any]] = {
    "PIL.Image": _image,
    "matplotlib.Figure": lambda figure: _data_url(figure.savefig, "png"),
    "pandas.DataFrame": lambda table: table.to_dict("split"),
    "pandas.Series": lambda series: {"name": series.name, "index": series.index, "data": series.tolist()},
    "polars.DataFrame": lambda table: {"columns": table.columns, "data": table.rows()},
    "polars.Series": lambda series: {"name": series.name, "data": series.to_list()},
    "xarray.DataArray": lambda array: array.to_dict(),
    "xarray.Dataset": lambda arrays: arrays.to_dict(),
    "sqlite3.Row": dict,
    "_io.BytesIO": lambda file: file.getvalue(),
    "_io.StringIO": lambda file: file.getvalue(),
}
_BY_METHOD: dict[str, Callable[[Any], Any]] = {
    "tolist": lambda array: array.tolist(),  # NumPy, PyTorch, JAX
    "to_pylist": lambda table: table.to_pylist(),  # Arrow
}
