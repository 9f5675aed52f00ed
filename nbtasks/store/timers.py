"""The times that the stores share, and who wakes up when a delayed step is due, or a rate limit allows another start.

Idle executors look at the store once a second, so a timer that is further off needs nobody's attention. For a
nearer one, the first executor of a lane to see it becomes the lane's *timekeeper*: it alone shortens its sleep, and
it alone is woken when an earlier timer is set. If it leaves to do work, another idle executor is woken to take over.
"""

from typing import Final

GRACE_PERIOD: Final = 60  # seconds that a half-written run, a paused one, or uncollected mail is left alone
SOON: Final = 1  # seconds; no less than an idle executor's longest sleep
TIMEKEEPER_TERM: Final = 2  # seconds from its last look, after which a dead or frozen one is replaced
