"""One task that is tiny for a number, and misbehaves for the name of a function here."""

import ctypes
import os
import resource
import signal
import sys
import threading
import time

from nbtasks import shared_task


@shared_task(name="mostly_tiny")
def mostly_tiny(what):
    return globals()[what]() if isinstance(what, str) else what


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def sys_exit():
    sys.exit(3)


def os_exit():
    os._exit(3)


def os_exit_0():
    os._exit(0)


def interrupt():
    raise KeyboardInterrupt


def exhaust_memory():
    import psutil

    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (64 << 20), before[1]))
    hoard = []
    try:
        while True:
            hoard.append(bytearray(1 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def be_killed_for_memory():
    os.kill(os.getpid(), signal.SIGKILL)


def recurse():
    return recurse()


def read_stdin():
    return input()


def fork():
    """Each child leaves the task in another way, and none may go on as an executor."""
    codes = []
    for leave in (lambda: "child"), sys_exit, recurse:
        if not (child := os.fork()):
            return leave()
        codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    return codes


def close_stdout():
    sys.stdout.close()
    os.close(1)
    os.close(2)


def detach_stdout():
    sys.stdout.detach()


def silence_stdout():
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def close_everything():
    os.closerange(0, 1024)


def print_without_end():
    while True:
        print("x" * 10_000)


def print_until_room_is_made():
    """Says how much it printed, once the file behind its output takes less room than that."""
    count = 0
    while count < 40 or os.fstat(1).st_blocks * 512 > 20 << 20:
        count += 1
        print("x" * ((1 << 20) - 1))
        time.sleep(0.001 if count < 40 else 0.05)
    print("the end")
    return count << 20


def return_a_lock():
    return threading.Lock()


def return_too_much():
    return bytes(2 << 20)


class Unpicklable(Exception):
    def __reduce__(self):
        sys.exit("not even that")


class Unprintable(Exception):
    __notes__ = 5

    def __str__(self):
        raise SystemExit

    __repr__ = __str__


def raise_unpicklable():
    raise Unpicklable("it went wrong")


def raise_unprintable():
    raise Unprintable


def raise_surrogates():
    raise ValueError("half a pair: \ud800")


@shared_task(name="hold_the_gil")
def hold_the_gil(marker):
    with open(marker, "w") as file:
        file.write(str(os.getpid()))
    ctypes.PyDLL(None).sleep(120)
