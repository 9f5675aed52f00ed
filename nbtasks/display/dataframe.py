"""A run's steps as a pandas DataFrame."""

import math
from datetime import UTC, datetime
from typing import Any, Final

from nbtasks.core import plan
from nbtasks.core.credentials import masked, starred
from nbtasks.display.snapshot_reader import attempts_of, peaks_in, queue_of, seconds_of
from nbtasks.display.sweeps.columns import import_pandas
from nbtasks.display.tracker import short_label
from nbtasks.display.words import printable, worker_name
from nbtasks.remote import starts
from nbtasks.results import AsyncResult, reference_of
from nbtasks.results.labels import shown_arguments_of
from nbtasks.results.reader import Reader
from nbtasks.store.pieces import pieces
from nbtasks.store.records import OUTPUT, PEAK_MEMORY, Record, Value

PIECE: Final = 20_000


def dataframe(result: AsyncResult[Any]) -> Any:
    pandas = import_pandas("to_dataframe")
    reader = reference_of(result).reader
    interrupted = reference_of(result).place.connection.is_interrupted(reader.info())
    numbers = [number for number, step in reader.outline().steps.items() if not step.flags & plan.JOIN]
    printed: dict[int, list[bytes]] = {}
    peaks: dict[int, int] = {}
    for event in reader.events():
        if event.kind == OUTPUT:
            printed.setdefault(event.step, []).append(event.data)
        elif event.kind == PEAK_MEMORY:
            peaks.update(peaks_in([event]))
    rows = []
    for some in pieces(numbers, PIECE):
        loaded = reader.preloaded(some)
        for record in loaded.steps.records(some):
            rows.append(_row(loaded, record, b"".join(printed.get(record.number, ())), interrupted))
            rows[-1]["peak_memory"] = peaks.get(record.number, math.nan) if record.state > plan.STARTED else math.nan
    return pandas.DataFrame(rows, pandas.Index(numbers, name="step"), _COLUMNS)


_COLUMNS: Final = [
    "label", "task", "args", "kwargs", "state", "result", "error", "queue", "worker", "attempts", "started", "seconds",
    "peak_memory", "output", "cached", "older_code", "ran_again", "id",
]  # fmt: skip


def without_credentials(value: Any) -> Any:
    """A data frame is shown, and saved with the notebook, as a view is."""
    if type(value) is str:
        return masked(value)
    if type(value) is bytes:
        return starred(value)
    if type(value) in (list, tuple):
        return type(value)(map(without_credentials, value))
    if type(value) is dict:
        return {key: without_credentials(item) for key, item in value.items()}
    return value


def _row(reader: Reader, step: Record, output: bytes, interrupted: bool) -> dict[str, Any]:
    """What does not load is shown as such, so that one step cannot spoil the table."""
    step = starts.corrected(step, reader.codec)
    args = kwargs = value = None
    error = reader.summary(step) if step.state in (plan.FAILURE, plan.SKIPPED) else None
    try:
        args, kwargs = shown_arguments_of(step, reader.codec)
        args, kwargs = without_credentials(args), without_credentials(kwargs)
        if step.state == plan.SUCCESS:
            value = reader.value(step.number, Value(step.state, step.flags, step.value))
    except Exception as cause:
        error = error or f"It cannot be loaded here. {type(cause).__name__}: {cause}"
    state = plan.STATE_NAMES[step.state]
    if interrupted and step.state == plan.STARTED:
        state = "interrupted"
    return {
        "label": printable(short_label(reader, step)),
        "task": step.task,
        "args": args,
        "kwargs": kwargs,
        "state": state,
        "result": value,
        "error": error,
        "queue": queue_of(step),
        "worker": worker_name(step.holder) or None,
        "attempts": attempts_of(step),
        "started": datetime.fromtimestamp(step.started, UTC) if step.started else None,
        "seconds": seconds_of(step),
        "output": output.decode(errors="replace"),
        "cached": bool(step.flags & plan.CACHED),
        "older_code": bool(step.flags & plan.STALE),
        "ran_again": bool(step.flags & plan.RAN_AGAIN),
        "id": reader.id_of(step),
    }
