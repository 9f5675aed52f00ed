"""A task with arguments and options, not yet sent."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from nbtasks.canvas.base import Canvas, R, as_arguments
from nbtasks.exceptions import CanvasError
from nbtasks.reprs import format_call

if TYPE_CHECKING:
    from nbtasks.app import App
    from nbtasks.task import Task


class Signature(Canvas[R]):
    """`over` is "map" or "starmap" for one step that calls the task for each item of its only argument."""

    __slots__ = ("over", "target")

    def __init__(
        self,
        task: "Task[Any, R] | str",
        args: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        *,
        immutable: bool = False,
        app: "App | None" = None,
        over: str | None = None,
    ) -> None:
        self.target = task
        self.args = args if type(args) is tuple else as_arguments(args)
        self.kwargs = dict(kwargs) if kwargs else {}
        self.options = {}
        self.immutable = immutable
        self.over = over
        self._app = app if app or isinstance(task, str) else task.own_app
        if options:
            self.set(**options)

    @property
    def name(self) -> str:
        return self.target if isinstance(self.target, str) else self.target.name

    task = name

    @property
    def type(self) -> "Task[Any, R]":
        """The task, as it is defined now."""
        known = self.app.tasks.resolve(self.target)
        return known or self.app.tasks[self.name]

    def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        """Run the task here and now."""
        call = self.called_with(args, kwargs, {})
        if self.over:
            return self.type.call_over(self.over, call.args[0])  # type: ignore[return-value]
        return self.type(*call.args, **call.kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Signature) and self.to_dict() == other.to_dict()

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return format_call(f"{self.name}.{self.over}" if self.over else self.name, self.args, self.kwargs)


def listed(items: Iterable[Any], method: str) -> Iterable[Any]:
    if isinstance(items, str | bytes):
        raise CanvasError(f"{method}() takes a collection of items, and would split this string into letters.")
    return items


def argument_tuples(items: Iterable[Any], method: str) -> list[tuple[Any, ...]]:
    tuples = []
    for item in listed(items, method):
        if isinstance(item, str | bytes | Mapping) or not isinstance(item, Iterable):
            raise CanvasError(
                f"Each item of {method}() holds one call's arguments, and {item!r:.40} is no tuple. "
                "Write [(x,) for x in items], or use each()."
            )
        tuples.append(tuple(item))
    return tuples
