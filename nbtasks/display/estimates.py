"""How long a run still needs."""

import statistics
from collections.abc import Sequence

from nbtasks.display.snapshot import RunningStep

LEAST_SHARE = 0.02  # of a step's bar; less says too little about its pace


def seconds_left(running: Sequence[RunningStep], executors: int, alike: int, others: int, rate: float) -> float | None:
    """None where nothing can be said.

    Args:
        running: Some of the steps that are running.
        executors: How many are running in all.
        alike: Steps still to start whose task is one of those running.
        others: Steps still to start of any other task.
        rate: Steps that have ended in a second, so far.
    """
    durations, remaining = [], []
    for step in running:
        if step.share is not None and step.share >= LEAST_SHARE:
            durations.append(step.seconds / step.share)
            remaining.append(step.seconds / step.share - step.seconds)
    if not durations:
        if not rate or any(step.share is not None for step in running):
            return None
        return max((executors + alike + others) / rate, 1)
    if others > alike + executors:  # most of what is left is of a kind that has not been seen
        return None
    # Executors take the steps that are left in rounds, and the one that is free first starts each round.
    duration = statistics.fmean(durations)
    remaining.sort()
    rounds, extra = divmod(alike, executors)
    last = remaining[-1]
    if extra:
        last = max(last, remaining[(extra - 1) * len(remaining) // executors] + duration)
    return max(last + rounds * duration, 1)
