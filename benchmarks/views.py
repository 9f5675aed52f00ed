"""What a live view costs, in a real kernel. `python -m benchmarks.views` prints the figures as JSON."""

import json
import statistics
import tempfile
import time

import psutil

from tests.support.kernels import Kernel

STEPS = 100_000
PAIRS = 5
IDLE_SECONDS = 20
SET_UP = """
%load_ext nbtasks
import concurrent.futures, time
pool = concurrent.futures.ThreadPoolExecutor()
app.conf.worker_concurrency = 2
inc = task(lambda x: x + 1)
warm = inc.delay(1)
warm.get()
warm
"""
# A thread does the waiting, since a cell that waits would show the view by itself.
RUN = """
began = time.perf_counter()
run = inc.each(range({steps})).delay()
{show}
assert pool.submit(run.get).result()[-1] == {steps}
print(time.perf_counter() - began)
time.sleep(1)
"""


def views():
    """Seconds for a run with and without its view, and for clicks in its table; the idle share of a core."""
    with tempfile.TemporaryDirectory() as folder, Kernel(folder, NBTASKS_HOME=folder) as kernel:
        kernel.run(SET_UP)
        plain, shown = [], []
        for _ in range(PAIRS):
            plain.append(float(kernel.run(RUN.format(steps=STEPS, show="")).stdout))
            cell = kernel.run(RUN.format(steps=STEPS, show="display(run)"))
            shown.append(float(cell.stdout))
        figures = {"plain": statistics.median(plain), "shown": statistics.median(shown)}
        return figures | _clicks(kernel, cell) | {"idle": _idle(kernel)}


def _clicks(kernel, cell):
    def seconds(request, expected):
        began = time.perf_counter()
        kernel.request(cell, request)
        taken = time.perf_counter() - began
        assert expected in kernel.live(cell), expected
        return taken

    kernel.until(lambda: f"{STEPS:,} done" in kernel.live(cell))
    last = f"<code>{STEPS - 1}</code>"
    return {
        "open": seconds({"tab": "steps"}, f"of {STEPS:,}"),
        # With no pause after the table has opened, so this includes reading every step.
        "first_sort": seconds({"sort": "0", "descending": True}, last),
        "sort": max(seconds({"sort": column, "descending": False}, "ascending") for column in ("0", "time", "worker")),
        "search": max(seconds({"text": text}, last) for text in (f"x={STEPS - 1}", str(STEPS - 1))),
    }


def _idle(kernel):
    kernel.run("inc.apply_async((1,), countdown=3600)")
    process = psutil.Process(kernel.pid)
    family = [process, *process.children(recursive=True)]

    def used():
        return sum(sum(member.cpu_times()[:2]) for member in family)

    time.sleep(6)
    before = used()
    time.sleep(IDLE_SECONDS)
    return (used() - before) / IDLE_SECONDS


if __name__ == "__main__":
    print(json.dumps(views()), flush=True)
