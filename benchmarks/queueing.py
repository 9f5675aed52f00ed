"""How long steps wait for an executor: `python -m benchmarks.queueing NAME` prints one measurement as JSON.

Each runs with two executors: embedded or, with BENCH_BROKER, through that Redis.
"""

import json
import statistics
import sys
import time

from benchmarks.measures import ON_EXIT, started
from nbtasks import group


def turns():
    """Seconds until one step starts that is sent behind a run of 50,000 steps of 5 ms."""
    app = started()
    now, nap = app.task(lambda: time.time(), name="now"), app.task(lambda: time.sleep(0.005), name="nap")
    now.delay().get()
    large = group(nap.s() for _ in range(50_000)).delay()
    waits = []
    try:
        for _ in range(9):
            time.sleep(0.1)
            sent = time.time()
            waits.append(now.delay().get() - sent)
    finally:
        large.revoke()
    return {"median": statistics.median(waits), "worst": max(waits)}


def countdown():
    """Seconds by which a step with a countdown starts late."""
    now = started().task(lambda: time.time(), name="now")
    now.delay().get()
    lateness = []
    for seconds in 0.05, 0.1, 0.2, 0.4, 1.3:
        due = time.time() + seconds
        lateness.append(now.apply_async(countdown=seconds).get() - due)
    return {"median": statistics.median(lateness), "worst": max(lateness)}


def rate_limit():
    """Starts a second under a limit of 50."""
    now = started().task(lambda _: time.time(), name="now", rate_limit="50/s")
    starts = now.each(range(101)).delay().get()
    return {"rate": 100 / (max(starts) - min(starts))}


if __name__ == "__main__":
    with ON_EXIT:
        print(json.dumps(globals()[sys.argv[1]]()), flush=True)
