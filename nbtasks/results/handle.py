"""Handles on a run's steps. A handle holds no state of its own: all that it says comes from the store."""

from collections.abc import Generator, Iterable, Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from nbtasks import current, ids, plan, results, resuming, revoking
from nbtasks.calls import read_call
from nbtasks.codec import json_values
from nbtasks.codec.errors import StoredError
from nbtasks.codec.values import RESULT
from nbtasks.exceptions import BlockingInTaskError, NotSentError, UnknownResultError
from nbtasks.notes import Progress
from nbtasks.plan import JOIN, SUCCESS
from nbtasks.quantities import Duration
from nbtasks.reader import Reader
from nbtasks.request import running_request
from nbtasks.store.records import ATTEMPT, CHILD, OUTPUT, Record, Run, Value
from nbtasks.waiting import Wait

if TYPE_CHECKING:
    from nbtasks.app import App
    from nbtasks.client import Client

R = TypeVar("R")


class Place(NamedTuple):
    client: "Client"
    run: str
    number: int


def handle_for(client: "Client", run: str, number: int, flags: int, call: str) -> "AsyncResult[Any]":
    kind: type[AsyncResult[Any]] = results.GroupResult if flags & JOIN else AsyncResult
    handle = kind(ids.step_id(run, number, read_call(call).id), app=client.app)
    handle._place = Place(client, run, number)
    return handle


def handles_of_runs(client: "Client", runs: Iterable[Run | None]) -> list["AsyncResult[Any]"]:
    """Without those that are not in the store, or have just expired."""
    places = [(run.id, run.head) for run in runs if run]
    heads = zip(places, client.store.records_at(places), strict=True)
    return [handle_for(client, *place, head.flags, head.call) for place, head in heads if head]


class AsyncResult(current.Shown, Generic[R]):
    """A handle on one step. The one that a send returns stands for the whole run too."""

    def __init__(self, id: str, *, app: "App | None" = None) -> None:
        self.id = str(id)
        self.app = app or current.current_app()
        self.unsent: str | None = None  # why the store does not have it, while it waits for a commit
        self.dropped = False  # by a rollback, so it never will
        self.applied = False  # it came from `apply()`, so it has ended and nobody can block on it
        self._place: Place | None = None

    @property
    def task_id(self) -> str:
        return self.id

    @property
    def place(self) -> Place:
        """Where it is stored. Raises if it is not."""
        if self.unsent:
            raise NotSentError(self.unsent)
        if self._place is None:
            for client in self.app.clients():
                found = client.store.locate(self.id) or ids.split(self.id)
                if run := client.store.run(found[0] if found else self.id):
                    self._place = Place(client, run.id, found[1] if found else run.head)
                    break
            else:
                raise UnknownResultError(
                    f"The store has nothing with the id {self.id!r}: it was never sent there, or it has expired."
                )
        return self._place

    @property
    def reader(self) -> Reader:
        return self.place.client.reader(self.place.run)

    @property
    def record(self) -> Record:
        return self.reader.record(self.place.number)

    def _known_record(self) -> Record | None:
        try:
            record = self.record
        except (UnknownResultError, NotSentError):
            return None
        return None if record.flags & plan.FORGOTTEN else record

    def _handles(self, numbers: Any) -> list["AsyncResult[Any]"]:
        client, run, _ = self.place
        return [
            handle_for(client, run, step.number, step.flags, step.call) for step in client.store.records(run, numbers)
        ]

    def _notes(self, kind: int) -> list[bytes]:
        return [note.data for note in self.reader.notes([self.place.number]) if note.kind == kind]

    # State

    @property
    def state(self) -> str:
        """PENDING, STARTED, RETRY, SUCCESS, FAILURE, REVOKED, IGNORED, INTERRUPTED, UNKNOWN, or the task's own."""
        record = self._known_record()
        if record is None:
            return "REVOKED" if self.dropped else "PENDING" if self.unsent else "UNKNOWN"
        if record.state >= SUCCESS:
            origin = self.reader.origin(record)
            return {SUCCESS: "SUCCESS", plan.FAILURE: "FAILURE", plan.REVOKED: "REVOKED"}.get(origin.state, "IGNORED")
        if self.place.client.is_interrupted(self.reader.info()):
            return "INTERRUPTED"
        if record.state == plan.STARTED:
            return Progress.unpack(record.value, self.reader.codec).state if record.value else "STARTED"
        return "STARTED" if record.flags & plan.REPLACED else "RETRY" if record.retries else "PENDING"

    status = state

    def ready(self) -> bool:
        record = self._known_record()
        return self.dropped or (record is not None and record.state >= SUCCESS)

    def successful(self) -> bool:
        record = self._known_record()
        return record is not None and record.state == SUCCESS

    def failed(self) -> bool:
        return self.ready() and self.state == "FAILURE"

    @property
    def result(self) -> Any:
        """The value or the exception; before that, the last retry's error or what `update_state` was given."""
        record = self._known_record()
        if record is None:
            return None
        if record.state == SUCCESS:
            return self.reader.value(record.number, Value(record.state, record.flags, record.value))
        if record.state > SUCCESS:
            return self.reader.error_result(record)
        if not record.value or record.flags & plan.NO_CODE:
            return None
        if record.state != plan.STARTED:
            return StoredError(record.value, self.reader.codec).exception()
        told = Progress.unpack(record.value, self.reader.codec)
        return (
            self.reader.codec.load(RESULT, told.meta) if told.meta else {"current": told.current, "total": told.total}
        )

    info = result

    @property
    def traceback(self) -> str | None:
        record = self._known_record()
        if record is None or record.state in (SUCCESS, plan.STARTED):
            return None
        stored = self.reader.stored_error(self.reader.origin(record))
        return stored.text if stored else None

    @property
    def attempts(self) -> list[BaseException]:
        """The error of each attempt that was followed by another."""
        return [StoredError(data, self.reader.codec).exception() for data in self._notes(ATTEMPT)]

    @property
    def output(self) -> str:
        """What the step printed or logged. The handle that a send returned has that of the whole run."""
        reader, number = self.reader, self.place.number
        events = reader.events() if reader.info().head == number else reader.notes(reader.steps_of(number))
        texts: dict[int, list[bytes]] = {}
        for event in events:
            if event.kind == OUTPUT:
                texts.setdefault(event.step, []).append(event.data)
        return b"".join(text for step in sorted(texts) for text in texts[step]).decode(errors="replace")

    @property
    def name(self) -> str | None:
        return self.record.task or None

    @property
    def queue(self) -> str | None:
        return self.record.queue or None

    @property
    def worker(self) -> str | None:
        return self.record.holder or None

    @property
    def retries(self) -> int:
        return self.record.retries

    @property
    def date_done(self) -> datetime | None:
        record = self._known_record()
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
        """Wait for the value. A failure is raised as the original exception or, without `propagate`, returned.

        Nothing polls, so Celery's `interval` has no effect.
        """
        __tracebackhide__ = True
        if disable_sync_subtasks:
            self._refuse_in_task()
        with Wait(self, timeout) as wait:
            stored = wait.until_ended()
        value, error = self._outcome(self.reader, self.place.number, stored, propagate)
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]

    wait = get

    def _outcome(self, reader: Reader, number: int, stored: Value, propagate: bool) -> tuple[Any, BaseException | None]:
        if stored.state == SUCCESS:
            return reader.value(number, stored), None
        record = reader.record(number)
        if propagate:
            return None, reader.exception(record)
        own_members = record.flags & JOIN and record.state == plan.SKIPPED and _members_ended(reader, record)
        return reader.list_of(record) if own_members else reader.error_result(record), None

    def _refuse_in_task(self) -> None:
        if (request := running_request()) and not self.applied:
            raise BlockingInTaskError(
                f"Task {request.task!r} waits for another task, which holds a worker and can deadlock them all. "
                "Hand over instead: `return self.replace(other.s(...) | rest.s())`."
            )

    def __await__(self) -> Generator[Any, None, R]:
        return self._get_later().__await__()

    async def _get_later(self) -> R:
        __tracebackhide__ = True
        self._refuse_in_task()
        with Wait(self, None) as wait:
            stored = await wait.until_ended_later()
        value, error = self._outcome(self.reader, self.place.number, stored, True)
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]

    # Relatives

    @property
    def parent(self) -> "AsyncResult[Any] | None":
        """The step or group before it in its chain."""
        source = self.record.source
        return None if source == plan.NO_STEP else self._handles([source])[0]

    @property
    def children(self) -> list["AsyncResult[Any]"]:
        """The runs that this step sent."""
        client, sent = self.place.client, [run.decode() for run in self._notes(CHILD)]
        found = {handle.place.run: handle for handle in handles_of_runs(client, client.store.runs_by_id(sent))}
        return [found.get(run) or AsyncResult(run, app=self.app) for run in sent]

    def collect(self, **options: Any) -> Iterator[tuple["AsyncResult[Any]", Any]]:
        """Yield (handle, value) for this step and then, as they are known, for all that descend from it."""
        handles: list[AsyncResult[Any]] = [self]
        for handle in handles:
            yield handle, handle.get(**options)
            handles += handle.children

    @property
    def graph(self) -> "ResultGraph":
        """Each step of the run, with those that it waits for."""
        client, run, _ = self.place
        numbers = list(self.reader.outline().steps)
        handles = dict(zip(numbers, self._handles(numbers), strict=True))
        graph = ResultGraph({handle: [] for handle in handles.values()})
        for number, successors in client.store.successors(run):
            for successor in successors if number in handles else ():
                graph[handles[successor]].append(handles[number])
        return graph

    def to_graphviz(self) -> Any:
        """The run's drawing, as a `graphviz.Digraph`."""
        return current.display().to_graphviz(self)

    def to_dataframe(self) -> Any:
        """A pandas DataFrame with a row for each step of the run."""
        return current.display().to_dataframe(self)

    # Steering

    def revoke(self, terminate: bool = False, signal: Any = None) -> None:
        """Stop the run, or from any other handle that step and what depends on it.

        Steps that are running finish, unless `terminate` kills them with their child processes.
        They are killed outright, whichever `signal` is named.
        """
        revoking.revoke(*self.place, terminate)

    def resume(self, *, stale: bool | None = None, allow_failures: bool = False) -> "AsyncResult[R]":
        """Run again what failed, was cancelled, interrupted or skipped, with the tasks as they are defined now.

        `stale=True` also runs finished steps whose code or data has changed, and `stale=False` keeps them.
        `allow_failures=True` leaves failed members out of their groups and goes on.
        """
        client, run, number = self.place
        client = client if client.is_eager or client.workers else self.app.client_for(client)
        self._place = Place(client, run, number)
        resuming.resume(client, run, stale, allow_failures)
        return self

    def forget(self) -> None:
        """Delete the run, or from any other handle that step's value."""
        if self._known_record():
            client, run, number = self.place
            info = self.reader.info()
            if number == info.head and client.is_interrupted(info):
                client.store.cancel(run)
            client.store.forget(run, None if number == info.head else number)

    def __eq__(self, other: object) -> bool:
        return self.id == (other.id if isinstance(other, AsyncResult) else other)

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> Any:
        return type(self), (self.id,)

    def __str__(self) -> str:
        return self.id

    def __repr__(self) -> str:
        if self.unsent:
            return f"<{type(self).__name__} {self.id}: {self.unsent}>"
        record = self._known_record()
        what = f"{self.reader.describe(record)} " if record else ""
        return f"<{type(self).__name__} {what}{self.state} {self.id}>"

    def _ipython_display_(self) -> None:
        current.display().show(self)


def _members_ended(reader: Reader, join: Record) -> bool:
    return all(stored.state >= SUCCESS for stored in reader.steps.values(reader.members(join)))


class ResultGraph(dict[AsyncResult[Any], list[AsyncResult[Any]]]):
    def to_dot(self, file: Any = None) -> str:
        """The run's drawing in Graphviz's language, also written to `file` if one is given."""
        source: str = next(iter(self)).to_graphviz().source
        if file:
            file.write(source)
        return source


json_values.register("nbtasks.result", AsyncResult, str, lambda id: current.current_app().AsyncResult(id))
