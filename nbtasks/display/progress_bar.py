"""A run's progress on a terminal."""

import shutil
import time
from typing import TextIO

from nbtasks.display.run_text import progress_line
from nbtasks.display.snapshot_reader import SnapshotReader
from nbtasks.display.words import columns_of


class ProgressBar:
    """One line that is written over, and erased at the end."""

    def __init__(self, snapshots: SnapshotReader, stream: TextIO) -> None:
        self.snapshots = snapshots
        self.stream = stream
        self._columns_drawn = 0
        self._next_draw = 0.0

    def draw(self) -> None:
        began = time.monotonic()
        if began < self._next_draw:
            return
        self._write(progress_line(self.snapshots.run(with_results=False), shutil.get_terminal_size().columns - 1))
        self._next_draw = began + min(max(40 * (time.monotonic() - began), 0.1), 2)

    def erase(self) -> None:
        if self._columns_drawn:
            self._write("")
            self._next_draw = 0

    def _write(self, line: str) -> None:
        self.stream.write(f"\r{' ' * self._columns_drawn}\r{line}")
        self.stream.flush()
        self._columns_drawn = columns_of(line)
