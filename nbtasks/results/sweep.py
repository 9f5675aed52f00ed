"""The group that a handle's `table()` and `metrics()` are about, with the steps of each of its members."""

from collections.abc import Sequence
from typing import NamedTuple

from nbtasks.core.calls import read_call
from nbtasks.core.plan import JOIN, NO_STEP, REPLACED
from nbtasks.results.members import links_in_place_of, links_of
from nbtasks.results.reader import Reader
from nbtasks.results.upstream import shared_by_all, upstream_of
from nbtasks.store.records import Record


class Member(NamedTuple):
    links: list[Record]  # of its chain
    inputs: list[Record]  # in a graph: the links that lead up to those, unless they lead up to all members


class Sweep:
    """The last group in the chain that ends in a step or, in a graph, the nearest ones among its inputs.

    Unless there is just one such group, that chain is the only member.
    """

    def __init__(self, reader: Reader, number: int) -> None:
        self.reader = reader.preloaded([number])
        links = links_of(self.reader, number)
        around = read_call(links[-1].call).join
        self.groups = _nearest_groups(self.reader, links, among_inputs=around == NO_STEP)
        self.group = self.groups[0] if len(self.groups) == 1 else None
        self.join = self.group.number if self.group else around  # of the group that the members are in
        if self.group:
            heads = reader.members(self.group) if self.group.flags & JOIN else []
            self.reader = reader.preloaded(heads)
            chains = [links_of(self.reader, head) for head in heads]
            shared = shared_by_all(self.reader, chains)
            self.whole = self._member(links, set())
            self.members = [self._member(chain, shared) for chain in chains]
        else:
            self.whole = self._member(links, self._shared_with_siblings(links, around))
            self.members = [self.whole]

    def _member(self, links: list[Record], shared: set[int]) -> Member:
        return Member(links, [link for link in upstream_of(self.reader, links, shared) if link.number not in shared])

    def _shared_with_siblings(self, links: list[Record], join: int) -> set[int]:
        if join == NO_STEP or not upstream_of(self.reader, links):
            return set()
        heads = self.reader.members(self.reader.record(join))
        return shared_by_all(self.reader, [links_of(self.reader, head) for head in heads])


def _nearest_groups(reader: Reader, links: list[Record], among_inputs: bool) -> list[Record]:
    chains, seen = [links], {links[-1].number}
    while chains:
        groups = {group.number: group for chain in chains for group in _last_group(reader, chain)}
        if groups or not among_inputs:
            return list(groups.values())
        inputs = dict.fromkeys(n for chain in chains for link in chain for n in read_call(link.call).inputs or ())
        chains = [links_of(reader, number) for number in inputs if number not in seen]
        seen.update(inputs)
    return []


def _last_group(reader: Reader, links: Sequence[Record]) -> list[Record]:
    """One or none: its join, or the step of an `each` whose members are still to be made."""
    for link in reversed(links):
        if link.flags & REPLACED:
            inside = _last_group(reader, links_in_place_of(reader, link))
            if inside:
                return inside
        elif link.flags & JOIN or read_call(link.call).each:
            return [link]
    return []
