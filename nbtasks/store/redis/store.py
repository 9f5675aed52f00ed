"""The Redis store: sending, working and steering, on top of its reads."""

import math
import struct
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Final

from nbtasks.exceptions import DuplicateIdError
from nbtasks.plan import NO_STEP, Plan
from nbtasks.store.chores import PATIENCE, PIECE, pieces, pieces_by_size
from nbtasks.store.records import STAGING, Appetite, Change, Claim, Held, NewRun, Outcome
from nbtasks.store.redis.connection import upload
from nbtasks.store.redis.layout import name, pack_change, pack_notes, pack_outcomes, plan_fields, text, unpack_claims
from nbtasks.store.redis.reading import MissingBlobsError, RedisReader

PARCEL: Final = 4 * PIECE  # fields and values in one call: a piece of steps
UPLOAD_SIZE: Final = 8 << 20  # bytes of blobs in one round trip
UPLOAD_LIFE: Final = 3600  # seconds that a blob waits for its run


class RedisStore(RedisReader):
    private = False
    max_value_size = 256 << 20
    keep_success = 86400.0

    def submit(self, run: NewRun, plan: Plan) -> None:
        session = self._server.session()
        fields = plan_fields(plan, session.bell)  # the sender's thread is the likeliest to wait for the result
        first = list(islice(fields, PARCEL + 2))
        is_whole = len(first) <= PARCEL and len(plan.fixed_ids) + len(plan.blobs) <= PIECE
        keeps = run.keep_success or math.inf, run.keep_failure or math.inf
        numbers = struct.pack("<iiddB", plan.head, len(plan.steps), *keeps, is_whole)
        words = name(run.id), name(run.name), name(run.owner), run.context.encode(), numbers
        if is_whole:
            status, is_new, chores = self._send("submit", words, plan.fixed_ids.items(), plan.blobs, first)
        else:
            status, is_new, chores = self._send("submit", words)
        if status == STAGING:
            try:
                self._stage(run.id, plan, session.bell)
            except (DuplicateIdError, KeyError):
                self._delete(run.id)
                raise
            self._call("activate", name(run.id))
        if chores or status == STAGING:
            self._finish_chores()
        if is_new:
            session.expects = run.id, plan.head, time.monotonic() + PATIENCE / 10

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
        while True:
            try:
                return self._call(operation, *words, *parcel)
            except MissingBlobsError as error:
                missing = [digests[position] for position in error.args]
            for digest in missing:
                if blobs[digest] is None:
                    raise KeyError(digest)
            for some in pieces_by_size(missing, lambda digest: len(blobs[digest]), UPLOAD_SIZE):
                self._upload({digest: blobs[digest] for digest in some})

    def _upload(self, blobs: Mapping[str, Any]) -> None:
        parts = []
        for digest, data in blobs.items():
            parts += upload(self._prefix + b"blob:" + name(digest), data, UPLOAD_LIFE)
        self._server.session().exchange(parts, len(blobs))

    def reserve(self, run: str, count: int) -> int:
        return int(self._call("reserve", name(run), b"%d" % count))

    def stage(self, run: str, plan: Plan) -> None:
        self._stage(run, plan, b"")

    def _stage(self, run: str, plan: Plan, listener: bytes) -> None:
        for fixed_ids in pieces(list(plan.fixed_ids.items())):
            self._send("stage", [name(run)], fixed_ids)
        self.put_blobs(run, NO_STEP, plan.blobs)
        fields = plan_fields(plan, listener)
        while some := list(islice(fields, PARCEL)):
            self._send("stage", [name(run)], fields=some)

    def put_blobs(self, run: str, step: int, blobs: Mapping[str, Any]) -> None:
        for some in pieces(list(blobs.items())):
            self._send("stage", [name(run)], blobs=dict(some), user=step)

    def trip(
        self, holder: str, outcomes: Sequence[Outcome], appetite: Appetite | None = None, wait: float = 0
    ) -> list[Claim]:
        wants = []
        if appetite:
            wants = [b"%d" % appetite.others, b"%d" % len(appetite.lanes), *map(name, appetite.lanes)]
            for task, size in appetite.batches.items():
                wants += name(task), b"%d" % size
        reply = self._call("trip", name(holder), pack_outcomes(outcomes), *wants)
        if wait and isinstance(reply, int):
            reply = self._call("trip", name(holder), b"", *wants, sleep=min(wait, reply / 1000))
        return unpack_claims(*reply) if isinstance(reply, list) else []

    def report(self, run: str, number: int, token: int, notes: Sequence[tuple[int, bytes]]) -> None:
        self._call("report", name(run), b"%06x" % number, b"%d" % token, pack_notes(notes), once=True)

    def drain(self) -> bool:
        return bool(self._call("drain"))

    def _finish_chores(self) -> None:
        while self.drain():
            pass

    def heartbeat(self, worker: str, info: str, holders: Sequence[str], lease: float) -> None:
        self._call("heartbeat", name(worker), info.encode(), b"%f" % lease, *map(name, holders))

    def leases(self, *, holder: str | None = None, expired: bool = False) -> list[Held]:
        found = self._call("leases", b"%d" % expired, *_optional(holder))
        return sorted(Held(text(who), bool(is_over), unpack_claims(*claims)) for who, is_over, *claims in found)

    def retire(self, name: str) -> None:
        self._call("retire", *_optional(name))

    def cancel(self, run: str) -> None:
        self._call("cancel", name(run))
        self._finish_chores()

    def revoke(self, run: str, numbers: Sequence[int]) -> None:
        self._finish_chores()  # a step that is still STAGED could not be told from one outside the run
        for some in pieces(numbers):
            self._call("revoke", name(run), *[b"%06x" % number for number in some])
        self._finish_chores()

    def purge(self, owner: str, queue: str | None) -> int:
        self._finish_chores()
        count = sum(
            self._call("purge", name(run.id), b"%d" % first, *_optional(queue), once=True)
            for run in self.runs(-1, owner=owner)
            for first in range(0, run.size, PIECE)
        )
        self._finish_chores()
        return int(count)

    def pause(self, run: str, token: str) -> bool:
        while (answer := self._call("pause", name(run), name(token))) is None:
            pass
        return bool(answer)

    def rewrite(self, run: str, token: str, changes: Sequence[Change]) -> None:
        for some in pieces(changes):
            self._call("rewrite", name(run), name(token), *map(pack_change, some))

    def unpause(self, run: str, token: str, owner: str, context: str) -> None:
        self._call("unpause", name(run), name(token), name(owner), context.encode())
        self._finish_chores()

    def forget(self, run: str, number: int | None = None) -> None:
        if number is None:
            self._call("forget", name(run))
            self._delete(run)
        else:
            self._call("forget", name(run), b"%06x" % number)

    def _delete(self, run: str) -> None:
        while self._call("delete", name(run)):
            pass

    def set_interval(self, task: str, interval: float | None) -> None:
        self._call("set_interval", name(task), b"%.17g" % (-1 if interval is None else interval))

    def tidy(self, owner_is_gone: Callable[[str], bool]) -> bool:
        verdicts: list[bytes] = []
        for run, owner in self._call("due"):
            verdicts += run, owner if owner and owner_is_gone(text(owner)) else b""
        if verdicts:
            self._call("review", *verdicts)
        return bool(verdicts)

    def post(self, box: str, message: str) -> None:
        self._call("post", name(box), message.encode(), once=True)

    def collect(self, box: str, timeout: float) -> list[str]:
        deadline, bell = time.monotonic() + timeout, self._prefix + b"mail-bell:" + name(box)
        while True:
            messages = self._call("collect", name(box), once=True, sleep=deadline - time.monotonic(), bell=bell)
            if messages or time.monotonic() >= deadline:
                return [message.decode(errors="replace") for message in messages]

    def put_entry(self, space: str, key: str, value: bytes, *, run: str | None = None) -> None:
        self._call("put_entry", name(space), name(key), value, *_optional(run))

    def swap_entry(self, space: str, key: str, old: bytes | None, new: bytes, *, run: str | None = None) -> bool:
        expected = b"%d" % (old is not None), old or b""
        return bool(self._call("swap_entry", name(space), name(key), *expected, new, *_optional(run)))

    def delete_entries(self, space: str, key: str | None = None) -> None:
        self._call("delete_entries", name(space), *_optional(key))

    def close(self) -> None:
        self._server.close()


def _optional(word: str | None) -> list[bytes]:
    return [] if word is None else [name(word)]
