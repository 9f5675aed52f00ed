"""What every canvas can do: take arguments, options and callbacks, be composed, and be sent."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, Generic, Self, TypeVar, Unpack, cast

from nbtasks.canvas import overrides
from nbtasks.canvas.options import AsyncOptions, RunOptions, SendOptions, SignatureOptions, checked_options
from nbtasks.canvas.protocols import CanvasApp, is_task
from nbtasks.core import current
from nbtasks.core.current import Shown, current_app, display
from nbtasks.core.ids import new_id
from nbtasks.core.routing import overlay
from nbtasks.core.settings import SETTINGS
from nbtasks.exceptions import CanvasError, LimitExceededError
from nbtasks.results import AsyncResult, GroupResult

R = TypeVar("R")
T = TypeVar("T")


def as_canvas(value: Any) -> "Canvas[Any]":
    if isinstance(value, Canvas):
        return value
    if isinstance(value, Mapping):
        from nbtasks.canvas.celery_form import signature  # it builds on this module

        return signature(value)
    if is_task(value):
        raise CanvasError(f"{value.name} is a task, and a signature is needed here. Write {value.__name__}.s(...).")
    raise CanvasError(
        f"A signature, chain, group or chord is needed here, not {type(value).__name__}. "
        "Write task.s(...), not task(...) or task.delay(...)."
    )


def step_limit() -> int:
    """As far as it can be known while a canvas is built, when its app is not."""
    default: int = SETTINGS["max_steps"].default
    if current.latest_app is None:
        return default
    configured: int = current.latest_app.conf.max_steps
    return max(default, configured)


def bounded(parts: Iterable[T]) -> Iterable[T]:
    """Refuse more parts than a run could have, before they fill the memory. The send has the exact check."""
    if type(parts) in (list, tuple) and len(parts) <= SETTINGS["max_steps"].default:  # type: ignore[arg-type]
        return parts
    limit = step_limit()
    kept = parts if isinstance(parts, Sized) else list(itertools.islice(parts, limit + 1))
    if len(kept) > limit:
        raise LimitExceededError(
            f"This canvas would have more than {limit:,} steps, which is past the setting max_steps. "
            "Split it, or put several items in each step with chunks()."
        )
    return kept


def as_member(value: Any) -> "Canvas[Any]":
    """In a group, a bare task stands for its signature with no arguments."""
    if isinstance(value, Canvas):
        return value
    return as_canvas(value.s() if is_task(value) else value)


def as_canvases(value: Any, read: "Callable[[Any], Canvas[Any]]" = as_canvas) -> list["Canvas[Any]"]:
    if isinstance(value, Iterable) and not isinstance(value, Canvas | Mapping | str):
        return [read(item) for item in bounded(value)]
    return [read(value)]


def as_arguments(args: Any) -> tuple[Any, ...]:
    if args is not None and not isinstance(args, tuple | list):
        raise CanvasError(f"`args` must be a tuple or a list, not {type(args).__name__}. For one, write (x,).")
    return tuple(args or ())


def with_new(callbacks: "Iterable[Canvas[Any]]", more: Any) -> list["Canvas[Any]"]:
    """As in Celery, a callback that is linked again still runs once."""
    linked = list(callbacks)
    return linked + [new for new in as_canvases(more) if not any(_are_equal(new, old) for old in linked)]


def _are_equal(one: "Canvas[Any]", other: "Canvas[Any]") -> bool:
    try:
        return one is other or one == other
    except Exception:  # arguments such as arrays have no plain answer
        return False


class Canvas(Shown, Generic[R]):
    __slots__ = ("_app", "_key", "args", "immutable", "kwargs", "options")

    _app: CanvasApp | None
    _key: str  # set when it is first needed
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: dict[str, Any]
    immutable: bool

    def _parts(self) -> list["Canvas[Any]"]:
        """The canvases directly inside this one, without its callbacks."""
        return []

    def _callbacks(self) -> list["Canvas[Any]"]:
        return [*self.options.get("link", ()), *self.options.get("link_error", ())]

    def _node_key(self) -> str:
        """What a run knows it by, as a node or as a node's input."""
        if not hasattr(self, "_key"):
            self._key = os.urandom(9).hex()
        return self._key

    def _walk(self) -> Iterator["Canvas[Any]"]:
        """This canvas and those inside it, each once, first to last."""
        seen: set[int] = set()
        stack: list[Canvas[Any]] = [self]
        while stack:
            canvas = stack.pop()
            if id(canvas) not in seen:
                seen.add(id(canvas))
                yield canvas
                stack += reversed(canvas._parts())

    @property
    def app(self) -> CanvasApp:
        """The app that sends it: that of its first task that has one.

        Example:
            >>> add.s(1, 2).app is app
            True
        """
        first: Canvas[Any] = self
        while not first._app and first._parts():
            first = first._parts()[0]
        own = first._app or next((part._app for part in self._walk() if part._app), None)
        return own or cast(CanvasApp, current_app())

    @property
    def id(self) -> str | None:
        """Its fixed id, if it has one.

        Example:
            >>> add.s(1, 2).set(task_id="order-1").id
            'order-1'
        """
        return self.options.get("task_id")

    def set(self, immutable: bool | None = None, **options: Unpack[SendOptions]) -> Self:
        """Change this canvas's options, and return it. None takes an option away.

        Args:
            immutable: Whether it ignores arguments that come later, such as the result before it.
            **options: `countdown`, `eta`, `expires`, `queue`, `exchange`, `routing_key`, `priority`, `time_limit`,
                `soft_time_limit`, `link`, `link_error`, `task_id`, `headers`, `shadow`, `ignore_result`,
                `serializer` and `needs`.

        Example:
            >>> add.s(1, 2).set(queue="math").options
            {'queue': 'math'}
        """
        given = checked_options(options)
        merged = overlay(self.options, given)
        if given.get("countdown"):
            merged.pop("eta", None)
        for name, value in options.items():
            if value is None:
                merged.pop(name, None)
            elif name in ("link", "link_error"):
                merged[name] = as_canvases(value)
        self.options = merged
        if immutable is not None:
            self.immutable = immutable
        return self

    def link(self, callback: T) -> T:
        """Run `callback` with the result, after success. Returns the callback, as Celery does.

        Args:
            callback: A canvas, or a list of them.

        Example:
            >>> first = add.s(1, 2)
            >>> squared = first.link(square.s()).freeze()
            >>> first.delay().get(), squared.get()
            (3, 9)
        """
        self.set(link=with_new(self.options.get("link", ()), callback))
        return callback

    def link_error(self, errback: T) -> T:
        """Run `errback` if this canvas fails. Returns the errback, as Celery does.

        Args:
            errback: A canvas. Its task takes (request, exc, traceback) or the failed step's id, or is immutable.

        Example:
            >>> risky = fail.s()
            >>> cleaned = risky.link_error(add.si(1, 2)).freeze()
            >>> run = risky.delay()
            >>> cleaned.get()
            3
        """
        self.set(link_error=with_new(self.options.get("link_error", ()), errback))
        return errback

    def on_error(self, errback: Any) -> Self:
        """Run `errback` if this canvas fails. Returns this canvas.

        Args:
            errback: A canvas. Its task takes (request, exc, traceback) or the failed step's id, or is immutable.

        Example:
            >>> errback = add.si(1, 2)
            >>> cleaned = errback.freeze()
            >>> run = fail.s().on_error(errback).delay()
            >>> cleaned.get()
            3
        """
        self.link_error(errback)
        return self

    def freeze(self, _id: str | None = None) -> AsyncResult[R]:
        """Fix the id that this canvas will be sent under, and return its handle.

        Args:
            _id: The id to use, if neither it nor its last part has one yet. By default a new one.

        Example:
            >>> call = add.s(1, 2)
            >>> call.freeze() == call.delay()
            True
        """
        self.set(task_id=self._id_of_its_value() or _id or new_id())
        return self._handle(self.app)

    def _id_of_its_value(self) -> str | None:
        """A chain's handle is its last part's, and a chord's is its body's, so their fixed ids count too."""
        return self.id

    def _handle(self, app: CanvasApp) -> AsyncResult[R]:
        """The handle that a canvas with a fixed id will have."""
        kind: Any = GroupResult if self._ends_in_a_group() else AsyncResult
        handle: AsyncResult[R] = kind(self.id, app=app)
        return handle

    def _ends_in_a_group(self) -> bool:
        return False

    def _copy(self) -> Self:
        """A copy that shares this one's parts."""
        copy = object.__new__(type(self))
        for name in self._slot_names():
            setattr(copy, name, getattr(self, name))
        return copy

    def _own_copy(self) -> Self:
        """A copy whose arguments and options can be changed. Unlike a clone, it keeps its id."""
        copy = self._copy()
        copy.kwargs, copy.options = dict(self.kwargs), dict(self.options)
        return copy

    def _slot_names(self) -> list[str]:
        """Those that a copy gets."""
        return [name for kind in type(self).__mro__ for name in kind.__dict__.get("__slots__", ()) if name != "_key"]

    def _copy_parts(self, copy: "Callable[[Any], Any]") -> None:
        """Give a copy parts of its own, which `copy` makes."""

    def _deep_copy(self) -> Self:
        """As `_own_copy`, with parts that can be changed too."""
        copy = self._own_copy()
        copy._copy_parts(Canvas._deep_copy)
        return copy

    def _clone_as_part(self) -> Self:
        """For the clone of a canvas that holds this one."""
        return self.clone()

    def _sent_with(self, args: Any, kwargs: Mapping[str, Any] | None, options: Mapping[str, Any]) -> "Canvas[R]":
        return self._called_with(args, kwargs, options)

    def _called_with(self, args: Any, kwargs: Mapping[str, Any] | None, options: Mapping[str, Any]) -> Self:
        """This canvas as a call makes it: the call's arguments in front, and its options on top."""
        if not (args or kwargs or options) and not isinstance(args, int | str):
            return self
        copy = self._copy()
        if not self.immutable:
            copy.args = (*as_arguments(args), *self.args)
            copy.kwargs = {**self.kwargs, **(kwargs or {})}
        return copy.set(**{name: value for name, value in options.items() if value is not None})

    def clone(
        self, args: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Unpack[SignatureOptions]
    ) -> Self:
        """A separate copy, with no fixed ids, and with more arguments and options.

        Args:
            args: Positional arguments, which go in front of its own.
            kwargs: Keyword arguments, which win over its own.
            **options: As for `set`.

        Example:
            >>> add.s(2).clone((1,)).args
            (1, 2)
        """
        copy = Canvas._copy(self)  # a node's own copy would be the same node
        copy.kwargs = dict(self.kwargs)
        copy.options = {name: value for name, value in self.options.items() if name != "task_id"}
        for name in copy.options.keys() & {"link", "link_error"}:
            copy.options[name] = [callback._clone_as_part() for callback in copy.options[name]]
        copy._copy_parts(lambda part: part._clone_as_part())
        return copy._called_with(args, kwargs, options)

    def __or__(self, other: "Canvas[T]") -> "Canvas[T]":
        from nbtasks.canvas.composites import then  # it builds on this module

        return then(self, as_canvas(other))

    def __invert__(self) -> R:
        return self.delay().get()

    def delay(self, /, *args: Any, **kwargs: Any) -> AsyncResult[R]:
        """Send this canvas, and return its handle at once.

        Args:
            *args: Positional arguments, which go in front of its own.
            **kwargs: Keyword arguments, which win over its own.

        Example:
            >>> group(add.s(1), add.s(2)).delay(10).get()
            [11, 12]
        """
        return self.apply_async(args, kwargs)

    def apply_async(
        self, args: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Unpack[AsyncOptions]
    ) -> AsyncResult[R]:
        """Send this canvas with options, and return its handle at once.

        Args:
            args: Positional arguments, which go in front of its own.
            kwargs: Keyword arguments, which win over its own.
            **options: `countdown`, `eta`, `expires`, `queue`, `exchange`, `routing_key`, `priority`, `time_limit`,
                `soft_time_limit`, `link`, `link_error`, `task_id`, `headers`, `shadow`, `ignore_result`, `needs`
                and `serializer`. `detach=True` lets the run outlive this kernel. With a `name` it never expires, and
                is found as `app.runs()[name]`.

        Example:
            >>> (add.s(2) | square.s()).apply_async((1,), priority=0).get()
            9
        """
        canvas = self._sent_with(args, kwargs, options)
        task = overrides.task_that_sends(canvas) if overrides.are_in_use else None
        if task:
            return cast("AsyncResult[R]", task.apply_async(canvas.args, dict(canvas.kwargs), **canvas.options))
        return self.app._engine.send(canvas)

    def apply(
        self,
        args: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        throw: bool | None = None,
        **options: Unpack[RunOptions],
    ) -> AsyncResult[R]:
        """Run it to its end in this process, as workers would.

        Args:
            args: Positional arguments, which go in front of its own.
            kwargs: Keyword arguments, which win over its own.
            throw: Whether a failure is raised here. The default is the setting `task_eager_propagates`.
            **options: As for `apply_async`.

        Example:
            >>> (add.s(1, 2) | square.s()).apply().get()
            9
        """
        return self.app._engine.apply(self._sent_with(args, kwargs, options), throw)

    def delay_on_commit(self, /, *args: Any, **kwargs: Any) -> AsyncResult[R]:
        """As `delay`, once the open database transaction commits.

        Args:
            *args: Positional arguments, which go in front of its own.
            **kwargs: Keyword arguments, which win over its own.

        Example:
            >>> import sqlite3
            >>> from nbtasks.integrations.dbapi import transaction
            >>> connection = sqlite3.connect(":memory:")
            >>> with transaction(connection):
            ...     run = add.s(2).delay_on_commit(1)
            >>> run.get()
            3
        """
        return self.apply_on_commit(args, kwargs)

    def apply_on_commit(
        self,
        args: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        using: Any = None,
        **options: Unpack[RunOptions],
    ) -> AsyncResult[R]:
        """As `apply_async`, once a database transaction commits.

        Args:
            args: Positional arguments, which go in front of its own.
            kwargs: Keyword arguments, which win over its own.
            using: Whose transaction: a Django alias, a SQLAlchemy session or a connection.
            **options: As for `apply_async`.

        Example:
            >>> import sqlite3
            >>> from nbtasks.integrations.dbapi import transaction
            >>> connection = sqlite3.connect(":memory:")
            >>> with transaction(connection):
            ...     run = add.s(1, 2).apply_on_commit(using=connection)
            >>> run.get()
            3
        """
        return self.app._engine.send_on_commit(self._sent_with(args, kwargs, options), using)

    apply_async_on_commit = apply_on_commit

    def to_dict(self) -> dict[str, Any]:
        """Celery's JSON form, which `signature()` reads.

        Example:
            >>> add.s(1, 2).to_dict()["args"]
            [1, 2]
        """
        from nbtasks.canvas.celery_form import to_dict  # it builds on this module

        return to_dict(self)

    def to_graphviz(self) -> Any:
        """Its drawing, as a `graphviz.Digraph`.

        Example:
            >>> "square" in (add.s(1, 2) | square.s()).to_graphviz().source
            True
        """
        return display().to_graphviz(self)

    def interact(self, **controls: Any) -> Any:
        """Show controls for its open arguments, a Run button and the live view.

        Args:
            **controls: For an argument, a widget or what `ipywidgets.interact` makes one from, such as (0, 10).

        Example:
            >>> panel = (square.s() | add.s(1)).interact(x=(0, 10))
        """
        return display().interact(self, controls)

    def __getstate__(self) -> Any:
        slots = {name: getattr(self, name) for name in self._slot_names()}
        return None, {**slots, "_app": None}  # where it is loaded, that process's app sends it
