"""A `defaultdict` of any size, for an audit that must not grow with the log."""

import sqlite3
from typing import TypeVar

import msgspec

MAX_HELD_ITEMS = 5000

ValueT = TypeVar("ValueT")


class Spill(dict[str, ValueT]):
    """The newest items are in memory, and the rest in a temporary file that goes with `close`.

    Change a value before you ask for another: that may move it to the file.
    """

    def __init__(self, kind: type[ValueT]) -> None:
        self._kind, self._decoder = kind, msgspec.msgpack.Decoder(kind)
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE items (key TEXT PRIMARY KEY, value BLOB NOT NULL)")
        self._spilt = False

    def __missing__(self, key: str) -> ValueT:
        if len(self) >= MAX_HELD_ITEMS:
            self._spill()
        row = self._spilt and self._db.execute("SELECT value FROM items WHERE key = ?", (key,)).fetchone()
        value = self[key] = self._decoder.decode(row[0]) if row else self._kind()
        return value

    def _spill(self) -> None:
        rows = ((key, msgspec.msgpack.encode(self[key])) for key in sorted(self))
        with self._db:
            self._db.executemany("REPLACE INTO items VALUES (?, ?)", rows)
        self.clear()
        self._spilt = True

    def close(self) -> None:
        self._db.close()
