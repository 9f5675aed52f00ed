"""Changing a run from inside a step: a replacement, more members for its group, or a retry with other arguments."""

import json
from typing import Any

from nbtasks.canvas import Canvas, group
from nbtasks.canvas.nodes import NodeFound, encoding_arguments
from nbtasks.core import needs
from nbtasks.core.calls import amend_call, write_call
from nbtasks.core.current import current_app
from nbtasks.core.ids import step_id
from nbtasks.core.plan import HAS_NEEDS, NO_STEP, QUEUED, TRANSIENT
from nbtasks.core.routing import DESTINATION
from nbtasks.exceptions import CanvasError
from nbtasks.runs.compiler import Compiler, check_size, most_steps
from nbtasks.runs.snapshots import add_named_tasks, add_snapshot
from nbtasks.store.records import Growth, Outcome, Resend
from nbtasks.tasks.request import Attempt
from nbtasks.tasks.task import Task


def replacement(attempt: Attempt, canvas: Canvas[Any]) -> Growth:
    claim = attempt.claim
    own_id = step_id(claim.run, claim.number, attempt.call.id)
    return _stage(attempt, canvas, claim.number, own_id, claim.uses, claim.flags & TRANSIENT)


def additions(attempt: Attempt) -> list[Growth]:
    if not attempt.additions:
        return []
    join = attempt.connection.reader(attempt.claim.run).record(attempt.call.join)
    canvases = list(attempt.additions)
    members = []
    while canvases:
        canvas = canvases.pop(0)
        if isinstance(canvas, group) and canvas.options.keys() <= {"task_id"} and not (canvas.args or canvas.kwargs):
            canvases[:0] = canvas.tasks  # a group directly inside a group is spliced in
        else:
            members.append(canvas)
    return [_stage(attempt, member, join.number, None, join.uses, 0) for member in members]


def _stage(attempt: Attempt, canvas: Canvas[Any], target: int, head_id: str | None, uses: int, flags: int) -> Growth:
    """The new steps stay unseen until the step's outcome is saved, so an attempt that dies adds nothing."""
    connection, run, app = attempt.connection, attempt.claim.run, current_app()
    count = most_steps(canvas, app.conf)
    while True:
        first = connection.store.reserve(run, count)
        check_size(first + count, app.conf)
        packer = connection.packer(attempt.claim)
        compiler = Compiler(app.tasks, app.router, app.conf, packer, first, scope=attempt.context.scope)
        plan = compiler.plan(canvas, head_id, attempt.call.join, uses)
        if len(plan.steps) <= count:
            break
        count = len(plan.steps)  # a graph's size is known only once it is compiled
    diversion = connection.pool.diversion()
    if diversion:
        diversion.apply(plan)
    if not connection.pool.is_eager:
        add_snapshot(plan, packer)
    add_named_tasks(plan, attempt.call.named)
    head = plan.steps[plan.head - first]
    head.next.append(target)
    head.flags |= flags
    if attempt.call.allow_failures and head.waits:
        head.floor = plan.head
    connection.store.stage(run, plan)
    return Growth(first, len(plan.steps), plan.head, target)


def resend(task: Task[Any, Any], attempt: Attempt, changes: dict[str, Any]) -> Resend:
    """A retry keeps the step's route and arguments, except for what it names."""
    claim, request, packer = attempt.claim, task.request, attempt.connection.packer(attempt.claim)
    fields: dict[str, Any] = {name: changes[name] for name in ("time_limit", "soft_time_limit") if name in changes}
    queue, priority = claim.queue, changes.get("priority", claim.priority)
    if destination := {name: changes[name] for name in DESTINATION if name in changes}:
        route = task.app.router.resolve(task.name, task, destination, request.args, request.kwargs)
        queue, fields["exchange"], fields["routing_key"] = route[:3]
    diversion = attempt.connection.pool.diversion()
    if diversion and diversion.takes(queue):
        queue, fields["routed_to"] = diversion.to, queue
    # New arguments go beside the step's own, which a resume goes back to.
    token = encoding_arguments.set(True)
    try:
        if "args" in changes:
            fields["retry_args"] = packer.arguments(changes["args"], {}, attempt.call.json).hex()
        if "kwargs" in changes:
            fields["retry_kwargs"] = packer.arguments((), changes["kwargs"], attempt.call.json).hex()
    except NodeFound as found:
        raise CanvasError(f"retry() cannot wait for the node {found.node!r}. Use self.replace(...).") from None
    finally:
        encoding_arguments.reset(token)
    attempt.connection.store.put_blobs(claim.run, NO_STEP, packer.blobs())
    return Resend(amend_call(claim.call, **fields), claim.args, queue, priority)


def wait_for_needs(task: Task[Any, Any], attempt: Attempt, outcome: Outcome) -> bool:
    """Hand back a step whose sender knew only its task's name, and so not its needs. Says whether it has."""
    claim, call = attempt.claim, attempt.call
    wanted = needs.combined(task.needs, call.sent_needs)
    if call.code or call.version or wanted == call.needs:
        return False
    # As if they had been sent, so that workers whose tasks differ do not pass it back and forth.
    fields = {
        **json.loads(claim.call),
        "needs": wanted,
        "sent_needs": {**(task.needs or {}), **(call.sent_needs or {})},
    }
    outcome.state, outcome.flags = QUEUED, HAS_NEEDS
    queue, diversion = claim.queue, attempt.connection.pool.diversion()
    if diversion and diversion.takes(queue):
        queue = diversion.to
    outcome.resend = Resend(write_call(fields), claim.args, queue, claim.priority, needs.to_text(wanted))
    return True
