"""A task: a function with its options."""

import functools
import inspect
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any, Final, Generic, NoReturn, ParamSpec, TypeVar, Unpack, cast

from nbtasks.canvas import Canvas, Signature, group
from nbtasks.canvas.base import as_canvas, bounded
from nbtasks.canvas.celery_form import chunks
from nbtasks.canvas.options import SendOptions, SignatureOptions
from nbtasks.canvas.signatures import argument_tuples, item_list, listed
from nbtasks.codec import format_1
from nbtasks.codec.notes import Progress, as_number
from nbtasks.core import current
from nbtasks.core.ids import new_id
from nbtasks.core.settings import import_object
from nbtasks.exceptions import CanvasError, ConfigurationError, Replace, Retry
from nbtasks.results import AsyncResult as Handle
from nbtasks.tasks import retries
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
    """Made by `@app.task`. Subclass it for `base=`, or with a `run` method for a class-based task."""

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
    cache: Any = False
    typing = True  # whether a send checks that its arguments fit the function
    autoretry_for: tuple[type[BaseException], ...] = ()
    dont_autoretry_for: tuple[type[BaseException], ...] = ()
    retry_kwargs: Mapping[str, Any] = types.MappingProxyType({})
    retry_backoff: float = 0
    retry_backoff_max: float = 600
    retry_jitter = True

    @functools.cached_property
    def _internals(self) -> TaskInternals:
        return TaskInternals()  # made here, since a subclass's `__init__` need not call this class's

    def run(self, *args: Any, **kwargs: Any) -> Any:
        internals = self._internals
        assert internals.function, f"{type(self).__name__} needs a run() method"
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
        request.app = self.app
        token = current.request.set(request)
        try:
            value = self.run(*args, **kwargs)
        finally:
            current.request.reset(token)
        return _within(request, value) if inspect.iscoroutine(value) else value  # type: ignore[return-value]

    @property
    def app(self) -> TaskApp:
        return self._internals.app or cast(TaskApp, current.current_app())

    @property
    def request(self) -> Request:
        request = current_request() or running_request()
        while request and request.task != self.name:
            request = request.outer
        return request or Request(self.name)

    # Signatures and sending

    def s(self, /, *args: Any, **kwargs: Any) -> Signature[R]:
        """A signature, which takes more arguments in front of these."""
        return Signature(self, args, kwargs)

    def si(self, /, *args: Any, **kwargs: Any) -> Signature[R]:
        """An immutable signature, which takes no more arguments."""
        return Signature(self, args, kwargs, immutable=True)

    def signature(
        self,
        args: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        options: Any = None,
        **more: Unpack[SignatureOptions],
    ) -> Signature[R]:
        return Signature(self, args, kwargs, {**(options or {}), **more})

    subtask = signature

    def __or__(self, other: Any) -> Any:
        return as_canvas(self) | other  # raises, and names the fix

    def interact(self, **controls: Any) -> Any:
        """Controls for its arguments, a Run button and the live view."""
        return self.s().interact(**controls)

    def each(self, items: Iterable[Any], /, **fixed: Any) -> group:
        """The parallel map: a group with a step for each item."""
        members = group()
        members.tasks = [Signature(self, (item,), fixed) for item in bounded(listed(items, "each"))]
        members._app = None if members.tasks else self._internals.app
        return members

    def map(self, items: Iterable[Any]) -> Signature[list[R]]:
        """One step that calls the task for each item in turn."""
        return Signature(self, (item_list(items, "map"),), immutable=True, over="map")  # type: ignore[arg-type]

    def starmap(self, items: Iterable[Any]) -> Signature[list[R]]:
        """As `map`, with each item a tuple of arguments."""
        tuples = argument_tuples(items, "starmap")
        return Signature(self, (tuples,), immutable=True, over="starmap")  # type: ignore[arg-type]

    def chunks(self, items: Iterable[Any], n: int) -> group:
        """A group of starmaps, each over `n` of the items."""
        return chunks(self.s(), items, n)

    def delay(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R]:
        return self.apply_async(args, kwargs)

    def apply_async(
        self, args: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Unpack[SendOptions]
    ) -> Handle[R]:
        return self.app._engine.send(Signature(self, args, kwargs, options))

    def apply(
        self,
        args: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        throw: bool | None = None,
        **options: Unpack[SendOptions],
    ) -> Handle[R]:
        return self.s().apply(args, kwargs, throw=throw, **options)

    def delay_on_commit(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R]:
        return self.apply_on_commit(args, kwargs)

    def apply_on_commit(
        self,
        args: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        using: Any = None,
        **options: Unpack[SendOptions],
    ) -> Handle[R]:
        return self.s().apply_on_commit(args, kwargs, using=using, **options)

    apply_async_on_commit = apply_on_commit

    def AsyncResult(self, id: str) -> Handle[R]:
        return self.app.AsyncResult(id)

    def cache_clear(self) -> None:
        """Forget the results that `cache=True` kept."""
        self.app._engine.clear_cache(self.name)

    # Inside a step

    def retry(
        self,
        args: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        exc: BaseException | None = None,
        throw: bool = True,
        **options: Unpack[retries.RetryOptions],
    ) -> Retry:
        """End this attempt and queue another. Takes `countdown`, `eta`, `max_retries`, `queue` and `priority`."""
        retry = retries.next_try(self, args, kwargs, sys.exception() if exc is None else exc, options)
        if throw:
            raise retry
        return retry

    def _attempt(self, method: str) -> Attempt:
        attempt = self.request.attempt
        if attempt is None or attempt.call.over:
            raise CanvasError(f"{self.name}.{method}() works only in a step of its own, not inline or in a map.")
        return attempt

    def replace(self, canvas: Canvas[Any]) -> NoReturn:
        """End this step and let a canvas take its place, id and callbacks."""
        self._attempt("replace")
        raise Replace(as_canvas(canvas))

    def add_to_chord(self, canvas: Canvas[Any]) -> Handle[Any]:
        """Add a member at the end of the group that this step is in. It is sent when this step succeeds."""
        attempt = self._attempt("add_to_chord")
        canvas = as_canvas(canvas)
        if attempt.call.join < 0:
            raise CanvasError(f"{self.name} called add_to_chord(), but this step is in no chord or group.")
        canvas = canvas._called_with((), {}, {"task_id": canvas.id or new_id()})
        attempt.additions.append(canvas)
        return canvas._handle(self.app)

    def update_state(self, task_id: str | None = None, state: str | None = None, meta: Any = None) -> None:
        """Say how this step is doing. A `meta` with "current" and "total" moves its bar."""
        request = running_request()
        if request is None or request.attempt is None:
            return
        if task_id not in (None, request.id):
            raise ConfigurationError("update_state() changes only the step that calls it. Leave out task_id.")
        attempt = request.attempt
        fields = meta if isinstance(meta, Mapping) else {}
        attempt.progress = Progress(
            str(state or "PROGRESS"),
            as_number(fields.get("current")),
            as_number(fields.get("total")),
            str(fields.get("status", "")),
            attempt.connection.save_value(attempt.claim, meta, attempt.call.json),
        )

    # Hooks. One that raises is logged, and changes nothing.

    def before_start(self, task_id: str, args: Any, kwargs: Any) -> None:
        """Called before each attempt."""

    def on_success(self, retval: Any, task_id: str, args: Any, kwargs: Any) -> None:
        """Called when the task has returned."""

    def on_failure(self, exc: BaseException, task_id: str, args: Any, kwargs: Any, einfo: Any) -> None:
        """Called when the task has failed for good."""

    def on_retry(self, exc: BaseException, task_id: str, args: Any, kwargs: Any, einfo: Any) -> None:
        """Called when an attempt ends in a retry."""

    def after_return(self, status: str, retval: Any, task_id: str, args: Any, kwargs: Any, einfo: Any) -> None:
        """Called after `on_success` or `on_failure`."""

    def _fingerprint_parts_(self) -> Any:
        return type(self), self._internals.function, self._internals.bind, sorted(own_attributes(self).items())

    def __reduce__(self) -> Any:
        home = home_of(self)
        if home:
            return import_object, (home,)
        options = {name: getattr(self, name) for name in _FROM_SETTINGS}
        state = {**attributes_of(self), **options, "name": self.name, "_internals": self._internals}
        return object.__new__, (type(self),), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_internals" not in state:
            state["_internals"] = arrived(*format_1.take_task_fields(state), None)
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"<task {self.name}{parameters_of(self) or '(…)'}>"


_FROM_SETTINGS: Final = [name for name, value in vars(Task).items() if isinstance(value, FromSettings)]


async def _within(request: Request, coroutine: Any) -> Any:
    token = current.request.set(request)
    try:
        return await coroutine
    finally:
        current.request.reset(token)
