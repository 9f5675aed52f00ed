"""Random canvases fail or are cancelled, are resumed, and must end as the interpreter says of the fixed spec."""

import json
import os
import random
from collections import Counter

import pytest

from nbtasks.core import plan
from tests.support import ended
from tests.support.canvas_tasks import build, plain
from tests.support.canvases import EVERYTHING, GRAPHS, Interpreter, labels_of_inputs, random_spec

SEEDS = range(int(os.environ.get("FIRST", 0)), int(os.environ.get("FIRST", 0)) + int(os.environ.get("EXAMPLES", 40)))


def define(app, version):
    """`version` is data that the task carries. What fails, and what cancels the run, is read from a file."""

    @app.task(name="resumable", bind=True)
    def node(self, *given, spec, log):
        with open(f"{log}.troubles") as file:
            troubles = json.load(file)
        if spec.get("retry") and not self.request.retries:
            raise self.retry(countdown=0)
        if spec["label"] in troubles["cancel"]:
            attempt = self.request.attempt
            attempt.connection.store.cancel(attempt.claim.run)
        if spec["label"] in troubles["fail"]:
            raise ValueError(spec["label"])
        with open(log, "a") as file:
            file.write(json.dumps([spec["label"], plain(list(given)), version]) + "\n")
        if "add" in spec:
            self.add_to_chord(build(spec["add"], log, lambda _: self))
        if "replace" in spec:
            return self.replace(build(spec["replace"], log, lambda _: self))
        return [spec["label"], plain(list(given))]

    return node


class Fixed(Interpreter):
    """Nothing fails. `given` has what each label that runs is given: once, or for each member of an `each`."""

    def __init__(self):
        super().__init__()
        self.given = {}

    def called(self, spec, given, added):
        self.given.setdefault(spec["label"], []).append(given)
        return super().called({**spec, "fail": False}, given, added)


def lines(log):
    with open(log) as file:
        return [json.loads(line) for line in file]


@pytest.mark.parametrize(
    ("features", "seed"), [(EVERYTHING, seed) for seed in SEEDS] + [(GRAPHS, seed) for seed in SEEDS[::3]]
)
@pytest.mark.parametrize("how", ["fix", "cancel", "stale", "tolerate"])
def test_a_resumed_run_ends_as_if_it_had_never_stopped(app, tmp_path, how, features, seed):
    rng, log, fixed = random.Random(seed), str(tmp_path / "log"), Fixed()
    spec = random_spec(rng, features)
    done = fixed.run(spec, [])
    labels = sorted(fixed.given)

    def troubles(fail=(), cancel=()):
        with open(f"{log}.troubles", "w") as file:
            json.dump({"fail": fail, "cancel": cancel}, file)

    failing = [label for label in labels if rng.random() < 0.3]
    open(log, "w").close()
    troubles(failing, rng.sample(labels, min(len(labels), how == "cancel")))
    node = define(app, 1)
    canvas = build(spec, log, lambda _: node)
    run = ended(app._engine.send(canvas) if os.environ.get("WORKERS") else canvas.apply())
    troubles(failing[::2])
    ended(run.resume(stale=False, allow_failures=how == "tolerate"))  # the file of troubles has changed
    troubles()
    before = len(lines(log))
    if how == "stale":
        define(app, 2)
    ended(run.resume(stale=how == "stale"))

    assert run.get(10) == done.seen
    assert {step.state for step in run._reference.reader.outline().steps.values()} <= {plan.SUCCESS, plan.UNUSED}
    unneeded = labels_of_inputs(spec) - set(labels)  # such as an input of two errbacks
    again = Counter(label for label, _, _ in lines(log)[before:] if label not in unneeded)
    assert again.keys() <= set(labels)
    for label, expected in fixed.given.items():
        calls = [given for called, given, _ in lines(log) if called == label]
        assert again[label] <= len(expected)
        if len(expected) == 1:
            assert calls[-1:] == expected
        else:
            assert all(given in calls for given in expected)
    if how == "stale":
        assert {label for label, _, version in lines(log) if version == 2} - unneeded == set(labels)
