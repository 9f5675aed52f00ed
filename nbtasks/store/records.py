"""The values that cross the store contract."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Final, NamedTuple


class RunStatus(IntEnum):
    """Whether a run can be seen, and whether its steps may go on."""

    STAGING = 0  # unseen: being written, or being deleted
    ACTIVE = 1  # also once every step has ended
    PAUSED = 2  # being resumed: outcomes are refused for now
    CANCELLED = 3
    HELD = 4  # waits for its sender's database to commit; see `contract.runs.holding`


class EventKind(IntEnum):
    """What an event in a run's log holds. One that names a step is also a *note* of that step."""

    STATES = 0  # JSON [number, state, number, state, ...], in the order of the changes
    GROWN = 1  # JSON [by, first, count, head]; a note of the growth's target
    RESUMED = 2  # steps were rewritten: read them again
    OUTPUT = 3  # UTF-8 text
    DISPLAY = 4  # an encoded MIME bundle
    PROGRESS = 5  # see `nbtasks.codec.notes`; also kept as the running step's `value`
    ATTEMPT = 6  # the encoded error of an attempt that was not the last
    CHILD = 7  # the id of a run that the step sent
    WHY = 8  # why a cached step hit or ran; see `nbtasks.results.why`
    FILES = 9  # what an attempt read and wrote; see `nbtasks.tasks.files.usage`
    METRICS = 10  # rows from `record()`; see `nbtasks.codec.notes`
    PEAK_MEMORY = 12  # of an attempt, in bytes, as a decimal number


STAGING: Final = RunStatus.STAGING
ACTIVE: Final = RunStatus.ACTIVE
PAUSED: Final = RunStatus.PAUSED
CANCELLED: Final = RunStatus.CANCELLED
HELD: Final = RunStatus.HELD

# Plain integers, since an executor's journal writes notes with `marshal`, which takes no enums.
STATES: Final = EventKind.STATES.value
GROWN: Final = EventKind.GROWN.value
RESUMED: Final = EventKind.RESUMED.value
OUTPUT: Final = EventKind.OUTPUT.value
DISPLAY: Final = EventKind.DISPLAY.value
PROGRESS: Final = EventKind.PROGRESS.value
ATTEMPT: Final = EventKind.ATTEMPT.value
CHILD: Final = EventKind.CHILD.value
WHY: Final = EventKind.WHY.value
FILES: Final = EventKind.FILES.value
METRICS: Final = EventKind.METRICS.value
PEAK_MEMORY: Final = EventKind.PEAK_MEMORY.value

DIGEST_KEY: Final = "digest key"  # the space of the entry that `nbtasks.codec.quick_digests` needs
ANY_STEP: Final = -1
RESERVED: Final = "@"  # begins the name of a queue that ordinary workers never serve
NEEDS_MARK: Final = "\t"  # in a lane's name, before its steps' needs; no queue's name has one
MOST_COUNTED: Final = 256  # steps in a backlog
BACKLOG_LETTER: Final = "backlog"


def is_reserved(queue: str) -> bool:
    """Whether its steps run elsewhere, such as on a Celery fleet."""
    return queue.startswith(RESERVED)


def lane(owner: str, queue: str, needs: str = "") -> str:
    """Where a ready step waits. An owner's workers serve all of its queues, so those share one lane.

    Steps with needs wait apart, unless they run elsewhere.
    """
    if needs and not is_reserved(queue):
        return lane(owner, queue) + NEEDS_MARK + needs
    if owner and not queue.startswith(RESERVED):
        return owner
    return owner + queue


def split_lane(name: str) -> tuple[str, str]:
    """The lane that its steps would be in with no needs, and their needs."""
    parent, _, needs = name.partition(NEEDS_MARK)
    return parent, needs


class Backlog(NamedTuple):
    """A lane that has QUEUED steps."""

    lane: str
    priority: int  # the best among them
    steps: int  # up to MOST_COUNTED


class Relay(NamedTuple):
    """How to reach a process on this machine that answers for a store which is elsewhere."""

    address: str
    key: bytes
    folder: str  # where it keeps copies of blobs
    max_value_size: int
    keep_success: float


class NewRun(NamedTuple):
    """What a sender says of a run, besides its plan."""

    id: str
    name: str
    owner: str  # the process whose local workers run it, or "" for any worker
    context: str  # JSON, for executors and readers
    keep_success: float  # seconds after its last activity; 0 is forever
    keep_failure: float
    is_named: bool = False  # a user gave it its name, so it can be found by that, and is kept


class Run(NamedTuple):
    """A run as stored, without its steps."""

    id: str
    name: str
    owner: str
    context: str
    status: int
    head: int
    size: int  # step numbers given out, staged ones too
    total: int  # steps that are part of it, joins too
    open: int  # of those, not ended
    failed: int  # of those, FAILURE or REVOKED
    events: int  # the cursor at the end of its log
    created: float
    updated: float
    kept: int = 0  # 1 if it never expires


class RunPage(NamedTuple):
    """A stretch of a store's history, newest first."""

    runs: list[Run]
    cursor: float | None  # where the next page begins; None after the last


class Record(NamedTuple):
    """A step as stored. The fields that `plan.Step` also has mean the same."""

    number: int
    state: int
    flags: int
    task: str
    call: str
    args: bytes
    queue: str
    priority: int
    source: int
    floor: int
    cause: int
    uses: int
    value: bytes  # a result, an error, or the latest progress; b"" for none
    holder: str  # the executor that claimed it last
    retries: int
    losses: int
    due: float  # when it was, or will be, queued
    started: float
    ended: float


class Value(NamedTuple):
    """The part of a record that reading a result needs."""

    state: int
    flags: int
    value: bytes


class Shape(NamedTuple):
    """The part of a record that drawing a run needs."""

    state: int
    flags: int
    task: str
    call: str
    queue: str
    source: int


class Event(NamedTuple):
    """One entry of a run's log. `EventKind` says what `data` is."""

    kind: int
    step: int
    data: bytes


class Claim(NamedTuple):
    """A step that an executor now holds, with what it needs to run it."""

    run: str
    context: str
    number: int
    token: int  # counts the step's claims, so that a late outcome can be told apart
    flags: int
    task: str
    call: str
    args: bytes
    queue: str
    priority: int
    source: int
    uses: int
    retries: int
    losses: int
    given: Value | None  # the source's; None where it has no source


class Growth(NamedTuple):
    """Staged steps that join the run when the step that made them finishes."""

    first: int
    size: int
    head: int  # has `target` among its successors
    target: int  # waits for one more step: the finishing step itself (replace), or a join (add_to_chord)


class Resend(NamedTuple):
    """What a retry changes in its step."""

    call: str
    args: bytes
    queue: str
    priority: int
    needs: str | None = None  # new ones, for which the outcome adds HAS_NEEDS


@dataclass(slots=True)
class Outcome:
    """How a claim ends. `state` is one of:

    - SUCCESS, FAILURE, REVOKED: the step ends with `value`. The last two pass on the step's own number as
      the cause (a REVOKED outcome is an expiry; a step that a user revoked is DOOMED). With the flag IGNORED, the
      cause is that of a revocation.
    - QUEUED: handed back, keeping its place in the queue. With `lost`, that counts as a loss.
    - DELAYED: a retry, queued again after `delay` seconds; `value` is the error that led to it.
    - WAITING: replaced by the growth that targets it. It gets REPLACED, and that head's number as its value.
    """

    run: str
    number: int
    token: int
    state: int
    value: bytes = b""
    started: float = 0  # 0 leaves the time of the claim
    ended: float = 0  # 0 is now
    flags: int = 0  # added to the step's
    delay: float = 0
    lost: bool = False
    resend: Resend | None = None
    notes: Sequence[tuple[int, bytes]] = ()  # (kind, data), logged before the change of state
    used: Sequence[int] = ()  # TRANSIENT steps whose values it is done with
    growths: Sequence[Growth] = ()


class ClaimRequest(NamedTuple):
    """What an executor asks for: from the first of `lanes` that has a step ready, the one whose turn it is.

    Steps of the same task and priority that come directly after it, in its run and then in newer ones, are claimed
    too, up to `batches[task]` in all (`others` for a task not named there), unless one is ALONE, has a rate limit
    or has a cap.
    """

    lanes: Sequence[str]
    batches: Mapping[str, int]
    others: int = 1


class SharingRequest(NamedTuple):
    """What an executor asks for while it runs other steps: capped steps of `tasks` that are not ALONE."""

    serial: int  # differs from that of the holder's call before, unless this one repeats it
    lanes: Sequence[str]
    tasks: Sequence[str]
    most: int  # how many it has room for
    skipped_runs: Sequence[str] = ()  # their steps cannot share its process
    scope: str = ""  # behind other work, it looks only for steps with this scope or none

    @property
    def gates(self) -> list[str]:
        """The names of those that such steps may wait at."""
        return [task + scope for scope in dict.fromkeys([self.scope, ""]) for task in self.tasks]


class MoreClaims(NamedTuple):
    """The answer to a `SharingRequest`."""

    claims: list[Claim]
    others_wait: bool  # it is the turn of a step that could start, and that the request leaves out
    again: float  # seconds until a timer or deferred work gives more to do, or infinity
    waiting: Claim | None = None  # that step, if it is CAPPED and not ALONE; it is only described, and stays QUEUED


class Ready(NamedTuple):
    """What a broker has to be told of."""

    first: dict[str, tuple[str, int]]  # for each queue with QUEUED steps, the run and number of a foremost one
    again: float  # seconds until `finish_and_claim` would queue more, or infinity


class Change(NamedTuple):
    """What a resume makes of one step."""

    number: int
    state: int | None  # WAITING: reset to run again; STAGED: taken out of the run; None: stays as it is
    call: str  # not written to a STARTED step that stays as it is
    set_flags: int
    clear_flags: int
    floor: int
    uses: int
    waits: int  # this and `cause` are written only with WAITING
    cause: int
    cap: int | None = None  # makes it CAPPED with this cap, or with none for 0; not for a STARTED step that stays
    needs: str | None = None  # only with WAITING: new ones, which also decide HAS_NEEDS


class Worker(NamedTuple):
    """A worker, as its last heartbeat described it."""

    id: str
    info: str  # JSON
    age: float  # seconds since its last heartbeat

    @property
    def details(self) -> dict[str, Any]:
        """Its `info`, or nothing if that is damaged."""
        with contextlib.suppress(ValueError):
            info = json.loads(self.info)
            if isinstance(info, dict):
                return info
        return {}


def served_queues(workers: Sequence[Worker]) -> set[str]:
    return {str(queue) for worker in workers for queue in worker.details.get("queues", ())}


class Lease(NamedTuple):
    """An executor's lease."""

    holder: str
    expired: bool
    claims: list[Claim]
