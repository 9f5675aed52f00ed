"""The parameters of a group's members: the arguments of all the links of each, by name."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

from nbtasks.codec.placeholders import Placeholder
from nbtasks.codec.values import ARGUMENTS, Preview, blob_of, buffer_digests, split_parts
from nbtasks.core.calls import SAME_VALUE, read_call
from nbtasks.core.plan import JOIN
from nbtasks.core.reprs import short_name
from nbtasks.core.shown import shown_arguments
from nbtasks.display.dataframe import without_credentials
from nbtasks.display.step_arguments import ArgumentNames
from nbtasks.exceptions import TrustError
from nbtasks.results.arguments import flattened, full_text
from nbtasks.results.members import links_of
from nbtasks.results.reader import Reader
from nbtasks.store.records import Record

LARGEST_LOADED: Final = 1 << 16  # bytes; a larger argument is data, and a stand-in describes it


class Parameter(NamedTuple):
    task: str
    name: str
    value: Any


class ParameterReader:
    def __init__(self, reader: Reader, names: ArgumentNames) -> None:
        self._reader = reader
        self._names = names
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
        call = read_call(record.call)
        if record.task == SAME_VALUE and call.inputs:  # it stands for its input
            return
        args, kwargs = shown_arguments(*self._arguments(record), call.argsrepr, call.kwargsrepr)
        positional = [(self._names.name(record, (place,)), argument) for place, argument in enumerate(args)]
        for name, argument in [*positional, *kwargs.items()]:
            for path, value in flattened(argument, (name,)):
                yield Parameter(short_name(record.task), ".".join(path), without_credentials(value))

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
    members = _with_inputs_as_text(members)
    ambiguous = set()
    for parameters in members:
        first: dict[str, Any] = {}
        for _, name, value in parameters:
            if not _are_same(first.setdefault(name, value), value):
                ambiguous.add(name)
    return [_named(parameters, ambiguous) for parameters in members]


def _is_input(value: Any) -> bool:
    if type(value) in (list, tuple):
        return bool(value) and isinstance(value[0], Placeholder) and all(map(_is_input, value))
    return isinstance(value, Placeholder)


def _with_inputs_as_text(members: Sequence[Sequence[Parameter]]) -> list[list[Parameter]]:
    """An input is named, as in "<load>", where that tells members apart. Its own parameters say the rest."""
    seen: dict[tuple[str, str], set[tuple[str, ...]]] = {}  # by task and name: what each member has there
    for parameters in members:
        texts: dict[tuple[str, str], list[str]] = {}
        for task, name, value in parameters:
            texts.setdefault((task, name), []).append(repr(value) if _is_input(value) else "")
        for key, own in texts.items():
            seen.setdefault(key, set()).add(tuple(own))

    def shown(parameters: Sequence[Parameter]) -> Iterator[Parameter]:
        for parameter in parameters:
            if not _is_input(parameter.value):
                yield parameter
            elif len(seen[parameter.task, parameter.name]) > 1:
                yield parameter._replace(value=repr(parameter.value))

    return [list(shown(parameters)) for parameters in members]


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
