"""`crontab(...)`, with the arguments and the meaning that it has in Celery."""

import operator
import re
from collections.abc import Callable, Iterable
from datetime import datetime, tzinfo
from typing import Any, Final, NamedTuple, Self

from nbtasks.exceptions import ConfigurationError
from nbtasks.schedule.kinds import BaseSchedule

Pattern = int | str | Iterable[int]


class _Field(NamedTuple):
    values: range
    names: tuple[str, ...] = ()


FIELDS: Final = {
    "minute": _Field(range(60)),
    "hour": _Field(range(24)),
    "day_of_week": _Field(range(7), ("sun", "mon", "tue", "wed", "thu", "fri", "sat")),
    "day_of_month": _Field(range(1, 32)),
    "month_of_year": _Field(
        range(1, 13), ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
    ),
}


class crontab(BaseSchedule):
    """A schedule that ticks in each minute that matches every field, as in Celery.

    A field is a number, several numbers, or text such as "*/15", "9-17/2" or "mon-fri". One that is left out matches
    everything, so `crontab(hour=7)` ticks sixty times. Times are in the app's `timezone`, or else in UTC.

    Args:
        minute: 0 to 59.
        hour: 0 to 23.
        day_of_week: 0 (Sunday) to 6, or "sun" to "sat".
        day_of_month: 1 to 31.
        month_of_year: 1 to 12, or "jan" to "dec".
        nowfun: Gives the time now in another zone, which its times are then in.
        app: As for `BaseSchedule`.

    Example:
        >>> app.add_periodic_task(crontab(minute=30, hour=7, day_of_week="mon-fri"), add.s(1, 2), name="mornings")
        'mornings'
        >>> app.schedule.remove("mornings")
    """

    def __init__(
        self,
        minute: Pattern = "*",
        hour: Pattern = "*",
        day_of_week: Pattern = "*",
        day_of_month: Pattern = "*",
        month_of_year: Pattern = "*",
        *,
        nowfun: Callable[[], datetime] | None = None,
        app: Any = None,
    ) -> None:
        super().__init__(nowfun, app)
        self._given = dict(zip(FIELDS, (minute, hour, day_of_week, day_of_month, month_of_year), strict=True))
        self.minute = _expand("minute", minute)
        self.hour = _expand("hour", hour)
        self.day_of_week = _expand("day_of_week", day_of_week)
        self.day_of_month = _expand("day_of_month", day_of_month)
        self.month_of_year = _expand("month_of_year", month_of_year)

    @classmethod
    def from_string(cls, text: str) -> Self:
        """Make a crontab from five fields in cron's order.

        Args:
            text: The minute, hour, day of the month, month and day of the week, with spaces between them.

        Example:
            >>> crontab.from_string("30 7 * * mon-fri")
            crontab(minute='30', hour='7', day_of_week='mon-fri')
        """
        fields = text.split()
        if len(fields) != len(FIELDS):
            raise ConfigurationError(f"{text!r} must have five fields: minute, hour, day, month and day of the week.")
        minute, hour, day_of_month, month_of_year, day_of_week = fields
        return cls(minute, hour, day_of_week, day_of_month, month_of_year)

    def _tick_after(self, last: float, zone: tzinfo) -> float:
        from nbtasks.schedule.rules import Cron  # it builds on this module

        return Cron(cron_fields(self), zone, repr(self), both_days=True).after(last)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, crontab) and cron_fields(self) == cron_fields(other)

    def __hash__(self) -> int:
        return hash(cron_fields(self))

    def __repr__(self) -> str:
        arguments = []
        for name, given in self._given.items():
            values = getattr(self, name)
            if len(values) < len(FIELDS[name].values):
                shown = given if isinstance(given, int | str) else sorted(values)
                arguments.append(f"{name}={shown!r}")
        return f"crontab({', '.join(arguments)})"


def cron_fields(tab: crontab) -> str:
    """Its five fields in cron's order, with every value written out."""
    fields = tab.minute, tab.hour, tab.day_of_month, tab.month_of_year, tab.day_of_week
    return " ".join(",".join(map(str, sorted(field))) for field in fields)


def _expand(name: str, pattern: Pattern) -> frozenset[int]:
    field = FIELDS[name]
    try:
        if isinstance(pattern, str):
            found = {value for term in pattern.split(",") for value in _term(term.strip().lower(), field)}
        elif isinstance(pattern, Iterable):
            found = set(map(operator.index, pattern))
        else:
            found = {operator.index(pattern)}
    except (TypeError, ValueError):
        found = set()
    if not found or not found <= set(field.values):
        first, last = field.values[0], field.values[-1]
        names = f" (or {field.names[0]} to {field.names[-1]})" if field.names else ""
        raise ConfigurationError(
            f"crontab's {name} must be numbers from {first} to {last}{names}, or a pattern such as '*/2', '1-5' or "
            f"'1,3', not {pattern!r}."
        )
    return frozenset(found)


def _term(text: str, field: _Field) -> list[int]:
    values = list(field.values)

    def position(word: str) -> int:
        return values.index(int(word)) if word.isdigit() else field.names.index(word[:3])

    if text.isalnum():
        return [values[position(text)]]
    match = re.fullmatch(r"(?:\*|(\w+)-(\w+))(?:/(\d+))?", text)
    if not match:
        raise ValueError
    if match[1]:
        first, last = position(match[1]), position(match[2])
        length = (last - first) % len(values) + 1  # a range such as 22-2 wraps around
        values = (values[first:] + values[:first])[:length]
    return values[:: int(match[3] or 1)]
