"""What a task needs of its app, which is in a layer above."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, Unpack

from nbtasks.canvas import Canvas
from nbtasks.canvas.options import SendOptions
from nbtasks.canvas.protocols import SendingEngine
from nbtasks.core.routing import Router
from nbtasks.core.settings import Settings
from nbtasks.results import AsyncResult as Handle

if TYPE_CHECKING:
    from nbtasks.tasks.registry import Registry


class TaskEngine(SendingEngine, Protocol):
    def clear_cache(self, task: str) -> None: ...


class TaskApp(Protocol):
    """An `App`, as `task.app` gives it."""

    main: str | None

    @property
    def Task(self) -> Any: ...

    @property
    def conf(self) -> Settings: ...

    @property
    def tasks(self) -> "Registry": ...

    @property
    def router(self) -> Router: ...

    @property
    def control(self) -> Any: ...

    @property
    def schedule(self) -> Any: ...

    @property
    def _engine(self) -> TaskEngine: ...

    def gen_task_name(self, name: str, module: str) -> str: ...

    def register_task(self, task: Any, **options: Any) -> Any: ...

    def finalize(self) -> None: ...

    def signature(self, source: Any, *args: Any, **kwargs: Any) -> Canvas[Any]: ...

    def send_task(
        self, name: str, args: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Unpack[SendOptions]
    ) -> Handle[Any]: ...

    def AsyncResult(self, id: str) -> Handle[Any]: ...
