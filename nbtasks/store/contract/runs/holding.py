"""Runs that are written before a database's commit, and start only after it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from nbtasks.core.plan import Plan
from nbtasks.store.records import NewRun


class Holding(ABC):
    """A HELD run can be read, and its steps are all WAITING. It never expires, and is not among its owner's `runs`.

    It stops being HELD once: by `submit`, `release`, `cancel` or `discard`. Nothing else may change its steps.
    """

    @abstractmethod
    def hold(self, run: NewRun, plan: Plan, lease: float) -> None:
        """As `submit`, but the run is HELD, and its hold lapses in `lease` seconds, which are more than 0."""

    @abstractmethod
    def renew_holds(self, runs: Sequence[str], lease: float) -> None:
        """Have the holds of those that are HELD lapse `lease` seconds from now, whether or not they have lapsed."""

    @abstractmethod
    def lapsed_holds(self) -> list[str]:
        """The HELD runs whose holds have lapsed, by the store's clock."""

    @abstractmethod
    def release(self, run: str, owner: str, context: str) -> None:
        """If the run is HELD, make it ACTIVE with this owner and context. Delays count from now."""

    @abstractmethod
    def discard(self, run: str) -> None:
        """Delete the run if it is HELD."""
