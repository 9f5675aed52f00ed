"""x"""

from nbtasks.results.group import GroupResult
from nbtasks.results.handle import AsyncResult, handle_by_id, handle_for, handles_of_runs, reference_of

__all__ = ["AsyncResult", "GroupResult", "handle_by_id", "handle_for", "handles_of_runs", "reference_of"]
