"""Chains, groups and chords. They hold the canvases that they are given, and never change them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Final, Self, TypeAlias, Unpack, cast

from nbtasks.canvas.base import Canvas, as_canvas, as_canvases, as_member, bounded, with_new
from nbtasks.canvas.nodes import Each, Node
from nbtasks.canvas.options import AsyncOptions, SignatureOptions
from nbtasks.canvas.protocols import CanvasApp, CanvasTask
from nbtasks.canvas.signatures import Signature, is_call
from nbtasks.core import quantities
from nbtasks.core.completion import names_without
from nbtasks.core.quantities import Duration
from nbtasks.core.settings import checked
from nbtasks.exceptions import CanvasError
from nbtasks.results import AsyncResult, GroupResult

SHOWN: Final = 5  # parts in a repr
SHOWN_DEPTH: Final = 4


Member: TypeAlias = Canvas[Any] | CanvasTask[Any]


class Composite(Signature[Any]):
    # A signature for users, as in Celery. Code that wants one step's signature asks `is_call`.

    __slots__ = ("tasks",)

    tasks: list[Canvas[Any]]
    over = None
    _has_parts = True
    _NOT_COPIED: ClassVar[tuple[str, ...]] = Signature.__slots__

    def _start(self, app: CanvasApp | None, options: Mapping[str, Any]) -> None:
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

    def _slot_names(self) -> list[str]:
        return [name for name in super()._slot_names() if name not in self._NOT_COPIED]

    def _copy_parts(self, copy: Callable[[Any], Any]) -> None:
        self.tasks = [copy(task) for task in self.tasks]

    def _called_with(self, args: Any, kwargs: Mapping[str, Any] | None, options: Mapping[str, Any]) -> Self:
        """The call's callbacks are added to its own, as in Celery for a chord and for a chain that begins with one."""
        linked: dict[str, Any] = {
            name: with_new(self.options[name], options[name])
            for name in ("link", "link_error")
            if name in self.options and options.get(name) is not None
        }
        return super()._called_with(args, kwargs, {**options, **linked})

    def __call__(self, /, *args: Any, **kwargs: Any) -> AsyncResult[Any]:
        """Send it."""
        return self.apply_async(args, kwargs)

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __dir__(self) -> list[str]:
        return names_without(self, "over", "target", "type")

    def __repr__(self) -> str:
        return _describe(self, SHOWN_DEPTH, {})


def _given(tasks: Sequence[Any]) -> Any:
    """Parts given one by one, or as one collection or generator."""
    return tasks[0] if len(tasks) == 1 else tasks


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

    target = "celery.chain"

    def __init__(
        self,
        *tasks: Canvas[Any] | Iterable[Canvas[Any]],
        app: CanvasApp | None = None,
        **options: Unpack[SignatureOptions],
    ) -> None:
        self.tasks = list(bounded(link for task in as_canvases(_given(tasks)) for link in _links(task)))
        self._start(app, options)

    def _ends_in_a_group(self) -> bool:
        return bool(self.tasks) and self.tasks[-1]._ends_in_a_group()

    def _id_of_its_value(self) -> str | None:
        if self.id or not self.tasks:
            return self.id
        return self.tasks[-1]._id_of_its_value()


class group(Composite):
    """Runs its members in parallel. Its value is the list of theirs, in the order given.

    Args:
        *tasks: Canvases, or one iterable of them. A bare task stands for `task.s()`.
        app: The app that sends it. By default its tasks' own, or else the current app.
        **options: As for `set`.

    Example:
        >>> group(add.s(1, 2), square.s(3)).delay().get()
        [3, 9]
    """

    __slots__ = ()

    target = "celery.group"

    def __init__(
        self, *tasks: Member | Iterable[Member], app: CanvasApp | None = None, **options: Unpack[SignatureOptions]
    ) -> None:
        self.tasks = as_canvases(_given(tasks), as_member)
        self._start(app, options)

    def __call__(self, /, *args: Any, **options: Any) -> GroupResult:
        """Send it. As in Celery, keywords are the options of the send."""
        return self.apply_async(args, **options)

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

    def __iter__(self) -> Iterator[Canvas[Any]]:
        return iter(self.tasks)

    if TYPE_CHECKING:

        def delay(self, /, *args: Any, **kwargs: Any) -> GroupResult: ...

        def apply_async(
            self, args: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Unpack[AsyncOptions]
        ) -> GroupResult: ...


class chord(Composite):
    """Runs a group, and then a body with the list of its results. `group | body` is the same.

    Args:
        header: A group, or an iterable of canvases, which are copied. A bare task stands for `task.s()`.
        body: The canvas that gets the list.
        allow_failures: Run the body even if members fail, with their exceptions in the list.
        app: The app that sends it. By default its tasks' own, or else the current app.
        **options: As for `set`.

    Example:
        >>> chord(square.each([1, 2, 3]), total.s()).delay().get()
        14
    """

    __slots__ = ("_has_own_members", "allow_failures", "body", "header")

    target = "celery.chord"
    _NOT_COPIED = (*Composite._NOT_COPIED, "tasks", "_has_own_members")

    def __init__(
        self,
        header: Member | Iterable[Member],
        body: Canvas[Any] | None = None,
        *,
        allow_failures: bool = False,
        app: CanvasApp | None = None,
        **options: Unpack[SignatureOptions],
    ) -> None:
        self.header: group | Each = header if isinstance(header, group | Each) else group(header)
        self.body = None if body is None else as_canvas(body)
        self.allow_failures = allow_failures
        self._start(app, options)
        if self.header is not header:
            self._own_members()

    def _own_members(self) -> None:
        if isinstance(self.header, group) and not hasattr(self, "_has_own_members"):
            self.header = self.header._own_copy()
            self.header.tasks = [member._own_copy() for member in self.header.tasks]
            self._has_own_members = True

    @property
    def tasks(self) -> list[Canvas[Any]]:
        """The members of its header. They are the chord's own, so changing one changes nothing else.

        Example:
            >>> member = add.s(1, 2)
            >>> chord([member], total.s()).tasks[0].set(queue="math").options, member.options
            ({'queue': 'math'}, {})
        """
        self._own_members()  # a group's are copied only now, since few chords are ever changed
        return self.header._parts()

    @tasks.setter
    def tasks(self, members: Iterable[Member]) -> None:
        if isinstance(self.header, group):
            self.header = self.header._own_copy()
            self.header.tasks = as_canvases(members, as_member)

    def _parts(self) -> list[Canvas[Any]]:
        return [self.header] if self.body is None else [self.header, self.body]

    def _ends_in_a_group(self) -> bool:
        return self.body is not None and self.body._ends_in_a_group()

    def _id_of_its_value(self) -> str | None:
        if self.id or self.body is None:
            return self.id
        return self.body._id_of_its_value()

    def _copy_parts(self, copy: Callable[[Any], Any]) -> None:
        self.header = copy(self.header)
        if self.body is not None:
            self.body = copy(self.body)

    def __call__(self, /, *args: Any, **options: Any) -> AsyncResult[Any]:
        """Send it: `chord(header)(body)`. A chord that has its body takes arguments, as any canvas does."""
        if "body" in options:
            args = (options.pop("body"), *args)
        if self.body is None:
            if not args:
                check_complete(self)
            return then(self, as_canvas(args[0])).apply_async(args[1:], **options)
        if args and isinstance(args[0], Canvas) and not isinstance(args[0], Node):
            raise CanvasError(
                f"This chord has a body, and was called with {args[0]!r}. For another body, write "
                "chord(header)(body). To pass a signature as an argument, use delay()."
            )
        return self.apply_async(args, **options)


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


def _describe(canvas: Canvas[Any], depth: int, reprs: Mapping[str, Any]) -> str:
    """`reprs` are the `argsrepr` and `kwargsrepr` of the canvases around it, which hide its arguments too."""
    reprs = {**reprs, **{name: canvas.options[name] for name in ("argsrepr", "kwargsrepr") if name in canvas.options}}
    if is_call(canvas):
        call = canvas._copy()
        call.options = reprs
        return repr(call)
    if not depth:
        return "…"
    parts = cast(Composite, canvas)._parts()
    if len(parts) > SHOWN:
        first, second, last = (_describe(part, depth - 1, reprs) for part in (parts[0], parts[1], parts[-1]))
        shown = [first, second, f"… {len(parts) - 3:,} more", last]
    else:
        shown = [_describe(part, depth - 1, reprs) for part in parts]
    if isinstance(canvas, group):
        return f"group({', '.join(shown)})"
    return " | ".join(shown) or "chain()"
