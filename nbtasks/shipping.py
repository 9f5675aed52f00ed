"""How a task's code reaches a worker: by name from a module, or by value from a cell."""

import contextlib
import inspect
import itertools
import json
import operator
import sys
from types import FunctionType
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from nbtasks import current
from nbtasks.calls import Call
from nbtasks.codec import constancy, sources
from nbtasks.codec.encryption import OVERHEAD
from nbtasks.codec.fingerprint import code_version
from nbtasks.codec.generators import refuse_generators
from nbtasks.codec.values import ARGUMENTS, CODE, Packer
from nbtasks.exceptions import EncodeError, LimitExceededError, NbtasksError, NotRegistered, TrustError, suggestion
from nbtasks.plan import Plan
from nbtasks.request import running_request
from nbtasks.settings import import_object
from nbtasks.task import Task

if TYPE_CHECKING:
    from nbtasks.app import App
    from nbtasks.client import Client

HOME: Final = b"home"
SEARCHED_SIZE: Final = 1 << 16
SEARCHED_STEPS: Final = 200
SHORT_ARGUMENTS: Final = 24  # bytes that hold a number or two, and no name


class ConstantTasks:
    """An executor's loaded tasks that no step can change, by their code's digest.

    When they are too many or too large all go, and those in use are loaded again, so a hit needs no bookkeeping.
    """

    MOST: Final = 64
    MOST_BYTES: Final = 16 << 20  # one that is larger is kept alone

    def __init__(self) -> None:
        self._tasks: dict[str, Task[Any, Any]] = {}
        self._size = 0
        self.get = self._tasks.get

    def add(self, digest: str, task: Task[Any, Any], size: int) -> None:
        if len(self._tasks) >= self.MOST or self._size + size > self.MOST_BYTES:
            self._tasks.clear()
            self._size = 0
        self._tasks[digest] = task
        self._size += size


def code_fields(task: Task[Any, Any], packer: Packer) -> dict[str, Any]:
    """The fields of a `Call` that lead to this task's code, as it is now."""
    codec = packer.codec
    if own := task.code_fields(packer):
        return own
    if home := task.home:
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
    if task.memo.get("version", [None])[0] != key:
        task.memo["version"] = key, code_version(imported), imported
    version: str = task.memo["version"][1]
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
    packed: _Packed | None = task.memo.get("packed")
    world = (
        codec,
        task.app,
        task.app.conf.revision,
        len(sys.modules),
        sources.loaded_modules(),
        list(task.state().values()),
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
        or task.bind
        or task.function not in pickler.functions
        or not constancy.is_constant(pickler)
    ):
        return fields
    fields["constant"] = True
    task.memo["packed"] = _Packed(pickler.functions, constancy.carried(pickler.functions), world, fields, signed)
    return fields


def _sent_along() -> dict[str, dict[str, Any]]:
    request = running_request()
    return json.loads(request.attempt.claim.context).get("named", {}) if request and request.attempt else {}


def mentioned_tasks(app: "App", plan: Plan, packer: Packer) -> dict[str, dict[str, Any]]:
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
    for name in (*app.tasks.names(), *_sent_along()) if text else ():
        if text.count(name.encode(errors="replace")) > packer.tasks.count(name):
            with contextlib.suppress(NbtasksError):  # it may be only a word
                found[name] = code_fields(app.tasks[name], packer)
    return found


def task_sent_along(name: str) -> Task[Any, Any] | None:
    """In a step: the task of this name that its run's sender had."""
    request, fields = running_request(), _sent_along().get(name)
    if not (request and request.attempt and fields) or "foreign" in fields:
        return None
    return _travelling_task(request.attempt.client, name, Call(**fields), request.attempt.holder)


def load_task(client: "Client", name: str, call: Call, holder: str) -> Task[Any, Any]:
    registered = None if call.code else client.app.tasks.registered(name)
    try:
        return registered or _travelling_task(client, name, call, holder)
    except ImportError as error:
        error.add_note(f"Worker {holder} needs that to run {name!r}. Install it there, or define it in a cell.")
        raise


def _travelling_task(client: "Client", name: str, call: Call, holder: str) -> Task[Any, Any]:
    """A task sent by value is loaded afresh each time, so that no step sees another's changes to it."""
    if call.code:
        if call.constant and (known := client.constant_tasks.get(call.code)):
            return known
        data = bytes(client.codec.fetch(call.code))
        loaded: Task[Any, Any] = client.codec.load(CODE, data)
        loaded.own_app = client.app
        if call.constant:
            client.constant_tasks.add(call.code, loaded, len(data))
        return loaded
    if task := client.imported.get(call.home or ""):
        return task
    if call.home and client.codec.trusts(HOME, call.home.encode(), bytes.fromhex(call.seal or "")):
        task = import_object(call.home)
        if isinstance(task, Task):
            client.adopt(call.home, task)
            return task
    elif call.seal:
        raise TrustError(
            f"Worker {holder} has no task {name!r}, and may import it only with the sender's secret. "
            "Its secret is missing or differs."
        )
    raise NotRegistered(f"Worker {holder} has no task {name!r}.{suggestion(name, client.app.tasks)}")
