"""A task: a function with its options."""

import functools
import inspect
import types
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, Final, Generic, NoReturn, ParamSpec, TypeVar, Unpack, cast, overload

from nbtasks.canvas import Canvas, Signature, group
from nbtasks.canvas.base import as_canvas, bounded
from nbtasks.canvas.celery_form import chunks
from nbtasks.canvas.grids import combinations
from nbtasks.canvas.nodes import Each, Node
from nbtasks.canvas.options import AsyncOptions, RunOptions, SignatureOptions
from nbtasks.canvas.signatures import argument_tuples, item_list, listed
from nbtasks.codec import format_1
from nbtasks.codec.notes import Progress, as_number
from nbtasks.core import current
from nbtasks.core.ids import new_id
from nbtasks.core.quantities import Duration
from nbtasks.core.settings import import_object
from nbtasks.exceptions import CanvasError, ConfigurationError, MaxRetriesExceededError, Replace, Retry
from nbtasks.results import AsyncResult as Handle
from nbtasks.tasks import models, retries
from nbtasks.tasks.internals import TaskInternals, arrived, attributes_of, home_of, own_attributes, parameters_of
from nbtasks.tasks.protocols import TaskApp
from nbtasks.tasks.request import Attempt, Request, current_request, running_request

P = ParamSpec("P")
R = TypeVar("R")


class FromSettings:
    """An option that follows the app's setting until a task or its class sets it."""

    def __init__(self, setting: str) -> None:
        self.setting = setting

    def __get__(self, task: "Task[Any, Any] | None", owner: type) -> Any:
        return self if task is None else getattr(task.app.conf, self.setting)


class NameOnDemand:
    """A task gets its name when it is first needed, so that `gen_task_name` can be set after the decorator."""

    def __get__(self, task: "Task[Any, Any] | None", owner: type) -> Any:
        if task is None:
            return None
        task.app.tasks.finalize()
        return task.__dict__.get("name") or task.app.register_task(task).name


class Task(current.Shown, Generic[P, R]):
    """A function that can run on workers. `@app.task` makes one, and its options are its attributes.

    Subclass it for `base=`, or with a `run` method for a class-based task.

    With `cache=True` a step reuses an earlier result while its arguments, code and files are the same, and with
    `cache="1d"` for at most that long. `cache_ignore=["verbose"]` leaves arguments out of the comparison. `inputs=`
    says which files it reads: paths, patterns, or a function of the call's arguments that returns them.

    With `concurrency=200` at most that many of its steps run at once, across all workers. Those of an `async def` task
    then share the executors' event loops, and with `threads=True` those of a blocking one run in threads.

    With `needs={"gpu": 1, "memory": "8GB", "cpu": 4}` a step waits until its worker has that much to spare.

    With `pydantic=True` arguments that are annotated with a model are validated, and a returned model is dumped.
    `throws=[KeyError]` names failures that are expected, which a worker logs as INFO. Hooks such as `on_failure=` can
    be given as options too.

    Example:
        >>> add(1, 2)  # here and now
        3
        >>> add.delay(1, 2).get()  # on a worker
        3
    """

    name: str = NameOnDemand()  # type: ignore[assignment]
    abstract = False  # on a class that is only a base
    acks_late: Any = FromSettings("task_acks_late")
    ignore_result: Any = FromSettings("task_ignore_result")
    serializer: Any = FromSettings("task_serializer")
    rate_limit: Any = FromSettings("task_default_rate_limit")
    time_limit: Any = FromSettings("task_time_limit")
    soft_time_limit: Any = FromSettings("task_soft_time_limit")
    max_retries: Any = FromSettings("task_max_retries")
    default_retry_delay: Any = FromSettings("task_default_retry_delay")
    queue: Any = None
    exchange: Any = None
    routing_key: str | None = None
    priority: int | None = None
    expires: float | None = None
    needs: Mapping[str, Any] | None = None
    max_tasks_per_child: int | None = None
    cache: Any = False
    concurrency: int | None = None
    threads: Any = False
    typing = True  # whether a send checks that its arguments fit the function
    autoretry_for: tuple[type[BaseException], ...] = ()
    dont_autoretry_for: tuple[type[BaseException], ...] = ()
    retry_kwargs: Mapping[str, Any] = types.MappingProxyType({})
    retry_backoff: float = 0
    retry_backoff_max: float = 600
    retry_jitter = True
    reject_on_worker_lost: bool | None = None
    throws: tuple[type[BaseException], ...] = ()
    pydantic = False
    pydantic_strict = False
    pydantic_context: Mapping[str, Any] | None = None
    pydantic_dump_kwargs: Mapping[str, Any] | None = None
    MaxRetriesExceededError = MaxRetriesExceededError

    @functools.cached_property
    def _internals(self) -> TaskInternals:
        return TaskInternals()  # made here, since a subclass's `__init__` need not call this class's

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """The task's body. A class-based task overrides it.

        Args:
            *args: The task's positional arguments.
            **kwargs: The task's keyword arguments.

        Example:
            >>> add.run(1, 2)
            3
        """
        internals = self._internals
        assert internals.function, f"{type(self).__name__} needs a run() method"
        if self.pydantic:
            return models.call(self, args, kwargs)
        if internals.bind:
            return internals.function(self, *args, **kwargs)
        return internals.function(*args, **kwargs)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run it here and now, as a plain function."""
        request = current_request()
        if request and not request.entered and request.task == self.name:
            request.entered = True
            return self.run(*args, **kwargs)  # type: ignore[no-any-return]
        request = Request(self.name, args, kwargs)
        if self._internals.idle_request:
            request.take_changes_from(self._internals.idle_request)
        request.app, request.definition = self.app, self
        before = current.request.get()
        try:  # as `call_with` does, but with no more frames in a traceback
            current.request.set(request)
            value = self.run(*args, **kwargs)
        finally:
            current.request.set(before)
        return _within(request, value) if inspect.iscoroutine(value) else value  # type: ignore[return-value]

    @property
    def app(self) -> TaskApp:
        """The task's app. For a shared task, that is the current app.

        Example:
            >>> add.app is app
            True
        """
        return self._internals.app or cast(TaskApp, current.current_app())

    @property
    def request(self) -> Request:
        """The call that this task is in: its id, arguments, retries and route.

        Example:
            >>> @app.task(bind=True)
            ... def probe(self):
            ...     return self.request.retries
            >>> probe.delay().get()
            0
        """
        request = current_request() or running_request()
        while request and request.task != self.name:
            request = request.outer
        if request is None:  # kept, so that a test can `update` it and then call the task
            request = self._internals.idle_request = self._internals.idle_request or Request(self.name)
            request.outer = None
        return request

    # Signatures and sending

    def s(self, /, *args: Any, **kwargs: Any) -> Signature[R]:
        """Make a signature: a call that is not sent yet. Arguments that come later go in front of these.

        Args:
            *args: The task's last positional arguments.
            **kwargs: The task's keyword arguments.

        Example:
            >>> (add.s(1, 2) | add.s(10)).delay().get()
            13
        """
        return Signature(self, args, kwargs)

    def si(self, /, *args: Any, **kwargs: Any) -> Signature[R]:
        """Make an immutable signature, which takes no more arguments, not even the result before it.

        Args:
            *args: The task's positional arguments.
            **kwargs: The task's keyword arguments.

        Example:
            >>> (add.s(1, 2) | square.si(5)).delay().get()
            25
        """
        return Signature(self, args, kwargs, immutable=True)

    def lazy(self, /, *args: Any, **kwargs: Any) -> Node[R]:
        """Make a node of a graph: a call that is not sent yet, and that runs once however often it is used.

        Args:
            *args: The task's positional arguments. A node, another canvas or a handle stands for its value, also
                inside lists, tuples and dicts.
            **kwargs: The task's keyword arguments, likewise.

        Example:
            >>> three = add.lazy(1, 2)
            >>> run = total.lazy([three, square.lazy(three)]).delay()
            >>> run.get(), run[three].get()
            (12, 3)
        """
        return Node(self, args, kwargs)

    def signature(
        self,
        args: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        options: Any = None,
        **more: Unpack[SignatureOptions],
    ) -> Signature[R]:
        """Make a signature with options.

        Args:
            args: The task's positional arguments, as a tuple or a list.
            kwargs: The task's keyword arguments, as a dict.
            options: Options as a dict.
            **more: `immutable`, `countdown`, `eta`, `expires`, `queue`, `exchange`, `routing_key`, `priority`,
                `time_limit`, `soft_time_limit`, `link`, `link_error`, `task_id`, `headers`, `shadow`,
                `ignore_result`, `serializer` and `needs`.

        Example:
            >>> add.signature((1, 2), priority=0).delay().get()
            3
        """
        return Signature(self, args, kwargs, {**(options or {}), **more})

    subtask = signature

    def __or__(self, other: Any) -> Any:
        return as_canvas(self) | other  # raises, and names the fix

    def interact(self, **controls: Any) -> Any:
        """Show controls for the task's arguments, a Run button and the live view.

        Args:
            **controls: For an argument, a widget or what `ipywidgets.interact` makes one from, such as (0, 10).

        Example:
            >>> panel = square.interact(x=(0, 10))
        """
        return self.s().interact(**controls)

    @overload
    def each(self, items: Canvas[Any] | Handle[Any], /, **fixed: Any) -> Each: ...

    @overload
    def each(self, items: Iterable[Any], /, **fixed: Any) -> group: ...

    def each(self, items: Any, /, **fixed: Any) -> group | Each:
        """Make a group with one step for each item, to run in parallel.

        Args:
            items: An iterable, or a node, another canvas or a handle whose value is a list. Each item is its step's
                first argument.
            **fixed: Keyword arguments given to every step.

        Example:
            >>> square.each([1, 2, 3]).delay().get()
            [1, 4, 9]
        """
        if isinstance(items, Canvas | Handle):
            return Each(self, items, fixed)
        members = group()
        members.tasks = [Signature(self, (item,), fixed) for item in bounded(listed(items, "each"))]
        members._app = None if members.tasks else self._internals.app
        return members

    def grid(self, /, **axes: Iterable[Any]) -> group:
        """Make a group with one step for each combination of the values. The last keyword varies fastest.

        Args:
            **axes: For each parameter, the values to try. One that stays the same is a list of one, as in `data=[X]`.

        Example:
            >>> add.grid(x=[10, 20], y=[1, 2, 3]).delay().get()
            [11, 12, 13, 21, 22, 23]
        """
        members = group()
        members.tasks = [Signature(self, (), kwargs) for kwargs in combinations(axes)]
        members._app = None if members.tasks else self._internals.app
        return members

    def map(self, items: Iterable[Any]) -> Signature[list[R]]:
        """Make one step that calls the task for each item in turn. To work in parallel, use `each`.

        Args:
            items: An iterable. Each item is one call's argument.

        Example:
            >>> square.map([1, 2, 3]).delay().get()
            [1, 4, 9]
        """
        return Signature(self, (item_list(items, "map"),), immutable=True, over="map")  # type: ignore[arg-type]

    def starmap(self, items: Iterable[Any]) -> Signature[list[R]]:
        """Make one step that calls the task for each tuple of arguments in turn.

        Args:
            items: An iterable of tuples.

        Example:
            >>> add.starmap([(1, 2), (3, 4)]).delay().get()
            [3, 7]
        """
        tuples = argument_tuples(items, "starmap")
        return Signature(self, (tuples,), immutable=True, over="starmap")  # type: ignore[arg-type]

    def chunks(self, items: Iterable[Any], n: int) -> group:
        """Make a group of starmaps, which run in parallel.

        Args:
            items: An iterable of tuples of arguments.
            n: How many go in each step.

        Example:
            >>> add.chunks([(1, 1), (2, 2), (3, 3)], 2).delay().get()
            [[2, 4], [6]]
        """
        return chunks(self.s(), items, n)

    def delay(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R]:
        """Send the task to a worker, and return its handle at once.

        Args:
            *args: The task's positional arguments.
            **kwargs: The task's keyword arguments.

        Example:
            >>> add.delay(1, 2).get()
            3
        """
        return self.apply_async(args, kwargs)

    def apply_async(
        self, args: Any = None, kwargs: Mapping[str, Any] | None = None, *more: Any, **options: Unpack[AsyncOptions]
    ) -> Handle[R]:
        """Send the task with options, and return its handle at once.

        Args:
            args: The task's positional arguments, as a tuple or a list.
            kwargs: The task's keyword arguments, as a dict.
            *more: Options by position, in Celery's order: `task_id`, `producer`, `link`, `link_error`, `shadow`.
            **options: `countdown`, `eta`, `expires`, `queue`, `exchange`, `routing_key`, `priority`, `time_limit`,
                `soft_time_limit`, `link`, `link_error`, `task_id`, `headers`, `shadow`, `ignore_result`, `needs`
                and `serializer`. `argsrepr` and `kwargsrepr` are shown in the place of the arguments. `detach=True`
                lets the run outlive this kernel. With a `name` it never expires, and is found as `app.runs()[name]`.
                `throw` is for an eager send, as in `apply`.

        Example:
            >>> add.apply_async((1, 2), priority=0).get()
            3
        """
        given = _by_position(more, options) if more else options
        return self.app._engine.send(Signature(self, args, kwargs, given))

    def apply(
        self,
        args: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        throw: bool | None = None,
        **options: Unpack[RunOptions],
    ) -> Handle[R]:
        """Run the task to its end in this process, as a worker would, and return its handle.

        Args:
            args: The task's positional arguments, as a tuple or a list.
            kwargs: The task's keyword arguments, as a dict.
            throw: Whether a failure is raised here. The default is the setting `task_eager_propagates`.
            **options: As for `apply_async`.

        Example:
            >>> add.apply((1, 2)).get()
            3
        """
        return self.s().apply(args, kwargs, throw=throw, **options)

    def delay_on_commit(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R]:
        """As `delay`, once the open database transaction commits. A rollback drops the send.

        Args:
            *args: The task's positional arguments.
            **kwargs: The task's keyword arguments.

        Example:
            >>> import sqlite3
            >>> from nbtasks.integrations.dbapi import transaction
            >>> connection = sqlite3.connect(":memory:")
            >>> with transaction(connection):
            ...     run = add.delay_on_commit(1, 2)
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
    ) -> Handle[R]:
        """As `apply_async`, once a database transaction commits. A rollback drops the send.

        Args:
            args: The task's positional arguments, as a tuple or a list.
            kwargs: The task's keyword arguments, as a dict.
            using: Whose transaction: a Django alias, a SQLAlchemy session or a connection.
            **options: As for `apply_async`.

        Example:
            >>> import sqlite3
            >>> from nbtasks.integrations.dbapi import transaction
            >>> connection = sqlite3.connect(":memory:")
            >>> with transaction(connection):
            ...     run = add.apply_on_commit((1, 2), using=connection)
            >>> run.get()
            3
        """
        return self.s().apply_on_commit(args, kwargs, using=using, **options)

    apply_async_on_commit = apply_on_commit

    def AsyncResult(self, id: str) -> Handle[R]:
        """The handle for an id.

        Args:
            id: The id of a run or a step.

        Example:
            >>> add.AsyncResult(add.delay(1, 2).id).get()
            3
        """
        return self.app.AsyncResult(id)

    def cache_clear(self) -> None:
        """Forget the results that `cache=True` kept for this notebook. Other notebooks keep theirs.

        Example:
            >>> cached = app.task(abs, cache=True)
            >>> cached.cache_clear()
        """
        self.app._engine.clear_cache(self.name)

    # Inside a step

    def retry(
        self,
        args: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        exc: BaseException | None = None,
        throw: bool = True,
        eta: datetime | str | None = None,
        countdown: Duration | None = None,
        max_retries: int | None = None,
        **options: Unpack[retries.RetryOptions],
    ) -> Retry:
        """End this attempt and queue another. With no retries left, raise `exc` or `MaxRetriesExceededError`.

        Args:
            args: New positional arguments. By default they stay.
            kwargs: New keyword arguments. By default they stay.
            exc: The reason, which is raised if no retry is left.
            throw: With False, return the `Retry`. The step goes on, and is retried however it ends.
            eta: The time of the next attempt.
            countdown: Or the time until then. The default is `default_retry_delay`.
            max_retries: In the place of the task's own.
            **options: `queue`, `exchange`, `routing_key`, `priority`, `time_limit`, `soft_time_limit`, `expires`,
                `headers`, `shadow`, `argsrepr` and `kwargsrepr`.

        Example:
            >>> @app.task(bind=True)
            ... def flaky(self):
            ...     if self.request.retries < 2:
            ...         raise self.retry(countdown=0)
            ...     return "done"
            >>> flaky.delay().get()
            'done'
        """
        retry = retries.next_try(self, args, kwargs, exc, max_retries, {"eta": eta, "countdown": countdown, **options})
        if throw:
            raise retry
        return retry

    def _attempt(self, method: str) -> Attempt:
        attempt = self.request.attempt
        if attempt is None or attempt.call.over:
            raise CanvasError(f"{self.name}.{method}() works only in a step of its own, not inline or in a map.")
        return attempt

    def replace(self, canvas: Canvas[Any]) -> NoReturn:
        """End this step and let a canvas take its place, id and callbacks.

        Args:
            canvas: What runs in its place.

        Example:
            >>> @app.task(bind=True)
            ... def squares(self, n):
            ...     return self.replace(square.each(range(n)))
            >>> squares.delay(3).get()
            [0, 1, 4]
        """
        self._attempt("replace")
        raise Replace(as_canvas(canvas))

    def add_to_chord(self, canvas: Canvas[Any]) -> Handle[Any]:
        """Add a member at the end of the group that this step is in. It is sent when this step succeeds.

        Args:
            canvas: The new member.

        Example:
            >>> @app.task(bind=True)
            ... def grow(self):
            ...     self.add_to_chord(square.s(3))
            ...     return 1
            >>> chord([grow.s()], total.s()).delay().get()
            10
        """
        attempt = self._attempt("add_to_chord")
        canvas = as_canvas(canvas)
        if attempt.call.join < 0:
            raise CanvasError(f"{self.name} called add_to_chord(), but this step is in no chord or group.")
        canvas = canvas._called_with((), {}, {"task_id": canvas._id_of_its_value() or new_id()})
        attempt.additions.append(canvas)
        return canvas._handle(self.app)

    def update_state(self, task_id: str | None = None, state: str | None = None, meta: Any = None) -> None:
        """Say how this step is doing, for its handle and its live view.

        Args:
            task_id: Leave it out. A step changes only its own state.
            state: The state to show. The default is "PROGRESS".
            meta: What the handle's `info` gives. A dict with "current" and "total" moves the bar.

        Example:
            >>> @app.task(bind=True)
            ... def load(self):
            ...     self.update_state(state="LOADING", meta={"current": 1, "total": 2})
            >>> load.delay().get()
        """
        request = running_request()
        if request is None or request.attempt is None:
            return
        if task_id not in (None, request.id):
            raise ConfigurationError("update_state() changes only the step that calls it. Leave out task_id.")
        attempt = request.attempt
        fields = meta if isinstance(meta, Mapping) else {}
        attempt.progress = attempt.own_state = Progress(
            str(state or "PROGRESS"),
            as_number(fields.get("current")),
            as_number(fields.get("total")),
            str(fields.get("status", "")),
            attempt.connection.save_value(attempt.claim, meta, attempt.call.json),
        )

    # Hooks. One that raises after the task has run is logged, and changes nothing.

    def before_start(self, task_id: str, args: Any, kwargs: Any) -> None:
        """Override it to act before each attempt. If it raises or retries, the task's function is not called.

        Args:
            task_id: The step's id.
            args: The task's positional arguments, as a tuple or a list.
            kwargs: The task's keyword arguments, as a dict.

        Example:
            >>> class Loud(Task):
            ...     def before_start(self, task_id, args, kwargs):
            ...         print("starting", args)
            >>> loud = app.task(abs, base=Loud)
            >>> print(loud.apply([-1]).output, end="")
            starting (-1,)
        """

    def on_success(self, retval: Any, task_id: str, args: Any, kwargs: Any) -> None:
        """Override it to act when the task has returned.

        Args:
            retval: What it returned.
            task_id: The step's id.
            args: The task's positional arguments, as a tuple or a list.
            kwargs: The task's keyword arguments, as a dict.

        Example:
            >>> class Loud(Task):
            ...     def on_success(self, retval, task_id, args, kwargs):
            ...         print("returned", retval)
            >>> loud = app.task(abs, base=Loud)
            >>> print(loud.apply([-1]).output, end="")
            returned 1
        """

    def on_failure(self, exc: BaseException, task_id: str, args: Any, kwargs: Any, einfo: Any) -> None:
        """Override it to act when the task has failed for good.

        Args:
            exc: The exception.
            task_id: The step's id.
            args: The task's positional arguments, as a tuple or a list.
            kwargs: The task's keyword arguments, as a dict.
            einfo: The failure's details, with its `traceback`.

        Example:
            >>> class Loud(Task):
            ...     def on_failure(self, exc, task_id, args, kwargs, einfo):
            ...         print(type(exc).__name__)
            >>> loud = app.task(abs, base=Loud)
            >>> print(loud.apply(["a"]).output, end="")
            TypeError
        """

    def on_retry(self, exc: BaseException, task_id: str, args: Any, kwargs: Any, einfo: Any) -> None:
        """Override it to act when an attempt ends in a retry.

        Args:
            exc: The reason for the retry.
            task_id: The step's id.
            args: The task's positional arguments, as a tuple or a list.
            kwargs: The task's keyword arguments, as a dict.
            einfo: The failure's details, with its `traceback`.

        Example:
            >>> class Loud(Task):
            ...     def on_retry(self, exc, task_id, args, kwargs, einfo):
            ...         print("again")
            >>> loud = app.task(abs, autoretry_for=[TypeError], max_retries=1, default_retry_delay=0, base=Loud)
            >>> print(loud.apply(["a"]).output, end="")
            again
        """

    def after_return(self, status: str, retval: Any, task_id: str, args: Any, kwargs: Any, einfo: Any) -> None:
        """Override it to act after `on_success` or `on_failure`.

        Args:
            status: "SUCCESS" or "FAILURE".
            retval: The value or the exception.
            task_id: The step's id.
            args: The task's positional arguments, as a tuple or a list.
            kwargs: The task's keyword arguments, as a dict.
            einfo: The failure's details, with its `traceback`.

        Example:
            >>> class Loud(Task):
            ...     def after_return(self, status, retval, task_id, args, kwargs, einfo):
            ...         print(status)
            >>> loud = app.task(abs, base=Loud)
            >>> print(loud.apply([-1]).output, end="")
            SUCCESS
        """

    def _fingerprint_parts_(self) -> Any:
        internals = self._internals
        parts = type(self), internals.function, internals.bind, sorted(own_attributes(self).items())
        if internals.hooks or self.pydantic:
            return *parts, internals.hooks, self.pydantic and models.fingerprint_parts(self)
        return parts

    def __reduce__(self) -> Any:
        home = home_of(self)
        if home:
            return import_object, (home,)
        if self.pydantic:
            models.models_of(self)  # the names in its annotations are known only here
        options = {name: getattr(self, name) for name in FROM_SETTINGS}
        state = {**attributes_of(self), **options, "name": self.name, "_internals": self._internals}
        return object.__new__, (type(self),), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_internals" not in state:
            state["_internals"] = arrived(*format_1.take_task_fields(state), None)
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"<task {self.name}{parameters_of(self) or '(…)'}>"


FROM_SETTINGS: Final = [name for name, value in vars(Task).items() if isinstance(value, FromSettings)]
_BY_POSITION: Final = ("task_id", "producer", "link", "link_error", "shadow")


def _by_position(values: tuple[Any, ...], options: Mapping[str, Any]) -> dict[str, Any]:
    if len(values) > len(_BY_POSITION):
        raise CanvasError("apply_async() takes the task's arguments as one tuple, as in apply_async((1, 2)).")
    return dict(**dict(zip(_BY_POSITION, values, strict=False)), **options)


async def _within(request: Request, coroutine: Any) -> Any:
    token = current.request.set(request)
    try:
        return await coroutine
    finally:
        current.request.reset(token)
