"""Sending on a schedule.

`rules` says when ticks fall, `entries` what is sent at them, `ledger` what schedulers share through the store,
`scheduler` how each tick comes to fire once, and `schedule` is what a user holds.
"""

from nbtasks.schedule.crontabs import crontab
from nbtasks.schedule.schedule import Schedule

__all__ = ["Schedule", "crontab"]
