"""A task with arguments and options, not yet sent."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any, Final, Self, TypeGuard, cast

from nbtasks.canvas.base import Canvas, R, as_arguments, step_limit
from nbtasks.canvas.protocols import CanvasApp, CanvasTask
from nbtasks.core.completion import names_without
from nbtasks.core.reprs import format_call
from nbtasks.core.shown import shown_arguments
from nbtasks.exceptions import CanvasError, LimitExceededError

ITEMS_PER_STEP: Final = 4  # times `max_steps`: the most items that are drawn from a generator


class Signature(Canvas[R]):
    """A task with arguments and options, not yet sent. `task.s(...)` makes one, and `|` joins them.

    As in Celery, chains, groups and chords are signatures too.

    Args:
        task: A task, or its name.
        args: The task's positional arguments, as a tuple or a list.
        kwargs: The task's keyword arguments, as a dict.
        options: The options of a send, as a dict.
        immutable: Whether it ignores arguments that come later, such as the result before it.
        app: The app that sends it. By default its tasks' own, or else the current app.
        over: "map" or "starmap", for one step that calls the task for each item of its only argument.

    Example:
        >>> Signature(add, (2,)).delay(1).get()
        3
    """

    __slots__ = ("over", "target")

    _has_parts = False

    def __init__(
        self,
        task: "CanvasTask[R] | str",
        args: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        *,
        immutable: bool = False,
        app: CanvasApp | None = None,
        over: str | None = None,
    ) -> None:
        self.target = task
        self.args = args if type(args) is tuple else as_arguments(args)
        self.kwargs = dict(kwargs) if kwargs else {}
        self.options = {}
        self.immutable = immutable
        self.over = over
        self._app = app if app or isinstance(task, str) else task._internals.app
        if options:
            self.set(**options)

    @classmethod
    def from_dict(cls, form: Mapping[str, Any], app: CanvasApp | None = None) -> "Signature[Any]":
        """The signature, chain, group or chord that a dict in Celery's form describes.

        Args:
            form: The dict, as `to_dict()` or Celery writes it.
            app: The app that sends it. By default the current app.

        Example:
            >>> Signature.from_dict((add.s(1, 2) | square.s()).to_dict()).delay().get()
            9
        """
        from nbtasks.canvas.celery_form import signature  # it builds on this module

        if not isinstance(form, Mapping | Canvas):
            raise CanvasError(f"from_dict() takes a dict from to_dict(), not {type(form).__name__}.")
        return cast(Signature[Any], signature(form, app=app))

    @property
    def name(self) -> str:
        """The name of its task.

        Example:
            >>> add.s(1, 2).name == add.name
            True
        """
        return self.target if isinstance(self.target, str) else self.target.name

    task = name

    @property
    def type(self) -> Any:
        """The task, as it is defined now.

        Example:
            >>> add.s(1, 2).type is add
            True
        """
        return self.app.tasks.current(self.target)

    def _own_copy(self) -> Self:
        if type(self) is not Signature or self.options:
            return super()._own_copy()
        copy = object.__new__(type(self))  # by hand, since a header may have very many of these
        copy.target, copy.over, copy._app, copy.immutable = self.target, self.over, self._app, self.immutable
        copy.args, copy.kwargs, copy.options = self.args, self.kwargs.copy(), {}
        return copy

    def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        """Run the task here and now."""
        call = self._called_with(args, kwargs, {})
        if self.over:
            return cast(R, call_over(self.type, self.over, call.args[0]))
        return cast(R, self.type(*call.args, **call.kwargs))

    def __eq__(self, other: object) -> bool:
        return is_call(other) and self._compared() == other._compared()

    def _compared(self) -> tuple[Any, ...]:
        options = dict(self.options)
        for name in options.keys() & {"link", "link_error"}:
            options[name] = [it if is_call(it) else it.to_dict() for it in options[name]]
        return self.name, self.over, self.args, self.kwargs, options, self.immutable

    __hash__ = None  # type: ignore[assignment]

    def __dir__(self) -> list[str]:
        return names_without(self, "over", "target")

    def __repr__(self) -> str:
        shown = shown_arguments(self.args, self.kwargs, self.options.get("argsrepr"), self.options.get("kwargsrepr"))
        return format_call(f"{self.name}.{self.over}" if self.over else self.name, *shown)


def is_call(canvas: object) -> TypeGuard[Signature[Any]]:
    """Whether it is the signature of one step, and not a chain, a group or a chord."""
    return isinstance(canvas, Signature) and not canvas._has_parts


def call_over(function: Callable[..., Any], how: str, items: Iterable[Any]) -> list[Any]:
    """What a step does whose signature has `over`."""
    if how == "map":
        return [function(item) for item in items]
    return [function(*item) for item in items]


def listed(items: Iterable[Any], method: str) -> Iterable[Any]:
    if isinstance(items, str | bytes):
        raise CanvasError(f"{method}() takes a collection of items, and would split this string into letters.")
    kind = type(items)
    if any(base.__name__ == "DataFrame" for base in kind.__mro__):
        rows = "frame.to_dicts()" if hasattr(kind, "to_dicts") else 'frame.to_dict("records")'
        raise CanvasError(
            f"{method}() would go over this DataFrame's columns. For its rows, pass {rows}; "
            "for its columns' names, list(frame.columns)."
        )
    if isinstance(items, Canvas) and not isinstance(items, Iterable):
        raise CanvasError(f"{method}() needs its items now. For a list that a step makes, use each().")
    try:
        if not isinstance(items, Iterable):
            iter(items)
    except TypeError:
        raise CanvasError(f"{method}() takes a list or another collection of items, not {kind.__name__}.") from None
    return items


def item_list(items: Iterable[Any], method: str) -> list[Any]:
    """Items that are not in memory yet may be endless, so only so many of those are drawn."""
    listed(items, method)
    if isinstance(items, Sized) and not isinstance(items, range):
        return list(items)
    limit = ITEMS_PER_STEP * step_limit()
    drawn = items[: limit + 1] if isinstance(items, range) else list(itertools.islice(items, limit + 1))
    if len(drawn) > limit:
        raise LimitExceededError(
            f"{method}() was given more than {limit:,} items ({ITEMS_PER_STEP} times the setting max_steps), which may "
            "never end. If they do end, and fit in memory, pass them as a list."
        )
    return list(drawn)


def argument_tuples(items: Iterable[Any], method: str) -> list[tuple[Any, ...]]:
    tuples = []
    for item in item_list(items, method):
        if type(item) is not tuple and (isinstance(item, str | bytes | Mapping) or not isinstance(item, Iterable)):
            raise CanvasError(
                f"Each item of {method}() holds one call's arguments, and {item!r:.40} is no tuple. "
                "Write [(x,) for x in items], or use each()."
            )
        tuples.append(tuple(item))
    return tuples
