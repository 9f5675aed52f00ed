"""The lanes of steps that have needs."""

from collections.abc import Callable, Sequence

from nbtasks.store.contract.backlogs import Backlogs
from nbtasks.store.records import MOST_COUNTED, Backlog
from nbtasks.store.redis.base import RedisBase
from nbtasks.store.redis.layout import name, text


class RedisBacklogs(RedisBase, Backlogs):
    """The scripts are in lua/backlogs.lua."""

    def backlogs(self, lanes: Sequence[str]) -> list[Backlog]:
        found = self._call("backlogs", *map(name, lanes))
        return sorted(Backlog(text(lane), priority, min(steps, MOST_COUNTED)) for lane, priority, steps in found)

    def waker(self) -> Callable[[], None]:
        waiter = self._server.session().waiter
        return lambda: self._call("wake", waiter)
