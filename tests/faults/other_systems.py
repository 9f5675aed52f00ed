"""Makes a Linux Python lack what macOS or Windows lacks. The tests copy this file to a `sitecustomize`."""

import fcntl
import mmap
import os
import signal
import subprocess
import sys
import types

LINUX_ONLY = {
    os: ["memfd_create", "sched_getaffinity", "O_TMPFILE", "posix_fallocate"],
    fcntl: ["F_SETSIG"],
    mmap: ["MADV_REMOVE"],
}
POSIX_ONLY = {os: ["killpg", "pread", "pwrite"], signal: ["pthread_kill"]}
KILL_ON_JOB_CLOSE = 0x2000


class Job:
    """Stands in for a job object: a shell kills the process's group when the job's pipe closes."""

    limit_flags = 0

    def assign(self, pid):
        assert self.limit_flags & KILL_ON_JOB_CLOSE
        command = ["bash", "-c", f"read; kill -KILL -- -{pid}"]
        self.shell = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )

    def set_limits(self, kind, limits):
        self.limit_flags = limits["BasicLimitInformation"]["LimitFlags"]

    def Close(self):
        self.shell.communicate()


def remove(lacking):
    for module, names in lacking.items():
        for name in names:
            vars(module).pop(name, None)


def add_pywin32():
    sys.modules["win32con"] = types.SimpleNamespace(PROCESS_SET_QUOTA=0x100, PROCESS_TERMINATE=1)
    sys.modules["win32api"] = types.SimpleNamespace(error=OSError, OpenProcess=lambda access, inherit, pid: pid)
    sys.modules["win32job"] = types.SimpleNamespace(
        JobObjectExtendedLimitInformation=9,
        JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE=KILL_ON_JOB_CLOSE,
        CreateJobObject=lambda attributes, name: Job(),
        QueryInformationJobObject=lambda job, kind: {"BasicLimitInformation": {"LimitFlags": job.limit_flags}},
        SetInformationJobObject=Job.set_limits,
        AssignProcessToJobObject=Job.assign,
    )


if __name__ == "sitecustomize":
    remove(LINUX_ONLY)
    if os.environ["PRETENDED_SYSTEM"] == "Windows":
        remove(POSIX_ONLY)
        add_pywin32()
