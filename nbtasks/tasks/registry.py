"""Naming an app's tasks, and finding them by name."""

import functools
import itertools
import weakref
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Unpack, overload

from nbtasks.core import current
from nbtasks.core.completion import names_without
from nbtasks.core.forks import fork_safe_lock
from nbtasks.exceptions import NotRegistered, suggestion
from nbtasks.tasks import naming
from nbtasks.tasks.files.watching import is_importing
from nbtasks.tasks.internals import TaskInternals, parameters_of
from nbtasks.tasks.making import Base, BindingDecorator, Decorator, change_class, check_base, make_task
from nbtasks.tasks.options import TaskOptions
from nbtasks.tasks.protocols import TaskApp
from nbtasks.tasks.remote import RemoteTask
from nbtasks.tasks.shared import SharedTask, copies
from nbtasks.tasks.shipping import task_sent_along
from nbtasks.tasks.task import P, R, Task

_shared: list[Task[Any, Any]] = []


# A base class may declare options of its own, so with `base` any keyword passes.
@overload
def shared_task(
    function: Callable[P, Coroutine[Any, Any, R]], /, *, bind: Literal[False] = False, **options: Unpack[TaskOptions]
) -> Task[P, R]: ...
@overload
def shared_task(
    function: Callable[P, R], /, *, bind: Literal[False] = False, **options: Unpack[TaskOptions]
) -> Task[P, R]: ...
@overload
def shared_task(*, bind: Literal[True], **options: Unpack[TaskOptions]) -> BindingDecorator: ...
@overload
def shared_task(*, bind: Literal[False] = False, **options: Unpack[TaskOptions]) -> Decorator: ...
@overload
def shared_task(
    function: Callable[P, Coroutine[Any, Any, R]], /, *, base: Base, bind: Literal[False] = False, **options: Any
) -> Task[P, R]: ...
@overload
def shared_task(
    function: Callable[P, R], /, *, base: Base, bind: Literal[False] = False, **options: Any
) -> Task[P, R]: ...
@overload
def shared_task(*, base: Base, bind: Literal[True], **options: Any) -> BindingDecorator: ...
@overload
def shared_task(*, base: Base, bind: Literal[False] = False, **options: Any) -> Decorator: ...
def shared_task(function: Any = None, /, **options: Any) -> Any:
    """Make a task that every app has, for a library that cannot know its user's app.

    Args:
        function: The function. Leave it out to get a decorator with these options.
        **options: As for `app.task`.

    Example:
        >>> @shared_task
        ... def halve(x):
        ...     return x / 2
        >>> halve.delay(4).get()
        2.0
    """
    if function is None:
        return functools.partial(shared_task, **options)
    # An option that the app's base class declares can be checked only if that app is there already.
    task = make_task(function, options, current.latest_app.Task if current.latest_app else Task)
    if task._internals.follows_app:
        change_class(task, Task)
        task.__class__ = SharedTask
    _shared.append(task)
    return task


class DefaultBase:
    """`app.Task`: the class of tasks with no `base=`. An app factory sets it after they are defined."""

    def __get__(self, app: TaskApp | None, owner: type) -> type[Task[Any, Any]]:
        return Task if app is None else app.tasks._base

    def __set__(self, app: TaskApp, base: type[Task[Any, Any]]) -> None:
        app.tasks._change_base(base)


def _numbered(family: str, count: int) -> str:
    return family if count == 1 else f"{family}_{count}"


class _Released(NamedTuple):
    """A factory's earlier product, which lives only while something else refers to it. Its name stays taken."""

    task: weakref.ref[Task[Any, Any]]
    family: str
    statement: str
    origin: Any


class Registry(current.Shown, Mapping[str, Task[Any, Any]]):
    """An app's tasks by name. Defining a name again replaces its task.

    Example:
        >>> app.tasks[add.name](1, 2)
        3
    """

    def __init__(self, app: TaskApp) -> None:
        self._app = app
        self._tasks: dict[str, Task[Any, Any]] = {}
        self._released: dict[str, _Released] = {}
        self._newest: dict[str, tuple[Task[Any, Any], int]] = {}  # of each family, with the number in its name
        self._unnamed: list[Task[Any, Any]] = []
        self._shared_seen = 0
        self._copies: dict[int, Task[Any, Any]] = {}  # by the id of each shared task, which is never freed
        self._base: type[Task[Any, Any]] = Task
        self._followers: weakref.WeakSet[Task[Any, Any]] = weakref.WeakSet()  # tasks whose class is that
        self._serials = itertools.count()
        self._lock = fork_safe_lock()

    def register(self, task: Task[Any, Any]) -> None:
        task._internals.app = self._app
        task._internals.is_of_a_module = is_importing()  # a worker that imports it too may be sent only its name
        self._unnamed.append(task)
        if task._internals.follows_app:
            self._followers.add(task)

    def _change_base(self, base: type[Task[Any, Any]]) -> None:
        check_base(base)
        self._base = base
        for task in list(self._followers):
            change_class(task, base)

    def copy_of(self, task: Task[Any, Any]) -> Task[Any, Any]:
        """This app's own, if the task is a shared one."""
        self.finalize()
        return self._copies.get(id(task), task)

    def _make_copy(self, shared: Task[Any, Any]) -> Task[Any, Any]:
        follows_app = isinstance(shared, SharedTask)
        own = object.__new__(Task if follows_app else type(shared))
        vars(own).update(vars(shared))
        own._internals = TaskInternals(*shared._internals.definition())
        own._internals.app, own._internals.shared_from = self._app, shared
        self._copies[id(shared)] = own
        if follows_app:
            own._internals.from_class = shared._internals.from_class
            change_class(own, self._app.Task)
            self._followers.add(own)
            copies.setdefault(shared, weakref.WeakSet()).add(own)
        return own

    def unregister(self, name: str) -> None:
        """Remove a task from the app.

        Args:
            name: The task's name.

        Example:
            >>> app.tasks.unregister(app.task(abs, name="absolute").name)
            >>> "absolute" in app.tasks
            False
        """
        name = self[name].name
        self._tasks.pop(name, None)
        self._released.pop(name, None)

    def finalize(self) -> None:
        """Name the tasks that were defined since the last call."""
        if not self._unnamed and self._shared_seen == len(_shared):
            return
        with self._lock:
            for shared in _shared[self._shared_seen :]:
                own = self._make_copy(shared)
                self._add(own)
                vars(shared)["name"] = own.name
                self._shared_seen += 1
            while self._unnamed:
                self._add(self._unnamed[0])
                del self._unnamed[0]

    def _add(self, task: Task[Any, Any]) -> None:
        of_class = None if task._internals.function else type(task).name  # a base's name is not for all its tasks
        task.name = vars(task).get("name") or of_class or self._name_for(task)
        task._internals.serial = next(self._serials)
        self._tasks[task.name] = task
        self._released.pop(task.name, None)

    def _name_for(self, task: Task[Any, Any]) -> str:
        family = self._app.gen_task_name(naming.own_name(task), task.__module__)
        before, count = self._newest.get(family, (None, 1))
        if before is None or naming.origin(before) is not naming.origin(task):
            count = 1
        while self._is_taken(_numbered(family, count), task):
            count += 1
        if before and before is not task:
            self._release(before)
        task._internals.family = family
        self._newest[family] = task, count
        return _numbered(family, count)

    def _is_taken(self, name: str, by_other_than: Task[Any, Any]) -> bool:
        other = self._find(name)
        if other:
            return naming.are_different_tasks(other, by_other_than)
        gone = self._released.get(name)
        if gone:
            return gone.statement != naming.statement(by_other_than) or gone.origin is naming.origin(by_other_than)
        return False

    def _release(self, task: Task[Any, Any]) -> None:
        if self._tasks.get(task.name) is task and not task._internals.is_of_a_module and naming.holds_data(task):
            del self._tasks[task.name]
            family = task._internals.family or task.name
            self._released[task.name] = _Released(
                weakref.ref(task), family, naming.statement(task), naming.origin(task)
            )

    def _find(self, name: str) -> Task[Any, Any] | None:
        if name in self._released:
            return self._released[name].task()
        return self._tasks.get(name)

    def _living(self) -> dict[str, Task[Any, Any]]:
        living = dict(self._tasks)
        for name, entry in list(self._released.items()):
            task = entry.task()
            if task:
                living[name] = task
        return living

    def family(self, name: str) -> list[Task[Any, Any]]:
        """What may be the new version of a step's task: its namesake or, for a factory's, any product, newest first."""
        task = self.registered(name)
        if name in self._released:
            _, family, statement, _ = self._released[name]
        elif task and task._internals.family and naming.parameters(task):
            family = task._internals.family
            statement = naming.statement(task)
        else:
            return [task] if task else []
        products = [other for other in self._living().values() if other._internals.family == family]
        products.sort(key=lambda other: -other._internals.serial)
        return [other for other in products if naming.statement(other) == statement]

    def registered(self, name: str) -> Task[Any, Any] | None:
        self.finalize()
        return self._find(name)

    def names(self) -> list[str]:
        self.finalize()
        return list(self._living())

    def resolve(self, target: Any) -> Task[Any, Any] | None:
        """The task as it is defined now; None for a name that is not known here."""
        self.finalize()
        if isinstance(target, str):
            return self._find(target) or task_sent_along(target)
        assert isinstance(target, Task)
        if isinstance(target, RemoteTask) or (target._internals.travelled and current.request.get()):
            return target
        if target._internals.app and target._internals.app is not self._app:
            return target._internals.app.tasks.resolve(target)
        known = self._find(target.name) or target
        if (
            known is target
            or target._internals.app is None
            or (target._internals.function and not target._internals.family)
        ):
            return known
        return target if naming.parameters(target) else known

    def current(self, target: Task[Any, Any] | str) -> Task[Any, Any]:
        """As `resolve`, but a name that is not known here raises."""
        return self.resolve(target) or self[str(target)]

    def __getitem__(self, name: str) -> Task[Any, Any]:
        task = self.resolve(name)
        if task:
            return task
        raise NotRegistered(f"There is no task {name!r}.{suggestion(name, self._tasks)}")

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.resolve(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.names()))

    def __len__(self) -> int:
        return len(self.names())

    def __dir__(self) -> list[str]:
        return names_without(
            self, "copy_of", "current", "family", "finalize", "names", "register", "registered", "resolve"
        )

    def __repr__(self) -> str:
        return "\n".join(f"{name}{parameters_of(task) or '(…)'}" for name, task in self.items()) or "<no tasks>"
