"""Whether a step that another system holds has started.

To the store it is running from when a dispatcher claims it. A system that tells of every start says more in two
progress notes, which a total of 0 sets apart from a step's own.
"""

import time

from nbtasks.codec.notes import Progress
from nbtasks.codec.values import Codec
from nbtasks.core.plan import QUEUED, STARTED
from nbtasks.store.records import Record, is_reserved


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
    if record.state != STARTED or not record.value or not is_reserved(record.queue):
        return record
    if not is_queued(Progress.unpack(record.value, codec)):
        return record
    return record._replace(state=QUEUED, started=0, holder="", value=b"")
