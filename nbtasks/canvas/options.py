"""The options that a send or a signature takes."""

import contextlib
import json
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, Final

from nbtasks.core import quantities as read
from nbtasks.core import routing
from nbtasks.core.needs import GivenAmounts, read_amounts
from nbtasks.core.quantities import Duration
from nbtasks.core.settings import checked
from nbtasks.exceptions import ConfigurationError, suggestion


def _moment(value: Any) -> datetime:
    moment = datetime.fromisoformat(value) if isinstance(value, str) else value
    if not isinstance(moment, datetime):
        raise ValueError("a datetime")
    return moment


def _deadline(value: Any) -> datetime | float:
    with contextlib.suppress(ValueError):
        return _moment(value)
    try:
        return read.offset(value)
    except ValueError as error:
        raise ValueError(f"a datetime, {error}") from None


def _id(value: Any) -> str:
    text = str(value)
    if not text or not text.isprintable() or len(text) > 255:
        raise ValueError("1 to 255 printable characters")
    return text


def _shown(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("the text to show in the place of the arguments")
    return value


def _run_name(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("text")
    return _id(value)


def read_headers(value: Any) -> dict[str, Any]:
    try:
        headers: dict[str, Any] = json.loads(json.dumps(dict(value)))
    except (TypeError, ValueError):
        raise ValueError("a dict of plain JSON values") from None
    return headers


class SendOptions(routing.RouteOptions, total=False):
    """With `AsyncOptions`, the keys of `OPTIONS`, for editors and type checkers."""

    task_id: Any
    link: Any  # a canvas, or several
    link_error: Any
    countdown: Duration | None
    eta: datetime | str | None
    expires: datetime | Duration | None
    time_limit: Duration | None
    soft_time_limit: Duration | None
    needs: GivenAmounts | None
    ignore_result: bool | None
    serializer: str | None
    headers: Mapping[str, Any] | None
    shadow: str | None
    argsrepr: str | None
    kwargsrepr: str | None
    detach: bool | None


class RunOptions(SendOptions, total=False):
    """Apart, since the first parameter of `send_task` is called `name` too."""

    name: str | None


class AsyncOptions(RunOptions, total=False):
    """Apart, since `apply` has a parameter `throw`."""

    throw: bool | None


class SignatureOptions(SendOptions, total=False):
    immutable: bool


OPTIONS: Final[Mapping[str, Callable[[Any], Any]]] = {
    **routing.READERS,
    "task_id": _id,
    "link": read.anything,
    "link_error": read.anything,
    "countdown": read.offset,
    "eta": _moment,
    "expires": _deadline,
    "time_limit": read.seconds,
    "soft_time_limit": read.seconds,
    "needs": read_amounts,
    "ignore_result": read.flag,
    "serializer": read.serializer,
    "headers": read_headers,
    "shadow": read.text,
    "argsrepr": _shown,
    "kwargsrepr": _shown,
    "detach": read.flag,
    "throw": read.flag,
    "name": _run_name,
}
OF_A_RUN: Final = frozenset({"detach", "name", "throw"})  # only the canvas that is sent may have these
# These belong to a canvas as a whole; the others are handed down to its steps.
WHOLE: Final = frozenset({"task_id", "link", "link_error", "countdown", "eta"}) | OF_A_RUN
# An override of `apply_async` that was written for Celery hands these on, as None unless its caller gave them.
_ONLY_AS_NONE: Final = frozenset({"producer", "publisher", "connection", "router", "compression"})


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """An option given as None is left out."""
    unknown = options.keys() - OPTIONS.keys()
    for name in unknown:
        if name in _ONLY_AS_NONE and options[name] is None:
            continue
        hint = suggestion(name, OPTIONS) or " A task's own arguments go in `args` and `kwargs`."
        raise ConfigurationError(f"There is no option {name!r}.{hint}")
    given = {name: checked(name, it, OPTIONS[name], "Option") for name, it in options.items() if it is not None}
    if "eta" in given and given.get("countdown"):  # as in Celery
        del given["eta"]
    return given


def deadline(expires: datetime | float, timezone: Any) -> float:
    """The Unix time that an `expires` stands for, if it is given now."""
    return timestamp(expires, timezone) if isinstance(expires, datetime) else time.time() + expires


def timestamp(moment: datetime, timezone: Any) -> float:
    """A time with no zone is in the app's `timezone` if one is set, and otherwise in this machine's."""
    if moment.tzinfo is None and timezone:
        from zoneinfo import ZoneInfo

        moment = moment.replace(tzinfo=ZoneInfo(timezone) if isinstance(timezone, str) else timezone)
    return moment.timestamp()
