"""A batch that has met a slow step must not hold up the steps around it."""

import math
import time
from typing import Final

from nbtasks.core.plan import QUEUED
from nbtasks.exceptions import StoreUnavailableError
from nbtasks.store.contract import Store
from nbtasks.store.records import Outcome
from nbtasks.worker.supervising.child import Child

RESCUE_AFTER: Final = 0.025  # a batch that is still running then has met a slow step
TRY_AGAIN_AFTER: Final = 0.2


def rescue(child: Child, store: Store) -> None:
    """Save the finished part of a batch, and hand back what waits behind its running step."""
    child.rescue_at = math.inf
    batch = child.journal.seize()
    if not (batch.running and (batch.done or batch.rest)):
        return
    try:
        store.finish_and_claim(child.holder, [*batch.done, *(Outcome(*ticket, QUEUED) for ticket in batch.rest)])
    except StoreUnavailableError:
        child.rescue_at = time.monotonic() + TRY_AGAIN_AFTER
