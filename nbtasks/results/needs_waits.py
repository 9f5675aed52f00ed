"""What a run's queued steps wait for, where they have needs."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from nbtasks.core import needs
from nbtasks.core.calls import read_call
from nbtasks.core.needs import Amounts
from nbtasks.core.plan import HAS_NEEDS
from nbtasks.core.reprs import short_name
from nbtasks.store.contract import Store
from nbtasks.store.records import Shape, Worker, is_reserved, split_lane


class NeedsWait(NamedTuple):
    """Why the steps of one task, with the same needs and queue, are queued."""

    text: str
    is_hopeless: bool  # until another worker starts


class StepsWithNeeds(NamedTuple):
    task: str
    queue: str
    needs: str


def steps_with_needs(steps: Mapping[int, Shape]) -> dict[StepsWithNeeds, list[int]]:
    found: dict[StepsWithNeeds, list[int]] = {}
    for number, step in steps.items():
        if step.flags & HAS_NEEDS and not is_reserved(step.queue):
            text = needs.to_text(read_call(step.call).needs)
            found.setdefault(StepsWithNeeds(step.task, step.queue, text), []).append(number)
    return found


def explain_wait(steps: StepsWithNeeds, owner: str, workers: Iterable[Worker]) -> NeedsWait | None:
    """None where it is not their needs that they wait for."""
    task, wanted = short_name(steps.task), needs.from_text(steps.needs)
    serving = _serving(steps.queue, owner, workers)
    able = _able(wanted, serving)
    if serving and not able and not owner:
        return NeedsWait(_no_worker_has(wanted, task, steps.queue, serving), is_hopeless=True)
    short = [needs.lacking(wanted, _free(worker)) for worker in able]
    if not (short and all(short)):
        return None
    names = sorted({name for lacking in short for name in lacking})
    used, total = (_sum(able, what, names) for what in ("in_use", "capacity"))
    in_use = ", ".join(f"{name} {used[name]} of {total[name]}" for name in names)
    return NeedsWait(
        f"{task} waits for {needs.describe({name: wanted[name] for name in names})}. In use: {in_use}.", False
    )


def unmet_on_fleet(store: Store, queues: Iterable[str], workers: Sequence[Worker]) -> str:
    """A sentence on some steps, of any run, that no worker of their queue could ever start."""
    for backlog in store.backlogs(list(queues)):
        queue, text = split_lane(backlog.lane)
        wanted, serving = needs.from_text(text), _serving(queue, "", workers)
        if serving and not _able(wanted, serving):
            return _no_worker_has(wanted, "a waiting step", queue, serving)
    return ""


def _no_worker_has(wanted: Amounts, who: str, queue: str, serving: Sequence[Worker]) -> str:
    nearest = min((needs.lacking(wanted, worker.details["capacity"]) for worker in serving), key=len)
    command = f"nbtasks worker -Q {shlex.quote(queue)} --capacity {needs.describe(nearest).replace(' ', '')}"
    return (
        f"No worker of the queue {queue!r} has {needs.describe(wanted)}, which {who} needs. Start one with: {command}"
    )


def _serving(queue: str, owner: str, workers: Iterable[Worker]) -> list[Worker]:
    known = [worker for worker in workers if "capacity" in worker.details and worker.details.get("owner") == owner]
    return [worker for worker in known if owner or queue in worker.details.get("queues", ())]


def _able(wanted: Amounts, workers: Iterable[Worker]) -> list[Worker]:
    return [worker for worker in workers if not needs.lacking(wanted, worker.details["capacity"])]


def _free(worker: Worker) -> Amounts:
    in_use = worker.details["in_use"]
    return {name: round(amount - in_use.get(name, 0), 3) for name, amount in worker.details["capacity"].items()}


def _sum(workers: Sequence[Worker], what: str, names: Iterable[str]) -> dict[str, float | str]:
    amounts = [worker.details[what] for worker in workers]
    sums = {name: round(sum(each.get(name, 0) for each in amounts), 3) for name in names}
    return needs.as_typed(sums, is_capacity=what == "capacity")
