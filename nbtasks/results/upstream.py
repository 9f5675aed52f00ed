"""The part of a graph that leads up to a chain: the chains that are its inputs, and theirs."""

from collections.abc import Container, Iterator, Sequence

from nbtasks.core.calls import read_call
from nbtasks.core.plan import JOIN, REPLACED
from nbtasks.results.members import links_in_place_of, links_of
from nbtasks.results.reader import Reader
from nbtasks.store.records import Record


def inputs_of(reader: Reader, link: Record) -> Iterator[int]:
    """In the order of the arguments, with the inputs of the steps inside it."""
    yield from read_call(link.call).inputs or ()
    inside: list[Record] = []
    if link.flags & JOIN:
        inside = [inner for head in reader.members(link) for inner in links_of(reader, head)]
    elif link.flags & REPLACED and not read_call(link.call).each:  # its members are given plain values
        inside = links_in_place_of(reader, link)
    for inner in inside:
        yield from inputs_of(reader, inner)


def upstream_of(reader: Reader, links: Sequence[Record], last: Container[int] = ()) -> list[Record]:
    """The links that lead up to these, each once, the earlier ones first. It goes no further up than `last`."""
    seen = {link.number for link in links}
    found: list[Record] = []
    pending = [number for link in links for number in inputs_of(reader, link)]
    while pending:
        number = pending.pop()
        if number in seen:
            continue
        chain = [link for link in links_of(reader, number) if link.number not in seen]
        seen.update(link.number for link in chain)
        found += reversed(chain)
        pending += [number for link in chain if link.number not in last for number in inputs_of(reader, link)]
    return found[::-1]


def shared_by_all(reader: Reader, members: Sequence[Sequence[Record]]) -> set[int]:
    """The links that lead up to every one of several members. They are to those what a step before the group is."""
    if len(members) < 2:
        return set()
    shared = {link.number for link in upstream_of(reader, members[0])}
    followed: set[frozenset[int]] = set()  # most members get to the shared part by the same links
    for links in members[1:]:
        if not shared:
            break
        met = [link for link in upstream_of(reader, links, shared) if link.number in shared]
        numbers = frozenset(link.number for link in met)
        if numbers not in followed:
            followed.add(numbers)
            shared &= numbers.union(link.number for link in upstream_of(reader, met))
    return shared
