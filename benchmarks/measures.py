"""The measurements beyond the four rows: `python -m benchmarks.measures NAME` prints one as JSON.

Each runs in a process of its own, with two executors. Its tasks are local functions, so they travel by value,
as a cell's do. With BENCH_BROKER, they go through that Redis, signed.
"""

import contextlib
import ctypes
import functools
import json
import os
import resource
import secrets
import statistics
import subprocess
import sys
import time

import psutil

from benchmarks.contenders import command
from benchmarks.race import median_time, timed
from nbtasks import App, chain

ON_EXIT = contextlib.ExitStack()


@functools.cache
def started():
    app = App("bench", worker_concurrency=2)
    if broker := os.environ.get("BENCH_BROKER"):
        os.environ["NBTASKS_SECRET"] = secret = secrets.token_hex()
        app.conf.update(broker_url=broker, secret=secret)
        ON_EXIT.enter_context(command("nbtasks", "--broker", broker, "worker", "-c", "2"))
    app.task(time.sleep).each([0.5, 0.5]).delay().get()
    return app


def first_result():
    """Seconds from the import to the first result, in a new process."""
    programs = {
        "nbtasks": "import nbtasks; value = nbtasks.App(worker_concurrency=2).task(lambda x: x + 1).delay(1).get()",
        "dask": "import distributed; client = distributed.Client(n_workers=2, threads_per_worker=1, "
        "host='127.0.0.1', dashboard_address=None); value = client.submit(lambda x: x + 1, 1).result()",
    }

    def run(program):
        code = f"import time; t = time.perf_counter(); {program}; assert value == 2; print(time.perf_counter() - t)"
        return float(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)

    return {name: statistics.median(run(program) for _ in range(5)) for name, program in programs.items()}


def sweep():
    import joblib
    from sklearn.datasets import load_digits
    from sklearn.model_selection import cross_val_score
    from sklearn.svm import SVC

    images, labels = load_digits(return_X_y=True)
    grid = [(c, gamma) for c in (0.1, 1, 10, 100) for gamma in (1e-5, 1e-4, 3e-4, 1e-3, 3e-3, "scale")]

    def score(c, gamma):
        return cross_val_score(SVC(C=c, gamma=gamma), images, labels, cv=3).mean()

    def with_joblib():
        return joblib.Parallel(n_jobs=2)(joblib.delayed(score)(*point) for point in grid)

    task = started().task(lambda point: score(*point))
    expected = with_joblib()
    task.each(grid[:4]).delay().get()  # both have now imported scikit-learn
    return {
        "nbtasks": median_time(lambda: task.each(grid).delay().get(), expected),
        "joblib": median_time(with_joblib, expected),
    }


def cpu_bound():
    def spin(rounds):
        return sum(i * i for i in range(rounds))

    rounds = int(0.02 * 200_000 / median_time(lambda: spin(200_000), spin(200_000), 9))
    task, expected = started().task(spin), [spin(rounds)] * 200
    return {
        "nbtasks": median_time(lambda: task.each([rounds] * 200).delay().get(), expected),
        "loop": median_time(lambda: [spin(rounds) for _ in range(200)], expected),
    }


def tiny_with_joblib():
    import joblib

    def run():
        return joblib.Parallel(n_jobs=2)(joblib.delayed(abs)(i) for i in range(100_000))

    return {"rate": 100_000 / median_time(run, run())}


def slow_among_tiny():
    """Ten steps of 1 s, which hold the GIL, among 2,000 tiny ones of the same task."""

    @started().task
    def step(number):
        if number % 201 == 100:
            ctypes.PyDLL(None).sleep(1)
        return time.time()

    step.each([0] * 2000).delay().get()  # so that it is known to be tiny
    began = time.time()
    waits = [time.time() - finished for finished in step.each(range(2010)).delay().iterate()]
    assert len(waits) == 2010
    return {"seconds": time.time() - began, "ideal": 5.0, "longest wait": max(waits)}


def executors():
    return psutil.Process(started()._engine.connection.pool.process.pid).children()


def scale():
    """Time a step in ever larger chords, then again in the store that now holds over a million steps."""
    app, found = started(), {}
    inc, total = app.task(lambda x: x + 1), app.task(sum)

    def chord(size, repeats=1):
        return median_time(lambda: ~(inc.each(range(size)) | total.s()), size * (size + 1) // 2, repeats) / size

    found["chord 10000"], found["chord 100000"] = chord(10_000, 3), chord(100_000)
    before = psutil.Process().memory_info().rss
    began = time.perf_counter()
    run = (inc.each(range(1_000_000)) | total.s()).delay()
    found["sender bytes"] = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 1e6
    assert run.get() == 1_000_000 * 1_000_001 // 2
    found["chord 1000000"] = (time.perf_counter() - began) / 1e6
    found["chord 10000 in a full store"] = chord(10_000, 3)
    for size in (1000, 10_000):
        found[f"chain {size}"] = median_time(lambda size=size: chain([inc.s()] * size).delay(0).get(), size) / size
    return found


def worker_memory():
    inc = started().task(lambda x: x + 1)

    def resident():
        return sum(process.memory_info().rss for process in executors())

    sizes = []
    for _ in range(11):
        assert inc.each(range(100_000)).delay().get()[-1] == 100_000
        sizes.append(resident())
    return {"before": sizes[0], "after": sizes[-1]}


def large_array():
    import distributed
    import numpy as np

    app = started()
    arrays = (np.full(25_000_000, float(number)) for number in range(100))  # 200 MB, never the same twice

    def round_trip(send):
        def once():
            array = next(arrays)
            return timed(lambda: send(array).sum(), array.sum() + array.size)

        return statistics.median(once() for _ in range(3))

    plus_one = app.task(lambda array: array + 1)
    found = {"nbtasks": round_trip(lambda array: plus_one.delay(array).get())}
    shared = next(arrays)

    @app.task
    def change(number, argument):
        seen = shared[number], argument[number]
        shared[:1000] = argument[:1000] = -1
        return seen

    began = time.perf_counter()
    run = change.each(range(100), argument=shared).delay()
    assert run.get() == [(shared[0], shared[0])] * 100
    found["shared seconds"], found["shared stored"] = (
        time.perf_counter() - began,
        app._engine.connection.store.footprints([run.id])[run.id],
    )
    with distributed.Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        found["dask"] = round_trip(lambda array: client.submit(lambda a: a + 1, client.scatter(array)).result())
    return found


if __name__ == "__main__":
    with ON_EXIT:
        print(json.dumps(globals()[sys.argv[1]]()), flush=True)
