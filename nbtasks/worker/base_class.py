"""A local executor's apps take on the `Task` of the sender's app.

An app factory sets that class when it is called, which importing a task's module does not do.
"""

import pickle
import weakref
from typing import Any

from nbtasks.app import App
from nbtasks.core import current
from nbtasks.exceptions import EncodeError
from nbtasks.tasks.task import Task


class SendersBaseClass:
    """A module may make the sender's app anew when it is imported, with that class or without it."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._name = ""
        self._packed: bytes | str = ""
        self._of_modules: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # app -> its own `Task`

    def learn(self, name: str, packed: bytes | str) -> None:
        if (name, packed) != (self._name, self._packed):
            self._name, self._packed = name, packed
            self._apply(current.latest_app)

    def after_import(self, task: Task[Any, Any]) -> None:
        self._apply(task.app, current.latest_app)

    def _apply(self, *met: Any) -> None:
        for app in met:
            if app and app is not self._app and app.main == self._app.main:
                self._of_modules.setdefault(app, app.Task)
        namesakes = [own for own in self._of_modules.values() if own.__qualname__ == self._name]
        base = self._app.Task = namesakes[-1] if namesakes else self._load()
        for app, own in self._of_modules.items():
            app.Task = own if own in namesakes or base is Task else base

    def _load(self) -> type[Task[Any, Any]]:
        why = self._packed
        if isinstance(why, bytes):
            try:
                base: type[Task[Any, Any]] = pickle.loads(why)
                return base
            except Exception as error:
                why = repr(error)
        return _refusing(self._name, why)


def _refusing(name: str, why: str) -> type[Task[Any, Any]]:
    """A task must not run without what its class does around it."""

    class Missing(Task[Any, Any]):
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            raise EncodeError(
                f"{self.name} has its app's base class {name}, which cannot be sent to local workers: {why}. Define "
                "the class at the top of a module, or use a broker and start a worker with -A."
            )

    return Missing
