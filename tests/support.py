"""What many tests need: waiting for something to happen, and steps that wait to be let through."""

import os
import time


def eventually(condition, timeout=60):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


class Gate:
    """A step calls `wait()`; the test sees that it has `arrived`, and calls `open()`. Works across processes."""

    def __init__(self, path):
        self.path = str(path)

    def wait(self):
        with open(f"{self.path}.arrived", "a") as file:
            file.write(f"{os.getpid()}\n")
        eventually(lambda: os.path.exists(self.path), timeout=120)

    def arrivals(self):
        """The process ids of those that have come to it."""
        if not os.path.exists(f"{self.path}.arrived"):
            return []
        with open(f"{self.path}.arrived") as file:
            return [int(line) for line in file]

    def arrived(self, count=1):
        eventually(lambda: len(self.arrivals()) >= count)
        return self.arrivals()

    def open(self):
        open(self.path, "w").close()


class Log:
    """Lines that steps in any process append to a file."""

    def __init__(self, path):
        self.path = str(path)
        open(self.path, "a").close()

    def add(self, line):
        with open(self.path, "a") as file:
            file.write(f"{line}\n")

    def lines(self):
        with open(self.path) as file:
            return file.read().splitlines()


def ended(handle):
    """Wait for all of a run's steps, callbacks too."""
    eventually(lambda: not handle.reader.info().open)
    return handle


def is_running(pid):
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
