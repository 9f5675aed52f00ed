"""Steps that have needs. Each set of needs has a lane of its own, and only a worker knows which it has room for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from nbtasks.store.records import Backlog


class Backlogs(ABC):
    """What a worker asks of a store before it claims such steps.

    They are claimed only by a request that names their lane, and their timers are kept by the executors of the lane
    that they would be in with no needs. When such a lane gets its first step, every listed worker is posted
    `BACKLOG_LETTER`. It may be posted at other times too.
    """

    @abstractmethod
    def backlogs(self, lanes: Sequence[str]) -> list[Backlog]:
        """The lanes for needs beside these lanes that have QUEUED steps, in the order of their names.

        If there are any, those of `lanes` that have QUEUED steps are among them.
        """

    @abstractmethod
    def waker(self) -> Callable[[], None]:
        """A function for other threads, which ends this thread's wait in `finish_and_claim`, or else its next one."""
