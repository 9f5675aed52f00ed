"""The contract: runs of equal priority take turns."""

import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nbtasks.core.plan import DELAYED, QUEUED
from nbtasks.store.records import ClaimRequest
from tests.store.driving import MANY, ONE, chain, outcome, step

pytestmark = pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)


def served(drive, count, request=ONE):
    """The runs of the next claims, which two executors make in turn."""
    runs = []
    for holder in itertools.islice(itertools.cycle("ab"), count):
        claim = drive.claim(holder, request)
        drive.finish(claim, holder=holder)
        runs.append(claim.run)
    return "".join(runs)


def started(drive, clock, count, request=MANY):
    """The runs of the steps that start as a rate limit of one in 100 s allows."""
    runs = []
    for _ in range(count):
        [claim] = drive.work(request)
        runs.append(claim.run)
        clock.ahead += 100
    return "".join(runs)


def test_a_step_sent_behind_a_large_run_is_claimed_next(drive):
    drive.send([step()] * 3000, "L")
    assert served(drive, 3) == "LLL"
    drive.send([step()], "s")
    assert served(drive, 3) == "sLL"


def test_runs_take_even_turns_whatever_their_shape(drive):
    drive.send([step()] * 9, "A")
    drive.send(chain(2), "B")
    drive.send([step()] * 9, "C")
    assert served(drive, 10) == "ABCABCACAC"


def test_single_steps_keep_their_order_and_batch_together_even_when_handed_back(store, drive):
    for run in "abcdefg":
        drive.send([step()], run)
    first, *rest = store.finish_and_claim("a", [], ClaimRequest(["default"], {}, 4))
    assert drive.claim("b").run == "e"
    store.finish_and_claim("a", [outcome(first), *(outcome(claim, QUEUED) for claim in rest)])
    assert [claim.run for claim in store.finish_and_claim("a", [], MANY)] == list("bcdfg")


@pytest.mark.parametrize("size", [1, 2])
def test_runs_that_keep_arriving_starve_no_other(drive, size):
    drive.send([step()] * 50, "L")
    order = ""
    for number in range(40):
        drive.send([step()] * size, f"s{number}")
        order += served(drive, 1)[0]
    assert order[20:].count("L") >= 1 and order.count("s") >= 30


def test_a_step_that_retries_without_end_starves_no_other(drive):
    drive.send([step()], "R")
    drive.send([step()] * 3, "L")
    assert "".join(drive.do(DELAYED).run for _ in range(8))[2:].count("L") == 3


def test_each_lane_and_priority_has_turns_of_its_own(drive):
    for run in "ABC":
        drive.send([step(), step(), step(queue="other"), step(queue="other")], run)
    orders = {"default": "", "other": ""}
    for number in range(6):
        for lane in orders:
            for run in "xy":
                drive.send([step(priority=1, queue=lane)] * 2, f"{run}{lane}{number}")
            assert served(drive, 4, ClaimRequest([lane], {})).count(lane) == 4
            orders[lane] += served(drive, 1, ClaimRequest([lane], {}))
    assert orders == {"default": "ABCABC", "other": "ABCABC"}


def test_a_new_run_is_not_taken_for_a_deleted_one(store, drive):
    for run in "ABC":
        drive.send([step()] * (1 + (run == "A")), run)
    assert served(drive, 4) == "ABCA"
    for run in "ABC":
        store.forget(run)
    for run in "xyz":
        drive.send([step()], run)
    assert served(drive, 3) == "xyz"


def test_runs_take_turns_at_a_rate_limit(drive, clock):
    drive.send([step(interval=100)] * 2500, "L")
    assert started(drive, clock, 3) == "LLL"
    clock.ahead -= 50
    drive.send([step(interval=100)], "s")
    drive.send([step(interval=100)] * 9, "M")
    assert drive.work() == []
    clock.ahead += 50
    assert started(drive, clock, 6) == "sMLMLM"


def test_runs_take_turns_at_a_rate_limit_across_lanes(drive, clock):
    drive.send([step(interval=100)] * 9, "A")
    drive.send([step(interval=100, queue="other")] * 9, "B")
    assert started(drive, clock, 6, ClaimRequest(["default", "other"], {})) in ("AABABA", "ABABAB")


def test_a_throttled_step_gets_its_turn_though_the_executors_are_slow_to_come(store, drive, clock):
    drive.send([step(task="slow")] * 99, "X")
    drive.send([step(interval=100)] * 20, "L")
    drive.send([step(interval=100)], "s")
    order = ""
    for _ in range(40):
        order += served(drive, 1)
        clock.ahead += 10
    assert order.replace("X", "").startswith(("Ls", "LLs"))


def test_a_large_run_that_is_being_throttled_holds_up_no_other(store, drive):
    drive.send([step(interval=100)] * 5000, "L")
    drive.do()
    drive.send([step(task="free")] * 2, "F")
    claims = []
    for _ in range(4):
        claims += store.finish_and_claim("a", [outcome(claim) for claim in claims], ONE)
    assert [claim.run for claim in claims] == ["F", "F"]


class Round:
    """The rule for one priority, as the contract gives it. Runs are numbered from 1."""

    last = until = 0

    def serve(self, waiting, sizes, count):
        runs, (last, until) = [run for run, _ in waiting], (self.last, self.until)
        if last == until == runs[0]:
            until = runs[-1]
        if not any(last < run <= until for run in runs):
            last, until = 0, runs[-1]
        batch = [ticket for ticket in waiting if ticket[0] > last][:count]
        last = max([last, *(run for run, _ in batch if sizes[run] > 1)])
        if last:
            self.last, self.until = last, max(last, min(until, runs[-1]))
        return batch


def test_claims_come_in_the_order_that_the_rule_gives(store, drive):
    lanes = map(str, itertools.count())
    sends, claims = st.lists(st.integers(4, 5), min_size=1, max_size=6), st.integers(1, 3)

    @settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=HealthCheck)
    @given(st.lists(sends | claims, min_size=10, max_size=30))
    def check(actions):
        lane, sizes = next(lanes), [0]
        waiting, rounds = {4: [], 5: []}, {4: Round(), 5: Round()}
        for action in actions:
            if isinstance(action, list):
                drive.send([step(queue=lane, priority=priority) for priority in action], f"{lane} {len(sizes)}")
                for number, priority in enumerate(action):
                    waiting[priority].append((len(sizes), number))
                sizes.append(len(action))
                continue
            best = 4 if waiting[4] else 5
            expected = rounds[best].serve(waiting[best], sizes, action) if waiting[best] else []
            waiting[best] = [ticket for ticket in waiting[best] if ticket not in expected]
            batch = store.finish_and_claim("a", [], ClaimRequest([lane], {}, action))
            store.finish_and_claim("a", [outcome(claim) for claim in batch])
            assert [(claim.run, claim.number) for claim in batch] == [(f"{lane} {run}", n) for run, n in expected]

    check()
