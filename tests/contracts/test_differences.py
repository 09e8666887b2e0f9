import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import UNSET, Raw

from attestream_contracts.differences import MAX_SHOWN_CHARS, differences, without
from attestream_contracts.jsontext import value_of
from attestream_contracts.runs.alignment import align

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from(["", "a", "1"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner, max_size=3),
    max_leaves=6,
)


def lines(before, after, ignore=()):
    return list(map(str, differences(before, after, ignore)))


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({"a": 1, "b": 2.0}, {"b": 2, "a": 1}, []),
        ([Raw(b"1.50")], [1.5], []),
        ([True], [1], ["[0]: true -> 1"]),
        ({"city": "Oslo"}, {"city": "Bergen"}, ['city: "Oslo" -> "Bergen"']),
        ({"a": None}, {"b c": [1]}, ["a: null -> (absent)", '["b c"]: (absent) -> [1]']),
        ([1, 2, 3], [1, 9, 2, 3], ["[1]: (absent) -> 9"]),
        ({"m": [{"text": "a"}]}, {"m": [{"text": "a\x9b"}]}, ['m[0].text: "a" -> "a\\x9b"']),
        (UNSET, "x", ['(absent) -> "x"']),
    ],
)
def test_each_difference_has_its_place_and_both_sides(before, after, expected):
    assert lines(before, after) == expected


def test_a_long_text_is_shown_where_it_first_differs():
    (found,) = differences("x" * 9000 + " in Oslo " + "y" * 9000, "x" * 9000 + " in Bergen " + "y" * 9000)
    assert "x in Oslo y" in found.before
    assert "x in Bergen y" in found.after
    assert len(found.before) == len(found.after) == MAX_SHOWN_CHARS + 2


@pytest.mark.parametrize("ignored", ["now", "calls[0].now", "calls[*].now", "*.now", "calls[0]"])
def test_a_key_or_a_path_can_be_ignored(ignored):
    before, after = ({"calls": [{"now": time}], "n": time} for time in (1, 2))
    assert lines(before, after, [ignored]) == ["n: 1 -> 2"]
    assert lines(without(before, [ignored]), without(after, [ignored])) == ["n: 1 -> 2"]


@given(VALUES, VALUES)
def test_there_is_a_difference_exactly_where_the_json_values_are_not_the_same(before, after):
    same = value_of(json.dumps(before).encode()) == value_of(json.dumps(after).encode())
    assert (lines(before, after) == []) == same
    assert lines(before, before) == []


@given(st.text("abAB", max_size=12), st.text("abAB", max_size=12))
def test_an_alignment_holds_every_item_once_and_pairs_only_what_is_alike(ours, theirs):
    pairs = list(align(ours, theirs, [str, str.lower]))
    assert ["".join(filter(None, side)) for side in zip(("", ""), *pairs, strict=True)] == [ours, theirs]
    assert all(one.lower() == other.lower() for one, other in pairs if one and other)
    assert list(align(ours, ours, [str])) == list(zip(ours, ours, strict=True))
