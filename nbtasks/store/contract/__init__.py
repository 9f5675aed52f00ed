"""What a store does. It knows steps, counters, lanes, leases and events, and no canvas words.

`Store` joins five contracts: `runs/`, `leases.py`, `backlogs.py`, `mail.py` and `entries.py`. The SQLite and Redis
stores keep each in a file of the same name.

Every method is safe to call from any thread, and safe to repeat after `StoreUnavailableError`, when the
first call may or may not have taken effect. Each atomic change is of bounded size: work that grows with a
run is left as *deferred work*, which `drain` and every `finish_and_claim` work off a piece at a time.

A write that is larger than the whole store raises `LimitExceededError`, as waiting could not make room for it.

Malformed data that `finish_and_claim` meets is set aside with a line in the log `nbtasks.store`. A step that cannot be
read cancels its run.
"""

from abc import abstractmethod

from nbtasks.store.contract.backlogs import Backlogs
from nbtasks.store.contract.entries import Entries
from nbtasks.store.contract.leases import Leases
from nbtasks.store.contract.mail import Mail
from nbtasks.store.contract.runs import Runs


class Store(Runs, Leases, Backlogs, Mail, Entries):
    """Everything that the rest of nbtasks asks of a store."""

    private: bool  # only this user can write it, so its pickles need no signature
    max_value_size: int  # the default limit, in bytes
    keep_success: float  # the default for `result_expires`, in seconds
    location: str  # for people: holds no password

    @abstractmethod
    def close(self) -> None: ...
