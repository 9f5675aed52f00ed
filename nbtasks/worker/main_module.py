"""An executor's `__main__` stands in for the notebook's, where `pickle` looks for a cell's functions and classes."""

import inspect
import os
import pickle
import sys
from typing import Any

from nbtasks.codec import classes
from nbtasks.step.runner import Runner
from nbtasks.worker import import_hooks
from nbtasks.worker.step_setup import StepSetup


class MainModule:
    """Has the names that the running step brought from its cells."""

    def __init__(self, runner: Runner, setup: StepSetup) -> None:
        self._setup = setup
        self._runner = runner
        self._shared_scope: dict[str, type] = {}

    def install(self) -> None:
        names = vars(sys.modules["__main__"])
        del names["main"], names["sys"]  # from the command that started this process
        names["__getattr__"] = self._find
        import_hooks.when_imported("multiprocessing.spawn", self._adapt_multiprocessing)
        import_hooks.when_imported("joblib.externals.loky.backend.spawn", self._adapt_joblib)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._share_scope)

    def forget_step(self) -> None:
        self._shared_scope = {}

    def _share_scope(self) -> None:
        """Called as a step starts a process. A pool pickles in helper threads, which lack the step's context."""
        scope = classes.scope.get()
        if scope is not None:
            self._shared_scope = scope

    def _globals(self) -> dict[str, Any]:
        task = self._runner.current_task()
        if task is None:
            return {}
        function = task._internals.function or task.run
        for candidate in function, inspect.unwrap(function):  # a library's decorator has the library's globals
            found: dict[str, Any] = getattr(candidate, "__globals__", {})
            if found.get("__name__") == "__main__":
                return found
        return {}

    def _find(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        scope = classes.scope.get() or self._shared_scope
        if classes.MAIN + name in scope:
            return scope[classes.MAIN + name]
        if name in self._globals():
            return self._globals()[name]
        if name in self._setup.snapshot.definitions:
            return pickle.loads(self._setup.snapshot.definitions[name])
        raise AttributeError(f"the step has no {name!r} from the notebook's cells")

    def _adapt_multiprocessing(self, spawn: Any) -> None:
        from nbtasks.worker import spawned_children

        spawned_children.send_main(spawn, self._for_child, lambda: self._setup.modules_for_a_child)

    def _adapt_joblib(self, spawn: Any) -> None:
        """It sends a cell's functions by itself."""
        from nbtasks.worker import spawned_children

        spawned_children.send_main(spawn, lambda: ({}, {}), lambda: self._setup.modules_for_a_child)

    def _for_child(self) -> tuple[dict[str, Any], dict[str, type]]:
        """The globals of the step's functions, and its classes, some of which only its arguments may use."""
        self._share_scope()
        named = {key.removeprefix(classes.MAIN): cls for key, cls in self._shared_scope.items()}
        return self._globals(), {name: cls for name, cls in named.items() if name == cls.__name__}
