"""The supervisor process of an app's local workers.

It ends when its parent does, however that ends, unless it has detached runs to finish.
"""

import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any, Final

from nbtasks.exceptions import StoreError, StoreUnavailableError
from nbtasks.local import processes
from nbtasks.worker.launching import ExecutorProcess
from nbtasks.worker.supervising.outliving import finish_detached_runs
from nbtasks.worker.supervising.supervisor import Supervisor

LONGEST_MESSAGE: Final = 2000  # it has to fit in the pipe, which the parent reads only after this process has ended


def _listen(supervisor: Supervisor, commands: Iterator[Any], is_alone: threading.Event) -> None:
    for command, *details in commands:
        if command == "stop":
            break
        if command == "limits":
            supervisor.soon(supervisor.set_limits, *details)
            continue
        supervisor.soon(supervisor.learn if command == "environment" else supervisor.resize, *details)
    is_alone.set()


def _watch_parent(supervisor: Supervisor, is_alone: threading.Event) -> None:
    """The pipe stays open after the parent's death if it had forked a child."""
    parent = os.getppid()
    while os.getppid() == parent and not is_alone.wait(0.5):
        pass
    try:
        finish_detached_runs(supervisor, lambda: _tell_parent(processes.STAYING))
    finally:
        supervisor.soon(supervisor.stop, True)


def _obey(supervisor: Supervisor, order: dict[str, Any]) -> None:
    from nbtasks.worker.supervising.commands import obey

    obey(supervisor, order)


def _tell_parent(data: bytes) -> None:
    with contextlib.suppress(OSError):  # it has died
        os.write(1, data)


def serve(spare: ExecutorProcess | None) -> None:
    """It ends with `os._exit`, since a thread is still blocked on standard input."""
    try:
        _supervise(spare)
    except StoreUnavailableError:  # as it starts: the parent tries again
        raise
    except StoreError as error:
        _tell_parent(processes.STORE_ERROR + str(error).encode(errors="replace")[:LONGEST_MESSAGE])
        os._exit(1)
    os._exit(0)


def _supervise(spare: ExecutorProcess | None) -> None:
    commands = processes.messages(sys.stdin.buffer)
    config, environments = next(commands, None) or sys.exit()
    logging.basicConfig(format="nbtasks: %(message)s", level=logging.ERROR)  # this lands in the user's cell
    supervisor = Supervisor(config, _obey)
    supervisor.spare = spare
    for known in environments.items():
        supervisor.learn(*known)
    signal.signal(signal.SIGTERM, lambda *_: supervisor.soon(supervisor.stop, True))
    is_alone = threading.Event()
    threading.Thread(target=_listen, args=(supervisor, commands, is_alone), daemon=True).start()
    threading.Thread(target=_watch_parent, args=(supervisor, is_alone), daemon=True).start()
    _tell_parent(processes.GREETING)
    supervisor.run()
