"""What a fleet's workers say of themselves, and what follows for a task that is sent to them."""

import re
import time
from typing import Any, Final, NamedTuple

from nbtasks.exceptions import NbtasksError, NotRegistered, suggestion
from nbtasks.integrations.celery.broker import Remote
from nbtasks.integrations.celery.errors import FleetError

_QUIET: Final = " [ignore_result=True]"
_NO_WAIT: Final = "or declare it with wait=False to send it without waiting."


class CeleryWorker(NamedTuple):
    name: str
    queues: list[str]
    tasks: dict[str, bool]  # whether each stores its result
    backend: str  # its URL with no password, "disabled", or "" if it did not say

    def why_no_result(self, task: str, database: int) -> str | None:
        kind, _, place = self.backend.partition("://")
        if not self.tasks.get(task, True):
            return "it has ignore_result there"
        if kind == "disabled":
            return "that worker has no result backend"
        if place and not any(word in kind for word in ("redis", "sentinel", "socket", "unix")):
            return "that worker's result backend is not Redis"
        if kind in ("redis", "rediss") and (theirs := re.search(r"/(\d+)(\?|$)", place)) and int(theirs[1]) != database:
            return f"that worker uses Redis database {theirs[1]}, and `backend` names database {database}"
        return None


class Survey(NamedTuple):
    """A worker that is down, has remote control off, or is busy in a solo pool is not in it."""

    workers: list[CeleryWorker]
    taken: float

    @classmethod
    def take(cls, remote: Remote) -> "Survey":
        queues = _lists(remote.ask("active_queues"))
        tasks = _lists(remote.ask("registered", len(queues), taskinfoitems=["ignore_result"])) if queues else {}
        reports = remote.ask("report", len(queues)) if queues else {}
        workers = []
        for name in sorted(queues.keys() & tasks.keys()):
            backend = re.search(r"transport:\S* results:([^\s\\]+)", str(reports.get(name)))
            stores = {str(line).partition(" [")[0]: not str(line).endswith(_QUIET) for line in tasks[name]}
            served = sorted(str(queue["name"]) for queue in queues[name])
            workers.append(CeleryWorker(name, served, stores, backend[1] if backend else ""))
        return cls(workers, time.monotonic())

    def serving(self, queue: str) -> list[CeleryWorker]:
        return [worker for worker in self.workers if queue in worker.queues]

    def able(self, task: str, queue: str | None) -> list[CeleryWorker]:
        return [worker for worker in (self.serving(queue) if queue else self.workers) if task in worker.tasks]

    def objection(self, task: str, queue: str | None, database: int | None) -> NbtasksError | None:
        """Why a step cannot work. `queue` is None behind an exchange, and `database` if no result is wanted."""
        able = self.able(task, queue)
        if queue and self.serving(queue) and not able and not task.startswith("celery."):  # Celery's own are not listed
            others = sorted({name for worker in self.workers if task in worker.tasks for name in worker.queues})
            known = {name for worker in self.workers for name in worker.tasks}
            hint = f" Its workers serve {', '.join(map(repr, others))}." if others else suggestion(task, known)
            return NotRegistered(f"No Celery worker on queue {queue!r} has a task {task!r}.{hint}")
        reasons = [worker.why_no_result(task, database) for worker in able] if database is not None else []
        if reasons and all(reasons):
            return FleetError(
                f"No result of {task} would come back from {able[0].name}: {reasons[0]}. Change that, {_NO_WAIT}"
            )
        return None

    def unserved(self, queue: str) -> str | None:
        if self.serving(queue):
            return None
        known = {name for worker in self.workers for name in worker.queues}
        return f"No Celery worker that answers serves queue {queue!r}.{suggestion(queue, known)}"


def _lists(answers: dict[str, Any]) -> dict[str, list[Any]]:
    """A worker that could not answer sends a dict with its error."""
    return {worker: answer for worker, answer in answers.items() if isinstance(answer, list)}
