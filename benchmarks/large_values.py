"""Large values, against Dask: `python -m benchmarks.large_values NAME` prints one measurement as JSON."""

import itertools
import json
import os
import sys
import tempfile
import types
from pathlib import Path

import distributed
import numpy as np
import pandas as pd

from benchmarks.measures import ON_EXIT, started
from benchmarks.race import median_time
from nbtasks import chain

ROWS, COLUMNS = 1_250_000, 10  # 100 MB
ITEMS, STEPS = 1_000_000, 200


def dask_client():
    return distributed.Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


def seconds_to_write_frames(count):
    """What keeping the results costs at least: plain files beside the store, with no sync."""
    array, names = np.ones(ROWS * COLUMNS), itertools.count()
    with tempfile.TemporaryDirectory(dir=os.environ["NBTASKS_HOME"]) as folder:

        def write():
            return sum(Path(folder, str(next(names))).write_bytes(array) for _ in range(count))

        return median_time(write, count * array.nbytes, repeats=7)


def frame_through_steps():
    """A frame is made, passed through five steps that change all of it, and summed."""
    starts = itertools.count(step=10)  # so that no frame is in the store already

    def make(start):
        return pd.DataFrame(np.full((COLUMNS, ROWS), float(start)).T, copy=False)

    def plus_one(frame):
        return frame + 1

    def growth(frame, start):
        return float(frame.to_numpy().sum() / frame.size - start)

    app = started()
    first, middle, last = app.task(make), app.task(plus_one), app.task(growth)

    def on_nbtasks():
        start = next(starts)
        return chain(first.s(start), *(middle.s() for _ in range(5)), last.s(start)).delay().get()

    def on_dask():
        start = next(starts)
        frame = client.submit(make, start)
        for _ in range(5):
            frame = client.submit(plus_one, frame)
        return client.submit(growth, frame, start).result()

    found = {"nbtasks": median_time(on_nbtasks, 5.0, repeats=7)}
    found["files"] = seconds_to_write_frames(6)
    with dask_client() as client:
        found["dask"] = median_time(on_dask, 5.0, repeats=7)
    return found


def shared_containers():
    """Each of many steps reads one item of a list or a dict, which is its argument or a variable of its task."""
    app = started()
    expected = list(range(STEPS))
    found = {}

    def look_up(key, container):
        return container[key]

    task = app.task(look_up)
    with dask_client() as client:
        for container in list(range(ITEMS)), {number: number for number in range(ITEMS)}:

            def as_argument(container=container):
                return task.each(expected, container=container).delay().get()

            def as_variable(container=container):
                return app.task(lambda key: container[key]).each(expected).delay().get()

            def on_dask(container=container):
                # In a box, since Dask goes through a bare container item by item, which takes far longer.
                box = client.scatter(types.SimpleNamespace(container=container), broadcast=True, hash=False)
                return client.gather(client.map(lambda key, box: box.container[key], expected, box=box))

            found[type(container).__name__] = {
                "argument": median_time(as_argument, expected),
                "variable": median_time(as_variable, expected),
                "dask": median_time(on_dask, expected),
            }
    return found


if __name__ == "__main__":
    with ON_EXIT:
        print(json.dumps(globals()[sys.argv[1]]()), flush=True)
