"""What steps leave behind in an executor: `python -m benchmarks.memory NAME` prints one measure as JSON.

`growth` is that of the executor that grew most, in bytes of resident memory, right after the last step. `idle` is the
same after two seconds with no work. The tasks are local functions, so they travel by value, as a cell's do.
"""

import json
import os
import sys
import time

import psutil

from benchmarks.measures import ON_EXIT, executors, started

MB = 1_000_000


def growth_during(work):
    before = {process: process.memory_info().rss for process in executors()}

    def growth():
        return max(process.memory_info().rss - size for process, size in before.items())

    began = time.perf_counter()
    work()
    found = {"seconds": time.perf_counter() - began, "growth": growth()}
    time.sleep(2)
    return found | {"idle": growth()}


def cell(source, **names):
    """The namespace of a notebook that has these names and has run this cell."""
    namespace = {"__name__": "__main__", **names}
    exec(source, namespace)
    return namespace


def global_through_helper():
    """100 steps that read a 12 MB global through a helper function."""
    import numpy as np

    source = "def helper(i): return float(table[i])\ndef step(i): return helper(i)"
    task = started().task(cell(source, table=np.arange(12 * MB // 8))["step"])

    def work():
        assert task.each(range(100)).delay().get() == list(range(100))

    return growth_during(work)


def failures_with_large_locals():
    """20 steps that fail while they hold a 50 MB local."""

    @started().task
    def fail(number):
        held = bytes([number + 1]) * (50 * MB)
        raise ValueError(len(held))

    def work():
        errors = fail.each(range(20)).delay().get(propagate=False)
        assert [type(error) for error in errors] == [ValueError] * 20

    return growth_during(work)


def changed_string_global():
    """A cell's task, run 20 times, each time with another 20 MB string in a global."""
    namespace = cell("def step(): return text[0]")
    task = started().task(namespace["step"])

    def work():
        for letter in "abcdefghijklmnopqrst":
            namespace["text"] = letter * (20 * MB)
            assert task.delay().get() == letter

    return growth_during(work)


def tasks_from_a_factory():
    """What the sender keeps of 100 tasks that were made inside a function, each closing over 2 MB."""
    app, sender = started(), psutil.Process()

    def measure(data):
        return app.task(lambda: len(data)).delay().get()

    before = sender.memory_info().rss
    assert [measure(os.urandom(2 * MB)) for _ in range(100)] == [2 * MB] * 100
    return {"growth": sender.memory_info().rss - before}


if __name__ == "__main__":
    with ON_EXIT:
        print(json.dumps(globals()[sys.argv[1]]()), flush=True)
