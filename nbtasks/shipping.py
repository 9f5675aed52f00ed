"""How a task's code reaches a worker: by name from a module, or by value from a cell."""

import sys
from typing import TYPE_CHECKING, Any, Final

from nbtasks import current
from nbtasks.calls import Call
from nbtasks.codec.fingerprint import code_version
from nbtasks.codec.values import CODE, Packer
from nbtasks.exceptions import EncodeError, LimitExceededError, NotRegistered, TrustError, suggestion
from nbtasks.settings import import_object
from nbtasks.task import Task

if TYPE_CHECKING:
    from nbtasks.client import Client

HOME: Final = b"home"


def code_fields(task: Task[Any, Any], packer: Packer) -> dict[str, Any]:
    """The fields of a `Call` that lead to this task's code, as it is now."""
    codec = packer.codec
    if own := task.code_fields(packer):
        return own
    if home := task.home:
        if "version" not in task.memo:
            task.memo["version"] = code_version(task)
        fields = {"version": task.memo["version"]}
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
                "shared broker that needs a secret. Set NBTASKS_SECRET, or `secret`, here and on the workers."
            )
        return {}
    try:
        data, pickler = packer.pickled(task, codec.max_size)
    except (EncodeError, LimitExceededError) as error:
        raise type(error)(f"Task {task.name!r} cannot be sent: {error}") from None
    pickler.refuse_random_generators(task.name)
    return {"code": packer.keep(codec.sign(CODE, data))}


def load_task(client: "Client", name: str, call: Call, holder: str) -> Task[Any, Any]:
    """A task sent by value is loaded afresh each time, so that no step sees another's changes to it."""
    if call.code:
        loaded: Task[Any, Any] = client.codec.load(CODE, bytes(client.codec.fetch(call.code)))
        loaded.own_app = client.app
        return loaded
    if task := client.app.tasks.resolve(name) or client.imported.get(call.home or ""):
        return task
    if call.home and client.codec.trusts(HOME, call.home.encode(), bytes.fromhex(call.seal or "")):
        try:
            task = import_object(call.home)
        except ImportError as error:
            error.add_note(
                f"Worker {holder} needs that to run {name!r}. Install it there, or define the task in a cell."
            )
            raise
        if isinstance(task, Task):
            client.adopt(call.home, task)
            return task
    elif call.seal:
        raise TrustError(
            f"Worker {holder} has no task {name!r}, and may import it only with the sender's secret. "
            "Its secret is missing or differs."
        )
    raise NotRegistered(f"Worker {holder} has no task {name!r}.{suggestion(name, client.app.tasks)}")
