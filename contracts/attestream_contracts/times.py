"""Times as people and programs write them. Nothing here reads a clock."""

import re
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache

import msgspec

from attestream_contracts.errors import Code, Refused, quoted

_WRITTEN = re.compile(
    r"(\d{4}-\d\d-\d\d)(?:[Tt ](\d\d:\d\d)(:\d\d)?(?:[.,](\d{1,30}))?\s*([Zz]|UTC|[+-]\d\d(?::?\d\d)?)?)?",
    re.ASCII,
)
_USUAL = re.compile(r"(\d{4}-\d\d-\d\dT(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d)(?:\.(\d{1,9}))?Z", re.ASCII)
_RFC_3339 = re.compile(r"[\d-]{10}T[\d:]{8}(\.\d+)?(Z|[+-]\d\d:[0-5]\d)", re.ASCII)
# Unix times from 1973 to 2286: a seconds count and a milliseconds count never have the same length.
_UNIX_SECONDS = re.compile(r"(\d{9,10})(?:\.(\d{1,9}))?", re.ASCII)
_UNIX_MILLISECONDS = re.compile(r"(\d{9,10})(\d{3})(?:\.(\d{1,6}))?", re.ASCII)
_AGO = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?([smhdw])", re.ASCII)
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Time(msgspec.Struct, frozen=True, gc=False):
    text: str
    """RFC 3339: as it was written if it was that already, else in UTC."""
    key: str
    """UTC with nine decimals, so that the order of keys as text is their order in time."""
    zone_assumed: bool = False


def parse_time(written: str) -> Time:
    if (usual := _USUAL.fullmatch(written)) and _is_day(written[:10]):  # as programs write nearly all
        whole, fraction = usual.groups("")
        return Time(written, f"{whole}.{fraction.ljust(9, '0')}Z")
    text = written.strip()
    try:
        moment, fraction, zone_assumed = _read(text)
    except (ValueError, OverflowError):
        raise Refused(
            Code.INVALID_TIME,
            f"{quoted(written)} is not a time; write it like 2026-05-22T10:00:00Z, "
            "or as Unix seconds or milliseconds. To ask about the past, 24h and 7d do too",
        ) from None
    whole = moment.isoformat()[:19]
    if not _RFC_3339.fullmatch(text):
        text = f"{whole}.{fraction}Z" if fraction else f"{whole}Z"
    return Time(text, f"{whole}.{fraction:0<9.9}Z", zone_assumed)


def absolute(written: str, now: datetime) -> str:
    """`24h` and `7d` are that long before `now`. Any other text stays as it is."""
    if not (ago := _AGO.fullmatch(written.strip())):
        return written
    seconds = min(float(ago[1]) * _SECONDS[ago[2]], (now - _EPOCH).total_seconds())
    return format_time(now - timedelta(seconds=seconds))


@lru_cache(maxsize=1024)
def _is_day(text: str) -> bool:
    try:
        date.fromisoformat(text)
    except ValueError:
        return False
    return True


def _read(text: str) -> tuple[datetime, str, bool]:
    if written := _WRITTEN.fullmatch(text):
        day, minute, second, fraction, zone = written.groups("")
        if fraction and not second:
            raise ValueError(text)
        if second == ":60":  # a leap second, which RFC 3339 has and datetime lacks
            second, fraction = ":59", "999999999"
        offset = zone if zone[:1] in ("+", "-") else "Z"
        moment = datetime.fromisoformat(f"{day}T{minute or '00:00'}{second}{offset}")
        return moment.astimezone(UTC), fraction, not zone
    if unix := _UNIX_SECONDS.fullmatch(text) or _UNIX_MILLISECONDS.fullmatch(text):
        seconds, *decimals = unix.groups("")
        return _EPOCH + timedelta(seconds=int(seconds)), "".join(decimals), False
    raise ValueError(text)


def to_datetime(text: str) -> datetime:
    return datetime.fromisoformat(parse_time(text).key)


def format_time(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def elapsed_ms(start: str, end: str) -> int:
    """Never negative, though two producers' clocks may disagree."""
    return max(0, round((to_datetime(end) - to_datetime(start)) / timedelta(milliseconds=1)))
