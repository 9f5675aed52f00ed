"""The contract for runs: sending, holding, reading, steering and housekeeping, a file each."""

from nbtasks.store.contract.runs.holding import Holding
from nbtasks.store.contract.runs.housekeeping import Housekeeping
from nbtasks.store.contract.runs.reading import Reading
from nbtasks.store.contract.runs.sending import Sending
from nbtasks.store.contract.runs.steering import Steering


class Runs(Housekeeping, Reading, Sending, Steering, Holding):
    """All that is done to runs, apart from executing their steps."""
