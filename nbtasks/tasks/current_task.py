"""`current_task`, for code that a task calls and that is not given `self`."""

from typing import Any

from nbtasks.tasks.request import current_request, running_request


def _running() -> Any:
    request = current_request() or running_request()
    return request.definition if request else None


class CurrentTask:
    """Stands for the task that this code runs in. Outside any task it is false.

    Example:
        >>> @app.task
        ... def probe():
        ...     return current_task.request.id
        >>> probe.apply_async(task_id="order-9").get(), bool(current_task)
        ('order-9', False)
    """

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        task = _running()
        if task is None or name.startswith("__"):
            raise AttributeError(f"current_task has no {name!r} outside a task. Ask `if current_task:` first.")
        return getattr(task, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_running(), name, value)

    def _get_current_object(self) -> Any:
        return _running()

    def __bool__(self) -> bool:
        return _running() is not None

    def __eq__(self, other: object) -> bool:
        return other is self or bool(_running() == other)

    def __hash__(self) -> int:
        return id(self)

    def _fingerprint_parts_(self) -> Any:
        return []

    def __reduce__(self) -> str:
        return "current_task"

    def __repr__(self) -> str:
        return f"<current_task: {_running()!r}>"


current_task: Any = CurrentTask()
