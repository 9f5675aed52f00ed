"""A step's arguments by the names of its task's parameters, also those that were passed by position."""

from collections.abc import Mapping
from typing import Any, Final

from nbtasks.codec import bundles
from nbtasks.codec.parameter_names import unpack_names
from nbtasks.codec.values import ARGUMENTS, Codec, blob_of, buffer_digests, split_parts
from nbtasks.core.calls import read_call
from nbtasks.core.plan import ERRBACK, NO_STEP
from nbtasks.core.reprs import brief
from nbtasks.results.arguments import Path, fields_of, full_text
from nbtasks.results.labels import Labeller, shown_arguments_of, takes_input
from nbtasks.results.reader import Reader
from nbtasks.store.records import Record
from nbtasks.tasks.internals import positional_names
from nbtasks.tasks.task import Task

LARGEST_SHOWN: Final = 1 << 20  # bytes of one step's arguments
LONGEST_TEXT: Final = 100_000


class ArgumentNames:
    """A group keeps the names that its tasks had at the send. For other steps, `tasks` are this process's.

    An argument whose name is not known is "arg 1", "arg 2" and so on.
    """

    def __init__(self, reader: Reader, tasks: Mapping[str, Task[Any, Any]], around: int = NO_STEP) -> None:
        """`around` is the join of the group whose members' inputs are to be named."""
        self._reader = reader
        self._tasks = tasks
        self._around = around
        self._stored: dict[int, dict[str, list[str]]] = {NO_STEP: {}}  # by join and task
        self._known: dict[tuple[str, str, bool], list[str]] = {}

    def _positional(self, record: Record) -> list[str]:
        key = record.task, record.call, record.source == NO_STEP
        if key not in self._known:
            self._known[key] = self._find_positional(record)
        return self._known[key]

    def _find_positional(self, record: Record) -> list[str]:
        call = read_call(record.call)
        if call.over or call.each:
            return ["items"]
        if record.flags & ERRBACK:
            return []
        names = self._kept_by(self._around if call.join == NO_STEP else call.join).get(record.task)
        if names is None:
            task = self._tasks.get(record.task)
            names = positional_names(task) if task else []
        return names[1:] if takes_input(record) else names

    def _kept_by(self, join: int) -> dict[str, list[str]]:
        if join not in self._stored:
            self._stored[join] = unpack_names(read_call(self._reader.record(join).call).names, self._reader.codec)
        return self._stored[join]

    def name(self, record: Record, path: Path) -> str:
        first = path[0]
        if isinstance(first, int):
            names = self._positional(record)
            first = names[first] if first < len(names) else f"arg {first + 1}"
        if len(path) == 1:
            return first
        return ".".join([first, *map(str, path[1:])])

    def columns(self, record: Record, labeller: Labeller) -> dict[str, str]:
        """Its arguments, with dicts taken apart, and those that its chain began with."""
        columns = self._own_columns(record, labeller)
        start = labeller.chain_start(record)
        if start:
            return self._own_columns(start, labeller) | columns
        return columns

    def _own_columns(self, record: Record, labeller: Labeller) -> dict[str, str]:
        arguments = labeller.arguments(record)
        if arguments is None:
            return {}
        return {self.name(record, path): text for path, text in fields_of(arguments).items()}

    def in_full(self, record: Record, reader: Reader) -> list[tuple[str, str]]:
        codec = reader.codec
        try:
            is_large = _size_of_blobs(record, codec) > LARGEST_SHOWN
            args, kwargs = shown_arguments_of(record, codec, preview=is_large)
        except Exception as error:
            return [("", f"They cannot be loaded here. {type(error).__name__}: {error}")]
        named = [(self.name(record, (position,)), value) for position, value in enumerate(args)]
        return [(name, _text(value)) for name, value in named + list(kwargs.items())]


def _size_of_blobs(record: Record, codec: Codec) -> int:
    data, _ = codec.verify(ARGUMENTS, record.args)
    if not data.startswith(b"m"):  # a few small values in one piece
        return 0
    size = 0
    for digest in filter(None, map(blob_of, split_parts(data)[1])):
        blob = codec.fetch(digest)
        size += len(blob) + sum(len(codec.fetch(buffer)) for buffer in buffer_digests(blob))
    return size


def _text(value: Any) -> str:
    if hasattr(type(value), "shape"):
        return f"{brief(value)}\n{bundles.text_of(value)}"
    text = full_text(value)
    if len(text) > LONGEST_TEXT:
        return f"{text[:LONGEST_TEXT]}… and {len(text) - LONGEST_TEXT:,} more characters"
    return text
