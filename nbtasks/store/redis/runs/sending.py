"""Writing runs, the steps that join them later, and their blobs."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Final

from nbtasks.core.plan import NO_STEP, STAGED, WAITING, Plan
from nbtasks.exceptions import DuplicateIdError, UnknownResultError
from nbtasks.store.contract.runs.sending import Sending
from nbtasks.store.pieces import PIECE, pieces, pieces_by_size
from nbtasks.store.records import STAGING, Growth, NewRun
from nbtasks.store.redis.base import MissingBlobsError
from nbtasks.store.redis.connection import FullError, upload
from nbtasks.store.redis.layout import name, pack, plan_fields
from nbtasks.store.redis.memory import size_of_steps
from nbtasks.store.redis.runs.housekeeping import RedisHousekeeping
from nbtasks.store.redis.runs.reading import RedisReading
from nbtasks.store.timers import GRACE_PERIOD

PARCEL: Final = 4 * PIECE  # fields and values in one call: a piece of steps
UPLOAD_SIZE: Final = 8 << 20  # bytes of blobs in one round trip
UPLOAD_LIFE: Final = 3600  # seconds that a blob waits for its run
UPLOAD_ROUNDS: Final = 3  # a blob can go before its run takes it: with its last other user, or by eviction
REFUSALS: Final = DuplicateIdError, KeyError, FullError


class RedisSending(RedisHousekeeping, RedisReading, Sending):
    """A write that is refused leaves nothing behind. The scripts are in lua/sending.lua."""

    def submit(self, run: NewRun, plan: Plan) -> None:
        self._write(run, plan, 0)

    def _write(self, run: NewRun, plan: Plan, lease: float) -> None:
        """With a lease the run is HELD, and with 0 it is sent."""
        try:
            self._check_room(size_of_steps(plan), plan.blobs)
        except FullError:
            if self.run(run.id) is None:  # or else this is a repeat, and the run itself took the room
                self._delete(run.id)
                raise
        session = self._server.session()
        state = WAITING if lease else STAGED
        fields = plan_fields(plan, session.waiter, state)  # the sender's thread is the likeliest to wait for the result
        first = list(islice(fields, PARCEL + 2))
        is_whole = len(first) <= PARCEL and len(plan.fixed_ids) + len(plan.blobs) <= PIECE
        keeps = run.keep_success or math.inf, run.keep_failure or math.inf
        numbers = pack([plan.head, len(plan.steps), *keeps, is_whole, run.is_named, lease])
        words = name(run.id), name(run.name), name(run.owner), run.context.encode(), numbers
        if is_whole:
            status, is_new, deferred = self._send("submit", words, plan.fixed_ids.items(), plan.blobs, first)
        else:
            status, is_new, deferred = self._send("submit", words)
        if status == STAGING:
            try:
                self._stage(run.id, plan, session.waiter, state)
                self._call("activate", name(run.id), b"%r" % lease)
            except REFUSALS:
                self._delete(run.id)
                raise
        if deferred or status == STAGING:
            self._finish_deferred()
        if is_new and not lease:
            session.expects = run.id, plan.head, time.monotonic() + GRACE_PERIOD / 10

    def reserve(self, run: str, count: int) -> int:
        return int(self._call("reserve", name(run), b"%d" % count))

    def stage(self, run: str, plan: Plan) -> None:
        self._check_room(size_of_steps(plan), plan.blobs)
        self._stage(run, plan, b"", STAGED)

    def extend(self, run: str, plan: Plan, growths: Sequence[Growth]) -> bool:
        self.stage(run, plan)
        members = [[growth.first, growth.size, growth.head] for growth in growths]
        is_added, deferred = self._call("extend", name(run), pack([plan.first, len(plan.steps), members]))
        if deferred:
            self._finish_deferred()
        return bool(is_added)

    def withdraw(self, run: str, numbers: Sequence[int]) -> None:
        for some in pieces(numbers):
            self._call("withdraw", name(run), *(b"%06x" % number for number in some))
        self._finish_deferred()

    def put_blobs(self, run: str, step: int, blobs: Mapping[str, Any]) -> None:
        self._check_room(0, blobs)
        self._put_blobs(run, step, blobs)

    def _stage(self, run: str, plan: Plan, listener: bytes, state: int) -> None:
        for fixed_ids in pieces(list(plan.fixed_ids.items())):
            self._send("stage", [name(run)], fixed_ids)
        self._put_blobs(run, NO_STEP, plan.blobs)
        fields = plan_fields(plan, listener, state)
        while some := list(islice(fields, PARCEL)):
            self._send("stage", [name(run)], fields=some)

    def _put_blobs(self, run: str, step: int, blobs: Mapping[str, Any]) -> None:
        for some in pieces(list(blobs.items())):
            self._send("stage", [name(run)], blobs=dict(some), user=step)

    def _send(
        self,
        operation: str,
        words: Sequence[bytes],
        fixed_ids: Iterable[tuple[str, int]] = (),
        blobs: Mapping[str, Any] = {},
        fields: Sequence[bytes] = (),
        user: int = NO_STEP,
    ) -> Any:
        """Send a parcel. Blobs go past Lua, and only those that the server turns out not to have."""
        ids, digests = [b"%06x%b" % (number, name(fixed)) for fixed, number in fixed_ids], list(blobs)
        parcel = b"%d" % len(ids), *ids, b"%d" % len(digests), *map(name, digests), b"%d" % user, *fields
        rounds = 0
        try:
            while True:
                try:
                    return self._call(operation, *words, *parcel)
                except MissingBlobsError as error:
                    missing = {digests[position]: blobs[digests[position]] for position in error.args}
                if rounds == UPLOAD_ROUNDS:
                    raise FullError(
                        f"Redis at {self.location} is too full: it evicts large values as they are uploaded. "
                        "Raise its maxmemory, or forget some runs."
                    )
                rounds += 1
                self._upload(missing)
        except (*REFUSALS, UnknownResultError):
            if rounds:
                self._call("discard_uploads", *map(name, digests))
            raise

    def _upload(self, blobs: Mapping[str, Any]) -> None:
        for digest, data in blobs.items():
            if data is None:
                raise KeyError(digest)
        for digests in pieces_by_size(blobs, lambda digest: len(blobs[digest]), UPLOAD_SIZE):
            parts = []
            for digest in digests:
                parts += upload(self._prefix + b"blob:" + name(digest), blobs[digest], UPLOAD_LIFE)
            self._server.session().exchange(parts, len(digests))
