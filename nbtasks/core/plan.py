"""The flat plan that a canvas compiles to, and the states that its steps go through.

Steps are numbered within their run. A step *ends* once, and that counts down its successors. When a
step has nothing left to wait for it is *settled* by `settle`, which is all that a store knows of failure.
"""

from dataclasses import dataclass, field
from enum import IntEnum, IntFlag
from typing import Any, Final


class State(IntEnum):
    """Where a step is. Stores keep these numbers and compare them by order. docs/guarantees.md has the transitions."""

    STAGED = 0  # written, but not part of the run (yet, or any more)
    WAITING = 1  # for its predecessors
    DELAYED = 2  # for a time: a countdown, an eta or a retry
    THROTTLED = 3  # for its task's rate limit, or for room under its cap
    QUEUED = 4  # for a worker
    STARTED = 5
    SUCCESS = 6  # this state and those after it are ended
    FAILURE = 7
    REVOKED = 8
    SKIPPED = 9  # something before it failed or was revoked
    UNUSED = 10  # an errback, or part of one, that was not needed
    PRUNED = 11  # it, or something before it, was pruned: a join goes on without it


class Flag(IntFlag):
    """What is special about a step."""

    JOIN = 1  # has no code; its value is the list of its members' values
    REPLACED = 2  # has no code any more; `value` is the number of the step that stands for it
    ERRBACK = 4  # runs only after a failure
    ALONE = 8  # never claimed in a batch
    AT_MOST_ONCE = 16  # acks_late=False
    TRANSIENT = 32  # ignore_result: its value is dropped when `uses` reaches zero
    DOOMED = 64  # revoked while it ran: ends as REVOKED whatever its worker says
    GREW = 128  # a join that `add_to_chord` gave more members; its GROWN notes list them
    RAN_AGAIN = 256  # started again after its worker was lost
    CACHED = 512  # its value came from the cache
    STALE = 1024  # kept by a resume, though its task's code has changed
    FORGOTTEN = 2048
    SCOPED = 16384  # its task's rate limit and cap are those within its `scope`
    CAPPED = 32768  # counts towards its task's cap while it is STARTED; never claimed in a batch
    HAS_NEEDS = 65536  # waits in the lane for its `needs`
    TO_PRUNE = 1 << 20  # never runs again: it ends as PRUNED when it is settled, or its worker reports
    IGNORED = 1 << 21  # its task raised `Ignore`: it is REVOKED, and nothing catches that


# The same as plain integers, which is what plans, records and outcomes hold. `marshal` and `str(list)` do not take
# enums, and `IntFlag`'s operators are over 30 times slower. `State(n)` and `Flag(n)` give a number's name.
STAGED: Final = State.STAGED.value
WAITING: Final = State.WAITING.value
DELAYED: Final = State.DELAYED.value
THROTTLED: Final = State.THROTTLED.value
QUEUED: Final = State.QUEUED.value
STARTED: Final = State.STARTED.value
SUCCESS: Final = State.SUCCESS.value
FAILURE: Final = State.FAILURE.value
REVOKED: Final = State.REVOKED.value
SKIPPED: Final = State.SKIPPED.value
UNUSED: Final = State.UNUSED.value
PRUNED: Final = State.PRUNED.value

STATE_NAMES: Final = (
    "staged", "waiting", "delayed", "throttled", "queued", "running",
    "done", "failed", "cancelled", "skipped", "unused", "pruned",
)  # fmt: skip

JOIN: Final = Flag.JOIN.value
REPLACED: Final = Flag.REPLACED.value
ERRBACK: Final = Flag.ERRBACK.value
ALONE: Final = Flag.ALONE.value
AT_MOST_ONCE: Final = Flag.AT_MOST_ONCE.value
TRANSIENT: Final = Flag.TRANSIENT.value
DOOMED: Final = Flag.DOOMED.value
GREW: Final = Flag.GREW.value
RAN_AGAIN: Final = Flag.RAN_AGAIN.value
CACHED: Final = Flag.CACHED.value
STALE: Final = Flag.STALE.value
FORGOTTEN: Final = Flag.FORGOTTEN.value
SCOPED: Final = Flag.SCOPED.value
CAPPED: Final = Flag.CAPPED.value
HAS_NEEDS: Final = Flag.HAS_NEEDS.value
TO_PRUNE: Final = Flag.TO_PRUNE.value
IGNORED: Final = Flag.IGNORED.value
NO_CODE: Final = JOIN | REPLACED

NO_STEP: Final = -1
MAX_STEPS: Final = 1 << 24

# A step's `cause` is the least of its predecessors' causes. A failed step passes on its own number, and
# a revoked one `~number`, which is below every `floor`, so that nothing catches a revocation.
NO_CAUSE: Final = 1 << 30
NOT_NEEDED: Final = -(1 << 30)
LEFT_OUT: Final = NO_CAUSE - 1  # what a pruned step passes on; any failure comes before it


@dataclass(slots=True)
class Step:
    """One node of a plan. A store keeps `call`, `args` and `source` for the reader without looking inside."""

    task: str  # "" for a join
    call: str  # JSON: see `nbtasks.core.calls`
    args: bytes  # encoded arguments, or a join's members
    queue: str
    priority: int
    source: int  # the step before it in its chain, whose value it is given unless it is immutable
    waits: int  # how many steps have to end before it
    next: list[int]  # its successors
    flags: int = 0
    floor: int = NO_CAUSE  # it catches failures of steps numbered from here up
    uses: int = 0  # how many steps will read its value
    delay: float = 0  # seconds from being ready to being queued
    eta: float = 0  # not queued before this Unix time
    interval: float = 0  # least seconds between two starts of its task
    cap: int = 0  # with CAPPED: it starts only while fewer of its task run; the same for a task throughout a run
    needs: str = ""  # with HAS_NEEDS: see `nbtasks.core.needs.to_text`
    scope: str = ""  # with SCOPED: follows `task` in the name of its gate; the same throughout a run


@dataclass(slots=True)
class Plan:
    """Steps numbered from `first`, with what they refer to."""

    steps: list[Step]
    head: int  # the step whose value is the canvas's
    first: int = 0
    fixed_ids: dict[str, int] = field(default_factory=dict)
    blobs: dict[str, Any] = field(default_factory=dict)  # content hash -> bytes-like


def settle(number: int, flags: int, floor: int, cause: int) -> tuple[int, int]:
    """The state of a step that waits for nothing more, and the cause that it keeps and passes on."""
    caught = floor <= cause < LEFT_OUT
    if cause == NOT_NEEDED or (flags & ERRBACK and not flags & REPLACED and not caught):
        return UNUSED, NOT_NEEDED
    if flags & TO_PRUNE or cause == LEFT_OUT:
        return (SUCCESS, NO_CAUSE) if flags & JOIN and not flags & TO_PRUNE else (PRUNED, LEFT_OUT)
    if cause != NO_CAUSE and (flags & REPLACED or (flags & GREW and not caught)):
        # Steps added later are numbered above every floor, so their failure counts as this step's own.
        return SKIPPED, number if cause >= 0 else cause
    if cause != NO_CAUSE and not caught:
        return SKIPPED, cause
    if flags & NO_CODE:
        return SUCCESS, NO_CAUSE
    return QUEUED, NO_CAUSE
