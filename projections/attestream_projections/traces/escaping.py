"""A run's text on its way into a file, where it must never read as the file's own structure.

Tiinex finds the state block even in the middle of a line, and ends lines at more characters than
Markdown does. So it is not enough to keep the text away from the start of a line.
"""

import re

import msgspec

from attestream_contracts.jsontext import encode

_CONTROLS = re.compile("[\x00-\x08\x0e-\x1f\x7f-\x9f\ufeff]")
_MARKUP = re.compile(r"[\\`#<\[]|~(?=~)")
# None of these is part of JSON's own syntax, so each stands inside a string, where \uXXXX means the same.
_UNSAFE_IN_JSON = re.compile("[`\x7f-\x9f\u2028\u2029]|#(?=[#\\s])")


def inline(text: str) -> str:
    """As part of one line."""
    return _escaped(" ".join(text.split()))


def block(text: str) -> str:
    """As a quotation, with its line breaks."""
    return "\n".join(f"> {_no_underline(_escaped(line))}".rstrip() for line in text.splitlines())


def fenced_json(value: object) -> str:
    text = msgspec.json.format(encode(value), indent=2).decode()
    safe = _UNSAFE_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return f"```json\n{safe}\n```"


def _escaped(line: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _CONTROLS.sub("\ufffd", line))


def _no_underline(line: str) -> str:
    """A row of `-` or `=` would make a heading of the line above it, also in a nested quotation."""
    return f"\\{line.strip()}" if line.strip() and not line.strip("-=> \t") else line
