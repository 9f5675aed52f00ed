"""What the harness sends. A recipe is "KIND:SEED", from which the audit makes the same spec again."""

import os
import random

from tests.faults import limited_tasks
from tests.faults.limited_tasks import CAPS
from tests.support.canvas_tasks import build
from tests.support.canvases import EVERYTHING, GRAPHS, random_spec, walk

# How often each comes, against the others. A sweep's steps cost least, since they run in batches.
KINDS = {"one": 150, "canvases": 270, "graphs": 150, "sweep": 270, "large": 15, "capped": 60, "needs": 80, "wide": 5}
LIMITED = {"on_loop": 20, "in_thread": 20, "alone": 10, "db_on_loop": 10, "one_db": 20, "two_dbs": 5, "all_dbs": 5}
LIMITED_SHARE = 0.01  # of the calls of any canvas
# Each change between one device and both starts an executor, so that is rare.
WITH_NEEDS = {"db_on_loop": 30, "one_db": 20, "two_dbs": 10, "all_dbs": 10, "one_gpu": 15, "gpu_and_db": 15}
WITH_NEEDS |= {"all_gpus": 1}
WIDTH = 1200
SECRET_LABEL, OPEN_LABEL = "classified", "publicized"


def pick(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


def spec_of(recipe):
    """A number as the kind is the width of a chord. Some pass on a label that the audit looks for in Redis."""
    rng, kind = random.Random(recipe), recipe.partition(":")[0]
    if kind.isdecimal() or kind == "wide":
        return _chord(_calls([None] * (WIDTH if kind == "wide" else int(kind))))
    if kind == "sweep":
        return _chord(_calls([None] * rng.randint(50, 600)))
    if kind == "capped":
        task = rng.choice(list(CAPS))
        return _chord(_calls([task] * min(3 * CAPS[task], 15)))
    if kind == "needs":
        return _chord(_calls([pick(rng, WITH_NEEDS) for _ in range(12)]))
    if kind == "one":
        spec = random_spec(rng, GRAPHS) if rng.random() < 0.3 else random_spec(rng, size=rng.choice([5, 14, 40]))
    elif kind == "large":
        large = {"kind": "call", "label": "large" + "." * rng.choice([40_000, 300_000])}
        spec = {"kind": "chain", "parts": [large, random_spec(rng, size=5)]}
    else:
        spec = _several(rng, GRAPHS, 8) if kind == "graphs" else _several(rng, EVERYTHING, 14)
    for call in _distinct(spec):
        if call["kind"] in ("call", "each") and rng.random() < LIMITED_SHARE:
            call["task"] = pick(rng, LIMITED)
    marked = {"kind": "call", "label": SECRET_LABEL if is_secret(recipe) else OPEN_LABEL}
    return {"kind": "chain", "parts": [marked, spec]} if rng.random() < 0.3 else spec


def is_secret(recipe):
    return "secret" in recipe


def canvas_of(spec):
    return build(spec, os.devnull, lambda call: getattr(limited_tasks, call["task"]) if call.get("task") else None)


def _calls(tasks):
    return [{"kind": "call", "label": f"w{number}", "task": task} for number, task in enumerate(tasks)]


def _chord(members):
    return {"kind": "chord", "parts": members, "body": {"kind": "call", "label": "all"}, "allow_failures": False}


def _several(rng, features, size):
    """With no `add`, since members that are added to one group come in the order in which their steps finish."""
    features = [feature for feature in features if feature != "add"]
    parts = [random_spec(rng, features, size) for _ in range(rng.randint(2, 30))]
    for number, part in enumerate(parts):
        for inner in _distinct(part):
            if "label" in inner:
                inner["label"] = f"{number}{inner['label']}"
    return {"kind": "group", "parts": parts}


def _distinct(spec):
    """A shared input is written out at each use."""
    return list({id(inner): inner for inner in walk(spec)}.values())
