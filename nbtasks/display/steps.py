"""One step in full, finding steps, and all steps as a table."""

import itertools
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Final

from nbtasks.codec.errors import StoredError
from nbtasks.core import plan
from nbtasks.core.credentials import masked, starred
from nbtasks.display import values, words
from nbtasks.display.markup import Html, facts, join, section, tag
from nbtasks.display.run_html import pill
from nbtasks.display.timeline import worker_name
from nbtasks.display.watch import MARKS, Watch, call_text
from nbtasks.results import AsyncResult, reference_of
from nbtasks.results.reader import Reader
from nbtasks.store.pieces import pieces
from nbtasks.store.records import ATTEMPT, DISPLAY, OUTPUT, Record, Value

MOST_SEARCHED: Final = 20_000  # steps whose arguments a search reads
PIECE: Final = 1000
_LISTED_FIRST: Final = (plan.FAILURE, plan.STARTED)


def find(watch: Watch, query: str, most: int) -> list[int]:
    """Steps that match each word of the query: a state, a mark, "#" and a number, or part of the call."""
    states = [*_LISTED_FIRST, *(s for s in range(1, len(plan.STATE_NAMES)) if s not in _LISTED_FIRST)]
    query = query.lower()
    wanted: list[set[int]] = []
    for flag, mark in MARKS.items():
        if mark in query:
            wanted.append(watch.marked[flag])
            query = query.replace(mark, "")
    texts = []
    for word in query.split():
        if named := [state for state in states if watch.name_of(state) == word]:
            states = named
        elif word[0] == "#" and word[1:].isdecimal():
            wanted.append({int(word[1:][:10])})
        else:
            texts.append(word)
    first = (number for state in states if state in _LISTED_FIRST for number in watch.steps_in(state))
    later = set(states).difference(_LISTED_FIRST)
    rest = (number for box in watch.folded.boxes for number in box.steps if watch.states[number] in later)
    numbers = (number for number in itertools.chain(first, rest) if all(number in some for some in wanted))
    return list(itertools.islice(_matching(watch, numbers, texts) if texts else numbers, most))


def _matching(watch: Watch, numbers: Iterator[int], texts: list[str]) -> Iterator[int]:
    for _ in range(MOST_SEARCHED // PIECE):
        if not (some := list(itertools.islice(numbers, PIECE))):
            return
        for record in watch.store.records(watch.run.id, some):
            call = call_text(watch.reader, record).lower()
            if all(text in call for text in texts):
                yield record.number


def step_html(watch: Watch, number: int) -> Html:
    reader, record = watch.reader, watch.reader.record(number)
    notes = reader.notes([number])
    output = [note for note in notes if note.kind in (OUTPUT, DISPLAY)]
    errors = [StoredError(note.data, reader.codec).summary for note in notes if note.kind == ATTEMPT]
    seconds = _seconds(record) or (
        record.state == plan.STARTED == watch.states[number] and time.time() - record.started
    )
    started = record.started and datetime.fromtimestamp(record.started).strftime("%Y-%m-%d %H:%M:%S")
    due = record.state == plan.DELAYED and f"in {words.rough_duration(record.due - time.time())}"
    outcome = None
    if record.state == plan.SUCCESS:
        outcome = section("Result", values.value_html(reader, record))
    elif record.state == plan.FAILURE:
        outcome = section("Error", values.error_html(reader, record))
    elif record.state == plan.SKIPPED:
        outcome = section("Skipped because of", f"{call_text(reader, reader.origin(record))}: {reader.summary(record)}")
    return join(
        tag("div.heading", tag("code", watch.labels[number]), " ", pill(watch.name_of(record.state))),
        facts(
            [
                ("Task", record.task),
                ("Queue", f"{record.queue}, priority {record.priority}"),
                ("Worker", worker_name(record.holder)),
                ("Attempts", _attempts(record) or None),
                ("Due", due or None),
                ("Started", started or None),
                ("Time", words.duration(seconds) if seconds else None),
                ("Marks", watch.marks_of(number)),
                ("Id", tag("code", reader.id_of(record))),
            ]
        ),
        bool(errors) and section("Earlier attempts", tag("div.panel", tag("pre", "\n".join(errors[-20:])))),
        bool(output) and section("Output", values.output_html(reader, output, None, 50_000)),
        outcome,
    )


def _attempts(record: Record) -> int:
    return record.retries + record.losses + bool(record.started and record.state >= plan.STARTED)


def _seconds(record: Record) -> float | None:
    return record.ended - record.started if record.started and record.state > plan.STARTED else None


def dataframe(result: AsyncResult[Any]) -> Any:
    try:
        import pandas
    except ImportError:
        raise ImportError("to_dataframe() needs pandas. Install it with: pip install pandas") from None
    reader = reference_of(result).reader
    interrupted = reference_of(result).place.connection.is_interrupted(reader.info())
    numbers = [number for number, step in reader.outline().steps.items() if not step.flags & plan.JOIN]
    printed: dict[int, list[bytes]] = {}
    for event in reader.events():
        if event.kind == OUTPUT:
            printed.setdefault(event.step, []).append(event.data)
    rows = []
    for some in pieces(numbers, 20 * PIECE):
        loaded = reader.preloaded(some)
        for record in loaded.steps.records(some):
            rows.append(_row(loaded, record, b"".join(printed.get(record.number, ())), interrupted))
    return pandas.DataFrame(rows, pandas.Index(numbers, name="step"), _COLUMNS)


_COLUMNS: Final = [
    "task", "args", "kwargs", "state", "result", "error", "queue", "worker", "attempts", "started", "seconds",
    "output", "cached", "older_code", "ran_again", "id",
]  # fmt: skip


def _without_credentials(value: Any) -> Any:
    """A data frame is shown, and saved with the notebook, as a view is."""
    if type(value) is str:
        return masked(value)
    if type(value) is bytes:
        return starred(value)
    if type(value) in (list, tuple):
        return type(value)(map(_without_credentials, value))
    if type(value) is dict:
        return {key: _without_credentials(item) for key, item in value.items()}
    return value


def _row(reader: Reader, step: Record, output: bytes, interrupted: bool) -> list[Any]:
    """What does not load is shown as such, so that one step cannot spoil the table."""
    args = kwargs = value = None
    error = reader.summary(step) if step.state in (plan.FAILURE, plan.SKIPPED) else None
    try:
        args, kwargs = reader.codec.load_arguments(step.args, preview=True)
        args, kwargs = _without_credentials(args), _without_credentials(kwargs)
        if step.state == plan.SUCCESS:
            value = reader.value(step.number, Value(step.state, step.flags, step.value))
    except Exception as cause:
        error = error or f"It cannot be loaded here. {type(cause).__name__}: {cause}"
    state = "interrupted" if interrupted and step.state == plan.STARTED else plan.STATE_NAMES[step.state]
    return [
        *(step.task, args, kwargs, state, value, error, step.queue, worker_name(step.holder) or None, _attempts(step)),
        datetime.fromtimestamp(step.started, UTC) if step.started else None,
        _seconds(step),
        output.decode(errors="replace"),
        *(bool(step.flags & flag) for flag in (plan.CACHED, plan.STALE, plan.RAN_AGAIN)),
        reader.id_of(step),
    ]
