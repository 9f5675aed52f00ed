"""What a run's stored steps mean: their values, their errors and their place in it."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final

from nbtasks.codec.errors import StoredError
from nbtasks.codec.notes import unpack_output
from nbtasks.codec.values import ERROR, RESULT, Codec, may_be_a_blob
from nbtasks.core.calls import read_call
from nbtasks.core.ids import step_id
from nbtasks.core.plan import (
    ERRBACK,
    FAILURE,
    FORGOTTEN,
    GREW,
    JOIN,
    NO_CODE,
    NO_STEP,
    PRUNED,
    REPLACED,
    SKIPPED,
    STAGED,
    SUCCESS,
    TRANSIENT,
    UNUSED,
)
from nbtasks.core.reprs import format_call
from nbtasks.exceptions import ChordError, DecodeError, TaskRevokedError, UnknownResultError
from nbtasks.results.labels import Labeller, method_of, shown_arguments_of
from nbtasks.results.outline import Outline
from nbtasks.results.stored_steps import CachedSteps, ReadAhead, StoredSteps
from nbtasks.store.contract import Store
from nbtasks.store.records import OUTPUT, Event, Record, Run, Value

MOST_NAMED: Final = 1000  # failed members that a ChordError's message names; its `failures` has them all
PIECE: Final = 20_000
LARGE_GROUP: Final = 1000  # members, which are worth a round trip of their own
_SPECIAL: Final = NO_CODE | TRANSIENT | FORGOTTEN


class Reader:
    def __init__(self, store: Store, codec: Codec, run: str, on_failure_seen: Callable[[str], None]) -> None:
        self.store = store
        self.codec = codec
        self.run = run
        self.steps = StoredSteps(store, run)
        self._on_failure_seen = on_failure_seen
        self._plain_codec = codec  # with no read-ahead

    def _caching(self) -> tuple["Reader", CachedSteps]:
        """A reader for one read, which fetches no step twice."""
        reader = Reader(self.store, self._plain_codec, self.run, self._on_failure_seen)
        reader.steps = steps = CachedSteps(self.store, self.run)
        return reader, steps

    def preloaded(self, numbers: Sequence[int], results: Iterable[Value] = ()) -> "Reader":
        """A reader for one read of these steps' values and errors, and of `results`, in a few round trips."""
        reader, steps = self._caching()
        level, seen = list(numbers), set(numbers)
        needed: list[Record] = []
        while level:
            records = steps.records(level)
            needed += records
            steps.growths([record.number for record in records if record.flags & GREW])
            level = list(dict.fromkeys(n for record in records for n in reader._made_of(record) if n not in seen))
            seen.update(level)
        if not self.store.private:
            stored: Iterable[Value | Record] = itertools.chain(results, needed)
            values = ((RESULT if it.state == SUCCESS else ERROR, it.value) for it in stored if not it.flags & NO_CODE)
            reader.codec = copy.copy(self._plain_codec)
            reader.codec.fetch = ReadAhead(self.store, self._plain_codec, values)
        return reader

    def _made_of(self, record: Record) -> list[int]:
        """The other steps that its value or its error comes from."""
        parts = [_cause_of(record)] if record.state == SKIPPED else []
        if record.flags & REPLACED and record.state >= SUCCESS and record.value:
            parts.append(self.replacement(record.number, record.value))
        elif record.flags & JOIN:
            members = self.members(record)
            if len(members) < LARGE_GROUP:
                parts += members
        return parts

    def info(self) -> Run:
        run = self.store.run(self.run)
        if run is None:
            raise UnknownResultError(f"The store has no run {self.run}. It has expired, or was forgotten.")
        return run

    def record(self, number: int) -> Record:
        return self.steps.records([number])[0]

    def id_of(self, record: Record) -> str:
        return step_id(self.run, record.number, read_call(record.call).id)

    def sent_arguments(self, record: Record) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A group has none of its own."""
        if record.flags & JOIN:
            return (), {}
        return self.codec.load_arguments(record.args)

    def describe(self, record: Record) -> str:
        """A step as its call, such as `add(1, 2)`. "…" stands for what the step before it gives."""
        if record.flags & JOIN:
            return f"group of {len(self.members(record)):,}"
        call = read_call(record.call)
        name = call.shadow or f"{record.task}{method_of(call)}"
        try:
            args, kwargs = shown_arguments_of(record, self.codec)
        except Exception:
            return f"{name}(?)"
        text = format_call(name, args, kwargs)
        if record.source == NO_STEP or call.immutable:
            return text
        return f"{name}(…{', ' if args or kwargs else ''}{text[len(name) + 1 :]}"

    @functools.cached_property
    def labeller(self) -> Labeller:
        return Labeller(self.steps, self._plain_codec)

    def label(self, record: Record) -> str:
        """As `describe`, but told apart from the step's siblings."""
        if record.flags & JOIN:
            return self.describe(record)
        return self.labeller.label(record)

    # Structure

    def members(self, join: Record) -> Sequence[int]:
        declared = self._declared_members(join)
        if not join.flags & GREW:
            return declared
        growths = self.steps.growths([join.number])[join.number]
        return list(declared) + [growth.head for growth in growths]

    def _declared_members(self, join: Record) -> Sequence[int]:
        edges = self.codec.load_verified(join.args, False)
        if len(edges) == 2:
            return range(*edges)
        return [number for at in range(0, len(edges), 2) for number in range(edges[at], edges[at + 1])]

    def replacement(self, number: int, value: bytes) -> int:
        """The head of what replaced a step. A resume clears the step's value, but not its notes."""
        return int(value) if value else self.steps.growths([number])[number][-1].head

    def outline(self) -> Outline:
        size = self.info().size
        while self.store.drain():  # so that steps that are part of the run are no longer STAGED
            pass
        shapes = {
            number: shape
            for first in range(0, size, PIECE)
            for number, shape in self.store.shapes(self.run, first, min(first + PIECE, size)).items()
            if shape.state != STAGED
        }
        reader, steps = self._caching()
        codeless = steps.records([number for number, shape in shapes.items() if shape.flags & NO_CODE])
        steps.growths([it.number for it in codeless if it.flags & GREW or (it.flags & REPLACED and not it.value)])
        heads = {it.number: reader.replacement(it.number, it.value) for it in codeless if it.flags & REPLACED}
        heads = {number: head for number, head in heads.items() if head in shapes}  # the run may still be growing
        return Outline(shapes, lambda join: [n for n in reader.members(reader.record(join)) if n in shapes], heads)

    def steps_of(self, number: int) -> list[int]:
        """A step or a group, with all that is inside it or has replaced it. Nothing else of the run is read."""
        reader, steps = self._caching()
        level = steps.records([number])
        found: dict[int, None] = {}
        grown: set[int] = set()
        while level:
            found.update(dict.fromkeys(record.number for record in level))
            outer = [record for record in level if record.flags & NO_CODE]
            growths = steps.growths([record.number for record in outer if record.flags & (GREW | REPLACED)])
            # A group's steps are numbered right after its join, and a growth's one after another.
            spans = [range(it.first, it.first + it.size) for some in growths.values() for it in some]
            grown.update(*spans)
            joins = [record for record in outer if record.flags & JOIN]
            spans += [range(join.number, max(self._declared_members(join), default=0) + 1) for join in joins]
            steps.fetch_any(itertools.chain(*spans))
            inputs = {it for record in level for it in read_call(record.call).inputs or () if it in grown}
            level = [inner for record in outer for inner in reader._directly_inside(record)]
            level += [link for it in inputs for link in reader._links(it, NO_STEP)]  # of a graph that was added
            level = list({record.number: record for record in level if record.number not in found}.values())
        return list(found)

    def _directly_inside(self, outer: Record) -> Iterator[Record]:
        """The links of each of a group's members, or of a step's replacement."""
        heads = self.members(outer) if outer.flags & JOIN else [self.replacement(outer.number, outer.value)]
        for number in heads:
            yield from self._links(number, outer.source)

    def _links(self, number: int, before: int) -> Iterator[Record]:
        """A chain from its last link back."""
        while number not in (before, NO_STEP):
            record = self.record(number)
            yield record
            number = record.source

    # The log

    def events_from(self, cursor: int, limit: int = 1000) -> list[Event]:
        return self._readable(self.store.events(self.run, cursor, limit))

    def events(self) -> Iterator[Event]:
        cursor = 0
        while events := self.events_from(cursor, PIECE):
            yield from events
            cursor += len(events)

    def notes(self, numbers: Sequence[int]) -> list[Event]:
        return self._readable(self.store.notes(self.run, numbers))

    def _readable(self, events: list[Event]) -> list[Event]:
        return [it._replace(data=unpack_output(it.data, self.codec)) if it.kind == OUTPUT else it for it in events]

    # Values

    def value(self, number: int, stored: Value, used: list[int] | None = None) -> Any:
        """The value of a step that has succeeded.

        A step that takes it as input passes `used`, which collects the `ignore_result` steps that it read.
        For anyone else those have no value.
        """
        is_ready = self.store.private or isinstance(self.steps, CachedSteps) or _is_self_contained(stored)
        reader = self if is_ready else self.preloaded([], [stored])
        return reader._value(number, stored, used)

    def _value(self, number: int, stored: Value, used: list[int] | None) -> Any:
        while True:
            if stored.flags & TRANSIENT and used is None:
                return None
            if stored.flags & FORGOTTEN and (used is None or not (stored.value or stored.flags & NO_CODE)):
                raise UnknownResultError(f"The result of {self.describe(self.record(number))} was forgotten.")
            if not stored.flags & REPLACED:
                break
            number = self.replacement(number, stored.value)
            record = self.record(number)
            stored = Value(record.state, record.flags, record.value)
        if stored.flags & JOIN:
            return self.list_of(self.record(number), used)
        if stored.flags & TRANSIENT and used is not None:
            used.append(number)
        if not stored.value:
            raise DecodeError(f"{self.describe(self.record(number))} kept no result, as it has ignore_result.")
        return self.codec.load(RESULT, stored.value)

    def list_of(self, join: Record, used: list[int] | None = None) -> list[Any]:
        """A group's values, with exceptions in the places of members that failed, and without pruned ones."""
        members, omit_failed = self.members(join), read_call(join.call).omit_failed
        values: list[Any] = []
        for start in range(0, len(members), PIECE):
            some = members[start : start + PIECE]
            results = self.steps.values(some)
            reader = self.for_results(some, results)
            for number, stored in zip(some, results, strict=True):
                if stored.state < SUCCESS and join.flags & GREW:  # its sender has added more since it ended
                    return values
                if stored.state != SUCCESS:
                    if not omit_failed and stored.state != PRUNED:
                        values.append(reader.exception(reader.record(number)))
                elif stored.flags & _SPECIAL:
                    values.append(reader._value(number, stored, used))
                else:
                    values.append(reader.codec.load(RESULT, stored.value))
        return values

    def for_results(self, numbers: Sequence[int], results: Sequence[Value]) -> "Reader":
        """As `preloaded`, for steps whose stored values are at hand, so that most need nothing more."""
        if isinstance(self.steps, CachedSteps) and all(number in self.steps.known for number in numbers):
            return self
        pairs = zip(numbers, results, strict=True)
        indirect = [number for number, stored in pairs if stored.state != SUCCESS or stored.flags & NO_CODE]
        return self.preloaded(indirect, (stored for stored in results if stored.state == SUCCESS))

    # Errors

    def _failed_members(self, join: Record) -> list[int]:
        members = self.members(join)
        values = zip(members, self.steps.values(members), strict=True)
        return [n for n, stored in values if stored.state > SUCCESS and stored.state != PRUNED]

    def origin(self, record: Record) -> Record:
        """The step that failed or was revoked, which is why this one did not succeed."""
        while record.state == SKIPPED:
            if record.cause != record.number:
                record = self.record(_cause_of(record))
            elif record.flags & REPLACED:
                record = self.record(self.replacement(record.number, record.value))
            else:
                record = self.record(self._failed_members(record)[0])
        if record.state == FAILURE:
            self._on_failure_seen(self.run)
        return record

    def stored_error(self, origin: Record) -> StoredError | None:
        return StoredError(origin.value, self.codec) if origin.value and not origin.flags & NO_CODE else None

    def summary(self, record: Record) -> str:
        """One line on why a step did not succeed. Nothing but its arguments is unpickled."""
        origin = self.origin(record)
        stored = self.stored_error(origin)
        if stored:
            return stored.summary
        if origin.state == UNUSED:
            return "not needed"
        if origin.state == PRUNED:
            return "pruned"
        return "cancelled"

    def exception(self, record: Record) -> BaseException:
        """The original exception, with a note that names its step."""
        origin = self.origin(record)
        step = f"{self.label(origin)} [{self.id_of(origin)}]"
        stored = self.stored_error(origin)
        if stored:
            error = stored.exception()
            error.__dict__["__notes__"] = [*getattr(error, "__notes__", ()), f"Raised in step {step}."]
            return error
        if origin.state == UNUSED:
            return TaskRevokedError(f"Step {step} did not run: it is part of an errback that was not needed.")
        if origin.state == PRUNED:
            return TaskRevokedError(f"Step {step} was pruned, so it has no value. metrics() has what it recorded.")
        if origin.flags & FORGOTTEN:
            return UnknownResultError(f"The result of {step} was forgotten.")
        return TaskRevokedError(f"Step {step} was revoked. resume() runs it.")

    def error_result(self, record: Record) -> BaseException:
        """As `exception`, but a ChordError for what follows a group whose members failed."""
        reader = self if isinstance(self.steps, CachedSteps) else self._caching()[0]
        return reader._error_result(record)

    def _error_result(self, record: Record) -> BaseException:
        original, step = self.exception(record), record
        while step.state == SKIPPED and step.cause >= 0:
            if step.flags & REPLACED:
                record = step = self.record(self.replacement(step.number, step.value))
            elif self._follows_a_failure(step):
                step = self.record(step.source)
            elif step.flags & JOIN and step is not record:
                return self._chord_error(step, original)
            else:
                break
        return original

    def _follows_a_failure(self, step: Record) -> bool:
        if step.source == NO_STEP or step.flags & ERRBACK:
            return False
        return self.record(step.source).state > SUCCESS

    def _chord_error(self, join: Record, first: BaseException) -> ChordError:
        failed = self.steps.records(self._failed_members(join))
        named = failed[:MOST_NAMED]
        reader = self.preloaded([member.number for member in named])
        lines = [f"  {reader.label(reader.origin(member))}: {reader.summary(member)}" for member in named]
        if len(failed) > MOST_NAMED:
            lines.append(f"  and {len(failed) - MOST_NAMED:,} more")
        count = f"{len(failed):,} of the chord's {len(self.members(join)):,} members"
        error = ChordError("\n".join([f"{count} failed, so its body did not run:", *lines]))
        error.failures = [self.id_of(member) for member in failed]
        error.__cause__ = first
        return error


def _cause_of(skipped: Record) -> int:
    return skipped.cause if skipped.cause >= 0 else ~skipped.cause


def _is_self_contained(stored: Value) -> bool:
    """Whether loading it takes no further read."""
    return not (stored.flags & NO_CODE or may_be_a_blob(stored.value))
