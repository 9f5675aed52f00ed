"""Reading a graph: which step a node became, and the values of a step's inputs."""

from collections.abc import Sequence
from typing import Any, SupportsIndex

from nbtasks.codec.placeholders import load_filled
from nbtasks.core.calls import read_call
from nbtasks.core.plan import JOIN, REPLACED, SUCCESS, UNUSED
from nbtasks.results.reader import Reader
from nbtasks.results.reference import StepReference
from nbtasks.store.records import Record


def arguments_with_inputs(
    reader: Reader, stored: bytes, inputs: Sequence[int] | None, used: list[int]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A step's own arguments, with its inputs' values. `used` is as for `Reader.value`."""
    if not inputs:
        return reader.codec.load_arguments(stored)
    results = reader.steps.values(inputs)
    loaded = reader.for_results(inputs, results)
    values = []
    for number, result in zip(inputs, results, strict=True):
        if result.state != SUCCESS:  # only an errback runs all the same
            raise loaded.exception(loaded.record(number))
        values.append(loaded.value(number, result, used))
    return load_filled(values, lambda: reader.codec.load_arguments(stored))


def number_at(reference: StepReference, index: Any) -> int:
    """The step that `handle[index]` means: a node's, or a member of the handle's group."""
    if hasattr(type(index), "_node_key"):
        return _number_of(reference, index)
    reader, record = reference.reader, reference.record
    if not has_members(record.flags, record.call):
        raise TypeError(f"This handle is on one step, and has no member {index!r}. Give it a node, or index its get().")
    if not isinstance(index, SupportsIndex):
        raise TypeError(f"A group's handle takes a member's position or a node, not {index!r:.60}.")
    members = members_of(reader, record)
    if not -len(members) <= index.__index__() < len(members):
        raise IndexError(f"This group of {len(members):,} has no member {index}.")
    return members[index.__index__()]


def has_members(flags: int, call: str) -> bool:
    """Whether a step is a group, or an `each` that is to make one."""
    return bool(flags & JOIN) or read_call(call).each


def members_of(reader: Reader, record: Record) -> Sequence[int]:
    """Of a group or an `each`. Raises `LookupError` if they are not made."""
    join = join_of(reader, record)
    if join:
        return reader.members(join)
    if record.state >= SUCCESS:
        raise LookupError(f"{reader.describe(record)} has ended without making members. get() says why.")
    raise LookupError(
        f"{reader.describe(record)} has no members yet. They are made when its list is there. "
        "get(), iterate() and as_completed() wait for that."
    )


def join_of(reader: Reader, record: Record) -> Record | None:
    """The step itself if it is a group, or the group that an `each` has made."""
    if record.flags & REPLACED and read_call(record.call).each:
        return reader.record(reader.replacement(record.number, record.value))
    return record if record.flags & JOIN else None


def _number_of(reference: StepReference, node: Any) -> int:
    key = node._node_key()
    if reference.nodes is None or key not in reference.nodes:
        reference.nodes = {}
        steps: Any = reference.reader.outline().steps
        # A node that is also an errback has several steps. One that ran comes before one that was not needed.
        for number in sorted(steps, key=lambda number: steps[number].state == UNUSED):
            for found in read_call(steps[number].call).keys or ():
                reference.nodes.setdefault(found, number)
    if key not in reference.nodes:
        raise KeyError(
            f"{node!r} is no node of this run. Each call of lazy() makes another node, so use the object that was sent."
        )
    return reference.nodes[key]
