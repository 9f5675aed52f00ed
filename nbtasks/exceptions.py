"""Every error that nbtasks raises, under one base class."""

import builtins
from collections.abc import Iterable
from typing import Any


class NbtasksError(Exception):
    """The base of all errors from nbtasks."""


class ConfigurationError(NbtasksError, ValueError):
    """A setting or an option is unknown, or its value cannot be used."""


class CanvasError(NbtasksError, TypeError):
    """A canvas cannot be built or sent as it is written."""


class RoutingError(NbtasksError, ValueError):
    """A route reaches no queue."""


class LimitExceededError(NbtasksError, ValueError):
    """A run or a value is past one of the stated limits."""


class DuplicateIdError(NbtasksError, ValueError):
    """A fixed id (`freeze`, `task_id`) was used twice."""


class EncodeError(NbtasksError, TypeError):
    """A value or a task's code cannot travel."""


class DecodeError(NbtasksError):
    """Stored data cannot be loaded in this process."""


class TrustError(DecodeError):
    """A pickle is unsigned, or signed with another secret."""


class StoreError(NbtasksError):
    """The store refuses to be used as it is set up."""


class StoreUnavailableError(StoreError):
    """The store cannot be reached or written for now. The same call is safe to repeat."""


class NotRegistered(NbtasksError, KeyError):
    """No task has this name."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would put the sentence in quotes


class TimeoutError(NbtasksError, builtins.TimeoutError):
    """A wait ran out of time. The run goes on."""


class UnknownResultError(NbtasksError, LookupError):
    """The store has no run or step with this id."""


class NotSentError(NbtasksError):
    """The run waits for a commit, or a rollback dropped it."""


class RunInterruptedError(NbtasksError):
    """The process whose workers were running this run has ended."""


class ResumeError(NbtasksError):
    """A run cannot be resumed as asked."""


class BlockingInTaskError(NbtasksError, RuntimeError):
    """A task waited for another, which can deadlock the workers."""


class ChordError(NbtasksError):
    """A chord's body did not run because members of its header failed."""

    failures: list[str]  # their ids


class TaskRevokedError(NbtasksError):
    """The step was cancelled, or expired before it started."""


class WorkerLostError(NbtasksError):
    """The process that ran the step died."""


class MaxRetriesExceededError(NbtasksError):
    """`retry()` was called with no retries left and no exception to raise."""


class SoftTimeLimitExceeded(NbtasksError):
    """Raised inside a task that passed its `soft_time_limit`, so that it can clean up."""


class TimeLimitExceeded(NbtasksError):
    """The step passed its `time_limit`, and its process was killed."""


class RemoteError(NbtasksError):
    """Stands in for a task's exception that cannot be rebuilt in this process."""


class TaskPredicate(NbtasksError):
    """Raised inside a task to tell its worker how the attempt ends."""


class Retry(TaskPredicate):
    """Raised by `Task.retry`: run this step again in `when` seconds."""

    def __init__(
        self, message: str = "", exc: BaseException | None = None, when: float = 0, changes: Any = None
    ) -> None:
        super().__init__(message)
        self.exc = exc
        self.when = when
        self.changes = changes  # to the step's options, `args` and `kwargs`

    @property
    def reason(self) -> BaseException:
        return self if self.exc is None else self.exc


class Replace(TaskPredicate):
    """Raised by `Task.replace`: a canvas takes this step's place."""

    def __init__(self, canvas: Any) -> None:
        super().__init__()
        self.canvas = canvas


def suggestion(name: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """The sentence ` Did you mean 'x'?` for the nearest known name, or nothing."""
    import difflib

    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=likeness)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
