"""Which of a notebook's functions and classes reach each step of a run inside its arguments and its inputs."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

from nbtasks.codec import definitions
from nbtasks.codec.values import ARGUMENTS, CODE, RESULT, Codec, blob_of, split_parts
from nbtasks.core.calls import read_call
from nbtasks.core.plan import ERRBACK, JOIN, REPLACED, STARTED, SUCCESS
from nbtasks.exceptions import DecodeError
from nbtasks.results.outline import Outline
from nbtasks.store.records import Record


@dataclass(frozen=True)
class Carrier:
    """A stored value with definitions in it. Two are equal if they hold the same versions of the same ones."""

    names: frozenset[str]
    purpose: bytes
    origin: Hashable  # stands for where it was pickled
    data: bytes = field(compare=False)  # decrypted, and trusted


class StoredInputs:
    """`growths` are the ranges of steps that were added to the run together."""

    def __init__(self, codec: Codec, steps: Mapping[int, Record], outline: Outline, growths: list[range]) -> None:
        self._codec = codec
        self._steps = steps
        self._outline = outline
        self._growth_of = {number: growth.start for growth in growths for number in growth}
        self._outputs: dict[int, frozenset[Carrier]] = {}
        self._names_by_blob: dict[str, frozenset[str]] = {}

    def of(self, step: Record) -> frozenset[Carrier]:
        if step.flags & JOIN:
            return frozenset()
        own = frozenset(self._carriers(ARGUMENTS, step.args, self._growth_of.get(step.number)))
        call = read_call(step.call)
        sources = list(call.inputs or ())
        if not (step.flags & ERRBACK or call.immutable):
            sources.append(step.source)
        for source in sources:
            if source not in self._outputs:
                self._outputs[source] = frozenset(self._output(source))
        return own.union(*(self._outputs[source] for source in sources))

    def _output(self, source: int) -> Iterator[Carrier]:
        """What is in a step's result or, while it runs, may come to be."""
        numbers = [source]
        for number in numbers:
            step = self._steps.get(number)
            if step is None:
                continue
            if step.flags & JOIN:
                numbers += self._outline.members(number)
            elif step.flags & REPLACED and number in self._outline.replacements:
                numbers.append(self._outline.replacements[number])
            elif step.state == SUCCESS:
                yield from self._carriers(RESULT, step.value, (step.call, self._growth_of.get(number)))
            elif step.state == STARTED:
                yield from self.of(step)
                yield from self._code_of(step)

    def _code_of(self, step: Record) -> list[Carrier]:
        digest = read_call(step.call).code
        if digest is None:
            return []
        return self._carriers(CODE, bytes(self._codec.fetch(digest)), digest)

    def _carriers(self, purpose: bytes, stored: bytes, origin: Hashable) -> list[Carrier]:
        found = []
        with contextlib.suppress(DecodeError, ValueError):  # the step that reads it says what is wrong with it
            data, is_trusted = self._codec.verify(purpose, stored)
            parts = split_parts(data)[1] if data[:1] == b"m" else [data]
            for part in parts:
                names = self._names(part)
                if names and is_trusted:
                    found.append(Carrier(names, purpose, origin, part))
        return found

    def _names(self, value: bytes) -> frozenset[str]:
        digest = blob_of(value)
        if digest is None:
            return frozenset(definitions.names_in(value))
        if digest not in self._names_by_blob:
            self._names_by_blob[digest] = frozenset(definitions.names_in(self._codec.whole(value)))
        return self._names_by_blob[digest]
