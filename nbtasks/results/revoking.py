"""Stopping a run or a step."""

import json
import time
from typing import Final

from nbtasks.core.plan import REVOKED
from nbtasks.results.connection import Connection
from nbtasks.store.records import Outcome

KILL_PATIENCE: Final = 10.0


def revoke(connection: Connection, run: str, number: int, terminate: bool) -> None:
    reader, store = connection.reader(run), connection.store
    info = reader.info()
    numbers = None if number == info.head else reader.steps_of(number)
    if numbers is None:
        store.cancel(run)
    else:
        store.revoke(run, numbers)
    abandoned = connection.is_interrupted(info)
    if terminate or abandoned:
        _kill(connection, run, None if numbers is None else set(numbers), abandoned)


def _kill(connection: Connection, run: str, numbers: set[int] | None, abandoned: bool) -> None:
    """Ask again until they have ended: a step that is claimed but not yet started is not killed by the first."""
    store, deadline = connection.store, time.monotonic() + KILL_PATIENCE
    while time.monotonic() < deadline:
        info = connection.reader(run).info()
        running = {
            lease.holder: claims
            for lease in store.leases()
            if (claims := [c for c in lease.claims if c.run == run and (numbers is None or c.number in numbers)])
        }
        if not running:
            return
        for holder, claims in running.items():
            if abandoned:
                store.finish_and_claim(holder, [Outcome(run, claim.number, claim.token, REVOKED) for claim in claims])
            else:
                order = {"command": "terminate", "run": run, "steps": [claim.number for claim in claims]}
                store.post(holder.rpartition("/")[0], json.dumps(order))
        store.wait_for_events(run, info.events, 0.2)
