"""The contract for runs: sending, reading, steering and housekeeping, a file each."""

from nbtasks.store.contract.runs.housekeeping import Housekeeping
from nbtasks.store.contract.runs.reading import Reading
from nbtasks.store.contract.runs.sending import Sending
from nbtasks.store.contract.runs.steering import Steering


class Runs(Housekeeping, Reading, Sending, Steering):
    """All that is done to runs, apart from executing their steps."""
