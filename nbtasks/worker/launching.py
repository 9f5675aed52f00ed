"""Starting an executor's process. This imports little, so that a new supervisor can do it first."""

import contextlib
import os
from collections.abc import Mapping
from typing import NamedTuple

from nbtasks.local import spawning
from nbtasks.worker import scratch
from nbtasks.worker.lifeline import ProcessGroup


class Handles(NamedTuple):
    """What an executor inherits."""

    journal: int
    output_position: int  # the journal again, for the thread that reports output
    output_reader: int
    output_writer: int
    lifeline: int  # a pipe whose other end only the supervisor has


class ExecutorProcess:
    """It imports what it needs, and then waits to be told what it is for.

    `journal` and `output` are the supervisor's descriptors of the files that they share.
    With one `hash_seed`, executors all go through a set of strings in one order.
    """

    def __init__(self, environment: Mapping[str, str] | None = None, hash_seed: str = "0") -> None:
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            self.journal, journal, output_position = scratch.open_journal()
            ours.callback(os.close, self.journal)
            theirs.callback(os.close, journal)
            theirs.callback(os.close, output_position)

            self.output, output_reader, output_writer = scratch.open_output()
            ours.callback(os.close, self.output)
            theirs.callback(os.close, output_reader)
            theirs.callback(os.close, output_writer)

            lifeline, our_end = os.pipe()
            ours.callback(os.close, our_end)
            theirs.callback(os.close, lifeline)

            inherited = journal, output_position, output_reader, output_writer, lifeline
            self.handles = Handles(*map(spawning.handle_of, inherited))
            environment = {"PYTHONHASHSEED": hash_seed, **(os.environ if environment is None else environment)}
            self.process = spawning.start("nbtasks.worker.executor", environment, self.handles)
            self.group = ProcessGroup(self.process.pid)
            self._opened = ours.pop_all()

    def close(self) -> None:
        """Once it has ended, and its files have been read."""
        self._opened.close()
