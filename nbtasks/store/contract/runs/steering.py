"""Stopping and resuming runs, and changing rate limits and caps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from nbtasks.store.records import Change


class Steering(ABC):
    """What a user's commands ask of a store."""

    @abstractmethod
    def cancel(self, run: str) -> None:
        """Make an unfinished run CANCELLED: its open steps that are not STARTED end as REVOKED."""

    @abstractmethod
    def revoke(self, run: str, numbers: Sequence[int]) -> None:
        """End these open steps as REVOKED, which skips what depends on them. A STARTED one is DOOMED."""

    @abstractmethod
    def prune(self, run: str, head: int, numbers: Sequence[int]) -> bool:
        """Mark `head` and these other steps TO_PRUNE, and say so; unless `head` has succeeded, or the run is gone.

        Those that wait end as PRUNED. A STARTED one is DOOMED, and ends as PRUNED. One that has ended keeps its state.
        """

    @abstractmethod
    def purge(self, owner: str, queue: str | None) -> int:
        """Revoke this owner's QUEUED, THROTTLED and DELAYED steps in one queue, or in all; count them."""

    @abstractmethod
    def pause(self, run: str, token: str) -> bool:
        """Finish the run's deferred work and make it PAUSED; False if another token has it paused.

        `tidy` cancels a run that stays PAUSED for a minute with no `rewrite`, as its resumer has died.
        """

    @abstractmethod
    def rewrite(self, run: str, token: str, changes: Sequence[Change]) -> None:
        """Change steps of a run paused under this token, or raise `ResumeError`.

        A ready step that is not reset stays in the lane that it is in, whoever owns the run after `unpause`.
        A reset step leaves its queue or its holder, and loses its value, retries, losses and times.
        """

    @abstractmethod
    def unpause(self, run: str, token: str, owner: str, context: str) -> None:
        """Make it ACTIVE, log RESUMED, and settle its WAITING steps that wait for nothing."""

    @abstractmethod
    def swap_context(self, run: str, old: str, new: str) -> bool:
        """Change a run's context if it is `old`, and say whether it is now `new`. Later claims carry it."""

    @abstractmethod
    def hand_over(self, run: str, owner: str, new_owner: str) -> None:
        """If the run is `owner`'s, make it `new_owner`'s, and move its ready steps to their lanes. Neither is "".

        No step changes its state. One that is STARTED goes to its new lane if it is handed back.
        """

    @abstractmethod
    def set_interval(self, task: str, interval: float | None) -> None:
        """Override the `interval` of every step of a task. 0 lifts its limit; None ends the override."""

    @abstractmethod
    def set_cap(self, task: str, cap: int | None) -> None:
        """Override the `cap` of every step of a task. None ends the override.

        Running steps go on. Those that started with no cap at all are not counted.
        """
