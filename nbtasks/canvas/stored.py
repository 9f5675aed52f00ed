"""From a stored run back to canvases."""

from typing import Any

from nbtasks.canvas.base import Canvas
from nbtasks.canvas.composites import chain, group
from nbtasks.canvas.signatures import Signature
from nbtasks.core.calls import read_call
from nbtasks.core.plan import ERRBACK
from nbtasks.results.outline import Fork, Node, Series, entries
from nbtasks.results.reader import Reader


def rest_of_chain(reader: Reader, number: int) -> list[Canvas[Any]]:
    """What follows a step in its chain: it is in the same group, and is not the start of one of its callbacks."""
    outline = reader.outline()
    join = read_call(outline.steps[number].call).join
    sides = [side for found in outline.sides().values() for _, side in found]
    callbacks = {first for side in sides for first in entries(side)}
    follows = {
        step.source: other
        for other, step in outline.steps.items()
        if other not in callbacks and not step.flags & ERRBACK and read_call(step.call).join == join
    }
    reader = reader.preloaded([])
    rest = []
    while number in follows:
        rest.append(_canvas(reader, outline.node(follows[number], number)))
        number = follows[number]
    return rest


def _canvas(reader: Reader, node: Node) -> Canvas[Any]:
    if isinstance(node, Series):
        return chain(_canvas(reader, item) for item in node.items)
    if isinstance(node, Fork):
        return group(_canvas(reader, member) for member in node.members)
    record = reader.record(node)
    call = read_call(record.call)
    args, kwargs = reader.codec.load_arguments(record.args)
    return Signature(record.task, args, kwargs, immutable=call.immutable, over=call.over)
