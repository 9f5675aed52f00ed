"""Sending on commit with a plain DB-API connection, which has no hooks of its own."""

import contextlib
import inspect
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from nbtasks.exceptions import ConfigurationError
from nbtasks.transactions.committing import committing, execute
from nbtasks.transactions.sends import Enlist, Send, send_all

C = TypeVar("C")


@dataclass
class _Block:
    connection: Any
    sends: list[Send] = field(default_factory=list)
    is_open: bool = True  # an asyncio task that was started inside it may outlive it


_blocks: ContextVar[tuple[_Block, ...]] = ContextVar("nbtasks_transactions", default=())


def _open_blocks(connection: Any) -> list[_Block]:
    return [
        block for block in _blocks.get() if block.is_open and (connection is None or connection is block.connection)
    ]


@contextlib.contextmanager
def transaction(connection: C) -> Iterator[C]:
    """Commit at the end of a `with` block, and then send what `delay_on_commit` held back in it.

    An error rolls back instead, and drops those sends. A block inside another on the same connection is a savepoint.

    Args:
        connection: A blocking DB-API connection, such as one of `sqlite3` or psycopg. Leave its commits to the block.

    Example:
        >>> import sqlite3
        >>> from nbtasks.integrations.dbapi import transaction
        >>> connection = sqlite3.connect(":memory:")
        >>> with transaction(connection):
        ...     handle = add.delay_on_commit(1, 2)
        >>> handle.get()
        3
        >>> connection.close()
    """
    if not hasattr(connection, "cursor") or inspect.iscoroutinefunction(getattr(connection, "commit", None)):
        raise ConfigurationError(
            f"transaction() takes a blocking DB-API connection, not {type(connection).__name__}. "
            "With SQLAlchemy, sync or async, write apply_on_commit(..., using=session)."
        )
    outer = _open_blocks(connection)
    block = _Block(connection)
    token = _blocks.set((*_blocks.get(), block))
    try:
        with contextlib.ExitStack() as stack:
            if not outer:
                stack.enter_context(_outermost(connection, block.sends))
            stack.enter_context(_savepoint(connection, len(outer)))
            yield connection
    except BaseException:
        for send in block.sends:
            send._drop()
        raise
    finally:
        block.is_open = False
        _blocks.reset(token)
    if outer:
        outer[-1].sends += block.sends
    else:
        send_all(block.sends)


@contextlib.contextmanager
def _outermost(connection: Any, sends: list[Send]) -> Iterator[None]:
    autocommit = getattr(connection, "autocommit", False) is True
    # sqlite3 begins only at the first write, and releasing a savepoint that was made before that would commit.
    if not getattr(connection, "in_transaction", not autocommit):
        execute(connection, "BEGIN")
    # In autocommit mode, only psycopg 3 heeds commit() and rollback().
    by_sql = autocommit and not hasattr(connection, "pgconn")
    try:
        yield
        with committing(sends, connection):
            if by_sql:
                execute(connection, "COMMIT")
            else:
                connection.commit()
    except BaseException:
        with contextlib.suppress(Exception):  # a lost connection must not hide the first error
            if by_sql:
                execute(connection, "ROLLBACK")
            else:
                connection.rollback()
        raise


@contextlib.contextmanager
def _savepoint(connection: Any, depth: int) -> Iterator[None]:
    """The outermost block has one too: releasing it fails where commit() would quietly have nothing to commit."""
    name = f"SAVEPOINT nbtasks_{depth}"
    execute(connection, name)
    try:
        yield
        try:
            execute(connection, f"RELEASE {name}")
        except Exception as error:
            error.add_note(
                "The transaction failed or was ended inside `with transaction(...)`, so its tasks were not sent. "
                "Leave commit() and rollback() to the block, and put a statement that may fail in a block of its own."
            )
            raise
    except BaseException:
        with contextlib.suppress(Exception):  # the block around this one will find the transaction broken
            execute(connection, f"ROLLBACK TO {name}")
            execute(connection, f"RELEASE {name}")
        raise


def open_transaction(connection: Any) -> Enlist | None:
    blocks = _open_blocks(connection)
    if len({id(block.connection) for block in blocks}) > 1:
        raise ConfigurationError(
            "Transactions are open on several connections. Say which to wait for: "
            "apply_on_commit(args, using=connection)."
        )
    if connection is not None and not blocks:
        raise ConfigurationError(
            "`using` must be a Django alias, an SQLAlchemy session, or a connection inside "
            f"`with nbtasks.integrations.dbapi.transaction(connection)`. This {type(connection).__name__} is none."
        )
    return blocks[-1].sends.append if blocks else None
