"""Remote control: orders and questions for workers, left in their mailboxes in the store."""

import contextlib
import fnmatch
import json
import time
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any, Final, TypedDict, Unpack

from nbtasks.control import purging, rate_limits
from nbtasks.control.replies import Answers as Answers
from nbtasks.control.replies import Replies as Replies
from nbtasks.core import quantities
from nbtasks.core.completion import names_without
from nbtasks.core.ids import new_id
from nbtasks.core.plan import DELAYED, STARTED
from nbtasks.core.routing import queue_name
from nbtasks.core.settings import checked
from nbtasks.engine import EngineApp, engine_of
from nbtasks.exceptions import UnknownResultError
from nbtasks.local.workers import LocalWorkers
from nbtasks.results import reference_of
from nbtasks.store.records import Record

PATIENCE: Final = 5.0  # for a worker that is listed and does not answer
NAME_END: Final = "~"  # in a worker's id, between its name and what makes it unique
MOST_SCHEDULED: Final = 1000
NO_WORKER: Final = "(no worker)"
ALL_WORKERS: Final = "(all workers)"

Destination = str | Iterable[str] | None


class OrderOptions(TypedDict, total=False):
    destination: Destination
    timeout: float
    reply: bool


def plain_name(worker: str) -> str:
    return worker.rpartition(NAME_END)[0] or worker


class Control:
    """Orders and questions for workers: `app.control`. A call returns as soon as all of them have replied.

    Example:
        >>> len(app.control.ping())
        1
    """

    def __init__(self, app: EngineApp) -> None:
        self.app = app

    def _workers(self, destination: Destination) -> list[str]:
        connection = engine_of(self.app).connection
        if isinstance(connection.pool, LocalWorkers):
            # Those of other processes share the store, and are not this one's to command.
            found = [connection.pool.name] if connection.pool.is_running() else []
        else:
            listed = connection.store.workers()
            found = [each.id for each in listed if not (each.details.get("driver") or each.details.get("owner"))]
        patterns = [destination] if isinstance(destination, str) else list(destination or "*")
        return [
            worker
            for worker in found
            if any(fnmatch.fnmatchcase(name, each) for each in patterns for name in (worker, plain_name(worker)))
        ]

    def ask(self, command: str, destination: Destination, timeout: float, **arguments: Any) -> dict[str, Any]:
        """Replies by the workers' names. Those that share a name go by their ids."""
        store = engine_of(self.app).connection.store
        workers = self._workers(destination)
        box = f"replies {new_id()}"
        for worker in workers:
            store.post(worker, json.dumps({"command": command, "arguments": arguments, "reply": box}))
        replies: dict[str, Any] = {}
        deadline = time.monotonic() + checked("timeout", timeout, quantities.offset, "Argument")
        while len(replies) < len(workers):
            left = deadline - time.monotonic()
            if left <= 0:
                break
            replies.update(map(json.loads, store.collect(box, left)))
        uses = Counter(map(plain_name, replies))
        return {plain_name(id) if uses[plain_name(id)] == 1 else id: replies[id] for id in sorted(replies)}

    def _order(
        self,
        command: str,
        arguments: dict[str, Any],
        destination: Destination = None,
        timeout: float = PATIENCE,
        reply: bool = True,
    ) -> Replies:
        answers = self.ask(command, destination, timeout if reply else 0, **arguments)
        return Replies({name: answer} for name, answer in answers.items())

    def ping(self, destination: Destination = None, timeout: float = PATIENCE) -> Replies:
        """Ask which workers answer.

        Args:
            destination: A worker's name or id, or a list of them, with `*` for any text. None is all workers.
            timeout: Seconds to wait for workers that do not answer.

        Example:
            >>> [list(reply.values()) for reply in app.control.ping()]
            [[{'ok': 'pong'}]]
        """
        return self._order("ping", {}, destination, timeout)

    def add_consumer(self, queue: Any, **options: Unpack[OrderOptions]) -> Replies:
        """Have workers start serving a queue. Local workers always serve all.

        Args:
            queue: The queue, or its name.
            **options: `destination` and `timeout`, as for `ping`, and `reply=False` not to wait.

        Example:
            >>> replies = app.control.add_consumer("heavy", destination="gpu@*")
        """
        return self._order("add_consumer", {"queue": checked("queue", queue, queue_name, "Argument")}, **options)

    def cancel_consumer(self, queue: Any, **options: Unpack[OrderOptions]) -> Replies:
        """Have workers stop serving a queue. Local workers always serve all.

        Args:
            queue: The queue, or its name.
            **options: `destination` and `timeout`, as for `ping`, and `reply=False` not to wait.

        Example:
            >>> replies = app.control.cancel_consumer("heavy", destination="gpu@*")
        """
        return self._order("cancel_consumer", {"queue": checked("queue", queue, queue_name, "Argument")}, **options)

    def pool_grow(self, n: int = 1, **options: Unpack[OrderOptions]) -> Replies:
        """Give workers more executors.

        Args:
            n: How many more for each.
            **options: `destination` and `timeout`, as for `ping`, and `reply=False` not to wait.

        Example:
            >>> replies = app.control.pool_grow(2, destination="gpu@*")
        """
        return self._resize(checked("n", n, quantities.positive, "Argument"), options)

    def pool_shrink(self, n: int = 1, **options: Unpack[OrderOptions]) -> Replies:
        """Take executors from workers. One that leaves finishes its step first, and one always stays.

        Args:
            n: How many fewer for each.
            **options: `destination` and `timeout`, as for `ping`, and `reply=False` not to wait.

        Example:
            >>> replies = app.control.pool_shrink(2, destination="gpu@*")
        """
        return self._resize(-checked("n", n, quantities.positive, "Argument"), options)

    def _resize(self, by: int, options: OrderOptions) -> Replies:
        pool = engine_of(self.app).connection.pool
        if not isinstance(pool, LocalWorkers):
            return self._order("pool_grow" if by > 0 else "pool_shrink", {"n": abs(by)}, **options)
        # The setting is the one record of their size, so that a later change to it is seen as a change.
        size = pool.concurrency + by
        if size >= 1 and self._workers(options.get("destination")):
            pool.conf.worker_concurrency = size
            pool.resize()
        return self._order("pool_resize", {"size": size}, **options)

    def shutdown(self, **options: Unpack[OrderOptions]) -> Replies:
        """Workers let their running steps finish, and stop.

        Args:
            **options: `destination` and `timeout`, as for `ping`, and `reply=False` not to wait.

        Example:
            >>> replies = app.control.shutdown(destination="gpu@*")
        """
        return self._order("shutdown", {}, **options)

    # These change the store, so they need no worker, and hold for those that start later.

    def revoke(self, task_id: Any, terminate: bool = False, signal: Any = None) -> None:
        """Stop runs or steps. If one is unknown, none is stopped.

        Args:
            task_id: An id, a handle, or a list of them.
            terminate: Also kill running steps, with their child processes. Otherwise they finish.
            signal: With `terminate`, a signal such as "SIGINT" to send first. What still runs 5 s later is killed.

        Example:
            >>> run = add.apply_async((1, 2), countdown="1h")
            >>> app.control.revoke(run.id)
            >>> run.state
            'REVOKED'
        """
        ids = task_id if isinstance(task_id, list | tuple | set) else [task_id]
        handles = [self.app.AsyncResult(str(id)) for id in ids]
        for handle in handles:
            reference_of(handle).reader.info()
        for handle in handles:
            handle.revoke(terminate, signal)

    def purge(self, queue: Any = None, *, everyone: bool | None = None) -> int:
        """Revoke the steps that wait in a queue, and count them.

        Args:
            queue: The queue, or its name. None is all queues.
            everyone: With a broker, whether that includes what other notebooks and programs sent. By default it
                does, except for the app of `%load_ext nbtasks`.

        Example:
            >>> run = add.apply_async((1, 2), queue="later", countdown="1h")
            >>> app.control.purge("later")
            1
        """
        engine = engine_of(self.app)
        name = None if queue is None else checked("queue", queue, queue_name, "Argument")
        if everyone is None:
            everyone = not engine.is_the_notebooks
        return purging.purge(engine.connection, name, everyone).steps

    def rate_limit(self, task: Any, rate: Any, reply: bool = True) -> Replies:
        """Limit how often a task starts, across all workers.

        Args:
            task: A task, or its name.
            rate: Such as "10/s", "100/m" or "2/h". 0 lifts its limit, and None brings back its own.
            reply: With False, return no replies.

        Example:
            >>> replies = app.control.rate_limit("mail.send", "10/s")
        """
        name = task if isinstance(task, str) else task.name
        interval = None if rate is None else checked("rate", rate, quantities.interval, "Argument")
        rate_limits.order(engine_of(self.app).connection, self.app.tasks, task, interval)
        if rate is None:
            now = "has its own rate limit"
        elif interval:
            now = f"is limited to {rate}"
        else:
            now = "has no rate limit"
        return Replies([{ALL_WORKERS: {"ok": f"{name} {now}"}}] if reply else [])

    def concurrency(self, task: Any, limit: int | None, reply: bool = True) -> Replies:
        """Change how many of a task's steps run at once, across all workers. Running steps go on.

        Args:
            task: A task, or its name.
            limit: 1 or more. It holds until None brings back the task's own `concurrency`.
            reply: With False, return no replies.

        Example:
            >>> replies = app.control.concurrency("mail.send", 20)
        """
        name = task if isinstance(task, str) else task.name
        cap = None if limit is None else checked("limit", limit, quantities.positive, "Argument")
        rate_limits.order(engine_of(self.app).connection, self.app.tasks, task, cap, rate_limits.CAP)
        now = f"runs at most {cap} at once" if cap else "has its own concurrency"
        return Replies([{ALL_WORKERS: {"ok": f"{name} {now}"}}] if reply else [])

    def inspect(self, destination: Destination = None, timeout: float = PATIENCE) -> "Inspect":
        """Choose workers to put questions to.

        Args:
            destination: A worker's name or id, or a list of them, with `*` for any text. None is all workers.
            timeout: Seconds to wait for workers that do not answer.

        Example:
            >>> len(app.control.inspect().stats())
            1
        """
        return Inspect(self, destination, timeout)

    def __dir__(self) -> list[str]:
        return names_without(self, "ask")


class Inspect:
    """Questions for workers: `app.control.inspect()`. Each returns a dict by worker.

    Example:
        >>> len(app.control.inspect().ping())
        1
    """

    def __init__(self, control: Control, destination: Destination, timeout: float) -> None:
        self.app = control.app
        self.destination = destination
        self._ask: Callable[[str], dict[str, Any]] = lambda command: control.ask(command, destination, timeout)

    def ping(self) -> Answers:
        """Which workers answer.

        Example:
            >>> list(app.control.inspect().ping().values())
            [{'ok': 'pong'}]
        """
        return Answers(self._ask("ping"), "Replies", ["reply"], lambda answer: [[answer["ok"]]])

    def registered(self) -> Answers:
        """The names of each worker's tasks.

        Example:
            >>> [add.name in names for names in app.control.inspect().registered().values()]
            [True]
        """
        answers = self._ask("registered")
        found = {name: list(self.app.tasks) if tasks is None else tasks for name, tasks in answers.items()}
        return Answers(found, "Registered tasks", ["task"], lambda tasks: [[task] for task in tasks])

    def active_queues(self) -> Answers:
        """The queues that each worker serves. Local workers serve every queue, and list the declared ones.

        Example:
            >>> [queues[0]["name"] for queues in app.control.inspect().active_queues().values()]
            ['default']
        """
        router = self.app.router
        local = engine_of(self.app).connection.pool.is_local
        bindings = {binding.queue: binding for binding in reversed(router.bindings)}

        def describe(queue: str) -> dict[str, Any]:
            _, exchange, kind, key = bindings.get(queue, (queue, queue, "direct", queue))
            return {"name": queue, "exchange": {"name": exchange, "type": kind}, "routing_key": key}

        answers = self._ask("active_queues")
        found = {name: list(map(describe, router.queues if local else queues)) for name, queues in answers.items()}
        return Answers(
            found,
            "Queues",
            ["queue", "exchange", "routing key"],
            lambda queues: [[queue["name"], queue["exchange"]["name"], queue["routing_key"]] for queue in queues],
        )

    def stats(self) -> Answers:
        """Each worker's `host`, `pid`, `python`, `uptime`, `queues`, `stopping` and `pool`.

        Example:
            >>> [stats["stopping"] for stats in app.control.inspect().stats().values()]
            [False]
        """

        def rows(stats: dict[str, Any]) -> list[list[Any]]:
            pool = stats["pool"]
            queues = "stopping" if stats["stopping"] else ", ".join(stats["queues"])
            return [[queues, pool["max-concurrency"], pool["busy"], stats["host"], stats["pid"], stats["uptime"]]]

        columns = ["queues", "executors", "busy", "host", "pid", "up (s)"]
        return Answers(self._ask("stats"), "Workers", columns, rows)

    def active(self) -> Answers:
        """The steps that are running.

        Example:
            >>> names = [step["name"] for steps in app.control.inspect().active().values() for step in steps]
        """
        found = {
            name: [
                {**request, "hostname": name, "worker_pid": pid, "time_start": record.started}
                for run, number, pid in running
                for record, request in self._step(run, number, STARTED)
            ]
            for name, running in self._ask("active").items()
        }
        return Answers(
            found,
            "Running steps",
            ["step", "queue", "for (s)", "id"],
            lambda steps: [
                [step["call"], step["queue"], round(time.time() - step["time_start"], 1), step["id"]] for step in steps
            ],
        )

    def scheduled(self) -> Answers:
        """The steps that wait for a time. No worker holds them, so each is under the first that serves its queue.

        Example:
            >>> run = add.apply_async((1, 2), countdown="1h")
            >>> [steps] = app.control.inspect().scheduled().values()
            >>> run.id in [step["request"]["id"] for step in steps]
            True
            >>> run.revoke()
        """
        connection = engine_of(self.app).connection
        serving = self._ask("active_queues")
        found: dict[str, list[Any]] = {name: [] for name in serving}
        for run, number in connection.store.scheduled(MOST_SCHEDULED):
            info = connection.store.run(run)
            if not info or info.owner != connection.pool.owner:
                continue
            for record, request in self._step(run, number, DELAYED):
                name = next(
                    (name for name in serving if connection.pool.is_local or record.queue in serving[name]), NO_WORKER
                )
                if name != NO_WORKER or not self.destination:
                    eta = datetime.fromtimestamp(record.due, UTC).isoformat(timespec="seconds")
                    found.setdefault(name, []).append({"eta": eta, "priority": record.priority, "request": request})
        return Answers(
            found,
            "Scheduled steps",
            ["due", "step", "queue", "id"],
            lambda steps: [[step["eta"], *(step["request"][key] for key in ("call", "queue", "id"))] for step in steps],
        )

    def _step(self, run: str, number: int, state: int) -> list[tuple[Record, dict[str, Any]]]:
        """A step with its description, or nothing if it has moved on."""
        reader = engine_of(self.app).connection.reader(run)
        with contextlib.suppress(UnknownResultError):
            record = reader.record(number)
            if record.state == state:
                named = {"id": reader.id_of(record), "name": record.task, "call": reader.describe(record)}
                return [(record, {**named, "queue": record.queue, "retries": record.retries})]
        return []
