"""Finding the inputs among a call's arguments: the nodes, canvases and handles that stand for their values."""

from typing import Any, Final, NamedTuple, TypeAlias

from nbtasks.canvas.base import Canvas
from nbtasks.canvas.nodes import Node, label_of
from nbtasks.codec.json_values import ATOMS
from nbtasks.codec.placeholders import Placeholder
from nbtasks.results import AsyncResult

Input: TypeAlias = Canvas[Any] | AsyncResult[Any]
_CONTAINERS: Final = frozenset({list, tuple, dict})


def key_of(source: Input) -> str:
    """Equal for inputs that are one step."""
    if isinstance(source, Canvas):
        return source._node_key()
    return f"handle {source.id}"


class OpenArguments(NamedTuple):
    """Arguments with a placeholder for each of `inputs`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Input]


class InputFinder:
    """For one send. A list without inputs is searched once, however many calls take it, and is not copied."""

    def __init__(self) -> None:
        self._plain: dict[tuple[int, bool], Any] = {}  # holds each container, so that its id stays its own

    def find(self, args: tuple[Any, ...], kwargs: Any, is_lazy: bool) -> OpenArguments:
        """Outside `lazy`, only nodes are inputs."""
        if ATOMS.issuperset(map(type, args)) and ATOMS.issuperset(map(type, kwargs.values())):
            return OpenArguments(args, kwargs, [])
        kinds = (Canvas, AsyncResult) if is_lazy else (Node,)
        inputs: list[Input] = []
        placeholders: dict[str, Placeholder] = {}
        opened: dict[int, Any] = {}

        def replaced(value: Any) -> Any:
            if type(value) in _CONTAINERS:
                return container(value)
            if not issubclass(type(value), kinds):
                return value
            key = key_of(value)
            if key not in placeholders:
                placeholders[key] = Placeholder(len(inputs), label_of(value))
                inputs.append(value)
            return placeholders[key]

        def container(value: Any) -> Any:
            if id(value) in opened:
                return opened[id(value)]
            if (id(value), is_lazy) in self._plain:
                return value
            opened[id(value)] = value  # it may contain itself
            old = value.values() if type(value) is dict else value
            if not ATOMS.issuperset(map(type, old)):
                new = [replaced(item) for item in old]
                if any(one is not other for one, other in zip(old, new, strict=True)):
                    opened[id(value)] = _like(value, new)
                    return opened[id(value)]
            self._plain[id(value), is_lazy] = value
            return value

        try:
            new_args = tuple([replaced(value) for value in args])
            new_kwargs = {name: replaced(value) for name, value in kwargs.items()}
        except RecursionError:  # the encoder says what is wrong with it
            return OpenArguments(args, kwargs, [])
        return OpenArguments(new_args, new_kwargs, inputs)


def _like(container: Any, items: list[Any]) -> Any:
    if type(container) is dict:
        return dict(zip(container, items, strict=True))
    return type(container)(items)
