"""What RabbitMQ's errors mean: `StoreUnavailableError` if waiting may cure one, and otherwise `StoreError`."""

import ssl
from typing import Final

from amqp import exceptions

from nbtasks.exceptions import StoreError, StoreUnavailableError

BROKER_ERRORS: Final = (OSError, exceptions.AMQPError)
CHANNEL_REFUSALS: Final = (exceptions.AccessRefused, exceptions.PreconditionFailed, exceptions.ResourceLocked)
REFUSALS: Final = (*CHANNEL_REFUSALS, exceptions.AMQPNotImplementedError, exceptions.InvalidCommand)
TLS_INTERRUPTIONS: Final = (
    ssl.SSLEOFError,
    ssl.SSLSyscallError,
    ssl.SSLWantReadError,
    ssl.SSLWantWriteError,
    ssl.SSLZeroReturnError,
)


class BlockedError(StoreUnavailableError):
    """RabbitMQ takes no messages until an alarm clears. The connection is sound."""


class QueueRefusedError(StoreError):
    """One queue cannot be used. The connection is sound, and other queues may work."""


def reason(error: Exception) -> str:
    return (getattr(error, "reply_text", None) or str(error) or type(error).__name__).rstrip(".")


def explain(error: Exception, broker: str) -> StoreError:
    said = reason(error)
    if isinstance(error, exceptions.AccessRefused) and "Login" in said:
        return StoreError(f"{broker} refused the login. Check the user name and the password in the URL.")
    if isinstance(error, exceptions.ConnectionError) and "auth mechanism" in said:
        return StoreError(f"{broker} takes no login by password: {said}.")
    if isinstance(error, exceptions.NotAllowed) and "limit" in said and "is reached" in said:
        return StoreUnavailableError(f"{broker} has no room for another connection: {said}.")
    if isinstance(error, exceptions.AccessRefused | exceptions.NotAllowed):
        return StoreError(f"{broker} denied access: {said}. Check the virtual host and the user's permissions.")
    if isinstance(error, REFUSALS):
        return StoreError(f"{broker} refused a request: {said}.")
    if isinstance(error, ssl.SSLCertVerificationError):
        return StoreError(
            f"{broker} is not trusted: {said}. Use the host name in its certificate, and name its authority with "
            "?ssl_ca_certs=FILE."
        )
    if isinstance(error, ssl.SSLError) and not isinstance(error, TLS_INTERRUPTIONS):
        return StoreError(f"TLS with {broker} failed: {said}. Check the port, and the URL's ssl_ options.")
    return StoreUnavailableError(f"{broker} cannot be used for now: {said}.")
