"""Changing a run from inside a step: a replacement, more members for its group, or a retry with other arguments."""

import json
from typing import Any, Final

from nbtasks import signals
from nbtasks.canvas import Canvas, group, overrides
from nbtasks.canvas.nodes import NodeFound, encoding_arguments
from nbtasks.canvas.options import deadline
from nbtasks.codec.values import Codec, Packer
from nbtasks.core import needs
from nbtasks.core.calls import amend_call, write_call
from nbtasks.core.context_variables import call_with
from nbtasks.core.current import current_app
from nbtasks.core.ids import step_id
from nbtasks.core.plan import HAS_NEEDS, NO_STEP, QUEUED, TRANSIENT, Step
from nbtasks.core.routing import DESTINATION
from nbtasks.exceptions import CanvasError, Retry
from nbtasks.runs import publishing
from nbtasks.runs.compiler import Compiler, check_size, most_steps
from nbtasks.runs.sender import mention_overrides
from nbtasks.runs.snapshots import add_named_tasks, add_snapshot
from nbtasks.store.records import Growth, Outcome, Resend
from nbtasks.tasks import models
from nbtasks.tasks.request import Attempt, Request, pack_headers, running_request
from nbtasks.tasks.retries import has_same_items
from nbtasks.tasks.task import Task

_KEPT_AS_GIVEN: Final = ("time_limit", "soft_time_limit", "shadow", "argsrepr", "kwargsrepr")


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
    if overrides.are_in_use:
        mention_overrides(app, plan.steps)
    publications = []
    request = running_request()
    if request and any(signals.PUBLISH_RECEIVERS):
        publications = publishing.before_plan(compiler, plan, run, request.root_id, request.id)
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
    publishing.after(publications)
    return Growth(first, len(plan.steps), plan.head, target)


def requeue(attempt: Attempt) -> Resend:
    """After a `Reject`."""
    claim = attempt.claim
    call = amend_call(claim.call, requeues=attempt.call.requeues + 1)
    return Resend(call, claim.args, _stored_queue(attempt, claim.queue), claim.priority)


def _stored_queue(attempt: Attempt, queue: str) -> str:
    """Where a step that is routed to this queue has to wait. On Dask, a claim has the queue that its user named."""
    diversion = attempt.connection.pool.diversion()
    return diversion.to if diversion and diversion.takes(queue) else queue


def resend(task: Task[Any, Any], attempt: Attempt, retry: Retry) -> Resend | None:
    """A retry keeps the step's route, options and arguments, except for what it names."""
    overrides.say_if_passed_over(task)
    changes, is_published = dict(retry.changes or {}), any(signals.PUBLISH_RECEIVERS)
    if not (changes or is_published):
        return None
    claim, request, packer = attempt.claim, task.request, attempt.connection.packer(attempt.claim)
    fields: dict[str, Any] = {name: changes[name] for name in _KEPT_AS_GIVEN if name in changes}
    if "expires" in changes:
        fields["expires"] = deadline(changes["expires"], task.app.conf.naive_zone())
    if "headers" in changes:
        fields["headers"] = pack_headers(changes["headers"], packer.codec)
    queue, priority = claim.queue, changes.get("priority", claim.priority)
    if destination := {name: changes[name] for name in DESTINATION if name in changes}:
        route = task.app.router.resolve(task.name, task, destination, request.args, request.kwargs)
        queue, fields["exchange"], fields["routing_key"] = route[:3]
    stored_queue = _stored_queue(attempt, queue)
    if stored_queue != queue:
        queue, fields["routed_to"] = stored_queue, queue
    step = Step(claim.task, write_call(json.loads(claim.call) | fields), b"", queue, priority, claim.source, 0, [])
    step.flags, step.delay = claim.flags, retry.when
    publications = [_publish_retry(step, request, changes, packer.codec)] if is_published else []
    call = amend_call(step.call, **_new_arguments(task, attempt, changes, packer))
    attempt.connection.store.put_blobs(claim.run, NO_STEP, packer.blobs())
    publishing.after(publications)
    return Resend(call, claim.args, queue, priority)


def _publish_retry(step: Step, request: Request, changes: dict[str, Any], codec: Codec) -> publishing.Publication:
    """Keywords that a receiver changes are added to `changes`."""
    assert request.id
    lineage = publishing.Lineage(request.id, request.root_id, request.parent_id, request.group)
    before = changes.get("kwargs", request.kwargs)
    args, kwargs = changes.get("args", request.args), dict(before)
    publication = publishing.before_step(step, lineage, request.retries + 1, args, kwargs, codec)
    if not has_same_items(kwargs, before):
        changes["kwargs"] = kwargs
    return publication


def _new_arguments(task: Task[Any, Any], attempt: Attempt, changes: dict[str, Any], packer: Packer) -> dict[str, str]:
    """They go beside the step's own, which a resume goes back to."""
    fields = {}
    args, kwargs = changes.get("args", ()), changes.get("kwargs", {})
    if task.pydantic and attempt.call.json:
        args, kwargs = models.as_json(task, 0, args, kwargs)

    def encoded(args: Any, kwargs: Any) -> str:
        return call_with(encoding_arguments, True, packer.arguments, args, kwargs, attempt.call.json).hex()

    try:
        if "args" in changes:
            fields["retry_args"] = encoded(args, {})
        if "kwargs" in changes:
            fields["retry_kwargs"] = encoded((), kwargs)
    except NodeFound as found:
        raise CanvasError(f"retry() cannot wait for the node {found.node!r}. Use self.replace(...).") from None
    return fields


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
    queue = _stored_queue(attempt, claim.queue)
    outcome.resend = Resend(write_call(fields), claim.args, queue, claim.priority, needs.to_text(wanted))
    return True
