"""The names that projects import from `celery.result`."""

from nbtasks.results import AsyncResult, GroupResult, ResultSet

EagerResult = AsyncResult  # an eager run has an ordinary handle

__all__ = ["AsyncResult", "EagerResult", "GroupResult", "ResultSet"]
