"""How a task's code reaches a worker: by name from a module, or by value from a cell."""

import contextlib
import inspect
import itertools
import operator
import sys
from collections.abc import Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from nbtasks.codec import constancy, sources
from nbtasks.codec.encryption import OVERHEAD
from nbtasks.codec.fingerprint import code_version
from nbtasks.codec.generators import refuse_generators
from nbtasks.codec.values import ARGUMENTS, CODE, Packer
from nbtasks.core import current
from nbtasks.core.calls import Call
from nbtasks.core.plan import Plan
from nbtasks.exceptions import EncodeError, LimitExceededError, NbtasksError, TrustError
from nbtasks.tasks.internals import attributes_of, home_of
from nbtasks.tasks.remote import RemoteTask
from nbtasks.tasks.request import running_request
from nbtasks.tasks.task import Task

if TYPE_CHECKING:
    from nbtasks.tasks.registry import Registry

HOME: Final = b"home"
SEARCHED_SIZE: Final = 1 << 16
SEARCHED_STEPS: Final = 200
SHORT_ARGUMENTS: Final = 24  # bytes that hold a number or two, and no name


def code_fields(task: Task[Any, Any], packer: Packer) -> dict[str, Any]:
    """The fields of a `Call` that lead to this task's code, as it is now."""
    codec = packer.codec
    if isinstance(task, RemoteTask):
        return {"foreign": task._remote_fields()}
    home = home_of(task)
    if home:
        fields = {"version": _version(task, [task])}
        if codec.can_pickle:
            fields["home"] = home
            if seal := codec.mac(HOME, home.encode()):
                fields["seal"] = seal.hex()
        return fields
    if not codec.can_pickle:
        if task.__module__ == "__main__" and (
            current.is_interactive() or not hasattr(sys.modules["__main__"], "__file__")
        ):
            raise TrustError(
                f"Task {task.name!r} is defined in a cell, so its code has to travel as a pickle, and through a "
                "shared broker that needs a secret. Set app.conf.secret here, and NBTASKS_SECRET for the workers."
            )
        return {}
    return _by_value(task, packer)


def _version(task: Task[Any, Any], imported: list[Any]) -> str:
    """Of code that a worker will import for itself. A resume compares it, to tell which steps ran older code."""
    key = list(map(id, imported)), sources.loaded_modules()
    internals = task._internals
    if internals.version is None or internals.version[0] != key:
        internals.version = key, code_version(imported), imported
    version: str = internals.version[1]
    return version


class _Packed(NamedTuple):
    """A constant task as it was last pickled."""

    functions: list[FunctionType]
    carried: list[Any]
    world: Any
    fields: dict[str, Any]
    data: bytes


def _by_value(task: Task[Any, Any], packer: Packer) -> dict[str, Any]:
    codec = packer.codec
    packed: _Packed | None = task._internals.packed
    world = (
        codec,
        task.app,
        task.app.conf.revision,
        len(sys.modules),
        sources.loaded_modules(),
        list(attributes_of(task).values()),
    )
    if packed and packed.world == world:
        now = constancy.carried(packed.functions)
        if len(now) == len(packed.carried) and all(map(operator.is_, now, packed.carried)):
            packer.tasks.append(task.name)
            packer.contents[packed.fields["code"]] = packed.data
            return packed.fields
    try:
        data, pickler = packer.pickled(task, codec.max_size)
    except (EncodeError, LimitExceededError) as error:
        raise type(error)(f"Task {task.name!r} cannot be sent: {error}") from None
    packer.tasks += pickler.tasks
    refuse_generators(pickler, task.name)
    fields: dict[str, Any] = {"code": packer.keep(signed := codec.sign(CODE, data))}
    if imported := [code for code in pickler.imported if sources.user_file(inspect.getmodule(code))]:
        fields["version"] = _version(task, imported)
    if (
        type(task) is not Task
        or task._internals.bind
        or task._internals.function not in pickler.functions
        or not constancy.is_constant(pickler)
    ):
        return fields
    fields["constant"] = True
    task._internals.packed = _Packed(pickler.functions, constancy.carried(pickler.functions), world, fields, signed)
    return fields


def _sent_along() -> Mapping[str, dict[str, Any]]:
    request = running_request()
    return request.attempt.context.named if request and request.attempt else {}


def mentioned_tasks(registry: "Registry", plan: Plan, packer: Packer) -> dict[str, dict[str, Any]]:
    """Code for the tasks whose names appear in a run's code or arguments, which a step may send by name."""
    if not packer.codec.can_pickle:
        return {}
    # Among steps of one task, the first speak for the rest, which keeps this from growing with the run.
    texts = list(itertools.islice((data for data in packer.contents.values() if type(data) is bytes), SEARCHED_STEPS))
    counts: dict[str, int] = {}
    short = SHORT_ARGUMENTS + (OVERHEAD if packer.codec.cipher else 0)
    for step in plan.steps:
        if len(step.args) > short and counts.setdefault(step.task, 0) < SEARCHED_STEPS:
            counts[step.task] += 1
            texts.append(packer.codec.decrypt(ARGUMENTS, step.args))
    text = b"".join(data[:SEARCHED_SIZE] for data in texts)
    found = {}
    for name in (*registry.names(), *_sent_along()) if text else ():
        if text.count(name.encode(errors="replace")) > packer.tasks.count(name):
            with contextlib.suppress(NbtasksError):  # it may be only a word
                found[name] = code_fields(registry[name], packer)
    return found


def task_sent_along(name: str) -> Task[Any, Any] | None:
    """In a step: the task of this name that its run's sender had."""
    request, fields = running_request(), _sent_along().get(name)
    if not (request and request.attempt and request.attempt.load_task and fields) or "foreign" in fields:
        return None
    task: Task[Any, Any] = request.attempt.load_task(name, Call(**fields))
    return task
