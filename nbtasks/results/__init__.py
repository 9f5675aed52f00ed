"""Handles, and reading a stored run.

handle        `AsyncResult`; `group` has `GroupResult`, and `reference` the step that a handle stands for
sets          `ResultSet`, which is any handles as one
status        a step's state, result and output at one moment; `labels` and `arguments` name it
connection    an open store with its codec; `pools` are the workers that serve it, and `owners` who is still there
reader        from stored steps to values and exceptions; `stored_steps` fetches them in few round trips
nodes         which step a graph's node became, and the values of a step's inputs
outline       a run's nesting, worked out again from its steps
dependencies  which steps of a graph need which; `upstream` finds those that lead up to one chain
waiting       `get()`'s wait
completions   `as_completed`, which waits for many; `awaited` finds those of one run that have ended
detaching     marking a run to outlive its sender, and telling which runs are to
doubt         sends on commit whose sender was lost: what to say of them, and a worker's report
listing       finding runs by name and by state
members       a group's members, each with all of its steps; `metrics` reads what those have recorded
sweep         the group that `table()` and `metrics()` are about
needs_waits   what queued steps that have needs wait for
revoking      stopping a run or a step, pruning a member, and forgetting; `revoked_steps` sends `task_revoked`
why           why a cached step hit or ran
"""

from nbtasks.results.group import GroupResult
from nbtasks.results.handle import AsyncResult, handle_by_id, handle_for, handles_of_runs, reference_of
from nbtasks.results.sets import ResultSet

__all__ = ["AsyncResult", "GroupResult", "ResultSet", "handle_by_id", "handle_for", "handles_of_runs", "reference_of"]
