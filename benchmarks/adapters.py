"""Existing code on nbtasks, against what it ran on before. Alone: `python -m benchmarks.adapters grid_search`."""

import json
import statistics
import sys
import time

from benchmarks.measures import ON_EXIT, median_time, started
from nbtasks import as_completed


def grid_search():
    """The two take turns, so that a change in the machine's load falls on both."""
    import joblib
    from sklearn.datasets import load_digits
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    images, labels = load_digits(return_X_y=True)
    grid = {"C": [0.1, 1, 10, 100], "gamma": [1e-5, 1e-4, 3e-4, 1e-3, 3e-3, "scale"]}

    def scores(backend):
        with joblib.parallel_config(backend=backend):
            search = GridSearchCV(SVC(), grid, cv=3, n_jobs=2).fit(images, labels)
        return search.cv_results_["mean_test_score"].tolist()

    started()
    expected = scores("loky")
    assert scores("nbtasks") == expected  # the workers of both have now imported scikit-learn
    times = {"nbtasks": [], "loky": []}
    for _ in range(5):
        for backend, seconds in times.items():
            began = time.perf_counter()
            assert scores(backend) == expected
            seconds.append(time.perf_counter() - began)
    return {backend: statistics.median(seconds) for backend, seconds in times.items()}


def completions():
    """Seconds for each handle, among 1,000 and among 10,000 runs."""
    task = started().task(abs)

    def count(size):
        return sum(1 for _ in as_completed([task.delay(number) for number in range(size)]))

    return [median_time(lambda size=size: count(size), size) / size for size in (1000, 10_000)]


if __name__ == "__main__":
    with ON_EXIT:
        print(json.dumps(globals()[sys.argv[1]]()), flush=True)
