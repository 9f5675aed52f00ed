"""Handles on a run's steps."""

from nbtasks.results.group import GroupResult
from nbtasks.results.handle import AsyncResult, handle_for, handles_of_runs

__all__ = ["AsyncResult", "GroupResult", "handle_for", "handles_of_runs"]
