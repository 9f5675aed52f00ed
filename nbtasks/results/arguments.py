"""A call's arguments as text, and the parts of them that tell it from its siblings."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, TypeAlias

from nbtasks.core.credentials import masked
from nbtasks.core.reprs import brief

Arguments: TypeAlias = tuple[Sequence[Any], Mapping[str, Any]]
# An argument's position or keyword, and then the keys that lead into it, if it is a dict or a dataclass.
Path: TypeAlias = tuple[int | str, ...]

MOST_KEYS: Final = 64  # a larger dict is data, not settings
DEEPEST: Final = 3
LONGEST_VALUE: Final = 32
CONTEXT: Final = 8  # characters kept on each side of what differs in a long value
_PLAIN: Final = frozenset({int, float, bool, type(None)})


def full_text(value: Any) -> str:
    """Its repr, uncut, with no credential in it. Arrays, functions and objects with no repr are only named."""
    kind: Any = type(value)
    if kind in _PLAIN:
        try:
            return repr(value)
        except ValueError:  # an integer with too many digits
            return brief(value)
    if kind is str:
        return repr(masked(value))
    if hasattr(kind, "shape") or kind.__repr__ is object.__repr__ or kind.__name__ == "function":
        return brief(value)
    try:
        return masked(repr(value))
    except Exception:
        return brief(value)


def fields_of(arguments: Arguments) -> dict[Path, str]:
    """The text of each argument, with settings taken apart."""
    args, kwargs = arguments
    fields: dict[Path, str] = {}
    named: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    for name, argument in named:
        if type(argument) in _PLAIN:  # the table of a large run reads every step
            fields[name,] = full_text(argument)
            continue
        for keys, value in flattened(argument, ("",)):
            fields[(name, *map(masked, keys[1:]))] = full_text(value)
    return fields


def flattened(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The parts of a dict, a dataclass or a named tuple, each with the keys that lead to it."""
    parts = _parts_of(value) if len(path) < DEEPEST else {}
    if not parts:
        yield path, value
    for key, item in parts.items():
        yield from flattened(item, (*path, key))


def _parts_of(value: Any) -> Mapping[str, Any]:
    if type(value) in _PLAIN or type(value) is str:
        return {}
    if isinstance(value, Mapping) and len(value) <= MOST_KEYS and all(isinstance(key, str) for key in value):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value) if field.repr}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return {}


def brief_parts(arguments: Arguments) -> list[str]:
    args, kwargs = arguments
    return [brief(value) for value in args] + [f"{keyword}={brief(value)}" for keyword, value in kwargs.items()]


def is_whole(parts: Sequence[str], room: int) -> bool:
    """Whether brief parts fit, and leave nothing out."""
    text = ", ".join(parts)
    return len(text) <= room and "..." not in text and "‹" not in text


class Siblings:
    """A sample of calls of one task.

    Two calls that differ are told apart even if the sample has neither, since one of them differs from the sample.
    """

    def __init__(self, sample: Iterable[Arguments]) -> None:
        self._texts: dict[Path, set[str]] = {}
        calls = [fields_of(arguments) for arguments in sample]
        self.size = len(calls)
        for path in {path for fields in calls for path in fields}:
            self._texts[path] = {fields.get(path, "") for fields in calls}

    def differences(self, arguments: Arguments) -> list[str]:
        """The parts that differ, and "…" if there are others. Empty if it is like the rest."""
        fields = fields_of(arguments)
        differing = [path for path, text in fields.items() if self._texts.get(path) != {text}]
        if not self.size or not differing:
            return []
        last_keys = [path[-1] for path in differing]
        parts = []
        for path in differing:
            text = shortened(fields[path], self._texts.get(path, ()))
            name = str(path[-1])
            if last_keys.count(path[-1]) > 1:
                name = ".".join(map(str, path))
            parts.append(text if isinstance(path[-1], int) else f"{name}={text}")
        if len(differing) < len(fields):
            parts.append("…")
        return parts


def shortened(text: str, others: Iterable[str]) -> str:
    """A long text without the start and the end that the others have too."""
    if len(text) <= LONGEST_VALUE:
        return text
    texts = {text, *others} - {""}
    if len(texts) > 1:
        start = _common_start(texts) - CONTEXT
        end = _common_start({one[::-1] for one in texts}) - CONTEXT
        if end > 1 and len(text) - end > max(start, 0):
            text = f"{text[:-end]}…"
        if start > 1:
            text = f"…{text[start:]}"
    if len(text) <= LONGEST_VALUE + 2 * CONTEXT:
        return text
    half = LONGEST_VALUE // 2 + CONTEXT
    return f"{text[:half]}…{text[-half:]}"


def _common_start(texts: set[str]) -> int:
    first, last = min(texts), max(texts)
    for place, letter in enumerate(first):
        if letter != last[place]:
            return place
    return len(first)
