"""The embedded store: one SQLite file in WAL mode, with large values as files beside it."""

from nbtasks.store.sqlite.store import SQLiteStore

__all__ = ["SQLiteStore"]
