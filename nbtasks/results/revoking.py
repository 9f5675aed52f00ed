"""Stopping a run or a step, and pruning a group's member."""

import json
import time
from typing import Final

from nbtasks.core.plan import REVOKED
from nbtasks.exceptions import CanvasError
from nbtasks.results import doubt
from nbtasks.results.connection import Connection
from nbtasks.results.members import head_of_member, joins_of_callbacks, steps_of_member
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
    doubt.refuse_if_held(connection.reader(run).info())
    numbers, abandoned = connection.reader(run).steps_of(number), _is_abandoned(connection, run)
    connection.store.revoke(run, numbers)
    if terminate or abandoned:
        _kill(connection, run, set(numbers), abandoned)


def prune(connection: Connection, run: str, number: int) -> bool:
    """Stop the member that this step is part of, in the nearest group around it. False if that has succeeded."""
    reader = connection.reader(run)
    doubt.refuse_if_held(reader.info())
    head = head_of_member(reader, reader.record(number))
    if head is None:
        raise CanvasError(
            f"prune() leaves a member out of its group, and {reader.describe(reader.record(number))} is no member. "
            "Pick one, as in run[3].prune() or, in a chord, run.parent[3].prune(). revoke() stops any step."
        )
    pruned: set[int] = set()
    while True:  # until no step has replaced itself meanwhile
        steps = steps_of_member(reader, head)
        steps += joins_of_callbacks(reader, steps)  # or they would go on, with an empty list
        numbers = [step.number for step in steps if step.number not in pruned]
        if not numbers:
            break
        if not connection.store.prune(run, head, numbers):
            return False
        pruned.update(numbers)
    _kill(connection, run, pruned, _is_abandoned(connection, run))
    return True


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
