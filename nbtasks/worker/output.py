"""What a step prints.

An executor's standard output and error are one file, which also catches C code and child processes, and
never blocks them. A second file says how far the first has been read, so that the supervisor can save the
last words of an executor that dies.
"""

import codecs
import contextlib
import errno
import io
import mmap
import os
import sys
import threading
from typing import Any, Final

from nbtasks.store.records import OUTPUT
from nbtasks.worker.scratch import Scratch

RESTART_SIZE: Final = 1 << 23
LARGEST_FILE: Final = 1 << 30  # where the file system cannot have holes


def unread(files: Scratch, limit: int) -> bytes:
    with contextlib.suppress(OSError), files.output.open("rb") as file:
        file.seek(max(int.from_bytes(files.position.read_bytes()), os.fstat(file.fileno()).st_size - limit))
        return file.read(limit)
    return b""


class _Stream(io.FileIO):
    """A step does not fail because its output finds no room."""

    has_dropped = False

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            _Stream.has_dropped = True
            return len(data)


class Capture:
    """Keeps the first and the last `limit // 2` bytes of each step's output."""

    def __init__(self, files: Scratch, limit: int) -> None:
        self.limit = limit
        self.lock = threading.Lock()
        self._writer = os.open(files.output, os.O_WRONLY | os.O_APPEND)
        self._reader = os.open(files.output, os.O_RDWR)
        self._position = os.open(files.position, os.O_WRONLY)
        self._read_to = self._freed_to = 0
        self._begin()
        self.attach()

    def _begin(self) -> None:
        self._kept = self._cut = 0
        self._tail = b""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def attach(self) -> None:
        """Point the standard streams at the file; again after a step has closed or replaced them."""
        os.dup2(self._writer, 1)
        os.dup2(self._writer, 2)
        self._streams = [
            io.TextIOWrapper(_Stream(number, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
            for number in (1, 2)
        ]
        sys.stdout, sys.stderr = self._streams

    def _read(self, start: int, size: int) -> bytes:
        os.lseek(self._reader, start, os.SEEK_SET)
        return os.read(self._reader, size)

    def so_far(self) -> list[tuple[int, bytes]]:
        """Notes for the output since the last call, as far as it is within the first half. Hold the lock."""
        size = os.lseek(self._reader, 0, os.SEEK_END)
        if size == self._read_to:
            return []
        half, start = self.limit // 2, self._read_to if size > self._read_to else 0  # `> /dev/stdout` empties it
        head = self._read(start, min(size - start, max(half - self._kept, 0)))
        self._kept += len(head)
        if beyond := size - start - len(head):
            self._cut += beyond
            self._tail = (self._tail + self._read(size - min(beyond, half), min(beyond, half)))[-half:]
        self._read_to = size
        self._freed_to = min(self._freed_to, start - start % RESTART_SIZE)
        if size - self._freed_to > RESTART_SIZE:
            self._free_what_was_read()
        self._note_position()
        text = self._decoder.decode(head)
        return [(OUTPUT, text.encode())] if text else []

    def _free_what_was_read(self) -> None:
        """By making a hole of it. Emptying the file would drop what a step has written since it was read."""
        end = self._read_to - self._read_to % RESTART_SIZE
        with contextlib.suppress(OSError, ValueError):
            if sys.platform == "linux":
                with mmap.mmap(self._reader, end - self._freed_to, offset=self._freed_to) as part:
                    part.madvise(mmap.MADV_REMOVE)
                self._freed_to = end
        if end - self._freed_to > LARGEST_FILE:
            self._restart()

    def _restart(self) -> None:
        os.ftruncate(self._writer, 0)
        self._read_to = self._freed_to = 0

    def _note_position(self) -> None:
        os.lseek(self._position, 0, os.SEEK_SET)
        os.write(self._position, self._read_to.to_bytes(8))

    def finish(self) -> list[tuple[int, bytes]]:
        """The rest of a step's output. Hold the lock."""
        out, err = self._streams
        try:
            intact = sys.stdout is out and sys.stderr is err and not (out.closed or err.closed)
        except ValueError:  # it was detached
            intact = False
        if intact:
            os.dup2(self._writer, 1)  # no dearer than looking whether the step closed or redirected them
            os.dup2(self._writer, 2)
        else:
            self.attach()
        notes = self.so_far()
        if self._kept:
            left_out = self._cut - len(self._tail)
            mark = f"\n[… {left_out:,} bytes of output left out …]\n" if left_out else ""
            if rest := mark + self._decoder.decode(self._tail, final=True):
                notes.append((OUTPUT, rest.encode()))
            self._begin()
            if self._read_to > RESTART_SIZE:
                self._restart()
                self._note_position()
        if _Stream.has_dropped:
            _Stream.has_dropped = False
            notes.append((OUTPUT, "\n[… output left out: the worker's temporary folder is full …]\n".encode()))
            self._restart()
            self._note_position()
        return notes
