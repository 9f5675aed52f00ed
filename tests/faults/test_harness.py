import pytest

from tests.faults.faults import FAULTS
from tests.faults.harness import survive
from tests.support.workers import KINDS


@pytest.mark.timeout(300)
@pytest.mark.parametrize("kind", KINDS)
def test_random_canvases_survive_every_kind_of_fault(kind, tmp_path):
    limits = {"faults": 20, "steps": 300, "seconds": 150}
    injected, figures = survive(kind, tmp_path, 1, lease=1, pause=0.08, may_starve=True, **limits)
    assert len(injected) == len(FAULTS[kind])
    assert figures["steps"] >= 300
    assert figures["capped steps"]
