import numpy as np
import pandas as pd
import pytest

from nbtasks.exceptions import CanvasError, LimitExceededError
from tests.support.tasks import add, xsum


def test_the_last_keyword_varies_fastest_whatever_holds_the_values(either):
    assert add.grid(y=np.array([10, 20]), x=(x for x in range(3))).delay().get(60) == [10, 11, 12, 20, 21, 22]


def test_what_is_given_at_the_send_goes_to_every_member(app):
    assert add.grid(x=[1, 2]).delay(y=10).get(60) == [11, 12]


def test_an_empty_axis_gives_the_empty_result(app):
    run = add.grid(x=[1, 2], y=[]).delay()
    assert (run.get(60), len(run.table()), len(run.metrics())) == ([], 0, 0)
    assert (add.grid(x=[], y=[1]) | xsum.s()).delay().get(60) == 0


@pytest.mark.parametrize(
    "axis", ["adam", b"ab", 3, None, {"a": 1}, np.float64(1), np.array(1), np.ones((2, 2)), pd.DataFrame({"a": [1]})]
)
def test_one_value_is_refused_as_an_axis(axis):
    with pytest.raises(CanvasError, match=r"y=.* is one value.*y=\[...\]"):
        add.grid(x=[1], y=axis)


def test_a_canvas_is_refused_as_an_axis():
    with pytest.raises(CanvasError, match="still to be computed"):
        add.grid(x=xsum.each([[1]]), y=[1])


def test_a_grid_that_is_too_large_is_refused_before_it_is_made(app):
    with pytest.raises(LimitExceededError, match="max_steps"):
        add.grid(**{f"x{n}": range(1000) for n in range(10)})
