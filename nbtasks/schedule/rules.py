"""When a schedule's ticks fall. Moments are Unix times, so only a cron rule has to think of daylight saving."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, Final

from cronsim import CronSim, CronSimError

from nbtasks.core import quantities
from nbtasks.exceptions import ConfigurationError
from nbtasks.schedule.crontabs import FIELDS, cron_fields, crontab

SHORTEST: Final = 0.001  # seconds between ticks
LONGEST: Final = 100 * 365 * 86400
SHORTEST_UNASKED: Final = 0.05  # seconds between calls of a schedule's own `is_due`
LONGEST_UNASKED: Final = 300.0  # while it says no, as with Celery's beat
_STOCK_MODULES: Final = ("nbtasks.schedule.kinds", "celery.schedules")
UNITS: Final = {86400: "d", 3600: "h", 60: "min"}  # by their seconds, largest first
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
    key: str  # equal for rules whose ticks are the same

    def start(self, now: float) -> float:
        """The moment from which the first tick of a new entry is counted."""
        return now

    def next_due(self, last: float, stored: float) -> float:
        """When to look at an entry next, given its last tick and what a scheduler has stored for that."""
        return self.after(last)

    @abstractmethod
    def after(self, last: float) -> float:
        """The tick that follows `last`."""

    @abstractmethod
    def latest(self, due: float, now: float) -> float:
        """The last tick up to `now`, given one that is due."""


class Every(Rule):
    """With `relative`, ticks fall on the whole minute, hour or day, whichever is the largest that fits."""

    def __init__(self, seconds: float, zone: tzinfo, relative: bool) -> None:
        self.seconds = seconds
        self.zone = zone
        self.relative = relative
        self.text = f"every {_in_largest_unit(seconds)}"
        self.key = f"{seconds!r} {zone if relative else ''}"

    def start(self, now: float) -> float:
        units = [unit for unit in UNITS if unit <= self.seconds]
        if not (self.relative and units):
            return round(now, 3)
        offset = datetime.fromtimestamp(now, self.zone).utcoffset() or timedelta()
        return math.floor(now) - (math.floor(now) + offset.total_seconds()) % units[0]

    def after(self, last: float) -> float:
        return round(last + self.seconds, 6)

    def latest(self, due: float, now: float) -> float:
        return round(due + (now - due + 1e-6) // self.seconds * self.seconds, 6)


def _in_largest_unit(seconds: float) -> str:
    for size, unit in UNITS.items():
        if seconds % size == 0:
            return f"{seconds / size:g} {unit}"
    return f"{seconds:g} s"


class Cron(Rule):
    """One that names hours follows the wall clock, and one for every hour follows elapsed time.

    So a daily job fires once in a repeated hour, and at the end of a skipped one.
    """

    def __init__(self, fields: str, zone: tzinfo, text: str, both_days: bool = False) -> None:
        self.zone = zone
        self.text = text
        self.both_days = both_days
        # With a field for seconds, cronsim leaves clock changes to us.
        self.fields = f"0 {fields}" if len(fields.split()) == 5 else fields
        self.key = f"{self.fields} {both_days} {zone}"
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
        if self.by_wall_clock:
            start = start.replace(tzinfo=None)
        return next(tick for tick in map(self._moment, self._times(start)) if tick > last)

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
        tick = due
        if now - window > due:
            tick = self.after(now - window)
        while (following := self.after(tick)) <= now:
            tick = following
        return tick


class Asked(Rule):
    """A schedule with an `is_due` of its own. Its ticks cannot be told ahead, so the store has when to ask again."""

    def __init__(self, schedule: Any, zone: tzinfo) -> None:
        self.schedule = schedule
        self.zone = zone
        kind = type(schedule)
        self.text = f"when {kind.__name__} says"
        self.key = f"{kind.__module__}.{kind.__qualname__}"

    def next_due(self, last: float, stored: float) -> float:
        return max(last, stored)

    def after(self, last: float) -> float:
        return last

    def latest(self, due: float, now: float) -> float:
        return now

    def ask(self, last: float) -> tuple[bool, float]:
        """Whether it is due, and the seconds until it is to be asked again."""
        answer = self.schedule.is_due(datetime.fromtimestamp(last, self.zone))
        try:
            is_due, wait = answer
            seconds = LONGEST_UNASKED if wait in (None, math.inf) else quantities.offset(wait)
        except (TypeError, ValueError):
            raise ConfigurationError(
                f"is_due must return whether it is due and the seconds until the next check, not {answer!r:.80}."
            ) from None
        return bool(is_due), min(max(seconds, SHORTEST_UNASKED), LONGEST if is_due else LONGEST_UNASKED)


def _decides_for_itself(schedule: Any) -> bool:
    """Whether it is more than an interval or a crontab, of nbtasks' or of Celery's."""
    if not hasattr(schedule, "is_due") or isinstance(schedule, type):
        return False
    if not (hasattr(schedule, "run_every") or hasattr(schedule, "month_of_year")):
        return True
    methods = (getattr(schedule, name, None) for name in ("is_due", "remaining_estimate", "remaining_delta", "now"))
    return any(getattr(method, "__module__", None) not in _STOCK_MODULES for method in methods if method)


def _zone_of(nowfun: Callable[[], datetime], zone: tzinfo) -> tzinfo:
    """A `nowfun` is how Celery gives one entry a zone of its own."""
    now = nowfun()
    moment = now if now.tzinfo else now.replace(tzinfo=UTC)
    if abs(moment - datetime.now(UTC)) > timedelta(minutes=1):
        raise ConfigurationError(
            f"Its nowfun gives {now}, which is not the time now. It may only choose a zone, as in "
            "lambda: datetime.now(ZoneInfo('Asia/Tokyo'))."
        )
    return now.tzinfo or zone


def read_rule(schedule: Any, zone: tzinfo, relative: bool = False) -> Rule:
    """It also takes Celery's own objects, from a configuration that is shared with it."""
    if _decides_for_itself(schedule):
        return Asked(schedule, zone)
    if getattr(schedule, "nowfun", None):
        zone = _zone_of(schedule.nowfun, zone)
    if hasattr(schedule, "run_every"):
        relative = relative or schedule.relative
        schedule = schedule.run_every
    elif hasattr(schedule, "month_of_year") and not isinstance(schedule, crontab):
        schedule = crontab(*(getattr(schedule, name) for name in FIELDS))
    if isinstance(schedule, crontab):
        return Cron(cron_fields(schedule), zone, repr(schedule), both_days=True)
    with contextlib.suppress(ValueError):
        seconds = quantities.offset(schedule)
        if SHORTEST <= seconds <= LONGEST and not isinstance(schedule, bool):
            return Every(seconds, zone, relative)
    if isinstance(schedule, str):
        fields = NICKNAMES.get(schedule.strip(), schedule)
        if len(fields.split()) > 1:
            return Cron(fields, zone, schedule.strip())
    raise ConfigurationError(
        "A schedule must be seconds, a timedelta or a time such as '5min' (from a millisecond to a century), "
        f"a crontab(...), a cron string such as '30 7 * * *' or an object with is_due, not {schedule!r}."
    )
