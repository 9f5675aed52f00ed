"""Loggers for tasks."""

import logging


def get_task_logger(name: str) -> logging.Logger:
    """A logger whose records, from INFO up, become part of the running step's output."""
    return logging.getLogger("nbtasks.task").getChild(name)
