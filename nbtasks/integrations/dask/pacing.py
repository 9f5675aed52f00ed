"""Rate limits at the moment that steps start.

The store spaces steps out as they are handed to Dask. Those that then wait for a worker would start together.
"""

import threading
import time
from typing import Final

from nbtasks.control.rate_limits import INTERVAL
from nbtasks.core.calls import read_call
from nbtasks.store.contract import Store
from nbtasks.store.records import Claim

LONGEST_WAIT: Final = 5.0  # seconds, for which a step holds one of Dask's threads


def interval_of(store: Store, claim: Claim) -> float:
    """The least seconds between two starts of its task, or 0."""
    ordered = store.entry(INTERVAL.ordered, claim.task)
    if ordered:
        return float(ordered)
    return read_call(claim.call).interval


class Pacer:
    def __init__(self) -> None:
        self._last_starts: dict[str, float] = {}  # by task; some are still to come
        self._lock = threading.Lock()

    def wait_for_turn(self, task: str, interval: float) -> bool:
        """False, at once, if the turn is so far off that the step should wait in the store."""
        with self._lock:
            now = time.monotonic()
            start = now
            if task in self._last_starts:
                start = max(now, self._last_starts[task] + interval)
            if start - now > LONGEST_WAIT:
                return False
            self._last_starts[task] = start
        time.sleep(start - now)
        return True
