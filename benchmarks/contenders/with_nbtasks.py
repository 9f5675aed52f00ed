import os

import nbtasks
from benchmarks import helper_module
from benchmarks.contenders import command

BROKER = os.environ.get("BENCH_BROKER")
backend = os.environ["BENCH_REDIS"] if BROKER and BROKER.startswith("amqp") else None
app = nbtasks.App("bench", broker=BROKER, backend=backend, worker_concurrency=2)

CELL = """
@app.task
def inc(x):
    return x + 1

@app.task
def total(numbers):
    return sum(numbers)
"""
# As in a notebook, where tasks travel by value; or as in this module, where they travel by name.
names = {"__name__": "__main__", "app": app} if os.environ.get("BENCH_CELL") else globals()
if os.environ.get("BENCH_HELPER"):
    names["helper"] = helper_module.imported()
    CELL = CELL.replace("x + 1", "helper.inc(x)")
exec(CELL, names)
inc, total = names["inc"], names["total"]


def workers():
    return command("nbtasks", "-A", __name__, "worker", "-c", "2") if BROKER else app


def one(x):
    return inc.delay(x).get()


def group(n):
    return nbtasks.group(inc.s(i) for i in range(n)).delay().get()


def chord(n):
    return nbtasks.chord([inc.s(i) for i in range(n)], total.s()).delay().get()


def chain(n):
    return nbtasks.chain(inc.s() for _ in range(n)).delay(0).get()
