"""Sending calls as members of one run, and stopping them."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

from nbtasks.canvas import Signature
from nbtasks.core.forks import fork_safe_lock, no_fork
from nbtasks.engine import EngineApp, engine_of
from nbtasks.exceptions import BlockingInTaskError, TrustError, UnknownResultError
from nbtasks.futures.follower import Follower
from nbtasks.futures.future import Future, follower_of
from nbtasks.runs.extending import ExtensibleRun
from nbtasks.runs.sender import Sender


def given_options(**options: Any) -> dict[str, Any]:
    """Those of a send's options that are not None. Raises if one is wrong."""
    given = {name: value for name, value in options.items() if value is not None}
    return Signature("", options=given).options


def withdraw(futures: Iterable[Future[Any]]) -> None:
    """Cancel those that have not started, in a few changes to the store."""
    by_follower: dict[Any, list[Future[Any]]] = {}
    for future in futures:
        if not future.done():
            by_follower.setdefault(follower_of(future), []).append(future)
    for follower, some in by_follower.items():
        follower.withdraw(some)


class Submitter:
    """Safe across threads. It begins another run only when the one that it has takes no more."""

    def __init__(self, app: EngineApp, adapter: str) -> None:
        self.app = app
        self.adapter = adapter
        self.is_closed = False
        self._lock = fork_safe_lock()
        self._followers: list[Follower] = []  # the last has the run that is added to

    def submit(self, name: str, signatures: Sequence[Signature[Any]]) -> list[Future[Any]]:
        """At most `MOST_AT_ONCE`. `name` is for the run, if they begin one."""
        with self._lock:
            if self.is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")  # programs look for this text
            sender = self._sender(signatures[0])
            with contextlib.nullcontext() if sender.connection.pool.is_eager else no_fork():
                return self._extend(sender, signatures) or self._begin(sender, name, signatures)

    def _sender(self, signature: Signature[Any]) -> Sender:
        engine = engine_of(self.app)
        task = engine.running_task()
        if task:
            raise BlockingInTaskError(
                f"Task {task!r} uses an executor of nbtasks, and waiting for its futures would hold a worker and can "
                "deadlock them all. Use a ThreadPoolExecutor or a ProcessPoolExecutor there."
            )
        sender = engine.sender()
        if sender.connection.codec.json_only and signature.name.startswith(f"<{self.adapter}>"):
            raise TrustError(
                "A plain function has to travel as a pickle, and through a shared broker that needs a secret. "
                "Set app.conf.secret here, and NBTASKS_SECRET for the workers."
            )
        return sender

    def _extend(self, sender: Sender, signatures: Sequence[Signature[Any]]) -> list[Future[Any]]:
        """Empty if they need another run."""
        if not self._followers or self._followers[-1].run.connection is not sender.connection:
            return []
        follower = self._followers[-1]
        addition = follower.run.prepare(signatures)
        if addition is None:
            return []
        futures = follower.expect(addition.members)
        is_added = False
        try:
            is_added = follower.run.add(addition)
        finally:
            if not is_added:
                follower.take(addition.members)
        return futures if is_added else []

    def _begin(self, sender: Sender, name: str, signatures: Sequence[Signature[Any]]) -> list[Future[Any]]:
        follower = Follower(ExtensibleRun(sender, f"{self.adapter}: {name}", signatures))
        self._followers = [*(earlier for earlier in self._followers if not earlier.is_idle), follower]
        return follower.expect(follower.run.first_members)

    def close(self) -> None:
        """Take no more calls. Those that it has go on."""
        with self._lock:
            self.is_closed = True
        for follower in self._followers:
            follower.close()

    def withdraw_all(self) -> None:
        for follower in self._followers:
            follower.withdraw(follower.pending())

    def kill_all(self) -> None:
        """Cancel what is left, also the calls that are running."""
        for follower in self._followers:
            if follower.pending():
                with contextlib.suppress(UnknownResultError):
                    follower.run.handle.revoke(terminate=True)

    def join(self) -> None:
        """Wait for every future, also for those that callbacks submit meanwhile."""
        joined: list[Follower] = []
        while joined is not self._followers:
            joined = self._followers
            for follower in joined:
                follower.join()
