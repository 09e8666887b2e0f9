"""Shortening and showing text for people."""

import re
import unicodedata

CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
"""The characters that a terminal would act on."""

_JOINER = "\u200d"
_VIRAMA_CLASS = 9
_JOINED_BY_OTHER_RULES = "\u200c\u0e33\u0eb3\uff9e\uff9f"  # the non-joiner, Thai and Lao AM, kana voicing


def smart_truncate(text: str, limit: int) -> str:
    """Cut to `limit` code points: at a sentence end, else at a space, if one lies in the last 40%."""
    if len(text) <= limit:
        return text
    window, earliest = text[:limit], limit * 6 // 10
    sentence_end = max(map(window.rfind, ".!?"))
    if sentence_end >= earliest and not _splits_character(text, sentence_end + 1):
        return window[: sentence_end + 1]
    if (space := window.rfind(" ")) >= earliest:
        return window[:space]
    while limit and _splits_character(text, limit):
        limit -= 1
    return text[:limit]


def shorten(text: str, limit: int) -> str:
    """`smart_truncate`, and an ellipsis where it cut."""
    return text if len(text) <= limit else f"{smart_truncate(text, limit)}…"


def _splits_character(text: str, cut: int) -> bool:
    before, after = text[cut - 1], text[cut]
    if _JOINER in (before, after) or unicodedata.category(after).startswith("M"):
        return True
    if after in _JOINED_BY_OTHER_RULES or before + after == "\r\n":
        return True
    if unicodedata.combining(before) == _VIRAMA_CLASS and after.isalpha():
        return True  # a conjunct of an Indic script
    if "\U0001f3fb" <= after <= "\U0001f3ff" or "\U000e0020" <= after <= "\U000e007f":
        return True  # a skin tone, or a tag of a regional flag
    if "\u1160" <= after <= "\u11ff":
        return True  # the vowel or last consonant of a decomposed Hangul syllable
    flag_letters = 0
    while cut - flag_letters >= 0 and "\U0001f1e6" <= text[cut - flag_letters] <= "\U0001f1ff":
        flag_letters += 1
    return flag_letters > 0 and flag_letters % 2 == 0


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or f'{noun}s'}"


def plain(text: str, keep: str = "") -> str:
    """Spell out each character that a terminal would act on, but for those in `keep`."""
    return CONTROLS.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)
