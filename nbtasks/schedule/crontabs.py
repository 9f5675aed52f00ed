"""`crontab(...)`, with the arguments and the meaning that it has in Celery."""

import operator
import re
from collections.abc import Iterable
from typing import Final, NamedTuple, Self

from nbtasks.exceptions import ConfigurationError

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


class crontab:
    """The minutes that match every field. Each is a number, several numbers, or text such as "*/15" or "mon-fri"."""

    def __init__(
        self,
        minute: Pattern = "*",
        hour: Pattern = "*",
        day_of_week: Pattern = "*",
        day_of_month: Pattern = "*",
        month_of_year: Pattern = "*",
    ) -> None:
        self._given = dict(zip(FIELDS, (minute, hour, day_of_week, day_of_month, month_of_year), strict=True))
        self.minute, self.hour, self.day_of_week, self.day_of_month, self.month_of_year = (
            _expand(name, pattern) for name, pattern in self._given.items()
        )

    @classmethod
    def from_string(cls, text: str) -> Self:
        """From five fields in cron's order."""
        if len(fields := text.split()) != len(FIELDS):
            raise ConfigurationError(f"{text!r} must have five fields: minute, hour, day, month and day of the week.")
        minute, hour, day_of_month, month_of_year, day_of_week = fields
        return cls(minute, hour, day_of_week, day_of_month, month_of_year)

    def cron_fields(self) -> str:
        fields = self.minute, self.hour, self.day_of_month, self.month_of_year, self.day_of_week
        return " ".join(",".join(map(str, sorted(field))) for field in fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, crontab) and self.cron_fields() == other.cron_fields()

    def __hash__(self) -> int:
        return hash(self.cron_fields())

    def __repr__(self) -> str:
        shown = {
            name: given if isinstance(given, int | str) else sorted(getattr(self, name))
            for name, given in self._given.items()
            if len(getattr(self, name)) < len(FIELDS[name].values)
        }
        return f"crontab({', '.join(f'{name}={given!r}' for name, given in shown.items())})"


def _expand(name: str, pattern: Pattern) -> frozenset[int]:
    field = FIELDS[name]
    try:
        if isinstance(pattern, str):
            found = {value for term in pattern.split(",") for value in _term(term.strip().lower(), field)}
        else:
            found = set(map(operator.index, pattern if isinstance(pattern, Iterable) else [pattern]))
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

    def place(word: str) -> int:
        return values.index(int(word)) if word.isdigit() else field.names.index(word[:3])

    if text.isalnum():
        return [values[place(text)]]
    if not (match := re.fullmatch(r"(?:\*|(\w+)-(\w+))(?:/(\d+))?", text)):
        raise ValueError
    if match[1]:
        first, last = place(match[1]), place(match[2])
        values = values[first : last + 1] if first <= last else values[first:] + values[: last + 1]
    return values[:: int(match[3] or 1)]
