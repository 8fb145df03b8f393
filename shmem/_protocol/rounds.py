"""The rounds of a team's verdict over MPI: who hears from whom, first within each node, and then between nodes.

The ranks stand in a line, node by node. The line is cut into a few parts, each of those again, and so on. From the
smallest groups up, a rank hears from one rank of each other part of its group. So any number of ranks takes the fewest
rounds, and all combine the same parts in the same order.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

RADIX = 4  # the most parts of a group of nodes, between which a round costs more than a message
NODE_RADIX = 2  # within a node it is the other way round

_Positions = TypeVar("_Positions", int, NDArray[np.intp])


def partner(part: range, position: _Positions) -> _Positions:
    """The position in that part from which another hears. A position within the part is its own partner."""
    return part.start + (position - part.start) % len(part)


class Round(NamedTuple):
    parts: list[range]
    """Of this rank's group, as positions in the line."""
    own: range
    hears: list[int]
    """A rank from each other part."""
    tells: list[int]


class Rounds:
    """One rank's rounds. `nodes` has a number for each rank, which it shares with those of its node."""

    def __init__(self, nodes: Sequence[int], rank: int) -> None:
        self.line = np.argsort(nodes, kind="stable")
        """The rank at each position."""
        self.position = me = int(np.flatnonzero(self.line == rank)[0])
        self._node_starts: list[int] = np.flatnonzero(np.diff(np.sort(nodes), prepend=-1)).tolist()
        self.each: list[Round] = []
        group = range(len(nodes))
        self.is_single = len(self._cut(group)) == len(group)
        """Whether every rank hears from every other, in one round."""
        while len(group) > 1:
            parts = self._cut(group)
            own = next(part for part in parts if me in part)
            hears = [partner(part, me) for part in parts if part != own]
            tells = [other for other in group[(me - group.start) % len(own) :: len(own)] if other != me]
            self.each.insert(0, Round(parts, own, self.line[hears].tolist(), self.line[tells].tolist()))
            group = own

    def _cut(self, group: range) -> list[range]:
        """Between nodes if the group has several, and into no more parts than the fewest rounds need."""
        first, last = (bisect.bisect_left(self._node_starts, end) for end in (group.start, group.stop))
        starts, radix = (self._node_starts[first:last], RADIX) if last - first > 1 else (group, NODE_RADIX)
        rounds = next(n for n in itertools.count(1) if radix**n >= len(starts))
        count = next(n for n in itertools.count(2) if n**rounds >= len(starts))
        bounds = [starts[len(starts) * i // count] for i in range(count)]
        return list(itertools.starmap(range, itertools.pairwise([*bounds, group.stop])))

    @functools.cached_property
    def heaviest(self) -> int:
        """No message of an all-to-all along these rounds has more blocks than this, on any rank."""

        def within(group: range, destinations: int) -> int:
            """No rank of the group holds blocks for more destinations than that."""
            if len(group) == 1:
                return 0
            return max(
                max(destinations * len(part), within(part, destinations * -(-len(group) // len(part))))
                for part in self._cut(group)
            )

        return within(range(len(self.line)), 1)
