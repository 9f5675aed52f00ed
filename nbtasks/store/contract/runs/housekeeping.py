"""Doing deferred work, and deleting runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable


class Housekeeping(ABC):
    """The work that no sender or executor waits for."""

    @abstractmethod
    def drain(self) -> bool:
        """Do a piece of the deferred work, and say whether any is left."""

    @abstractmethod
    def forget(self, run: str, number: int | None = None) -> None:
        """Delete a run, or mark one step FORGOTTEN and drop its value.

        While the run has open steps, the run is deleted when they end and a step is only marked.
        """

    @abstractmethod
    def keep(self, run: str, is_kept: bool) -> None:
        """Exempt a run from expiry, or end that, which starts its time to keep anew. Raises `UnknownResultError`."""

    @abstractmethod
    def tidy(self, owner_is_gone: Callable[[str], bool]) -> bool:
        """Do a piece of the housekeeping, and say whether more is due.

        It deletes expired runs with their blobs, entries and fixed ids, what dead senders left STAGING,
        and old mail. A run with open steps expires only if it has an owner and that owner is gone, and a
        kept or HELD run never does.
        """
