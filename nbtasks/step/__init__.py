"""Running one step: the same code in an executor and in an eager run.

runner    from a claim to an outcome; start here
loading   finds the task, and `inputs` its arguments
wrapping  a class's `__call__` and `autoretry_for`, around the task's function
hooks     tells hooks and signals
calling   coroutines, soft time limits and forks
caching/  `@task(cache=True)`
growing   a replacement, more members for a group, or a retry with other arguments
graph_tasks  the members of an `each` over a step's list, and the wait for a handle
failures  stores an exception with its variables
eager     runs a whole canvas in the calling process
"""
