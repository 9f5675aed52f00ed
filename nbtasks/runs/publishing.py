"""The signals `before_task_publish` and `after_task_publish`. Their receivers see each step as Celery's message."""

import json
import os
import socket
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, Final, NamedTuple

from nbtasks import signals
from nbtasks.canvas.options import checked_options
from nbtasks.codec.values import Codec
from nbtasks.core.calls import Call, calls_a_task, read_call, write_call
from nbtasks.core.ids import step_id
from nbtasks.core.plan import NO_STEP, TRANSIENT, Plan, Step
from nbtasks.core.reprs import brief
from nbtasks.exceptions import ConfigurationError
from nbtasks.runs.compiler import Compiler
from nbtasks.tasks.request import pack_headers, unpack_headers

_CHANGEABLE: Final = ("shadow", "argsrepr", "kwargsrepr")


class Publication(NamedTuple):
    """A step that is about to be sent, with the details that both signals have."""

    task: str
    details: dict[str, Any]


class Lineage(NamedTuple):
    """The ids that place a step among others."""

    id: str
    root_id: str | None
    parent_id: str | None
    group: str | None


def before_plan(compiler: Compiler, plan: Plan, run: str, root: str | None, parent: str | None) -> list[Publication]:
    """Tell receivers of each step, and put what they change into it."""
    packer = compiler.packer
    assert packer

    def id_of(number: int) -> str | None:
        if number == NO_STEP:
            return None
        own = read_call(plan.steps[number - plan.first].call).id if number >= plan.first else None
        return step_id(run, number, own)

    publications = []
    for number, step in enumerate(plan.steps, plan.first):
        call = read_call(step.call)
        if not calls_a_task(step.task, call):
            continue
        args, given = compiler.arguments[number]
        kwargs = dict(given)
        own_id = step_id(run, number, call.id)
        lineage = Lineage(own_id, root or own_id, id_of(step.source) or parent, id_of(call.join))
        publications.append(before_step(step, lineage, 0, args, kwargs, packer.codec))
        if signals.before_task_publish.receivers:  # they may have changed any argument in place
            step.args = packer.arguments(args, kwargs, call.json)
    plan.blobs = packer.blobs()
    return publications


def before_step(
    step: Step, lineage: Lineage, retries: int, args: tuple[Any, ...], kwargs: dict[str, Any], codec: Codec
) -> Publication:
    """Receivers may change `kwargs` in place. What they change in its headers goes into `step.call`."""
    call = read_call(step.call)
    own = unpack_headers(call, codec) or {}
    standard = _standard_headers(step, call, args, kwargs) | lineage._asdict() | {"retries": retries}
    headers = standard | own
    details = {
        "body": (args, kwargs, dict.fromkeys(("callbacks", "errbacks", "chain", "chord"))),
        "headers": headers,
        "exchange": call.exchange or "",
        "routing_key": call.routing_key or call.routed_to or step.queue,
    }
    properties = {"correlation_id": lineage.id, "reply_to": "", "priority": step.priority}
    signals.before_task_publish.send(step.task, **details, properties=properties, declare=[], retry_policy={})

    changed = {name: headers[name] for name in standard if name in headers and headers[name] != standard[name]}
    fixed = changed.keys() - own.keys() - set(_CHANGEABLE)
    if properties.get("priority") != step.priority:
        fixed.add("priority")
    if fixed:
        raise ConfigurationError(
            f"A before_task_publish receiver changed the {min(fixed)!r} of {step.task}. It can add headers, and "
            "change the arguments, 'shadow', 'argsrepr' and 'kwargsrepr'. Give the rest to apply_async()."
        )
    fields = checked_options({name: changed.get(name) for name in _CHANGEABLE})
    if call.locals is None and not fields.keys().isdisjoint(("argsrepr", "kwargsrepr")):
        fields["locals"] = False
    added = {name: value for name, value in headers.items() if name in own or name not in standard}
    if added or own:
        fields["headers"] = pack_headers(checked_options({"headers": added})["headers"], codec)
    if fields:
        step.call = write_call({**json.loads(step.call), **fields})
    return Publication(step.task, details)


def _standard_headers(step: Step, call: Call, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    eta = max(step.eta, step.delay and time.time() + step.delay)
    return {
        "lang": "py",
        "task": step.task,
        "shadow": call.shadow,
        "eta": _iso(eta),
        "expires": _iso(call.expires),
        "timelimit": [call.time_limit, call.soft_time_limit],
        "argsrepr": brief(args) if call.argsrepr is None else call.argsrepr,
        "kwargsrepr": brief(kwargs) if call.kwargsrepr is None else call.kwargsrepr,
        "origin": f"gen{os.getpid()}@{socket.gethostname()}",
        "ignore_result": bool(step.flags & TRANSIENT),
    }


def _iso(moment: float | None) -> str | None:
    return datetime.fromtimestamp(moment, UTC).isoformat() if moment else None


def after(publications: Iterable[Publication]) -> None:
    for task, details in publications:
        signals.after_task_publish.send(task, **details)
