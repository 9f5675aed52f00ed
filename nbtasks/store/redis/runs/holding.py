"""Runs that are written before a database's commit, and start only after it."""

from collections.abc import Sequence

from nbtasks.core.plan import Plan
from nbtasks.store.contract.runs.holding import Holding
from nbtasks.store.pieces import pieces
from nbtasks.store.records import NewRun
from nbtasks.store.redis.layout import name, text
from nbtasks.store.redis.runs.sending import RedisSending


class RedisHolding(RedisSending, Holding):
    """The scripts are in lua/holding.lua."""

    def hold(self, run: NewRun, plan: Plan, lease: float) -> None:
        self._write(run, plan, lease)

    def renew_holds(self, runs: Sequence[str], lease: float) -> None:
        for some in pieces(runs):
            self._call("renew_holds", b"%r" % lease, *map(name, some))

    def lapsed_holds(self) -> list[str]:
        return list(map(text, self._call("lapsed_holds")))

    def release(self, run: str, owner: str, context: str) -> None:
        if self._call("release", name(run), name(owner), context.encode()):
            self._finish_deferred()

    def discard(self, run: str) -> None:
        if self._call("discard", name(run)):
            self._delete(run)
