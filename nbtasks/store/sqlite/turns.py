"""Runs of equal priority take turns, in a lane and among a task's throttled steps.

`Leases.finish_and_claim` gives the rule.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Final

from nbtasks.core.plan import QUEUED, THROTTLED
from nbtasks.store.sqlite.transaction import STEP_BITS, Transaction

RUN: Final = f"key >> {STEP_BITS}"  # spelled as in the indexes
LANE_IF_QUEUED: Final = f"iif(state = {QUEUED}, lane, '')"  # likewise
GATE: Final = "task || scope"  # likewise; the name of a step's gate


class Line:
    """The statements for one kind of waiting line: the steps in one state that have the same value in a column."""

    def __init__(self, state: int, column: str, index_terms: str = "") -> None:
        self.state = state
        steps = f"FROM steps WHERE state = {state} AND {column} = ?1{index_terms}"
        self.front = (
            f"SELECT best, oldest, (SELECT {RUN} {steps} AND priority = best ORDER BY {RUN} DESC LIMIT 1),"
            " coalesce(last, 0), coalesce(until, 0)"
            f" FROM (SELECT priority AS best, {RUN} AS oldest {steps} ORDER BY priority, {RUN} LIMIT 1)"
            f" LEFT JOIN turns ON turns.state = {state} AND name = ?1 AND turns.priority = best"
        )
        self.after_run = f"{steps} AND priority = ?2 AND {RUN} > ?3 ORDER BY {RUN}, due, key"
        self.drop_empty = (  # the plus drops the column's affinity, which would rule out an index on an expression
            f"DELETE FROM turns WHERE state = {state} AND NOT EXISTS (SELECT 1 FROM steps"
            f" WHERE state = {state} AND {column} = +turns.name{index_terms} AND priority = turns.priority)"
        )


LANE: Final = Line(QUEUED, "lane")
RATE_LIMIT: Final = Line(THROTTLED, GATE, f" AND {LANE_IF_QUEUED} = ''")


@dataclass(slots=True)
class Turn:
    """A place in a round: after the run `last`, in a round that ends with the run `until`."""

    tx: Transaction
    line: Line
    name: str
    priority: int
    last: int  # 0 at the start of a round
    until: int
    stored: tuple[int, int]

    def steps(self, columns: str) -> Any:
        """A cursor over the steps of this priority, from the run whose turn it is. Close it after use."""
        return self.tx.sql(f"SELECT {columns} {self.line.after_run}", (self.name, self.priority, self.last))

    def end(self, served: Iterable[tuple[int, int]]) -> None:
        """Move on past the runs of these steps, which are given by key and number of retries, last first."""
        for key, retries in served:
            if retries or self.tx.run_of(key).total > 1:
                self.last = key >> STEP_BITS
                break
        place = self.last, max(self.last, self.until)
        if self.last and place != self.stored:
            row = self.line.state, self.name, self.priority, *place
            self.tx.sql("INSERT OR REPLACE INTO turns VALUES (?, ?, ?, ?, ?)", row)


def next_turn(tx: Transaction, line: Line, name: str) -> Turn | None:
    """At the best priority that has steps waiting, if any has."""
    front = tx.row(line.front, (name,))
    if front is None:
        return None
    priority, oldest, newest, last, until = front
    stored = last, until
    if last == until == oldest:  # it has had a round to itself, so those that came since are next
        until = newest
    is_round_over = last >= min(until, newest)
    if not is_round_over:
        [(following,)] = tx.sql(f"SELECT {RUN} {line.after_run} LIMIT 1", (name, priority, last))
        is_round_over = following > until
    if is_round_over:
        last, until = 0, newest
    return Turn(tx, line, name, priority, last, min(until, newest), stored)


def drop_finished_rounds(tx: Transaction) -> None:
    for line in LANE, RATE_LIMIT:
        tx.sql(line.drop_empty)


def forget_run(tx: Transaction, key: int) -> None:
    """The keys of the newest runs are given out again, and a new run must not be taken for part of an old round."""
    [(newest,)] = tx.sql("SELECT coalesce(max(key), 0) FROM runs")
    if key > newest:
        tx.sql("DELETE FROM turns WHERE last > ?", (newest,))
        tx.sql("UPDATE turns SET until = min(until, ?)", (newest,))
