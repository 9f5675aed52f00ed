"""What all parts of the SQLite store work with."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, TypeVar

from nbtasks.exceptions import UnknownResultError
from nbtasks.store.sqlite.blobs import Blobs
from nbtasks.store.sqlite.damage import set_damage_aside
from nbtasks.store.sqlite.database import Database
from nbtasks.store.sqlite.guarding import guarded
from nbtasks.store.sqlite.transaction import RunRow, Transaction

LONGEST_SLEEP: Final = 1.0  # a wake-up is a datagram, and can be lost

Result = TypeVar("Result")


class SQLiteBase:
    """The database and the blobs, and the ways to read and change them."""

    def __init__(self, folder: Path, clock: Callable[[], float] = time.time) -> None:
        self.folder = folder
        self.location = str(folder)
        self._database = Database(folder)
        self._blobs = Blobs(self._database)
        self._clock = clock
        self._dropped_files: list[str] = []

    def _rows(self, sql: str, *parameters: Any) -> list[Any]:
        return self._database.session().rows(sql, parameters)

    def _change(self) -> Transaction:
        return Transaction(self._database.session_for_writing(), self._clock, self._dropped_files)

    def _row(self, tx: Transaction, run: str) -> RunRow:
        row = tx.run(run)
        if row is None:
            raise UnknownResultError(f"The store has no run {run}.")
        return row

    @guarded
    def _despite_damage(self, action: Callable[..., Result], *arguments: Any) -> Result:
        """For changes that all workers make, where one malformed row would stop them all."""
        try:
            return action(*arguments)
        except (ValueError, TypeError):
            with self._change() as tx:
                set_damage_aside(tx)  # another process may have done so first
        return action(*arguments)

    def _delete_dropped_files(self) -> None:
        digests = self._dropped_files[:]
        if digests:
            del self._dropped_files[: len(digests)]
            with self._change() as tx:
                self._blobs.delete_unused_files(tx, digests)
