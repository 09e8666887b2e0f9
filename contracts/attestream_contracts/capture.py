"""Any Python value as plain, readable JSON data, copied at once so that a later change cannot alter it."""

import math
from base64 import b64encode
from collections import deque
from collections.abc import Iterable, Mapping, Set, ValuesView
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Any
from uuid import UUID

from attestream_contracts.limits import MAX_NESTING_LEVELS
from attestream_contracts.objects import content_of, repr_that_hides, shown_fields

MAX_LEVELS = MAX_NESTING_LEVELS // 2
MAX_VALUES = 2_000_000
"""Shared references can make a small structure stand for an endless tree."""

_MAX_DECIMAL_BITS = 14_000  # Python refuses to write an integer of more than 4,300 digits


def capture(value: object) -> Any:
    """Never raises, and never consumes an iterator."""
    if type(value) is str:
        return value if value.isascii() else text(value)
    if type(value) is dict and _is_flat(copy := value.copy()):
        return copy
    return _Capture().take(value)


def _is_flat(fields: dict[Any, Any]) -> bool:
    """Whether it is JSON as it stands. Most arguments and usages are, and every step pays for its capture."""
    for name, value in fields.items():
        kind = type(value)
        is_plain = value.isascii() if kind is str else kind is int and value.bit_length() <= _MAX_DECIMAL_BITS
        if not (is_plain and type(name) is str and name.isascii()):
            return False
    return True


def text(value: object) -> str:
    """Any value as a string that is valid Unicode: a lone surrogate is spelt out."""
    string = value if type(value) is str else _describe(value, str)
    return string if string.isascii() else string.encode(errors="backslashreplace").decode()


def describe_error(error: BaseException) -> dict[str, str]:
    return {"type": type(error).__name__, "message": text(error)}


def _describe(value: object, how: Any = repr) -> str:
    try:
        return str.__str__(how(value.value if isinstance(value, Enum) else value))
    except Exception as error:
        return f"<{type(value).__name__} whose {how.__name__} raised {type(error).__name__}>"


class _Capture:
    __slots__ = ("_path", "_values")

    def __init__(self) -> None:
        self._path: set[int] = set()
        self._values = 0

    def take(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return value if value.isascii() else text(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if value.bit_length() <= _MAX_DECIMAL_BITS else hex(value)
        if kind is float:
            return value if math.isfinite(value) else str(Decimal(value))
        if id(value) in self._path:
            return f"<cycle: {kind.__name__}>"
        if len(self._path) >= MAX_LEVELS or self._values > MAX_VALUES:
            return f"<not captured: {kind.__name__}>"
        self._path.add(id(value))
        try:
            opened = self._open(value)
            self._values += len(opened) if isinstance(opened, list | dict) else 0
            return opened
        except Exception:
            return text(_describe(value))
        finally:
            self._path.remove(id(value))

    def _open(self, value: Any) -> Any:
        # Each container is copied in one step first, because another thread may be changing it.
        if isinstance(value, dict | Mapping):
            return self._pairs(list(value.items()))
        if type(value) not in (list, tuple) and (shown := shown_fields(value)) is not None:
            return self._pairs(shown.items()) if isinstance(shown, dict) else self.take(shown)
        if isinstance(value, list | tuple | deque | ValuesView):
            return [self.take(item) for item in list(value)]
        if isinstance(value, Set):
            return sorted((self.take(item) for item in list(value)), key=_set_order)
        return self.take(_simpler(value))

    def _pairs(self, pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
        taken: dict[str, Any] = {}
        for key, item in pairs:
            name = key if type(key) is str and key.isascii() else text(key)
            while name in taken:  # such as 1 and "1"
                name += "'"
            taken[name] = self.take(item)
        return taken


def _set_order(item: Any) -> tuple[bool, Any]:
    return (False, item) if isinstance(item, int | float) else (True, str(item))


def _simpler(value: Any) -> Any:
    match value:
        case Enum():
            return value.value
        case str():
            plain = str.__str__(value)
            return repr_that_hides(value, [plain]) or plain
        case int() | float():
            return int(value) if isinstance(value, int) else float(value)
        case bytes() | bytearray() | memoryview():
            return _bytes(bytes(value))
        case date() | time():
            return value.isoformat()
        case timedelta() | Decimal() | Fraction() | complex() | UUID():
            return str(value)
        case _ if hasattr(type(value), "__fspath__"):
            return str(value)
        case BaseException():
            return describe_error(value)
    content = content_of(value, MAX_VALUES)
    return _describe(value) if content is None else content


def _bytes(value: bytes) -> str | dict[str, str]:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"base64": b64encode(value).decode()}
