"""The app: tasks, settings, and the connection that sends them."""

import contextlib
import functools
import importlib
import importlib.util
import os
import weakref
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from typing import Any, Literal, Self, overload

from nbtasks import current, exiting, owners, results, signals
from nbtasks.canvas import Canvas, Signature, chain, chord, group, signature
from nbtasks.client import Client
from nbtasks.codec import json_values
from nbtasks.connection import Address, address_of, open_store, patient_store, patiently
from nbtasks.exceptions import NbtasksError
from nbtasks.forks import fork_safe_lock, no_fork
from nbtasks.local import LocalWorkers
from nbtasks.plan import JOIN
from nbtasks.registry import BindingDecorator, Decorator, Registry, make_task
from nbtasks.routing import Router
from nbtasks.settings import Settings, import_object
from nbtasks.task import P, R
from nbtasks.task import Task as BaseTask

CACHE = "cache:"  # followed by a task's name, the space of its entries
_apps: "weakref.WeakSet[App]" = weakref.WeakSet()


def _on_demand(module: str) -> Any:
    """A part that builds on the app, and that most programs never load."""
    return importlib.import_module(f"nbtasks.{module}")


class Runs(current.Shown, list[results.AsyncResult[Any]]):
    """Handles on runs, which show as a table."""

    def __repr__(self) -> str:
        text: str = current.display().text(self)
        return text


class App(current.Shown):
    Task: type[BaseTask[Any, Any]] = BaseTask  # the default `base`
    of_the_notebook = False  # made by `%load_ext nbtasks`

    def __init__(
        self,
        main: str | None = None,
        *,
        broker: str | None = None,
        backend: str | None = None,
        task_cls: Any = None,
        set_as_current: bool = True,
        **settings: Any,
    ) -> None:
        self.main = main
        self._conf = Settings(lambda: self.schedule.refresh())
        self.tasks = Registry(self)
        self.working_folder = os.getcwd()
        if task_cls:
            self.Task = import_object(task_cls) if isinstance(task_cls, str) else task_cls
        self._sources: list[tuple[Any, str | None]] = []
        self._discoveries: list[tuple[Any, str | None]] = []
        self._lock = fork_safe_lock()
        self._client: Client | None = None
        self._connected_to: tuple[Address, str | None] | None = None
        self._checked = -1  # the revision of the settings that the client was checked against
        self._eager: Client | None = None
        self._router: tuple[int, Any, Router] | None = None
        self.on_after_configure = self.on_after_finalize = signals.Signal("on_after_configure")
        self.on_connect: dict[str, Callable[[Client], None]] = {}  # by reserved queue: starts what serves it
        _apps.add(self)
        self._conf.update(settings, **{k: v for k, v in (("broker_url", broker), ("result_backend", backend)) if v})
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

    @overload
    def task(
        self, function: Callable[P, Coroutine[Any, Any, R]], /, *, bind: Literal[False] = False, **options: Any
    ) -> BaseTask[P, R]: ...
    @overload
    def task(self, function: Callable[P, R], /, *, bind: Literal[False] = False, **options: Any) -> BaseTask[P, R]: ...
    @overload
    def task(self, /, *, bind: Literal[True], **options: Any) -> BindingDecorator: ...
    @overload
    def task(self, /, *, bind: Literal[False] = False, **options: Any) -> Decorator: ...
    def task(self, function: Any = None, /, *, bind: bool = False, **options: Any) -> Any:
        """Make a function a task: `@app.task`, or `@app.task(bind=True, max_retries=5, ...)`."""
        if function is None:
            return functools.partial(self.register_task, bind=bind, **options)
        return self.register_task(function, bind=bind, **options)

    def register_task(self, task: Any, **options: Any) -> BaseTask[Any, Any]:
        """Add a class-based task, given as its class or an instance."""
        self.tasks.register(made := make_task(task, options, self.Task))
        return made

    def gen_task_name(self, name: str, module: str) -> str:
        """The name of a task that has none of its own. Override it to name tasks otherwise."""
        return f"{self.main if module == '__main__' and self.main else module}.{name}"

    def autodiscover_tasks(
        self, packages: Iterable[str] | Callable[[], Iterable[str]] | None = None, related_name: str | None = "tasks"
    ) -> None:
        """Have `finalize` import each package's `tasks` module. With no packages, those of Django's apps."""
        self._discoveries.append((packages, related_name))

    def finalize(self) -> None:
        """Import the modules that the settings and `autodiscover_tasks` name, and bind every task."""
        for module in (*self.conf.imports, *self.conf.include):
            importlib.import_module(module)
        while self._discoveries:
            packages, related_name = self._discoveries.pop(0)
            packages = _on_demand("integrations.django").installed_packages if packages is None else packages
            for package in packages() if callable(packages) else [packages] if isinstance(packages, str) else packages:
                found = importlib.import_module(package)
                if (
                    related_name
                    and hasattr(found, "__path__")
                    and importlib.util.find_spec(f"{package}.{related_name}")
                ):
                    importlib.import_module(f"{package}.{related_name}")
        self.tasks.finalize()
        receivers = self.on_after_configure.receivers
        while receivers:  # each is called once
            receiver, _ = receivers.pop(next(iter(receivers)))
            receiver(sender=self, signal=self.on_after_configure)

    def signature(self, source: Any, *args: Any, **kwargs: Any) -> Canvas[Any]:
        return signature(source, *args, app=self, **kwargs)

    # The connection

    @property
    def address(self) -> Address:
        return address_of(self.main, self.conf, self.working_folder)

    @property
    def client(self) -> Client:
        """Opened when first needed, and again if the settings come to name another store."""
        if current.test_app and current.test_app is not self:
            return current.test_app.client
        client = self._client
        if client and self._checked == self.conf.revision and client.pid == os.getpid():
            return client
        worker = current.worker_client
        if worker and self.conf.broker_url in (None, worker.app.conf.broker_url):
            return worker
        with no_fork(), self._lock:
            wanted = self.address, self.conf.secret
            if self._client is None or self._client.pid != os.getpid() or not self._serves(*wanted):
                self._disconnect()
                self._client, self._connected_to = self._connect(wanted[0]), wanted
            self._checked = self.conf.revision
            for serve in list(self.on_connect.values()):
                serve(self._client)
            return self._client

    def _serves(self, address: Address, secret: str | None) -> bool:
        assert self._connected_to
        return self._connected_to[0] == address and (self._connected_to[1] == secret or not address.broker)

    def _connect(self, address: Address) -> Client:
        patience = self.conf.broker_connection_timeout
        store = patient_store(patiently(open_store, patience)(address), patience)
        if address.broker:
            return Client(self, store)
        owner = owners.new_owner()
        client = Client(self, store, owner, LocalWorkers(address, owner, self.conf))
        exiting.watch(client)
        return client

    @property
    def eager_client(self) -> Client:
        with no_fork(), self._lock:
            self._eager = self._eager or _on_demand("execution.eager").EagerClient(self)
        assert self._eager
        return self._eager

    def clients(self) -> Iterator[Client]:
        """Where a run of this app may be."""
        if self._eager or self.conf.task_always_eager:
            yield self.eager_client
        if not self.conf.task_always_eager:
            yield self.client

    def client_for(self, old: Client) -> Client:
        """The open client for a store, which is another one than a handle has if the app was closed since."""
        return self.client if self.client.store.location == old.store.location else old

    def _disconnect(self) -> None:
        if client := self._client:
            self._client = None
            exiting.forget(client)
            client.close()

    def close(self) -> None:
        """Stop the local workers, now. What they had not finished is interrupted, and can be resumed."""
        with self._lock:
            self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        """As with `concurrent.futures`, leaving the block waits for what was sent, unless an error left it."""
        try:
            if self._client and kind is None:
                exiting.finish(self._client)
        finally:
            self.close()

    # Sending

    def send(self, canvas: Canvas[R]) -> results.AsyncResult[R]:
        if self._discoveries or self.conf.imports or self.conf.include or self.on_after_configure.receivers:
            self.finalize()
        if self.conf.task_always_eager:
            return self._send_eagerly(canvas, None)
        with no_fork():
            return self.client.send(canvas, self)

    def run_eagerly(self, canvas: Canvas[R], throw: bool | None) -> results.AsyncResult[R]:
        self.finalize()
        handle = self._send_eagerly(canvas, throw)
        handle.applied = True
        return handle

    def _send_eagerly(self, canvas: Canvas[R], throw: bool | None) -> results.AsyncResult[R]:
        handle = self.eager_client.send(canvas)
        if (self.conf.task_eager_propagates if throw is None else throw) and not handle.successful():
            handle.get(disable_sync_subtasks=False)
        return handle

    def send_on_commit(self, canvas: Canvas[R], using: Any) -> results.AsyncResult[R]:
        handle: results.AsyncResult[R] = _on_demand("integrations.transactions").send_on_commit(self, canvas, using)
        return handle

    def send_task(
        self, name: str, args: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> results.AsyncResult[Any]:
        """Send a task by its name. With a broker, this process need not have it."""
        return self.send(Signature(name, args, kwargs, options, app=self))

    # Results

    def AsyncResult(self, id: str) -> results.AsyncResult[Any]:
        """The handle for an id: a `GroupResult` if it is a group's."""
        handle: results.AsyncResult[Any] = results.AsyncResult(id, app=self)
        with contextlib.suppress(LookupError):
            if handle.record.flags & JOIN:
                handle.__class__ = results.GroupResult
        return handle

    @property
    def GroupResult(self) -> Any:
        """`GroupResult` and its `restore`, for this app."""
        bound: Any = functools.partial(results.GroupResult, app=self)
        bound.restore = functools.partial(results.GroupResult.restore, app=self)
        return bound

    def frozen_handle(self, canvas: Canvas[R]) -> results.AsyncResult[R]:
        """The handle that a canvas with a fixed id will have."""
        last: Canvas[Any] | None = canvas
        while isinstance(last, chain | chord):
            last = last.body if isinstance(last, chord) else last.tasks[-1] if last.tasks else None
        kind: Any = results.GroupResult if isinstance(last, group) else results.AsyncResult
        handle: results.AsyncResult[R] = kind(canvas.id, app=self)
        return handle

    def runs(self, limit: int = 50) -> Runs:
        """Handles on the runs in the store, newest first."""
        client = self.eager_client if self.conf.task_always_eager else self.client
        return Runs(results.handles_of_runs(client, client.store.runs(limit)))

    def clear_cache(self, task: str) -> None:
        for client in self.clients():
            client.store.delete_entries(CACHE + task)

    # Remote control and schedules

    @functools.cached_property
    def control(self) -> Any:
        return _on_demand("control").Control(self)

    @functools.cached_property
    def schedule(self) -> Any:
        return _on_demand("schedule").Schedule(self)

    def add_periodic_task(self, schedule: Any, canvas: Any, *args: Any, **options: Any) -> str:
        """Send a canvas on a schedule, and return the entry's name."""
        name: str = self.schedule.add(schedule, canvas, *args, **options)
        return name

    def fingerprint_parts(self) -> Any:
        return []

    def __reduce__(self) -> Any:
        return _referred_app, (self.main,)

    def __repr__(self) -> str:
        try:
            where = repr(self.address) if self.conf.broker_url else "local workers"
        except NbtasksError:
            where = "a broker URL that cannot be used"
        return f"<App {self.main or '__main__'}: {len(self.tasks)} tasks, {where}>"


def _referred_app(main: str | None) -> App:
    app = current.current_app()
    if app.main == main or current.request.get():
        return app
    return next((other for other in _apps if other.main == main), app)


json_values.register("nbtasks.canvas", Canvas, Canvas.to_dict, signature)
