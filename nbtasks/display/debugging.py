"""Pointing `%debug` at a step's failure, which no cell has raised."""

import sys

import IPython
from markupsafe import Markup

from nbtasks.display.markup import notice, tag
from nbtasks.display.tracker import short_label
from nbtasks.results.reader import Reader

_offered: BaseException | None = None  # the latest that a view set unasked


def _point_at(error: BaseException) -> None:
    vars(sys).update(last_type=type(error), last_value=error, last_exc=error, last_traceback=error.__traceback__)
    IPython.get_ipython().InteractiveTB.tb = error.__traceback__  # IPython prefers this, which an earlier error set


class Debugging:
    """One view's way into the debugger."""

    def __init__(self) -> None:
        self._error_before = getattr(sys, "last_value", None)
        self._offered_after: int | None = None  # this many resumes

    def offer(self, reader: Reader, number: int, resumes: int) -> None:
        """For the first failure that the view shows, unless a cell has raised an error since the view was made."""
        global _offered
        if self._offered_after == resumes:
            return
        self._offered_after = resumes
        latest = getattr(sys, "last_value", None)
        if latest is self._error_before or latest is _offered:
            _offered = reader.exception(reader.record(number))
            _point_at(_offered)

    def choose(self, reader: Reader, number: int) -> Markup:
        record = reader.record(number)
        error, label = reader.exception(record), tag("code", short_label(reader, record))
        if error.__traceback__ is None:
            return notice(label, " left no traceback to debug.")
        _point_at(error)
        return notice("Run ", tag("code", "%debug"), " in a cell. It opens where ", label, " failed.")
