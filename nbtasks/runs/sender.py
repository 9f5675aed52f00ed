"""Sending: follow `send` to see a canvas become a run."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple

from nbtasks import signals
from nbtasks.canvas import Canvas, Signature, is_call, overrides
from nbtasks.core import current, needs
from nbtasks.core.calls import read_call
from nbtasks.core.ids import new_id, step_id
from nbtasks.core.plan import JOIN, Plan, Step
from nbtasks.core.reprs import short_name
from nbtasks.core.run_context import RunContext, read_context
from nbtasks.core.settings import BY_STORE
from nbtasks.results import AsyncResult, detaching, handle_for
from nbtasks.results.connection import Connection
from nbtasks.results.reference import Place
from nbtasks.runs import notebooks, publishing, scopes
from nbtasks.runs.compiler import Compiler, most_steps
from nbtasks.runs.snapshots import add_snapshot
from nbtasks.store.records import CHILD, NewRun, Shape, is_reserved
from nbtasks.tasks.mentions import mentioned_tasks
from nbtasks.tasks.protocols import TaskApp
from nbtasks.tasks.request import running_request

KEEP_FAILURE: Final = 30 * 86400.0
NAMED_TASKS: Final = 3  # in a run's name


class PreparedRun(NamedTuple):
    """A run that is compiled and checked, and not yet sent."""

    run: NewRun
    plan: Plan
    is_detached: bool = False
    publications: Sequence[publishing.Publication] = ()  # for `after_task_publish`


class Sender:
    """Sends an app's canvases through a connection, which in a worker or a test is not the app's own."""

    def __init__(self, app: TaskApp, connection: Connection) -> None:
        self.app = app
        self.connection = connection

    def send(self, canvas: Canvas[Any]) -> AsyncResult[Any]:
        prepared = self.prepare(canvas, is_direct=True)
        self.submit(prepared)
        return self.handle(prepared)

    def prepare(
        self,
        canvas: Canvas[Any],
        run_id: str | None = None,
        scheduled_at: str | None = None,
        is_direct: bool = False,
        is_trial: bool = False,
    ) -> PreparedRun:
        """Everything that can refuse a send happens here. Large buffers are referred to, not copied.

        A direct send comes from `apply_async`, `apply` or `send_task`. A trial is never submitted.
        """
        app, pool = self.app, self.connection.pool
        run_id = run_id or new_id()
        most_steps(canvas, app.conf)
        packer = self.connection.packer()
        scope, known_tasks_only = scopes.own_scope(self.connection), pool.is_local or pool.is_eager
        compiler = Compiler(app.tasks, app.router, app.conf, packer, known_tasks_only=known_tasks_only, scope=scope)
        plan = compiler.plan(canvas)
        pool.admit(plan)
        root, parent = _ancestors(run_id, plan)
        if overrides.are_in_use:
            is_lone = is_direct and type(canvas) is Signature
            mention_overrides(app, plan.steps[1:] if is_lone else plan.steps)
        publications: Sequence[publishing.Publication] = ()
        if any(signals.PUBLISH_RECEIVERS) and not is_trial:
            publications = publishing.before_plan(compiler, plan, run_id, root, parent)
        diversion = pool.diversion()
        if diversion:
            diversion.apply(plan)
        named = mentioned_tasks(app.tasks, packer)
        if named:
            plan.blobs = packer.blobs()
        if not pool.is_eager:
            add_snapshot(plan, packer)
        if compiler.has_needs:
            pool.admit_needs(needs_of(plan.steps))
        context = RunContext(
            root=root,
            parent=parent,
            scheduled_at=scheduled_at,
            notebook=_notebook(),
            notebook_marks=notebooks.marks(),
            scope=scope,
            folder=pool.working_folder(),
            environment=pool.environment_token(),  # this starts the local workers
            reserved=sorted({step.queue for step in plan.steps if is_reserved(step.queue)}),
            awaited=sorted(compiler.awaited_runs),
            diversion=diversion or (),
            named=named,
            detached=canvas.options.get("detach") or _is_sent_by_a_detached_step(),
        )
        if "detach" in canvas.options and context.detached:
            detaching.check_detachable(context)
        given_name = canvas.options.get("name")
        name = given_name or _name(canvas, plan)
        run = NewRun(run_id, name, pool.owner_for(run_id), context.dumps(), *self._times_to_keep(), bool(given_name))
        return PreparedRun(run, plan, context.detached, publications)

    def _times_to_keep(self) -> tuple[float, float]:
        """After a success, and after a failure."""
        expires = self.app.conf.result_expires or 0
        if expires == BY_STORE:
            return self.connection.store.keep_success, KEEP_FAILURE
        return expires, expires

    def submit(self, prepared: PreparedRun) -> None:
        if prepared.is_detached:
            detaching.detach_awaited(self.connection, read_context(prepared.run.context))
        self.connection.store.submit(prepared.run, prepared.plan)
        if prepared.publications:
            publishing.after(prepared.publications)
        parent = running_request()
        if parent and parent.attempt and parent.attempt.connection is self.connection:
            parent.attempt.notes.append((CHILD, prepared.run.id.encode()))
        self.connection.pool.start(prepared.run.id)
        if prepared.is_detached:
            self.connection.pool.outlive_owner(prepared.run.id, self.connection.store)

    def handle(self, prepared: PreparedRun) -> AsyncResult[Any]:
        run, plan = prepared.run, prepared.plan
        head = plan.steps[plan.head]
        return handle_for(self.app, Place(self.connection, run.id, plan.head), head.flags, head.call)


def mention_overrides(app: TaskApp, steps: Iterable[Step]) -> None:
    """For steps that are sent with no call of their task's `apply_async`."""
    for name in dict.fromkeys(step.task for step in steps if step.task):
        overrides.say_if_passed_over(app.tasks.resolve(name))


def needs_of(steps: Iterable[Step | Shape]) -> dict[str, str]:
    """As `WorkerPool.admit_needs` takes them. The call of an `each` has those of the members that it will make."""
    tasks = {step.call: step.task for step in steps if step.task and not is_reserved(step.queue)}
    wanted = {needs.to_text(read_call(call).needs): task for call, task in tasks.items()}
    return {text: task for text, task in wanted.items() if text}


def _notebook() -> str | None:
    """What a step sends belongs to the notebook that sent the step."""
    parent = running_request()
    return parent.attempt.context.notebook if parent and parent.attempt else current.this_notebook()


def _is_sent_by_a_detached_step() -> bool:
    parent = running_request()
    return bool(parent and parent.attempt and parent.attempt.context.detached)


def _ancestors(run_id: str, plan: Plan) -> tuple[str | None, str | None]:
    """The ids of its root and its parent. A lone step that no step sent is its own root."""
    parent = running_request()
    if parent:
        return parent.root_id, parent.id
    if len(plan.steps) == 1 and not plan.fixed_ids:
        return None, None
    first = next((number for number, step in enumerate(plan.steps) if not step.flags & JOIN), plan.head)
    return step_id(run_id, first, read_call(plan.steps[first].call).id), None


def _name(canvas: Canvas[Any], plan: Plan) -> str:
    """Such as "square ×100, total"."""
    if is_call(canvas):
        return short_name(plan.steps[plan.head].task)
    counts = Counter([step.task for step in plan.steps if step.task])
    names = [short_name(task) if count == 1 else f"{short_name(task)} ×{count:,}" for task, count in counts.items()]
    if len(names) > NAMED_TASKS:
        names[NAMED_TASKS:] = ["…"]
    return ", ".join(names) or "empty group"
