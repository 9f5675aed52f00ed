"""The app: tasks, settings, and the connection that sends them."""

import functools
import importlib
import weakref
from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, overload

from nbtasks import results, signals
from nbtasks.canvas import Canvas, Signature, signature
from nbtasks.canvas.options import SendOptions
from nbtasks.codec import json_values
from nbtasks.core import current
from nbtasks.core.routing import Router
from nbtasks.core.settings import Settings, SettingValues, import_object
from nbtasks.engine import Engine
from nbtasks.exceptions import NbtasksError
from nbtasks.tasks.discovery import Packages, import_tasks
from nbtasks.tasks.making import Base, BindingDecorator, Decorator, make_task
from nbtasks.tasks.options import TaskOptions
from nbtasks.tasks.registry import Registry
from nbtasks.tasks.task import P, R
from nbtasks.tasks.task import Task as BaseTask

if TYPE_CHECKING:
    from nbtasks.control.control import Control
    from nbtasks.schedule import Schedule

_apps: "weakref.WeakSet[App]" = weakref.WeakSet()


class Runs(current.Shown, list[results.AsyncResult[Any]]):
    """Handles on runs, which show as a table."""

    def __repr__(self) -> str:
        return current.display().text(self)


class App(current.Shown):
    Task: type[BaseTask[Any, Any]] = BaseTask  # the default `base`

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
        self._conf = Settings(lambda: self.schedule.refresh())
        self.tasks = Registry(self)
        if task_cls:
            self.Task = import_object(task_cls) if isinstance(task_cls, str) else task_cls
        self.on_after_configure = self.on_after_finalize = signals.Signal("on_after_configure")
        self._sources: list[tuple[Any, str | None]] = []
        self._discoveries: list[tuple[Packages, str | None]] = []
        self._router: tuple[int, Any, Router] | None = None
        self._engine = Engine(self, self._finalize_if_needed)
        _apps.add(self)
        if broker:
            settings["broker_url"] = broker
        if backend:
            settings["result_backend"] = backend
        self._conf.update(settings)
        if set_as_current:
            self.set_current()

    def set_current(self) -> None:
        """Make it the app of shared tasks and of signatures made by name."""
        current.latest_app = self

    set_default = set_current

    # Settings

    @property
    def conf(self) -> Settings:
        while self._sources:
            self._conf.load(*self._sources.pop(0))
        return self._conf

    def config_from_object(self, source: Any, *, namespace: str | None = None, force: bool = False) -> None:
        """Take settings from a mapping, an object or a module. One given by name is read when first needed."""
        if isinstance(source, str) and not force:
            self._sources.append((source, namespace))
        else:
            self.conf.load(source, namespace)

    @property
    def router(self) -> Router:
        conf = self.conf
        tables = conf.task_routes, conf.task_queues
        contents = tables if tables == (None, None) else repr(tables)  # they may have been changed in place
        if self._router is None or self._router[:2] != (conf.revision, contents):
            self._router = conf.revision, contents, Router(conf, self.tasks.resolve)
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
        """Make a function a task: `@app.task`, or `@app.task(bind=True, max_retries=5, ...)`."""
        if function is None:
            return functools.partial(self.register_task, bind=bind, **options)
        return self.register_task(function, bind=bind, **options)

    def register_task(self, task: Any, **options: Any) -> BaseTask[Any, Any]:
        """Add a class-based task, given as its class or an instance."""
        made = make_task(task, options, self.Task)
        self.tasks.register(made)
        return made

    def gen_task_name(self, name: str, module: str) -> str:
        """The name of a task that has none of its own. Override it to name tasks otherwise."""
        if module == "__main__" and self.main:
            module = self.main
        return f"{module}.{name}"

    def autodiscover_tasks(self, packages: Packages = None, related_name: str | None = "tasks") -> None:
        """Have `finalize` import each package's `tasks` module. With no packages, those of Django's apps."""
        self._discoveries.append((packages, related_name))

    def finalize(self) -> None:
        """Import the modules that the settings and `autodiscover_tasks` name, and bind every task."""
        for module in self.conf.imports + self.conf.include:
            importlib.import_module(module)
        while self._discoveries:
            import_tasks(*self._discoveries.pop(0))
        self.tasks.finalize()
        receivers = self.on_after_configure.receivers
        while receivers:  # each is called once
            receiver, _ = receivers.pop(next(iter(receivers)))
            receiver(sender=self, signal=self.on_after_configure)

    def signature(self, source: Any, *args: Any, **kwargs: Any) -> Canvas[Any]:
        return signature(source, *args, app=self, **kwargs)

    def _finalize_if_needed(self) -> None:
        if self._discoveries or self.conf.imports or self.conf.include or self.on_after_configure.receivers:
            self.finalize()

    # Ending

    def close(self) -> None:
        """Stop the local workers, now. What they had not finished is interrupted, and can be resumed."""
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
        """Send a task by its name. With a broker, this process need not have it."""
        return self._engine.send(Signature(name, args, kwargs, options, app=self))

    # Results

    def AsyncResult(self, id: str) -> results.AsyncResult[Any]:
        """The handle for an id: a `GroupResult` if it is a group's."""
        return results.handle_by_id(self, id)

    @property
    def GroupResult(self) -> Any:
        """`GroupResult` and its `restore`, for this app."""
        bound: Any = functools.partial(results.GroupResult, app=self)
        bound.restore = functools.partial(results.GroupResult.restore, app=self)
        return bound

    def runs(self, limit: int = 50) -> Runs:
        """Handles on the runs in the store, newest first."""
        connection = self._engine.sending_connection
        return Runs(results.handles_of_runs(self, connection, connection.store.runs(limit)))

    # Remote control and schedules. Most programs use neither, so they are imported when first needed.

    @functools.cached_property
    def control(self) -> "Control":
        from nbtasks.control.control import Control

        return Control(self)

    @functools.cached_property
    def schedule(self) -> "Schedule":
        from nbtasks.schedule import Schedule

        return Schedule(self)

    def add_periodic_task(self, schedule: Any, canvas: Any, *args: Any, **options: Any) -> str:
        """Send a canvas on a schedule, and return the entry's name."""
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


def current_app() -> App:
    app: App = current.current_app()
    return app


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
    """Make a function a task of the current app."""
    return current_app().task(function, **options)


def _referred_app(main: str | None) -> App:
    app = current_app()
    if app.main == main or current.request.get():
        return app
    return next((other for other in _apps if other.main == main), app)


json_values.register("nbtasks.canvas", Canvas, Canvas.to_dict, signature)
