"""What a step is called in views, errors and tables: its call, told apart from its siblings'."""

from collections.abc import Sequence
from typing import Final

from nbtasks.codec.placeholders import Placeholder
from nbtasks.codec.values import Codec
from nbtasks.core.calls import Call, read_call
from nbtasks.core.plan import FAILURE, JOIN, NO_STEP
from nbtasks.core.reprs import short_name
from nbtasks.core.shown import shown_arguments
from nbtasks.results.arguments import Arguments, Siblings, brief_parts, is_whole
from nbtasks.results.stored_steps import CachedSteps, StoredSteps
from nbtasks.store.records import Record

ROOM: Final = 48  # characters of arguments, beyond which only those that differ are named
SAMPLE: Final = 48  # steps from the start of a group
FARTHEST_INPUT: Final = 4  # steps back
MOST_KEPT: Final = 200_000


def takes_input(record: Record) -> bool:
    return record.source != NO_STEP and not read_call(record.call).immutable


def shown_arguments_of(record: Record, codec: Codec, preview: bool = True) -> Arguments:
    """For people: with its `argsrepr` and `kwargsrepr`, and with `preview`, stand-ins for large ones."""
    call = read_call(record.call)
    return shown_arguments(*codec.load_arguments(record.args, preview), call.argsrepr, call.kwargsrepr)


def method_of(call: Call) -> str:
    """What follows the task's name, for a step that is no plain call of it."""
    if call.each:
        return ".each"
    if call.over:
        return f".{call.over}"
    return ""


class Labeller:
    """A short call that is not in a group's chain costs no read, and any other a few for each group."""

    def __init__(self, steps: StoredSteps, codec: Codec) -> None:
        self._steps = steps
        self._codec = codec
        self._joins: dict[int, Record] = {}
        self._siblings: dict[tuple[int, str], Siblings] = {}
        self._first_links: dict[int, Record] = {}

    def label(self, record: Record) -> str:
        """Such as `train(lr=0.1, …)`, or `summarise(…) after load('oslo')`."""
        label = self._call(record, record.task)
        start = self.chain_start(record) or self._telling_input(record)
        if start:
            label += f" after {self._call(start, short_name(start.task))}"
        return label

    def arguments(self, record: Record) -> Arguments | None:
        """With stand-ins for large ones. None if they are not trusted here, or of a class that this process lacks."""
        try:
            return shown_arguments_of(record, self._codec)
        except Exception:
            return None

    def _call(self, record: Record, task: str) -> str:
        call = read_call(record.call)
        name = call.shadow or f"{task}{method_of(call)}"
        arguments = self.arguments(record)
        if arguments is None:
            return f"{name}(?)"
        parts, number = brief_parts(arguments), ""
        if call.join != NO_STEP and not is_whole(parts, ROOM):
            siblings = self._siblings_of(record, call.join)
            differences = siblings.differences(arguments)
            if differences:
                parts = differences
            elif siblings.size > 1 and any("‹" in part or "..." in part for part in parts):
                number = f" #{record.number}"  # they may differ inside a large argument, which is not loaded
        if takes_input(record):
            parts.insert(0, "…")
        return f"{name}({', '.join(parts)}){number}"

    def _siblings_of(self, record: Record, join: int) -> Siblings:
        if (join, record.task) not in self._siblings:
            nearby = self._steps.existing(range(join + 1, join + 1 + SAMPLE))
            alike = [step for step in nearby if step.task == record.task and read_call(step.call).join == join]
            sample = filter(None, map(self.arguments, alike or [record]))
            self._siblings[join, record.task] = Siblings(sample)
        return self._siblings[join, record.task]

    def chain_start(self, record: Record) -> Record | None:
        """The call that began the group's member which this step is a later part of, if that has arguments."""
        step = record
        while step.source != NO_STEP and read_call(step.call).join != NO_STEP:
            join = self._join(read_call(step.call).join)
            first = self._first_link(step, join.source, self._steps)
            if first.number != step.number and not first.flags & JOIN and any(self.arguments(first) or ()):
                return first
            step = join
        return None

    def _telling_input(self, record: Record) -> Record | None:
        """Of a node that failed: the nearest call, along first inputs, that has arguments of its own."""
        if record.state != FAILURE:
            return None
        for _ in range(FARTHEST_INPUT):
            inputs = read_call(record.call).inputs
            if not inputs:
                break
            [record] = self._steps.records(inputs[:1])
            if record.flags & JOIN:
                break
            args, kwargs = self.arguments(record) or ((), {})
            if not all(isinstance(value, Placeholder) for value in (*args, *kwargs.values())):
                return record
        return None

    def read_chains(self, records: Sequence[Record]) -> None:
        """Find where these steps' chains begin, in a round trip for each link and not for each step."""
        steps = CachedSteps(self._steps.store, self._steps.run)
        later_links = level = [record for record in records if self._is_a_later_link(record)]
        while level:
            sources = {record.source for record in level if record.number not in self._first_links}
            level = [record for record in steps.records(list(sources)) if self._is_a_later_link(record)]
        for record in later_links:
            self._first_link(record, self._join(read_call(record.call).join).source, steps)

    def _is_a_later_link(self, record: Record) -> bool:
        join = read_call(record.call).join
        return join != NO_STEP and record.source != NO_STEP and record.source != self._join(join).source

    def _join(self, number: int) -> Record:
        if number not in self._joins:
            [self._joins[number]] = self._steps.records([number])
        return self._joins[number]

    def _first_link(self, step: Record, before: int, steps: StoredSteps) -> Record:
        if step.source in (before, NO_STEP):
            return step
        if len(self._first_links) > MOST_KEPT:
            self._first_links.clear()
        if not isinstance(steps, CachedSteps):  # a long chain must not take a round trip for each link
            steps = CachedSteps(steps.store, steps.run)
        passed = []
        while step.source not in (before, NO_STEP) and step.number not in self._first_links:
            passed.append(step.number)
            [step] = steps.records([step.source])
        first = self._first_links.get(step.number, step)
        self._first_links.update(dict.fromkeys(passed, first))
        return first
