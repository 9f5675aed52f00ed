"""Sending once a database transaction has committed: what Django, SQLAlchemy and plain connections share."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Final

from nbtasks.canvas import Canvas
from nbtasks.exceptions import NotSentError, StoreUnavailableError
from nbtasks.results import AsyncResult, reference_of
from nbtasks.results.connection import Connection
from nbtasks.runs.sender import Sender

NAMED_SENDS: Final = 5  # in an error's message


class Send:
    """A run that was compiled and encoded at the call, and is held back until `send()`."""

    def __init__(self, sender: Sender, canvas: Canvas[Any]) -> None:
        self.sender = sender
        self.connection = sender.connection
        self.prepared = sender.prepare(canvas)
        plan = self.prepared.plan
        plan.blobs = {
            digest: bytes(data) for digest, data in plan.blobs.items()
        }  # an array may change before the commit
        self.name = self.prepared.run.name
        self.handle = sender.handle(self.prepared)
        reference_of(
            self.handle
        ).unsent = f"{self.name} waits for the commit of its transaction. Ask for its result after that."
        self.waiting = True

    def send(self) -> AsyncResult[Any]:
        """Send it now, under the id that its handle has. Doing so twice sends it once."""
        self.waiting = False
        self.sender.submit(self.prepared)
        reference_of(self.handle).unsent = None
        return self.handle

    def drop(self) -> None:
        if self.waiting:
            self.waiting, reference_of(self.handle).dropped = False, True
            reference_of(self.handle).unsent = f"{self.name} was not sent, because its transaction was rolled back."

    def __repr__(self) -> str:
        return f"<Send {self.name} {self.handle.id}>"


class SendAfterCommitError(NotSentError):
    """The transaction committed, and some of its sends failed. `unsent` has them, in order."""

    def __init__(self, message: str, unsent: Iterable[Send] = ()) -> None:
        super().__init__(message)
        self.unsent = list(unsent)

    def send_again(self) -> list[AsyncResult[Any]]:
        """Send them under the same ids, and return their handles. Those that fail again raise a new error."""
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
        send.waiting = False
        try:
            if send.connection in self._unavailable:
                # One try without retries, so that an outage holds up a commit once and not once for each send.
                inspect.unwrap(send.connection.store.run)(send.prepared.run.id)
            send.send()
            self.sent.append(send)
        except Exception as error:
            if isinstance(error, StoreUnavailableError):
                self._unavailable.add(send.connection)
            reference_of(
                send.handle
            ).unsent = f"{send.name} could not be sent after its transaction had committed: {error}"
            self.failed.append((send, error))

    def finish(self) -> None:
        if self.failed:
            unsent, cause = [send for send, _ in self.failed], self.failed[0][1]
            names = [send.name for send in unsent[:NAMED_SENDS]]
            more = f" and {len(unsent) - len(names):,} more" if len(unsent) > len(names) else ""
            raise SendAfterCommitError(
                f"The transaction has committed, but {'; '.join(names)}{more} could not be sent: {cause} "
                "This error's send_again() tries once more.",
                unsent,
            ) from cause
        for send in self.sent:
            if (
                send.connection.pool.is_eager
                and send.sender.app.conf.task_eager_propagates
                and not send.handle.successful()
            ):
                send.handle.get(disable_sync_subtasks=False)


def send_all(sends: Iterable[Send]) -> None:
    commit = Commit()
    for send in sends:
        commit.attempt(send)
    commit.finish()


Hold = Callable[[Send], None]  # gives a send to an open transaction
