"""What goes wrong with a fleet, and its tasks' failures as stored errors."""

import builtins
import contextlib
import ssl
from collections.abc import Iterator
from typing import Any, Final

import amqp
import redis

from nbtasks import exceptions
from nbtasks.codec import json_values
from nbtasks.codec.plain_errors import LONGEST_TEXT, error_record
from nbtasks.codec.values import join_parts
from nbtasks.exceptions import NbtasksError
from nbtasks.remote.protocol import AccessError, OutageError

_NAME_MISMATCH_CODES: Final = (62, 64)  # OpenSSL's, for a host name and for an IP address
# Celery's exceptions that nbtasks also has.
_SHARED_EXCEPTIONS: Final = {
    "NotRegistered": "A Celery worker took the message, and has no task of that name",
    "TimeLimitExceeded": "The task passed its time limit",
    "SoftTimeLimitExceeded": "The task passed its soft time limit",
    "MaxRetriesExceededError": "The task has no retries left",
    "WorkerLostError": "The process that ran the task died",
    "TaskRevokedError": "The fleet revoked the task",
}


class FleetError(NbtasksError):
    """The fleet cannot do what a step needs, such as send its result back.

    Example:
        >>> from nbtasks.integrations.celery import FleetError, FleetUnavailableError
        >>> issubclass(FleetUnavailableError, FleetError)
        True
    """


class FleetUnavailableError(FleetError, OutageError):
    """The fleet's broker or result backend cannot be reached. A step fails with it only if it never has been.

    Example:
        >>> from nbtasks.integrations.celery import FleetUnavailableError
        >>> try:
        ...     add.delay(1, 2).get()
        ... except FleetUnavailableError:
        ...     print("Check the URLs, then resume() the run.")
        3
    """


class FleetAccessError(FleetError, AccessError):
    """The fleet's broker or result backend refused the login, or its certificate is not trusted.

    Example:
        >>> from nbtasks.integrations.celery import FleetAccessError
        >>> try:
        ...     add.delay(1, 2).get()
        ... except FleetAccessError:
        ...     print("Make the CeleryFleet again with the right URLs, then resume() the run.")
        3
    """


@contextlib.contextmanager
def translating_errors(part: str, *errors: type[BaseException]) -> Iterator[None]:
    """`part` is "broker" or "backend". The cause's text is left out: it may hold the address, and this is stored."""
    try:
        yield
    except errors as error:
        raise _translate(error, part) from None


def _translate(error: BaseException, part: str) -> FleetError:
    for cause in _causes(error):
        if _is_refused_login(cause):
            return FleetAccessError(
                f"The fleet's {part} refused the login. Check the user name and the password in the `{part}` URL."
            )
        if isinstance(cause, ssl.SSLCertVerificationError):
            return FleetAccessError(f"The certificate of the fleet's {part} is not trusted: {_why_untrusted(cause)}")
    name = type(error.__cause__ or error).__name__
    return FleetUnavailableError(
        f"The fleet's {part} cannot be used ({name}). Check that it is up, and the `{part}` URL and its password."
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """kombu and redis-py each wrap the error that tells most."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_refused_login(error: BaseException) -> bool:
    if isinstance(error, amqp.exceptions.AccessRefused):
        return "Login" in str(error)
    return isinstance(error, redis.AuthenticationError | redis.AuthenticationWrongNumberOfArgsError)


def _why_untrusted(error: ssl.SSLCertVerificationError) -> str:
    if error.verify_code in _NAME_MISMATCH_CODES:
        return "it is for another host. Give the URL a host name that is in it, or add ?ssl_check_hostname=false."
    return f"{error.verify_message}. If its authority is a private one, name that with ?ssl_ca_certs=FILE."


def stored_failure(failure: Any, traceback: Any, celery_id: str) -> bytes:
    """Celery's record of an exception, as `codec.errors` reads it. That finds a class only if it is loaded."""
    if not (isinstance(failure, dict) and "exc_type" in failure):
        message = f"It failed with {failure!r}"
        failure = {"exc_module": __name__, "exc_type": FleetError.__name__, "exc_message": [message]}
    module = str(failure.get("exc_module"))
    name = str(failure["exc_type"])
    args = failure.get("exc_message", [])
    if not isinstance(args, list):
        args = [args]

    message = _message_of(module, name, args)
    if module in ("celery.exceptions", "billiard.exceptions") and name in _SHARED_EXCEPTIONS:
        module = exceptions.__name__
        detail = f" ({message})" if message else ""
        message = f"{_SHARED_EXCEPTIONS[name]}{detail}."
    note = f"From Celery task {celery_id}."
    if traceback:
        note = f"From Celery task {celery_id}:\n{str(traceback).rstrip()[-LONGEST_TEXT:]}"
    encoded_args = json_values.dumps(args).decode()
    if len(encoded_args) >= LONGEST_TEXT:
        encoded_args = ""

    record = error_record(Exception(message))
    record.update(module=module, type=name, args=encoded_args, notes=[note])
    return join_parts([record], [])


def _message_of(module: str, name: str, args: list[Any]) -> str:
    """Built-in exceptions such as KeyError and OSError word their own."""
    kind = vars(builtins).get(name)
    if module == "builtins" and isinstance(kind, type) and issubclass(kind, Exception):
        with contextlib.suppress(TypeError):
            return str(kind(*args))
    return str(Exception(*args))
