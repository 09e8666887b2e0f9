"""Lists: pages by key, so that rows written between two requests neither repeat nor hide others."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, timedelta
from itertools import groupby
from sqlite3 import Connection, Cursor
from typing import Annotated, Any, TypeVar

import msgspec

from attestream_contracts.api.queries import ListDigests, Paged
from attestream_contracts.api.wire import Digest, Digests
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import MAX_PAGE_BYTES
from attestream_contracts.log.entry import Record
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.text import smart_truncate

Serial = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
KeyT = TypeVar("KeyT")
ItemT = TypeVar("ItemT")
Page = tuple[list[ItemT], int, str | None]
"""The items, how many there are in all, and the next page's cursor."""

DAILY_CHARS = 200
WEEKLY_CHARS = 300
MAX_DETAILS = DAILY_CHARS // 10
"""More than a day's digest has room for."""

CHAINS_SCHEMA = """
CREATE TABLE chains (
    key INTEGER PRIMARY KEY, namespace TEXT NOT NULL, id TEXT NOT NULL, updated_at TEXT NOT NULL,
    UNIQUE (namespace, id)
);
"""


def read_cursor(cursor: str, shape: type[KeyT]) -> KeyT:
    try:
        return msgspec.json.decode(urlsafe_b64decode(cursor + "=="), type=shape)
    except (ValueError, RecursionError):
        raise Refused(
            Code.INVALID_REQUEST, "that is not a cursor of this list; pass the last page's next"
        ) from None


def write_cursor(key: object) -> str:
    return urlsafe_b64encode(msgspec.json.encode(key)).decode().rstrip("=")


def is_full(items: int, size: int, limit: int) -> bool:
    return items == limit or size >= MAX_PAGE_BYTES


def take_page(rows: Iterable[Any], limit: int, shape: type[ItemT]) -> tuple[list[ItemT], str | None]:
    """Decode a page from rows of (JSON, *key), and give the cursor of the next page if rows remain."""
    items: list[ItemT] = []
    size, last_key = 0, None
    for document, *key in rows:
        if is_full(len(items), size, limit):
            return items, write_cursor(last_key)
        items.append(msgspec.json.decode(document, type=shape))
        size, last_key = size + len(document), key
    return items, None


def first(db: Connection, select: str, *values: object) -> Any:
    """The first column of the first row, or None."""
    row = db.execute(select, values).fetchone()
    return row[0] if row else None


class Rows:
    """The rows of a table that meet a condition, and hold the values given. None stands for any value."""

    def __init__(self, db: Connection, table: str, condition: str = "TRUE", /, **values: object) -> None:
        self._db, self._table, self._condition = db, table, condition
        self._values = {column: value for column, value in values.items() if value is not None}

    def where(self, **values: object) -> "Rows":
        return Rows(self._db, self._table, self._condition, **self._values | values)

    def select(self, columns: str, rest: str = "", *values: object) -> Cursor:
        select = f"SELECT {columns} FROM {self._table} WHERE {self._held()} {rest}"
        return self._db.execute(select, (*self._values.values(), *values))

    def update(self, **changes: object) -> None:
        assigned = ", ".join(f"{column} = ?" for column in changes)
        update = f"UPDATE {self._table} SET {assigned} WHERE {self._held()}"
        self._db.execute(update, (*changes.values(), *self._values.values()))

    def rewrite(self, shape: type[ItemT], change: Callable[[ItemT], ItemT], column: str = "view") -> None:
        """Change the JSON that each row holds."""
        for (rowid,) in self.select("rowid").fetchall():
            row = Rows(self._db, self._table, rowid=rowid)
            row.update(**{column: encode(change(msgspec.json.decode(row.first(column), type=shape)))})

    def _held(self) -> str:
        return " AND ".join([self._condition, *(f"{column} = ?" for column in self._values)])

    def first(self, column: str) -> Any:
        row = self.select(column).fetchone()
        return row[0] if row else None

    def count(self) -> int:
        return int(self.first("count(*)"))

    def after(
        self, cursor: str | None, columns: str = "view", *, back: bool = False, **key: object
    ) -> Cursor:
        """Each row's `columns` and then its key, in the key's order. `key` gives the type of each part."""
        named, order = ", ".join(key), ", ".join(f"{part} DESC" if back else part for part in key)
        shape: Any = tuple[*key.values()]  # type: ignore[misc]
        last = read_cursor(cursor, shape) if cursor else ()
        beyond = f"AND ({named}) {'<' if back else '>'} ({', '.join('?' * len(last))})" if last else ""
        return self.select(f"{columns}, {named}", f"{beyond} ORDER BY {order}", *last)

    def page(self, query: Paged[Any], shape: type[ItemT], **order: Any) -> Page[ItemT]:
        items, cursor = take_page(self.after(query.cursor, **order), query.limit, shape)
        return items, self.count(), cursor


def touch_chain(db: Connection, chain: ChainName, last: Record) -> int:
    upsert = "VALUES (NULL, ?, ?, ?) ON CONFLICT DO UPDATE SET updated_at = excluded.updated_at RETURNING key"
    return int(first(db, f"INSERT INTO chains {upsert}", chain.namespace, chain.id, last.entry.time))


def chain_key(db: Connection, namespace: str, kind: str, chain_id: str) -> int:
    if key := Rows(db, "chains", namespace=namespace, id=chain_id).first("key"):
        return int(key)
    raise Refused(
        Code.NOT_FOUND,
        f"namespace {namespace!r} has no {kind} chain {quoted(chain_id)}; list its chains to find the id",
    )


def page_of_chains(chains: Rows, query: Paged[object], shape: type[ItemT], *counted: Rows) -> Page[ItemT]:
    """By id. A summary is a chain's id, its share of each of `counted`, and a time."""
    summaries = (
        (encode(shape(name, *(rows.where(chain=key).count() for rows in counted), time)), name)  # type: ignore[call-arg]
        for key, time, name in chains.after(query.cursor, "key, updated_at", id=str)
    )
    taken, cursor = take_page(summaries, query.limit, shape)
    return taken, chains.count(), cursor


def page_of_digests(
    query: ListDigests, counts: Mapping[str, Mapping[str, int]], details: Callable[[str], Sequence[str]]
) -> Digests:
    """`counts` is by day, and `details` gives a day's sentences. It is asked only for the page's days."""
    weekly = query.period == "week"
    periods = [(start, list(days)) for start, days in groupby(sorted(counts), _monday_of if weekly else None)]
    (last,) = read_cursor(query.cursor, tuple[str]) if query.cursor else ("~",)

    def digest(days: Sequence[str]) -> Digest:
        dailies = [_daily_digest(day, counts[day], details(day)) for day in days]
        return _weekly_digest(dailies) if weekly else dailies[0]

    rows = ((encode(digest(days)), start) for start, days in reversed(periods) if start < last)
    digests, cursor = take_page(rows, query.limit, Digest)
    return Digests(digests, len(periods), cursor)


def _daily_digest(day: str, counts: Mapping[str, int], details: Sequence[str]) -> Digest:
    """The counts come first, so that no cut can take them."""
    counted = {name: number for name, number in counts.items() if number}
    parts = [", ".join(f"{number} {name}" for name, number in counted.items()), *details]
    return Digest(day, smart_truncate(" ".join(map(_sentence, parts)), DAILY_CHARS), counted)


def _weekly_digest(days: Sequence[Digest]) -> Digest:
    """Of the daily digests of one week, oldest first."""
    counts = sum((Counter(day.counts) for day in days), Counter[str]())
    text = smart_truncate(" | ".join(day.text for day in days), WEEKLY_CHARS)
    return Digest(_monday_of(days[0].start), text, dict(counts))


def _monday_of(day: str) -> str:
    moment = date.fromisoformat(day)
    return (moment - timedelta(days=moment.weekday())).isoformat()


def _sentence(text: str) -> str:
    line = " ".join(text.split())
    return line if line.endswith((".", "!", "?")) else f"{line}."
