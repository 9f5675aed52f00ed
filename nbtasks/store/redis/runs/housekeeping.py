"""Doing deferred work, and deleting runs."""

from collections.abc import Callable

from nbtasks.store.contract.runs.housekeeping import Housekeeping
from nbtasks.store.redis.base import RedisBase
from nbtasks.store.redis.layout import name, text


class RedisHousekeeping(RedisBase, Housekeeping):
    """The scripts are in lua/housekeeping.lua."""

    def drain(self) -> bool:
        return bool(self._call("drain"))

    def forget(self, run: str, number: int | None = None) -> None:
        if number is None:
            self._call("forget", name(run))
            self._delete(run)
        else:
            self._call("forget", name(run), b"%06x" % number)

    def keep(self, run: str, is_kept: bool) -> None:
        self._call("keep", name(run), b"%d" % is_kept)

    def tidy(self, owner_is_gone: Callable[[str], bool]) -> bool:
        verdicts: list[bytes] = []
        for run, owner in self._call("due"):
            if owner and owner_is_gone(text(owner)):
                verdicts += run, owner
            else:
                verdicts += run, b""
        if verdicts:
            self._call("review", *verdicts)
        return bool(verdicts)

    def _finish_deferred(self) -> None:
        while self.drain():
            pass

    def _delete(self, run: str) -> None:
        while self._call("delete", name(run)):
            pass
