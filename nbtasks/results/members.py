"""A group's members, each with all of its steps: the links of its chain, and what is inside those or replaced them."""

import bisect
from collections.abc import Iterator, Sequence

from nbtasks.core.calls import read_call
from nbtasks.core.plan import JOIN, NO_CODE, NO_STEP
from nbtasks.results.reader import Reader
from nbtasks.store.records import Record


def links_of(reader: Reader, head: int) -> list[Record]:
    """The chain that ends in this step, in order. It does not reach out of the group that the step is in."""
    links = [reader.record(head)]
    join = read_call(links[0].call).join
    while links[-1].source != NO_STEP:
        before = reader.record(links[-1].source)
        if read_call(before.call).join != join:
            break
        links.append(before)
    return links[::-1]


def links_in_place_of(reader: Reader, replaced: Record) -> list[Record]:
    return links_of(reader, reader.replacement(replaced.number, replaced.value))


def steps_of_link(reader: Reader, link: Record) -> list[Record]:
    if link.flags & NO_CODE:
        return reader.steps.records(sorted(reader.steps_of(link.number)))
    return [link]


def steps_of_member(reader: Reader, head: int) -> list[Record]:
    return [step for link in links_of(reader, head) for step in steps_of_link(reader, link)]


def joins_of_callbacks(reader: Reader, steps: Sequence[Record]) -> list[Record]:
    """The groups in these steps' callbacks, which are numbered right after what they hang on."""
    known, joins = {step.number for step in steps}, []
    for step in steps:
        number = step.number + 1
        while number not in known:
            following = reader.steps.existing([number])
            if not following or following[0].source not in known:
                break
            known.add(number)
            joins += [record for record in following if record.flags & JOIN]
            number += 1
    return joins


def head_of_member(reader: Reader, step: Record) -> int | None:
    """Of the member that the step is part of, in the nearest group around it."""
    join = read_call(step.call).join
    if join == NO_STEP:
        return None
    for head in _likely_first(reader, join, step.number):
        if any(own.number == step.number for own in steps_of_member(reader, head)):
            return head
    return None


def _likely_first(reader: Reader, join: int, number: int) -> Iterator[int]:
    """A member's steps are numbered up to its head, unless they were added later."""
    heads = reader.members(reader.record(join))
    place = bisect.bisect_left(heads, number)
    yield from heads[place : place + 1]
    yield from heads
