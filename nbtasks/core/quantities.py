"""Readers for the values of settings and options, as people type them. Each raises `ValueError`."""

import math
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Final, TypeAlias

Duration: TypeAlias = float | timedelta | str  # seconds, or such as "1h 30min"

_TIME_UNITS: Final = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}
# Powers of 1,024 however they are spelled, as in the sizes that nbtasks shows.
_SIZE_UNITS: Final = {
    **dict.fromkeys(("b", "byte", "bytes"), 1),
    **dict.fromkeys(("k", "kb", "ki", "kib"), 1 << 10),
    **dict.fromkeys(("m", "mb", "mi", "mib"), 1 << 20),
    **dict.fromkeys(("g", "gb", "gi", "gib"), 1 << 30),
    **dict.fromkeys(("t", "tb", "ti", "tib"), 1 << 40),
}
_AMOUNT: Final = re.compile(r"(\d+(?:\.\d+)?|\.\d+)\s*([a-z]+)\s*", re.ASCII)
_LONGEST_AMOUNT: Final = 100  # characters


def flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("true or false")
    return word in ("1", "true", "yes", "on")


def _number(value: Any, wanted: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise ValueError(wanted) from None
    if not math.isfinite(number):
        raise ValueError(wanted)
    return number


def _with_units(value: Any, units: Mapping[str, float], wanted: str) -> float:
    """A plain number, or the sum of amounts such as "1h 30min"."""
    if not isinstance(value, str) or len(value) > _LONGEST_AMOUNT:
        return _number(value, wanted)
    typed = value.strip().lower()
    amounts = _AMOUNT.findall(typed)
    if not amounts or _AMOUNT.sub("", typed) or any(unit not in units for _, unit in amounts):
        return _number(value, wanted)
    return sum(float(amount) * units[unit] for amount, unit in amounts)


def offset(value: Any) -> float:
    if isinstance(value, timedelta):
        return value.total_seconds()
    return _with_units(value, _TIME_UNITS, "seconds, a timedelta, or a time such as '90s', '1h 30min' or '7d'")


def size(value: Any) -> int:
    wanted = "a number of bytes from 1 up, or a size such as '512kB' or '1.5GB'"
    return _whole(round(_with_units(value, _SIZE_UNITS, wanted)), 1, math.inf, wanted)


def seconds(value: Any) -> float:
    if (number := offset(value)) < 0:
        raise ValueError("zero or more seconds")
    return number


def positive_seconds(value: Any) -> float:
    if (number := offset(value)) <= 0:
        raise ValueError("more than zero seconds")
    return number


def _whole(value: Any, least: int, most: float, wanted: str) -> int:
    number = _number(value, wanted)
    if number != int(number) or not least <= number <= most:
        raise ValueError(wanted)
    return int(number)


def count(value: Any) -> int:
    return _whole(value, 0, math.inf, "a whole number, 0 or more")


def positive(value: Any) -> int:
    return _whole(value, 1, math.inf, "a whole number, 1 or more")


def amount(value: Any) -> float:
    """Of something that is shared out, in thousandths at the finest. It is rounded down, so that three thirds fit."""
    wanted = "a number from 0.001 to 1,000,000,000,000"
    number = _number(value, wanted)
    if not 0.001 <= number <= 1e12:
        raise ValueError(wanted)
    if number == int(number):
        return int(number)
    return math.floor(round(number * 1000, 6)) / 1000


def priority(value: Any) -> int:
    return _whole(value, 0, 9, "a whole number from 0 (first) to 9 (last)")


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a string")
    return value


def serializer(value: Any) -> str:
    if value not in ("json", "pickle"):
        raise ValueError("'json' or 'pickle'")
    return str(value)


def interval(rate: Any) -> float:
    """Seconds between starts, from a rate such as 10, "10/s", "100/m" or "2/h". 0 is no limit."""
    wanted = "a rate such as '10/s', '100/m' or '2/h'"
    typed, slash, unit = str(rate or 0).lower().partition("/")
    times, period = _number(typed, wanted), _TIME_UNITS.get(unit.strip() if slash else "s")
    if times < 0 or period is None:
        raise ValueError(wanted)
    return period / times if times else 0


def rate(value: Any) -> Any:
    interval(value)
    return value


def anything(value: Any) -> Any:
    return value
