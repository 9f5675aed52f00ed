"""Chains, groups and chords. They hold the canvases that they are given, and never change them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Final, Self, Unpack, cast

from nbtasks.canvas.base import Canvas, as_canvas, as_canvases, bounded
from nbtasks.canvas.nodes import Each
from nbtasks.canvas.options import RunOptions, SignatureOptions
from nbtasks.canvas.protocols import CanvasApp
from nbtasks.canvas.signatures import Signature
from nbtasks.core import quantities
from nbtasks.core.quantities import Duration
from nbtasks.core.settings import checked
from nbtasks.exceptions import CanvasError
from nbtasks.results import AsyncResult, GroupResult

SHOWN: Final = 5  # parts in a repr
SHOWN_DEPTH: Final = 4


class Composite(Canvas[Any]):
    __slots__ = ("tasks",)

    tasks: list[Canvas[Any]]

    def _start(self, tasks: list[Canvas[Any]], app: CanvasApp | None, options: Mapping[str, Any]) -> None:
        self.tasks = tasks
        self._app = app
        self.args = ()
        self.kwargs = {}
        self.options = {}
        self.immutable = False
        if options:
            self.set(**options)

    @property
    def _is_plain(self) -> bool:
        """Whether it is no more than its parts."""
        return not (self.args or self.kwargs or self.options or self.immutable or self._app)

    def _parts(self) -> list[Canvas[Any]]:
        return self.tasks

    def _clone_parts(self) -> None:
        self.tasks = [task._clone_as_part() for task in self.tasks]

    def __call__(self, /, *args: Any, **kwargs: Any) -> AsyncResult[Any]:
        """Send it."""
        return self.apply_async(args, kwargs)

    def __repr__(self) -> str:
        return _describe(self, SHOWN_DEPTH)


def _given(tasks: Sequence[Any]) -> list[Canvas[Any]]:
    """Parts given one by one, or as one collection or generator."""
    return as_canvases(tasks[0] if len(tasks) == 1 else tasks)


class chain(Composite):
    """Runs its parts one after another, handing each result on as the next one's first argument.

    Args:
        *tasks: Canvases, or one iterable of them. `a | b` is `chain(a, b)`.
        app: The app that sends it. By default its tasks' own, or else the current app.
        **options: As for `set`.

    Example:
        >>> chain(add.s(1, 2), square.s()).delay().get()
        9
    """

    __slots__ = ()

    def __init__(
        self,
        *tasks: Canvas[Any] | Iterable[Canvas[Any]],
        app: CanvasApp | None = None,
        **options: Unpack[SignatureOptions],
    ) -> None:
        self._start(list(bounded(link for task in _given(tasks) for link in _links(task))), app, options)

    def _ends_in_a_group(self) -> bool:
        return bool(self.tasks) and self.tasks[-1]._ends_in_a_group()


class group(Composite):
    """Runs its members in parallel. Its value is the list of theirs, in the order given.

    Args:
        *tasks: Canvases, or one iterable of them.
        app: The app that sends it. By default its tasks' own, or else the current app.
        **options: As for `set`.

    Example:
        >>> group(add.s(1, 2), square.s(3)).delay().get()
        [3, 9]
    """

    __slots__ = ()

    def __init__(
        self,
        *tasks: Canvas[Any] | Iterable[Canvas[Any]],
        app: CanvasApp | None = None,
        **options: Unpack[SignatureOptions],
    ) -> None:
        self._start(_given(tasks), app, options)

    def _ends_in_a_group(self) -> bool:
        return True

    def skew(self, start: Duration = 1.0, stop: Duration | None = None, step: Duration = 1.0) -> Self:
        """Give the members growing countdowns, and return this group.

        Args:
            start: The first member's countdown.
            stop: The longest countdown.
            step: How much longer each waits than the one before.

        Example:
            >>> [member.options["countdown"] for member in square.each([1, 2, 3]).skew(stop=2)]
            [1.0, 2.0, 2.0]
        """
        first = checked("skew", start, quantities.offset, "Argument of")
        gap = checked("skew", step, quantities.offset, "Argument of")
        last = math.inf if stop is None else checked("skew", stop, quantities.offset, "Argument of")
        self.tasks = [
            task._called_with((), {}, {"countdown": min(first + gap * index, last)})
            for index, task in enumerate(self.tasks)
        ]
        return self

    def group(self) -> Self:
        """Itself. Celery needs this call to make a group of `chunks`.

        Example:
            >>> add.chunks([(1, 1), (2, 2)], 1).group().delay().get()
            [[2], [4]]
        """
        return self

    def __len__(self) -> int:
        return len(self.tasks)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Canvas[Any]]:
        return iter(self.tasks)

    if TYPE_CHECKING:

        def delay(self, /, *args: Any, **kwargs: Any) -> GroupResult: ...

        def apply_async(
            self, args: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Unpack[RunOptions]
        ) -> GroupResult: ...


class chord(Composite):
    """Runs a group, and then a body with the list of its results. `group | body` is the same.

    Args:
        header: A group, or an iterable of canvases.
        body: The canvas that gets the list.
        allow_failures: Run the body even if members fail, with their exceptions in the list.
        app: The app that sends it. By default its tasks' own, or else the current app.
        **options: As for `set`.

    Example:
        >>> chord(square.each([1, 2, 3]), total.s()).delay().get()
        14
    """

    __slots__ = ("allow_failures", "body", "header")

    def __init__(
        self,
        header: Canvas[Any] | Iterable[Canvas[Any]],
        body: Canvas[Any] | None = None,
        *,
        allow_failures: bool = False,
        app: CanvasApp | None = None,
        **options: Unpack[SignatureOptions],
    ) -> None:
        self.header: group | Each = header if isinstance(header, group | Each) else group(header)
        self.body = None if body is None else as_canvas(body)
        self.allow_failures = allow_failures
        self._start(self.header._parts(), app, options)

    def _parts(self) -> list[Canvas[Any]]:
        return [self.header] if self.body is None else [self.header, self.body]

    def _ends_in_a_group(self) -> bool:
        return self.body is not None and self.body._ends_in_a_group()

    def _clone_parts(self) -> None:
        self.header = self.header._clone_as_part()
        if self.body is not None:
            self.body = self.body._clone_as_part()
        self.tasks = self.header._parts()

    def __call__(self, body: Any = None, /, *args: Any, **options: Any) -> AsyncResult[Any]:
        """Send it: `chord(header)(body)`. A chord that has its body takes arguments, as any canvas does."""
        if self.body is None:
            return then(self, as_canvas(body)).apply_async(args, **options)
        if body is not None or args:
            args = (body, *args)
        return self.apply_async(args, options)


def _links(canvas: Canvas[Any]) -> list[Canvas[Any]]:
    return canvas.tasks if isinstance(canvas, chain) and canvas._is_plain else [canvas]


def then(first: Canvas[Any], second: Canvas[Any]) -> Canvas[Any]:
    """What `first | second` means."""
    if isinstance(first, group | Each):
        return chord(first, second)
    if isinstance(first, chord) and first.body is None:
        whole = first._copy()
        whole.body = second
        return whole
    joined = chain()
    joined.tasks = _links(first) + _links(second)
    bounded(joined.tasks)
    return joined


def check_complete(canvas: Canvas[Any]) -> None:
    if isinstance(canvas, chord) and canvas.body is None:
        raise CanvasError("This chord has no body. Write chord(header, body), or use a group.")
    if isinstance(canvas, chain) and not canvas.tasks:
        raise CanvasError("This chain is empty, so it has no value. Give it at least one signature.")


def _describe(canvas: Canvas[Any], depth: int) -> str:
    if isinstance(canvas, Signature):
        return repr(canvas)
    if not depth:
        return "…"
    parts = cast(Composite, canvas)._parts()
    if len(parts) > SHOWN:
        first, second, last = (_describe(part, depth - 1) for part in (parts[0], parts[1], parts[-1]))
        shown = [first, second, f"… {len(parts) - 3:,} more", last]
    else:
        shown = [_describe(part, depth - 1) for part in parts]
    if isinstance(canvas, group):
        return f"group({', '.join(shown)})"
    return " | ".join(shown) or "chain()"
