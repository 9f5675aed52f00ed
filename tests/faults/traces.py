"""A line for each execution, in a file for each second: a limit on the size of files spares small ones."""

import time
from typing import NamedTuple

LABEL_LENGTH = 8


class Execution(NamedTuple):
    run: str
    number: str
    retries: str
    task: str
    label: str
    holder: str
    executor: int
    began: float

    @property
    def worker(self):
        return self.holder.rpartition("/")[0]


def write(*words):
    now = time.time()
    with open(f"traces/{int(now)}", "ab", buffering=0) as file:
        file.write(" ".join(map(str, (*words, f"{now}\n"))).encode())


def _parse(text):
    for *words, executor, began in map(str.split, text.splitlines()):
        yield Execution(*words, int(executor), float(began))


def read_all(folder):
    for file in (folder / "traces").iterdir():
        yield from _parse(file.read_text())


class Tail:
    """Follows the traces as they are written. It may miss the line of a process that was frozen as it wrote."""

    def __init__(self, folder):
        self._folder = folder / "traces"
        self._oldest = int(time.time())
        self._positions = {}
        self._steps = set()
        self.latest = {}  # each executor's last execution

    @property
    def steps(self):
        return len(self._steps)

    def catch_up(self):
        now = int(time.time())
        for second in range(self._oldest, now + 1):
            for execution in _parse(self._read(second)):
                self._steps.add((execution.run, execution.number))
                self.latest[execution.executor] = execution
        self._oldest = now - 1

    def _read(self, second):
        position = self._positions.get(second, 0)
        try:
            with open(self._folder / str(second), "rb") as file:
                file.seek(position)
                data = file.read()
        except FileNotFoundError:
            return ""
        length = data.rfind(b"\n") + 1
        self._positions[second] = position + length
        return data[:length].decode()
