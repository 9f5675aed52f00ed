"""`@task(cache=True)`. The key is worked out by the executor, from the code and the files that it really has."""

import time
from typing import Any

from nbtasks.app import CACHE
from nbtasks.codec.fingerprint import Doubt, Fingerprinter
from nbtasks.codec.values import RESULT, join_parts, split_parts
from nbtasks.exceptions import DecodeError
from nbtasks.notes import Progress
from nbtasks.plan import CACHED
from nbtasks.request import Attempt, Request
from nbtasks.store.records import Outcome
from nbtasks.task import Task


def key_for(task: Task[Any, Any], request: Request, attempt: Attempt) -> str | None:
    """None where anything that the result may depend on cannot be told from a changed one."""
    args, kwargs = request.args, request.kwargs
    try:
        if task.parameters and not attempt.call.over:  # f(1), f(x=1) and a default of 1 are the same call
            bound = task.parameters.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        arguments = Fingerprinter(world=True)
        arguments.folders = True
        digests = Fingerprinter(world=True).digest(task), arguments.digest([args, kwargs])
        return Fingerprinter().digest([*digests, attempt.call.over, attempt.call.json]).hex()
    except (Doubt, TypeError):
        return None


def recall(key: str, attempt: Attempt, outcome: Outcome) -> bool:
    claim, client = attempt.claim, attempt.client
    entry = client.store.entry(CACHE + claim.task, key)
    if entry is None:
        return False
    try:
        made, (value,) = split_parts(entry)
        client.store.put_blobs(claim.run, claim.number, dict.fromkeys(client.codec.blobs_of(RESULT, value)))
    except (KeyError, ValueError, DecodeError):
        return False
    outcome.value, outcome.flags = value, CACHED
    attempt.progress = Progress("CACHED", current=made)  # when the result was made, for the view
    return True


def remember(key: str, attempt: Attempt, outcome: Outcome) -> None:
    """The entry lasts as long as the run that holds the value's blobs."""
    if outcome.value:
        entry = join_parts(time.time(), [outcome.value])
        attempt.client.store.put_entry(CACHE + attempt.claim.task, key, entry, run=attempt.claim.run)
