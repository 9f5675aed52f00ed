"""What happens to a transaction's sends just before its commit, and when that commit fails."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from nbtasks.transactions.sends import Send, names_of

logger = logging.getLogger("nbtasks")


def store_all(sends: Sequence[Send]) -> None:
    try:
        for send in sends:
            send._store()
    except BaseException:  # an interrupt, so there will be no commit
        discard_all(sends)
        raise


def discard_all(sends: Sequence[Send]) -> None:
    """The transaction is known not to have committed."""
    for send in sends:
        send._discard()


def drop_for_failure(sends: Sequence[Send]) -> None:
    """The program is about to commit a transaction that has failed, and nothing else will tell it so."""
    logger.warning(
        "A statement failed in this transaction, so the database rolls it back in place of the commit, and %s is not "
        "sent. Put a statement that may fail in a savepoint.",
        names_of(sends),
    )
    discard_all(sends)


def doubt_all(sends: Sequence[Send]) -> None:
    """The commit was asked for, and no answer came."""
    for send in sends:
        send._doubt()


@contextlib.contextmanager
def committing(sends: Sequence[Send], connection: Any) -> Iterator[None]:
    """Goes around the commit of a DB-API connection."""
    store_all(sends)
    try:
        yield
    except BaseException as error:
        if sends and _is_the_drivers(error) and _rolls_back(connection):
            discard_all(sends)
        else:
            doubt_all(sends)
        raise


def _is_the_drivers(error: BaseException) -> bool:
    """Every driver's errors have a base of this name. Any other, such as a time limit's, is no answer of a database."""
    return any(kind.__name__ == "Error" for kind in type(error).__mro__)


def _rolls_back(connection: Any) -> bool:
    """A connection that was lost does not."""
    try:
        connection.rollback()
    except Exception:
        return False
    return True


def answers(connection: Any) -> bool:
    """Whether a DB-API connection can run a statement.

    After any error PostgreSQL runs none until the transaction ends, and takes a COMMIT for a ROLLBACK without a word.
    """
    try:
        execute(connection, "SELECT 1")
    except Exception as error:
        if _is_the_drivers(error):
            return False
        raise
    return True


def execute(connection: Any, statement: str) -> None:
    with contextlib.closing(connection.cursor()) as cursor:
        cursor.execute(statement)
