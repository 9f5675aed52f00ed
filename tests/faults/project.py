"""The app of the harness's workers. Each execution is traced, and a few are slow enough to hold up a batch."""

import os
import time
import zlib

import tests.faults.limited_tasks  # noqa: F401
from nbtasks import App, signals
from tests.faults import traces

app = App("project", set_as_current=False)
SLOW_ONE_IN, SLOW_TIME = 400, 0.04


@signals.task_prerun.connect
def trace(task, kwargs, **details):
    attempt = task.request.attempt
    if "spec" not in kwargs or attempt.call.each:
        return
    claim, label = attempt.claim, kwargs["spec"]["label"][: traces.LABEL_LENGTH]
    traces.write(claim.run, claim.number, claim.retries, claim.task, label, attempt.holder, os.getpid())
    if zlib.crc32(f"{claim.run}{claim.number}".encode()) % SLOW_ONE_IN == 0:
        time.sleep(SLOW_TIME)
