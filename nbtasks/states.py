"""The states that `handle.state` gives, and sets of them, under Celery's names."""

from typing import Final

PENDING: Final = "PENDING"
STARTED: Final = "STARTED"
RETRY: Final = "RETRY"
SUCCESS: Final = "SUCCESS"
FAILURE: Final = "FAILURE"
REVOKED: Final = "REVOKED"
IGNORED: Final = "IGNORED"

# Only Celery's events have these.
RECEIVED: Final = "RECEIVED"
REJECTED: Final = "REJECTED"

# Only nbtasks has these.
INTERRUPTED: Final = "INTERRUPTED"  # its workers have gone, and it can be resumed
PRUNED: Final = "PRUNED"
UNKNOWN: Final = "UNKNOWN"  # the store has no such id

# A state is in the first exactly when `handle.ready()`, so that a loop which waits for one ends.
READY_STATES: Final = frozenset({SUCCESS, FAILURE, REVOKED, IGNORED, PRUNED})
UNREADY_STATES: Final = frozenset({PENDING, RECEIVED, STARTED, REJECTED, RETRY, INTERRUPTED, UNKNOWN})
EXCEPTION_STATES: Final = frozenset({RETRY, FAILURE, REVOKED})
PROPAGATE_STATES: Final = frozenset({FAILURE, REVOKED})
ALL_STATES: Final = READY_STATES | UNREADY_STATES
