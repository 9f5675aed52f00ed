"""`nbtasks worker --exit-when-idle`."""

import pytest

from tests.support import eventually
from tests.support.tasks import add, gated


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_worker_stays_for_steps_that_are_on_their_way_to_it_and_then_exits(make_fleet, kind, gate):
    fleet = make_fleet(kind)
    fleet.app()
    unreachable = (add.s(1, 1).set(queue="unserved") | add.s(1).set(queue="gpu")).delay()
    run = (gated.s(1, gate.path) | add.s(1).set(queue="gpu") | add.s(1).set(queue="gpu", countdown=1)).delay()
    first = fleet.worker("--exit-when-idle", "0")
    gate.arrived()
    second = fleet.worker("-Q", "gpu", "--exit-when-idle", "0")
    spare = fleet.worker("-Q", "other", "--exit-when-idle", "0.5")
    assert spare.wait() == 0
    assert (first.process.poll(), second.process.poll()) == (None, None)
    gate.open()
    assert (first.wait(), second.wait()) == (0, 0)
    assert (run.result, unreachable.state) == (3, "PENDING")
    eventually(lambda: not fleet.names())


def test_a_worker_stays_only_for_steps_whose_needs_it_can_meet(make_fleet):
    fleet = make_fleet("redis")
    fleet.app()
    unmet = (add.s(1, 1).set(needs={"db": 2}) | add.s(1)).delay()
    later = add.apply_async([1, 1], needs={"db": 2}, countdown=3600)
    met = (add.s(1, 1).set(needs={"db": 1}) | add.s(1).set(needs={"db": 1}, countdown=0.5)).delay()
    assert fleet.worker("--capacity", "db=1", "--exit-when-idle", "0").wait() == 0
    assert (met.result, unmet.state, later.state) == (3, "PENDING", "PENDING")
