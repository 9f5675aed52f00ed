"""The mark on a run that a schedule sent. An entry's name may hold arguments, so with a secret it is encrypted."""

import dataclasses
import json
from datetime import datetime
from typing import Final, NamedTuple

from nbtasks.codec.values import Codec
from nbtasks.core.run_context import read_context
from nbtasks.exceptions import TrustError
from nbtasks.store.records import NewRun, Run

SEPARATOR: Final = " @ "
_PURPOSE: Final = b"schedule tick"


class Tick(NamedTuple):
    entry: str
    time: str  # as `time_text` gives it
    space: str  # of its schedule's states, which tells it from another notebook's entry of that name

    @property
    def name(self) -> str:
        return f"{self.entry}{SEPARATOR}{self.time}"


def time_text(moment: datetime) -> str:
    """In the schedule's zone, with as much as it takes to tell one tick from the next."""
    text = moment.replace(tzinfo=None).isoformat(" ", "milliseconds" if moment.microsecond else "seconds")
    is_in_repeated_hour = moment.replace(fold=0).utcoffset() != moment.replace(fold=1).utcoffset()
    return f"{text}{moment:%z}" if is_in_repeated_hour else text


def marked(run: NewRun, tick: Tick, codec: Codec) -> NewRun:
    mark = codec.encrypt(_PURPOSE, json.dumps(tick).encode()).hex()
    return run._replace(context=dataclasses.replace(read_context(run.context), tick=mark).dumps())


def tick_of(run: Run, codec: Codec) -> Tick | None:
    """Where the entry cannot be read, or format 1 did not note it, the run's own name stands in."""
    context = read_context(run.context)
    if not context.scheduled_at:
        return None
    try:
        return Tick(*json.loads(codec.decrypt(_PURPOSE, bytes.fromhex(context.tick or ""))))
    except (TrustError, TypeError, ValueError):
        return Tick(run.name, time_text(datetime.fromisoformat(context.scheduled_at)), "")


def name_of(run: Run, codec: Codec) -> str:
    """What tables call a run."""
    tick = tick_of(run, codec)
    return tick.name if tick else run.name
