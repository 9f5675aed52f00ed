"""Picking more steps for an executor that runs several at once."""

import contextlib
from collections.abc import Generator, Iterable
from typing import Any, Final

from nbtasks.core.plan import ALONE, CAPPED, QUEUED
from nbtasks.store.pieces import PIECE
from nbtasks.store.records import Claim, SharingRequest
from nbtasks.store.sqlite.claims import (
    CAP,
    COLUMNS,
    FLAGS,
    GATE_NAME,
    INTERVAL,
    KEY,
    RETRIES,
    TASK,
    TOKEN,
    Claimer,
    as_claim,
)
from nbtasks.store.sqlite.transaction import STEP_BITS, Transaction
from nbtasks.store.sqlite.turns import GATE, LANE, LANE_IF_QUEUED, RUN, next_turn

_OF_TASK: Final = (
    f"FROM steps INDEXED BY limited_steps WHERE flags & {CAPPED} AND {GATE} = ?1 AND state = {QUEUED}"
    f" AND {LANE_IF_QUEUED} = ?2"
)
_AFTER_RUN: Final = (
    f"SELECT {COLUMNS} {_OF_TASK} AND priority = (SELECT min(priority) {_OF_TASK})"
    f" AND {RUN} > ?3 ORDER BY {RUN}, due, key"
)


class SharingClaimer(Claimer):
    """Makes the claim of one `finish_and_claim_more`."""

    def __init__(self, tx: Transaction, request: SharingRequest) -> None:
        super().__init__(tx)
        self.request = request
        self.others_wait = False
        self.waiting: Claim | None = None

    def claim_more(self, holder: str) -> list[Claim]:
        picked: list[Any] = []
        for lane_name in self.request.lanes:  # all of them, to see whether others wait
            room = 0 if picked else self.request.most
            picked += self._pick_more(lane_name, room)
        if not picked:
            return []
        self.next_look = 0  # there may be more
        return self._start(holder, picked)

    def _pick_more(self, lane_name: str, most: int) -> list[Any]:
        turn = next_turn(self.tx, LANE, lane_name)
        if turn is None:
            return []
        with contextlib.closing(turn.steps(COLUMNS)) as rows:
            refused, picked, other = self._gather(rows, most)
        turn.end((row[KEY], row[RETRIES]) for row in reversed(picked or refused))
        for row in refused:
            self._refuse(row, lane_name)
        if other:
            self.others_wait = True
            if other[FLAGS] & (CAPPED | ALONE) == CAPPED:
                self.waiting = as_claim(self.tx, other, other[TOKEN])
            picked = self._pick_behind_others(lane_name, most)
        if not picked:
            return []
        return self._pass_gate(picked, lane_name, self._is_wanted)

    def _pick_behind_others(self, lane_name: str, most: int) -> list[Any]:
        for gate in self.request.gates:
            with contextlib.closing(self._steps_of(gate, lane_name)) as rows:
                refused, picked, _ = self._gather(rows, most)
            for row in refused:
                self._refuse(row, lane_name)
            if picked:
                return picked
        return []

    def _steps_of(self, gate: str, lane_name: str) -> Generator[Any, None, None]:
        """Its queued steps of the best priority, without reading through those of skipped runs."""
        after: int | None = 0
        while after is not None:
            with contextlib.closing(self.tx.sql(_AFTER_RUN, (gate, lane_name, after))) as rows:
                after = None
                for row in rows:
                    if self.tx.run_of(row[KEY]).id in self.request.skipped_runs:
                        after = row[KEY] >> STEP_BITS
                        break
                    yield row

    def _gather(self, rows: Iterable[Any], most: int) -> tuple[list[Any], list[Any], Any]:
        """The steps at the front that cannot start, the wanted ones after them, and another that came before those."""
        refused: list[Any] = []
        picked: list[Any] = []
        for row in rows:
            gate = self.gates.of(row[GATE_NAME])
            can_start, has_rate_limit = self._can_start(row, gate), gate.interval(row[INTERVAL])
            if picked and (has_rate_limit or not can_start or not self._is_wanted(row)):
                break
            if not can_start:
                refused.append(row)
            elif not self._is_wanted(row):
                return refused, [], row
            elif most:
                picked.append(row)
                self.gates.count_start(gate.task)
            if len(refused) == PIECE or (can_start and (has_rate_limit or len(picked) >= min(most, PIECE))):
                break
        return refused, picked, None

    def _is_wanted(self, row: Any) -> bool:
        if row[TASK] not in self.request.tasks or row[FLAGS] & ALONE:
            return False
        has_cap = row[CAP] or self.gates.of(row[GATE_NAME]).cap
        return bool(has_cap) and self.tx.run_of(row[KEY]).id not in self.request.skipped_runs
