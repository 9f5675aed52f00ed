"""What many tests need: waiting for something to happen, and steps that wait to be let through."""

import os
import subprocess
import sys
import time
import types
import zlib
from pathlib import Path

ROOT = Path(__file__).parents[2]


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
    eventually(lambda: not handle._reference.reader.info().open)
    return handle


def is_running(pid):
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def in_cell(app, source, monkeypatch):
    """Run code as a notebook does: in a `__main__` that has no file."""
    main = types.ModuleType("__main__")
    main.task = app.task
    monkeypatch.setitem(sys.modules, "__main__", main)
    exec(compile(source, "<cell>", "exec"), vars(main))
    return main


def run_script(folder, source, **environment):
    """Run a program to its end, with a store of its own in `folder`."""
    script = Path(folder) / f"script_{zlib.crc32(source.encode())}.py"
    script.write_text(source)
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "NBTASKS_HOME": f"{folder}/home", **environment}
    return subprocess.run(
        [sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True, timeout=150
    )
