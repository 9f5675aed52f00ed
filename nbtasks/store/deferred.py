"""Deferred work: what a change leaves for later ones because it grows with the run. Stores keep it under "chores"."""

from enum import IntEnum


class Deferred(IntEnum):
    """The kinds of deferred work, with what their `first` and `last` mean."""

    OPEN = 0  # make the STAGED steps in this range part of the run
    REOPEN = 1  # settle the WAITING steps in this range that wait for nothing
    SWEEP = 2  # revoke the open steps in this range
    RELEASE = 3  # count down this piece (`last`) of this step's (`first`) successors
    COUNT_USES = 4  # count one use of each of these steps (`first`)
