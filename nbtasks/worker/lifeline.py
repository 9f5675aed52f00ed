"""An executor's descendants end when it does, and all of them end when its supervisor does.

They are one process group or, on Windows, one job object.
"""

import contextlib
import os
import signal
from typing import Any, Final, NoReturn

HAS_PROCESS_GROUPS: Final = hasattr(os, "killpg")


class ProcessGroup:
    """In the supervisor: an executor with all that it starts."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._job = None if HAS_PROCESS_GROUPS else _job_with(pid)

    def kill(self) -> None:
        if self._job is not None:
            self._job.Close()
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)


def _job_with(pid: int) -> Any:
    """Windows kills a job's processes when its handle is closed, as it is when the supervisor dies."""
    import win32api
    import win32con
    import win32job

    job = win32job.CreateJobObject(None, "")
    limits = win32job.QueryInformationJobObject(job, win32job.JobObjectExtendedLimitInformation)
    limits["BasicLimitInformation"]["LimitFlags"] |= win32job.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
    win32job.SetInformationJobObject(job, win32job.JobObjectExtendedLimitInformation, limits)
    with contextlib.suppress(win32api.error):  # it has died already, which the supervisor will notice
        process = win32api.OpenProcess(win32con.PROCESS_SET_QUOTA | win32con.PROCESS_TERMINATE, False, pid)
        win32job.AssignProcessToJobObject(job, process)
    return job


def die_when_closed(pipe: int) -> None:
    """In the executor: have Linux kill its group when the supervisor's end of this pipe closes.

    Elsewhere a thread calls `die_with_group`, which it cannot do while a step holds the GIL.
    """
    try:
        from fcntl import F_SETFL, F_SETOWN, F_SETSIG, fcntl
    except ImportError:
        return
    fcntl(pipe, F_SETOWN, -os.getpid())
    fcntl(pipe, F_SETSIG, signal.SIGKILL)
    fcntl(pipe, F_SETFL, os.O_ASYNC)


def die_with_group() -> NoReturn:
    """In the executor, once its supervisor is gone."""
    if HAS_PROCESS_GROUPS:
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def silence(descriptor: int) -> None:
    """Let go of an inherited standard error: whoever reads it waits until every process has."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor, os.get_inheritable(descriptor))
