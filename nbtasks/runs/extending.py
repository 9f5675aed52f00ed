"""A run that its sender goes on adding to: a group, which waits again when it is given more members.

Nothing holds such a run open. Whenever its members have all ended it is an ordinary finished group, so a sender that
dies, or never says that it is done, leaves nothing behind that waits for it.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from nbtasks import signals
from nbtasks.canvas import Signature, group
from nbtasks.codec.values import Packer
from nbtasks.core.calls import read_call
from nbtasks.core.diversion import Diversion
from nbtasks.core.plan import MAX_STEPS, Plan, Step
from nbtasks.core.run_context import read_context
from nbtasks.exceptions import CanvasError, UnknownResultError
from nbtasks.runs import publishing
from nbtasks.runs.compiler import Compiler, most_steps
from nbtasks.runs.sender import Sender, needs_of
from nbtasks.runs.snapshots import add_named_tasks, add_snapshot
from nbtasks.store.records import Growth, is_reserved
from nbtasks.tasks.mentions import mentioned_tasks

MOST_AT_ONCE: Final = 200  # members in one addition
RESERVE_AHEAD: Final = 64  # step numbers, so that most additions need not ask for any


class Addition(NamedTuple):
    """Members that are compiled and checked, and not yet sent."""

    plan: Plan
    growths: list[Growth]
    publications: Sequence[publishing.Publication]

    @property
    def members(self) -> list[int]:
        return [growth.head for growth in self.growths]


class ExtensibleRun:
    """Making one sends its first members. Only one thread at a time may add to it."""

    def __init__(self, sender: Sender, name: str, signatures: Sequence[Signature[Any]]) -> None:
        prepared = sender.prepare(group(signatures))
        run, plan = prepared.run, prepared.plan
        for step in plan.steps:
            _refuse_nodes(step)
        sender.submit(prepared._replace(run=run._replace(name=name)))
        self.id = run.id
        self.connection = sender.connection
        self.handle = sender.handle(prepared)
        self.first_members = [number for number, step in enumerate(plan.steps) if plan.head in step.next]
        self._app = sender.app
        self._join = plan.head
        self._context = read_context(run.context)
        self._diversion = Diversion(*self._context.diversion) if self._context.diversion else None
        self._stored_blobs = set(plan.blobs)
        self._free_numbers = range(len(plan.steps), len(plan.steps))

    def prepare(self, signatures: Sequence[Signature[Any]]) -> Addition | None:
        """None if they need another run: this one is gone or full, or was sent from or to somewhere else."""
        app, pool = self._app, self.connection.pool
        if (pool.working_folder(), pool.environment_token()) != (self._context.folder, self._context.environment):
            return None
        if pool.diversion() != self._diversion:
            return None
        if not self._reserve(sum(most_steps(signature, app.conf) for signature in signatures)):
            return None
        packer = self.connection.packer()
        plan, growths, publications = self._compile(signatures, packer)
        pool.admit(plan)
        if self._diversion:
            self._diversion.apply(plan)
        reserved = {step.queue for step in plan.steps if is_reserved(step.queue)}
        if not reserved.issubset(self._context.reserved):
            return None
        pool.admit_needs(needs_of(plan.steps))
        add_named_tasks(plan, mentioned_tasks(app.tasks, packer))
        if not pool.is_eager:
            add_snapshot(plan, packer)
        plan.blobs = {digest: blob for digest, blob in packer.blobs().items() if digest not in self._stored_blobs}
        self._free_numbers = self._free_numbers[len(plan.steps) :]
        return Addition(plan, growths, publications)

    def add(self, addition: Addition) -> bool:
        """False if the run has been cancelled, or is gone."""
        try:
            is_added = self.connection.store.extend(self.id, addition.plan, addition.growths)
        except UnknownResultError:
            return False
        if is_added:
            self._stored_blobs.update(addition.plan.blobs)
            publishing.after(addition.publications)
            self.connection.pool.start(self.id)
        return is_added

    def _reserve(self, count: int) -> bool:
        """Says whether that many step numbers are free now."""
        if len(self._free_numbers) < count:
            wanted = max(count, RESERVE_AHEAD)
            if self._free_numbers.stop + wanted > min(self._app.conf.max_steps, MAX_STEPS):
                return False
            with contextlib.suppress(UnknownResultError):
                first = self.connection.store.reserve(self.id, wanted)
                self._free_numbers = range(first, first + wanted)
        return len(self._free_numbers) >= count

    def _compile(self, signatures: Sequence[Signature[Any]], packer: Packer) -> Addition:
        app, first = self._app, self._free_numbers.start
        compiler = Compiler(app.tasks, app.router, app.conf, packer, first, scope=self._context.scope)
        growths = []
        for signature in signatures:
            begins = len(compiler.steps)
            plan = compiler.plan(signature, None, self._join)
            head = plan.steps[plan.head - first]
            _refuse_nodes(head)
            head.next.append(self._join)
            growths.append(Growth(first + begins, len(plan.steps) - begins, plan.head, self._join))
        if not any(signals.PUBLISH_RECEIVERS):
            return Addition(plan, growths, ())
        context = self._context
        return Addition(plan, growths, publishing.before_plan(compiler, plan, self.id, context.root, context.parent))


def _refuse_nodes(step: Step) -> None:
    """Each call is compiled alone, so a node that several take would run once for each."""
    if read_call(step.call).inputs:
        raise CanvasError(
            "An executor's call cannot take a node as an argument. Pass the node's value, or make the function a task "
            "and send the whole graph, as in task.lazy(node).delay()."
        )
