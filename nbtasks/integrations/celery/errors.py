"""What goes wrong with a fleet, and its tasks' failures as stored errors."""

import builtins
import contextlib
from collections.abc import Iterator
from typing import Any, Final

from nbtasks import exceptions
from nbtasks.codec import json_values
from nbtasks.codec.plain_errors import LONGEST_TEXT, error_record
from nbtasks.codec.values import join_parts
from nbtasks.exceptions import NbtasksError

_OURS_TOO: Final = {
    "NotRegistered": "A Celery worker took the message, and has no task of that name",
    "TimeLimitExceeded": "The task passed its time limit",
    "SoftTimeLimitExceeded": "The task passed its soft time limit",
    "MaxRetriesExceededError": "The task has no retries left",
    "WorkerLostError": "The process that ran the task died",
    "TaskRevokedError": "The fleet revoked the task",
}


class FleetError(NbtasksError):
    """The fleet cannot do what a step needs."""


class FleetUnavailableError(FleetError):
    """The fleet's broker or result backend cannot be reached."""


@contextlib.contextmanager
def reaching(part: str, *errors: type[BaseException]) -> Iterator[None]:
    """Only the cause's type is told: its text may hold the address, and this error may be stored."""
    try:
        yield
    except errors as error:
        cause = type(error.__cause__ or error).__name__
        raise FleetUnavailableError(
            f"The fleet's {part} cannot be used ({cause}). Check that it is up, and the `{part}` URL and its password."
        ) from None


def stored_failure(told: Any, traceback: Any, celery_id: str) -> bytes:
    """Celery's account of an exception, as `codec.errors` reads it. That finds a class only if it is loaded."""
    if not (isinstance(told, dict) and "exc_type" in told):
        told = {"exc_module": __name__, "exc_type": FleetError.__name__, "exc_message": [f"It failed with {told!r}"]}
    module, name, args = str(told.get("exc_module")), str(told["exc_type"]), told.get("exc_message", [])
    args = args if isinstance(args, list) else [args]
    message = str(Exception(*args))
    if module in ("celery.exceptions", "billiard.exceptions") and name in _OURS_TOO:
        module, message = exceptions.__name__, f"{_OURS_TOO[name]}{f' ({message})' if message else ''}."
    elif module == "builtins" and isinstance(kind := vars(builtins).get(name), type) and issubclass(kind, Exception):
        with contextlib.suppress(TypeError):
            message = str(kind(*args))
    encoded = json_values.dumps(args).decode()
    remote = f"\n{str(traceback).rstrip()[-LONGEST_TEXT:]}" if traceback else ""
    record = error_record(Exception(message)) | {
        "module": module,
        "type": name,
        "args": encoded if len(encoded) < LONGEST_TEXT else "",
        "notes": [f"From Celery task {celery_id}{':' if remote else '.'}{remote}"],
    }
    return join_parts([record], [])
