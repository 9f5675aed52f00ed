"""Importable tasks, which work on any app and travel as JSON. `nbtasks -A` finds them through `imports`."""

import time

from nbtasks import shared_task
from tests.support import Gate


@shared_task(name="add")
def add(x, y):
    return x + y


@shared_task(name="mul")
def mul(x, y):
    return x * y


@shared_task(name="xsum")
def xsum(numbers):
    return sum(numbers)


@shared_task(name="identity")
def identity(x):
    return x


@shared_task(name="fail")
def fail(*args):
    raise ValueError(f"failed with {args}")


@shared_task(name="slow")
def slow(x, seconds):
    time.sleep(seconds)
    return x


@shared_task(name="gated")
def gated(x, gate):
    """Returns `x` once the gate at this path is open."""
    Gate(gate).wait()
    return x


@shared_task(name="mark")
def mark(x, log, label=None):
    """Appends a line to the file `log`, and returns `x`."""
    with open(log, "a") as file:
        file.write(f"{x if label is None else label}\n")
    return x


@shared_task(name="delivery", bind=True)
def delivery(self, *args):
    return self.request.delivery_info
