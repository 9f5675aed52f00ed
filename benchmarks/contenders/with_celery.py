import os

import celery

from benchmarks.contenders import command

app = celery.Celery("bench", broker=os.environ["BENCH_BROKER"], backend=os.environ["BENCH_REDIS"])


@app.task
def inc(x):
    return x + 1


@app.task
def total(numbers):
    return sum(numbers)


def workers():
    return command("celery", "-A", __name__, "worker", "-c", "2")


def one(x):
    return inc.delay(x).get()


def group(n):
    return celery.group(inc.s(i) for i in range(n)).delay().get()


def chord(n):
    return celery.chord([inc.s(i) for i in range(n)], total.s()).delay().get()


def chain(n):
    return celery.chain(*[inc.s() for _ in range(n)]).delay(0).get()
