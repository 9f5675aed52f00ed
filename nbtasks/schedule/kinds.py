"""Schedules as objects, as Celery has them, for a project to derive its own from."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, NamedTuple

from nbtasks.core import current, quantities
from nbtasks.core.quantities import Duration
from nbtasks.core.settings import checked


class schedstate(NamedTuple):
    """What `is_due` answers: whether to send now, and in how many seconds to ask again.

    Example:
        >>> schedstate(is_due=False, next=60).next
        60
    """

    is_due: bool
    next: float


class BaseSchedule:
    """A schedule that says for itself when it is due. Override `is_due`, or else `remaining_estimate`.

    Args:
        nowfun: Gives the time now, as a datetime in the schedule's zone. By default the app's `now`.
        app: The app whose zone it has. A scheduler sets it.

    Example:
        >>> class AfterAnHour(BaseSchedule):
        ...     def is_due(self, last_run_at):
        ...         return (self.now() - last_run_at).total_seconds() >= 3600, 60
        >>> app.add_periodic_task(AfterAnHour(), add.s(1, 2), name="own")
        'own'
        >>> app.schedule.remove("own")
    """

    # A subclass need not call `__init__`.
    nowfun: Callable[[], datetime] | None = None
    _app: Any = None

    def __init__(self, nowfun: Callable[[], datetime] | None = None, app: Any = None) -> None:
        self.nowfun = nowfun
        self._app = app

    @property
    def app(self) -> Any:
        """The app whose schedule it is in, or else the current one.

        Example:
            >>> crontab().app is app
            True
        """
        return self._app or current.current_app()

    @app.setter
    def app(self, app: Any) -> None:
        self._app = app

    @property
    def tz(self) -> tzinfo:
        """The app's `timezone`.

        Example:
            >>> str(crontab().tz)
            'UTC'
        """
        zone: tzinfo = self.app.timezone
        return zone

    def now(self) -> datetime:
        """The time now.

        Example:
            >>> crontab().now() <= app.now()
            True
        """
        return (self.nowfun or self.app.now)()

    def maybe_make_aware(self, moment: datetime) -> datetime:
        """A datetime with a zone. One that has none is taken to be in UTC.

        Args:
            moment: The datetime.

        Example:
            >>> from datetime import datetime
            >>> print(crontab().maybe_make_aware(datetime(2030, 1, 31)))
            2030-01-31 00:00:00+00:00
        """
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC).astimezone(self.tz)

    def remaining_estimate(self, last_run_at: datetime) -> timedelta:
        """How long it is from now to the tick that follows a time. Negative if that tick has passed.

        Args:
            last_run_at: The time of the last tick.

        Example:
            >>> crontab().remaining_estimate(app.now()).total_seconds() <= 60
            True
        """
        now = self.maybe_make_aware(self.now())
        tick = self._tick_after(self.maybe_make_aware(last_run_at).timestamp(), now.tzinfo or UTC)
        return timedelta(seconds=tick - now.timestamp())

    def _tick_after(self, last: float, zone: tzinfo) -> float:
        raise NotImplementedError(f"{type(self).__name__} must define is_due(self, last_run_at).")

    def is_due(self, last_run_at: datetime) -> tuple[bool, float]:
        """Whether to send now, and in how many seconds to ask again.

        Args:
            last_run_at: The time of the last tick or, before the first, the time when a scheduler met the entry.

        Example:
            >>> crontab(minute=0, hour=0, day_of_month=29, month_of_year=2).is_due(app.now()).is_due
            False
        """
        remaining = self.remaining_estimate(last_run_at).total_seconds()
        if remaining > 0:
            return schedstate(False, remaining)
        return schedstate(True, max(self.remaining_estimate(self.now()).total_seconds(), 0))


class schedule(BaseSchedule):
    """A schedule that ticks at an interval. An entry takes the interval itself too.

    Args:
        run_every: The interval: seconds, a timedelta, or such as "5min".
        relative: Count it from the start of the minute, hour or day.
        nowfun: As for `BaseSchedule`.
        app: As for `BaseSchedule`.

    Example:
        >>> schedule("5min").seconds
        300.0
    """

    relative = False

    def __init__(
        self,
        run_every: Duration | None = None,
        relative: bool = False,
        nowfun: Callable[[], datetime] | None = None,
        app: Any = None,
    ) -> None:
        super().__init__(nowfun, app)
        self.run_every = timedelta(seconds=checked("run_every", run_every or 0, quantities.seconds, "Argument"))
        self.relative = relative

    @property
    def seconds(self) -> float:
        """The interval in seconds.

        Example:
            >>> schedule(90).seconds
            90.0
        """
        return self.run_every.total_seconds()

    def _tick_after(self, last: float, zone: tzinfo) -> float:
        from nbtasks.schedule.rules import Every  # it builds on this module

        rule = Every(self.seconds, zone, self.relative)
        return rule.after(rule.start(last))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.seconds:g})"
