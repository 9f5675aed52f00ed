"""Handles on a run's steps. A handle holds no state of its own: all that it says comes from the store."""

import contextlib
from collections.abc import Generator, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, Generic, Self, TypeVar

from nbtasks.codec import json_values
from nbtasks.codec.errors import StoredError
from nbtasks.core import current, ids, plan
from nbtasks.core.calls import read_call
from nbtasks.core.plan import SUCCESS
from nbtasks.core.quantities import Duration, flag
from nbtasks.core.settings import checked
from nbtasks.exceptions import BlockingInTaskError
from nbtasks.results import detaching, revoking
from nbtasks.results.connection import Connection
from nbtasks.results.dependencies import predecessors
from nbtasks.results.nodes import has_members, number_at
from nbtasks.results.reference import Place, ResultApp, StepReference
from nbtasks.results.status import outcome_of, output_of, result_of, state_of, traceback_of
from nbtasks.results.waiting import Wait
from nbtasks.results.why import Explanation, explain
from nbtasks.store.records import ATTEMPT, CHILD, Run

R = TypeVar("R")


def reference_of(handle: "AsyncResult[Any]") -> StepReference:
    return handle._reference


def _class_for(flags: int, call: str) -> "type[AsyncResult[Any]]":
    if not has_members(flags, call):
        return AsyncResult
    from nbtasks.results.group import GroupResult  # it builds on this module

    return GroupResult


def handle_for(app: ResultApp, place: Place, flags: int, call: str) -> "AsyncResult[Any]":
    handle = _class_for(flags, call)(ids.step_id(place.run, place.number, read_call(call).id), app=app)
    handle._reference.place = place
    return handle


def handle_by_id(app: ResultApp, id: str) -> "AsyncResult[Any]":
    """A `GroupResult` if the store has a group of that id."""
    handle: AsyncResult[Any] = AsyncResult(id, app=app)
    with contextlib.suppress(LookupError):
        if handle._reference.has_place():
            record = handle._reference.record
            handle.__class__ = _class_for(record.flags, record.call)
    return handle


def handles_of_runs(app: ResultApp, connection: Connection, runs: Iterable[Run | None]) -> list["AsyncResult[Any]"]:
    """Without those that are not in the store, or have just expired."""
    places = [(run.id, run.head) for run in runs if run]
    heads = zip(places, connection.store.records_at(places), strict=True)
    return [handle_for(app, Place(connection, *place), head.flags, head.call) for place, head in heads if head]


class AsyncResult(current.Shown, Generic[R]):
    """A handle on one step. The one that a send returns stands for the whole run too.

    Args:
        id: The id of a run or a step.
        app: The app whose store has it. By default the current app.

    Example:
        >>> AsyncResult(add.delay(1, 2).id).get()
        3
    """

    def __init__(self, id: str, *, app: ResultApp | None = None) -> None:
        self.id = str(id)
        self.app: Any = app or current.current_app()
        self._reference = StepReference(self.id, self.app)

    @property
    def task_id(self) -> str:
        """Celery's other name for `id`.

        Example:
            >>> run = add.delay(1, 2)
            >>> run.task_id == run.id
            True
        """
        return self.id

    def _handles(self, numbers: Any) -> list["AsyncResult[Any]"]:
        connection, run, _ = self._reference.place
        return [
            handle_for(self.app, Place(connection, run, step.number), step.flags, step.call)
            for step in connection.store.records(run, numbers)
        ]

    def _notes(self, kind: int) -> list[bytes]:
        return [note.data for note in self._reference.reader.notes([self._reference.place.number]) if note.kind == kind]

    # State

    @property
    def state(self) -> str:
        """PENDING, STARTED, RETRY, SUCCESS, FAILURE, REVOKED, PRUNED, IGNORED, INTERRUPTED, UNKNOWN, or its own.

        A send on commit is IN_DOUBT if its sender was lost around the commit.

        Example:
            >>> run = add.delay(1, 2)
            >>> run.get()
            3
            >>> run.state
            'SUCCESS'
        """
        return state_of(self._reference)

    status = state

    @property
    def unsent(self) -> str | None:
        """Why a send on commit has not been made: it waits for the commit, or was rolled back. Otherwise None.

        Example:
            >>> add.delay(1, 2).unsent is None
            True
        """
        return self._reference.unsent

    def ready(self) -> bool:
        """Whether it has ended, in any way.

        Example:
            >>> run = add.delay(1, 2)
            >>> run.get()
            3
            >>> run.ready()
            True
        """
        record = self._reference.known_record()
        return self._reference.dropped or (record is not None and record.state >= SUCCESS)

    def successful(self) -> bool:
        """Whether it has ended with a value.

        Example:
            >>> run = add.delay(1, 2)
            >>> run.get()
            3
            >>> run.successful()
            True
        """
        record = self._reference.known_record()
        return record is not None and record.state == SUCCESS

    def failed(self) -> bool:
        """Whether it, or a step that it depends on, has failed.

        Example:
            >>> run = fail.delay()
            >>> error = run.get(propagate=False)
            >>> run.failed()
            True
        """
        return self.ready() and self.state == "FAILURE"

    @property
    def result(self) -> Any:
        """The value or the exception; before that, the last retry's error or what `update_state` was given.

        Example:
            >>> run = add.delay(1, 2)
            >>> run.get()
            3
            >>> run.result
            3
        """
        return result_of(self._reference)

    info = result

    @property
    def traceback(self) -> str | None:
        """The failure's traceback as text, or None.

        Example:
            >>> run = fail.delay()
            >>> error = run.get(propagate=False)
            >>> "in fail" in run.traceback
            True
        """
        return traceback_of(self._reference)

    @property
    def attempts(self) -> list[BaseException]:
        """The error of each attempt that was followed by another.

        Example:
            >>> run = add.delay(1, 2)
            >>> run.get()
            3
            >>> run.attempts
            []
        """
        return [StoredError(data, self._reference.reader.codec).exception() for data in self._notes(ATTEMPT)]

    @property
    def output(self) -> str:
        """What the step printed or logged. The handle that a send returned has that of the whole run.

        Example:
            >>> run = app.task(print).delay("hello")
            >>> run.get()
            >>> print(run.output, end="")
            hello
        """
        return output_of(self._reference)

    def why(self) -> Explanation:
        """Why the step's result came from the cache, or why it ran, and which files were watched.

        A group's handle sums up its members.

        Example:
            >>> cube = app.task(lambda x: x**3, name="cube", cache=True)
            >>> cube.delay(2).get()
            8
            >>> run = cube.delay(3)
            >>> run.get()
            27
            >>> run.why()
            It ran: the argument x changed.
            Watched: no files.
        """
        return explain(self._reference.reader, self._reference.record)

    @property
    def name(self) -> str | None:
        """The name of the step's task. A group has none.

        Example:
            >>> add.delay(1, 2).name == add.name
            True
        """
        return self._reference.record.task or None

    @property
    def args(self) -> tuple[Any, ...]:
        """The positional arguments that the step was sent with, without what the step before it gives.

        Example:
            >>> add.delay(1, y=2).args
            (1,)
        """
        return self._reference.reader.sent_arguments(self._reference.record)[0]

    @property
    def kwargs(self) -> dict[str, Any]:
        """The keyword arguments that the step was sent with.

        Example:
            >>> add.delay(1, y=2).kwargs
            {'y': 2}
        """
        return self._reference.reader.sent_arguments(self._reference.record)[1]

    @property
    def queue(self) -> str | None:
        """The queue that the step was routed to.

        Example:
            >>> add.apply_async((1, 2), queue="math").queue
            'math'
        """
        return self._reference.record.queue or None

    @property
    def worker(self) -> str | None:
        """The worker that has or had the step, or None.

        Example:
            >>> run = add.delay(1, 2)
            >>> run.get()
            3
            >>> run.worker is not None
            True
        """
        return self._reference.record.holder or None

    @property
    def retries(self) -> int:
        """How many times the step has been retried.

        Example:
            >>> run = add.delay(1, 2)
            >>> run.get()
            3
            >>> run.retries
            0
        """
        return self._reference.record.retries

    @property
    def date_done(self) -> datetime | None:
        """When it ended, in UTC, or None.

        Example:
            >>> run = add.delay(1, 2)
            >>> run.get()
            3
            >>> run.date_done.tzname()
            'UTC'
        """
        record = self._reference.known_record()
        return datetime.fromtimestamp(record.ended, UTC) if record and record.state >= SUCCESS else None

    # Waiting

    def get(
        self,
        timeout: Duration | None = None,
        propagate: bool = True,
        interval: Any = None,
        *,
        disable_sync_subtasks: bool = True,
    ) -> R:
        """Wait for the value, and return it. A timeout or an interrupt ends only the wait.

        Args:
            timeout: How long to wait before `TimeoutError`: seconds, or such as "5min". None is no limit.
            propagate: Whether a failure is raised, as the original exception. With False it is given as the value.
            interval: Ignored, since nothing polls.
            disable_sync_subtasks: With False, wait even inside a task, which can deadlock the workers.

        Example:
            >>> add.delay(1, 2).get(timeout=60)
            3
        """
        __tracebackhide__ = True
        if disable_sync_subtasks:
            self._refuse_in_task()
        with Wait(self, self._reference, timeout) as wait:
            stored = wait.until_ended()
        value, error = self._outcome(self._reference.reader, self._reference.place.number, stored, propagate)
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]

    wait = get

    _outcome = staticmethod(outcome_of)

    def _refuse_in_task(self) -> None:
        task = self._reference.app._engine.running_task()
        if task and not self._reference.applied:
            raise BlockingInTaskError(
                f"Task {task!r} waits for another task, which holds a worker and can deadlock them all. "
                "Hand over instead: `return self.replace(other.s(...) | rest.s())`."
            )

    def __await__(self) -> Generator[Any, None, R]:
        return self._get_later().__await__()

    async def _get_later(self) -> R:
        __tracebackhide__ = True
        self._refuse_in_task()
        with Wait(self, self._reference, None) as wait:
            stored = await wait.until_ended_later()
        value, error = self._outcome(self._reference.reader, self._reference.place.number, stored, True)
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]

    # Relatives

    @property
    def parent(self) -> "AsyncResult[Any] | None":
        """The step or group before it in its chain.

        Example:
            >>> (add.s(1, 2) | square.s()).delay().parent.get()
            3
        """
        source = self._reference.record.source
        return None if source == plan.NO_STEP else self._handles([source])[0]

    @property
    def children(self) -> list["AsyncResult[Any]"]:
        """The runs that this step sent.

        Example:
            >>> @app.task
            ... def sender():
            ...     square.delay(3)
            >>> run = sender.delay()
            >>> run.get()
            >>> [child.get() for child in run.children]
            [9]
        """
        connection = self._reference.place.connection
        sent = [run.decode() for run in self._notes(CHILD)]
        found = {
            reference_of(handle).place.run: handle
            for handle in handles_of_runs(self.app, connection, connection.store.runs_by_id(sent))
        }
        return [found.get(run) or AsyncResult(run, app=self.app) for run in sent]

    def collect(self, **options: Any) -> Iterator[tuple["AsyncResult[Any]", Any]]:
        """Yield (handle, value) for this step and then, as they are known, for all that descend from it.

        Args:
            **options: As for `get`.

        Example:
            >>> [value for handle, value in square.each([2, 3]).delay().collect()]
            [[4, 9], 4, 9]
        """
        handles: list[AsyncResult[Any]] = [self]
        for handle in handles:
            yield handle, handle.get(**options)
            handles += handle.children

    @property
    def graph(self) -> "ResultGraph":
        """Each step of the run, with those that it waits for.

        Example:
            >>> run = (add.s(1, 2) | square.s()).delay()
            >>> run.graph[run] == [run.parent]
            True
        """
        before = predecessors(self._reference.reader)
        handles = dict(zip(before, self._handles(list(before)), strict=True))
        return ResultGraph({handles[step]: [handles[other] for other in others] for step, others in before.items()})

    def to_graphviz(self) -> Any:
        """The run's drawing, as a `graphviz.Digraph`.

        Example:
            >>> "add" in add.delay(1, 2).to_graphviz().source
            True
        """
        return current.display().to_graphviz(self)

    def to_dataframe(self) -> Any:
        """A pandas DataFrame with a row for each step of the run.

        Example:
            >>> len((add.s(1, 2) | square.s()).delay().to_dataframe())
            2
        """
        return current.display().to_dataframe(self)

    def table(self) -> Any:
        """A pandas DataFrame with a row for each member of the group: its parameters, its result and its state.

        It does not wait. A chord's handle gives the table of the group before its body, and a node's that of the
        nearest group among its inputs.

        Example:
            >>> run = add.grid(x=[1, 2], y=[10]).delay()
            >>> run.get()
            [11, 12]
            >>> run.table()[["x", "y", "result", "state"]].values.tolist()
            [[1, 10, 11, 'done'], [2, 10, 12, 'done']]
        """
        return current.display().table(self)

    def metrics(self, *, last_attempt: bool = False) -> Any:
        """A pandas DataFrame with a row for each `record()`, with the member's parameters. It does not wait.

        Args:
            last_attempt: Of a step that recorded in several attempts, give only the rows of the last.

        Example:
            >>> from nbtasks import record
            >>> @app.task
            ... def train(lr):
            ...     record(epoch=0, loss=lr / 2)
            >>> run = train.grid(lr=[1, 3]).delay()
            >>> run.get()
            [None, None]
            >>> run.metrics()[["lr", "loss"]].values.tolist()
            [[1.0, 0.5], [3.0, 1.5]]
        """
        return current.display().metrics(self, last_attempt)

    # Steering

    def prune(self) -> bool:
        """Stop this member of a group for good, and let the run go on without it. Its metrics are kept.

        Returns False, and changes nothing, if it has already succeeded.

        Example:
            >>> run = group(square.s(2), square.s(3).set(countdown="1h")).delay()
            >>> run[1].prune()
            True
            >>> run.get(), run[1].state
            ([4], 'PRUNED')
        """
        return revoking.prune(*self._reference.place)

    def revoke(self, terminate: bool = False, signal: Any = None) -> None:
        """Stop the run, or from any other handle that step and what depends on it.

        Args:
            terminate: Also kill running steps, with their child processes. Otherwise they finish.
            signal: With `terminate`, a signal such as "SIGINT" to send first. What still runs 5 s later is killed.

        Example:
            >>> run = add.apply_async((1, 2), countdown="1h")
            >>> run.revoke()
            >>> run.state
            'REVOKED'
        """
        revoking.revoke(*self._reference.place, terminate, revoking.signal_number(signal))

    def resume(
        self, *, stale: bool | None = None, allow_failures: bool = False, use_current_code: bool = False
    ) -> "AsyncResult[R]":
        """Run again what failed, was cancelled, interrupted or skipped, with the code as it is defined now.

        That includes a cell's functions and classes inside the steps' arguments and the results that they are given.
        A run that is in doubt is sent, as it was stored.

        Args:
            stale: True also runs finished steps whose code or data has changed, and False keeps them.
            allow_failures: Leave failed members out of their groups, and go on.
            use_current_code: Use the code that is defined here even if another notebook sent the run.

        Example:
            >>> run = chord([square.s(3), fail.s()], total.s()).delay()
            >>> error = run.get(propagate=False)
            >>> run.resume(allow_failures=True).get()
            9
        """
        connection, run, number = self._reference.place
        connection = self._reference.app._engine.resume(connection, run, stale, allow_failures, use_current_code)
        self._reference.place = Place(connection, run, number)
        return self

    def detach(self) -> Self:
        """Let the run go on after this kernel or script has ended, with all that its steps send. Returns this handle.

        Its local workers stay until it ends. A run on a broker's workers needs no such thing.

        Example:
            >>> add.delay(1, 2).detach().get()
            3
        """
        connection, run, _ = self._reference.place
        detaching.detach(connection, run)
        return self

    def keep(self, keep: bool = True) -> Self:
        """Save the run from expiry and from `clean`, as a name does. Returns this handle.

        Args:
            keep: False undoes that, also for a named run. Its time until expiry starts again.

        Example:
            >>> run = add.delay(1, 2).keep()
            >>> run.keep(False).get()
            3
        """
        connection, run, _ = self._reference.place
        connection.store.keep(run, checked("keep", keep, flag, "Argument"))
        return self

    def forget(self) -> None:
        """Delete the run, or from any other handle that step's value.

        Example:
            >>> run = add.delay(1, 2)
            >>> run.get()
            3
            >>> run.forget()
            >>> run.state
            'UNKNOWN'
        """
        if self._reference.known_record():
            revoking.forget(*self._reference.place)

    def __getitem__(self, index: Any) -> "AsyncResult[Any]":
        """The handle of one of the run's nodes or, by its position, of a group's member."""
        return self._handles([number_at(self._reference, index)])[0]

    def __eq__(self, other: object) -> bool:
        return self.id == (other.id if isinstance(other, AsyncResult) else other)

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> Any:
        return type(self), (self.id,)

    def __str__(self) -> str:
        return self.id

    def __repr__(self) -> str:
        if self._reference.unsent:
            return f"<{type(self).__name__} {self.id}: {self._reference.unsent}>"
        record = self._reference.known_record()
        what = f"{self._reference.reader.describe(record)} " if record else ""
        return f"<{type(self).__name__} {what}{self.state} {self.id}>"

    def _ipython_display_(self) -> None:
        current.display().show(self)


class ResultGraph(dict[AsyncResult[Any], list[AsyncResult[Any]]]):
    """Each step's handle, with the handles of those that it waits for.

    Example:
        >>> len((add.s(1, 2) | square.s()).delay().graph)
        2
    """

    def to_dot(self, file: Any = None) -> str:
        """The run's drawing in Graphviz's language.

        Args:
            file: An open text file to write it to as well.

        Example:
            >>> "digraph" in add.delay(1, 2).graph.to_dot()
            True
        """
        source: str = next(iter(self)).to_graphviz().source
        if file:
            file.write(source)
        return source


json_values.register("nbtasks.result", AsyncResult, str, lambda id: handle_by_id(current.current_app(), id))
