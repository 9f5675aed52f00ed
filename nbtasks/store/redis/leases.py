"""Workers, their executors' leases, and the steps that are claimed under them."""

from collections.abc import Sequence

from nbtasks.store.contract.leases import Leases
from nbtasks.store.records import Claim, ClaimRequest, Lease, MoreClaims, Outcome, SharingRequest, Worker
from nbtasks.store.redis.base import RedisBase
from nbtasks.store.redis.layout import name, optional, pack, pack_outcomes, text, unpack_claims


class RedisLeases(RedisBase, Leases):
    """The scripts are in lua/finish_and_claim.lua, lua/sharing.lua and lua/leases.lua."""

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
            sleep = min(wait, reply / 1000)  # with no claims, the reply is the milliseconds until its next look
            reply = self._call("finish_and_claim", name(holder), pack_outcomes([]), *wants, sleep=sleep)
        if isinstance(reply, list):
            return unpack_claims(*reply)
        return []

    def finish_and_claim_more(self, holder: str, outcomes: Sequence[Outcome], request: SharingRequest) -> MoreClaims:
        lanes, tasks, runs = (list(map(name, texts)) for texts in (request.lanes, request.tasks, request.skipped_runs))
        wants = pack([request.serial, lanes, tasks, request.most, runs, list(map(name, request.gates))])
        reply = self._call("finish_and_claim_more", name(holder), pack_outcomes(outcomes), wants)
        others_wait, again, waiting, *claims = reply
        return MoreClaims(unpack_claims(*claims), bool(others_wait), float(again), *unpack_claims(*waiting))

    def report(self, run: str, number: int, token: int, notes: Sequence[tuple[int, bytes]]) -> None:
        self._call("report", name(run), b"%06x" % number, b"%d" % token, pack(list(notes)), once=True)

    def heartbeat(self, worker: str, info: str, holders: Sequence[str], lease: float) -> None:
        self._call("heartbeat", name(worker), info.encode(), b"%f" % lease, *map(name, holders))

    def leases(self, *, holder: str | None = None, expired: bool = False) -> list[Lease]:
        found = self._call("leases", b"%d" % expired, *optional(holder))
        return sorted(Lease(text(who), bool(is_over), unpack_claims(*claims)) for who, is_over, *claims in found)

    def retire(self, name: str) -> None:
        self._call("retire", *optional(name))

    def workers(self) -> list[Worker]:
        return sorted(Worker(text(worker), info.decode(), float(age)) for worker, info, age in self._call("workers"))
