"""Times as whole milliseconds, and the days, hours and minutes that make up a range of them."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from attestream_contracts.api.queries import Bucket, GetStats
from attestream_contracts.times import to_datetime

SIZES: dict[Bucket, int] = {"day": 86_400_000, "hour": 3_600_000, "minute": 60_000}

_ORIGIN, _MILLISECOND = datetime.min.replace(tzinfo=UTC), timedelta(milliseconds=1)
"""No time is before it, so SQLite's division rounds each one down."""
_NEVER = 4_000_000 * SIZES["day"]


def to_ms(time: str) -> int:
    return (to_datetime(time) - _ORIGIN) // _MILLISECOND


def to_text(ms: int) -> str:
    return f"{(_ORIGIN + ms * _MILLISECOND).isoformat()[:19]}Z"


class Period(NamedTuple):
    since: int
    until: int
    bucket: int | None
    """The size of the buckets to group by, if any."""

    @classmethod
    def of(cls, query: GetStats) -> "Period":
        """Widened to whole buckets, or to whole minutes."""
        size = SIZES[query.bucket or "minute"]
        since, until = to_ms(query.since) if query.since else 0, to_ms(query.until) if query.until else _NEVER
        return cls(since - since % size, until + -until % size, size if query.bucket else None)

    def start_of(self, column: str) -> str:
        """SQL for the start of a time's bucket."""
        return f"{column} / {self.bucket} * {self.bucket}" if self.bucket else "NULL"

    def rows_of(self, table: str) -> str:
        """SQL for the fewest rows of a table of tallies that cover it, in the namespace `:namespace`."""
        parts = _cover(self.since, self.until, [self.bucket] if self.bucket else list(SIZES.values()))
        return (
            f"(VALUES {', '.join(map(str, parts)) or '(0, 0, 0)'}) CROSS JOIN {table}"
            " ON namespace = :namespace AND bucket = column1 AND start >= column2 AND start < column3"
        )


def _cover(since: int, until: int, sizes: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Each part is a size of bucket, and a range."""
    if sizes and since < until:
        size, *smaller = sizes
        first, last = since + -since % size, until - until % size
        if first < last:
            yield size, first, last
        for edge in ((since, first), (last, until)) if first < last else ((since, until),):
            yield from _cover(*edge, smaller)
