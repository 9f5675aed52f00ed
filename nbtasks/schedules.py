"""The names that projects import from `celery.schedules`."""

from nbtasks.schedule.crontabs import crontab
from nbtasks.schedule.kinds import BaseSchedule, schedstate, schedule

__all__ = ["BaseSchedule", "crontab", "schedstate", "schedule"]
