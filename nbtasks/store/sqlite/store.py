"""The SQLite store, put together from its five parts."""

from nbtasks.store.contract import Store
from nbtasks.store.sqlite.backlogs import SQLiteBacklogs
from nbtasks.store.sqlite.entries import SQLiteEntries
from nbtasks.store.sqlite.guarding import guard_contract
from nbtasks.store.sqlite.leases import SQLiteLeases
from nbtasks.store.sqlite.mail import SQLiteMail
from nbtasks.store.sqlite.runs import SQLiteRuns


@guard_contract
class SQLiteStore(SQLiteRuns, SQLiteLeases, SQLiteBacklogs, SQLiteMail, SQLiteEntries, Store):
    """The store in a folder, which is made if need be. `clock` is replaced in tests."""

    private = True
    max_value_size = 4 << 30
    keep_success = 30 * 86400.0

    def close(self) -> None:
        self._database.close()
