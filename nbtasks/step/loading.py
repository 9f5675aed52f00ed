"""Finding the task that a claimed step is to run."""

from collections.abc import Callable
from typing import Any, Final

from nbtasks.codec.values import CODE, Codec
from nbtasks.core.calls import RESULT_OF, SAME_VALUE, Call
from nbtasks.core.settings import import_object
from nbtasks.exceptions import NotRegistered, TrustError, suggestion
from nbtasks.tasks.internals import internals_of
from nbtasks.tasks.protocols import TaskApp
from nbtasks.tasks.shipping import HOME
from nbtasks.tasks.task import Task


class ConstantTasks:
    """Loaded tasks that no step can change, by their code's digest.

    When they are too many or too large all go, and those in use are loaded again, so a hit needs no bookkeeping.
    """

    MOST: Final = 64
    MOST_BYTES: Final = 16 << 20  # one that is larger is kept alone

    def __init__(self) -> None:
        self._tasks: dict[str, Task[Any, Any]] = {}
        self._size = 0
        self.get = self._tasks.get

    def add(self, digest: str, task: Task[Any, Any], size: int) -> None:
        if len(self._tasks) >= self.MOST or self._size + size > self.MOST_BYTES:
            self._tasks.clear()
            self._size = 0
        self._tasks[digest] = task
        self._size += size


class TaskLoader:
    """`on_import` is told of each task that was found by importing its module.

    `is_senders` says whether a module of that name comes from the step's sender.
    """

    def __init__(self, app: TaskApp, codec: Codec, holder: str) -> None:
        self.on_import: Callable[[Task[Any, Any]], None] = lambda task: None
        self.is_senders: Callable[[str], bool] = lambda module: False
        self._app = app
        self._codec = codec
        self._holder = holder
        self._imported: dict[str, Task[Any, Any]] = {}  # by home
        self._constant = ConstantTasks()

    def forget(self) -> None:
        """For when the modules that its tasks refer to have been replaced."""
        self._imported.clear()
        self._constant = ConstantTasks()

    def load(self, name: str, call: Call) -> Task[Any, Any]:
        """The code that came with the step, or else the worker's own task of that name, or else the sender's."""
        is_sent = call.code or (call.snapshot and call.home and self.is_senders(call.home.partition(":")[0]))
        registered = None if is_sent else self._app.tasks.registered(name)
        try:
            task = registered or self.load_sent(name, call)
        except ImportError as error:
            error.add_note(
                f"Worker {self._holder} needs that to run {name!r}. Install it there, or define it in a cell."
            )
            raise
        if call.each:
            from nbtasks.step.graph_tasks import MakeMembers  # most executors never need it

            return MakeMembers(task)
        return task

    def load_sent(self, name: str, call: Call) -> Task[Any, Any]:
        if call.code:
            return self._by_value(call.code, bool(call.constant))
        return self._imported.get(call.home or "") or self._by_import(name, call)

    def _by_value(self, digest: str, is_constant: bool) -> Task[Any, Any]:
        """Loaded afresh each time, so that no step sees another's changes to it."""
        task = self._constant.get(digest)
        if task is None:
            data = bytes(self._codec.fetch(digest))
            task = self._codec.load(CODE, data)
            internals_of(task).app = self._app
            if is_constant:
                self._constant.add(digest, task, len(data))
        return task

    def _by_import(self, name: str, call: Call) -> Task[Any, Any]:
        if call.home and self._codec.trusts(HOME, call.home.encode(), bytes.fromhex(call.seal or "")):
            task = import_object(call.home)
            if isinstance(task, Task):
                task = self._imported[call.home] = self._app.tasks.copy_of(task)
                self.on_import(task)
                return task
        elif call.seal:
            raise TrustError(
                f"Worker {self._holder} has no task {name!r}, and may import it only with the sender's secret. "
                "Its secret is missing or differs."
            )
        elif name in (RESULT_OF, SAME_VALUE):
            from nbtasks.step.graph_tasks import BY_NAME

            return BY_NAME[name]
        raise NotRegistered(f"Worker {self._holder} has no task {name!r}.{suggestion(name, self._app.tasks)}")
