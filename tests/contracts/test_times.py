"""Times as people and programs write them."""

from contextlib import suppress
from datetime import timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from attestream_contracts.errors import Refused
from attestream_contracts.times import elapsed_ms, parse_time
from tests.support.history import History, started


@pytest.mark.parametrize(
    ("written", "stored", "flagged"),
    [
        ("2026-05-22T12:00:00.104444+02:00", "2026-05-22T12:00:00.104444+02:00", False),
        ("2026-05-22T10:00:00.123456789012Z", "2026-05-22T10:00:00.123456789012Z", False),
        ("2016-12-31T23:59:60Z", "2016-12-31T23:59:60Z", False),
        (" 2026-05-22 12:00:00,5 +0200 ", "2026-05-22T10:00:00.5Z", False),
        ("2026-05-22t10:00z", "2026-05-22T10:00:00Z", False),
        ("2026-05-22 10:00:00 UTC", "2026-05-22T10:00:00Z", False),
        ("2026-05-22T10:00:00", "2026-05-22T10:00:00Z", True),
        ("2026-05-22", "2026-05-22T00:00:00Z", True),
        (1779444000.25, "2026-05-22T10:00:00.25Z", False),
        (1779444000123, "2026-05-22T10:00:00.123Z", False),
    ],
)
def test_a_time_is_stored_as_rfc_3339(written, stored, flagged):
    record = History().add(started("r") | {"time": written})
    assert (record.entry.time, record.notes.flags) == (stored, ("time_zone_assumed",) * flagged)
    assert parse_time(stored).key == parse_time(str(written)).key
    assert len(parse_time(stored).key) == 30


@pytest.mark.parametrize(
    "written",
    ["", "22/05/2026", "2026-02-30", "2026-05-22T10:00.5", "0001-01-01T00:00+01", "20260522", "١٢٣"],
)
def test_what_is_no_time_is_refused(written):
    with pytest.raises(Refused, match="is not a time"):
        parse_time(written)


zones = st.integers(-1439, 1439).map(lambda minutes: timezone(timedelta(minutes=minutes)))
moments = st.datetimes(timezones=zones).filter(lambda moment: 1 < moment.year < 9999)


@given(moments, moments)
def test_keys_sort_as_the_moments_do(one, other):
    assert (parse_time(one.isoformat()).key < parse_time(other.isoformat()).key) == (one < other)


@given(st.from_regex(r"\d{4}-[01]\d-[0-3]\dT[0-2]\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)?", fullmatch=True))
def test_anything_like_a_time_is_refused_or_stored_readably(text):
    parsed = None
    with suppress(Refused):
        parsed = parse_time(text)
    assert parsed is None or parse_time(parsed.text).key == parsed.key


def test_elapsed_time_is_never_negative():
    earlier, later = "2026-05-22T12:00:00+02:00", "2026-05-22T10:00:01.5Z"
    assert (elapsed_ms(earlier, later), elapsed_ms(later, earlier)) == (1500, 0)
