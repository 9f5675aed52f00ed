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


def build(spec, log, task_for=None):
    """`task_for(spec)` may pick another task for a call."""
    parts = [build(part, log, task_for) for part in spec.get("parts", ())]
    if spec["kind"] == "call":
        task = (task_for and task_for(spec)) or node
        canvas = task.s(spec={name: value for name, value in spec.items() if name not in ("link", "errback")}, log=log)
        canvas.set(ignore_result=spec.get("ignore"))
    elif spec["kind"] == "chain":
        canvas = functools.reduce(operator.or_, parts) if spec.get("operator") and len(parts) > 1 else chain(parts)
    elif spec["kind"] == "group":
        canvas = group(parts)
    else:
        canvas = chord(parts, build(spec["body"], log, task_for), allow_failures=spec["allow_failures"])
    if "link" in spec:
        canvas.link(build(spec["link"], log, task_for))
    if "errback" in spec:
        canvas.link_error(build(spec["errback"], log, task_for))
    return canvas.set(immutable=spec.get("immutable"))
