"""Many waiting steps at once: `python -m benchmarks.concurrency` prints the figures as JSON.

It runs with two executors: embedded or, with BENCH_BROKER, through that Redis. `ratio` is the time from the send to the
results, over that of a bare asyncio loop. `memory` is the most resident bytes that an executor had.
"""

import asyncio
import json
import threading
import time

import psutil

from benchmarks.measures import ON_EXIT, started

STEPS, AT_ONCE, WAIT = 20_000, 1000, 0.3


async def bare_loop():
    room = asyncio.Semaphore(AT_ONCE)

    async def wait(number):
        async with room:
            await asyncio.sleep(WAIT)
            return number

    return await asyncio.gather(*map(wait, range(STEPS)))


def executors():
    [worker] = started().control.inspect().stats().values()
    return [psutil.Process(pid) for pid in worker["pool"]["processes"]]


def waiting_steps():
    @started().task(concurrency=AT_ONCE)
    async def wait(number):
        await asyncio.sleep(WAIT)
        return number

    processes, sizes, is_done = executors(), [], threading.Event()

    def watch_memory():
        while not is_done.wait(0.2):
            sizes.extend(process.memory_info().rss for process in processes)

    def cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    began = time.perf_counter()
    expected = asyncio.run(bare_loop())
    bare = time.perf_counter() - began

    threading.Thread(target=watch_memory, daemon=True).start()
    began, cpu_before = time.perf_counter(), cpu_seconds()
    assert wait.each(range(STEPS)).delay().get() == expected
    seconds = time.perf_counter() - began
    is_done.set()
    cpu = cpu_seconds() - cpu_before
    return {"seconds": seconds, "bare": bare, "ratio": seconds / bare, "memory": max(sizes), "executor cpu": cpu}


if __name__ == "__main__":
    with ON_EXIT:
        print(json.dumps(waiting_steps()), flush=True)
