"""An app's connection to its store. Follow `send` to see a canvas become a run."""

import json
import os
import sys
import time
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from nbtasks import owners
from nbtasks.calls import read_call
from nbtasks.canvas import Canvas, Signature
from nbtasks.codec.values import Codec, Packer
from nbtasks.compiler import Compiler, most_steps
from nbtasks.exceptions import DecodeError
from nbtasks.ids import new_id, step_id
from nbtasks.local import LocalWorkers
from nbtasks.plan import JOIN, Plan
from nbtasks.reader import Reader
from nbtasks.reprs import short_name
from nbtasks.request import Request, running_request
from nbtasks.results import AsyncResult, handle_for
from nbtasks.settings import BY_STORE
from nbtasks.shipping import ConstantTasks, mentioned_tasks
from nbtasks.store.contract import Store
from nbtasks.store.records import CHILD, RESERVED, Claim, NewRun, Run, served_queues
from nbtasks.task import Task

if TYPE_CHECKING:
    from nbtasks.app import App

KEEP_FAILURE: Final = 30 * 86400.0
NAMED_TASKS: Final = 3  # in a run's name


class Parcel(NamedTuple):
    """A run that is compiled and checked, and not yet sent."""

    run: NewRun
    plan: Plan


class Client:
    """`owner` is set where runs belong to one process's local workers, and `workers` where that is this process."""

    is_eager = False
    closed = False

    def __init__(self, app: "App", store: Store, owner: str = "", workers: LocalWorkers | None = None) -> None:
        self.app = app
        self.store = store
        self.owner = owner
        self.workers = workers
        self.pid = os.getpid()
        self.opened_at = time.time()
        self.seen_failures: set[str] = set()  # runs whose failure was looked at, so that the exit need not tell of it
        self.codec = Codec(store.private, app.conf.secret, self._max_value_size(), self._fetch)
        self.running: Request | None = None  # in an executor: for threads that its step starts
        self.imported: dict[str, Task[Any, Any]] = {}  # in an executor: tasks found by their home
        self.constant_tasks = ConstantTasks()
        self.drivers: dict[str, Any] = {}  # what serves each reserved queue in this process

    def _max_value_size(self) -> int:
        size: int = self.app.conf.max_value_size or self.store.max_value_size
        return size

    def _fetch(self, digest: str) -> Any:
        try:
            return self.codec.checked_blob(digest, self.store.blob(digest))
        except KeyError:
            raise DecodeError("Part of this value is no longer in the store: its run has expired.") from None

    def adopt(self, home: str, task: Task[Any, Any]) -> None:
        self.imported[home] = task

    def reader(self, run: str) -> Reader:
        return Reader(self, run)

    def note_failure_seen(self, run: str) -> None:
        if self.workers:
            self.seen_failures.add(run)

    def packer(self, claim: Claim | None = None) -> Packer:
        """For a send or, with `claim`, for what that step stores."""
        self.codec.max_size = self._max_value_size()
        return Packer(self.codec.for_reply(claim.args) if claim else self.codec)

    def send(self, canvas: Canvas[Any], app: "App | None" = None) -> AsyncResult[Any]:
        parcel = self.prepare(canvas, app=app)
        self.submit(parcel)
        return self.handle(parcel)

    def prepare(
        self, canvas: Canvas[Any], run_id: str | None = None, app: "App | None" = None, **context: Any
    ) -> Parcel:
        """Everything that can refuse a send happens here. Large buffers are referred to, not copied.

        `app` has the tasks and routes, where it is not this client's own: in a worker, or in a test.
        """
        app = app or self.app
        conf, run_id = app.conf, run_id or new_id()
        most_steps(canvas, conf)
        packer = self.packer()
        plan = Compiler(app, packer, known_tasks_only=bool(self.workers) or self.is_eager).plan(canvas)
        if (parent := running_request()) and parent.attempt:
            context.update(root=parent.root_id, parent=parent.id)
        elif len(plan.steps) > 1 or plan.fixed_ids:
            first = next((number for number, step in enumerate(plan.steps) if not step.flags & JOIN), plan.head)
            context["root"] = step_id(run_id, first, read_call(plan.steps[first].call).id)
        if reserved := {step.queue for step in plan.steps if step.queue.startswith(RESERVED)}:
            context["reserved"] = sorted(reserved)
        if named := mentioned_tasks(app, plan, packer):
            context["named"] = named
            plan.blobs = packer.blobs()
        expires = conf.result_expires or 0
        keep = (self.store.keep_success, KEEP_FAILURE) if expires == BY_STORE else (expires, expires)
        return Parcel(NewRun(run_id, _name(canvas, plan), self.owner, self.context(**context), *keep), plan)

    def owner_for(self, run: str) -> str:
        return self.owner

    def context(self, **more: Any) -> str:
        """What a run has to remember of where it was sent or resumed. This starts the local workers."""
        if self.workers:
            more["surroundings"] = self.workers.surroundings_token()
        elif self.owner and self.running and self.running.attempt:
            more["surroundings"] = json.loads(self.running.attempt.claim.context).get("surroundings")
        if notebook := this_notebook():
            more.setdefault("notebook", notebook)
        return json.dumps(more)

    def submit(self, parcel: Parcel) -> None:
        self.store.submit(*parcel)
        if (parent := running_request()) and parent.attempt and parent.attempt.client is self:
            parent.attempt.notes.append((CHILD, parcel.run.id.encode()))
        self.set_going(parcel.run.id)

    def set_going(self, run: str) -> None:
        """Called once a run has steps to do. Workers need no telling."""

    def handle(self, parcel: Parcel) -> AsyncResult[Any]:
        head = parcel.plan.steps[parcel.plan.head]
        return handle_for(self, parcel.run.id, parcel.plan.head, head.flags, head.call)

    def save_value(self, claim: Claim, value: Any, as_json: bool) -> bytes:
        """Encode a step's value, and store its blobs."""
        packer = self.packer(claim)
        data = packer.result(value, as_json)
        if packer.contents:
            self.store.put_blobs(claim.run, claim.number, packer.blobs())
        return data

    def is_interrupted(self, run: Run) -> bool:
        """Whether it has steps left and the process whose workers were running them has ended."""
        if not run.open:
            return False
        return (run.owner not in ("", self.owner) and owners.is_gone(run.owner, self.store)) or self._is_stranded(run)

    def _is_stranded(self, run: Run) -> bool:
        """Whether it needs a reserved queue that has steps and that no process serves."""
        if lacking := set(json.loads(run.context).get("reserved", ())) - self.drivers.keys():
            lacking -= served_queues(self.store.workers())
        if not lacking:
            return False
        dropped = {claim.queue for lease in self.store.leases(expired=True) for claim in lease.claims}
        return not lacking.isdisjoint(dropped.union(self.store.queues(run.owner)))

    def wait_for_own_runs(self) -> None:
        while self.workers and (
            unfinished := [run for run in self.store.runs(100, owner=self.owner) if not self._is_stranded(run)]
        ):
            self.workers.keep_running()
            self.store.wait_for_events(unfinished[0].id, unfinished[0].events, 1)

    def close(self) -> None:
        """Stop the local workers. Handles can still read."""
        while self.drivers:
            self.drivers.popitem()[1].close()
        if self.workers and self.workers.process and self.pid == os.getpid():
            self.workers.stop()
            if unfinished := self.store.runs(1, owner=self.owner):
                self.store.put_entry(owners.CLOSED, self.owner, b"", run=unfinished[0].id)
        self.workers, self.owner, self.closed = None, "", True
        self.store.close()


def this_notebook() -> str | None:
    """The notebook's path, where the front end tells it."""
    told = getattr(sys.modules["__main__"], "__dict__", {}).get("__session__")
    return told if isinstance(told, str) and told.endswith(".ipynb") else None


def _name(canvas: Canvas[Any], plan: Plan) -> str:
    """Such as "square ×100, total"."""
    if isinstance(canvas, Signature):
        return short_name(plan.steps[plan.head].task)
    counts: dict[str, int] = {}
    for step in plan.steps:
        counts[step.task] = counts.get(step.task, 0) + 1
    names = [short_name(task) + (f" ×{count:,}" if count > 1 else "") for task, count in counts.items() if task]
    return ", ".join(names[:NAMED_TASKS] + ["…"] * (len(names) > NAMED_TASKS)) or "empty group"
