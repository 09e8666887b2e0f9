"""A dict of any size, for an audit that must not grow with the log."""

import sqlite3

MAX_HELD_ITEMS = 50_000


class Spill:
    """The newest items are in memory, and the rest in a temporary file that goes with `close`."""

    def __init__(self) -> None:
        self._held: dict[str, str] = {}
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE items (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID")

    def get(self, key: str, /) -> str | None:
        if key in self._held:
            return self._held[key]
        row = self._db.execute("SELECT value FROM items WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def __setitem__(self, key: str, value: str, /) -> None:
        self._held[key] = value
        if len(self._held) >= MAX_HELD_ITEMS:
            with self._db:
                self._db.executemany("REPLACE INTO items VALUES (?, ?)", sorted(self._held.items()))
            self._held.clear()

    def close(self) -> None:
        self._db.close()
