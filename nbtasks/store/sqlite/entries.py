"""Entries: small named values, for the cache, saved groups and schedules."""

from nbtasks.store.contract.entries import Entries
from nbtasks.store.sqlite.base import SQLiteBase


class SQLiteEntries(SQLiteBase, Entries):
    """Rows of `entries`."""

    def entry(self, space: str, key: str) -> bytes | None:
        rows = self._rows("SELECT value FROM entries WHERE space = ? AND key = ?", space, key)
        return rows[0][0] if rows else None

    def entries(self, space: str) -> dict[str, bytes]:
        return dict(self._rows("SELECT key, value FROM entries WHERE space = ?", space))

    def put_entry(self, space: str, key: str, value: bytes, *, run: str | None = None) -> None:
        with self._change() as tx:
            run_key = self._row(tx, run).key if run else None
            tx.sql("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)", (space, key, value, run_key))

    def swap_entry(self, space: str, key: str, old: bytes | None, new: bytes, *, run: str | None = None) -> bool:
        with self._change() as tx:
            run_key = self._row(tx, run).key if run else None
            found = self.entry(space, key)
            if found == old:
                tx.sql("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)", (space, key, new, run_key))
        return found in (old, new)

    def delete_entries(self, space: str, key: str | None = None) -> None:
        with self._change() as tx:
            tx.sql("DELETE FROM entries WHERE space = ? AND key = coalesce(?, key)", (space, key))
