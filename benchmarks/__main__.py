"""Run every benchmark, one after another, and rewrite the figures in docs/performance.md."""

import json
import os
import subprocess
import sys
import tempfile

from benchmarks import report
from tests.support.servers import RabbitServer, RedisServer

MEASURES = {
    "measures": (
        *("first_result", "sweep", "cpu_bound", "tiny_with_joblib", "slow_among_tiny"),
        *("scale", "worker_memory", "large_array"),
    ),
    "adapters": ("grid_search", "completions"),
    "large_values": ("frame_through_steps", "shared_containers"),
    "memory": ("global_through_helper", "failures_with_large_locals", "changed_string_global", "tasks_from_a_factory"),
    "queueing": ("turns", "countdown", "rate_limit"),
    "reading": ("replaced_outputs", "grown_iteration"),
}


def measured(module, *arguments, **environment):
    """In a new process with an empty store, so that no figure depends on the one before."""
    print(module, *arguments, end=": ", flush=True)
    with tempfile.TemporaryDirectory() as home:
        clean = {name: value for name, value in os.environ.items() if not name.startswith("NBTASKS_")}
        done = subprocess.run(
            [sys.executable, "-m", f"benchmarks.{module}", *arguments],
            env={**clean, "NBTASKS_HOME": home, **environment},
            stdout=subprocess.PIPE,
            check=True,
        )
    print(figures := json.loads(done.stdout.splitlines()[-1]), flush=True)
    return figures


def main():
    import redis

    with RedisServer() as server, redis.Redis.from_url(server.url) as client:

        def race(name, *rows, broker=server.url, **more):
            client.flushall()
            return measured("race", name, *rows, BENCH_REDIS=server.url, BENCH_BROKER=broker, **more)

        races = {
            "embedded": race("nbtasks", broker=""),
            "embedded, cell tasks": race("nbtasks", broker="", BENCH_CELL="1"),
            "Redis": race("nbtasks"),
            **{name: race(name.lower()) for name in report.PEERS},
        }
        with RabbitServer() as rabbit:
            on_rabbit = {name: race(name, "group", broker=rabbit.url)["group"] for name in ("nbtasks", "celery")}
        client.flushall()
        measures = {"rabbit": on_rabbit, "redis scale": measured("measures", "scale", BENCH_BROKER=server.url)}
        measures["helper"] = race("nbtasks", "group", "one", broker="", BENCH_CELL="1", BENCH_HELPER="1")
        client.flushall()
        measures["redis turns"] = measured("queueing", "turns", BENCH_BROKER=server.url)
        client.flushall()
        measures["redis concurrency"] = measured("concurrency", BENCH_BROKER=server.url)
        redis_version = client.info()["redis_version"]
    measures.update({name: measured(module, name) for module, names in MEASURES.items() for name in names})
    measures["concurrency"] = measured("concurrency")
    measures["on_dask"] = measured("on_dask")
    measures["views"] = measured("views")
    sys.exit(report.write(races, measures, redis_version))


if __name__ == "__main__":
    main()
