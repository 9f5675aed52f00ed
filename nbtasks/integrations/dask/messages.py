"""What a sender and a Dask worker send each other.

A worker may have no route to the sender, so all of it goes through the scheduler. Each side reads a Dask queue of its
own. What needs no answer and is small goes as a Dask event instead, which costs far less.
"""

import functools
import importlib.metadata
from typing import Final, NamedTuple

from nbtasks.codec.pickling import PYTHON
from nbtasks.store.records import Claim
from nbtasks.store.relay import Reply, Request

PIECE_SIZE: Final = 8 << 20  # bytes; anything larger crosses in pieces, so that the scheduler never holds it whole
MOST_WAITING: Final = 16  # entries of the sender's queue


@functools.cache
def versions() -> str:
    """Both sides need the same, since code and these messages travel as pickles."""
    return f"{PYTHON} with nbtasks {importlib.metadata.version('nbtasks')}"


class Sender(NamedTuple):
    """What a worker has to know of the process whose steps it runs."""

    name: str  # of its Dask queue, and of the topic of its events
    app: str
    owner: str
    max_value_size: int
    keep_success: float
    max_tasks_per_child: int | None


class Assignment(NamedTuple):
    """The argument of a Dask task."""

    sender: Sender
    job_id: str
    claim: Claim
    has_rate_limit: bool


class Start(NamedTuple):
    """One try at a job. Dask makes another if it loses the worker."""

    job_id: str
    id: str
    worker: str  # its Dask address
    host: str  # the name of the Dask queue that is read there


class Question(NamedTuple):
    """From a worker: a call of one of `Server.methods`, or else of the store's."""

    number: int
    request: Request


class Answer(NamedTuple):
    number: int
    reply: Reply


class Terminate(NamedTuple):
    job_id: str
    signum: int | None = None  # to send before the step is killed


class Close(NamedTuple):
    """The sender has let go of the cluster."""


Order = Terminate | Close
