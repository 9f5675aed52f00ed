"""`record()`: metrics from a running step."""

import numbers
import os
from collections.abc import Mapping
from typing import Any

from nbtasks.core.credentials import masked
from nbtasks.core.forks import fork_safe_lock
from nbtasks.core.reprs import brief
from nbtasks.exceptions import EncodeError
from nbtasks.tasks.recorder import Recorder
from nbtasks.tasks.request import Attempt, running_request

_lock = fork_safe_lock()


def record(values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
    """Keep one row of metrics for `run.metrics()`, and plot its numbers in the run's view.

    Outside a step it only checks the values.

    Args:
        values: Metrics by name, for names such as "val/loss".
        **named: More of them. Each is a number, also of NumPy or PyTorch, a string, a bool or None, or a list, an
            array or a dict of those. A rising `step`, `iteration` or `epoch` is the curves' horizontal axis.

    Example:
        >>> @app.task
        ... def train():
        ...     for epoch in range(3):
        ...         record(epoch=epoch, loss=1 / 2**epoch)
        >>> run = train.delay()
        >>> run.get()
        >>> run.metrics()["loss"].tolist()
        [1.0, 0.5, 0.25]
    """
    if values is not None:
        if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
            raise TypeError(f"record() takes values by name, as in record(loss=0.1), and was given {brief(values)}.")
        named = {**values, **named}
    row = {name: _plain(name, value) for name, value in named.items()}
    request = running_request()
    if row and request and request.attempt:
        _recorder_of(request.attempt).add([row])


def _recorder_of(attempt: Attempt) -> Recorder:
    with _lock:
        pid = os.getpid()
        if attempt.recorder is None or attempt.recorder.pid != pid:
            # In a child that the step has forked, nobody would come for rows that wait.
            attempt.recorder = Recorder(attempt.connection, attempt.claim, may_wait=attempt.connection.pid == pid)
        return attempt.recorder


def _plain(name: str, value: Any) -> Any:
    """A copy that JSON can hold, and that keeps no tensor alive."""
    if value is None or type(value) in (float, int, bool):
        return value
    if isinstance(value, str):
        return masked(str(value))
    if isinstance(value, list | tuple):
        return [_plain(name, item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(name, item) for key, item in value.items()}
    is_time = getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M")  # it would become a bare number
    if not is_time:
        if isinstance(value, numbers.Integral):
            return int(value)
        if isinstance(value, numbers.Real):
            return float(value)
        if hasattr(value, "tolist") and not isinstance(value, numbers.Complex):
            items = value.tolist()
            if getattr(value, "shape", None) == (1,):  # as a loss often is
                [items] = items
            return _plain(name, items)
        if hasattr(value, "__float__") and not isinstance(value, numbers.Complex):
            return float(value)
    raise EncodeError(
        f"record() cannot keep {name}={brief(value)}, which is of type {type(value).__name__}. "
        "Give it as a number or a string, or return it from the task."
    )
