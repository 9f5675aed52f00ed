"""The Redis store: working and steering, on top of its reads and its sending."""

import time
from collections.abc import Callable, Sequence

from nbtasks.store.chores import PIECE, pieces
from nbtasks.store.records import Change, Claim, ClaimRequest, Lease, Outcome
from nbtasks.store.redis.layout import name, pack_change, pack_notes, pack_outcomes, text, unpack_claims
from nbtasks.store.redis.sending import RedisSender


class RedisStore(RedisSender):
    private = False
    max_value_size = 256 << 20
    keep_success = 86400.0

    def finish_and_claim(
        self, holder: str, outcomes: Sequence[Outcome], appetite: ClaimRequest | None = None, wait: float = 0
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

    def heartbeat(self, worker: str, info: str, holders: Sequence[str], lease: float) -> None:
        self._call("heartbeat", name(worker), info.encode(), b"%f" % lease, *map(name, holders))

    def leases(self, *, holder: str | None = None, expired: bool = False) -> list[Lease]:
        found = self._call("leases", b"%d" % expired, *_optional(holder))
        return sorted(Lease(text(who), bool(is_over), unpack_claims(*claims)) for who, is_over, *claims in found)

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
        self._check_room(len(value), {})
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
