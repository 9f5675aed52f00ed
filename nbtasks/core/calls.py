"""What a step's `call` says: where its code is, and the options that only an executor reads."""

import functools
import json
from typing import Any, Final, NamedTuple

from nbtasks.core.json_fields import write_fields
from nbtasks.core.plan import NO_STEP


class Call(NamedTuple):
    """Written as JSON without the defaults. Steps that are alike share one string."""

    id: str | None = None  # see `ids.step_id`
    code: str | None = None  # the digest of a task that travels by value
    constant: bool | None = None  # no step can change that task, so it is loaded once
    home: str | None = None  # "module:name" of one that travels by name
    seal: str | None = None  # the signature that lets a worker import `home`
    version: str | None = None  # of the code in users' modules that it reaches
    source: str | None = None  # the digest of the file that defines one that travels by name
    snapshot: str | None = None  # the digest of its sender's modules and settings
    seeds: list[list[str]] | None = None  # a name and a key for each global generator that its sender had seeded
    first: int = 0  # with `seeds`: the number of the first step that has them
    fixes: dict[str, str] | None = None  # by a resume: digests of definitions that replace those in its inputs
    json: bool = False  # its values are JSON, not pickles
    immutable: bool = False
    over: str | None = None  # "map" or "starmap"
    join: int = NO_STEP  # the nearest group around it
    inputs: list[int] | None = None  # in a graph: the steps whose values take the places of its placeholders
    after: int = NO_STEP  # in a graph: a step that it waits for because all that take its value do
    keys: list[str] | None = None  # of the nodes and the inputs whose value is this step's
    each: bool = False  # it calls no task, but is replaced by a group with a call for each item of its argument
    allow_failures: bool = False  # with `each`: that group goes on with its members' exceptions
    side: list[Any] | None = None  # on the head of a callback: ["link" or "link_error", the step that it hangs on]
    omit_failed: bool = False  # on a join, by `resume(allow_failures=True)`
    names: str | None = None  # on a join: see `nbtasks.codec.parameter_names`
    exchange: str | None = None  # where not the queue's name, as `routing_key`
    routing_key: str | None = None
    expires: float | None = None
    time_limit: float | None = None
    soft_time_limit: float | None = None
    needs: dict[str, float] | None = None  # of its worker's capacity, with memory in bytes; no amount is zero
    sent_needs: dict[str, float] | None = None  # the send's part in those, which a resume keeps
    locals: bool | None = None  # whether a failure keeps local variables, where the store's default is not meant
    headers: dict[str, Any] | str | None = None  # with a secret: their JSON, encrypted, in hex
    retry_args: str | None = None  # these two: what `retry()` put in the place of its arguments, encoded, in hex
    retry_kwargs: str | None = None
    requeues: int = 0  # times that a `Reject` has queued it again, which the store counts as retries
    delayed: bool = False  # it was sent with a countdown or an eta
    shadow: str | None = None
    argsrepr: str | None = None  # these two are shown in the place of its arguments: see `core.shown`
    kwargsrepr: str | None = None
    named: dict[str, dict[str, Any]] | None = None  # as its run's `named`, where its sender added it to that later
    routed_to: str | None = None  # its queue, where a `Diversion` has put it in a reserved one
    interval: float = 0  # in a run with a `Diversion`: the step's, for a system where it may wait again
    foreign: dict[str, Any] | None = None  # for whatever carries out a step in a reserved queue


# The names of the steps that a graph gets for a handle, and for a node's second place in chains and groups.
RESULT_OF: Final = "nbtasks.result_of"
SAME_VALUE: Final = "nbtasks.value"

_DEFAULTS: Final = Call._field_defaults
NO_CODE_FIELDS: Final = dict.fromkeys(("code", "constant", "home", "seal", "version", "source"))


def write_call(fields: dict[str, Any]) -> str:
    return write_fields([(name, value) for name, value in fields.items() if value != _DEFAULTS[name]])


@functools.lru_cache(maxsize=4096)
def read_call(text: str) -> Call:
    return Call(**json.loads(text))


@functools.lru_cache(maxsize=256)
def amend_call(text: str, **fields: Any) -> str:
    return write_call({**json.loads(text), **fields})


def calls_a_task(task: str, call: Call) -> bool:
    """Joins, the step that makes the members of an `each`, and a graph's own steps do not. No signal tells of them."""
    return not (call.each or task in ("", RESULT_OF, SAME_VALUE))
