"""What a handle says of its step at one moment: its state, what it has given so far, and what it printed."""

from typing import Any

from nbtasks.codec.errors import StoredError
from nbtasks.codec.notes import Progress
from nbtasks.codec.values import RESULT
from nbtasks.core import plan
from nbtasks.core.plan import SUCCESS
from nbtasks.exceptions import CanvasError
from nbtasks.results.nodes import join_of
from nbtasks.results.reader import Reader
from nbtasks.results.reference import StepReference
from nbtasks.store.pieces import pieces
from nbtasks.store.records import HELD, OUTPUT, PROGRESS, Record, Value, is_reserved


def state_of(reference: StepReference) -> str:
    """In Celery's words, where it has one."""
    record = reference.known_record()
    if record is None:
        if reference.dropped:
            return "REVOKED"
        return "PENDING" if reference.unsent else "UNKNOWN"
    reader = reference.reader
    if record.state >= SUCCESS:
        origin = reader.origin(record)
        if origin.flags & plan.IGNORED:
            own = _own_state(reader, record)
            return own.state if own else "IGNORED"
        return "IGNORED" if origin.state == plan.UNUSED else plan.State(origin.state).name
    run = reader.info()
    if reference.place.connection.is_interrupted(run):
        return "IN_DOUBT" if run.status == HELD else "INTERRUPTED"
    if record.state == plan.STARTED:
        if record.value:
            return Progress.unpack(record.value, reader.codec).state
        return "PENDING" if is_reserved(record.queue) else "STARTED"  # another system has yet to start it
    if record.flags & plan.REPLACED:
        return "STARTED"
    return "RETRY" if record.retries else "PENDING"


def _own_state(reader: Reader, record: Record) -> Progress | None:
    """What a step last gave `update_state`, if it then raised `Ignore`."""
    if not record.flags & plan.IGNORED:
        return None
    notes = [event.data for event in reader.notes([record.number]) if event.kind == PROGRESS]
    latest = Progress.unpack(notes[-1], reader.codec) if notes else None
    return latest if latest and latest.meta and latest.state not in ("PROGRESS", "SUCCESS") else None


def result_of(reference: StepReference) -> Any:
    record = reference.known_record()
    if record is None:
        return None
    reader = reference.reader
    if record.state == SUCCESS:
        return reader.value(record.number, Value(record.state, record.flags, record.value))
    if record.state > SUCCESS:
        own = _own_state(reader, record)
        return reader.codec.load(RESULT, own.meta) if own else reader.error_result(record)
    if not record.value or record.flags & plan.NO_CODE:
        return None
    if record.state != plan.STARTED:
        return StoredError(record.value, reader.codec).exception()
    progress = Progress.unpack(record.value, reader.codec)
    if progress.meta:
        return reader.codec.load(RESULT, progress.meta)
    return {"current": progress.current, "total": progress.total}


def refuse_if_ignored(reference: StepReference) -> None:
    """For a handle that is to be a step's input, which would get None, or a list with None in it."""
    record = reference.known_record()
    ignored = record and _ignored_part(reference.reader, record)
    if ignored:
        raise CanvasError(
            f"{reference.reader.describe(ignored)} was sent with ignore_result, so its handle has no value to pass on. "
            "Send it with ignore_result=False, or pass a node, as in task.lazy(...)."
        )


def _ignored_part(reader: Reader, whole: Record) -> Record | None:
    """A step with `ignore_result` among those that its value is made of: itself, its members or its replacement."""
    level = [whole]
    while level:
        parts: list[int] = []
        for record in level:
            if record.flags & plan.TRANSIENT:
                return record
            if record.flags & plan.JOIN:
                parts += reader.members(record)
            elif record.flags & plan.REPLACED:
                parts.append(reader.replacement(record.number, record.value))
        level = [record for some in pieces(parts) for record in reader.steps.records(some)]
    return None


def traceback_of(reference: StepReference) -> str | None:
    record = reference.known_record()
    if record is None or record.state in (SUCCESS, plan.STARTED):
        return None
    reader = reference.reader
    stored = reader.stored_error(reader.origin(record))
    return stored.text if stored else None


def output_of(reference: StepReference) -> str:
    """The run's head stands for the whole run."""
    reader, number = reference.reader, reference.place.number
    events = reader.events() if reader.info().head == number else reader.notes(reader.steps_of(number))
    texts: dict[int, list[bytes]] = {}
    for event in events:
        if event.kind == OUTPUT:
            texts.setdefault(event.step, []).append(event.data)
    return b"".join(text for step in sorted(texts) for text in texts[step]).decode(errors="replace")


def outcome_of(reader: Reader, number: int, stored: Value, propagate: bool) -> tuple[Any, BaseException | None]:
    """What a wait for a step that has ended is to return, or else to raise."""
    if stored.state == SUCCESS:
        return reader.value(number, stored), None
    record = reader.record(number)
    if propagate:
        return None, reader.exception(record)
    join = join_of(reader, record)
    if join and join.state == plan.SKIPPED and _members_ended(reader, join):
        return reader.list_of(join), None
    return reader.error_result(record), None


def _members_ended(reader: Reader, join: Record) -> bool:
    return all(stored.state >= SUCCESS for stored in reader.steps.values(reader.members(join)))
