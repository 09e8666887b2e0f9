"""When an input is the same as a recorded one."""

import json
import re
from collections.abc import Callable, Collection
from itertools import islice
from typing import Any

from attestream_contracts.differences import Difference, differences, without
from attestream_contracts.masking import mask
from attestream_contracts.messages.message import Message

MAX_DIFFERENCES = 10

Ignore = Collection[str | re.Pattern[str]]
"""Names of keys, globs of paths, and patterns of text."""

_ADDRESS = re.compile(r"(?<= at 0x)[0-9a-fA-F]+(?=>)")
_MESSAGE_FIELDS = frozenset(Message.__struct_fields__)
_NOT_GIVEN_BACK = {"assistant": ("finish_reason", "reasoning", "media"), "tool": ("name",)}


class Comparison:
    def __init__(self, ignore: Ignore) -> None:
        listed = [ignore] if isinstance(ignore, str | re.Pattern) else list(ignore)
        if not all(isinstance(each, str | re.Pattern) for each in listed):
            raise TypeError("ignore takes names of keys, paths and compiled patterns")
        self._paths = [each for each in listed if isinstance(each, str)]
        self._patterns = [_ADDRESS, *(each for each in listed if not isinstance(each, str))]

    def key(self, value: object) -> str:
        """Equal for inputs that count as the same."""
        return json.dumps(self._compared(value), sort_keys=True)

    def differences(self, recorded: object, given: object) -> tuple[Difference, ...]:
        return (*islice(differences(self._compared(recorded), self._compared(given)), MAX_DIFFERENCES),)

    def _compared(self, value: Any) -> Any:
        # The record may have been masked, or not, whatever this ledger does.
        if isinstance(value, list):
            value = [_message(each) if _is_message(each) else each for each in value]
        return _each_leaf(without(mask(value), self._paths), self._leaf)

    def _leaf(self, value: object) -> object:
        if isinstance(value, str):
            for pattern in self._patterns:
                value = pattern.sub("…", value)
        return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and {"role", "text"} <= value.keys() <= _MESSAGE_FIELDS


def _message(fields: dict[str, Any]) -> dict[str, Any]:
    """A reply in a history came from the record. And `text` repeats `data`, with the keys to ignore."""
    dropped = [*_NOT_GIVEN_BACK.get(str(fields["role"]), ())]
    if "data" in fields and fields["role"] != "user" and fields["role"] != "system":
        dropped.append("text")
    return {name: value for name, value in fields.items() if name not in dropped}


def _each_leaf(value: Any, change: Callable[[object], object]) -> Any:
    if isinstance(value, dict):
        return {name: _each_leaf(item, change) for name, item in value.items()}
    return [_each_leaf(item, change) for item in value] if isinstance(value, list) else change(value)


def narrowed_to(recorded: Any, given: Any) -> Any:
    """Without the defaults and the context that a decorator recorded beside the model's arguments."""
    if isinstance(recorded, dict) and isinstance(given, dict):
        return {name: narrowed_to(item, given[name]) for name, item in recorded.items() if name in given}
    if isinstance(recorded, list) and isinstance(given, list) and len(recorded) == len(given):
        return list(map(narrowed_to, recorded, given))
    return recorded
