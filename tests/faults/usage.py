"""Watching the memory and the open files of processes, and failing where they grow."""

import contextlib
import statistics
from collections import Counter, defaultdict
from typing import NamedTuple

import psutil

from nbtasks.worker.blob_cache import MOST_FILES

MB = 1 << 20
WARM_UP = 0.5  # seconds of CPU time, in which a process imports what it needs
FEWEST_SAMPLES = 32  # for a trend; a process with a shorter life is held only to `MOST`


class Usage(NamedTuple):
    memory: float  # resident, and not a file's
    files: float


MOST = Usage(150 * MB, 100)
MOST_GROWTH = Usage(12 * MB, MOST_FILES + 8)  # SQLite's pages and an executor's large values are cached slowly


class Watch:
    def __init__(self, warm_up=WARM_UP):
        self._warm_up = warm_up
        self._warm = Counter()  # how many of each process's samples are from after that
        self._samples = defaultdict(list)
        self._commands = {}

    def sample(self, processes):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                usage = Usage(memory.rss - memory.shared, process.num_fds())
                if process not in self._commands:
                    self._commands[process] = " ".join(process.cmdline())[:160]
                is_warm = sum(process.cpu_times()[:2]) >= self._warm_up
                if memory.rss:  # or it is ending
                    self._samples[process].append(usage)
                    self._warm[process] += is_warm

    def check(self):
        """Returns the largest figures that it saw."""
        peaks, growths = [], []
        for process, samples in self._samples.items():
            who = f"Process {process.pid} ({self._commands[process]})"
            series = list(zip(*samples, strict=True))
            peaks.append(Usage(*map(max, series)))
            growths.append(Usage(*(_growth(values[len(values) - self._warm[process] :]) for values in series)))
            for index, what in enumerate(Usage._fields):
                assert peaks[-1][index] <= MOST[index], f"{who} held too much: {what} {series[index]}"
                assert growths[-1][index] <= MOST_GROWTH[index], f"{who} has grown: {what} {series[index]}"
        return {
            "memory of a process, in kB": max(peak.memory for peak in peaks) >> 10,
            "open files of a process": max(peak.files for peak in peaks),
            "growth of a process's memory, in kB": max(growth.memory for growth in growths) >> 10,
            "growth of a process's open files": max(growth.files for growth in growths),
            "processes of a part judged for growth": sum(count >= FEWEST_SAMPLES for count in self._warm.values()),
        }


def _growth(values):
    """From what was usual in the first half of its life to the least of the last eighth."""
    if len(values) < FEWEST_SAMPLES:
        return 0
    return min(values[-(len(values) // 8) :]) - statistics.median_high(values[: len(values) // 2])
