"""Ids of runs and steps.

A run's id is a UUID, and is also the id of its head step. Any other step is `<run id>.<number>`, so that no
id has to be stored, unless its signature fixed one.
"""

import os
import re
import time
from typing import Final

_OWN_ID: Final = re.compile(r"([0-9a-f-]{36})\.(\d{1,8})", re.ASCII)


def new_id() -> str:
    """A version 7 UUID. It begins with the time, which keeps a store's index compact."""
    now, noise = f"{time.time_ns() // 1_000_000:012x}", os.urandom(9).hex()
    return f"{now[:8]}-{now[8:]}-7{noise[:3]}-a{noise[3:6]}-{noise[6:]}"


def step_id(run: str, number: int, fixed: str | None) -> str:
    """`fixed` is the id in the step's call: None for none, and "" for the run's own."""
    return f"{run}.{number}" if fixed is None else fixed or run


def split(step: str) -> tuple[str, int] | None:
    match = _OWN_ID.fullmatch(step)
    return (match[1], int(match[2])) if match else None
