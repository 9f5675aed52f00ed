"""Sending on a schedule. A *tick* is one moment at which an entry is due.

schedule.py   `app.schedule`, which a user holds; status.py is what it tells of each entry
crontabs.py   `crontab(...)`; kinds.py has its base class, from which a project derives schedules of its own
rules.py      when ticks fall
entries.py    what is sent at them
states.py     what schedulers share through the store
              notebook_states.py keeps a notebook's own apart, and takes them along to another store
scheduler.py  how each tick comes to fire once; thread.py runs one in a notebook
history.py    finding the runs that an entry sent
"""

from nbtasks.schedule.crontabs import crontab
from nbtasks.schedule.schedule import Schedule

__all__ = ["Schedule", "crontab"]
