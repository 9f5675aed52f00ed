"""What a task knows about the call that it is in: `self.request`."""

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Sized
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TypeVar, cast

from nbtasks.canvas import Canvas
from nbtasks.canvas.stored import rest_of_chain
from nbtasks.codec.notes import Progress
from nbtasks.codec.values import HEADERS, Codec
from nbtasks.core import current
from nbtasks.core.calls import Call, read_call
from nbtasks.core.completion import names_without
from nbtasks.core.ids import step_id
from nbtasks.core.plan import NO_STEP
from nbtasks.core.run_context import RunContext, read_context
from nbtasks.exceptions import CanvasError
from nbtasks.results.connection import Connection
from nbtasks.store.records import PROGRESS, Claim

if TYPE_CHECKING:
    from nbtasks.tasks.recorder import Recorder

T = TypeVar("T")
CHAIN_IS_FIXED = "request.chain cannot be changed: the run's plan is fixed. To stop what follows, raise an exception."


class Attempt:
    """One try at a step, with what its task leaves for the worker to save."""

    __slots__ = (
        "additions",
        "call",
        "claim",
        "connection",
        "displayed",
        "holder",
        "load_task",
        "notes",
        "progress",
        "recorder",
    )

    def __init__(self, connection: Connection, holder: str, claim: Claim, call: Call) -> None:
        self.connection = connection
        self.holder = holder
        self.claim = claim
        self.call = call
        self.displayed = 0  # bytes
        self.notes: list[tuple[int, bytes]] = []
        self.progress: Progress | None = None  # the latest, until it is saved
        self.recorder: Recorder | None = None  # made by the first `record()`
        self.load_task: Callable[[str, Call], Any] | None = None  # for the tasks that were sent along with its run
        self.additions: list[Canvas[Any]] = []  # from add_to_chord

    @property
    def codec(self) -> Codec:
        """For what the step stores."""
        return self.connection.codec.for_reply(self.claim.args)

    @property
    def context(self) -> RunContext:
        return read_context(self.claim.context)

    def headers(self) -> dict[str, Any] | None:
        headers = self.call.headers
        if isinstance(headers, str):
            headers = dict(json.loads(self.connection.codec.decrypt(HEADERS, bytes.fromhex(headers))))
        return copy.deepcopy(headers)

    def take_notes(self) -> list[tuple[int, bytes]]:
        """The notes and the progress that are not saved yet. The step's thread may be adding more."""
        notes = [self.notes.pop(0) for _ in range(len(self.notes))]
        if self.recorder:
            notes += self.recorder.store_or_hand_over()
        latest, self.progress = self.progress, None
        if latest:
            notes.append((PROGRESS, latest.pack(self.codec)))
        return notes


class Request:
    """The call that a task is in: `self.request`. It has the call's `task`, `args` and `kwargs`.

    Outside a step, and in a task that is called as a function, it has no id.

    Example:
        >>> @app.task(bind=True)
        ... def probe(self):
        ...     return self.request.args
        >>> probe.delay().get()
        ()
    """

    app: Any = None
    entered = True  # False until an overridden `Task.__call__` has reached the task's function
    _chain: list[dict[str, Any]] | None = None

    def __init__(self, task: str, args: Any = (), kwargs: Any = None, attempt: Attempt | None = None) -> None:
        self.task = task
        self.args: tuple[Any, ...] = args
        self.kwargs: dict[str, Any] = kwargs or {}
        self.attempt = attempt
        self.outer = current_request()

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute by its name.

        Args:
            name: The attribute's name.
            default: What to return if there is no such attribute.

        Example:
            >>> add.request.get("retries")
            0
        """
        return getattr(self, name, default)

    @property
    def called_directly(self) -> bool:
        """Whether the task was called as a function, and not as a step.

        Example:
            >>> @app.task(bind=True)
            ... def probe(self):
            ...     return self.request.called_directly
            >>> probe(), probe.delay().get()
            (True, False)
        """
        return self.attempt is None

    @property
    def is_eager(self) -> bool:
        """Whether the step runs in its sender's process, as under `apply()`.

        Example:
            >>> @app.task(bind=True)
            ... def probe(self):
            ...     return self.request.is_eager
            >>> probe.apply().get()
            True
        """
        return bool(self.attempt and self.attempt.connection.pool.is_eager)

    @property
    def id(self) -> str | None:
        """The step's id, which its handle has too.

        Example:
            >>> @app.task(bind=True)
            ... def probe(self):
            ...     return self.request.id
            >>> probe.apply_async(task_id="order-7").get()
            'order-7'
        """
        if not self.attempt:
            return None
        return step_id(self.attempt.claim.run, self.attempt.claim.number, self.attempt.call.id)

    @property
    def retries(self) -> int:
        """How many times the step has been retried.

        Example:
            >>> @app.task(bind=True)
            ... def probe(self):
            ...     return self.request.retries
            >>> probe.delay().get()
            0
        """
        return self.attempt.claim.retries if self.attempt else 0

    @property
    def hostname(self) -> str | None:
        """The worker that runs the step.

        Example:
            >>> @app.task(bind=True)
            ... def probe(self):
            ...     return self.request.hostname
            >>> isinstance(probe.delay().get(), str)
            True
        """
        return self.attempt.holder if self.attempt else None

    @property
    def headers(self) -> dict[str, Any] | None:
        """The `headers` that the step was sent with.

        Example:
            >>> @app.task(bind=True)
            ... def probe(self):
            ...     return self.request.headers
            >>> probe.apply_async(headers={"user": "ada"}).get()
            {'user': 'ada'}
        """
        return self.attempt.headers() if self.attempt else None

    @property
    def delivery_info(self) -> dict[str, Any] | None:
        """The step's `queue`, `exchange`, `routing_key`, `priority` and `redelivered`.

        Example:
            >>> @app.task(bind=True)
            ... def probe(self):
            ...     return self.request.delivery_info["queue"]
            >>> probe.apply_async(queue="mail").get()
            'mail'
        """
        if not self.attempt:
            return None
        claim = self.attempt.claim
        call = self.attempt.call
        return {
            "queue": claim.queue,
            "exchange": claim.queue if call.exchange is None else call.exchange,
            "routing_key": claim.queue if call.routing_key is None else call.routing_key,
            "priority": claim.priority,
            "redelivered": claim.losses > 0,
        }

    def _id_of(self, number: int) -> str | None:
        if not self.attempt or number == NO_STEP:
            return None
        run = self.attempt.claim.run
        [record] = self.attempt.connection.store.records(run, [number])
        return step_id(run, number, read_call(record.call).id)

    @property
    def root_id(self) -> str | None:
        """The id of the first step of the run that began it all.

        Example:
            >>> @app.task(bind=True)
            ... def probe(self):
            ...     return self.request.root_id == self.request.id
            >>> probe.delay().get()
            True
        """
        if not self.attempt:
            return None
        return self.attempt.context.root or self.attempt.claim.run

    @property
    def parent_id(self) -> str | None:
        """The id of the step before this one, or else of the step that sent this run.

        Example:
            >>> @app.task(bind=True)
            ... def probe(self):
            ...     return self.request.parent_id
            >>> (add.s(1, 2).set(task_id="first") | probe.si()).delay().get()
            'first'
        """
        if not self.attempt:
            return None
        return self._id_of(self.attempt.claim.source) or self.attempt.context.parent

    @property
    def group(self) -> str | None:
        """The id of the nearest group around the step.

        Example:
            >>> @app.task(bind=True)
            ... def probe(self):
            ...     return self.request.group
            >>> group(probe.s(), task_id="batch").delay().get()
            ['batch']
        """
        return self._id_of(self.attempt.call.join) if self.attempt else None

    @property
    def scheduled_at(self) -> datetime | None:
        """The tick of the schedule that sent this run, or None.

        Example:
            >>> @app.task(bind=True)
            ... def probe(self):
            ...     return self.request.scheduled_at
            >>> probe.delay().get() is None
            True
        """
        tick = self.attempt and self.attempt.context.scheduled_at
        return datetime.fromisoformat(tick) if tick else None

    @property
    def expires(self) -> datetime | None:
        """The time past which the step would not have started, or None.

        Example:
            >>> @app.task(bind=True)
            ... def probe(self):
            ...     return self.request.expires is not None
            >>> probe.apply_async(expires="1h").get()
            True
        """
        moment = self.attempt and self.attempt.call.expires
        return datetime.fromtimestamp(moment, UTC) if moment else None

    @property
    def chain(self) -> list[dict[str, Any]] | None:
        """What follows in its chain, as Celery has it: dicts, with the next one last.

        Example:
            >>> @app.task(bind=True)
            ... def probe(self):
            ...     return self.request.chain[-1]["args"]
            >>> (probe.s() | add.s([5])).delay().parent.get()
            [[5]]
        """
        if not self.attempt:
            return None
        if self._chain is None:
            rest = rest_of_chain(self.attempt.connection.reader(self.attempt.claim.run), self.attempt.claim.number)
            self._chain = _FixedList(canvas.to_dict() for canvas in reversed(rest))
        return self._chain or None

    @chain.setter
    def chain(self, value: Any) -> None:
        raise CanvasError(CHAIN_IS_FIXED)

    def __reduce__(self) -> Any:
        names = ("id", "task", "args", "kwargs", "retries", "delivery_info", "root_id", "parent_id", "hostname")
        return dict, ([(name, getattr(self, name)) for name in names],)

    def __dir__(self) -> list[str]:
        return names_without(self, "app", "attempt", "entered", "outer")

    def __repr__(self) -> str:
        return f"<Request {self.task} {self.id or '(called directly)'}>"


class _FixedList(list[Any]):
    def _refuse(self, *args: Any) -> Any:
        raise CanvasError(CHAIN_IS_FIXED)

    append = extend = insert = pop = remove = clear = __setitem__ = __delitem__ = _refuse

    def __reduce__(self) -> Any:
        return list, (list(self),)


# An executor sets this, so that a thread which its step has started finds the step's request too.
request_of_process: Callable[[], Request | None] = lambda: None  # noqa: E731


def current_request() -> Request | None:
    """That of the innermost task that this code runs in, which may have been called as a function."""
    return cast("Request | None", current.request.get())


def running_request() -> Request | None:
    """That of the step that this code runs in, also from a task called inline or a thread that it started."""
    request: Any = current.request.get()
    while request and not request.attempt:
        request = request.outer
    return request or request_of_process()


def report_progress(done: float | None, total: float | None, label: str = "") -> None:
    request = running_request()
    if request and request.attempt:
        request.attempt.progress = Progress("PROGRESS", done, total, label)


def progress(items: Iterable[T], total: int | None = None, label: str = "") -> Iterator[T]:
    """Yield the items, and move this step's bar as they are used. Outside a step it only yields them.

    Args:
        items: An iterable.
        total: How many there are, if `items` has no length.
        label: Text to show beside the bar.

    Example:
        >>> @app.task
        ... def count(n):
        ...     return sum(progress(range(n), label="counting"))
        >>> count.delay(4).get()
        6
    """
    if total is None and isinstance(items, Sized):
        total = len(items)
    report_progress(0, total, label)
    for done, item in enumerate(items, 1):
        yield item
        report_progress(done, total, label)
