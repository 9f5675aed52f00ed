"""Plain functions as steps, with futures for their results: `app.executor()`, and what joblib's backend builds on.

executor    the `concurrent.futures.Executor`; start here
functions   a task for any callable
submitting  sends calls as members of one run, and stops them
follower    the thread that settles a run's futures as their steps end
future      a `concurrent.futures.Future` for a step
"""

from nbtasks.futures.executor import Executor
from nbtasks.futures.future import Future

__all__ = ["Executor", "Future"]
