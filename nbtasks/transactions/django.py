"""Django: sending on commit."""

import functools
import weakref
from typing import Any

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections

from nbtasks.exceptions import ConfigurationError, suggestion
from nbtasks.transactions.committing import answers, committing, drop_for_failure
from nbtasks.transactions.sends import Commit, Enlist, Send, send_all


def open_transaction(alias: str | None) -> Enlist | None:
    if alias is not None and alias not in connections:
        raise ConfigurationError(f"Django's DATABASES has no alias {alias!r}.{suggestion(alias, connections)}")
    if not settings.configured:
        return None
    used = connections.all(initialized_only=True)
    found = {each.alias: each for each in used if _in_transaction(each) and alias in (None, each.alias)}
    if not found:
        return None
    if len(found) > 1 and DEFAULT_DB_ALIAS not in found:
        raise ConfigurationError(
            f"Transactions are open on {' and '.join(map(repr, found))}. Say which to wait for: "
            f"apply_on_commit(args, using={next(iter(found))!r})."
        )
    connection = found.get(DEFAULT_DB_ALIAS) or next(iter(found.values()))
    if not (connection.in_atomic_block and connection.commit_on_exit):
        raise ConfigurationError(
            f"Autocommit is off on the database {connection.alias!r}, so Django does not tell when it commits. "
            "Leave it on and use transaction.atomic(), or call delay() after your own commit."
        )
    return functools.partial(_enlist, connection)


def _in_transaction(connection: Any) -> bool:
    return bool(connection.in_atomic_block or (connection.connection is not None and not connection.autocommit))


class _Hook:
    def __init__(self, send: Send) -> None:
        self.send = send
        self.commit: Commit | None = None
        weakref.finalize(self, send._drop)  # Django tells of a rollback only by letting go of its hooks

    def __call__(self) -> None:
        if not self.send._waiting:
            return
        if self.commit:
            self.commit.attempt(self.send)
        else:  # called by a test, through captureOnCommitCallbacks
            send_all([self.send])


def _enlist(connection: Any, send: Send) -> None:
    connection.commit = functools.partial(_commit, connection)  # it has no hook for before a commit
    connection.run_and_clear_commit_hooks = functools.partial(_run_hooks, connection)
    connection.on_commit(_Hook(send))


def _own_hooks(connection: Any) -> list[_Hook]:
    return [hook for _, hook, _ in connection.run_on_commit if isinstance(hook, _Hook)]


def _commit(connection: Any) -> None:
    # Inside a block, Django refuses the commit, and the transaction goes on.
    sends = [] if connection.in_atomic_block else [hook.send for hook in _own_hooks(connection)]
    if sends and connection.vendor == "postgresql" and not answers(connection.connection):
        drop_for_failure(sends)
    with committing(sends, connection.connection):
        type(connection).commit(connection)


def _run_hooks(connection: Any) -> None:
    """In Django, a hook's error is either only logged or stops the later hooks. A lost send must do neither."""
    hooks = _own_hooks(connection)
    commit = Commit()
    for hook in hooks:
        hook.commit = commit
    try:
        type(connection).run_and_clear_commit_hooks(connection)
    finally:
        for hook in hooks:
            hook()  # again, since another hook may have raised before its turn, and the data is committed
        commit.finish()
