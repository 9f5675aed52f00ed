"""Sending once a database transaction has committed: what Django, SQLAlchemy and plain connections share."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final

from nbtasks.canvas import Canvas
from nbtasks.exceptions import NotSentError, StoreUnavailableError
from nbtasks.results import AsyncResult, reference_of
from nbtasks.results.connection import Connection
from nbtasks.runs.sender import Sender
from nbtasks.store.records import CANCELLED
from nbtasks.transactions.holds import Hold, note_reachable, one_try

logger = logging.getLogger("nbtasks")
NAMED_SENDS: Final = 5  # in an error's message


class Send:
    """A run that was compiled and encoded at the call, and is held back. `SendAfterCommitError.unsent` lists these.

    Its `name` says what it runs, and its `handle` is the one that `delay_on_commit` returned.

    Args:
        sender: What sends it.
        canvas: What it runs.

    Example:
        >>> from nbtasks.integrations.transactions import SendAfterCommitError
        >>> def unsent_ids(error: SendAfterCommitError):
        ...     return [send.handle.id for send in error.unsent]
    """

    def __init__(self, sender: Sender, canvas: Canvas[Any]) -> None:
        self._sender = sender
        self._prepared = sender.prepare(canvas)
        self._waiting = True
        self._is_sent = False
        self._was_refused = False
        # Copied, since an array may change before the commit.
        plan = self._prepared.plan
        plan.blobs = {digest: bytes(data) for digest, data in plan.blobs.items()}
        self._hold = Hold(sender.connection, self._prepared)
        self.name = self._prepared.run.name
        self.handle = sender.handle(self._prepared)
        self._reference = reference_of(self.handle)
        self._reference.unsent = f"{self.name} waits for the commit of its transaction. Ask for its result after that."

    def send(self) -> AsyncResult[Any]:
        """Send it now, under the id that its handle has, and return that handle. Doing so twice sends it once.

        Example:
            >>> from nbtasks.integrations.transactions import SendAfterCommitError
            >>> def send_the_first(error: SendAfterCommitError):
            ...     return error.unsent[0].send()
        """
        self._waiting = False
        if not self._is_sent:
            try:
                self._refuse_once_if_settled_by_another()
                self._sender.submit(self._prepared)
            finally:
                self._hold.let_go()
            self._is_sent, self._reference.unsent = True, None
            note_reachable(self._sender.connection)
        return self.handle

    def _refuse_once_if_settled_by_another(self) -> None:
        """A run that someone has resumed is left alone by the store, but only for as long as the store has it."""
        if self._was_refused or not self._hold.may_have_lapsed():
            return
        run = self._sender.connection.store.run(self._prepared.run.id)
        if run and run.status == CANCELLED:
            logger.warning("Run %s was revoked, though its data is committed. resume() sends it.", run.id)
        if run is None:
            self._was_refused = True
            raise NotSentError(
                "This process was out of touch for so long that the run was in doubt, and the store no longer has it. "
                "Someone may have resumed it or discarded it."
            )

    def _store(self) -> None:
        if self._waiting and not self._sender.connection.pool.is_eager:
            self._hold.store()

    def _drop(self) -> None:
        """Its transaction has ended with no word of a commit. This is safe in a finalizer."""
        if not self._waiting:
            return
        self._waiting = False
        if self._hold.is_stored:  # so the commit had begun
            self._hold.let_go()
            self._reference.unsent = None
        else:
            self._note_rollback()

    def _discard(self) -> None:
        if self._waiting:
            self._waiting = False
            self._note_rollback()
            self._hold.discard()

    def _note_rollback(self) -> None:
        self._reference.dropped = True
        self._reference.unsent = f"{self.name} was not sent, because its transaction was rolled back."

    def _doubt(self) -> None:
        if not self._waiting:
            return
        self._waiting = False
        self._hold.give_up()
        if self._hold.is_stored:
            self._reference.unsent = None
            logger.warning("Run %s (%r) is in doubt: its commit got no answer.", self._prepared.run.id, self.name)
        else:
            self._reference.dropped = True
            self._reference.unsent = f"{self.name} was not sent, because the commit of its transaction got no answer."

    def __repr__(self) -> str:
        return f"<Send {self.name} {self.handle.id}>"


class SendAfterCommitError(NotSentError):
    """The transaction committed, and some of its sends failed, as when the broker is down. The data is saved.

    Args:
        message: Which sends failed, and why.
        unsent: Those sends, in order. It is kept as `unsent`, and each has a `name` and a `handle`.

    Example:
        >>> import sqlite3
        >>> from nbtasks.integrations.dbapi import transaction
        >>> from nbtasks.integrations.transactions import SendAfterCommitError
        >>> connection = sqlite3.connect(":memory:")
        >>> try:
        ...     with transaction(connection):
        ...         handle = add.delay_on_commit(1, 2)
        ... except SendAfterCommitError as error:
        ...     error.send_again()
        >>> handle.get()
        3
        >>> connection.close()
    """

    def __init__(self, message: str, unsent: Iterable[Send] = ()) -> None:
        super().__init__(message)
        self.unsent = list(unsent)

    def send_again(self) -> list[AsyncResult[Any]]:
        """Send them under the same ids, and return their handles. Those that fail again raise a new error.

        Example:
            >>> import sqlite3
            >>> from nbtasks.integrations.dbapi import transaction
            >>> from nbtasks.integrations.transactions import SendAfterCommitError
            >>> connection = sqlite3.connect(":memory:")
            >>> try:
            ...     with transaction(connection):
            ...         handle = add.delay_on_commit(1, 2)
            ... except SendAfterCommitError as error:
            ...     error.send_again()
            >>> handle.get()
            3
            >>> connection.close()
        """
        send_all(self.unsent)
        return [send.handle for send in self.unsent]

    def __reduce__(self) -> Any:
        return type(self), self.args  # a send belongs to its process's connection


class Commit:
    """The sends of one commit. A failure does not stop the others, and is raised by `finish`."""

    def __init__(self) -> None:
        self.sent: list[Send] = []
        self.failed: list[tuple[Send, Exception]] = []
        self._unavailable: set[Connection] = set()

    def attempt(self, send: Send) -> None:
        send._waiting = False
        connection = send._sender.connection
        try:
            if connection in self._unavailable:
                # One try without retries, so that an outage holds up a commit once and not once for each send.
                one_try(connection.store.run)(send._prepared.run.id)
            send.send()
            self.sent.append(send)
        except Exception as error:
            if isinstance(error, StoreUnavailableError):
                self._unavailable.add(connection)
            send._reference.unsent = f"{send.name} could not be sent after its transaction had committed: {error}"
            self.failed.append((send, error))
        finally:
            send._hold.let_go()

    def finish(self) -> None:
        if self.failed:
            unsent = [send for send, _ in self.failed]
            _, cause = self.failed[0]
            advice = "This error's send_again() tries once more."
            if any(send._hold.is_stored for send in unsent):
                advice += " Otherwise what was stored before the commit is listed as in doubt, for resume() to send."
            raise SendAfterCommitError(
                f"The transaction has committed, but {names_of(unsent)} could not be sent: {cause} {advice}",
                unsent,
            ) from cause
        for send in self.sent:
            sender = send._sender
            propagates = sender.connection.pool.is_eager and sender.app.conf.task_eager_propagates
            if propagates and not send.handle.successful():
                send.handle.get(disable_sync_subtasks=False)


def names_of(sends: Sequence[Send]) -> str:
    names = "; ".join(send.name for send in sends[:NAMED_SENDS])
    if len(sends) > NAMED_SENDS:
        names += f" and {len(sends) - NAMED_SENDS:,} more"
    return names


def send_all(sends: Sequence[Send]) -> None:
    commit = Commit()
    try:
        for send in sends:
            commit.attempt(send)
    finally:
        for send in sends:
            send._drop()  # those that an interrupt has left unsent are in doubt
    commit.finish()


Enlist = Callable[[Send], None]  # gives a send to an open transaction
