"""What a task knows about the call that it is in: `self.request`."""

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Final, Generic, NoReturn, TypeVar, cast

from nbtasks.canvas import Canvas
from nbtasks.canvas.stored import rest_of_chain
from nbtasks.codec.notes import Progress
from nbtasks.codec.values import HEADERS, Codec
from nbtasks.core import current
from nbtasks.core.calls import Call, read_call
from nbtasks.core.completion import names_without
from nbtasks.core.ids import step_id
from nbtasks.core.plan import NO_STEP, TRANSIENT
from nbtasks.core.run_context import RunContext, read_context
from nbtasks.exceptions import CanvasError, ConfigurationError, Retry
from nbtasks.results.connection import Connection
from nbtasks.store.records import PROGRESS, Claim

if TYPE_CHECKING:
    from nbtasks.tasks.recorder import Recorder
    from nbtasks.tasks.task import Task

T = TypeVar("T")
CHAIN_IS_FIXED = "What follows a step cannot be changed: the run's plan is fixed. To stop it, raise Ignore()."
_NO_ARGUMENTS: Final[tuple[tuple[Any, ...], Mapping[str, Any]]] = (), {}
_INTERNAL: Final = ("app", "attempt", "definition", "entered", "outer", "take_changes_from")


def pack_headers(headers: dict[str, Any], codec: Codec) -> dict[str, Any] | str:
    """As a `Call` holds them."""
    return codec.encrypt(HEADERS, json.dumps(headers).encode()).hex() if codec.cipher else headers


def unpack_headers(call: Call, codec: Codec) -> dict[str, Any] | None:
    if isinstance(call.headers, str):
        return dict(json.loads(codec.decrypt(HEADERS, bytes.fromhex(call.headers))))
    return copy.deepcopy(call.headers)


class Attempt:
    """One try at a step, with what its task leaves for the worker to save."""

    __slots__ = (
        "additions",
        "arguments",
        "call",
        "claim",
        "connection",
        "displayed",
        "holder",
        "is_expected",
        "load_task",
        "notes",
        "own_state",
        "progress",
        "recorder",
        "retry",
        "wait",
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
        self.arguments: tuple[tuple[Any, ...], Mapping[str, Any]] = _NO_ARGUMENTS  # as they were loaded
        self.own_state: Progress | None = None  # from the last `update_state`
        self.retry: Retry | None = None  # it ends in this, even if the task does not let it pass
        self.wait: Callable[[Any], Any] | None = None  # runs a coroutine for `step.wrapping`
        self.is_expected = False  # it has failed with one of its task's `throws`

    @property
    def codec(self) -> Codec:
        """For what the step stores."""
        return self.connection.codec.for_reply(self.claim.args)

    @property
    def context(self) -> RunContext:
        return read_context(self.claim.context)

    def headers(self) -> dict[str, Any] | None:
        return unpack_headers(self.call, self.connection.codec)

    def take_notes(self) -> list[tuple[int, bytes]]:
        """The notes and the progress that are not saved yet. The step's thread may be adding more."""
        notes = [self.notes.pop(0) for _ in range(len(self.notes))]
        if self.recorder:
            notes += self.recorder.store_or_hand_over()
        latest, self.progress = self.progress, None
        if latest:
            notes.append((PROGRESS, latest.pack(self.codec)))
        return notes


class _Field(Generic[T]):
    """What a step's attempt says. It can be set only outside a step, as a test does."""

    def __init__(self, read: Callable[["Request"], T]) -> None:
        self.__func__ = read
        self.__doc__ = read.__doc__
        self._name = read.__name__

    def __get__(self, request: "Request | None", owner: type) -> T:
        if request is None:
            return cast(T, self)
        if self._name in vars(request):
            return cast(T, vars(request)[self._name])
        return self.__func__(request)

    def __set__(self, request: "Request", value: T) -> None:
        if request.attempt and self._name != "headers":
            raise ConfigurationError(
                f"A step cannot change request.{self._name}, only its args, kwargs, headers and names of your own. "
                "retry() takes the options of the next attempt."
            )
        vars(request)[self._name] = value


def _refuse_change(request: "Request", value: Any) -> NoReturn:
    raise CanvasError(CHAIN_IS_FIXED)


class Request:
    """The call that a task is in: `self.request`. It has the call's `task`, `args` and `kwargs`.

    Each of its headers is an attribute too. Outside a step, and in a task that is called as a function, it has no id.

    Example:
        >>> @app.task(bind=True)
        ... def probe(self):
        ...     return self.request.args
        >>> probe.delay().get()
        ()
    """

    app: Any = None
    definition: "Task[Any, Any] | None" = None  # the task itself, once it is loaded
    entered = True  # False until an overridden `Task.__call__` has reached the task's function
    _chain: list[dict[str, Any]] | None = None
    callbacks = errbacks = chord = property(fset=_refuse_change)  # Celery's tasks clear these to stop a workflow

    def __init__(self, task: str, args: Any = (), kwargs: Any = None, attempt: Attempt | None = None) -> None:
        self.task = task
        self.args: tuple[Any, ...] = args
        self.kwargs: dict[str, Any] = kwargs or {}
        self.attempt = attempt
        self.outer = current_request()

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute or a header by its name.

        Args:
            name: Its name.
            default: What to return if there is none.

        Example:
            >>> add.request.get("retries")
            0
        """
        if name in _INTERNAL:
            return (self.headers or {}).get(name, default)
        return getattr(self, name, default)

    def __getattr__(self, name: str) -> Any:
        if name in ("shadow", "argsrepr", "kwargsrepr"):  # as it was sent
            return getattr(self.attempt.call, name) if self.attempt else None
        headers = {} if name.startswith("__") else self.headers or {}
        if name not in headers:
            raise AttributeError(f"The request has no attribute or header {name!r}.")
        return headers[name]

    def update(self, values: Any = (), /, **more: Any) -> None:
        """Set attributes, for hooks and the task to read. A retry keeps changed `args`, `kwargs` and `headers`.

        Args:
            values: A dict, or pairs of a name and a value.
            **more: The same by keyword.

        Example:
            >>> @app.task(bind=True)
            ... def probe(self):
            ...     self.request.update(tenant="acme")
            ...     return self.request.tenant
            >>> probe.delay().get()
            'acme'
        """
        for name, value in dict(values, **more).items():
            if name in _INTERNAL or (name == "task" and value != self.task):
                raise ConfigurationError(f"request.{name} belongs to nbtasks. Use another name.")
            setattr(self, name, value)

    def take_changes_from(self, other: "Request") -> None:
        for name, value in vars(other).items():
            vars(self).setdefault(name, value)

    @_Field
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

    @_Field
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

    @_Field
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

    @_Field
    def retries(self) -> int:
        """How many times the step has been retried.

        Example:
            >>> @app.task(bind=True)
            ... def probe(self):
            ...     return self.request.retries
            >>> probe.delay().get()
            0
        """
        return self.attempt.claim.retries - self.attempt.call.requeues if self.attempt else 0

    @_Field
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

    @_Field
    def headers(self) -> dict[str, Any] | None:
        """The `headers` that the step was sent with.

        Example:
            >>> @app.task(bind=True)
            ... def probe(self):
            ...     return self.request.headers
            >>> probe.apply_async(headers={"user": "ada"}).get()
            {'user': 'ada'}
        """
        if self.attempt:
            self.headers = self.attempt.headers()  # kept, so that a change to them lasts
            return self.headers
        return None

    @_Field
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
            "redelivered": claim.losses > 0 or call.requeues > 0,
        }

    def _id_of(self, number: int) -> str | None:
        if not self.attempt or number == NO_STEP:
            return None
        run = self.attempt.claim.run
        [record] = self.attempt.connection.store.records(run, [number])
        return step_id(run, number, read_call(record.call).id)

    @_Field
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

    @_Field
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

    @_Field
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

    @_Field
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

    @_Field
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

    @_Field
    def eta(self) -> str | None:
        """When a countdown, an eta or a retry let the step start, in ISO 8601; or None.

        Example:
            >>> probe = app.task(lambda self: self.request.eta, bind=True)
            >>> probe.apply_async(eta="2020-01-01T12:00+00:00").get()
            '20...'
        """
        attempt = self.attempt
        if not (attempt and (attempt.call.delayed or self.retries)):
            return None
        [record] = attempt.connection.store.records(attempt.claim.run, [attempt.claim.number])
        return datetime.fromtimestamp(record.due, UTC).isoformat()

    def _limit(self, name: str) -> float | None:
        if not self.attempt:
            return None
        sent: float | None = getattr(self.attempt.call, name)
        return (getattr(self.definition, name, None) if sent is None else sent) or None

    @_Field
    def time_limit(self) -> float | None:
        """The step's hard limit in seconds, from its send, its task or the settings; or None.

        Example:
            >>> @app.task(bind=True, time_limit="1min")
            ... def probe(self):
            ...     return self.request.time_limit
            >>> probe.delay().get()
            60.0
        """
        return self._limit("time_limit")

    @_Field
    def soft_time_limit(self) -> float | None:
        """The step's soft limit in seconds, or None.

        Example:
            >>> print(add.request.soft_time_limit)
            None
        """
        return self._limit("soft_time_limit")

    @_Field
    def timelimit(self) -> list[float | None] | None:
        """The hard limit and the soft one. None outside a step.

        Example:
            >>> @app.task(bind=True, time_limit="1min")
            ... def probe(self):
            ...     return self.request.timelimit
            >>> probe.delay().get()
            [60.0, None]
        """
        return [self.time_limit, self.soft_time_limit] if self.attempt else None

    @_Field
    def correlation_id(self) -> str | None:
        """The same as `id`.

        Example:
            >>> add.request.correlation_id == add.request.id
            True
        """
        return self.id

    @_Field
    def ignore_result(self) -> bool:
        """Whether the step's result is not kept.

        Example:
            >>> add.request.ignore_result
            False
        """
        return bool(self.attempt and self.attempt.claim.flags & TRANSIENT)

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
        return names_without(self, *_INTERNAL, "callbacks", "errbacks", "chord")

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
