"""The Redis store: working and steering, on top of its reads and its sending."""

import time
from collections.abc import Callable, Sequence

from nbtasks.store.pieces import PIECE, pieces
from nbtasks.store.records import Change, Claim, ClaimRequest, Lease, Outcome
from nbtasks.store.redis.layout import name, optional, pack, pack_changes, pack_outcomes, text, unpack_claims
from nbtasks.store.redis.sending import RedisSender


class RedisStore(RedisSender):
    private = False
    max_value_size = 256 << 20
    keep_success = 86400.0

    def finish_and_claim(
        self, holder: str, outcomes: Sequence[Outcome], request: ClaimRequest | None = None, wait: float = 0
    ) -> list[Claim]:
        wants = []
        if request:
            wants = [b"%d" % request.others, b"%d" % len(request.lanes), *map(name, request.lanes)]
            for task, size in request.batches.items():
                wants += name(task), b"%d" % size
        reply = self._call("finish_and_claim", name(holder), pack_outcomes(outcomes), *wants)
        if wait and isinstance(reply, int):
            reply = self._call(
                "finish_and_claim", name(holder), pack_outcomes([]), *wants, sleep=min(wait, reply / 1000)
            )
        if isinstance(reply, list):
            return unpack_claims(*reply)
        return []

    def report(self, run: str, number: int, token: int, notes: Sequence[tuple[int, bytes]]) -> None:
        self._call("report", name(run), b"%06x" % number, b"%d" % token, pack(list(notes)), once=True)

    def heartbeat(self, worker: str, info: str, holders: Sequence[str], lease: float) -> None:
        self._call("heartbeat", name(worker), info.encode(), b"%f" % lease, *map(name, holders))

    def leases(self, *, holder: str | None = None, expired: bool = False) -> list[Lease]:
        found = self._call("leases", b"%d" % expired, *optional(holder))
        return sorted(Lease(text(who), bool(is_over), unpack_claims(*claims)) for who, is_over, *claims in found)

    def retire(self, name: str) -> None:
        self._call("retire", *optional(name))

    def cancel(self, run: str) -> None:
        self._call("cancel", name(run))
        self._finish_deferred()

    def revoke(self, run: str, numbers: Sequence[int]) -> None:
        self._finish_deferred()  # a step that is still STAGED could not be told from one outside the run
        for some in pieces(numbers):
            self._call("revoke", name(run), *[b"%06x" % number for number in some])
        self._finish_deferred()

    def purge(self, owner: str, queue: str | None) -> int:
        self._finish_deferred()
        count = sum(
            self._call("purge", name(run.id), b"%d" % first, *optional(queue), once=True)
            for run in self.runs(-1, owner=owner)
            for first in range(0, run.size, PIECE)
        )
        self._finish_deferred()
        return int(count)

    def pause(self, run: str, token: str) -> bool:
        while True:
            answer = self._call("pause", name(run), name(token))
            if answer is not None:  # or else it did a piece of deferred work first
                return bool(answer)

    def rewrite(self, run: str, token: str, changes: Sequence[Change]) -> None:
        for some in pieces(changes):
            self._call("rewrite", name(run), name(token), pack_changes(some))

    def unpause(self, run: str, token: str, owner: str, context: str) -> None:
        self._call("unpause", name(run), name(token), name(owner), context.encode())
        self._finish_deferred()

    def forget(self, run: str, number: int | None = None) -> None:
        if number is None:
            self._call("forget", name(run))
            self._delete(run)
        else:
            self._call("forget", name(run), b"%06x" % number)

    def set_interval(self, task: str, interval: float | None) -> None:
        self._call("set_interval", name(task), b"%.17g" % (-1 if interval is None else interval))

    def tidy(self, owner_is_gone: Callable[[str], bool]) -> bool:
        verdicts: list[bytes] = []
        for run, owner in self._call("due"):
            if owner and owner_is_gone(text(owner)):
                verdicts += run, owner
            else:
                verdicts += run, b""
        if verdicts:
            self._call("review", *verdicts)
        return bool(verdicts)

    def post(self, box: str, message: str) -> None:
        self._call("post", name(box), message.encode(), once=True)

    def collect(self, box: str, timeout: float) -> list[str]:
        deadline, wake_key = time.monotonic() + timeout, self._prefix + b"mail-bell:" + name(box)
        while True:
            messages = self._call("collect", name(box), once=True, sleep=deadline - time.monotonic(), wake_key=wake_key)
            if messages or time.monotonic() >= deadline:
                return [message.decode(errors="replace") for message in messages]

    def put_entry(self, space: str, key: str, value: bytes, *, run: str | None = None) -> None:
        self._check_room(len(value), {})
        self._call("put_entry", name(space), name(key), value, *optional(run))

    def swap_entry(self, space: str, key: str, old: bytes | None, new: bytes, *, run: str | None = None) -> bool:
        expected = b"%d" % (old is not None), old or b""
        return bool(self._call("swap_entry", name(space), name(key), *expected, new, *optional(run)))

    def delete_entries(self, space: str, key: str | None = None) -> None:
        self._call("delete_entries", name(space), *optional(key))

    def close(self) -> None:
        self._server.close()
