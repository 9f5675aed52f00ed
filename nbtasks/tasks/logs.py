"""Loggers for tasks."""

import logging


def get_task_logger(name: str) -> logging.Logger:
    """A logger whose records, from INFO up, become part of the running step's output.

    Args:
        name: The logger's name, usually `__name__`.

    Example:
        >>> @app.task
        ... def work():
        ...     get_task_logger("shop").info("started")
        >>> run = work.delay()
        >>> run.get()
        >>> "started" in run.output
        True
    """
    return logging.getLogger("nbtasks.task").getChild(name)
