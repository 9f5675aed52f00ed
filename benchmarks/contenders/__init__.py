"""One module for each task queue, with the same tiny task and two worker processes.

Each has a context manager `workers()` and, where the queue has the construct, `one(x)`, `group(n)`, `chord(n)`
and `chain(n)`, which send and wait. The URLs come from BENCH_BROKER and BENCH_REDIS.
"""

import contextlib
import subprocess
import sys


@contextlib.contextmanager
def command(*arguments):
    process = subprocess.Popen([sys.executable, "-m", *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield
    finally:
        process.terminate()
        process.wait()
