"""How a task's code reaches a worker: by name from a module, or by value from a cell."""

import inspect
import operator
import sys
from collections.abc import Mapping
from types import FunctionType
from typing import Any, Final, NamedTuple

from nbtasks import signals
from nbtasks.codec import constancy, sources
from nbtasks.codec.fingerprint import code_version
from nbtasks.codec.generators import refuse_generators
from nbtasks.codec.pickling import is_importable
from nbtasks.codec.reach import Reach
from nbtasks.codec.values import CODE, Packer, buffer_digests
from nbtasks.core import current
from nbtasks.core.calls import Call
from nbtasks.exceptions import EncodeError, LimitExceededError, TrustError
from nbtasks.snapshot import imported
from nbtasks.tasks.internals import attributes_of, home_of
from nbtasks.tasks.receivers import refuse_globals_of_receivers
from nbtasks.tasks.remote import RemoteTask
from nbtasks.tasks.request import running_request
from nbtasks.tasks.task import Task

HOME: Final = b"home"


def code_fields(task: Task[Any, Any], packer: Packer) -> dict[str, Any]:
    """The fields of a `Call` that lead to this task's code, as it is now."""
    codec = packer.codec
    if isinstance(task, RemoteTask):
        return {"foreign": task._remote_fields()}
    home = home_of(task)
    if home:
        module = home.partition(":")[0]
        packer.reach.modules.add(module)
        fields = {"version": _version(task, [task])}
        if known := imported.imported(module):
            fields["source"] = imported.source_digest(known.source)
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


def _version(task: Task[Any, Any], reached: list[Any]) -> str:
    """Of code that a worker will import for itself. A resume compares it, to tell which steps ran older code."""
    key = list(map(id, reached)), imported.revision
    internals = task._internals
    if internals.version is None or internals.version[0] != key:
        internals.version = key, code_version(reached), reached
    version: str = internals.version[1]
    return version


class _Packed(NamedTuple):
    """A constant task as it was last pickled."""

    functions: list[FunctionType]
    carried: list[Any]
    world: Any
    fields: dict[str, Any]
    blobs: dict[str, Any]
    reach: Reach
    by_name: list[Any]  # what it uses of the user's modules


def _by_value(task: Task[Any, Any], packer: Packer) -> dict[str, Any]:
    codec = packer.codec
    packed: _Packed | None = task._internals.packed
    world = (
        codec,
        task.app,
        task.app.conf.revision,
        len(sys.modules),
        imported.revision,
        list(attributes_of(task).values()),
        [signal.revision for signal in signals.ALL],
    )
    if packed and packed.world == world and all(map(is_importable, packed.by_name)):
        now = constancy.carried(packed.functions)
        if len(now) == len(packed.carried) and all(map(operator.is_, now, packed.carried)):
            packer.tasks.append(task.name)
            packer.contents.update(packed.blobs)
            packer.reach.update(packed.reach)
            return packed.fields
    try:
        data, pickler = packer.code(task)
    except (EncodeError, LimitExceededError) as error:
        raise type(error)(f"Task {task.name!r} cannot be sent: {error}") from None
    packer.tasks += pickler.tasks
    refuse_generators(pickler, task.name)
    refuse_globals_of_receivers(pickler.functions, task.name)
    fields: dict[str, Any] = {"code": packer.keep(codec.sign(CODE, data))}
    users = [code for code in pickler.imported if sources.user_file(inspect.getmodule(code))]
    if users:
        fields["version"] = _version(task, users)
    if (
        type(task) is not Task
        or task._internals.bind
        or task._internals.function not in pickler.functions
        or not constancy.is_constant(pickler)
    ):
        return fields
    fields["constant"] = True
    reach = Reach()
    reach.add(pickler)
    by_name = [code for code in users if not inspect.ismodule(code)]
    carried = constancy.carried(pickler.functions)
    blobs = {digest: packer.contents[digest] for digest in (fields["code"], *buffer_digests(data))}
    task._internals.packed = _Packed(pickler.functions, carried, world, fields, blobs, reach, by_name)
    return fields


def sent_along() -> Mapping[str, dict[str, Any]]:
    request = running_request()
    if not (request and request.attempt):
        return {}
    return {**request.attempt.context.named, **(request.attempt.call.named or {})}


def task_sent_along(name: str) -> Task[Any, Any] | None:
    """In a step: the task of this name that its run's sender had."""
    request, fields = running_request(), sent_along().get(name)
    if not (request and request.attempt and request.attempt.load_task and fields) or "foreign" in fields:
        return None
    task: Task[Any, Any] = request.attempt.load_task(name, Call(**fields))
    return task
