"""Random canvases, and a small interpreter that says what each of them must do.

    @given(specs())
    def test(spec):
        check(spec, app, folder)

With the feature "graph", a call may be a node (`lazy`) and have `inputs`. An input that is shared is written out at
each use, and known by its `label`. A node that has a place in the sent canvas is `again` at its later uses.

A spec is plain JSON, so that a task can be handed the one that replaces it. Workers need `tests.support.canvas_tasks`.
"""

import itertools
import os
import tempfile
from collections import Counter
from typing import NamedTuple

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from nbtasks.core import plan
from tests.support import eventually
from tests.support.canvas_tasks import build

EVERYTHING = ("fail", "retry", "replace", "add", "ignore", "immutable", "link", "errback", "allow_failures")
GRAPHS = (*EVERYTHING, "graph")


def quick(examples):
    return settings(
        max_examples=int(os.environ.get("EXAMPLES", examples)),
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


class Scope(NamedTuple):
    """What the calls of one send may share."""

    inputs: list
    placed: list
    has_places: bool = True  # whether this is the sent canvas itself, and not an input or a callback


def is_node(spec):
    return spec.get("lazy") or spec["kind"] in ("each", "again")


def random_spec(rng, features=EVERYTHING, size=14):
    """`rng` is a `random.Random`, or hypothesis's stand-in for one."""
    labels = (f"n{number}" for number in itertools.count())
    room = [size]

    def sometimes(feature, chance):
        return feature in features and rng.random() > 1 - chance

    def several(least, depth, grouped, scope):
        return [canvas(depth, grouped, scope) for _ in range(rng.randint(least, 3))]

    def an_input(depth, scope, only_nodes):
        known = [spec for spec in scope.inputs + scope.placed if is_node(spec) or not only_nodes]
        if known and (room[0] <= 0 or rng.random() < 0.6):
            return rng.choice(known)
        spec = canvas(depth + 1, None, scope._replace(has_places=False))
        spec.setdefault("label", next(labels))
        if only_nodes and not is_node(spec):
            spec = {"kind": "call", "label": next(labels), "lazy": True, "inputs": [spec]}
        scope.inputs.append(spec)
        return spec

    def add_inputs(spec, depth, scope):
        if room[0] > 0 and sometimes("graph", 0.2):
            spec.update(kind="each", inputs=[an_input(depth, scope, False)])
            spec.pop("ignore", None)
            return
        spec["lazy"] = sometimes("graph", 0.6)
        if scope.inputs or scope.placed or room[0] > 0:
            spec["inputs"] = [an_input(depth, scope, not spec["lazy"]) for _ in range(rng.randint(0, 3))]

    def canvas(depth, grouped, scope):
        room[0] -= 1
        if scope.has_places and scope.placed and sometimes("graph", 0.1):
            return rng.choice(scope.placed)
        kinds = ["call", "call", "chain", "group", "chord"] if depth else ["call", "chain", "chain", "group", "chord"]
        kind = rng.choice(kinds) if room[0] > 0 and depth < 5 else "call"
        spec = {"kind": kind}
        if kind == "call":
            spec["label"] = next(labels)
            spec.update({name: True for name in ("fail", "retry", "ignore") if sometimes(name, 0.12)})
            if "graph" in features:
                add_inputs(spec, depth, scope)
        if spec["kind"] == "call":
            if room[0] > 0 and sometimes("replace", 0.15):
                spec["replace"] = canvas(depth + 1, grouped, Scope([], []))
            if room[0] > 0 and grouped and not spec.get("fail") and "add" not in grouped and sometimes("add", 0.15):
                grouped.add("add")  # one for each group, since several are added in the order in which they finish
                spec["add"] = {"kind": "chain", "parts": [canvas(5, None, Scope([], [])) for _ in range(2)]}
        elif kind == "chain":
            spec["parts"] = several(1, depth + 1, grouped, scope)
            spec["operator"] = rng.random() > 0.5
        elif kind != "call":
            spec["parts"] = several(0, depth + 1, {"group"} if kind == "chord" or not grouped else {"add"}, scope)
        if kind == "chord":
            spec["body"] = canvas(depth + 1, grouped, scope)
            spec["allow_failures"] = sometimes("allow_failures", 0.25)
        if sometimes("immutable", 0.1):
            spec["immutable"] = True
        for side in ("link", "errback"):
            if room[0] > 0 and sometimes(side, 0.2):
                spec[side] = canvas(4, None, scope._replace(has_places=False))
        if scope.has_places and is_node(spec):
            scope.placed.append({"kind": "again", "label": spec["label"], "is_each": spec["kind"] == "each"})
        return spec

    return canvas(0, None, Scope([], []))


def specs(features=EVERYTHING):
    return st.randoms(use_true_random=True).map(lambda rng: random_spec(rng, features))


class Done(NamedTuple):
    """`value` is what the next step is given, and `seen` what `get()` returns, which differ by `ignore_result`."""

    value: object = None
    seen: object = None
    failed: frozenset = frozenset()
    by_group: bool = False  # it ends in a group whose own members failed


class Interpreter:
    """Runs a spec by the canvas rules, recursively. `runs` counts the executions of each label."""

    def __init__(self):
        self.runs = Counter()
        self.shared = {}  # how each node and input ended, by its label
        self.failed = set()

    def run(self, spec, given, added=None, followed=False):
        given = [] if spec.get("immutable") or spec.get("lazy") else given
        if spec["kind"] == "group":
            done = self.group(spec, given, [] if followed else self.errbacks(spec))
        else:
            done = getattr(self, spec["kind"])(spec, given, added, followed)
        if done.failed and (followed or spec["kind"] != "group"):
            self.call_errbacks(self.errbacks(spec))
        if not done.failed and "link" in spec:
            self.run(spec["link"], [done.value])
        self.shared[spec.get("label")] = done
        return done

    def inputs(self, spec):
        return [self.shared.get(source["label"]) or self.run(source, []) for source in spec.get("inputs", ())]

    def again(self, spec, given, added, followed):
        """A node whose place was not reached has failed with what came before it."""
        done = self.shared.get(spec["label"]) or Done(failed=frozenset(self.failed))
        return done._replace(by_group=spec["is_each"])

    def each(self, spec, given, added, followed):
        [items] = self.inputs(spec)
        if items.failed:
            return Done(failed=items.failed, by_group=True)
        members = [self.called(spec, [item], None) for item in items.value]
        values = [done.value for done in members]
        return Done(values, values, frozenset().union(*(done.failed for done in members)), by_group=True)

    def errbacks(self, spec):
        return [spec["errback"]] if "errback" in spec else []

    def call_errbacks(self, errbacks):
        for errback in errbacks:
            self.run(errback, ["failure"])

    def call(self, spec, given, added, followed):
        inputs = self.inputs(spec)
        failed = frozenset().union(*(done.failed for done in inputs))
        if failed:
            return Done(failed=failed)
        if inputs:
            given = [*given, [done.value for done in inputs]]
        return self.called(spec, given, added)

    def called(self, spec, given, added):
        self.runs[spec["label"]] += 2 if spec.get("retry") else 1
        if spec.get("fail"):
            self.failed.add(spec["label"])
            return Done(failed=frozenset([spec["label"]]))
        if "add" in spec:
            added.append(spec["add"])
        value = [spec["label"], given]
        done = (
            self.run(spec["replace"], [], added)._replace(by_group=False) if "replace" in spec else Done(value, value)
        )
        return done._replace(seen=None) if spec.get("ignore") else done

    def chain(self, spec, given, added, followed):
        parts = spec["parts"]
        for place, part in enumerate(parts, 1):
            done = self.run(part, given, added, followed or place < len(parts))
            if done.failed:
                if done.by_group and place < len(parts):
                    self.header_failed(parts[place])
                return self.skipping(parts[place:], done)._replace(by_group=done.by_group and place == len(parts))
            given = [done.value]
        return done

    def skipping(self, skipped, done):
        """The inputs of steps that a failure skips may have started before it, and be the ones that are blamed."""
        sources = [source for spec in skipped for user in walk(spec) for source in user.get("inputs", ())]
        failing = {inner["label"] for source in sources for inner in walk(source) if inner.get("fail")}
        self.failed |= failing
        return done._replace(failed=done.failed | failing)

    def members(self, spec, given, errbacks, added):
        found = []
        for part in spec["parts"]:
            if part["kind"] == "group":
                inner = self.members(
                    part, [] if part.get("immutable") else given, errbacks + self.errbacks(part), added
                )
                if "link" in part and not any(done.failed for done in inner):
                    self.run(part["link"], [[done.value for done in inner]])
                found += inner
            else:
                found.append(self.run(part, given, added))
                self.call_errbacks(errbacks if found[-1].failed else [])
        return found

    def group(self, spec, given, errbacks, allow_failures=False):
        added = []
        found = self.members(spec, given, errbacks, added)
        found += [self.run(extra, []) for extra in added]
        failed = frozenset().union(*(done.failed for done in found))
        if failed and not allow_failures:
            return Done(failed=failed, by_group=True)
        return Done(["error" if done.failed else done.value for done in found], [done.seen for done in found])

    def chord(self, spec, given, added, followed):
        header = self.group(spec, given, [], spec["allow_failures"])
        if header.failed:
            self.header_failed(spec["body"])
            return self.skipping([spec["body"]], header)._replace(by_group=False)
        return self.run(spec["body"], [header.value], added, followed)

    def header_failed(self, body, spliced=False):
        """A header's failure is its body's, and so that of whatever the body begins with."""
        if not spliced:
            self.call_errbacks(self.errbacks(body))
        for first in body["parts"][:1] if body["kind"] == "chain" else body.get("parts", ()):
            self.header_failed(first, body["kind"] != "chain" and first["kind"] == "group")


def expect(spec):
    """What the run ends in, and how often each label runs."""
    interpreter = Interpreter()
    return interpreter.run(spec, []), interpreter.runs


def executions(log):
    with open(log) as file:
        return Counter(file.read().split())


def verify(spec, handle, timeout=60):
    """Wait for the whole run and check its value. Returns how often each label should have run."""
    done, runs = expect(spec)
    try:
        value = handle.get(timeout)
    except ValueError as error:
        assert str(error).strip("'") in done.failed
    else:
        assert not done.failed
        assert value == done.seen
    eventually(lambda: not handle._reference.reader.info().open, timeout)
    assert all(step.state >= plan.SUCCESS for step in handle._reference.reader.outline().steps.values())
    return runs


def walk(spec):
    yield spec
    for field in ("parts", "inputs", "body", "link", "errback", "replace", "add"):
        found = spec.get(field, [])
        for inner in found if isinstance(found, list) else [found]:
            yield from walk(inner)


def labels_of_inputs(spec):
    inputs = [source for user in walk(spec) for source in user.get("inputs", ())]
    return {inner.get("label") for source in inputs for inner in walk(source) if inner["kind"] != "again"}


def check(spec, app, folder, eager=False, task_for=None):
    """Send the spec with this app, and compare all that happens with the interpreter."""
    file, log = tempfile.mkstemp(dir=folder)
    os.close(file)
    app.set_current()
    canvas = build(spec, log, task_for)
    handle = canvas.apply() if eager else app._engine.send(canvas)
    runs, actual = verify(spec, handle), executions(log)
    for label in labels_of_inputs(spec) - runs.keys():  # an input may have started before its users were skipped
        del actual[label]
    assert runs == actual, f"too few: {runs - actual}, too many: {actual - runs}"
    return handle
