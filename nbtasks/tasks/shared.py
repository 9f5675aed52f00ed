"""What `@shared_task` returns. Each app has its own copy of the task, whose class is that app's `Task`."""

import weakref
from typing import Any, Final

from nbtasks.core import current
from nbtasks.tasks.internals import attributes_of
from nbtasks.tasks.task import P, R, Task

_MISSING: Final = object()

copies: Final["weakref.WeakKeyDictionary[Task[Any, Any], weakref.WeakSet[Task[Any, Any]]]"] = (
    weakref.WeakKeyDictionary()
)


def _copy_with_a_base(shared: Task[Any, Any]) -> Task[Any, Any] | None:
    """The current app's copy, if that app has a base class. No app is made for this."""
    running = current.request.get()
    app = (running and running.app) or current.latest_app
    if app is None or app.Task is Task:
        return None
    own: Task[Any, Any] = app.tasks.copy_of(shared)
    return own


class SharedTask(Task[P, R]):
    # It has whatever the current app's base class adds or overrides. What is set on it is set on every copy.
    # A docstring here would hide the task's own.

    def __getattribute__(self, name: str) -> Any:
        if name != "_internals" and not name.startswith("__"):
            own = _copy_with_a_base(self)
            if own and (name in vars(own) or getattr(type(own), name, _MISSING) is not getattr(Task, name, _MISSING)):
                return getattr(own, name)
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        for own in copies.get(self, ()):
            setattr(own, name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        for own in copies.get(self, ()):
            vars(own).pop(name, None)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        own: Task[P, R] | None = _copy_with_a_base(self)
        return own(*args, **kwargs) if own else super().__call__(*args, **kwargs)

    def _fingerprint_parts_(self) -> Any:
        own = _copy_with_a_base(self)
        return own._fingerprint_parts_() if own else super()._fingerprint_parts_()

    def __reduce__(self) -> Any:
        reduced = super().__reduce__()
        if reduced[0] is not object.__new__:  # it is imported by its name
            return reduced
        own = _copy_with_a_base(self)
        if own is None:
            return object.__new__, (Task,), reduced[2]
        return object.__new__, (type(own),), reduced[2] | attributes_of(own)
