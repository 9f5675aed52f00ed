"""Runs in SQLite: sending, holding, reading, steering and housekeeping, a file each."""

from nbtasks.store.contract.runs import Runs
from nbtasks.store.sqlite.runs.holding import SQLiteHolding
from nbtasks.store.sqlite.runs.housekeeping import SQLiteHousekeeping
from nbtasks.store.sqlite.runs.reading import SQLiteReading
from nbtasks.store.sqlite.runs.sending import SQLiteSending
from nbtasks.store.sqlite.runs.steering import SQLiteSteering


class SQLiteRuns(SQLiteSteering, SQLiteHolding, SQLiteSending, SQLiteHousekeeping, SQLiteReading, Runs):
    """All that is done to runs, apart from executing their steps."""
