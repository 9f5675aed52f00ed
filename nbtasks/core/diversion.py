"""Handing the steps of some queues to another system, such as a Dask cluster, after they have been routed."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from nbtasks.core.calls import amend_call
from nbtasks.core.plan import Plan
from nbtasks.core.routing import RESERVED
from nbtasks.core.run_context import read_context

DASK: Final = "dask"
DASK_QUEUE: Final = RESERVED + DASK


class Diversion(NamedTuple):
    """A run keeps the one that it was sent with, so what its steps add or send follows it too."""

    to: str  # a reserved queue
    queues: Sequence[str] | None  # None is all of them

    def takes(self, queue: str) -> bool:
        if not queue or queue.startswith(RESERVED):  # a join, or a step that runs elsewhere already
            return False
        return self.queues is None or queue in self.queues

    def apply(self, plan: Plan) -> None:
        for step in plan.steps:
            if step.interval:  # also of one that stays here, since a retry may move it
                step.call = amend_call(step.call, interval=step.interval)
            if self.takes(step.queue):
                step.call = amend_call(step.call, routed_to=step.queue)
                step.queue = self.to


def advice_on_interruption(context: str) -> str:
    """What to say of an interrupted run with this context, or nothing if it was sent with no diversion."""
    if not read_context(context).diversion:
        return ""
    return (
        "Its Dask cluster is lost or closed, or the process that sent it has ended. Connect to a cluster again, with "
        "DaskWorkers(app, client) or %nbtasks connect client, and then resume()."
    )
