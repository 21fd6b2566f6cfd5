"""A mapping that may have millions of keys, and still takes only a few megabytes of memory."""

import sqlite3


class DiskMap:
    """Maps text to whole numbers, in a temporary SQLite database. `close` deletes it.

    SQLite unlinks the file as soon as it has made it, so even a killed process leaves nothing.
    """

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("PRAGMA journal_mode = OFF")
        self._database.execute("CREATE TABLE map (key PRIMARY KEY, value) WITHOUT ROWID")

    def get(self, key: str) -> int | None:
        row = self._database.execute("SELECT value FROM map WHERE key = ?", [key]).fetchone()
        return row[0] if row else None

    def put(self, key: str, value: int) -> None:
        self._database.execute("REPLACE INTO map VALUES (?, ?)", [key, value])

    def close(self) -> None:
        self._database.close()
