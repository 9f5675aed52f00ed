"""What a run's stored steps mean: their values, their errors and their place in it."""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Final

from nbtasks.calls import read_call
from nbtasks.canvas import Canvas, Signature, chain, group
from nbtasks.codec.errors import StoredError
from nbtasks.codec.values import RESULT
from nbtasks.exceptions import ChordError, DecodeError, TaskRevokedError, UnknownResultError
from nbtasks.ids import step_id
from nbtasks.outline import Fork, Node, Outline, Series, entries
from nbtasks.plan import (
    ERRBACK,
    FORGOTTEN,
    GREW,
    JOIN,
    NO_CODE,
    NO_STEP,
    REPLACED,
    SKIPPED,
    STAGED,
    SUCCESS,
    TRANSIENT,
    UNUSED,
)
from nbtasks.reprs import format_call
from nbtasks.store.records import GROWN, Event, Record, Run, Value

if TYPE_CHECKING:
    from nbtasks.client import Client

MOST_NAMED: Final = 1000  # failed members that a ChordError's message names; its `failures` has them all
PIECE: Final = 20_000
_SPECIAL: Final = NO_CODE | TRANSIENT | FORGOTTEN


class Reader:
    def __init__(self, client: "Client", run: str) -> None:
        self.store = client.store
        self.codec = client.codec
        self.run = run

    def info(self) -> Run:
        run = self.store.run(self.run)
        if run is None:
            raise UnknownResultError(f"The store has no run {self.run}. It has expired, or was forgotten.")
        return run

    def record(self, number: int) -> Record:
        return self.store.records(self.run, [number])[0]

    def id_of(self, record: Record) -> str:
        return step_id(self.run, record.number, read_call(record.call).id)

    def describe(self, record: Record) -> str:
        """A step as its call, such as `add(1, 2)`. "…" stands for what the step before it gives."""
        if record.flags & JOIN:
            return f"group of {len(self.members(record)):,}"
        call = read_call(record.call)
        name = call.shadow or (f"{record.task}.{call.over}" if call.over else record.task)
        try:
            args, kwargs = self.codec.load_arguments(record.args, preview=True)
        except Exception:
            return f"{name}(?)"
        text = format_call(name, args, kwargs)
        if record.source == NO_STEP or call.immutable:
            return text
        return f"{name}(…{', ' if args or kwargs else ''}{text[len(name) + 1 :]}"

    # Structure

    def growths(self, number: int) -> list[list[int]]:
        """The [by, first, size, head] of each growth that targets this step, and is still part of the run."""
        found = [json.loads(note.data) for note in self.store.notes(self.run, number) if note.kind == GROWN]
        heads = self.store.values(self.run, [growth[3] for growth in found]) if found else []
        if any(head.state == STAGED for head in heads):
            while self.store.drain():  # one that has only just grown looks like one that a resume took out
                pass
            heads = self.store.values(self.run, [growth[3] for growth in found])
        return [growth for growth, head in zip(found, heads, strict=True) if head.state != STAGED]

    def members(self, join: Record) -> Sequence[int]:
        edges = self.codec.load_verified(join.args, False)
        declared: Sequence[int] = range(*edges) if len(edges) == 2 else []
        if len(edges) > 2:
            declared = [number for at in range(0, len(edges), 2) for number in range(edges[at], edges[at + 1])]
        return [*declared, *(growth[3] for growth in self.growths(join.number))] if join.flags & GREW else declared

    def replacement(self, number: int, value: bytes) -> int:
        """The head of what replaced a step. A resume clears the step's value, but not its notes."""
        return int(value) if value else self.growths(number)[-1][3]

    def outline(self) -> Outline:
        size = self.info().size
        while self.store.drain():  # so that steps that are part of the run are no longer STAGED
            pass
        steps = {
            number: shape
            for first in range(0, size, PIECE)
            for number, shape in self.store.shapes(self.run, first, min(first + PIECE, size)).items()
            if shape.state != STAGED
        }
        replaced = [number for number, shape in steps.items() if shape.flags & REPLACED]
        values = self.store.values(self.run, replaced) if replaced else []
        heads = {number: self.replacement(number, value.value) for number, value in zip(replaced, values, strict=True)}
        heads = {number: head for number, head in heads.items() if head in steps}  # the run may still be growing
        return Outline(steps, lambda join: [n for n in self.members(self.record(join)) if n in steps], heads)

    def steps_of(self, number: int) -> list[int]:
        """A step or a group, with all that is inside it or has replaced it."""
        record = self.record(number)
        if not record.flags & NO_CODE:
            return [number]
        outline, found = self.outline(), []
        nodes = [outline.node(number, record.source)]
        for node in nodes:
            if isinstance(node, Series):
                nodes += node.items
            elif isinstance(node, Fork):
                found.append(node.join)
                nodes += node.members
            else:
                found.append(node)
                nodes += [outline.node(outline.replacements[node])] if node in outline.replacements else []
        return found

    def events(self) -> Iterator[Event]:
        cursor = 0
        while events := self.store.events(self.run, cursor):
            yield from events
            cursor += len(events)

    def rest_of_chain(self, number: int) -> list[Canvas[Any]]:
        outline = self.outline()
        # What follows a step in its chain is in the same group, and is not the start of one of its callbacks.
        join = read_call(outline.steps[number].call).join
        sides = [side for found in outline.sides().values() for _, side in found]
        callbacks = {first for side in sides for first in entries(side)}
        follows = {
            step.source: other
            for other, step in outline.steps.items()
            if other not in callbacks and read_call(step.call).join == join
        }
        rest = []
        while (after := follows.get(number)) is not None:
            rest.append(self._canvas(outline.node(after, number)))
            number = after
        return rest

    def _canvas(self, node: Node) -> Canvas[Any]:
        if isinstance(node, Series):
            return chain(map(self._canvas, node.items))
        if isinstance(node, Fork):
            return group(map(self._canvas, node.members))
        record = self.record(node)
        call = read_call(record.call)
        args, kwargs = self.codec.load_arguments(record.args)
        return Signature(record.task, args, kwargs, immutable=call.immutable, over=call.over)

    # Values

    def value(self, number: int, stored: Value, used: list[int] | None = None) -> Any:
        """The value of a step that has succeeded.

        A step that takes it as input passes `used`, which collects the `ignore_result` steps that it read.
        For anyone else those have no value.
        """
        while True:
            if stored.flags & TRANSIENT and used is None:
                return None
            if stored.flags & FORGOTTEN and (used is None or not (stored.value or stored.flags & NO_CODE)):
                raise UnknownResultError(f"The result of {self.describe(self.record(number))} was forgotten.")
            if not stored.flags & REPLACED:
                break
            number = self.replacement(number, stored.value)
            [stored] = self.store.values(self.run, [number])
        if stored.flags & JOIN:
            return self.list_of(self.record(number), used)
        if stored.flags & TRANSIENT and used is not None:
            used.append(number)
        if not stored.value:
            raise DecodeError(f"{self.describe(self.record(number))} kept no result, as it has ignore_result.")
        return self.codec.load(RESULT, stored.value)

    def list_of(self, join: Record, used: list[int] | None = None) -> list[Any]:
        """A group's values, with exceptions in the places of members that failed."""
        members, omit_failed, load = self.members(join), read_call(join.call).omit_failed, self.codec.load
        values = []
        for start in range(0, len(members), PIECE):
            some = members[start : start + PIECE]
            for number, stored in zip(some, self.store.values(self.run, some), strict=True):
                if stored.state != SUCCESS:
                    values += [] if omit_failed else [self.exception(self.record(number))]
                elif stored.flags & _SPECIAL:
                    values.append(self.value(number, stored, used))
                else:
                    values.append(load(RESULT, stored.value))
        return values

    # Errors

    def _failed_members(self, join: Record) -> list[Record]:
        members = self.members(join)
        failed = [
            n for n, stored in zip(members, self.store.values(self.run, members), strict=True) if stored.state > SUCCESS
        ]
        return self.store.records(self.run, failed)

    def origin(self, record: Record) -> Record:
        """The step that failed or was revoked, which is why this one did not succeed."""
        while record.state == SKIPPED:
            if record.cause != record.number:
                record = self.record(record.cause if record.cause >= 0 else ~record.cause)
            elif record.flags & REPLACED:
                record = self.record(self.replacement(record.number, record.value))
            else:
                record = self._failed_members(record)[0]
        return record

    def stored_error(self, origin: Record) -> StoredError | None:
        return StoredError(origin.value, self.codec) if origin.value and not origin.flags & NO_CODE else None

    def summary(self, record: Record) -> str:
        """One line on why a step did not succeed. Nothing but its arguments is unpickled."""
        stored = self.stored_error(origin := self.origin(record))
        return stored.summary if stored else "not needed" if origin.state == UNUSED else "cancelled"

    def exception(self, record: Record) -> BaseException:
        """The original exception, with a note that names its step."""
        origin = self.origin(record)
        step = f"{self.describe(origin)} [{self.id_of(origin)}]"
        if stored := self.stored_error(origin):
            error = stored.exception()
            error.__dict__["__notes__"] = [*getattr(error, "__notes__", ()), f"Raised in step {step}."]
            return error
        if origin.state == UNUSED:
            return TaskRevokedError(f"Step {step} did not run: it is part of an errback that was not needed.")
        if origin.flags & FORGOTTEN:
            return UnknownResultError(f"The result of {step} was forgotten.")
        return TaskRevokedError(f"Step {step} was revoked. resume() runs it.")

    def error_result(self, record: Record) -> BaseException:
        """As `exception`, but a ChordError for what follows a group whose members failed."""
        original, step = self.exception(record), record
        while step.state == SKIPPED and step.cause >= 0:
            if step.flags & REPLACED:
                record = step = self.record(self.replacement(step.number, step.value))
            elif (
                step.source != NO_STEP
                and (before := self.record(step.source)).state > SUCCESS
                and not step.flags & ERRBACK
            ):
                step = before
            elif step.flags & JOIN and step is not record:
                return self._chord_error(step, original)
            else:
                break
        return original

    def _chord_error(self, join: Record, first: BaseException) -> ChordError:
        failed = self._failed_members(join)
        lines = [f"  {self.describe(self.origin(member))}: {self.summary(member)}" for member in failed[:MOST_NAMED]]
        lines += [f"  and {len(failed) - MOST_NAMED:,} more"] if len(failed) > MOST_NAMED else []
        count = f"{len(failed):,} of the chord's {len(self.members(join)):,} members"
        error = ChordError("\n".join([f"{count} failed, so its body did not run:", *lines]))
        error.failures = [self.id_of(member) for member in failed]
        error.__cause__ = first
        return error
