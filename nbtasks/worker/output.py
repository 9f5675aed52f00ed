"""What a step prints.

An executor's standard output and error are one file, which also catches C code and child processes, and
never blocks them. The journal says how far it has been read, so that the supervisor can save the
last words of an executor that dies.

Where steps share an executor, what Python code prints goes to the `OwnOutput` of the step whose context it is in.
"""

import codecs
import contextlib
import errno
import io
import mmap
import os
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Final

RESTART_SIZE: Final = 1 << 23
LARGEST_FILE: Final = 1 << 30  # where the file system cannot have holes
_Decoder: Final = codecs.getincrementaldecoder("utf-8")


def unread(descriptor: int, position: int, limit: int) -> str:
    """In the supervisor: the last `limit` bytes of what a dead executor's output has from `position` on."""
    try:
        os.lseek(descriptor, max(position, os.fstat(descriptor).st_size - limit), os.SEEK_SET)
        return os.read(descriptor, limit).decode(errors="replace")
    except OSError:
        return ""


class OwnOutput:
    """Keeps the first and the last `limit // 2` bytes of one step's output, in memory."""

    def __init__(self, limit: int) -> None:
        self.pid: int | None = os.getpid()  # of the process whose writes it takes, until it is finished
        self._half = limit // 2
        self._lock = threading.RLock()
        self._head = bytearray()  # not yet taken
        self._tail = bytearray()
        self._size = 0
        self._decoder = _Decoder("replace")

    def write(self, data: Any) -> int:
        data = bytes(data)
        with self._lock:
            room = max(self._half - self._size, 0)
            self._size += len(data)
            self._head += data[:room]
            self._tail += data[room:]
            del self._tail[: max(len(self._tail) - self._half, 0)]
        return len(data)

    def so_far(self) -> str:
        """The output since the last call, as far as it is within the first half."""
        if not self._head:
            return ""
        with self._lock:
            head, self._head = self._head, bytearray()
            return self._decoder.decode(head)

    def finish(self) -> str:
        self.pid = None
        with self._lock:
            text = self.so_far() + _left_out(self._size - self._half - len(self._tail))
            return text + self._decoder.decode(self._tail, final=True)


own_output: Final[ContextVar[OwnOutput | None]] = ContextVar("nbtasks_output", default=None)


def _left_out(size: int) -> str:
    return f"\n[… {size:,} bytes of output left out …]\n" if size > 0 else ""


class _Stream(io.FileIO):
    """A step does not fail because its output finds no room."""

    has_dropped = False

    def write(self, data: Any) -> int:
        own = own_output.get()
        if own and own.pid == os.getpid():
            return own.write(data)
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            _Stream.has_dropped = True
            return len(data)


def _text_stream(descriptor: int) -> io.TextIOWrapper:
    raw = _Stream(descriptor, "w", closefd=False)
    return io.TextIOWrapper(raw, "utf-8", "backslashreplace", newline="\n", write_through=True)


class Capture:
    """Keeps the first and the last `limit // 2` bytes of each step's output."""

    def __init__(self, reader: int, writer: int, note_position: Callable[[int], None], limit: int) -> None:
        self.limit = limit
        self.lock = threading.Lock()
        self._reader = reader
        self._writer = writer
        self._note_position = note_position
        self._read_to = self._freed_to = 0
        self._begin()
        self.attach()

    def _begin(self) -> None:
        self._kept = self._cut = 0
        self._tail = b""
        self._decoder = _Decoder("replace")

    def attach(self) -> None:
        """Point the standard streams at the file; again after a step has closed or replaced them."""
        os.dup2(self._writer, 1)
        os.dup2(self._writer, 2)
        self._streams = _text_stream(1), _text_stream(2)
        sys.stdout, sys.stderr = self._streams

    def _read(self, start: int, size: int) -> bytes:
        os.lseek(self._reader, start, os.SEEK_SET)
        return os.read(self._reader, size)

    def so_far(self) -> str:
        """The output since the last call, as far as it is within the first half. Hold the lock."""
        size = os.lseek(self._reader, 0, os.SEEK_END)
        if size == self._read_to:
            return ""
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
        self._note_position(self._read_to)
        return self._decoder.decode(head)

    def has_news(self) -> bool:
        return os.fstat(self._reader).st_size != self._read_to

    def drain(self) -> str:
        """All output since the last call, while steps go on. Hold the lock."""
        text = self.so_far() + _left_out(self._cut - len(self._tail)) + self._decoder.decode(self._tail, final=True)
        self._begin()
        return text

    def _free_what_was_read(self) -> None:
        """By making a hole of it. Emptying the file would drop what a step has written since it was read."""
        end = self._read_to - self._read_to % RESTART_SIZE
        with contextlib.suppress(OSError, ValueError):
            if hasattr(mmap, "MADV_REMOVE"):
                with mmap.mmap(self._reader, end - self._freed_to, offset=self._freed_to) as part:
                    part.madvise(mmap.MADV_REMOVE)
                self._freed_to = end
        if end - self._freed_to > LARGEST_FILE:
            self._restart()

    def _restart(self) -> None:
        os.ftruncate(self._writer, 0)
        os.lseek(self._writer, 0, os.SEEK_SET)  # on Windows, child processes write here and do not append
        self._read_to = self._freed_to = 0
        self._note_position(0)

    def is_attached(self) -> bool:
        """False once a step has closed or replaced `sys.stdout` or `sys.stderr`."""
        out, err = self._streams
        try:
            return sys.stdout is out and sys.stderr is err and not (out.closed or err.closed)
        except ValueError:  # its buffer was detached
            return False

    def finish(self) -> str:
        """The rest of a step's output. Hold the lock."""
        if self.is_attached():
            os.dup2(self._writer, 1)  # no dearer than looking whether the step closed or redirected them
            os.dup2(self._writer, 2)
        else:
            self.attach()
        text = self.so_far()
        if self._kept:
            text += _left_out(self._cut - len(self._tail)) + self._decoder.decode(self._tail, final=True)
            self._begin()
            if self._read_to > RESTART_SIZE:
                self._restart()
        if _Stream.has_dropped:
            _Stream.has_dropped = False
            text += "\n[… output left out: the worker's temporary folder is full …]\n"
            self._restart()
        return text
