"""The parameters of a group's members: the arguments of all the links of each, by name."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

from nbtasks.codec.parameter_names import unpack_names
from nbtasks.codec.values import ARGUMENTS, Preview, blob_of, buffer_digests, split_parts
from nbtasks.core.calls import read_call
from nbtasks.core.plan import JOIN, NO_STEP
from nbtasks.core.reprs import short_name
from nbtasks.display.columns import flattened
from nbtasks.display.dataframe import without_credentials
from nbtasks.exceptions import TrustError
from nbtasks.results.arguments import full_text
from nbtasks.results.labels import takes_input
from nbtasks.results.members import links_of
from nbtasks.results.reader import Reader
from nbtasks.store.records import Record
from nbtasks.tasks.internals import positional_names
from nbtasks.tasks.task import Task

LARGEST_LOADED: Final = 1 << 16  # bytes; a larger argument is data, and a stand-in describes it


class Parameter(NamedTuple):
    task: str
    name: str
    value: Any


class ParameterReader:
    """`tasks` are this process's. They name positional arguments only where the run does not."""

    def __init__(self, reader: Reader, tasks: Mapping[str, Task[Any, Any]]) -> None:
        self._reader = reader
        self._tasks = tasks
        self._names: dict[int, dict[str, list[str]]] = {NO_STEP: {}}  # by join and task
        self._shared: dict[str, Any] = {}  # arguments that are stored apart, by digest

    def of_links(self, links: Sequence[Record]) -> list[Parameter]:
        """A group among them gives those that all of its members share, as the folds of one trial do."""
        found: list[Parameter] = []
        for link in links:
            if link.flags & JOIN:
                found += self._common_to_members(link)
            else:
                found += self._of_call(link)
        return found

    def _common_to_members(self, join: Record) -> list[Parameter]:
        members = (self.of_links(links_of(self._reader, head)) for head in self._reader.members(join))
        common = next(members, [])
        for others in members:
            common = [parameter for parameter in common if is_among(parameter, others)]
        return common

    def _of_call(self, record: Record) -> Iterator[Parameter]:
        args, kwargs = self._arguments(record)
        names = self._positional(record)
        names += [f"arg {place + 1}" for place in range(len(names), len(args))]
        for name, argument in [*zip(names, args, strict=False), *kwargs.items()]:
            for path, value in flattened(argument, (name,)):
                yield Parameter(short_name(record.task), ".".join(path), without_credentials(value))

    def _positional(self, record: Record) -> list[str]:
        call = read_call(record.call)
        if call.over:
            return ["items"]
        if call.join not in self._names:
            stored = read_call(self._reader.record(call.join).call).names
            self._names[call.join] = unpack_names(stored, self._reader.codec)
        names = self._names[call.join].get(record.task)
        if names is None:
            task = self._tasks.get(record.task)
            names = positional_names(task) if task else []
        return names[1:] if takes_input(record) else list(names)

    def _arguments(self, record: Record) -> tuple[Sequence[Any], Mapping[str, Any]]:
        codec = self._reader.codec
        data, trusted = codec.verify(ARGUMENTS, record.args)
        if not data.startswith(b"m"):  # a few small values in one piece
            return codec.load_verified(data, trusted), {}
        keywords, parts = split_parts(data)
        values = [self._argument(part, trusted) for part in parts]
        count = len(values) - len(keywords)
        return values[:count], dict(zip(keywords, values[count:], strict=True))

    def _argument(self, part: bytes, trusted: bool) -> Any:
        """One that does not load here is shown as such, so that it cannot spoil the table."""
        digest = blob_of(part)
        if digest in self._shared:
            return self._shared[digest]
        codec = self._reader.codec
        try:
            value = codec.load_verified(part, trusted, preview=True)
        except TrustError:
            raise
        except Exception as error:
            return Preview(f"‹It cannot be loaded here. {type(error).__name__}: {error}›")
        if digest:
            with contextlib.suppress(Exception):
                if not repr(value).startswith("‹") and self._is_small(digest):  # arrays and frames are named so
                    value = codec.load_verified(part, trusted)
            self._shared[digest] = value
        return value

    def _is_small(self, digest: str) -> bool:
        blob = self._reader.codec.fetch(digest)
        return len(blob) <= LARGEST_LOADED and not buffer_digests(blob)


def _are_same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    text = full_text(one)
    return type(one) is type(other) and text == full_text(other) and "‹" not in text and not isinstance(one, Preview)


def is_among(parameter: Parameter, others: Sequence[Parameter]) -> bool:
    return any(other.name == parameter.name and _are_same(other.value, parameter.value) for other in others)


def by_name(members: Sequence[Sequence[Parameter]]) -> list[dict[str, Any]]:
    """A name that has two values in any member gets its task in front, in all members."""
    ambiguous = set()
    for parameters in members:
        first: dict[str, Any] = {}
        for _, name, value in parameters:
            if not _are_same(first.setdefault(name, value), value):
                ambiguous.add(name)
    return [_named(parameters, ambiguous) for parameters in members]


def _named(parameters: Sequence[Parameter], ambiguous: set[str]) -> dict[str, Any]:
    row = {}
    calls: Counter[tuple[str, str]] = Counter()
    for task, name, value in parameters:
        if name not in ambiguous:
            row[name] = value
            continue
        calls[task, name] += 1
        count = calls[task, name]
        row[f"{task}.{name}" if count == 1 else f"{task}#{count}.{name}"] = value
    return row
