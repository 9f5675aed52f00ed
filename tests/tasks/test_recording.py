import datetime
import decimal
import math
import multiprocessing

import numpy as np
import pytest

from nbtasks import record
from nbtasks.codec.notes import MetricsBatch
from nbtasks.exceptions import EncodeError
from nbtasks.results.metrics import AttemptLog
from nbtasks.store.records import METRICS
from tests.support import run_script
from tests.support.sweep_tasks import crash_once, train


def test_every_value_of_a_tight_loop_is_kept_in_order_and_in_few_notes(either):
    @either.task
    def spin():
        for step in range(20_000):
            record(step=step)

    run = spin.delay()
    run.get(60)
    assert run.metrics()["step"].tolist() == list(range(20_000))
    assert len(run._notes(METRICS)) < 5000


def test_numpy_values_become_plain_and_are_copied_at_once(app):
    @app.task
    def varied():
        counts = np.array([1, 2])
        record({"val/loss": np.float32(0.5)}, n=np.int64(2**60 + 1), ok=np.True_, one=np.ones(1), counts=counts)
        counts += 1
        record(cost=decimal.Decimal("1.5"), phase="val", by={"a": 1}, one=math.inf)

    run = varied.delay()
    run.get(60)
    first, second = (row.dropna().to_dict() for _, row in run.metrics().iterrows())
    assert first == {"val/loss": 0.5, "n": 2**60 + 1, "ok": True, "one": 1, "counts": [1, 2], "attempt": 1}
    assert second == {"cost": 1.5, "phase": "val", "by.a": 1, "one": math.inf, "attempt": 1}


def test_torch_scalars_are_kept_also_with_a_gradient(tmp_path):
    source = """
import torch
from nbtasks import App, record

@App("torch").task
def step():
    record(loss=torch.ones(2, requires_grad=True).sum(), right=torch.tensor(3), half=torch.ones(1).bfloat16())

print(step.apply().metrics().to_dict("records"))
"""
    done = run_script(tmp_path, source)
    assert (done.stdout, done.stderr) == ("[{'loss': 2.0, 'right': 3, 'half': 1.0, 'attempt': 1}]\n", "")


@pytest.mark.parametrize("value", [object(), 1j, np.complex64(1), np.datetime64(1, "ns"), datetime.date.min, {1: 2}])
def test_what_cannot_be_kept_is_refused_also_in_a_direct_call(value):
    with pytest.raises(EncodeError, match="cannot keep loss="):
        record(loss=value)


def test_a_direct_call_keeps_nothing_and_one_inside_a_step_counts_for_that_step(app):
    assert train(1) == {"score": 1}
    run = app.task(lambda: train(6), name="outer").delay()
    run.get(60)
    assert run.metrics()["loss"].tolist() == [6, 3, 2]


def test_a_lost_executor_loses_no_row(app, tmp_path):
    run = crash_once.delay(str(tmp_path / "crashed"))
    run.get(60)
    assert run.metrics()[["attempt", "loss"]].values.tolist() == [[1, 2], [1, 1], [2, 2], [2, 1]]


def test_attempts_are_counted_on_through_retries_and_resumes(either, log):
    @either.task(autoretry_for=[ValueError], max_retries=1, default_retry_delay=0, inputs=[])
    def flaky():
        log.add("try")
        record(tries=len(log.lines()))
        if len(log.lines()) < 3:
            raise ValueError

    run = flaky.delay()
    run.get(60, propagate=False)
    run.resume().get(60)
    assert run.metrics()[["attempt", "tries"]].values.tolist() == [[1, 1], [2, 2], [3, 3]]
    assert run.metrics(last_attempt=True)["tries"].tolist() == [3]


@pytest.mark.parametrize("count", [2, 20_000])
def test_a_cache_hit_gives_the_rows_again(app, count):
    @app.task(cache=True)
    def fit(count):
        for step in range(count):
            record(step=step)

    for is_hit in False, True:
        run = fit.grid(count=[count]).delay()
        run.get(60)
        assert (run.table()["cached"].tolist(), run.metrics()["step"].tolist()) == ([is_hit], list(range(count)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_records_for_its_step(app):
    @app.task
    def parent():
        record(who=0)
        child = multiprocessing.get_context("fork").Process(target=lambda: record(who=1))
        child.start()
        child.join()
        record(who=2)

    run = parent.delay()
    run.get(60)
    assert run.metrics()["who"].tolist() == [0, 1, 2]


def test_rows_that_were_reported_twice_count_once():
    log, rows = AttemptLog(), [{"n": n} for n in range(3)]
    batches = [MetricsBatch(1, 0, 7, first, rows[first:stop]) for first, stop in [(0, 1), (0, 1), (0, 2), (2, 3)]]
    assert [row for batch in batches for row in log.new_rows(batch)] == rows
