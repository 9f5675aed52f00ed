"""Pacing for regular work."""

import time
from collections.abc import Callable
from typing import Final, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
LONGEST_PAUSE: Final = 10.0


class Periodic(Generic[P, R]):
    """Runs a function at most once a period, and for about a tenth of the time if it has many steps to look at."""

    def __init__(self, period: float, function: Callable[P, R]) -> None:
        self._period = period
        self._function = function
        self._due = 0.0

    def run_if_due(self, *args: P.args, **kwargs: P.kwargs) -> R | None:
        began = time.monotonic()
        if began < self._due:
            return None
        try:
            return self._function(*args, **kwargs)
        finally:
            ended = time.monotonic()
            pause = min(10 * (ended - began), LONGEST_PAUSE)
            self._due = ended + max(self._period, pause)
