"""The names that projects import from `celery.utils`. `log` has those of `celery.utils.log`."""

from uuid import uuid4

__all__ = ["uuid"]


def uuid() -> str:
    """A new id, to give to a send as its `task_id`.

    Example:
        >>> id = uuid()
        >>> add.apply_async((1, 2), task_id=id).id == id
        True
    """
    return str(uuid4())
