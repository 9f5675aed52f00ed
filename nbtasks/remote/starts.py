"""Whether a step that another system holds has started.

To the store it is running from when a dispatcher claims it. In a system that tells of every start, it is queued until
a progress note says that it has started, and another may say why it waits. A total of 0 sets those apart from its own.
"""

import time

from nbtasks.codec.notes import Progress
from nbtasks.codec.values import Codec
from nbtasks.core.diversion import DASK_QUEUE
from nbtasks.core.plan import QUEUED, STARTED
from nbtasks.store.records import Record


def are_reported(queue: str) -> bool:
    """Whether each of its jobs has one `Running`, at its start. A Celery worker need not say anything."""
    return queue == DASK_QUEUE


def mark(progress: Progress) -> Progress:
    """Make a PENDING or STARTED note say that the step is so from now."""
    return progress._replace(current=time.time(), total=0)


def is_queued(progress: Progress) -> bool:
    return progress.state == "PENDING" and progress.total == 0


def start_time(progress: Progress) -> float | None:
    if progress.state == "STARTED" and progress.total == 0:
        return progress.current
    return None


def corrected(record: Record, codec: Codec) -> Record:
    """As a queued step's, if it still waits in the other system."""
    if record.state != STARTED or not are_reported(record.queue):
        return record
    if record.value and not is_queued(Progress.unpack(record.value, codec)):
        return record
    return record._replace(state=QUEUED, started=0, holder="", value=b"")
