"""The nodes of a graph: calls that are one step wherever they are used."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn, Self, Unpack

from nbtasks.canvas.base import Canvas, R
from nbtasks.canvas.options import OF_A_RUN, WHOLE, AsyncOptions
from nbtasks.canvas.protocols import CanvasTask
from nbtasks.canvas.signatures import Signature, is_call
from nbtasks.codec import json_values
from nbtasks.core.context_variables import call_with
from nbtasks.core.reprs import short_name
from nbtasks.exceptions import CanvasError, EncodeError
from nbtasks.results import GroupResult

encoding_arguments: ContextVar[bool] = ContextVar("nbtasks_encoding_arguments", default=False)
_inside_a_repr: ContextVar[bool] = ContextVar("nbtasks_inside_a_repr", default=False)


class NodeFound(BaseException):
    """Stops a compiler that did not expect this node. It is no `Exception`, so that it passes through an encoder.

    The encoder visits every part of an argument anyway, so a send without nodes never has to search for them.
    """

    def __init__(self, node: "Node[Any]") -> None:
        self.node = node


class Node(Signature[R]):
    """A call in a graph. `task.lazy(...)` makes one. It runs once in a run, however many steps take its value.

    Args:
        task: A task, or its name.
        args: The task's positional arguments. A canvas or a handle among them stands for its value.
        kwargs: The task's keyword arguments, likewise.

    Example:
        >>> three = add.lazy(1, 2)
        >>> add.lazy(three, square.lazy(three)).delay().get()
        12
    """

    __slots__ = ()

    def __init__(self, task: CanvasTask[Any] | str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        super().__init__(task, args, kwargs, immutable=True)

    def _copy(self) -> Self:
        """The same node, so that `run[node]` finds one that was sent with options."""
        copy = super()._copy()
        copy._key = self._node_key()
        return copy

    def _clone_as_part(self) -> Self:
        """Still the same node, since others may take its value."""
        copy = self.clone()
        copy._key = self._node_key()
        return copy

    def _sent_with(self, args: Any, kwargs: Mapping[str, Any] | None, options: Mapping[str, Any]) -> Canvas[R]:
        """A send's options are for the whole graph, as a chain's are for all of its steps."""
        from nbtasks.canvas.composites import chain  # it builds on this module

        if args or kwargs:
            raise CanvasError(f"{self!r} is a node, and takes no more arguments when it is sent. Give them to lazy().")
        if not options:
            return self
        own = {name: value for name, value in options.items() if name not in WHOLE or name == "task_id"}
        for_all = {name: value for name, value in options.items() if name != "task_id"}
        node = self._copy()._called_with((), {}, own)
        of_the_run = {name: value for name, value in node.options.items() if name in OF_A_RUN}
        node.options = {name: value for name, value in node.options.items() if name not in OF_A_RUN}
        return chain(node, **of_the_run)._called_with((), {}, for_all)

    def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        """Run its graph here and now."""
        return self.apply(args, kwargs).get()

    def __getitem__(self, index: Any) -> NoReturn:
        """Unpacking comes here too."""
        raise TypeError(
            f"{self!r} has no value yet to index or unpack. Take a part of it in a step of its own, as in "
            "task(operator.getitem).lazy(node, 0), or call a task for each item with each(node)."
        )

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} has no value yet, so it is neither true nor false. Decide inside a task that takes it as an "
            "argument, or get the value first with delay().get(). To ask whether there is a node, use `is not None`."
        )

    def _compared(self) -> tuple[Any, ...]:
        return (self._node_key(),)

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self._node_key())

    def __reduce_ex__(self, protocol: Any) -> Any:
        if encoding_arguments.get():
            raise NodeFound(self)
        return super().__reduce_ex__(protocol)

    def __getstate__(self) -> Any:
        _, slots = super().__getstate__()
        return None, {**slots, "_key": self._node_key()}

    def __repr__(self) -> str:
        """Its inputs are only named: a graph written out in full doubles with each step that is shared."""
        if _inside_a_repr.get():
            return f"<{label_of(self)}>"
        return call_with(_inside_a_repr, True, super().__repr__)


class Each(Node[list[Any]]):
    """A group whose members are known only when the step that makes its list has ended."""

    __slots__ = ()

    def __init__(self, task: CanvasTask[Any], items: Any, fixed: Mapping[str, Any]) -> None:
        super().__init__(task, (items,), fixed)
        self.over = "each"

    def _ends_in_a_group(self) -> bool:
        return True

    if TYPE_CHECKING:

        def delay(self, /, *args: Any, **kwargs: Any) -> GroupResult: ...

        def apply_async(
            self, args: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Unpack[AsyncOptions]
        ) -> GroupResult: ...


def label_of(source: Any) -> str:
    """What views call an input."""
    if is_call(source):
        return short_name(source.name)
    if isinstance(source, Canvas):
        return type(source).__name__
    return "handle"


def hidden_node_error(call: str, node: Node[Any]) -> CanvasError:
    return CanvasError(
        f"An argument of {call} holds the node {node!r} where its value cannot take its place, such as in a set, "
        "a dict's key or an object. Pass the node itself, or inside plain lists, tuples and dicts."
    )


def _refuse_json(node: Node[Any]) -> NoReturn:
    if encoding_arguments.get():
        raise NodeFound(node)
    raise EncodeError("JSON cannot carry a node")


json_values.register("nbtasks.node", Node, _refuse_json, str)
