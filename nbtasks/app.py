"""The app: tasks, settings, and the connection that sends them."""

import contextlib
import functools
import importlib
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Coroutine, Iterable, Mapping
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING, Any, Final, Literal, Self, SupportsIndex, Unpack, overload

from nbtasks import results, signals
from nbtasks.canvas import Canvas, Signature, signature
from nbtasks.canvas.options import SendOptions
from nbtasks.codec import json_values
from nbtasks.core import current
from nbtasks.core.quantities import Duration
from nbtasks.core.routing import Router
from nbtasks.core.settings import Settings, SettingValues, import_object
from nbtasks.engine import Engine
from nbtasks.exceptions import ConfigurationError, NbtasksError, UnknownResultError
from nbtasks.results import listing
from nbtasks.snapshot.taking import start_watching
from nbtasks.tasks.discovery import Packages, import_tasks
from nbtasks.tasks.making import Base, BindingDecorator, Decorator, make_task
from nbtasks.tasks.options import TaskOptions
from nbtasks.tasks.registry import DefaultBase, Registry
from nbtasks.tasks.task import P, R
from nbtasks.tasks.task import Task as BaseTask

if TYPE_CHECKING:
    from nbtasks.control.control import Control
    from nbtasks.futures import Executor
    from nbtasks.schedule import Schedule

_apps: "weakref.WeakSet[App]" = weakref.WeakSet()
_CELERY_BROKER_VARIABLES: Final = ("CELERY_BROKER_URL", "CELERY_BROKER_WRITE_URL", "CELERY_BROKER_READ_URL")


class Runs(current.Shown, list[results.AsyncResult[Any]]):
    """Handles on runs, which show as a table. A run's name, or a tick's, as the index gives the newest of that name."""

    def __init__(self, app: "App", wanted: listing.RunFilter, limit: int) -> None:
        self._app, self._wanted = app, wanted
        connection = app._engine.sending_connection
        super().__init__(results.handles_of_runs(app, connection, listing.find_runs(connection, wanted, limit)))

    @overload
    def __getitem__(self, index: SupportsIndex | str) -> results.AsyncResult[Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[results.AsyncResult[Any]]: ...
    def __getitem__(self, index: SupportsIndex | str | slice) -> Any:
        if not isinstance(index, str):
            return super().__getitem__(index)
        connection = self._app._engine.sending_connection
        from nbtasks.schedule.history import run_of_tick

        tick = run_of_tick(self._app.schedule, connection, index)
        run = tick or listing.named_run(connection, index, self._wanted)
        [handle] = results.handles_of_runs(self._app, connection, [run])
        return handle

    def __contains__(self, wanted: object) -> bool:
        if isinstance(wanted, str):
            with contextlib.suppress(UnknownResultError):
                return self[wanted] is not None
        return super().__contains__(wanted)

    def __repr__(self) -> str:
        return current.display().text(self)

    def _ipython_display_(self) -> None:
        current.display().show_runs(self)


class App(current.Shown):
    """Holds tasks and settings, and sends work: to local workers that start by themselves, or to a broker.

    Args:
        main: The app's name. It begins the names of tasks from cells and scripts.
        broker: A URL: redis://, amqp:// or sqlite:///folder. With none, the app has local workers.
        backend: With an AMQP broker, the URL of the store.
        task_cls: The default base class of its tasks, or its import path.
        set_as_current: Whether it becomes the app of shared tasks.
        **settings: Any setting, such as `worker_concurrency`. See `app.conf`.

    Example:
        >>> App("shop", worker_concurrency=2, set_as_current=False).conf.worker_concurrency
        2
    """

    Task = DefaultBase()
    _settings_class: type[Settings] = Settings

    def __init__(
        self,
        main: str | None = None,
        *,
        broker: str | None = None,
        backend: str | None = None,
        task_cls: Any = None,
        set_as_current: bool = True,
        **settings: Unpack[SettingValues],
    ) -> None:
        self.main = main
        self._conf = self._settings_class(lambda: self.schedule.refresh())
        self.tasks = Registry(self)
        if task_cls:
            self.Task = import_object(task_cls) if isinstance(task_cls, str) else task_cls
        self.on_after_configure = self.on_after_finalize = signals.Signal("on_after_configure")
        self._sources: list[tuple[Any, str | None]] = []
        self._discoveries: list[tuple[Packages, str | None]] = []
        self._router: tuple[int, Any, Router] | None = None
        self._engine: Engine = Engine(self, self._finalize_if_needed)
        _apps.add(self)
        if broker:
            settings["broker_url"] = broker
        if backend:
            settings["result_backend"] = backend
        self._conf.update(settings)
        if "broker_url" not in settings and not _is_made_by_hand():
            self._engine.check_destination = self._look_for_celerys_broker
        if set_as_current:
            self.set_current()

    def set_current(self) -> None:
        """Make it the app of shared tasks and of signatures made by name.

        Example:
            >>> app.set_current()
            >>> current_app() is app
            True
        """
        current.latest_app = self

    set_default = set_current

    # Settings

    @property
    def conf(self) -> Settings:
        """The app's settings, to read and set as attributes or as items.

        Example:
            >>> app.conf.task_max_retries = 5
        """
        while self._sources:
            source = self._sources.pop(0)  # first, since importing it may come back here
            try:
                self._conf.load(*source)
            except BaseException:
                self._sources.insert(0, source)  # or the next send would go ahead without those settings
                raise
        return self._conf

    @property
    def timezone(self) -> tzinfo:
        """The zone of its schedules: that of the setting `timezone`, or else UTC.

        Example:
            >>> str(app.timezone)
            'UTC'
        """
        return self.conf.schedule_zone()

    def now(self) -> datetime:
        """The time, in the app's `timezone`.

        Example:
            >>> app.now().tzinfo is app.timezone
            True
        """
        return datetime.now(self.timezone)

    def config_from_object(self, source: Any, *, namespace: str | None = None, force: bool = False) -> None:
        """Take settings from a mapping, an object or a module. One given by name is read when first needed.

        Args:
            source: The mapping, object or module, or its import path.
            namespace: Read only the names with this prefix, such as "CELERY".
            force: Import a source that is given by name now.

        Example:
            >>> app.config_from_object({"CELERY_TASK_MAX_RETRIES": 5}, namespace="CELERY")
            >>> app.conf.task_max_retries
            5
        """
        if isinstance(source, str) and not force:
            self._sources.append((source, namespace))
        else:
            self.conf.load(source, namespace)

    @property
    def router(self) -> Router:
        """The routes, as the settings have them now.

        Example:
            >>> app.router.explain(add).queue
            'default'
        """
        conf = self.conf
        tables = conf.task_routes, conf.task_queues
        contents = tables if tables == (None, None) else repr(tables)  # they may have been changed in place
        if self._router is None or self._router[:2] != (conf.revision, contents):
            self._router = conf.revision, contents, Router(conf, self.tasks.resolve, self.tasks.values)
        return self._router[2]

    # Tasks

    # A base class may declare options of its own, so with `base` any keyword passes.
    @overload
    def task(
        self,
        function: Callable[P, Coroutine[Any, Any, R]],
        /,
        *,
        bind: Literal[False] = False,
        **options: Unpack[TaskOptions],
    ) -> BaseTask[P, R]: ...
    @overload
    def task(
        self, function: Callable[P, R], /, *, bind: Literal[False] = False, **options: Unpack[TaskOptions]
    ) -> BaseTask[P, R]: ...
    @overload
    def task(self, /, *, bind: Literal[True], **options: Unpack[TaskOptions]) -> BindingDecorator: ...
    @overload
    def task(self, /, *, bind: Literal[False] = False, **options: Unpack[TaskOptions]) -> Decorator: ...
    @overload
    def task(
        self,
        function: Callable[P, Coroutine[Any, Any, R]],
        /,
        *,
        base: Base,
        bind: Literal[False] = False,
        **options: Any,
    ) -> BaseTask[P, R]: ...
    @overload
    def task(
        self, function: Callable[P, R], /, *, base: Base, bind: Literal[False] = False, **options: Any
    ) -> BaseTask[P, R]: ...
    @overload
    def task(self, /, *, base: Base, bind: Literal[True], **options: Any) -> BindingDecorator: ...
    @overload
    def task(self, /, *, base: Base, bind: Literal[False] = False, **options: Any) -> Decorator: ...
    def task(self, function: Any = None, /, *, bind: bool = False, **options: Any) -> Any:
        """Make a function a task: `@app.task`, or `@app.task(max_retries=5, ...)`.

        Args:
            function: The function. Leave it out to get a decorator with these options.
            bind: Whether the function gets the task as its first argument, `self`.
            **options: `name`, `base`, `cache`, `queue`, `priority`, `max_retries`, `autoretry_for`,
                `retry_backoff`, `time_limit`, `rate_limit`, and the other task options.

        Example:
            >>> @app.task(max_retries=5)
            ... def double(x):
            ...     return 2 * x
            >>> double.delay(4).get()
            8
        """
        if function is None:
            return functools.partial(self.register_task, bind=bind, **options)
        return self.register_task(function, bind=bind, **options)

    def register_task(self, task: Any, **options: Any) -> BaseTask[Any, Any]:
        """Add a class-based task, and return it.

        Args:
            task: A subclass of `Task` with a `run` method, or an instance of one.
            **options: As for `app.task`.

        Example:
            >>> class Double(Task):
            ...     def run(self, x):
            ...         return 2 * x
            >>> app.register_task(Double).delay(4).get()
            8
        """
        made = make_task(task, options, self.Task)
        self.tasks.register(made)
        return made

    def gen_task_name(self, name: str, module: str) -> str:
        """The name of a task that has none of its own. Override it to name tasks otherwise.

        Args:
            name: The function's name.
            module: The name of the function's module.

        Example:
            >>> app.gen_task_name("build", "reports")
            'reports.build'
        """
        if module == "__main__" and self.main:
            module = self.main
        return f"{module}.{name}"

    def autodiscover_tasks(
        self, packages: Packages = None, related_name: str | None = "tasks", force: bool = False
    ) -> None:
        """Have `finalize` import each package's `tasks` module.

        Args:
            packages: The packages' names, or a function that returns them. With none, Django's apps.
            related_name: The module to import from each. None is the package itself.
            force: Import them now.

        Example:
            >>> App("shop", set_as_current=False).autodiscover_tasks(["shop.orders", "shop.mail"])
        """
        if force:
            import_tasks(packages, related_name)
        else:
            self._discoveries.append((packages, related_name))

    def finalize(self) -> None:
        """Import the modules that the settings and `autodiscover_tasks` name, and bind every task.

        Example:
            >>> app.finalize()
        """
        for module in self.conf.modules():
            importlib.import_module(module)
        while self._discoveries:
            import_tasks(*self._discoveries.pop(0))
        self.tasks.finalize()
        receivers = self.on_after_configure.receivers
        while receivers:  # each is called once
            receiver, _ = receivers.pop(next(iter(receivers)))
            receiver(sender=self, signal=self.on_after_configure)

    def signature(self, source: Any, *args: Any, **kwargs: Any) -> Canvas[Any]:
        """As `nbtasks.signature`, for this app.

        Args:
            source: A task, a task's name, or a dict from `to_dict()`.
            *args: The `args`, `kwargs` and `options` of `nbtasks.signature`.
            **kwargs: The same by keyword, and single options.

        Example:
            >>> app.signature(add.name, (1, 2)).delay().get()
            3
        """
        return signature(source, *args, app=self, **kwargs)

    def _finalize_if_needed(self) -> None:
        if self._discoveries or self.conf.imports or self.conf.include or self.on_after_configure.receivers:
            self.finalize()

    def _look_for_celerys_broker(self) -> None:
        """A project that has left its broker to Celery's variable would run its tasks on the sender's machine."""
        found = [name for name in _CELERY_BROKER_VARIABLES if os.environ.get(name)]
        drives_another_system = bool(self._engine.on_connect)
        if found and not (self.conf.broker_url or drives_another_system or current.in_executor):
            raise ConfigurationError(
                f"{found[0]} is set, which App() does not read, so this task would run on this machine. To use that "
                "broker, make the app with nbtasks.Celery(...), or set NBTASKS_BROKER_URL. For local workers, write "
                "App(broker_url=None)."
            )

    # Ending

    def close(self) -> None:
        """Stop the local workers, now. What they had not finished is interrupted, and can be resumed.

        They go on with detached runs, and stop when those have ended.

        Example:
            >>> scratch = App("scratch", set_as_current=False)
            >>> scratch.close()
        """
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        """As with `concurrent.futures`, leaving the block waits for what was sent, unless an error left it."""
        try:
            if kind is None:
                self._engine.finish()
        finally:
            self.close()

    # Sending

    def send_task(
        self, name: str, args: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Unpack[SendOptions]
    ) -> results.AsyncResult[Any]:
        """Send a task by its name. With a broker, this process need not have it.

        Args:
            name: The task's name.
            args: The task's positional arguments, as a tuple or a list.
            kwargs: The task's keyword arguments, as a dict.
            **options: `countdown`, `eta`, `expires`, `queue`, `exchange`, `routing_key`, `priority`, `time_limit`,
                `soft_time_limit`, `link`, `link_error`, `task_id`, `headers`, `shadow`, `ignore_result`,
                `serializer` and `needs`.

        Example:
            >>> app.send_task(add.name, (1, 2)).get()
            3
        """
        return self._engine.send(Signature(name, args, kwargs, options, app=self))

    def executor(
        self, *, queue: str | None = None, priority: int | None = None, time_limit: Duration | None = None
    ) -> "Executor":
        """A `concurrent.futures.Executor` on the app's workers. All that it is given is one run in `runs()`.

        Args:
            queue: The queue of its calls.
            priority: Their priority.
            time_limit: How long each may run: seconds, or such as "5min".

        Example:
            >>> with app.executor() as pool:
            ...     pool.submit(lambda x: x + 1, 2).result()
            3
        """
        from nbtasks.futures import Executor

        return Executor(self, queue=queue, priority=priority, time_limit=time_limit)

    # Results

    def AsyncResult(self, id: str) -> results.AsyncResult[Any]:
        """The handle for an id: a `GroupResult` if it is a group's.

        Args:
            id: The id of a run or a step.

        Example:
            >>> app.AsyncResult(add.delay(1, 2).id).get()
            3
        """
        return results.handle_by_id(self, id)

    @property
    def GroupResult(self) -> Any:
        """`GroupResult` and its `restore`, for this app.

        Example:
            >>> run = square.each([1, 2]).delay()
            >>> app.GroupResult.restore(run.id).get()
            [1, 4]
        """
        bound: Any = functools.partial(results.GroupResult, app=self)
        bound.restore = functools.partial(results.GroupResult.restore, app=self)
        return bound

    def ResultSet(self, handles: Iterable[results.AsyncResult[Any]] = ()) -> results.ResultSet:
        """Any handles as one, to wait for or to revoke.

        Args:
            handles: The handles.

        Example:
            >>> app.ResultSet([add.delay(1, 2), square.delay(3)]).get()
            [3, 9]
        """
        return results.ResultSet(handles, app=self)

    def runs(
        self, limit: int = 50, *, name: str | None = None, state: str | None = None, entry: str | None = None
    ) -> Runs:
        """Handles on the runs in the store, newest first. `app.runs()["sweep"]` is the newest one with that name.

        Args:
            limit: The most to return.
            name: Only those with this name. It may have * and ? in it.
            state: Only those that are "running", "interrupted", "in doubt", "done", "failed" or "cancelled".
            entry: Only the ticks of the schedule entry with this name.

        Example:
            >>> run = add.delay(1, 2)
            >>> run in app.runs()
            True
            >>> run = add.apply_async((1, 2), name="first-sum")
            >>> app.runs()["first-sum"].get()
            3
            >>> app.runs(name="first-*", state="done") == [run]
            True
        """
        is_tick = None
        if entry is not None:
            from nbtasks.schedule.history import tick_test

            is_tick = tick_test(self.schedule, self._engine.sending_connection, entry)
        return Runs(self, listing.run_filter(name, state, is_tick), limit)

    # Remote control and schedules. Most programs use neither, so they are imported when first needed.

    @functools.cached_property
    def control(self) -> "Control":
        """Remote control: orders and questions for the app's workers.

        Example:
            >>> len(app.control.ping())
            1
        """
        from nbtasks.control.control import Control

        return Control(self)

    @functools.cached_property
    def schedule(self) -> "Schedule":
        """The app's periodic tasks, to list, pause, resume and remove.

        Example:
            >>> name = app.add_periodic_task("1h", add.s(1, 2))
            >>> app.schedule.remove(name)
        """
        from nbtasks.schedule import Schedule

        return Schedule(self)

    def add_periodic_task(self, schedule: Any, canvas: Any, *args: Any, **options: Any) -> str:
        """Send a canvas on a schedule, and return the entry's name.

        Args:
            schedule: A time between sends, such as 30 or "1h", or a `crontab`.
            canvas: What to send.
            *args: The `args`, `kwargs` and `name` of `app.schedule.add`.
            **options: `name`, `catch_up`, `overlap`, `relative`, and the options of a send.

        Example:
            >>> app.add_periodic_task("1h", add.s(1, 2), name="hourly")
            'hourly'
            >>> app.schedule.remove("hourly")
        """
        return self.schedule.add(schedule, canvas, *args, **options)

    def _fingerprint_parts_(self) -> Any:
        return []

    def __reduce__(self) -> Any:
        return _referred_app, (self.main,)

    def __repr__(self) -> str:
        try:
            where = repr(self._engine.address) if self.conf.broker_url else "local workers"
        except NbtasksError:
            where = "a broker URL that cannot be used"
        return f"<App {self.main or '__main__'}: {len(self.tasks)} tasks, {where}>"


def _is_made_by_hand() -> bool:
    """Whether the app that is being made is a cell's or the extension's, and not a project's."""
    if not current.is_interactive():
        return False
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    packages = (module.partition(".")[0] for module in modules)
    return next((name for name in packages if name != "nbtasks"), "") in ("__main__", "IPython")


class CurrentApp:
    """`current_app()` is the running task's app, or else the one that was made last, or else a new one.

    As in Celery, it also stands for that app, as in `current_app.send_task(...)`.

    Example:
        >>> current_app() is app, current_app.conf is app.conf
        (True, True)
    """

    __slots__ = ()

    def __call__(self) -> App:
        app: App = current.current_app()
        return app

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name != "_engine":  # whoever looks for a protocol must not make an app
            raise AttributeError(name)
        return getattr(self(), name)

    def _get_current_object(self) -> App:
        return self()

    def _fingerprint_parts_(self) -> Any:
        return []

    def __reduce__(self) -> str:
        return "current_app"


current_app: Final = CurrentApp()


# A base class may declare options of its own, so with `base` any keyword passes.
@overload
def task(
    function: Callable[P, Coroutine[Any, Any, R]], /, *, bind: Literal[False] = False, **options: Unpack[TaskOptions]
) -> BaseTask[P, R]: ...
@overload
def task(
    function: Callable[P, R], /, *, bind: Literal[False] = False, **options: Unpack[TaskOptions]
) -> BaseTask[P, R]: ...
@overload
def task(*, bind: Literal[True], **options: Unpack[TaskOptions]) -> BindingDecorator: ...
@overload
def task(*, bind: Literal[False] = False, **options: Unpack[TaskOptions]) -> Decorator: ...
@overload
def task(
    function: Callable[P, Coroutine[Any, Any, R]], /, *, base: Base, bind: Literal[False] = False, **options: Any
) -> BaseTask[P, R]: ...
@overload
def task(
    function: Callable[P, R], /, *, base: Base, bind: Literal[False] = False, **options: Any
) -> BaseTask[P, R]: ...
@overload
def task(*, base: Base, bind: Literal[True], **options: Any) -> BindingDecorator: ...
@overload
def task(*, base: Base, bind: Literal[False] = False, **options: Any) -> Decorator: ...
def task(function: Any = None, /, **options: Any) -> Any:
    """Make a function a task of the current app: `@task`, or `@task(cache=True, ...)`.

    Args:
        function: The function. Leave it out to get a decorator with these options.
        **options: `bind`, `name`, `base`, `cache`, `queue`, `priority`, `max_retries`, `autoretry_for`,
            `retry_backoff`, `time_limit`, `rate_limit`, and the other task options.

    Example:
        >>> @task
        ... def double(x):
        ...     return 2 * x
        >>> double.delay(4).get()
        8
    """
    return current_app().task(function, **options)


def _referred_app(main: str | None) -> App:
    app = current_app()
    if app.main == main or current.request.get():
        return app
    return next((other for other in _apps if other.main == main), app)


json_values.register("nbtasks.canvas", Canvas, Canvas.to_dict, signature)


start_watching()  # the earlier, the more it knows of the user's modules
