"""Shortening text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from attestream_contracts.errors import quoted
from attestream_contracts.text import shorten, smart_truncate


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("Twenty chars exactly", "Twenty chars exactly"),
        ("Backups done. Restore is next", "Backups done."),
        ("Backup done. Go restore it now", "Backup done. Go"),
        ("Ok. Restore starts after lunch", "Ok. Restore starts"),
        ("Upgraded to v2.10 this morning", "Upgraded to v2."),
        ("See abcdefghijklmnopqrstuvwxyz", "See abcdefghijklmnop"),
        ("abcdefghijklmn\nopqrstuvwxyz", "abcdefghijklmn\nopqrs"),
    ],
)
def test_text_is_cut_at_a_sentence_or_a_word_if_one_ends_late_enough(text, short):
    assert smart_truncate(text, 20) == short


@pytest.mark.parametrize(
    "character",
    ["e\u0301", "👍🏽", "👩\u200d🚀", "🇸🇪", "\u1112\u1161\u11ab", "!\ufe0f", "\r\n", "क्षि", "น้ำ", "ｶﾞ"],
)
def test_any_cut_keeps_characters_whole(character):
    for limit in range(10):
        assert smart_truncate(character * 9, limit) == character * (limit // len(character))


@given(st.text(), st.integers(0, 30))
def test_the_result_is_a_beginning_that_fits(text, limit):
    short = smart_truncate(text, limit)
    assert text.startswith(short)
    assert len(short) <= limit


def test_an_ellipsis_marks_a_cut_and_messages_are_cut_alike():
    assert shorten("Twenty chars exactly", 20) == "Twenty chars exactly"
    assert shorten("Backup done. Go restore it now", 20) == "Backup done. Go…"
    assert quoted("👍🏽" * 9, 5) == "'👍🏽👍🏽'…"
