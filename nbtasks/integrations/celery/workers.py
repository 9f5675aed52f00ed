"""What a fleet's workers say of themselves, and what follows for a task that is sent to them."""

import re
import time
from dataclasses import dataclass
from typing import Any, Final

from nbtasks.exceptions import NotRegistered, suggestion
from nbtasks.integrations.celery.broker import RemoteControl
from nbtasks.integrations.celery.errors import FleetError

_IGNORES_RESULT: Final = " [ignore_result=True]"


@dataclass(frozen=True)
class CeleryWorker:
    """One of a fleet's workers, as `fleet.workers()` gives it.

    Args:
        name: Its name, such as "celery@host".
        queues: The queues that it serves.
        tasks: Its tasks by name, each with whether it stores its result.
        backend: Its result backend's URL with no password, "disabled", or "" if it did not say.

    Example:
        >>> from nbtasks.integrations.celery import CeleryFleet
        >>> with CeleryFleet(app, broker=BROKER, backend=BACKEND) as fleet:  # doctest: +SKIP
        ...     fleet.workers()[0].queues
        ['celery', 'images']
    """

    name: str
    queues: list[str]
    tasks: dict[str, bool]
    backend: str


@dataclass(frozen=True)
class Inventory:
    """The workers that answered. One that is down, has remote control off, or is busy in a solo pool does not.

    A `queue` of None stands for whichever an exchange chooses.
    """

    workers: list[CeleryWorker]
    taken_at: float

    @classmethod
    def take(cls, control: RemoteControl) -> "Inventory":
        queues = _lists(control.ask("active_queues"))
        if not queues:
            return cls([], time.monotonic())
        tasks = _lists(control.ask("registered", len(queues), taskinfoitems=["ignore_result"]))
        reports = control.ask("report", len(queues))
        names = sorted(queues.keys() & tasks.keys())
        workers = [_read_worker(name, queues[name], tasks[name], str(reports.get(name))) for name in names]
        return cls(workers, time.monotonic())

    def serving(self, queue: str | None) -> list[CeleryWorker]:
        if not queue:
            return self.workers
        return [worker for worker in self.workers if queue in worker.queues]

    def able_to_run(self, task: str, queue: str | None) -> list[CeleryWorker]:
        return [worker for worker in self.serving(queue) if task in worker.tasks]

    def unregistered_error(self, task: str, queue: str | None) -> NotRegistered | None:
        if task.startswith("celery."):  # Celery's own are not listed
            return None
        if not queue or not self.serving(queue) or self.able_to_run(task, queue):
            return None
        its_queues = sorted({name for worker in self.able_to_run(task, None) for name in worker.queues})
        if its_queues:
            hint = f" Its workers serve {', '.join(map(repr, its_queues))}."
        else:
            hint = suggestion(task, {name for worker in self.workers for name in worker.tasks})
        return NotRegistered(f"No Celery worker on queue {queue!r} has a task {task!r}.{hint}")

    def no_result_error(self, task: str, queue: str | None, database: int) -> FleetError | None:
        workers = self.able_to_run(task, queue)
        reasons = [_why_no_result(worker, task, database) for worker in workers]
        if not reasons or not all(reasons):
            return None
        return FleetError(
            f"No result of {task} would come back from {workers[0].name}: {reasons[0]}. "
            "Change that, or declare it with wait=False to send it without waiting."
        )

    def why_unserved(self, queue: str | None) -> str:
        if not queue or self.serving(queue):
            return ""
        known = {name for worker in self.workers for name in worker.queues}
        return f"No Celery worker that answers serves queue {queue!r}.{suggestion(queue, known)}"


def _lists(answers: dict[str, Any]) -> dict[str, list[Any]]:
    """A worker that could not answer sends a dict with its error."""
    return {worker: answer for worker, answer in answers.items() if isinstance(answer, list)}


def _read_worker(name: str, queues: list[Any], task_lines: list[Any], report: str) -> CeleryWorker:
    tasks = {line.partition(" [")[0]: not line.endswith(_IGNORES_RESULT) for line in map(str, task_lines)}
    backend = re.search(r"transport:\S* results:([^\s\\]+)", report)
    return CeleryWorker(name, sorted(str(queue["name"]) for queue in queues), tasks, backend[1] if backend else "")


def _why_no_result(worker: CeleryWorker, task: str, database: int) -> str | None:
    scheme, _, address = worker.backend.partition("://")
    if not worker.tasks[task]:
        return "it has ignore_result there"
    if scheme == "disabled":
        return "that worker has no result backend"
    if address and not any(word in scheme for word in ("redis", "sentinel", "socket", "unix")):
        return "that worker's result backend is not Redis"
    theirs = re.search(r"/(\d+)(\?|$)", address)
    if scheme in ("redis", "rediss") and theirs and int(theirs[1]) != database:
        return f"that worker uses Redis database {theirs[1]}, and `backend` names database {database}"
    return None
