"""What an executor shares with its supervisor: three files, and on Linux a pipe that ties its life to theirs.

On Linux the files have no name, so that no cleaner can take them away and no kill leaves them behind. The two
that an executor cannot work without are in memory, where a full disk does not reach them.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from nbtasks import spawning


class Scratch:
    """Made by the supervisor. The executor gets a copy, and inherits `shared` under the same numbers."""

    def __init__(self) -> None:
        self.shared: list[int] = []
        self._lifeline = -1
        try:
            self.journal, self.position, self.output = self._file(False), self._file(False), self._file(True)
            if sys.platform == "linux":
                far_end, self._lifeline = os.pipe()
                self.shared.append(far_end)
        except OSError:
            self.close()
            raise

    def _file(self, on_disk: bool) -> Path:
        if sys.platform != "linux":
            os.makedirs(tempfile.gettempdir(), exist_ok=True)
            number, name = tempfile.mkstemp(prefix="nbtasks-worker-")
            os.close(number)
            return Path(name)
        try:
            with tempfile.TemporaryFile() if on_disk else open(os.memfd_create("nbtasks"), "rb") as file:
                self.shared.append(os.dup(file.fileno()))
        except OSError:
            if not on_disk:
                raise
            return self._file(False)
        return Path(f"/proc/self/fd/{self.shared[-1]}")

    def inherit(self) -> None:
        """In the executor. The system kills its process group when the supervisor's end of the pipe closes, which
        a thread could not do while a step holds the GIL."""
        if sys.platform == "linux":
            import fcntl

            for number in self.shared:
                os.set_inheritable(number, False)
            fcntl.fcntl(self.shared[-1], fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(self.shared[-1], fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(self.shared[-1], fcntl.F_SETFL, os.O_ASYNC)

    def remove_names(self) -> None:
        for path in () if sys.platform == "linux" else vars(self).values():
            with contextlib.suppress(OSError):
                if isinstance(path, Path):
                    path.unlink()

    def close(self) -> None:
        self.remove_names()
        for number in {*self.shared, self._lifeline} - {-1}:
            os.close(number)


Spawned = tuple[Scratch, "subprocess.Popen[bytes]"]


def spawn_executor(environment: Mapping[str, str] | None = None) -> Spawned:
    """It imports what it needs, and then waits to be told what it is for."""
    files = Scratch()
    try:
        return files, spawning.start("nbtasks.worker.executor", environment, files.shared)
    except BaseException:
        files.close()
        raise
