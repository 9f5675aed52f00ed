"""Stopping and resuming runs, and changing rate limits and caps."""

from collections.abc import Sequence

from nbtasks.store.contract.runs.steering import Steering
from nbtasks.store.pieces import PIECE, pieces
from nbtasks.store.records import Change
from nbtasks.store.redis.layout import name, optional, pack_changes
from nbtasks.store.redis.runs.housekeeping import RedisHousekeeping
from nbtasks.store.redis.runs.reading import RedisReading


class RedisSteering(RedisHousekeeping, RedisReading, Steering):
    """The scripts are in lua/steering.lua."""

    def cancel(self, run: str) -> None:
        self._call("cancel", name(run))
        self._finish_deferred()

    def revoke(self, run: str, numbers: Sequence[int]) -> None:
        self._finish_deferred()  # a step that is still STAGED could not be told from one outside the run
        for some in pieces(numbers):
            self._call("revoke", name(run), *[b"%06x" % number for number in some])
        self._finish_deferred()

    def prune(self, run: str, head: int, numbers: Sequence[int]) -> bool:
        self._finish_deferred()
        for some in pieces([head, *numbers]):
            if not self._call("prune", name(run), *[b"%06x" % number for number in (head, *some)]):
                return False
        self._finish_deferred()
        return True

    def purge(self, owner: str, queue: str | None) -> int:
        self._finish_deferred()
        count = sum(
            self._call("purge", name(run.id), b"%d" % first, *optional(queue), once=True)
            for run in self.runs(-1, owner=owner)
            for first in range(0, run.size, PIECE)
        )
        self._finish_deferred()
        return int(count)

    def pause(self, run: str, token: str) -> bool:
        while True:
            answer = self._call("pause", name(run), name(token))
            if answer is not None:  # or else it did a piece of deferred work first
                return bool(answer)

    def rewrite(self, run: str, token: str, changes: Sequence[Change]) -> None:
        for some in pieces(changes):
            self._call("rewrite", name(run), name(token), pack_changes(some))

    def unpause(self, run: str, token: str, owner: str, context: str) -> None:
        self._call("unpause", name(run), name(token), name(owner), context.encode())
        self._finish_deferred()

    def swap_context(self, run: str, old: str, new: str) -> bool:
        return bool(self._call("swap_context", name(run), old.encode(), new.encode()))

    def hand_over(self, run: str, owner: str, new_owner: str) -> None:
        first = 0
        while self._call("hand_over", name(run), name(owner), name(new_owner), b"%d" % first):
            first += PIECE

    def set_interval(self, task: str, interval: float | None) -> None:
        self._call("set_interval", name(task), b"%.17g" % (-1 if interval is None else interval))

    def set_cap(self, task: str, cap: int | None) -> None:
        self._call("set_cap", name(task), b"" if cap is None else b"%d" % cap)
