import os

import huey

from benchmarks.contenders import command

# By default Huey polls for a result every 50 ms or more. This is its own way to wait without that.
queue = huey.RedisHuey("bench", url=os.environ["BENCH_BROKER"], notify_result=True)


@queue.task()
def inc(x):
    return x + 1


@queue.task()
def total(numbers):
    return sum(numbers)


def workers():
    return command("huey.bin.huey_consumer", f"{__name__}.queue", "-w", "2", "-k", "process", "-q")


def one(x):
    return inc(x).get(blocking=True)


def group(n):
    return inc.map(range(n)).get(blocking=True)


def chord(n):
    return queue.enqueue(huey.chord([inc.s(i) for i in range(n)], total.s())).get(blocking=True)


def chain(n):
    first = inc.s(0)
    for _ in range(n - 1):
        first.then(inc)
    return list(queue.enqueue(first))[-1].get(blocking=True)
