"""Taking the rows that an attempt records to the store, in order.

A row is stored before `record()` returns, so that it outlives a crash or a kill. Only a step that records so fast that
this would slow it down leaves rows for the executor's next report.
"""

import os
import threading
import time
from collections.abc import Sequence
from typing import Any, Final, TypeAlias

from nbtasks.codec.notes import MetricsBatch
from nbtasks.exceptions import NbtasksError
from nbtasks.results.connection import Connection
from nbtasks.store.records import METRICS, Claim

Row: TypeAlias = dict[str, Any]

LARGEST_BATCH: Final = 1000  # rows
FREE_SECONDS: Final = 0.05  # storing may take this long, and `SHARE` of the step's time
SHARE: Final = 0.02


class Recorder:
    """`copy_to` gets every row too. A forked child needs a recorder of its own, with `may_wait=False`."""

    def __init__(
        self, connection: Connection, claim: Claim, copy_to: list[Row] | None = None, may_wait: bool = True
    ) -> None:
        self.pid = os.getpid()
        self._connection = connection
        self._claim = claim
        self._copy_to = copy_to
        self._may_wait = may_wait
        self._lock = threading.RLock()
        self._unstored: list[Row] = []
        self._stored = 0
        self._began = time.perf_counter()
        self._spent = 0.0

    def add(self, rows: Sequence[Row]) -> None:
        with self._lock:
            self._unstored += rows
            if self._copy_to is not None:
                self._copy_to += rows
            now = time.perf_counter()
            is_cheap = self._spent < FREE_SECONDS + SHARE * (now - self._began)
            if is_cheap or not self._may_wait or len(self._unstored) >= LARGEST_BATCH:
                self._store()
                self._spent += time.perf_counter() - now

    def store_or_hand_over(self) -> list[tuple[int, bytes]]:
        """Store what is left. What the store refuses is returned as a note, to go with the step's others."""
        with self._lock:
            try:
                self._store()
            except NbtasksError:
                return [self._note(self._unstored)]
            return []

    def _store(self) -> None:
        claim = self._claim
        while self._unstored:
            rows = self._unstored[:LARGEST_BATCH]
            self._connection.store.report(claim.run, claim.number, claim.token, [self._note(rows)])
            self._stored += len(rows)
            del self._unstored[: len(rows)]

    def _note(self, rows: Sequence[Row]) -> tuple[int, bytes]:
        claim = self._claim
        batch = MetricsBatch(claim.token, claim.retries + claim.losses, self.pid, self._stored, rows)
        return METRICS, batch.pack(self._connection.codec.for_reply(claim.args))
