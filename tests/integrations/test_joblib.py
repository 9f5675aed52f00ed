import itertools
import multiprocessing
import os
import threading
import time

import joblib
import numpy as np
import pytest
from joblib import Parallel, delayed

from nbtasks.exceptions import EncodeError
from tests.support import eventually


@pytest.fixture(autouse=True)
def backend(app):
    with joblib.parallel_config(backend="nbtasks"):
        yield


def test_a_grid_search_gives_the_scores_that_it_gives_under_loky(app):
    from joblib.externals.loky import get_reusable_executor
    from sklearn.datasets import load_iris
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    def scores():
        search = GridSearchCV(SVC(), {"C": [0.01, 0.1, 10], "gamma": [0.01, 1]}, cv=3, n_jobs=2)
        return search.fit(*load_iris(return_X_y=True)).cv_results_["mean_test_score"].tolist()

    before = app.runs(1)
    ours = scores()
    run, *earlier = app.runs(2)
    assert (earlier, run[0].name) == (list(before), "<joblib>._fit_and_score")
    with joblib.parallel_config(backend="loky"):
        assert ours == scores()
    get_reusable_executor().shutdown()
    assert len(set(ours)) > 2


def test_each_call_of_a_parallel_is_one_run_on_the_workers(app):
    with Parallel() as parallel:
        assert os.getpid() not in parallel(delayed(os.getpid)() for _ in range(3))
        assert parallel(delayed(pow)(n, exp=2) for n in range(20)) == [n * n for n in range(20)]
        assert parallel([]) == []
    assert [run[0].name for run in app.runs(2)] == ["<joblib>.pow", "<joblib>.getpid"]


def test_calls_in_one_batch_keep_their_own_functions_and_copies_of_their_arguments(either):
    def grow(items, by=0):
        items.append(by)
        return items

    shared = [1]
    calls = [delayed(grow)(shared), delayed(grow)(shared, by=5), delayed(len)(shared)] * 4
    assert Parallel(batch_size=3)(calls) == [[1, 0], [1, 5], 1] * 4


def test_a_large_argument_is_stored_once(app):
    array = np.arange(500_000.0)
    strided = array[::2]  # which is pickled in one piece with what is around it
    calls = [delayed(lambda n, a, b: a[n] + b[n])(n, array, strided) for n in range(12)]
    assert Parallel(batch_size=2)(calls) == [3 * n for n in range(12)]
    [stored] = app._engine.connection.store.footprints([app.runs(1)[0].id]).values()
    assert stored < 1.2 * (array.nbytes + strided.nbytes)


def test_every_batch_has_the_callers_settings_though_another_thread_sends_it():
    import sklearn

    with sklearn.config_context(working_memory=7):
        seen = Parallel(batch_size=1)(delayed(lambda: sklearn.get_config()["working_memory"])() for _ in range(10))
    assert seen == [7] * 10


@pytest.mark.parametrize("inner", [None, "nbtasks"])
def test_a_parallel_inside_a_call_runs_in_that_calls_process(inner):
    def outer():
        return set(Parallel(2, backend=inner)(delayed(os.getpid)() for _ in range(3))) == {os.getpid()}

    assert Parallel()(delayed(outer)() for _ in range(4)) == [True] * 4


def test_generators_yield_early_and_two_can_be_open_at_once(gate):
    def work(number):
        if number == 0:
            gate.wait()
        return number

    unordered = Parallel(return_as="generator_unordered")(delayed(work)(n) for n in range(2))
    assert next(unordered) == 1
    endless = Parallel(return_as="generator")(delayed(abs)(n) for n in itertools.count())
    assert list(itertools.islice(endless, 9)) == list(range(9))
    gate.open()
    assert list(unordered) == [0]
    with pytest.warns(UserWarning, match="adjusting the input task iterator"):
        endless.close()


def test_an_error_is_raised_as_itself_and_stops_the_other_calls(app, gate):
    def work(number):
        if number:
            gate.arrived()
            raise KeyError(number)
        gate.wait()

    with pytest.raises(KeyError):
        Parallel()(delayed(work)(n) for n in range(2))
    eventually(lambda: app.runs(1)[0][0].state == "REVOKED")


def test_an_argument_that_cannot_be_sent_raises_however_late_it_comes():
    with pytest.raises(EncodeError, match="lock"):
        Parallel()(delayed(id)(value) for value in [*range(20), threading.Lock()])


def test_a_timeout_raises(gate):
    with pytest.raises(multiprocessing.TimeoutError):
        Parallel(timeout=0.05)([delayed(gate.wait)()])


def test_n_jobs_limits_how_many_calls_run_at_once(make_app):
    def span():
        began = time.time()
        time.sleep(0.1)
        return began, time.time()

    app = make_app(worker_concurrency=3)
    with joblib.parallel_config(backend="nbtasks", app=app):
        assert joblib.effective_n_jobs(-1) == 3
        Parallel()(delayed(span)() for _ in range(6))  # the workers have all started
        spans = Parallel(2)(delayed(span)() for _ in range(8))
    assert max(sum(began <= moment < ended for began, ended in spans) for moment, _ in spans) <= 2
