"""What counts as a word, in a text and in a query alike.

SQLite's `ascii` tokenizer parts words at ASCII marks and spaces, and takes any other character for a letter.
So ASCII goes to it as it is, and other text with its own marks turned into spaces.
"""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from attestream_contracts.limits import MAX_QUERY_CHARS

MIN_PREFIX_CHARS = 3
"""A shorter word of a query must match a whole word: too many begin with it."""

_BOUNDARY = " \ue000 "
"""A word that no text or query can hold, so that no phrase runs from one passage into the next."""
# Scripts without spaces between words. Each character is a word, and so any string of them is a phrase.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u1950-\u1aaf\u1b00-\u1b7f\u2e80-\u312f\u31a0-\u31ff\u3400-\ua4cf"
    "\ua980-\ua9ff\uaa60-\uaadf\uac00-\ud7ff\uf900-\ufaff\U0001aff0-\U0001b2ff\U00020000-\U0003ffff]"
)
_SILENT = re.compile("[\u00ad\u0307\u0591-\u05bd\u0640\u064b-\u0652\u200c-\u200f\u2060\ufe00-\ufe0f\ufeff]")
"""Joiners, and marks that one writer sets and another leaves out: vowel points, and the dot of a small İ."""
_ENCODED = re.compile(rf"(?<![\w+/])([\w+/]{{{MAX_QUERY_CHARS}}})[\w+/]{{1000,}}", re.ASCII)
"""Base64, such as a picture's, would fill the index with words that nobody wrote."""
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|[nrt])")
_TERM = re.compile(r'["“”„]([^"“”„]*)["“”„]|([^\s"“”„]+)')
_WORD = re.compile("[0-9a-z\x80-\U0010ffff]+")


class _Spacing(dict[int, str]):
    def __missing__(self, code: int) -> str:
        char = chr(code)
        category = unicodedata.category(char)
        if _SILENT.match(char):
            spaced = ""
        elif category[0] in "LMN":
            spaced = f" {char} " if _UNSPACED.match(char) else char
        else:
            spaced = f" {char} " if category in ("So", "Sc") and not char.isascii() else " "
        self[code] = spaced
        return spaced


_SPACING = _Spacing()


def folded(text: str) -> str:
    """The same for every case and Unicode form of a text."""
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())


def _spaced(text: str) -> str:
    return text if text.isascii() else folded(text).translate(_SPACING)


def unescaped(text: str) -> str:
    """JSON that was cut short cannot be parsed, but its escapes still stand for characters."""
    if not text.startswith(("{", "[")) or "\\" not in text:
        return text
    halves = _ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else " ", text)
    return halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def document(passages: Iterable[str]) -> str:
    """Passages as the tokenizer is given them."""
    shortened = (_ENCODED.sub(r"\1", text) if len(text) > 1000 else text for text in passages)
    return _BOUNDARY.join(map(_spaced, map(unescaped, shortened)))


class Term(NamedTuple):
    """A word of a query, or a phrase in quotation marks."""

    text: str
    quoted: bool

    @property
    def match(self) -> str | None:
        """In FTS5's syntax, of which a user's text can be no part. None if it holds no word."""
        words = _WORD.findall(_spaced(self.text))
        if not words:
            return None
        is_prefix = not self.quoted and len(words[-1]) >= MIN_PREFIX_CHARS and self.text.endswith(words[-1])
        return f'"{" ".join(words)}"{" *" * is_prefix}'


def terms_of(query: str) -> list[Term]:
    """A quotation mark that is never closed only parts words."""
    found = _TERM.findall(folded(query).replace("\0", " "))
    terms = (Term(word or " ".join(phrase.split()), not word) for phrase, word in found)
    return list(dict.fromkeys(term for term in terms if term.text))
