"""When a schedule's ticks fall. Moments are Unix times, so only a cron rule has to think of daylight saving."""

import contextlib
import math
from abc import ABC, abstractmethod
from datetime import datetime, timedelta, tzinfo
from typing import Any, Final

from cronsim import CronSim, CronSimError

from nbtasks.core import quantities
from nbtasks.exceptions import ConfigurationError
from nbtasks.schedule.crontabs import FIELDS, crontab

SHORTEST: Final = 0.001  # seconds between ticks
LONGEST: Final = 100 * 365 * 86400
NICKNAMES: Final = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Rule(ABC):
    text: str  # for people
    meaning: str  # equal for rules whose ticks are the same

    def start(self, now: float) -> float:
        """The moment from which the first tick of a new entry is counted."""
        return now

    @abstractmethod
    def after(self, last: float) -> float:
        """The tick that follows `last`."""

    @abstractmethod
    def latest(self, due: float, now: float) -> float:
        """The last tick up to `now`, given one that is due."""


class Every(Rule):
    """With `relative`, ticks fall on the whole minute, hour or day, whichever is the largest that fits."""

    def __init__(self, seconds: float, zone: tzinfo, relative: bool) -> None:
        self.seconds, self.zone, self.relative = seconds, zone, relative
        size, unit = next(((n, u) for n, u in ((86400, "d"), (3600, "h"), (60, "min")) if not seconds % n), (1, "s"))
        self.text = f"every {seconds / size:g} {unit}"
        self.meaning = f"{seconds!r} {zone if relative else ''}"

    def start(self, now: float) -> float:
        unit = next((unit for unit in (86400, 3600, 60) if self.relative and self.seconds >= unit), None)
        if unit is None:
            return round(now, 3)
        offset = datetime.fromtimestamp(now, self.zone).utcoffset() or timedelta()
        return math.floor(now) - (math.floor(now) + offset.total_seconds()) % unit

    def after(self, last: float) -> float:
        return round(last + self.seconds, 6)

    def latest(self, due: float, now: float) -> float:
        return round(due + (now - due + 1e-6) // self.seconds * self.seconds, 6)


class Cron(Rule):
    """One that names hours follows the wall clock, and one for every hour follows elapsed time.

    So a daily job fires once in a repeated hour, and at the end of a skipped one.
    """

    def __init__(self, fields: str, zone: tzinfo, text: str, both_days: bool = False) -> None:
        self.zone, self.text, self.both_days = zone, text, both_days
        # With a field for seconds, cronsim leaves clock changes to us.
        self.fields = f"0 {fields}" if len(fields.split()) == 5 else fields
        self.meaning = f"{self.fields} {both_days} {zone}"
        try:
            times = self._times(datetime(2000, 1, 1))
            next(times)
        except CronSimError as error:
            raise ConfigurationError(
                f"{text!r} is not a cron string ({str(error).lower()}). Write five fields, such as '30 7 * * mon-fri'."
            ) from None
        except StopIteration:
            raise ConfigurationError(f"No date matches {text}.") from None
        self.by_wall_clock = len(times.hours) < 24

    def _times(self, start: datetime) -> CronSim:
        times = CronSim(self.fields, start)
        times.day_and |= self.both_days  # cron takes the day of the month or of the week, and Celery wants both
        return times

    def after(self, last: float) -> float:
        start = datetime.fromtimestamp(last, self.zone)
        times = self._times(start.replace(tzinfo=None) if self.by_wall_clock else start)
        return next(tick for tick in map(self._moment, times) if tick > last)

    def _moment(self, time: datetime) -> float:
        if time.tzinfo:
            return time.timestamp()
        while True:
            moment = time.replace(tzinfo=self.zone, fold=0).timestamp()
            if datetime.fromtimestamp(moment, self.zone).replace(tzinfo=None) == time:
                return moment
            time = time.replace(second=0) + timedelta(minutes=1)  # the clocks skip it

    def latest(self, due: float, now: float) -> float:
        window = 1  # looking back from now, so that a year of missed minutes is not walked through
        while now - window > due and self.after(now - window) > now:
            window *= 2
        tick = self.after(now - window) if now - window > due else due
        while (following := self.after(tick)) <= now:
            tick = following
        return tick


def read_rule(schedule: Any, zone: tzinfo, relative: bool = False) -> Rule:
    if hasattr(schedule, "run_every"):  # Celery's own objects, from a configuration that is shared with it
        schedule, relative = schedule.run_every, relative or schedule.relative
    elif hasattr(schedule, "month_of_year") and not isinstance(schedule, crontab):
        schedule = crontab(*(getattr(schedule, name) for name in FIELDS))
    if isinstance(schedule, crontab):
        return Cron(schedule.cron_fields(), zone, repr(schedule), both_days=True)
    with contextlib.suppress(ValueError):
        if not isinstance(schedule, bool) and SHORTEST <= (seconds := quantities.offset(schedule)) <= LONGEST:
            return Every(seconds, zone, relative)
    if isinstance(schedule, str) and len((fields := NICKNAMES.get(schedule.strip(), schedule)).split()) > 1:
        return Cron(fields, zone, schedule.strip())
    raise ConfigurationError(
        "A schedule must be seconds, a timedelta or a time such as '5min' (from a millisecond to a century), "
        f"a crontab(...) or a cron string such as '30 7 * * *', not {schedule!r}."
    )
