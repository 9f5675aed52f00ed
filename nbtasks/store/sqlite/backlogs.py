"""The lanes of steps that have needs."""

from collections.abc import Callable, Sequence
from typing import Final

from nbtasks.core.plan import QUEUED
from nbtasks.store.contract.backlogs import Backlogs
from nbtasks.store.records import MOST_COUNTED, NEEDS_MARK, Backlog
from nbtasks.store.sqlite.base import SQLiteBase

_QUEUED: Final = f"FROM steps WHERE state = {QUEUED}"
# It leaps through the index from one lane to the next.
_LANES_BETWEEN: Final = (
    f"WITH RECURSIVE lanes (name) AS (SELECT min(lane) {_QUEUED} AND lane > ?1 AND lane < ?2"
    f" UNION ALL SELECT (SELECT min(lane) {_QUEUED} AND lane > name AND lane < ?2) FROM lanes WHERE name IS NOT NULL)"
    " SELECT name FROM lanes WHERE name IS NOT NULL"
)
_BACKLOG: Final = (
    "SELECT min(priority), count(*)"
    f" FROM (SELECT priority {_QUEUED} AND lane = ? ORDER BY priority LIMIT {MOST_COUNTED})"
)
_AFTER_MARK: Final = chr(ord(NEEDS_MARK) + 1)


class SQLiteBacklogs(SQLiteBase, Backlogs):
    """They are read from the index of queued steps, so there is no list of them to keep true."""

    def backlogs(self, lanes: Sequence[str]) -> list[Backlog]:
        names = [
            name for lane in lanes for (name,) in self._rows(_LANES_BETWEEN, lane + NEEDS_MARK, lane + _AFTER_MARK)
        ]
        if not names:
            return []
        found = [Backlog(name, *self._rows(_BACKLOG, name)[0]) for name in sorted([*names, *lanes])]
        return [backlog for backlog in found if backlog.steps]

    def waker(self) -> Callable[[], None]:
        port = self._database.session().port
        return lambda: self._database.session().wake([port])
