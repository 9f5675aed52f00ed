"""Readers for the values of settings and options, as people type them. Each raises `ValueError`."""

import math
import re
from datetime import timedelta
from typing import Any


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


def offset(value: Any) -> float:
    return value.total_seconds() if isinstance(value, timedelta) else _number(value, "seconds or a timedelta")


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
    match = re.fullmatch(r"\s*([\d.e+-]+)\s*(?:/\s*([smh])(?:ec|econd|in|inute|our|r)?)?\s*", str(rate or 0).lower())
    if not match or (times := _number(match[1], wanted)) < 0:
        raise ValueError(wanted)
    return {"s": 1, "m": 60, "h": 3600}[match[2] or "s"] / times if times else 0


def rate(value: Any) -> Any:
    interval(value)
    return value


def anything(value: Any) -> Any:
    return value
