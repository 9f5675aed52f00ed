"""SQLAlchemy: sending on a session's commit."""

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import event
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.util import ScopedRegistry, ThreadLocalRegistry

from nbtasks.exceptions import ConfigurationError
from nbtasks.transactions.sends import Hold, Send, send_all


@dataclass
class _Held:
    sends: list[Send] = field(default_factory=list)
    committed: bool = False


_held: weakref.WeakKeyDictionary[SessionTransaction, _Held] = weakref.WeakKeyDictionary()


def open_transaction(using: Any) -> Hold | None:
    is_scoped = isinstance(getattr(using, "registry", None), ScopedRegistry | ThreadLocalRegistry)
    session = using() if is_scoped else using
    session = getattr(session, "sync_session", session)
    if not isinstance(session, Session):
        raise ConfigurationError(
            f"`using` must be a session, not {type(using).__name__}: SQLAlchemy tells only those of a finished commit."
        )
    return functools.partial(_hold, session) if session.in_transaction() else None


def _innermost(session: Session) -> SessionTransaction:
    transaction = session.get_nested_transaction() or session.get_transaction()
    assert transaction
    return transaction


def _hold(session: Session, send: Send) -> None:
    if "nbtasks" not in session.info:
        session.info["nbtasks"] = True
        event.listen(session, "after_commit", _committed, insert=True)
        event.listen(session, "after_transaction_end", _ended)
    _held.setdefault(_innermost(session), _Held()).sends.append(send)


def _committed(session: Session) -> None:
    """Also called for a savepoint. Sending waits for the end, where an error leaves the session usable."""
    held = _held.get(_innermost(session))
    if held:
        held.committed = True
        # Go last, so that a failed send stops no other listener.
        event.remove(session, "after_transaction_end", _ended)
        event.listen(session, "after_transaction_end", _ended)


def _ended(session: Session, transaction: SessionTransaction) -> None:
    held = _held.pop(transaction, _Held())
    if not held.committed:
        for send in held.sends:
            send._drop()
    elif transaction.nested:
        _held.setdefault(_innermost(session), _Held()).sends += held.sends
    else:
        send_all(held.sends)
