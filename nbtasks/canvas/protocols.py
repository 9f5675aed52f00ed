"""What a canvas needs of its tasks and of its app, which are in the layers above."""

from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from nbtasks.core.settings import Settings
from nbtasks.results import AsyncResult
from nbtasks.results.connection import Connection
from nbtasks.results.reference import ResultEngine

if TYPE_CHECKING:
    from nbtasks.canvas.base import Canvas

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class SendingEngine(ResultEngine, Protocol):
    @property
    def sending_connection(self) -> Connection: ...

    def send(self, canvas: "Canvas[R]") -> AsyncResult[R]: ...

    def apply(self, canvas: "Canvas[R]", throw: bool | None) -> AsyncResult[R]:
        """Run it to its end in this thread."""

    def send_on_commit(self, canvas: "Canvas[R]", using: Any) -> AsyncResult[R]: ...


class TaskLookup(Protocol):
    def resolve(self, target: Any) -> Any:
        """As `current`, but None for a name that is not known."""

    def current(self, target: Any) -> Any:
        """The task that a task or a name stands for now. Raises `NotRegistered`."""


class CanvasApp(Protocol):
    @property
    def conf(self) -> Settings: ...

    @property
    def tasks(self) -> TaskLookup: ...

    @property
    def _engine(self) -> SendingEngine: ...


class CanvasTask(Protocol[R_co]):
    @property
    def name(self) -> str: ...

    @property
    def _internals(self) -> Any:
        """Its `app` is the task's own, or None for a shared task."""

    def __call__(self, *args: Any, **kwargs: Any) -> R_co: ...


def is_task(value: Any) -> bool:
    return hasattr(type(value), "_internals")
