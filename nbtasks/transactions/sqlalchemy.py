"""SQLAlchemy: sending on a session's commit."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Final

from sqlalchemy import Connection, Engine, TwoPhaseTransaction, event
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.util import ScopedRegistry, ThreadLocalRegistry

from nbtasks.exceptions import ConfigurationError
from nbtasks.transactions.committing import answers, discard_all, doubt_all, drop_for_failure, store_all
from nbtasks.transactions.sends import Enlist, Send, send_all

COMMIT_EVENTS: Final = "commit", "commit_twophase"


class _Pending:
    """The sends of a session's transaction, or of a savepoint."""

    def __init__(self) -> None:
        self.sends: list[Send] = []
        self.is_committed = False
        self.connections: weakref.WeakSet[Connection] = weakref.WeakSet()  # those of the outermost transaction
        self.commits_begun = 0


_pending: weakref.WeakKeyDictionary[SessionTransaction, _Pending] = weakref.WeakKeyDictionary()
_pending_on: weakref.WeakKeyDictionary[Connection, _Pending] = weakref.WeakKeyDictionary()


def open_transaction(using: Any) -> Enlist | None:
    is_scoped = isinstance(getattr(using, "registry", None), ScopedRegistry | ThreadLocalRegistry)
    session = using() if is_scoped else using
    session = getattr(session, "sync_session", session)
    if not isinstance(session, Session):
        raise ConfigurationError(
            f"`using` must be a session, not {type(using).__name__}: SQLAlchemy tells only those of a finished commit."
        )
    return functools.partial(_enlist, session) if session.in_transaction() else None


def _innermost(session: Session) -> SessionTransaction:
    transaction = session.get_nested_transaction() or session.get_transaction()
    assert transaction
    return transaction


def _enlist(session: Session, send: Send) -> None:
    _listen(session, "after_begin", _began)
    _listen(session, "after_transaction_end", _ended)
    outermost = session.get_transaction()
    assert outermost
    if outermost not in _pending:
        _pending[outermost] = _Pending()
        # No public name lists the connections that it has already.
        for connection, *_ in outermost._connections.values():
            _began(session, outermost, connection)
    _add_to_innermost(session, [send])


def _add_to_innermost(session: Session, sends: list[Send]) -> None:
    transaction = _innermost(session)
    pending = _pending.setdefault(transaction, _Pending())
    pending.sends += sends
    # No public name tells that the caller is an `after_commit` listener, for whom that event will not come again.
    if transaction._state.name == "COMMITTED":
        pending.is_committed = True
    else:
        _listen(session, "after_commit", _committed, insert=True)


def _listen(target: Session | Connection, name: str, listener: Callable[..., None], insert: bool = False) -> None:
    if listener not in getattr(target.dispatch, name):
        event.listen(target, name, listener, insert=insert)


def _began(session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    """The session's own `before_commit` will not do: it comes before the last flush, which may send too."""
    pending = _pending.get(transaction)
    if pending is None or transaction.parent:
        return
    pending.connections.add(connection)
    _pending_on[connection] = pending
    for name in COMMIT_EVENTS:
        _listen(connection, name, _before_commit)


def _before_commit(connection: Connection, *_: Any) -> None:
    pending = _pending_on.get(connection)
    if pending is None or not pending.sends:
        return
    pending.commits_begun += 1
    if pending.commits_begun > 1:
        return
    if any(map(_has_failed, pending.connections)):
        drop_for_failure(pending.sends)
    else:
        store_all(pending.sends)


def _has_failed(connection: Connection) -> bool:
    if connection.invalidated:
        return True
    # A prepared transaction has left its connection, where a statement would begin another.
    if connection.dialect.name != "postgresql" or isinstance(connection.get_transaction(), TwoPhaseTransaction):
        return False
    return not answers(connection.connection)


@event.listens_for(Engine, "handle_error")
def _after_error(context: ExceptionContext) -> None:
    pending = _pending_on.get(context.connection) if context.connection else None
    if pending is None or not pending.commits_begun or pending.is_committed:
        return
    was_refused = context.sqlalchemy_exception is not None and not context.is_disconnect
    if was_refused and pending.commits_begun == 1:  # or else another of the session's databases has committed
        discard_all(pending.sends)
    else:
        doubt_all(pending.sends)


def _committed(session: Session) -> None:
    """Also called for a savepoint. Sending waits for the end, where an error leaves the session usable."""
    pending = _pending.get(_innermost(session))
    if pending:
        pending.is_committed = True
        # Go last, so that a failed send stops no other listener.
        event.remove(session, "after_transaction_end", _ended)
        event.listen(session, "after_transaction_end", _ended)


def _ended(session: Session, transaction: SessionTransaction) -> None:
    pending = _pending.pop(transaction, None)
    if pending is None:
        return
    for connection in pending.connections:
        _pending_on.pop(connection, None)
    if not pending.is_committed:
        for send in pending.sends:
            send._drop()
    elif transaction.nested:
        _add_to_innermost(session, pending.sends)
    else:
        send_all([send for send in pending.sends if send._waiting])
