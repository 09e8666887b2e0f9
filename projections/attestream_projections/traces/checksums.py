"""Tiinex's checksums: SHA-256, in unpadded base64url, of text whose line ends have been evened out."""

from base64 import urlsafe_b64encode
from hashlib import sha256
from itertools import takewhile

_FOOTER_HEADING = "# Continuity Integrity"
_FOOTER = f"\n\n---\n\n{_FOOTER_HEADING}\n\n- sha256-base64url-c14n-v2\n  - Towards: self\n  - Value:"


def checksum_v1(text: str) -> str:
    """What a child stores of its parent: it covers the lines above the footer."""
    return _digest("\n".join(takewhile(lambda line: line.strip() != _FOOTER_HEADING, _lines(text))))


def retired_checksum(text: str) -> str:
    """What children stored of their parents before v1: it covers all but the last line."""
    return _digest("\n".join(_lines(text)[:-1]))


def seal(body: str) -> str:
    """Append a v2 footer, which covers the whole file up to the value itself."""
    return f"{body}{_FOOTER} {_checksum_v2(body + _FOOTER)}\n"


def is_sealed(text: str) -> bool:
    """Whether the text ends with a footer from `seal` that still matches it."""
    covered, _, value = "\n".join(_lines(text)).rpartition(" ")
    return covered.endswith(_FOOTER) and value == _checksum_v2(covered)


def _checksum_v2(covered: str) -> str:
    # The space after "Value:" is hashed, although every other line loses its trailing spaces.
    return _digest("\n".join(_lines(covered)) + " ")


def _lines(text: str) -> list[str]:
    lines = text.rstrip().replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return [line.rstrip(" \t") for line in lines]


def _digest(text: str) -> str:
    return urlsafe_b64encode(sha256(text.encode()).digest()).decode().rstrip("=")
