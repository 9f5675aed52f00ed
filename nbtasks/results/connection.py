"""An open store, with the codec for its values and the workers that serve it."""

import functools
import os
import time
from typing import Any, Protocol

from nbtasks.codec import quick_digests
from nbtasks.codec.values import Codec, Packer
from nbtasks.core.run_context import read_context
from nbtasks.core.settings import Settings
from nbtasks.exceptions import DecodeError
from nbtasks.results.pools import BrokerWorkers, WorkerPool
from nbtasks.results.reader import Reader
from nbtasks.store.contract import Store
from nbtasks.store.opening import Address
from nbtasks.store.records import DIGEST_KEY, HELD, Claim, Run, served_queues


class Closable(Protocol):
    def close(self) -> None: ...


class Connection:
    def __init__(self, store: Store, settings: Settings, pool: WorkerPool, address: Address | None = None) -> None:
        self.store = store
        self.settings = settings
        self.pool = pool
        self.address = address  # to open it again; None for an executor's or an eager one
        self.codec = Codec(store.private, settings.secret, self._max_value_size(), self._fetch)
        if store.private:
            self.codec.digest_key = functools.cache(self._digest_key)
        self.pid = os.getpid()
        self.opened_at = time.time()
        self.closed = False
        self.dispatchers: dict[str, Closable] = {}  # by queue: what hands its steps to another system, from here
        self.seen_failures: set[str] = set()  # runs whose failure was looked at, so that the exit need not tell of it

    def _max_value_size(self) -> int:
        size: int = self.settings.max_value_size or self.store.max_value_size
        return size

    def _digest_key(self) -> bytes:
        new = os.urandom(quick_digests.KEY_SIZE)
        self.store.swap_entry(DIGEST_KEY, "", None, new)
        return self.store.entry(DIGEST_KEY, "") or new

    def _fetch(self, digest: str) -> Any:
        try:
            return self.codec.checked_blob(digest, self.store.blob(digest))
        except KeyError:
            raise DecodeError("Part of this value is no longer in the store: its run has expired.") from None

    def reader(self, run: str) -> Reader:
        return Reader(self.store, self.codec, run, self._note_failure_seen)

    def _note_failure_seen(self, run: str) -> None:
        if self.pool.is_local:
            self.seen_failures.add(run)

    def packer(self, claim: Claim | None = None) -> Packer:
        """For a send or, with `claim`, for what that step stores."""
        self.codec.max_size = self._max_value_size()
        packer = Packer(self.codec.for_reply(claim.args) if claim else self.codec)
        if self.codec.private and self.pool.diversion():
            packer.is_same_machine = False
        return packer

    def save_value(self, claim: Claim, value: Any, as_json: bool) -> bytes:
        """Encode a step's value, and store its blobs."""
        packer = self.packer(claim)
        data = packer.result(value, as_json)
        if packer.contents:
            self.store.put_blobs(claim.run, claim.number, packer.blobs())
        return data

    def is_interrupted(self, run: Run) -> bool:
        """Whether it has steps left, and the process that was seeing to them has ended."""
        if run.status == HELD:  # it is in doubt
            return run.id in self.store.lapsed_holds() or self.pool.is_abandoned(run, self.store)
        return bool(run.open) and (self.pool.is_abandoned(run, self.store) or self.lacks_a_dispatcher(run))

    def lost_steps(self, run: str) -> dict[int, str]:
        """The run's steps whose executor's lease has run out, each with that executor. Any live worker frees them."""
        leases = self.store.leases(expired=True)
        return {claim.number: lease.holder for lease in leases for claim in lease.claims if claim.run == run}

    def lacks_a_dispatcher(self, run: Run) -> bool:
        """Whether it has steps that run elsewhere, and no process to hand them over."""
        context = read_context(run.context)
        lacking = {*context.reserved, *context.diversion[:1]} - self.dispatchers.keys()  # it may add diverted steps
        if lacking:
            workers = [worker for worker in self.store.workers() if worker.details.get("owner", "") == run.owner]
            lacking -= served_queues(workers)
        if not lacking:
            return False
        dropped = {claim.queue for lease in self.store.leases(expired=True) for claim in lease.claims}
        return not lacking.isdisjoint(dropped.union(self.store.queues(run.owner)))

    def close(self) -> None:
        """Stop the local workers. Handles can still read."""
        while self.dispatchers:
            _, dispatcher = self.dispatchers.popitem()
            dispatcher.close()
        if self.pid == os.getpid():
            self.pool.close(self.store)
        self.pool, self.closed = BrokerWorkers(), True
        self.store.close()
