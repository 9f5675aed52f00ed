"""2,000 steps of 20 ms on a Dask cluster, through nbtasks and on Dask alone: `python -m benchmarks.on_dask`."""

import json
import statistics
import sys
import tempfile
import time

import psutil

from nbtasks import App
from nbtasks.integrations.dask import DaskWorkers
from tests.support.dask_cluster import DaskCluster

STEPS = 2000
WORKERS = 2
ROUNDS = 3  # of about 90 s each


def sleeps(number):
    time.sleep(0.02)
    return number


def computes(number):
    until = time.thread_time() + 0.02
    while time.thread_time() < until:
        pass
    return number


def cpu_seconds():
    """Of the sender, the scheduler, the workers and their executors."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def seconds(send, steps):
    """By the clock, and of CPU time."""
    used, began = cpu_seconds(), time.perf_counter()
    assert send(range(steps)) == list(range(steps))
    return time.perf_counter() - began, cpu_seconds() - used


def compare(app, client, function, rounds):
    task = app.task(function)
    ways = {
        "dask": lambda numbers: client.gather(client.map(function, numbers, pure=False)),
        "nbtasks": lambda numbers: task.each(numbers).delay().get(),
    }
    for send in ways.values():
        seconds(send, 50)  # imports, and the executors' start
    times = [{name: seconds(send, STEPS) for name, send in ways.items()} for _ in range(rounds)]
    medians = {name: statistics.median(found[name][0] for found in times) for name in ways}
    medians |= {f"{name}_cpu": statistics.median(found[name][1] for found in times) for name in ways}
    return {**medians, "ratio": medians["nbtasks"] / medians["dask"]}


def main(rounds=ROUNDS):
    with tempfile.TemporaryDirectory() as folder, DaskCluster(f"{folder}/cluster") as cluster:
        for _ in range(WORKERS):
            cluster.start_worker(threads=1)
        cluster.wait_for_workers()
        app = App("bench", home=f"{folder}/home")
        with DaskWorkers(app, cluster.client):
            figures = {work.__name__: compare(app, cluster.client, work, int(rounds)) for work in (sleeps, computes)}
        app.close()
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
