"""Tasks whose class has its own `apply_async`. A lone signature is sent through that; a run or a retry is not."""

from typing import TYPE_CHECKING, Any

from nbtasks.core import notices

if TYPE_CHECKING:
    from nbtasks.canvas.base import Canvas

are_in_use = False  # set with the first such task, so that other programs pay nothing


def _has_own(task: Any) -> bool:
    method = type(task).apply_async
    return getattr(method, "__module__", None) != "nbtasks.tasks.task"


def task_that_sends(canvas: "Canvas[Any]") -> Any:
    """The task of a lone signature, if it has its own `apply_async`."""
    from nbtasks.canvas.signatures import Signature  # it builds on the module that uses this one

    if type(canvas) is not Signature or canvas.over:
        return None
    task = canvas.app.tasks.resolve(canvas.target)
    return task if task and _has_own(task) else None


def say_if_passed_over(task: Any) -> None:
    """Once for each task."""
    if task and _has_own(task) and not task._internals.has_told_of_override:
        task._internals.has_told_of_override = True
        notices.say(
            f"{type(task).__name__}.apply_async() is not called for {task.name} in a canvas, on commit or on a "
            "schedule, where a whole run is sent at once, nor for a retry, which queues the same step again. "
            "A before_task_publish receiver is called for every step and every retry."
        )
