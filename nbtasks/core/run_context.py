"""What a run remembers of where it was sent or resumed. A store keeps it as JSON, and gives it with each claim."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbtasks.core.json_fields import write_fields


@dataclass(frozen=True)
class RunContext:
    root: str | None = None  # the id of the first step of the run that began it all, where that is not the run's own
    parent: str | None = None  # the id of the step that sent it
    scheduled_at: str | None = None  # the tick that sent it, in ISO 8601
    tick: str | None = None  # that tick's entry; see `runs.ticks`
    notebook: str | None = None
    notebook_marks: Mapping[str, str] = field(default_factory=dict)  # what identifies it after a rename
    scope: str = ""  # of the rate limits and caps of its notebook's own tasks; see `runs.scopes`
    folder: str | None = None  # where its local workers run it
    environment: str | None = None  # names the sender's environment among those that its local workers have
    resumed: float | None = None  # when, so that executors see a resumed run as a new one
    detached: bool = False  # its local workers go on with it after their owner has ended
    awaited: Sequence[str] = ()  # the runs whose values it waits for, which are detached with it
    reserved: Sequence[str] = ()  # the queues of its steps that run elsewhere
    diversion: Sequence[Any] = ()  # the fields of the `Diversion` that it was sent with
    named: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # `Call` fields of tasks that it may send by name

    def dumps(self) -> str:
        return write_fields([(name, value) for name, value in vars(self).items() if value])


@functools.lru_cache(maxsize=256)
def read_context(text: str) -> RunContext:
    stored = json.loads(text)
    return RunContext(**{name: stored[name] for name in stored.keys() & RunContext.__dataclass_fields__.keys()})
