"""The one task of random canvases, and the canvas that a spec from `tests.support.canvases` describes."""

import functools
import operator

from nbtasks import chain, chord, group, shared_task
from nbtasks.core.ids import split


def plain(value):
    """What varies from run to run, as the interpreter writes it."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, str) and (split(value) or len(value) == 36):
        return "failure"  # a bound errback is given the failed step's id
    return "error" if isinstance(value, Exception) else value


@shared_task(name="node", bind=True)
def node(self, *given, spec, log):
    with open(log, "a") as file:
        file.write(f"{spec['label']}\n")
    if spec.get("retry") and not self.request.retries:
        raise self.retry(countdown=0)
    if spec.get("fail"):
        raise ValueError(spec["label"])
    if "add" in spec:
        self.add_to_chord(build(spec["add"], log))
    if "replace" in spec:
        return self.replace(build(spec["replace"], log))
    return [spec["label"], plain(list(given))]


def build(spec, log, task_for=None, shared=None):
    """`task_for(spec)` may pick another task for a call. `shared` has the nodes and inputs so far, by label."""
    shared = {} if shared is None else shared
    if spec.get("label") in shared:
        return shared[spec["label"]]

    def inner(part):
        return build(part, log, task_for, shared)

    parts = [inner(part) for part in spec.get("parts", ())]
    if spec["kind"] in ("call", "each"):
        task = (task_for and task_for(spec)) or node
        own = {name: value for name, value in spec.items() if name not in ("link", "errback", "inputs")}
        inputs = [inner(source) for source in spec.get("inputs", ())]
        if spec["kind"] == "each":
            canvas = task.each(*inputs, spec=own, log=log)
        else:
            make = task.lazy if spec.get("lazy") else task.s
            canvas = make(*[inputs] if inputs else [], spec=own, log=log)
        canvas.set(ignore_result=spec.get("ignore"))
    elif spec["kind"] == "chain":
        canvas = functools.reduce(operator.or_, parts) if spec.get("operator") and len(parts) > 1 else chain(parts)
    elif spec["kind"] == "group":
        canvas = group(parts)
    else:
        canvas = chord(parts, inner(spec["body"]), allow_failures=spec["allow_failures"])
    if "link" in spec:
        canvas.link(inner(spec["link"]))
    if "errback" in spec:
        canvas.link_error(inner(spec["errback"]))
    if "label" in spec:
        shared[spec["label"]] = canvas
    return canvas.set(immutable=spec.get("immutable"))
