"""Stopping a run or a step."""

import json
import time
from typing import Final

from nbtasks.core.plan import REVOKED
from nbtasks.results.connection import Connection
from nbtasks.store.records import Outcome

KILL_TIMEOUT: Final = 10.0


def revoke(connection: Connection, run: str, number: int, terminate: bool) -> None:
    """The run's head stands for the whole run."""
    if number != connection.reader(run).info().head:
        revoke_steps(connection, run, number, terminate)
        return
    abandoned = _is_abandoned(connection, run)
    connection.store.cancel(run)
    if terminate or abandoned:
        _kill(connection, run, None, abandoned)


def revoke_steps(connection: Connection, run: str, number: int, terminate: bool) -> None:
    """Stop a step or a group, and skip what depends on it."""
    numbers, abandoned = connection.reader(run).steps_of(number), _is_abandoned(connection, run)
    connection.store.revoke(run, numbers)
    if terminate or abandoned:
        _kill(connection, run, set(numbers), abandoned)


def _is_abandoned(connection: Connection, run: str) -> bool:
    return connection.is_interrupted(connection.reader(run).info())


def _kill(connection: Connection, run: str, numbers: set[int] | None, abandoned: bool) -> None:
    """Ask again until they have ended: a step that is claimed but not yet started is not killed by the first."""
    store, deadline = connection.store, time.monotonic() + KILL_TIMEOUT
    while time.monotonic() < deadline:
        info = connection.reader(run).info()
        running = []
        for lease in store.leases():
            claims = [claim for claim in lease.claims if claim.run == run]
            if numbers is not None:
                claims = [claim for claim in claims if claim.number in numbers]
            if claims:
                running.append(lease._replace(claims=claims))
        if not running:
            return
        for holder, expired, claims in running:
            if not abandoned:
                order = {"command": "terminate", "run": run, "steps": [claim.number for claim in claims]}
                store.post(holder.rpartition("/")[0], json.dumps(order))
            if abandoned or expired:  # nobody is left to say that they have ended
                store.finish_and_claim(holder, [Outcome(run, claim.number, claim.token, REVOKED) for claim in claims])
        store.wait_for_events(run, info.events, 0.2)
