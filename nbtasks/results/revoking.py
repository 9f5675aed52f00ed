"""Stopping a run or a step, pruning a group's member, and forgetting."""

import json
import signal
import time
from typing import Any, Final

from nbtasks.core.calls import read_call
from nbtasks.core.plan import REVOKED, SUCCESS
from nbtasks.exceptions import CanvasError, ConfigurationError
from nbtasks.results import doubt
from nbtasks.results.connection import Connection
from nbtasks.results.dependencies import Dependencies
from nbtasks.results.members import head_of_member, joins_of_callbacks, steps_of_member
from nbtasks.results.reader import Reader
from nbtasks.results.revoked_steps import announcing
from nbtasks.store.records import Outcome

KILL_TIMEOUT: Final = 10.0


def signal_number(given: Any) -> int | None:
    """From a number or a name, such as "SIGINT" or "INT"."""
    if given is None:
        return None
    try:
        if isinstance(given, str):
            return signal.Signals[f"SIG{given.upper().removeprefix('SIG')}"].value
        return signal.Signals(given).value
    except (KeyError, ValueError):
        raise ConfigurationError(f"There is no signal {given!r}. Give a name such as 'SIGINT', or a number.") from None


def revoke(connection: Connection, run: str, number: int, terminate: bool, signum: int | None = None) -> None:
    """The run's head stands for the whole run."""
    if number != connection.reader(run).info().head:
        revoke_steps(connection, run, number, terminate, signum)
        return
    abandoned = _is_abandoned(connection, run)
    with announcing(connection.reader(run), None):
        connection.store.cancel(run)
    if terminate or abandoned:
        _kill(connection, run, None, abandoned, signum)


def revoke_steps(connection: Connection, run: str, number: int, terminate: bool, signum: int | None = None) -> None:
    """Stop a step or a group, and skip what depends on it."""
    doubt.refuse_if_held(connection.reader(run).info())
    numbers, abandoned = connection.reader(run).steps_of(number), _is_abandoned(connection, run)
    with announcing(connection.reader(run), numbers):
        connection.store.revoke(run, numbers)
    if terminate or abandoned:
        _kill(connection, run, set(numbers), abandoned, signum)


def forget(connection: Connection, run: str, number: int) -> None:
    """The run's head stands for the whole run."""
    info = connection.reader(run).info()
    if number == info.head and connection.is_interrupted(info):
        connection.store.cancel(run)
    connection.store.forget(run, None if number == info.head else number)


def prune(connection: Connection, run: str, number: int) -> bool:
    """Stop the member that this step is part of, in the nearest group around it. False if that has succeeded."""
    reader = connection.reader(run)
    doubt.refuse_if_held(reader.info())
    head = _member_to_prune(reader, number)
    if reader.record(head).state == SUCCESS:
        return False
    pruned: set[int] = set()
    while True:  # until no step has replaced itself meanwhile
        numbers = [step for step in _steps_to_prune(reader, head) if step not in pruned]
        if not numbers:
            break
        if not connection.store.prune(run, head, numbers):
            return False
        pruned.update(numbers)
    _kill(connection, run, pruned, _is_abandoned(connection, run))
    return True


def _member_to_prune(reader: Reader, number: int) -> int:
    record = reader.record(number)
    head = head_of_member(reader, record)
    if head is None:
        head = Dependencies(reader.outline(), reader.info().head).member_served_by(number)
    if head is None:
        raise CanvasError(
            f"prune() leaves a member out of its group, and {reader.describe(record)} is no member. "
            "Pick one, as in run[3].prune() or, in a chord, run.parent[3].prune(). revoke() stops any step."
        )
    return head


def _steps_to_prune(reader: Reader, head: int) -> list[int]:
    steps = steps_of_member(reader, head)
    steps += joins_of_callbacks(reader, steps)  # or they would go on, with an empty list
    if not any(read_call(step.call).inputs or read_call(step.call).keys for step in steps):
        return [step.number for step in steps]
    # In a graph it may have steps outside its group, and others may share those inside.
    dependencies = Dependencies(reader.outline(), reader.info().head)
    if dependencies.is_needed_by_the_run(head):
        raise CanvasError(
            f"{reader.describe(reader.record(head))} cannot be left out: the run's result also takes its value from "
            "outside its group. revoke() stops it, and all that takes its value."
        )
    return [head, *dependencies.pruned_with(head)]


def _is_abandoned(connection: Connection, run: str) -> bool:
    return connection.is_interrupted(connection.reader(run).info())


def _kill(
    connection: Connection, run: str, numbers: set[int] | None, abandoned: bool, signum: int | None = None
) -> None:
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
                steps = [claim.number for claim in claims]
                if signum:  # so that they end as revoked, whatever they make of the signal
                    store.revoke(run, steps)
                order = {"command": "terminate", "run": run, "steps": steps, "signal": signum}
                store.post(holder.rpartition("/")[0], json.dumps(order))
            if abandoned or expired:  # nobody is left to say that they have ended
                store.finish_and_claim(holder, [Outcome(run, claim.number, claim.token, REVOKED) for claim in claims])
        store.wait_for_events(run, info.events, 0.2)
