"""Giving the steps of a plan their sender's snapshot and seeds."""

import json
from typing import Any

from nbtasks.codec.reach import Reach
from nbtasks.codec.values import Packer
from nbtasks.core import current
from nbtasks.core.calls import amend_call, write_call
from nbtasks.core.plan import Plan
from nbtasks.snapshot.seeds import seeds_for_send
from nbtasks.snapshot.taking import take_snapshot


def snapshot_for(packer: Packer) -> str | None:
    """For the code and the values that the packer has taken so far."""
    codec = packer.codec
    if not codec.can_pickle:
        return None
    # A service that sends its project's tasks by name has workers that were deployed with that project.
    is_deployed = not (codec.private or packer.tasks or current.is_interactive())
    return take_snapshot(packer, Reach() if is_deployed else packer.reach)


def add_snapshot(plan: Plan, packer: Packer) -> None:
    fields: dict[str, Any] = {}
    if digest := snapshot_for(packer):
        fields["snapshot"] = digest
        plan.blobs = packer.blobs()
    if seeds := seeds_for_send():
        fields.update(seeds=seeds, first=plan.first)
    if not fields:
        return
    amended: dict[str, str] = {}
    for step in plan.steps:
        if step.call not in amended:
            amended[step.call] = amend_call(step.call, **fields)
        step.call = amended[step.call]


def add_named_tasks(plan: Plan, named: dict[str, dict[str, Any]] | None) -> None:
    """For steps that join a run whose context may lack the tasks that they send by name, or have older ones."""
    if named:
        amended = {call: write_call({**json.loads(call), "named": named}) for call in {it.call for it in plan.steps}}
        for step in plan.steps:
            step.call = amended[step.call]
