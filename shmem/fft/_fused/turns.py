"""When each node of a graph is computed.

Transforms of one direction that can go together are a *sweep*. Sweeps alternate in direction, and between two of them
lies a *turn*, on the grid or in the spectrum. All pointwise work is done in turns.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shmem.fft._fused.graph import TRANSFORMS, Graph, Sink, Slot
from shmem.fft._fused.tape import Shape
from shmem.fft._planning.problem import Form
from shmem.fft._planning.views import View

Box = tuple[range, ...]
"""A part of the batch and the block."""


class Sweep(NamedTuple):
    inverse: bool
    transforms: list[int]
    """Their nodes, in the order of the fields."""


@dataclass
class Turn:
    """Pointwise work. Its views have the axes of the batch and the block, with length 1 where they broadcast."""

    shape: Shape
    incoming: Sequence[int] = ()
    """The nodes that the fields of the sweep before it stand for."""
    outgoing: Sequence[int] = ()
    """The nodes that the sweep after it transforms."""
    scale: float = 1.0
    """The part of the norm that the incoming fields still lack."""
    loads: dict[int, View] = field(default_factory=dict)
    stores: list[tuple[View, int]] = field(default_factory=list)
    totals: list[tuple[View, Sink]] = field(default_factory=list)

    @property
    def roots(self) -> list[int]:
        return [*self.outgoing, *(node for _, node in self.stores), *(sink.node for _, sink in self.totals)]

    @property
    def fields(self) -> int:
        return max(len(self.incoming), len(self.outgoing))

    def is_given(self, node: int) -> bool:
        return node in self.loads or node in self.incoming

    def part(self, box: Box) -> Turn:
        loads = {node: part_of(view, box) for node, view in self.loads.items()}
        stores = [(part_of(view, box), node) for view, node in self.stores]
        return dataclasses.replace(self, shape=tuple(map(len, box)), loads=loads, stores=stores)


def part_of(view: View, box: Box) -> View:
    """The box is along its last axes. One of length 1 is broadcast."""
    for axis, indices in enumerate(box, -len(box)):
        view = view if view.shape[axis] == 1 else view.part(axis, indices)
    return view


class Timetable(NamedTuple):
    """The same on all ranks."""

    sweeps: list[Sweep]
    earliest: dict[int, int]
    """For each node that is needed, the turn in which it becomes known; -1 if it depends on no transform."""


def timetable_of(graph: Graph) -> Timetable:
    """Each transform goes as early as it can. The first direction is the one that leads to fewer sweeps."""
    needed = graph.needed([sink.node for sink in graph.sinks])

    def beginning_with(inverse: bool) -> Timetable:
        found = Timetable([], {})
        for number in needed:
            node = graph.nodes[number]
            turn = max((found.earliest[operand] for operand in node.operands), default=-1)
            if node.operation in TRANSFORMS:
                sweep = max(turn, 0)
                sweep += (sweep + inverse) % 2 != (node.operation == "backward")
                while len(found.sweeps) <= sweep:
                    found.sweeps.append(Sweep(bool((len(found.sweeps) + inverse) % 2), []))
                found.sweeps[sweep].transforms.append(number)
                turn = sweep + 1
            found.earliest[number] = turn
        return found

    return min(map(beginning_with, (True, False)), key=lambda found: len(found.sweeps))


def turns_of(
    graph: Graph,
    timetable: Timetable,
    shapes: Mapping[bool, Shape],
    scales: Mapping[bool, float],
    view_of: Callable[[Slot], View],
    temporary: Callable[[Form], View],
) -> list[Turn]:
    """Those around the sweeps, and then any that need no sweep. This rank's choice.

    `shapes` and `scales` are what a sweep yields, by whether it is the inverse.
    """
    sweeps, earliest = timetable
    turns = [Turn(shapes[not sweep.inverse]) for sweep in sweeps[:1]]
    for inverse, transforms in sweeps:
        turns[-1].outgoing = [graph.nodes[number].operands[0] for number in transforms]
        turns.append(Turn(shapes[inverse], transforms, scale=scales[inverse]))

    def last_for(shape: Shape, candidates: Sequence[Turn]) -> Turn:
        fitting = [turn for turn in candidates if turn.shape == shape and (turn.incoming or not turn.outgoing)]
        if not fitting:
            turns.append(Turn(shape))
        return (fitting or turns)[-1]

    for sink in graph.sinks:
        turn = turns[earliest[sink.node]] if earliest[sink.node] >= 0 else last_for(sink.shape, turns)
        if sink.fold:
            turn.totals.append((view_of(sink.slot)._replace(shape=(), strides=()), sink))
        else:
            turn.stores.append((view_of(sink.slot), sink.node))

    kept: dict[int, list[int]] = {}  # the turns that need a node which an earlier one has computed
    last_read: dict[View, int] = {}
    for number, turn in reversed(list(enumerate(turns))):
        roots = [*turn.roots, *(node for node in kept if earliest[node] == number)]
        known = {node for node, at in earliest.items() if 0 <= at < number}.union(turn.incoming)
        for node in graph.needed(roots, known.__contains__):
            if 0 <= earliest[node] < number:
                kept.setdefault(node, []).append(number)
            elif graph.nodes[node].operation == "load":
                turn.loads[node] = view_of(graph.nodes[node].attribute)
                last_read.setdefault(turn.loads[node], number)

    count = len(turns)
    for number, turn in enumerate(turns[:count]):  # an argument changes only once no later turn needs its old values
        for position, (view, node) in enumerate(turn.stores):
            if last_read.get(view, 0) > number:
                turn.stores[position] = (room := temporary(view.form)), node
                copying = last_for(turn.shape, turns[count:])
                copying.loads[node] = room
                copying.stores.append((view, node))

    free_after: dict[View, int] = {}
    for node in sorted(kept, key=earliest.__getitem__):
        form = Form(turns[earliest[node]].shape, graph.nodes[node].dtype)
        free = (room for room, last in free_after.items() if room.form == form and last <= earliest[node])
        room = next(free, None) or temporary(form)
        free_after[room] = max(kept[node])
        turns[earliest[node]].stores.append((room, node))
        for number in kept[node]:
            turns[number].loads[node] = room
    return turns
