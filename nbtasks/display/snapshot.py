"""A run at one moment, as plain values. `snapshot_reader` makes these; renderers read nothing else."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from nbtasks.display.drawings.figures import Box, Folded
from nbtasks.results.needs_waits import NeedsWait

Bundle: TypeAlias = Mapping[str, str]  # an object's forms, by MIME type


@dataclass(frozen=True)
class RunningStep:
    number: int
    label: str
    seconds: float  # since it started
    current: float | None = None  # these three are what it last reported
    total: float | None = None
    remark: str = ""
    has_reported: bool = False

    @property
    def share(self) -> float | None:
        """How much of its bar is full, whatever numbers the task gave."""
        if self.current is None or not self.total:
            return None
        share = self.current / self.total
        if not math.isfinite(share):
            return None
        return min(max(share, 0), 1)


@dataclass(frozen=True)
class Failure:
    number: int
    label: str
    message: str
    traceback: str


@dataclass(frozen=True)
class OutputBlock:
    """What one step printed, or what it displayed, before anything else came."""

    number: int
    label: str
    text: str | None = None
    displays: Sequence[Bundle] = ()  # empty, with no text, where they were too large to keep


@dataclass(frozen=True)
class Curve:
    number: int
    place: int | None  # in the legend; None for a faint one
    label: str
    points: Sequence[tuple[float, float]]  # with NaN for a value that cannot be drawn


@dataclass(frozen=True)
class Chart:
    metric: str
    axis: str  # what counts along it
    curves: Sequence[Curve]


@dataclass(frozen=True)
class LegendRow:
    number: int
    place: int
    label: str
    state: str
    latest: Sequence[float | None]  # of each metric
    can_prune: bool


@dataclass(frozen=True)
class CurvesSnapshot:
    run: str
    metrics: Sequence[str]
    charts: Sequence[Chart]
    legend: Sequence[LegendRow]
    steps: int  # that have recorded anything
    falls: bool  # the legend prefers low values of the first metric
    has_more_metrics: bool


@dataclass(frozen=True)
class RunSnapshot:
    id: str
    name: str
    state: str  # running, stalled, interrupted, in doubt, done, failed or cancelled
    taken: float
    sent: float | None  # None after a resume, since its times then say little
    seconds: float | None  # how long it took, once it has ended
    is_local: bool
    can_detach: bool  # it has local workers, and no steps that run elsewhere
    is_detached: bool
    lost_system: str  # what to do, if it is interrupted for want of a Dask cluster
    can_resume: bool

    folded: Folded
    counts: Mapping[Box, Counter[str]]
    marks: Mapping[Box, str]
    totals: Counter[str]
    ended: int
    rate: float  # steps that end in a second
    seconds_left: float | None

    running: Sequence[RunningStep]
    failures: Sequence[Failure]  # the first few
    unserved_queues: Sequence[str]
    lost_workers: Sequence[str]
    stale_steps: int
    cache_hits: int
    oldest_hit: float | None

    curves: CurvesSnapshot | None = None
    held_up_by: Sequence[str] = ()  # why other systems do not start the steps that they have
    needs_waits: Sequence[NeedsWait] = ()
    output: Sequence[OutputBlock] = ()
    output_is_whole: bool = True
    result: Bundle | None = None
    result_of: str | None = None  # the step's label, where the result is not the whole run's

    @property
    def is_active(self) -> bool:
        return self.state in ("running", "stalled")


@dataclass(frozen=True)
class StepSnapshot:
    number: int
    id: str
    run: str
    label: str
    state: str
    task: str
    arguments: Sequence[tuple[str, str]]  # each one's name, and its text in full
    queue: str
    priority: int
    worker: str
    attempts: int
    due_in: float | None
    started: float | None
    seconds: float | None
    marks: str
    explanation: str  # a few lines of text on why it ran, or did not
    earlier_errors: Sequence[str]
    can_prune: bool
    charts: Sequence[Chart]
    output: Sequence[OutputBlock]
    result: Bundle | None
    failure: Failure | None  # its own or, if it was skipped, that of the step which is the cause
    needs: str = ""
    peak_memory: int | None = None


@dataclass(slots=True)
class Span:
    """A step on a timeline, or neighbours that are too short to tell apart. Its times are Unix times."""

    start: float
    end: float
    state: str
    label: str
    number: int
    count: int = 1


@dataclass(frozen=True)
class Lane:
    holder: str
    worker: str
    spans: Sequence[Span]


@dataclass(frozen=True)
class TimelineSnapshot:
    start: float
    seconds: float
    lanes: Sequence[Lane]
    more_lanes: int


@dataclass(frozen=True)
class StepQuery:
    """Which steps a table shows, and in which order."""

    text: str = ""
    state: str = ""
    box: int | None = None  # its place among the drawing's boxes
    holder: str = ""  # with `since` and `until`: the steps that this executor started between those times
    since: float = 0
    until: float = 0
    sort: str = ""  # number, task, state, time, worker, or the place of an argument's column
    descending: bool = False
    page: int = 0
    page_size: int = 15


@dataclass(frozen=True)
class StepRow:
    number: int
    task: str
    label: str
    cells: Sequence[str]
    state: str
    marks: str
    seconds: float | None
    worker: str


@dataclass(frozen=True)
class StepPage:
    query: StepQuery
    box_title: str
    columns: Sequence[str]  # of arguments
    rows: Sequence[StepRow]
    page: int
    count: int  # steps that match, on all pages
