"""What waits in a worker's lanes, as its supervisor or one of its executors has read it."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from nbtasks.store.contract import Store
from nbtasks.store.records import Backlog


class Reading(NamedTuple):
    """Readings reach the supervisor in any order, and an old one must not hide a step that came after it."""

    began: float  # by a clock that all of a machine's processes share
    backlogs: list[Backlog]


def read_backlogs(store: Store, lanes: Sequence[str]) -> Reading:
    return Reading(time.perf_counter(), store.backlogs(lanes))
