"""The names that projects import from `celery.utils.log`."""

from logging import getLogger as get_logger

from nbtasks.tasks.logs import get_task_logger

__all__ = ["get_logger", "get_task_logger"]
