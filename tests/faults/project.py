"""The app of the harness's workers. Each execution is traced, and a few are slow enough to be hit by a fault."""

import os
import random
import time

import tests.faults.capped
import tests.support.canvas_tasks
import tests.support.tasks  # noqa: F401
from nbtasks import App, signals

app = App("project", set_as_current=False)
SUPERVISOR = os.getppid()


@signals.task_prerun.connect
def trace(task, kwargs, **details):
    if "spec" not in kwargs:
        return
    attempt, label, now = task.request.attempt, kwargs["spec"]["label"][:8], time.time()
    claim = attempt.claim
    words = claim.run, claim.number, claim.retries, label, attempt.holder, os.getpid(), SUPERVISOR, now
    with open(f"traces/{os.getpid()}-{now // 10}", "a") as file:  # small files, which a limit on their size spares
        file.write(" ".join(map(str, words)) + "\n")
    if random.Random(f"{claim.run}{claim.number}").random() < 0.05:
        time.sleep(0.05)
